"""How a job of yoke's ends under yokerun when its reader is slow, stalls or leaves."""

import contextlib
import os
import select
import subprocess
import time

import pytest
from harness import from_json_lines, session_members, started, to_json_lines, wait_until, yoke_command
from processes import mpirun_of

# Their records fill a pipe many times over.
REQUESTS = to_json_lines([{"id": "x" * 10000, "prompt_token_ids": [1], "max_tokens": 1}] * 40)


def generate_command(model, ranks=2):
    flags = ["--model", model, "--random-weights", "--input", "-", "--step-timeout", 2]
    return yoke_command("generate", *flags, ranks=ranks, launcher="yokerun")


@contextlib.contextmanager
def job_with_full_pipe(command, streams=("stdout",)):
    """Gives the job, which has had REQUESTS on a stdin that stays open, and the end of the pipe that nobody reads."""
    outlet, inlet = os.pipe()
    with (
        open(outlet) as reader,
        open(inlet, "w") as writer,
        started(command, stdin=subprocess.PIPE, **dict.fromkeys(streams, writer)) as job,
    ):
        job.stdin.write(REQUESTS)
        job.stdin.flush()
        wait_until(lambda: not select.select([], [writer], [], 0)[1], "the pipe to fill", 30)
        writer.close()
        yield job, reader


@pytest.mark.parametrize(("ranks", "streams"), [(2, ["stdout"]), (1, ["stdout", "stderr"])])
def test_a_failed_job_does_not_wait_for_a_stalled_reader(tiny_shape, ranks, streams):
    with job_with_full_pipe(generate_command(tiny_shape, ranks), streams) as (job, _):
        max(mpirun_of(job.pid).children(), key=lambda rank: rank.environ()["RANK"]).kill()
        wait_until(lambda: not session_members(job.pid), "the job's end", 10)
        assert job.wait() != 0
        if job.stderr:
            stderr = job.stderr.read()
            assert "yoke: error: rank 1 on " in stderr
            assert "the rest of the output is dropped" in stderr


def test_a_job_that_ran_to_its_end_waits_for_its_reader(tiny_shape):
    command = generate_command(tiny_shape)
    with job_with_full_pipe(command) as (clean, clean_reader), job_with_full_pipe(command) as (flawed, flawed_reader):
        flawed.stdin.write("a bad line\n")
        for job in (clean, flawed):
            job.stdin.close()
        time.sleep(7)
        assert (len(from_json_lines(clean_reader.read())), clean.wait(10)) == (40, 0)
        assert (len(from_json_lines(flawed_reader.read())), flawed.wait(10)) == (41, 2)


def test_sigterm_ends_the_wait_for_a_reader(tiny_shape):
    with job_with_full_pipe(generate_command(tiny_shape)) as (job, _):
        mpirun = mpirun_of(job.pid)
        job.stdin.close()
        wait_until(lambda: not mpirun.is_running(), "mpirun to end", 20)
        job.terminate()
        assert job.wait(5) == 143


def test_a_reader_that_leaves_ends_the_job(tiny_shape):
    with job_with_full_pipe(generate_command(tiny_shape)) as (job, reader):
        reader.close()
        wait_until(lambda: not session_members(job.pid), "the job's end", 10)
        assert job.wait() == 141
