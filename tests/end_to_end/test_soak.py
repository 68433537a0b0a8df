"""Long runs on two ranks. On a shared GPU they use MPS."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import generate, gpu_memory_used, started, to_json_lines, yoke_command
from mps import mps_environment

pytestmark = pytest.mark.slow
# A small KV cache, so that several jobs fit on a card.
FLAGS = ["--random-weights", "--max-model-len", 1024, "--max-num-seqs", 1, "--threads", 1]
MIB = 1 << 20


@pytest.fixture
def environment(device):
    with mps_environment() if device == "cuda" else contextlib.nullcontext({}) as variables:
        yield variables


def test_100_cycles_of_start_decode_and_teardown(tiny_shape, device, environment):
    """SOAK_JOBS runs that many series side by side, where GPU time is short."""

    def cycle(_):
        request = {"prompt_token_ids": [1, 2, 3], "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        return generate(tiny_shape, [request], *FLAGS, ranks=2, device=device, env=environment, timeout=60)

    with ThreadPoolExecutor(int(os.environ.get("SOAK_JOBS", "1"))) as pool:
        results = list(pool.map(cycle, range(100)))
    assert len(results[0][0]["token_ids"]) == 8
    assert results == [results[0]] * 100


def test_100000_steps_keep_memory_flat(tiny_shape, tmp_path, device, environment):
    """Each request's prefill runs uncaptured collectives, between the captured decode steps of the others."""
    requests = [{"prompt_token_ids": [i % 512] * 40, "max_tokens": 101, "ignore_eos": True} for i in range(1100)]
    (tmp_path / "in.jsonl").write_text(to_json_lines(requests))
    flags = ["--model", tiny_shape, "--input", tmp_path / "in.jsonl", *FLAGS]
    samples = []
    with started(yoke_command("generate", *flags, ranks=2, device=device), env=environment, stderr=None) as job:
        for done, _ in enumerate(job.stdout, 1):
            if done in (50, 1050):
                on_gpu = gpu_memory_used() if device == "cuda" else 0
                samples.append([on_gpu, *(rank.memory_info().rss for rank in psutil.Process(job.pid).children())])
        assert job.wait(30) == 0
    early, late = samples
    assert len(late) == 3, "the ranks ended before the last sample"
    assert max(after - before for before, after in zip(early, late, strict=True)) <= 4 * MIB, samples
