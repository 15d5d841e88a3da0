"""Runs the benchmarks: test/sandbox --counting python test/bench/run.py [WORKLOAD...]

Each file workload_*.py lists WORKLOADS, which run by default, or ON_REQUEST, which take long or
fetch other software. A workload is a function of a fresh database and a Run.
"""

import argparse
import importlib
from dataclasses import dataclass
from pathlib import Path

from bench.measure import warm_memory
from bench.shapes import SHAPES, Shape
from harness.cluster import Cluster
from harness.database import Database


@dataclass(frozen=True)
class Run:
    shape: Shape
    rows: int
    repeats: int


def find_workloads(group):
    files = sorted(Path(__file__).parent.glob("workload_*.py"))
    modules = [importlib.import_module(f"bench.{file.stem}") for file in files]
    return {each.__name__: each for module in modules for each in getattr(module, group, [])}


def main():
    usual = find_workloads("WORKLOADS")
    workloads = usual | find_workloads("ON_REQUEST")
    parser = argparse.ArgumentParser(description="Measures gcsink beside its baselines.")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(workloads)}")
    parser.add_argument("--rows", type=int, default=1_000_000, help="fewer for heavy shapes")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shape", choices=SHAPES, default="main")
    parser.add_argument("--warm", type=int, default=0, metavar="GB", help="memory to touch first")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(workloads):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")

    shape = SHAPES[arguments.shape]
    run = Run(shape, arguments.rows // shape.weight, arguments.repeats)
    with warm_memory(arguments.warm):
        for name in arguments.workloads or usual:
            db = Database.create(Cluster.of_sandbox(), name)
            try:
                workloads[name](db, run)
            finally:
                db.drop()


if __name__ == "__main__":
    main()
