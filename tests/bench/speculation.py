#!/usr/bin/env python3
"""Measures the figures of docs/speculation.md, as JSON Lines. The status is 1 if one misses its target."""

import argparse
import json
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))

from harness import ROOT, SMOLLM2, from_json_lines, run_yoke
from server import serving

NGRAM = ["--speculative-method", "ngram"]
QUESTIONS = [
    "Explain how a rainbow forms.",
    "Write a Python function that merges two sorted lists.",
    "Write a short story about a lighthouse keeper.",
    "What are the causes of inflation?",
]


def steps(shape, case, *flags):
    """The median of three runs, without and with `flags`. Sampling keeps random weights from repeating themselves."""
    common = ["bench", "--json", "--random-weights", "--model", shape, "--decode", case, "--temperature", 1]
    runs = [[run_yoke(*common, *more, device="best").stdout for more in ([], flags)] for _ in range(3)]
    plain, rows = ([from_json_lines(text)[0] for text in side] for side in zip(*runs, strict=True))
    before, after = (statistics.median(row["ms"] for row in side) for side in (plain, rows))
    counts = {key: rows[0][key] for key in ("drafted_per_token", "accepted_per_token")}
    return {"case": case, "plain_ms": before, "ms": after, "ratio": round(after / before, 3)} | counts


def ask(model, route, bodies, *flags):
    """The replies to the requests, made in turn; and their seconds of decode, with the server's counts."""
    with serving(model, "--no-enable-prefix-caching", *flags, device="best") as server:
        server.call("/v1/completions", {"prompt": "a b " * 8, "max_tokens": 16})  # Captures graphs.
        server.wait_until_idle()
        before = server.metrics()
        replies = [server.call(route, body)[1]["choices"][0] for body in bodies]
        server.wait_until_idle()
        counts = {name.split("{")[0]: value - before.get(name, 0) for name, value in server.metrics().items()}
    drafted, accepted = (counts.get(f"vllm:spec_decode_num_{kind}_tokens_total", 0) for kind in ("draft", "accepted"))
    seconds = counts["vllm:request_decode_time_seconds_sum"]
    row = {"seconds": round(seconds, 3), "tokens": counts["generated_tokens_total"], "steps": counts["steps_total"]}
    return replies, row | {"drafted": drafted, "accepted": accepted}


def verification(arguments):
    row = steps(arguments.shape, "1x1024", "--drafts", 4)
    yield row | {"met": row["ratio"] <= 1.15}


def no_acceptance(arguments):
    for case in ("1x1024", "64x1024"):
        row = steps(arguments.shape, case, *NGRAM)
        yield row | {"met": row["ratio"] <= 1.02}


def repetition(_):
    passage = " ".join((ROOT / "LICENSE").read_text().split()[:300])
    # The model is too small to repeat on request, but it goes on with a copy that has begun. After 24 words each
    # token of the copy leads by 2 nats; after 12 there is a tie that a GPU may round the other way.
    prompt = f"{passage}\n\n{passage}\n\n{' '.join(passage.split()[:24])}"
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 350}
    (_, plain), ((reply,), row) = (ask(SMOLLM2, "/v1/completions", [body], *flags) for flags in ([], NGRAM))
    assert reply["text"] in passage, reply
    yield row | {"plain_seconds": plain["seconds"], "met": plain["seconds"] >= 2 * row["seconds"]}


def acceptance(_):
    for temperature in (0, 1):
        sampling = {"temperature": temperature, "seed": 1, "max_tokens": 128}
        bodies = [{"messages": [{"role": "user", "content": question}]} | sampling for question in QUESTIONS]
        _, row = ask(SMOLLM2.replace("135M", "360M"), "/v1/chat/completions", bodies, "--speculative-model", SMOLLM2)
        yield row | {"temperature": temperature, "acceptance": round(row["accepted"] / row["drafted"], 3)}


def main():
    parts = {part.__name__: part for part in (verification, no_acceptance, repetition, acceptance)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--shape", type=Path, default=ROOT / "configs/shapes/llama-3.1-8b", help="has a config.json")
    arguments = parser.parse_args()
    output, sys.stdout = sys.stdout, sys.stderr  # For the servers' logs.
    met = True
    for name in arguments.only:
        for row in parts[name](arguments):
            print(json.dumps({"part": name} | row), file=output, flush=True)
            met = met and row.get("met", True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
