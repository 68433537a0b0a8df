#!/usr/bin/env python3
"""What each mode of `deterministic` costs against `run`, on random weights. Prints JSON Lines."""

import argparse
import collections
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))

import workloads
from harness import from_json_lines, run_yoke

GPU_CASES = ["--decode", "1x256", "8x1024", "64x1024", "--prefill", 2048]


def print_cost(model, case, mode, ms, free_ms):
    costs = {"deterministic": mode, "ms": ms, "run_ms": free_ms, "cost": ms / free_ms - 1}
    print(json.dumps({"model": Path(model).name} | case | costs), flush=True)


def report_chat_mix(model, mode, **job):
    free, fixed = (next(workloads.chat_mix(model, flags=["--deterministic", name], **job)) for name in ("run", mode))
    case = {"ranks": job.get("ranks", 1), "phase": "chat mix"}
    print_cost(model, case, mode, 1e3 * fixed["seconds"], 1e3 * free["seconds"])


def report_steps(model, modes=("batch",), cases=GPU_CASES, rounds=1, **job):
    """The modes take turns, and each keeps its best round. `job` is for run_yoke."""
    times = collections.defaultdict(lambda: collections.defaultdict(list))
    for mode in ("run", *modes) * rounds:
        arguments = ["bench", "--json", "--random-weights", "--model", model, "--deterministic", mode, *cases]
        for row in from_json_lines(run_yoke(*arguments, timeout=900, **{"device": "best"} | job).stdout):
            times[tuple((key, row[key]) for key in ("ranks", "phase", "batch", "context"))][mode].append(row["ms"])
    for case, of_mode in times.items():
        for mode in modes:
            print_cost(model, dict(case), mode, min(of_mode[mode]), min(of_mode["run"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `yoke bench`, and name its cases.")
    parser.add_argument("model", help="a folder with a config.json, or a hub id")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="best")
    parser.add_argument("--modes", nargs="+", choices=("batch", "ranks"), default=["batch"])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1)
    given, cases = parser.parse_known_args()
    report_steps(given.model, given.modes, cases or GPU_CASES, given.rounds, device=given.device, ranks=given.ranks)


if __name__ == "__main__":
    main()
