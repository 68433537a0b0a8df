"""In 16 bits, the error against float32 transformers is at most twice that of transformers itself in that type.

`-m gpu` runs this on a GPU and `-m slow` on CPU ranks; `-rP` shows the errors. On a machine with no network, set
YOKE_SMOLLM2_CUT to a folder made by `checkpoints.py smollm2-cut FOLDER`.
"""

import dataclasses

import pytest
from accuracy import LARGE, MANY_REQUESTS, Job, started_runner
from checkpoints import DENSE, EXPERTS, FORMATS, INT4, WITHOUT_TIES
from multimodal import REAL_HEADS, TEXT_MODELS

CUT = "smollm2-cut"


def on_every_path(model):
    meshes = ((2, 1), (3, 1), (4, 1), (4, 2))
    return [Job(model), *(Job(model, *mesh, all_reduce=path) for mesh in meshes for path in ("auto", "nccl"))]


JOBS = [
    *on_every_path(CUT),
    *(Job(model, *mesh, dtype="bfloat16") for model in DENSE for mesh in ((1, 1), (3, 1), (2, 2))),
    *(Job(CUT, 4, replicas=2, all_reduce=path) for path in ("auto", "nccl")),
    Job("qwen3", 4, stages=2, replicas=2),
    Job("llama2", 2),
    *(Job(model, ranks, deterministic="batch") for model in (CUT, "awq-128") for ranks in (1, 3)),
    Job("qwen3", 4, stages=2, all_reduce="peer"),
    *(Job(model, ranks) for model in INT4 for ranks in (1, 2, 3)),
    Job("awq-128", 2, dtype="bfloat16"),
    Job("awq-128", 2, stages=2),
    *on_every_path(LARGE),
    *(Job(model, long_steps=True) for model in (CUT, "qwen2", "qwen3", "awq-128", LARGE)),
    Job(CUT, 3, all_reduce="peer", long_steps=True),
    Job("qwen3", 4, stages=2, long_steps=True),
    Job(LARGE, 2, long_steps=True),
    Job(LARGE, 2, all_reduce="nccl", long_steps=True),
]
# Stacks differ only on disk, and act-order experts need the CPU. The models take turns at the larger meshes.
MIXED = [model for model in EXPERTS | FORMATS if "stacked" not in model and model != "gptq-experts-act-order"]
MESHES = [{"ranks": 2}, {"ranks": 3, "all_reduce": "peer"}, {"ranks": 4}, {"ranks": 4, "stages": 2}]
EXPERT_AND_FORMAT_JOBS = [
    *(Job(model, dtype="bfloat16", **mesh) for model in WITHOUT_TIES for mesh in ({}, *MESHES)),
    *(Job(model, 2, dtype="bfloat16", deterministic="ranks") for model in (*WITHOUT_TIES, "fp8-block")),
    *(Job(model, dtype="bfloat16") for model in MIXED),
    *(Job(model, dtype="bfloat16", **MESHES[index % len(MESHES)]) for index, model in enumerate(MIXED)),
    *(
        Job(model, dtype="bfloat16", long_steps=True, long_prompts=True)
        for model in ("qwen3_moe", "gpt_oss-one-expert", "fp8-block", "fp8-modelopt", "mxfp4", "awq-experts")
    ),
]
QWEN3_5_AND_GEMMA_JOBS = [
    *(Job(model, ranks) for model in TEXT_MODELS for ranks in (1, 3)),
    *(Job(model, ranks, long_steps=True, long_prompts=True) for model in REAL_HEADS for ranks in (1, 2, 3, 4)),
    *(Job(model, long_prompts=True) for model in REAL_HEADS),
    *(Job(model, 4, stages=2) for model in REAL_HEADS),
    *(Job(model, 2, all_reduce="nccl") for model in REAL_HEADS),
]
SPECULATIVE_JOBS = [
    Job(CUT, speculation="ngram"),
    Job(CUT, 2, stages=2, speculation="ngram"),
    *(Job(CUT, ranks, speculation="draft_model") for ranks in (1, 3)),
    Job(LARGE, 2, all_reduce="nccl", speculation="draft_model"),
    *(Job(model, dtype="bfloat16", speculation="draft_model") for model in ("mistral", "awq-128", "mxfp4")),
]
REPEATED = [
    Job(CUT, 2, speculation="draft_model"),
    Job("qwen3_5_moe-real-heads"),
    Job("gemma4-experts-real-heads", 2),
    Job("fp8-block", dtype="bfloat16"),
    Job(CUT, 4, all_reduce="nccl"),
    Job(CUT, 3),
    Job(LARGE),
    Job(LARGE, long_steps=True),
    Job(LARGE, 2, all_reduce="nccl"),
    Job(LARGE, 4),
]


def paired(**change):
    return [(job, dataclasses.replace(job, **change)) for job in REPEATED]


@pytest.fixture(
    scope="module", params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]
)
def runner(request):
    with started_runner(request, request.param, MANY_REQUESTS) as started:
        yield started


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_error_is_at_most_twice_that_of_transformers(runner, job):
    check_error(runner, job)


@pytest.mark.parametrize("job", EXPERT_AND_FORMAT_JOBS, ids=str)
def test_experts_and_formats(runner, job):
    """Where a GPU quantizes activations, the 16-bit transformers does so too."""
    check_error(runner, job)


@pytest.mark.parametrize("job", QWEN3_5_AND_GEMMA_JOBS, ids=str)
def test_qwen3_5_and_gemma(runner, job):
    check_error(runner, job)


@pytest.mark.parametrize("job", SPECULATIVE_JOBS, ids=str)
def test_speculation(runner, job):
    check_error(runner, job)
    assert sum(record["accepted_draft_tokens"] for record in runner.records(job)) > 0


def check_error(runner, job):
    stored = "float16" if job.model in INT4 else DENSE.get(job.model, {}).get("torch_dtype", "bfloat16")
    dtype = stored if job.dtype == "auto" else job.dtype
    errors = {phase: (runner.error(job, phase), runner.error(job, phase, dtype)) for phase in job.phases}
    print(job, *(f"| {phase} {ours} (transformers {theirs})" for phase, (ours, theirs) in errors.items()))
    for ours, theirs in errors.values():
        assert ours.largest <= 2 * theirs.largest
        assert ours.mean <= 2 * theirs.mean
    # Two tokens can change places only if their errors add up to the gap between them.
    assert runner.greedy_regret(job) <= 2 * 2 * errors["decode"][1].largest


@pytest.mark.parametrize(("captured", "eager"), paired(cuda_graphs=False), ids=map(str, REPEATED))
def test_graph_and_eager_runs_give_the_same_tokens(runner, captured, eager):
    def tokens(job):
        return [record["token_ids"] for record in runner.records(job)]

    assert tokens(captured) == tokens(eager)


@pytest.mark.parametrize(("first", "second"), paired(repeat=True), ids=map(str, REPEATED))
def test_a_second_run_gives_the_same_bits(runner, first, second):
    assert runner.records(first) == runner.records(second)
