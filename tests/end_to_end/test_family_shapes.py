"""The shapes of Qwen3.5 and Gemma 4, planned at their full size and run with random weights at a small one."""

import json

import pytest
from harness import ROOT, YOKE, from_json_lines, run, run_yoke
from tiny_models import write_config

SHAPES = ROOT / "configs" / "shapes"
SMALL = {"hidden_size": 128, "vocab_size": 512, "num_attention_heads": 8, "max_position_embeddings": 512}
SMALL |= {"intermediate_size": 128, "moe_intermediate_size": 16}


def plan(model, *flags):
    return from_json_lines(run([YOKE, "plan", "--json", "--model", model, "--gpu-memory", "141GB", *flags]).stdout)


def bench(folder, name, changes, device):
    write_config(folder, json.loads((SHAPES / name / "config.json").read_text()) | SMALL | changes)
    flags = ["--random-weights", "--json", "--max-num-seqs", 8, "--decode", "4x64", "8x64"]
    return from_json_lines(run_yoke("bench", "--model", folder, *flags, device=device).stdout)


def bytes_per_sequence(rows):
    return (rows[1]["step_bytes"] - rows[0]["step_bytes"]) / 4


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("qwen3.5-27b", 53.8), ("qwen3.5-35b-a3b-fp8", 36.4), ("gemma-4-26b-a4b", 50.5), ("gemma-4-31b", 61.4)],
)
def test_a_shape_has_its_models_size(name, gigabytes):
    rank, fit = plan(SHAPES / name)
    assert rank["weight_bytes"] / 1e9 == pytest.approx(gigabytes, rel=0.05)
    assert fit["fits"]


@pytest.mark.parametrize(
    ("name", "key", "column", "begin", "end"),
    [
        ("qwen3.5-27b", "linear_value_heads", "linear heads", 24, 48),
        ("gemma-4-31b", "window_kv_heads", "with a window", 8, 16),
    ],
)
def test_the_plan_shows_a_ranks_other_heads(name, key, column, begin, end):
    assert plan(SHAPES / name, "--ranks", 2)[1][key] == [begin, end]
    lines = run([YOKE, "plan", "--model", SHAPES / name, "--ranks", 2]).stdout.splitlines()
    header = next(index for index, line in enumerate(lines) if column in line)
    assert lines[header + 2][lines[header].index(column) :].split()[0] == f"{begin}-{end - 1}"


def test_gemma_needs_only_the_last_window_of_a_long_context():
    rank, fit = plan(SHAPES / "gemma-4-31b", "--max-model-len", 32000, "--max-num-seqs", 1, "--kv-cache-tokens", 32000)
    assert rank["kv_bytes_per_token"] == 2 * 2 * (50 * 16 * 256 + 10 * 4 * 512)
    assert fit["window_cache_tokens"] < fit["kv_cache_tokens"] / 4


def test_a_step_moves_each_state_both_ways(tmp_path, device):
    changes = {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 3}
    state = 3 * 3 * 4 * (128 * 128 + 3 * 3 * 128)
    cache = 64 * 2 * 2 * 4 * 256
    assert bytes_per_sequence(bench(tmp_path, "qwen3.5-27b", changes, device)) == pytest.approx(
        2 * state + cache, rel=0.01
    )


def test_a_step_reads_each_kind_of_layer_as_far_as_it_sees(tmp_path, device):
    changes = {"num_hidden_layers": 3, "num_key_value_heads": 4, "num_global_key_value_heads": 1, "sliding_window": 16}
    cache = 2 * 2 * (2 * 16 * 4 * 256 + 64 * 512)
    assert bytes_per_sequence(bench(tmp_path, "gemma-4-31b", changes, device)) == pytest.approx(cache, rel=0.01)


@pytest.mark.parametrize(
    ("name", "experts"), [pytest.param("qwen3.5-35b-a3b-fp8", 256, marks=pytest.mark.slow), ("gemma-4-26b-a4b", 128)]
)
def test_random_weights_spread_tokens_over_the_experts(tmp_path, device, name, experts):
    changes = {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    uniform = experts * (1 - (1 - 8 / experts) ** 8)
    assert bench(tmp_path, name, changes, device)[1]["experts_read"] == pytest.approx(uniform, rel=0.15)


def test_plan_tells_apart_the_cache_that_stops_growing():
    text = run([YOKE, "plan", SHAPES / "gemma-4-31b"]).stdout
    assert "81.9 MB, and 819.2 MB within the window" in text
