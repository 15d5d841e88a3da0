"""Timing a run, and printing it beside its baseline."""

import json
import mmap
import os
import re
import resource
import statistics
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SAMPLE_SECONDS = 0.05


@dataclass
class Sample:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def rows_received(service):
    with urllib.request.urlopen(os.environ["SANDBOX_COUNT_URL"]) as reply:
        return json.load(reply)[service]


def read_proc(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:  # it has just exited
        return ""


def server_processes(postmaster):
    return read_proc(postmaster, f"task/{postmaster}/children").split()


def cpu_seconds(postmaster, with_clients=True):
    """Of the whole server, and of the client programs that this process has run."""
    children = None

    # The time of a process that ends meanwhile moves to the postmaster, and would be missed.
    while children != (children := server_processes(postmaster)):
        # User and system time, and the same of its finished children.
        stats = (read_proc(pid, "stat").rpartition(")")[2] for pid in [postmaster, *children])
        ticks = sum(int(field) for stat in stats for field in stat.split()[11:15])
    clients = resource.getrusage(resource.RUSAGE_CHILDREN)
    return ticks / os.sysconf("SC_CLK_TCK") + with_clients * (clients.ru_utime + clients.ru_stime)


def private_bytes(pid):
    for line in read_proc(pid, "status").splitlines():
        if line.startswith("RssAnon:"):
            return int(line.split()[1]) * 1024
    return 0


def measure(cluster, action):
    """Run action once. The peak is the private memory of the server's largest process."""
    postmaster = cluster.postmaster_pid()
    done = threading.Event()
    peaks = [0]

    def watch_memory():
        while not done.wait(SAMPLE_SECONDS):
            peaks.append(max(map(private_bytes, server_processes(postmaster))))

    watcher = threading.Thread(target=watch_memory)
    watcher.start()
    try:
        cpu, start = cpu_seconds(postmaster), time.perf_counter()
        action()
        seconds = time.perf_counter() - start
        return Sample(seconds, cpu_seconds(postmaster) - cpu, max(peaks))
    finally:
        done.set()
        watcher.join()


@contextmanager
def warm_memory(gigabytes):
    """Keeps so much memory free but ready for use.

    A virtual machine may give large free blocks back to its host, and is then several times slower
    to use them. Only jobs that write gigabytes would pay for that. A page in use keeps its block.
    """
    size, step = max(gigabytes * 2**30, mmap.PAGESIZE), 2**20
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE) as memory:
        for start in range(mmap.PAGESIZE, size, step):
            memory.madvise(mmap.MADV_DONTNEED, start, step - mmap.PAGESIZE)
        yield


def check_arrivals(service, before, rows):
    if (arrived := rows_received(service) - before) != rows:
        raise AssertionError(f"{service} received {arrived} rows, not {rows}")


def measure_delivery(cluster, service, rows, action):
    """The same, and check that exactly so many rows reached the counting endpoint."""
    before = rows_received(service)
    sample = measure(cluster, action)
    check_arrivals(service, before, rows)
    return sample


def pgbench(db, *options):
    """Returns transactions a second."""
    connection = [f"--host={db.cluster.folder}", f"--port={db.cluster.port}", db.name]
    quiet = os.environ | {"PGOPTIONS": "-c client_min_messages=warning"}
    output = subprocess.check_output(["pgbench", "-n", *options, *connection], text=True, env=quiet)
    return float(re.search(r"^tps = ([\d.]+)", output, re.MULTILINE)[1])


def report(title, rows, target, samples):
    """Print medians. samples maps a name to its Samples, and the first name is the baseline."""
    print(f"\n{title}: {rows:,} rows" + (f"; the target is {target}x" if target else ""))
    print(f"  {'':<24}{'rows/s':>12}{'CPU µs/row':>12}{'peak MB':>10}{'ratio':>8}")
    baseline = None
    for name, runs in samples.items():
        rate = rows / statistics.median(run.seconds for run in runs)
        cpu = statistics.median(run.cpu_seconds for run in runs) / rows * 1e6
        peak = statistics.median(run.peak_bytes for run in runs) / 2**20
        baseline = baseline or rate
        print(f"  {name:<24}{rate:>12,.0f}{cpu:>12.2f}{peak:>10.0f}{rate / baseline:>7.2f}x")
    print(end="", flush=True)
