"""What only a GPU can show: the wrong teardown order, memory use and stray accesses."""

import json
import subprocess
import time

import pytest
from harness import (
    BUILD,
    ROOT,
    YOKE,
    device_flags,
    from_json_lines,
    gpu_memory_used,
    launch_prefix,
    run,
    run_yoke,
    started,
    to_json_lines,
    yoke_command,
)
from tiny_models import write_config

pytestmark = pytest.mark.gpu


def test_teardown_hangs_when_the_graph_outlives_the_communicator():
    """So the teardown case of tests/ranks can fail. The right order takes under half a second."""
    with started([*launch_prefix(2), BUILD / "tests" / "naive-teardown"]) as job:
        assert all("closing" in job.stdout.readline() for _ in range(2))
        with pytest.raises(subprocess.TimeoutExpired) as stuck:
            job.communicate(timeout=5)
        assert not stuck.value.stdout


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_70b_int4_takes_the_memory_that_plan_predicts(tmp_path, stages):
    """Needs an otherwise idle card of 48 GB or more."""
    tokens = 4096
    flags = ["--model", ROOT / "configs/shapes/llama-3.1-70b-awq", "--pipeline-parallel-size", stages]
    plan = from_json_lines(run_yoke("plan", *flags, "--ranks", stages, "--json", device=None).stdout)[:stages]
    predicted = sum(r["weight_bytes"] + r["working_bytes"] + tokens * r["kv_bytes_per_token"] for r in plan)

    (tmp_path / "in.jsonl").write_text(f'{{"prompt_token_ids": {list(range(300))}}}\n')
    flags += ["--random-weights", "--kv-cache-tokens", tokens, "--input", tmp_path / "in.jsonl"]
    before = peak = gpu_memory_used()
    command = yoke_command("generate", *flags, "--max-tokens", 64, "--ignore-eos", ranks=stages, device="cuda")
    with started(command, stderr=None) as job:
        deadline = time.monotonic() + 60
        while job.poll() is None and time.monotonic() < deadline:
            peak = max(peak, gpu_memory_used())
        assert job.poll() == 0
        assert len(from_json_lines(job.stdout.read())[0]["token_ids"]) == 64
    print(f"{stages} stages: predicted {predicted / 1e9:.2f} GB, used {(peak - before) / 1e9:.2f} GB")
    assert abs(peak - before - predicted) <= 0.05 * predicted


def sanitized(*command):
    # NCCL probes the driver with calls that are meant to fail.
    return ["compute-sanitizer", "--error-exitcode", 9, "--report-api-errors", "no", *command]


@pytest.mark.slow
@pytest.mark.parametrize("tag", ["embed", "dense", "int4", "attention", "sample"])
def test_compute_sanitizer_finds_nothing_in_the_operations(tag):
    command = sanitized(BUILD / "tests" / "kernels", f"[{tag}]")
    result = run(command, env={"YOKE_TEST_BACKEND": "cuda-bfloat16-eager"}, timeout=900)
    assert "All tests passed" in result.stdout
    assert "ERROR SUMMARY: 0 errors" in result.stdout


def check_sanitized_job(model, folder, ranks=1, path="auto", mode="run"):
    """The batch shrinks through every kind of projection."""
    requests = [
        {"prompt_token_ids": [i] * (1 + 7 * i), "max_tokens": 7 - i.bit_length(), "top_p": 0.9} for i in range(20)
    ]
    (folder / "in.jsonl").write_text(to_json_lines(requests))
    flags = ["--model", model, "--random-weights", "--input", folder / "in.jsonl", "--all-reduce", path]
    flags += ["--kv-cache-tokens", 4096, "--max-num-seqs", 32, "--deterministic", mode]
    output = run([*launch_prefix(ranks), *sanitized(YOKE, "generate", *flags, *device_flags(ranks, "cuda"))]).stdout
    assert output.count("finish_reason") == len(requests)
    assert output.count("ERROR SUMMARY: 0 errors") == ranks


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "path"), [(1, "nccl"), (2, "nccl"), (2, "peer")])
def test_compute_sanitizer_finds_nothing_in_a_job(tiny_shape, tmp_path, ranks, path):
    check_sanitized_job(tiny_shape, tmp_path, ranks, path)


FAMILIES = ["llama-3.1-8b-awq", "llama-3.1-8b-fp8", "qwen3-30b-a3b", "gpt-oss-20b"]
FAMILIES += ["qwen3.5-35b-a3b-fp8", "gemma-4-26b-a4b"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode"), [*((name, "run") for name in FAMILIES), (FAMILIES[0], "batch"), (FAMILIES[4], "batch")]
)
def test_compute_sanitizer_finds_nothing_in_a_family(tmp_path, name, mode):
    """With its real heads and formats, and enough layers for one of each kind."""
    config = json.loads((ROOT / "configs/shapes" / name / "config.json").read_text())
    small = {"num_hidden_layers": 6, "vocab_size": 512, "max_position_embeddings": 512, "hidden_size": 512}
    small |= {"intermediate_size": 384, "moe_intermediate_size": 128, "num_experts": 16, "num_local_experts": 16}
    heads = {"head_dim": config["hidden_size"] // config["num_attention_heads"]}
    write_config(tmp_path, heads | config | {key: size for key, size in small.items() if key in config})
    check_sanitized_job(tmp_path, tmp_path, mode=mode)
