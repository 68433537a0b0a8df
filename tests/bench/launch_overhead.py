#!/usr/bin/env python3
"""Prints how much later a job's last rank starts under yokerun than under mpirun, on this host.

Usage: launch_overhead.py [YOKERUN [RUNS]]
On a host with GPUs the figure includes finding them; CUDA_VISIBLE_DEVICES= leaves that out.
"""

import statistics
import subprocess
import sys
import time


def time_job(launcher: str, ranks: int) -> tuple[float, float]:
    """Milliseconds until the last rank runs, and until the launcher has exited."""
    command = [launcher, "--oversubscribe", "-np", str(ranks), "date", "+%s%N"]
    start = time.time_ns()
    stamps = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=60).split()
    return (max(map(int, stamps)) - start) / 1e6, (time.time_ns() - start) / 1e6


def main() -> None:
    yokerun = sys.argv[1] if len(sys.argv) > 1 else "build/bin/yokerun"
    runs = int(sys.argv[2]) if len(sys.argv) > 2 else 30
    print(f"Medians of {runs} alternating runs, in ms")
    print("ranks  until  mpirun  yokerun   added")
    for ranks in (1, 2, 8):
        pairs = [(time_job("mpirun", ranks), time_job(yokerun, ranks)) for _ in range(runs)]
        for event, name in enumerate(("start", "exit")):
            theirs, ours = (statistics.median(pair[side][event] for pair in pairs) for side in (0, 1))
            print(f"{ranks:5}  {name:5}  {theirs:6.1f}  {ours:7.1f}  {ours - theirs:6.1f}")


if __name__ == "__main__":
    main()
