"""Prints the share of lines that ran in each folder of src/, from a build's gcov counts."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

REQUIRED_SHARE = 0.9


def lines_run(tree):
    """Whether each (file, line) ran. A header's line counts once, whoever included it."""
    notes = [path.relative_to(tree) for path in tree.glob("src/**/*.gcno")]
    output = subprocess.check_output(["gcov", "--json-format", "--stdout", *notes], cwd=tree)
    ran = defaultdict(bool)
    for unit in output.splitlines():
        for file in json.loads(unit)["files"]:
            if file["file"].startswith("src/"):
                for line in file["lines"]:
                    ran[Path(file["file"]), line["line_number"]] |= line["count"] > 0
    return ran


def main():
    tree = Path(sys.argv[1])
    ran = lines_run(tree)
    folders = defaultdict(list)
    for (file, _), has_run in sorted(ran.items()):
        folders[str(file.parent)].append(has_run)
    for name, lines in [*sorted(folders.items()), ("total", list(ran.values()))]:
        print(f"{name:24}{sum(lines):6} of {len(lines):6}{sum(lines) / len(lines):8.1%}")

    missed = tree / "missed.txt"
    missed.write_text("".join(f"{f}:{n}\n" for (f, n), hit in sorted(ran.items()) if not hit))
    print(f"{missed} lists the lines that did not run.")
    if sum(ran.values()) < REQUIRED_SHARE * len(ran):
        sys.exit(f"Less than {REQUIRED_SHARE:.0%} of the lines ran.")


if __name__ == "__main__":
    main()
