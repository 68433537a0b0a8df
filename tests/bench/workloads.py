#!/usr/bin/env python3
"""Whole jobs on random weights: a mix of chats, penalties and logprobs, and a chat's second turn. Prints JSON Lines."""

import argparse
import contextlib
import json
import random
import re
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))

from harness import run_yoke, to_json_lines
from server import serving

GREEDY = {"temperature": 0, "ignore_eos": True}
TOKEN_IDS = (1000, 100_000)


def random_tokens(draw, count):
    return [draw.randrange(*TOKEN_IDS) for _ in range(count)]


def job_seconds(model, requests, *flags, **job):
    """Loading aside, by the job's own account. `job` is for run_yoke."""
    arguments = ["generate", "--model", model, "--random-weights", "--input", "-", *flags]
    log = run_yoke(*arguments, device="best", stdin=to_json_lines(requests), timeout=600, **job).stderr
    tokens, rate = re.search(r"(\d+) generated, ([\d.]+) tokens/s", log).groups()
    return int(tokens) / float(rate)


def chat_mix(model, count=1000, flags=(), **job):
    """Log-normal lengths, of about 1,000 tokens in and 250 out."""
    draw = random.Random(7)

    def length(mu, sigma, least, most):
        return min(most, max(least, int(draw.lognormvariate(mu, sigma))))

    requests = []
    for _ in range(count):
        prompt_length, reply_length = length(6.5, 0.9, 16, 6000), length(5.2, 0.8, 4, 1500)
        requests.append({"prompt_token_ids": random_tokens(draw, prompt_length), "max_tokens": reply_length} | GREEDY)
    seconds = job_seconds(model, requests, "--kv-cache-tokens", 368_640, *flags, **job)
    yield {"phase": "chat mix", "seconds": seconds}


def sampling_costs(model, count=64):
    """Contexts that are 1,024 tokens long on average."""
    draw = random.Random(0)
    requests = [{"prompt_token_ids": random_tokens(draw, 512), "max_tokens": 1024} | GREEDY for _ in range(count)]
    greedy = job_seconds(model, requests)
    yield {"phase": "greedy", "seconds": greedy}
    penalized = {"repetition_penalty": 1.05, "top_k": 20, "temperature": 0.7}
    for phase, options in {"penalty and top-k": penalized, "20 top logprobs": {"top_logprobs": 20}}.items():
        seconds = job_seconds(model, [request | options for request in requests])
        yield {"phase": phase, "seconds": seconds, "over_greedy": seconds / greedy - 1}


def second_turn(model, count=5):
    """After 8,000 tokens, whose last two are rewritten as by Qwen's templates, and with 100 more."""
    draw = random.Random(0)
    with contextlib.redirect_stdout(sys.stderr), serving(model, "--random-weights", device="best") as server:

        def first_token(prompt, salt):
            start = time.perf_counter()
            status, reply = server.call("/v1/completions", {"prompt": prompt, "max_tokens": 1, "cache_salt": salt})
            assert status == 200, reply
            return (time.perf_counter() - start) * 1e3, reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        chats = []
        for _ in range(count):
            first = random_tokens(draw, 8000)
            second = first[:-2] + random_tokens(draw, 102)
            first_token(first, "chat")
            chats.append((*first_token(second, "chat"), first_token(second, "stranger")[0]))
    cached, tokens, uncached = map(statistics.median, zip(*chats, strict=True))
    row = {"phase": "second turn", "ms": cached, "cached_tokens": tokens, "uncached_ms": uncached}
    yield row | {"speedup": uncached / cached}


def report(workload, model, **options):
    for row in workload(model, **options):
        print(json.dumps({"model": Path(model).name} | row), flush=True)


def main():
    workloads = {"chat-mix": chat_mix, "sampling": sampling_costs, "second-turn": second_turn}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("model", help="a folder with a config.json, for a vocabulary of 100,000 or more")
    parser.add_argument("--count", type=int, help="requests, or chats")
    arguments = parser.parse_args()
    report(workloads[arguments.workload], arguments.model, **({"count": arguments.count} if arguments.count else {}))


if __name__ == "__main__":
    main()
