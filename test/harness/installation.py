"""A private PostgreSQL installation with gcsink in it, made mostly of links to the real one."""

import fcntl
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

from harness import CHECKOUT

# These look for their files and each other beside their own executable, after resolving links.
RELOCATED_PROGRAMS = ("postgres", "initdb", "pg_ctl")

# Builds for tests, and what each adds to the compiler's flags.
VARIANTS = {
    "coverage": "-DGCSINK_CRASH_POINTS -DGCSINK_COVERAGE -O0 --coverage",
    "crash-points": "-DGCSINK_CRASH_POINTS",
    "sanitizers": "-DGCSINK_CRASH_POINTS -O1 -fsanitize=address,undefined"
    " -fno-sanitize-recover=all -fno-omit-frame-pointer",
}
BUILD_INPUTS = (
    "Makefile",
    "gcsink.control",
    "test/targets.mk",
    "sql/gcsink--*",
    "proto/**/*.proto",
    "src/**/*.[ch]",
)


def make(*arguments, tree=CHECKOUT):
    (tree / "build").mkdir(exist_ok=True)
    # Sandboxes that start together would otherwise write the same object files.
    with open(tree / "build/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        jobs = [] if "--jobserver" in os.getenv("MAKEFLAGS", "") else [f"-j{os.cpu_count()}"]
        subprocess.run(
            ["make", "--silent", "--no-print-directory", "-C", tree, *jobs, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            close_fds=False,
            check=True,
        )


def variant_tree(variant):
    """Bring a variant's own copy of the sources up to date. Its objects lie beside them."""
    tree = CHECKOUT / "build" / variant
    for pattern in BUILD_INPUTS:
        for copy in tree.glob(pattern):
            if not (CHECKOUT / copy.relative_to(tree)).exists():
                copy.unlink()
        for source in CHECKOUT.glob(pattern):
            copy = tree / source.relative_to(CHECKOUT)
            if not copy.exists() or copy.read_bytes() != source.read_bytes():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
    return tree


def sanitizer_variables():
    """What a server needs in its environment to load the sanitizers' variant."""
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # It starts the sanitizer before any other library can, as test/checks.mk explains.
    starter = Path(os.environ["SANDBOX_DIR"]) / "start_sanitizer.so"
    if not starter.exists():
        flags = ["-fsanitize=address", "-fPIC", "-shared", "-Wl,-z,initfirst", "-x", "c"]
        subprocess.run(["gcc", *flags, os.devnull, "-o", starter], check=True, umask=0o022)
    libraries.append(str(starter))
    # PostgreSQL leaves its memory to the system at exit. A finding must look like a crash.
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:abort_on_error=1:detect_stack_use_after_return=0",
        "UBSAN_OPTIONS": "print_stacktrace=1:abort_on_error=1",
    }


def is_open_to_all(path):
    """The server may run as another user, who cannot follow a link into our home."""
    return all(folder.stat().st_mode & stat.S_IXOTH for folder in path.parents)


def link_missing(real, staged):
    """Link all that real has and staged lacks, except another installation of gcsink."""
    if not staged.exists():
        staged.parent.mkdir(parents=True, exist_ok=True)
        if is_open_to_all(real):
            staged.symlink_to(real)
        else:
            (shutil.copytree if real.is_dir() else shutil.copy)(real, staged)
    elif staged.is_dir() and staged.resolve() != real.resolve():
        for entry in real.iterdir():
            if entry.exists() and not entry.name.startswith("gcsink"):
                link_missing(entry, staged / entry.name)


def repoint_padded_paths(program, staged):
    """Conda's builds ignore where they are. They hold their folders in padded strings instead."""
    image = program.read_bytes()
    for real, copy in staged.items():
        for below in set(re.findall(re.escape(bytes(real)) + rb"(/[^\0]*)?\0{128}", image)):
            padded = b"\0" + bytes(real) + below + bytes(128)
            image = image.replace(padded, (b"\0" + bytes(copy) + below).ljust(len(padded), b"\0"))
    program.write_bytes(image)


def stage(root, variant=None):
    """Build gcsink, install it and PostgreSQL under root, and return the programs' folder."""
    pg_config = [os.getenv("PG_CONFIG", "pg_config")]
    pg_config += ["--bindir", "--sharedir", "--pkglibdir", "--libdir"]
    folders = subprocess.check_output(pg_config, text=True).splitlines()
    staged = {Path(folder): root / folder.lstrip("/") for folder in folders}
    bindir = Path(folders[0])

    if variant:
        flags = f"COPT={VARIANTS[variant]}"
        make("install", f"DESTDIR={root}", flags, tree=variant_tree(variant))
    else:
        make("install", f"DESTDIR={root}")
    staged[bindir].mkdir(parents=True, exist_ok=True)
    for program in RELOCATED_PROGRAMS:
        shutil.copy(bindir / program, staged[bindir])
        repoint_padded_paths(staged[bindir] / program, staged)
    for real, copy in staged.items():
        link_missing(real, copy)
    return staged[bindir]
