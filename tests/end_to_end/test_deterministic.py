"""The setting `deterministic` as users meet it. tests/reference/test_determinism.py has every model and variation."""

import json
from pathlib import Path

import numpy
import pytest
from harness import YOKE, generate, run, run_yoke
from server import serving
from tiny_models import seeded_tensors, tiny, write_model


@pytest.fixture
def job(batch, tmp_path):
    """With real weights, as random ones are drawn for each rank's slice."""
    batch.model, batch.flags = write_model(tmp_path / "model", tiny("qwen2")), ("--threads", 1)
    batch.write(12, max_tokens=10)
    return batch


@pytest.mark.parametrize("mode", ["run", "batch", "ranks"])
def test_the_log_names_a_mode_other_than_the_default(job, mode):
    said = [line for line in job.run("--deterministic", mode).splitlines() if "deterministic is" in line]
    assert said == ([] if mode == "run" else [f"yoke: deterministic is {mode}"])


@pytest.mark.parametrize(("flags", "mode"), [((), "run"), (("--deterministic", "batch"), "batch")])
def test_a_server_tells_clients_its_mode(job, flags, mode):
    with serving(job.model, *job.flags, *flags) as server:
        assert [model["deterministic"] for model in server.call("/v1/models")[1]["data"]] == [mode]


def test_a_job_resumes_in_its_mode_on_other_ranks(job):
    job.run("--deterministic", "ranks")
    whole = job.output.read_text()
    job.keep(5)
    assert "deterministic is ranks" in run(job.command("--resume", "--max-num-seqs", 2, ranks=3)).stderr
    assert job.output.read_text() == whole


def test_under_batch_a_job_resumes_only_on_as_many_tensor_ranks(job):
    job.run("--deterministic", "batch")
    whole = job.output.read_text()
    kept = job.keep(5)
    assert "tensor_parallel_size has changed from 1 to 2" in run(job.command("--resume", ranks=2), status=2).stderr
    assert job.output.read_text() == kept
    run(job.command("--resume", "--pipeline-parallel-size", 2, ranks=2))
    assert job.output.read_text() == whole


@pytest.mark.parametrize(("first", "then"), [("run", "batch"), ("batch", "ranks"), ("ranks", "batch")])
def test_a_job_does_not_change_its_mode(job, first, then):
    job.run("--deterministic", first)
    kept = job.keep(5)
    assert f"deterministic has changed from {first} to {then}" in job.run("--resume", "--deterministic", then, status=2)
    assert job.output.read_text() == kept


def test_a_state_that_lists_no_settings_is_of_the_default_mode(job):
    job.run()
    job.keep(5)
    state = Path(f"{job.output}.resume")
    state.write_text(json.dumps({k: v for k, v in json.loads(state.read_text()).items() if k != "settings"}))
    assert "has changed from run to batch" in job.run("--resume", "--deterministic", "batch", status=2)


@pytest.mark.parametrize("mode", ["run", "batch"])
def test_a_ring_shows_the_batch_only_under_run(job, mode):
    """Around a ring, the order of adding depends on a value's place in the message."""
    requests = [{"prompt_token_ids": list(range(i, 60)), "max_tokens": 2, "temperature": 0} for i in range(0, 48, 4)]
    ring = {"ranks": 3, "env": {"OMPI_MCA_coll_libnbc_iallreduce_algorithm": 1}}
    flags = [*job.flags, "--deterministic", mode]
    together, alone = (generate(job.model, requests, *flags, "--max-num-seqs", n, **ring) for n in (12, 1))
    assert (together == alone) == (mode == "batch")


def test_ranks_must_agree_on_the_mode(tiny_shape):
    rank = ["generate", "--model", tiny_shape, "--random-weights", "--input", "-", "--device", "cpu"]
    second = [":", "-np", 1, YOKE, *rank, "--deterministic", "batch"]
    assert "deterministic" in run_yoke(*rank, *second, launcher="mpirun", device=None, status=2).stderr


@pytest.mark.parametrize("fault", [numpy.nan, numpy.inf])
def test_a_fault_in_one_part_of_a_sum_fails_its_request(tmp_path, fault):
    tensors = seeded_tensors(tiny())
    tensors["model.layers.1.mlp.down_proj.weight"][3, -1] = fault
    model = write_model(tmp_path, tiny(), tensors)
    (record,) = generate(model, [{"prompt_token_ids": [1, 2]}], "--deterministic", "ranks", ranks=2, status=2)
    assert "NaN" in record["error"]
