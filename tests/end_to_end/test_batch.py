"""yoke generate over JSON Lines: order, bad lines, files as people save them, and resuming after a kill."""

import bz2
import fcntl
import gzip
import json
import lzma
import os
import random
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from batch_job import FLAGS, shape_asked, shape_of
from harness import (
    from_json_lines,
    generate,
    kill_session,
    run,
    run_yoke,
    session_members,
    started,
    to_json_lines,
    wait_until,
    yoke_command,
)


def test_records_come_once_and_in_order(batch):
    requests = batch.write(300)
    records = generate(batch.model, requests, *FLAGS, ranks=2)
    assert shape_of(records) == shape_asked(requests)
    assert list(records[0]) == ["id", "text", "prompt_token_ids", "token_ids", "logprobs", "finish_reason"]


def test_bad_lines_get_error_records_and_the_rest_run(batch):
    bad = {
        "{'prompt': 'a'}": "not valid JSON",
        "[1]": "JSON object",
        '{"id": 5}': "exactly one",
        '{"prompt": "a", "prompt_token_ids": [1]}': "exactly one",
        '{"prompt": "a"}': "tokenizer",
        '{"prompt_token_ids": [1], "max_token": 1}': "'max_tokens'",
        '{"prompt_token_ids": [1], "temperature": "0"}': "'temperature' must be a number",
        '{"prompt_token_ids": [1], "top_p": 7}': "top_p",
        '{"prompt_token_ids": [1.5]}': "prompt_token_ids",
        '{"prompt_token_ids": [512]}': "token id 512",
        json.dumps({"prompt_token_ids": [1] * 4096}): "max_model_len",
        json.dumps({"id": [2**64 + 1], "prompt_token_ids": [1]}): "put it in quotes",
        json.dumps({"prompt_token_ids": [1], "stop_token_ids": [1] * 1025}): "at most 1024 token ids",
        '{"prompt_token_ids": [1], "seed": 1.5}': "'seed' must be a whole number",
        "[" * 1000: "nested",
        '"' + "a" * (17 << 20): "longer than the limit",
    }
    good = '{"prompt_token_ids": [1], "max_tokens": 2.0, "stop": null}'
    batch.input.write_text("".join(f"{line}\n\n{good}\n" for line in bad))
    assert f"{len(bad)} of {2 * len(bad)} lines are bad" in batch.run(status=2)
    records = batch.records()
    for i, cause in enumerate(bad.values()):
        assert records[2 * i]["line"] == 3 * i + 1
        assert cause in records[2 * i]["error"]
        assert len(records[2 * i + 1]["token_ids"]) == 2
    assert records[4]["id"] == 5
    batch.run("--resume", status=2)
    assert batch.records() == records


def test_files_as_people_save_them(batch):
    clean = '{"id": "é☕", "prompt_token_ids": [1]}\n{"prompt_token_ids": [2]}\n'
    outputs = set()
    for text in (clean, "\ufeff" + clean, clean.replace("\n", "\r\n"), clean.replace("\n", "\n \n"), clean.strip()):
        batch.input.write_bytes(text.encode())
        batch.run("--overwrite", "--seed", 1, "--max-tokens", 3)
        outputs.add(batch.output.read_text())
    assert len(outputs) == 1
    assert [record["id"] for record in batch.records()] == ["é☕", 1]
    batch.input.write_bytes(clean.encode("utf-16"))
    assert "UTF-8" in batch.run("--overwrite", status=2)


@pytest.mark.parametrize(
    ("packed", "cause"),
    [
        pytest.param(gzip.compress(b'{"prompt_token_ids": [1]}\n'), "is compressed", id="gzip"),
        pytest.param(bytes.fromhex("28b52ffd 2000 010000"), "is compressed", id="zstd"),
        pytest.param(bz2.compress(b"{}"), "is compressed", id="bzip2"),
        pytest.param(lzma.compress(b"{}"), "is compressed", id="xz"),
        pytest.param(b"PAR1\x15\x04\nPAR1", "is a Parquet file", id="parquet"),
    ],
)
def test_a_packed_input_is_refused_whole(batch, packed, cause):
    batch.input.write_bytes(packed)
    assert f"{batch.input} {cause}" in batch.run(status=2)
    assert not batch.output.exists()


