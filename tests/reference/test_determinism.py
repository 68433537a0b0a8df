"""A seeded request's record has the same bytes under every variation that its `deterministic` mode covers."""

import functools
import itertools
import json
import random
import re

import pytest
from checkpoints import FORMATS, INT4, MODELS, write_checkpoint
from harness import from_json_lines, generate, run_yoke, to_json_lines

CONTEXT = 128
# The hardest of MPI's sums: its order depends on a value's place.
RING = {"OMPI_MCA_coll_libnbc_iallreduce_algorithm": 1}
SAMPLING = [
    {"temperature": 0},
    {"temperature": 1, "top_logprobs": 5},
    {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.2},
    {"temperature": 1.3, "top_p": 0.9, "prompt_logprobs": True},
    {"temperature": 0.9, "min_p": 0.05, "frequency_penalty": 0.5},
    {"temperature": 0, "top_logprobs": 20, "logit_bias": {"7": 100}},  # It repeats itself, so drafts are accepted.
    {"temperature": 1, "top_k": 50, "top_p": 0.8, "presence_penalty": 1},
]


def mixed_requests(vocabulary):
    draw = random.Random(0)
    shared = draw.choices(range(vocabulary), k=50)
    requests = [
        {
            "id": index,
            "prompt_token_ids": shared[: draw.choice((0, 0, 0, 20, 50))]
            + draw.choices(range(vocabulary), k=draw.choice((1, 2, 5, 15, 16, 17, 41))),
            "max_tokens": draw.choice((1, 3, 8, 13, 30)),
            "ignore_eos": True,
            "seed": index,
        }
        | SAMPLING[index % len(SAMPLING)]
        for index in range(64)
    ]
    for request in requests[:2]:  # They start together, and outgrow a small cache.
        request |= {"prompt_token_ids": draw.choices(range(vocabulary), k=5), "max_tokens": 85}
    return requests


class Job:
    """64 requests to one model, in one mode, on one number of tensor ranks."""

    def __init__(self, name, folder, device, mode, ranks):
        self.folder, self.device, self.ranks = folder, device, ranks
        config = json.loads((folder / "config.json").read_text())
        self.recurrent = config["model_type"].startswith("qwen3_5")
        self.requests = mixed_requests(config.get("text_config", config)["vocab_size"])
        self.flags = ["--model", folder, "--deterministic", mode, "--max-model-len", CONTEXT]
        if name in FORMATS and not FORMATS[name].settings:
            self.flags += ["--quantization", "fp8"]

    def run(self, *flags, requests=None, copies=1):
        """`copies` are stages or replicas."""
        stdin = to_json_lines(requests or self.requests)
        job = {"ranks": copies * self.ranks, "device": self.device, "timeout": 900, "env": RING}
        return run_yoke("generate", *self.flags, *flags, stdin=stdin, **job)

    def records(self, *flags, **options):
        return from_json_lines(self.run("--input", "-", *flags, **options).stdout)


def with_flags(*flags, **options):
    return lambda job, _: job.records(*flags, **options)


def in_another_order(job, _):
    return job.records("--max-num-seqs", 9, requests=job.requests[::-1])[::-1]


def with_prefix_hits(job, _):
    result = job.run("--input", "-", "--max-num-seqs", 5, requests=job.requests * 2)
    assert re.search(r"\([1-9]\d* cached\)", result.stderr)
    return from_json_lines(result.stdout)[len(job.requests) :]


def preempted(job, _):
    result = job.run("--input", "-", "--kv-cache-tokens", CONTEXT + 32, "--run-ahead")
    assert "preemptions" in result.stderr
    return from_json_lines(result.stdout)


def speculating(job, *flags):
    if job.recurrent:
        pytest.skip("a recurrent model does not speculate")
    records = job.records("--max-num-seqs", 4, *flags)
    assert sum(record.pop("accepted_draft_tokens") for record in records) > 0
    return records


def resumed(job, folder):
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    source.write_text(to_json_lines(job.requests))
    job.run("--input", source, "--output", output)
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:37]))
    assert "resuming after 37" in job.run("--input", source, "--output", output, "--resume").stderr
    return from_json_lines(output.read_text())


def scored(job, _):
    """The replies of another batch, with the log-probabilities that they get as prompts."""
    records = job.records("--max-num-seqs", 20)
    scoring = {"max_tokens": 0, "prompt_logprobs": True}
    requests = [scoring | {"prompt_token_ids": record["prompt_token_ids"] + record["token_ids"]} for record in records]
    return [
        record | {"logprobs": score["prompt_logprobs"][len(record["prompt_token_ids"]) :]}
        for record, score in zip(records, job.records(requests=requests), strict=True)
    ]


