"""Fuzzes the parsers one after another, in a single-user backend. "make fuzz" runs this."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

from fuzz.inputs import TARGETS
from harness.cluster import Cluster, give_to_server, server_identity

SEEDS = 200


def fuzz(cluster, arguments, target):
    """True if nothing was found. A finding is kept beside the library."""
    corpus = cluster.folder / target
    corpus.mkdir()
    give_to_server(corpus)
    for seed in range(SEEDS):
        (corpus / str(seed)).write_bytes(TARGETS[target](Random(seed))[0])
    library = cluster.file("fuzz.so", arguments.library.read_bytes())
    starter = cluster.file("start.so", arguments.library.with_name("start.so").read_bytes())
    options = "-timeout=60,-print_final_stats=1"
    options += f",-artifact_prefix=../finding-{target}-"
    print(f"Fuzzing {target} for {arguments.seconds} s of CPU time", flush=True)
    done = subprocess.run(
        ["postgres", "--single", "-D", cluster.data, "postgres"],
        input=f"CREATE FUNCTION fuzz(text, text, int) RETURNS int AS '{library}' LANGUAGE C;"
        f" SELECT fuzz('{target}', '{options},../{target}', {arguments.seconds})\n",
        text=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
        cwd=cluster.folder,
        env=os.environ
        | {
            "LD_PRELOAD": f"{arguments.runtime} {starter}",
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
            "UBSAN_OPTIONS": "print_stacktrace=1",
        },
        **server_identity(),
    )
    for finding in cluster.folder.glob(f"finding-{target}-*"):
        print(f"The input is in {shutil.copy(finding, arguments.library.parent)}")
    runs = re.search(r"number_of_executed_units: (\d+)", done.stderr)
    edges = re.findall(r" cov: (\d+)", done.stderr)
    if done.returncode != 0 or runs is None:
        print(re.sub(r"(?m)^#\d+\t.*\n", "", done.stderr), flush=True)
        return False
    if not edges:
        print("libFuzzer got no coverage, so its inputs were blind", flush=True)
        return False
    print(f"Nothing found in {runs[1]} inputs, which reached {edges[-1]} edges", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, required=True)
    parser.add_argument("--runtime", required=True, help="AddressSanitizer's shared library")
    parser.add_argument("--seconds", type=int, required=True)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)}; default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")

    with tempfile.TemporaryDirectory(prefix="gcsink-fuzz-") as folder:
        os.chmod(folder, 0o711)
        os.environ["SANDBOX_DIR"] = folder
        cluster = Cluster.create(shared_preload_libraries="")
        failed = [t for t in arguments.targets or TARGETS if not fuzz(cluster, arguments, t)]
    return f"Failed: {', '.join(failed)}" if failed else 0


sys.exit(main())