def test_the_logged_seed_repeats_a_job_whose_equal_lines_differ(batch):
    batch.input.write_text(to_json_lines([{"prompt_token_ids": [1], "max_tokens": 8}] * 3))
    seed = batch.run().partition("the seed is ")[2].partition(";")[0]
    first = batch.records()
    assert len({tuple(record["token_ids"]) for record in first}) == 3
    batch.run("--overwrite", "--seed", seed)
    assert batch.records() == first


def test_a_slow_pipe_gets_each_answer_before_its_next_line(batch):
    command = yoke_command("generate", "--model", batch.model, "--input", "-", *FLAGS)
    with started(["timeout", 60, *command], stdin=subprocess.PIPE) as process:
        for request in batch.write(3):
            print(json.dumps(request), file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["id"] == request["id"]
        process.stdin.close()
        assert process.wait(20) == 0


def test_nothing_is_overwritten_unasked_or_for_a_job_that_cannot_start(batch, tmp_path):
    batch.write(2)
    batch.output.write_text("precious\n")
    assert "--overwrite" in batch.run(status=2)
    assert "cannot resume" in batch.run("--resume", status=2)
    batch.run("--overwrite", "--standalone", "--pipeline-parallel-size", 2, status=2)
    batch.model = tmp_path
    batch.run("--overwrite", status=2)
    assert batch.output.read_text() == "precious\n"
    batch.output = batch.input
    assert "both the input and the output" in batch.run("--overwrite", status=2)


def test_a_full_disk_is_a_failure(batch):
    batch.write(2)
    batch.output = "/dev/full"
    assert run(batch.command(ranks=2), 1).stderr.count("No space left") == 1


def test_kills_at_random_moments_lose_and_double_nothing(batch):
    requests = batch.write(1200)
    run(batch.command("--seed", 3, "--dtype", "float32", ranks=2))
    whole, expected = batch.size(), batch.records()
    batch.output.unlink()
    moments = random.Random(0)
    for kill in range(5):
        with started(batch.command("--resume", "--seed", 3, "--dtype", "float32", ranks=2)) as process:
            goal = kill * whole // 7 + moments.randrange(whole // 20) if kill else 0
            wait_until(lambda goal=goal: batch.output.exists() and batch.size() >= goal, "some output")
            kill_session(process.pid)
            wait_until(lambda: not session_members(process.pid), "the ranks to die")
        assert batch.size() < whole
        # As if the kill had come in mid-write.
        os.truncate(batch.output, max(0, batch.size() - moments.randrange(100)))
    assert "resuming after" in run(batch.command("--resume", "--dtype", "float32", ranks=2)).stderr
    records = batch.records()
    assert shape_of(records) == shape_asked(requests)
    # Other batches round differently, which now and then tips a draw. Other noise would change every one.
    assert sum(a["token_ids"] == b["token_ids"] for a, b in zip(records, expected, strict=True)) > 1190


@pytest.mark.parametrize(("launcher", "ending"), [(None, signal.SIGINT), ("yokerun", signal.SIGTERM)])
def test_a_signal_keeps_what_is_finished(batch, launcher, ending):
    requests = batch.write(1200)
    with started(batch.command("--max-num-seqs", 4, launcher=launcher, ranks=2 if launcher else 1)) as process:
        wait_until(batch.size, "some output")
        assert "another job is writing" in batch.run("--overwrite", status=2)
        process.send_signal(ending)
        assert process.wait(20) == 128 + ending
    assert 0 < len(batch.records()) < len(requests)
    batch.run("--resume")
    assert shape_of(batch.records()) == shape_asked(requests)


def test_resume_waits_for_the_ranks_of_a_killed_job(batch):
    requests = batch.write(3)
    with batch.output.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        threading.Timer(2, held.close).start()
        batch.run("--resume")
        assert held.closed
    assert shape_of(batch.records()) == shape_asked(requests)


@pytest.mark.parametrize("suffix", [".jsonl.ahead", ".jsonl.ahead.new"])
def test_an_input_is_not_removed_as_a_file_of_waiting_records(batch, suffix):
    batch.input = batch.output.with_suffix(suffix)
    batch.write(1)
    assert "both the input and the output" in batch.run("--overwrite", status=2)
    assert batch.input.exists()


def test_neither_state_nor_records_land_on_a_file_of_the_user(batch):
    batch.input = batch.output.with_suffix(".jsonl.resume")
    batch.write(3)
    before = batch.input.read_text()
    assert "both the input and the output" in batch.run("--overwrite", status=2)
    with batch.input.open("a") as appended:
        command = yoke_command("generate", "--model", batch.model, "--input", batch.input, *FLAGS)
        assert subprocess.run(list(map(str, command)), stdout=appended, timeout=60, check=False).returncode == 2
    kept, batch.input = batch.input, batch.output.with_name("other.jsonl")
    batch.write(3)
    assert "no job's state" in batch.run(status=2)
    assert kept.read_text() == before


@pytest.mark.parametrize("files", ['--input - --output "$0" --overwrite <"$0"', '--input "$0" >>"$0"'])
def test_yokerun_hides_no_redirection_onto_the_input(batch, files):
    batch.write(3)
    before = batch.input.read_text()
    command = yoke_command("generate", "--model", batch.model, *FLAGS, launcher="yokerun")
    assert "both the input and the output" in run(["sh", "-c", f'"$@" {files}', batch.input, *command], 2).stderr
    assert batch.input.read_text() == before


def test_a_seed_from_a_data_frame_is_the_same_seed(batch):
    requests = [{"id": 0, "prompt_token_ids": [1], "max_tokens": 8, "seed": seed} for seed in (2**40, 2.0**40, 0)]
    whole, floating, other = (record["token_ids"] for record in generate(batch.model, requests, *FLAGS))
    assert whole == floating != other


def test_resume_refuses_another_job(batch, tmp_path):
    batch.model = shutil.copytree(batch.model, tmp_path / "model")
    (batch.model / "special_tokens_map.json").write_text('{"bos_token": "<s>"}')
    batch.write(5)
    batch.run()
    lines = batch.output.read_text().splitlines(keepends=True)
    batch.output.write_text("".join(lines[:3]))
    for file, old, new, cause in [
        (batch.input, "[4]", "[9]", "the input has changed"),
        (batch.model / "config.json", "10000.0", "500.0", "the model has changed"),
        (batch.model / "special_tokens_map.json", "<s>", "<b>", "the model has changed"),
        (batch.output, lines[1], "", "line 2 does not answer"),
        (batch.output, lines[1][:20], "\0" * 20, "line 2 is damaged; the job can go on once"),
        (tmp_path / "out.jsonl.resume", '"format":2', '"format":3', "newer release"),
    ]:
        text = file.read_text()
        file.write_text(text.replace(old, new))
        before = batch.output.read_text()
        assert cause in batch.run("--resume", status=2)
        assert batch.output.read_text() == before
        file.write_text(text)
    batch.run("--resume")
    assert len(batch.records()) == 5


@pytest.mark.parametrize(
    ("first", "then", "change"),
    [
        ("", "--dtype float32", "dtype has changed from bfloat16 to float32"),
        ("--dtype float16", "", "dtype has changed from float16 to bfloat16"),
        ("", "--max-model-len 64", "max_model_len has changed from 4096 to 64"),
        ("--max-model-len 64", "", "max_model_len has changed from 64 to 4096"),
        ("", "--quantization fp8", "quantization has changed from its default to fp8"),
        ("", "--kv-cache-dtype fp8", "kv_cache_dtype has changed from its default to fp8"),
        ("", "--top-k 3", "top_k has changed from its default to 3"),
        ("--temperature 0.7", "--temperature 0.3", "temperature has changed from 0.7 to 0.3."),
        ('--default-chat-template-kwargs {"a":1}', "", 'kwargs has changed from {"a":1} to its default'),
        ("--ignore-eos", "", "ignore_eos has changed from true to its default"),
        ("--seed 1", "--seed 2", "seed has changed from 1 to 2"),
    ],
)
def test_resume_names_a_changed_setting(batch, first, then, change):
    requests = batch.write(3)
    batch.run(*first.split())
    kept = batch.keep(2)
    assert change in batch.run("--resume", *then.split(), status=2)
    assert batch.output.read_text() == kept
    batch.run("--resume", *first.split())
    assert shape_of(batch.records()) == shape_asked(requests)


def test_resume_takes_settings_that_alter_no_result(batch):
    sampling = ["--top-p", 0.9, "--stop-token-ids", 511, "--presence-penalty", 0.1, "--seed", 2**64 - 1]
    batch.write(3)
    batch.run(*sampling)
    batch.keep(2)
    batch.run("--resume", *sampling, "--dtype", "bfloat16", "--max-model-len", 4096, "--max-num-seqs", 2)
    assert len(batch.records()) == 3


@pytest.mark.parametrize(
    ("first", "then", "prompt", "max_tokens", "resumes"),
    [
        (128, 64, 1, 8, True),
        (64, 128, 1, 8, True),
        (128, 64, 200, 8, True),
        (128, 64, 1, 100, False),
        (64, 128, 1, 100, False),
        (64, 128, 100, 8, False),
        (64, 128, 200, 8, True),
        (64, 128, 0, 8, True),
    ],
)
def test_a_context_that_follows_memory_may_change_until_a_record_shows_it(
    batch, first, then, prompt, max_tokens, resumes
):
    batch.input.write_text(to_json_lines([{"prompt_token_ids": [1] * prompt, "max_tokens": max_tokens}] * 2))
    batch.run("--kv-cache-tokens", first, status=None)
    batch.keep(1)
    stderr = batch.run("--resume", "--kv-cache-tokens", then, status=None)
    assert (f"max_model_len has changed from {first} to {then}" not in stderr) == resumes
    assert len(batch.records()) == (2 if resumes else 1)


# A child's peak starts at its parent's, so the parent must be small. Polling would miss a peak at the job's end.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def test_memory_does_not_grow_with_the_file(batch):
    def peak_megabytes(lines):
        line = json.dumps({"id": "x" * 40_000, "prompt_token_ids": [1], "max_tokens": 1}) + "\n"
        batch.input.write_text(line * lines)
        env = {"ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=1"}
        command = batch.command("--overwrite", "--kv-cache-tokens", 4096)
        peak = int(run([sys.executable, "-c", PRINT_PEAK, *command], env=env).stdout)
        assert batch.size() > len(line) * lines
        batch.input.unlink()
        batch.output.unlink()
        return peak / 1e3

    assert peak_megabytes(5000) - peak_megabytes(1000) < 70  # The file grows by 160 MB.


def test_prompts_and_chats_print_the_text_of_their_records(smollm2):
    flags = ["--model", smollm2, "--temperature", 0, "--max-tokens", 8, "--dtype", "float32"]
    prompt, turn = "The capital of France is", "What is the capital of Italy?"
    requests = [{"prompt": prompt}, {"messages": [{"role": "user", "content": turn}]}]
    raw, chat = (record["text"] for record in generate(smollm2, requests, *flags[2:]))
    assert raw.startswith(" Paris")
    assert "Rome" in chat
    assert run_yoke("generate", *flags, "--prompt", prompt, ranks=2).stdout == raw + "\n"
    both = ["generate", *flags, "--prompt", prompt, "--chat", turn]
    assert run_yoke(*both).stdout == f"{prompt}{raw}\n\n{turn}\n{chat}\n"
    assert [record["text"] for record in from_json_lines(run_yoke(*both, "--json").stdout)] == [raw, chat]