VARIATIONS = {
    "alone": with_flags("--max-num-seqs", 1, "--no-enable-prefix-caching"),
    "order": in_another_order,
    "chunks": with_flags("--max-num-batched-tokens", 23, "--threads", 3),
    "prefix-hits": with_prefix_hits,
    "preemption": preempted,
    "ngram": lambda job, _: speculating(job, "--speculative-method", "ngram"),
    "draft-model": lambda job, _: speculating(job, "--speculative-model", job.folder),
    "stages": with_flags("--pipeline-parallel-size", 2, copies=2),
    "replicas": with_flags("--data-parallel-size", 2, "--max-num-seqs", 16, copies=2),
    "resumed": resumed,
    "scored": scored,
}
ON_A_GPU = {
    "no-graphs": with_flags("--no-cuda-graphs"),
    "nccl": with_flags("--all-reduce", "nccl"),
    "peer": with_flags("--all-reduce", "peer"),
}
KINDS = ["smollm2", "awq-128", "fp8-tensor", "fp8-block", "mxfp4", "mistral", "qwen3_5_moe", "gemma4-experts"]
# Between them, each variation once.
QUICK = {
    ("awq-128", "ranks", 2, "order"),
    ("fp8-tensor", "ranks", 1, "replicas"),
    ("fp8-block", "ranks", 5, "chunks"),
    ("awq-128", "ranks", 1, "resumed"),
    ("mxfp4", "batch", 1, "ngram"),
    ("mxfp4", "batch", 1, "stages"),
    ("mistral", "batch", 1, "draft-model"),
    ("mistral", "batch", 1, "scored"),
    ("qwen3_5_moe", "ranks", 3, "preemption"),
    ("qwen3_5_moe", "ranks", 1, "prefix-hits"),
    ("gemma4-experts", "batch", 3, "alone"),
}
QUICK_ON_A_GPU = {
    ("batch", 1, "alone"),
    ("batch", 2, "scored"),
    ("batch", 4, "nccl"),
    ("ranks", 3, "chunks"),
    ("ranks", 4, "nccl"),
}


def marked(device, case, quick):
    """Under `--dist loadgroup`, the cases that share a baseline go to one worker."""
    marks = [pytest.mark.xdist_group("-".join(map(str, case[:3]))), *([] if quick else [pytest.mark.slow])]
    return pytest.param(device, *case, marks=[*marks, *([pytest.mark.gpu] if device == "cuda" else [])])


def cases():
    for case in itertools.product(KINDS, ("batch", "ranks"), range(1, 6), VARIATIONS):
        yield marked("cpu", case, case in QUICK)
    for case in itertools.product(KINDS, ("batch", "ranks"), range(1, 5), VARIATIONS | ON_A_GPU):
        yield marked("cuda", case, case[1:] in QUICK_ON_A_GPU)


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    @functools.cache
    def folder_of(name):
        if name == "smollm2":
            return request.getfixturevalue("smollm2")
        return write_checkpoint(name, tmp_path_factory.mktemp(name))

    return lambda name, *settings: Job(name, folder_of(name), *settings)


@pytest.fixture(scope="module")
def baseline(jobs):
    """The records of all the requests in one batch."""
    return functools.cache(lambda *settings: jobs(*settings).records())


def differing(records, expected):
    assert len(records) == len(expected) == 64
    assert all(record["logprobs"] for record in records)
    return [record["id"] for record, other in zip(records, expected, strict=True) if repr(record) != repr(other)]


@pytest.mark.parametrize(("device", "model", "mode", "ranks", "variation"), list(cases()))
def test_no_byte_changes(jobs, baseline, tmp_path, device, model, mode, ranks, variation):
    if variation == "peer" and ranks == 1:
        pytest.skip("one rank has no all-reduce")
    records = (VARIATIONS | ON_A_GPU)[variation](jobs(model, device, mode, ranks), tmp_path)
    assert differing(records, baseline(model, device, mode, 1 if mode == "ranks" else ranks)) == []


# Scattered columns, cuts inside quantized blocks, and biases.
AWKWARD = ("gptq-v2-act-order-64", "fp8-block-ragged")


@pytest.mark.parametrize(
    "model",
    [pytest.param(name, marks=() if name in AWKWARD else pytest.mark.slow) for name in MODELS | INT4 | FORMATS],
)
def test_every_family_and_format_on_any_ranks(jobs, baseline, model):
    for ranks in (2, 5):
        records = jobs(model, "cpu", "ranks", ranks).records("--max-num-batched-tokens", 50 * ranks)
        assert differing(records, baseline(model, "cpu", "ranks", 1)) == []


def test_a_join_that_takes_several_messages(smollm2):
    request = {"prompt_token_ids": list(range(100, 800)), "max_tokens": 0, "prompt_logprobs": True}
    flags = ["--deterministic", "ranks", "--max-num-batched-tokens", 1024]
    assert generate(smollm2, [request], *flags, ranks=2) == generate(smollm2, [request], *flags)


@pytest.mark.parametrize("mode", ["run", "batch"])
def test_the_rank_count_shows_in_the_weaker_modes(baseline, device, mode):
    assert differing(baseline("mistral", device, mode, 2), baseline("mistral", device, mode, 1))


@pytest.mark.gpu
def test_the_batch_shows_under_run_on_a_gpu(jobs, baseline):
    alone = VARIATIONS["alone"](jobs("smollm2", "cuda", "run", 1), None)
    assert differing(alone, baseline("smollm2", "cuda", "run", 1))
