"""Speculation changes no reply. tests/reference/test_speculation_families.py has the other kinds of model."""

import contextlib
import json

import numpy
import pytest
from harness import ROOT, YOKE, from_json_lines, generate, run, run_yoke
from json_model import json_tokenizer, schema_request
from server import serving
from tiny_models import seeded_tensors, shape, tiny, write_config, write_model

CONFIG = shape("llama", 2, 96, (3, 1, 32), 128, 900, "float32", eos_token_id=0)
NGRAM = ["--speculative-method", "ngram"]
TIGHT = ["--kv-cache-tokens", 128, "--max-model-len", 128]
LAYOUTS = {
    "one rank": (1, []),
    "one sequence a step": (1, ["--max-num-seqs", 1, "--num-speculative-tokens", 15]),
    "two ranks, running ahead": (2, ["--run-ahead", "--max-num-seqs", 4]),
    "three ranks, preempted": (3, [*TIGHT, "--max-num-batched-tokens", 24]),
    "two stages": (2, ["--pipeline-parallel-size", 2, "--max-num-seqs", 4]),
}


def among(*tokens):
    """Few tokens, so that a reply repeats itself now and then."""
    return {"logit_bias": dict.fromkeys(tokens, 100)}


def requests():
    start = {"prompt_token_ids": list(range(40, 75)), "max_tokens": 48, "seed": 3, "temperature": 0}
    a, b = (json_tokenizer().token_to_id(letter) for letter in "ab")
    warm = start | {"temperature": 0.7} | among(a, b)
    listed = {"structured_outputs": {"regex": r'(\{"a": [01]\}, )+'}}
    return [
        start | {"top_logprobs": 3, "prompt_logprobs": True},
        start | {"temperature": 1, "top_k": 4, "top_p": 0.9},
        warm | {"n": 3},
        warm | {"frequency_penalty": 0.3, "presence_penalty": 0.5},
        warm | {"repetition_penalty": 1.02} | among(a, b, 50),
        start | {"stop": ["a" * 13]} | among(a),
        start | {"min_tokens": 21, "stop_token_ids": [b], "logit_bias": {a: 50, b: 100}},
        start | listed,
        start | listed | {"min_tokens": 30, "logit_bias": {0: 100}},
        *(schema_request(seed) | {"max_tokens": 48} for seed in range(2)),
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("target"), CONFIG)
    json_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    """It agrees with the target often, but not always."""
    tensors = seeded_tensors(CONFIG)
    tensors["model.norm.weight"] *= numpy.random.default_rng(1).normal(1, 0.1, CONFIG["hidden_size"]).astype("float32")
    return write_model(tmp_path_factory.mktemp("draft"), CONFIG, tensors)


@pytest.fixture(scope="module")
def plain(model):
    return generate(model, requests())


def rounded_like(expected):
    """Ranks add in another order."""
    if isinstance(expected, dict):
        return {key: rounded_like(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [rounded_like(value) for value in expected]
    return pytest.approx(expected, abs=1e-3) if isinstance(expected, float) else expected


@pytest.mark.parametrize(
    ("method", "layout"),
    [*(("ngram", layout) for layout in LAYOUTS), *(("draft_model", layout) for layout in list(LAYOUTS)[:-1])],
)
def test_records_are_those_without_speculation(model, draft, plain, method, layout):
    ranks, flags = LAYOUTS[layout]
    speculation = NGRAM if method == "ngram" else ["--speculative-model", draft]
    records = generate(model, requests(), *speculation, *flags, ranks=ranks)
    accepted = [record.pop("accepted_draft_tokens") for record in records]
    assert records == rounded_like(plain)
    assert all(count < len(record["token_ids"]) for count, record in zip(accepted, records, strict=True))
    assert sum(accepted) >= 40
    if layout == "one sequence a step":
        assert all(accepted[2:11] if method == "ngram" else accepted[:9])  # A draft model does not see the format.


def test_a_model_accepts_its_own_drafts_at_any_temperature(model, device):
    asked = [{"prompt_token_ids": [5, 6], "max_tokens": 61, "ignore_eos": True, "temperature": t} for t in (0, 1, 2)]
    for record in generate(model, asked, "--speculative-model", model, "--seed", 1, device=device):
        assert record["accepted_draft_tokens"] >= (45 if device == "cpu" else 30)


def drafted(server, name):
    return sum(value for key, value in server.metrics().items() if key.startswith(f"vllm:spec_decode_num_{name}_total"))


def test_the_reasoning_budget_ends_inside_a_draft(scripted_model):
    opened = [{"role": "user", "content": "Weather?"}, {"role": "assistant", "content": "<think>"}]
    body = {"messages": opened, "continue_final_message": True, "temperature": 0, "max_tokens": 40}
    body |= among(ord("a") - ord("!"))
    with serving(scripted_model, "--speculative-config", json.dumps({"method": "ngram"})) as server:
        for budget in range(9, 18):
            for more, answer in [({}, "a" * (32 - budget)), ({"structured_outputs": {"choice": ["yes"]}}, "yes")]:
                _, reply = server.call("/v1/chat/completions", body | more | {"thinking_token_budget": budget})
                message = reply["choices"][0]["message"]
                assert (message["reasoning"], message["content"]) == ("a" * budget, answer)
        server.wait_until_idle()
        assert drafted(server, "draft_tokens") > drafted(server, "accepted_tokens") > drafted(server, "drafts") > 0
        assert drafted(server, "accepted_tokens_per_pos") == drafted(server, "accepted_tokens")


def test_a_cancelled_stream_leaves_nothing_and_the_prefix_cache_stays_right(model, draft, plain):
    first = requests()[0]
    body = {"prompt": first["prompt_token_ids"], "temperature": 0, "return_token_ids": True}
    with serving(model, "--speculative-model", draft, "--run-ahead") as server:
        with contextlib.closing(server.send("/v1/completions", body | {"stream": True, "ignore_eos": True})) as stream:
            response = stream.getresponse()
            for _ in range(80):
                response.readline()
            response.close()
        server.wait_until_idle()
        prompt = body["prompt"] + plain[0]["token_ids"][:30]
        _, reply = server.call("/v1/completions", body | {"prompt": prompt, "max_tokens": 18})
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    assert reply["choices"][0]["token_ids"] == plain[0]["token_ids"][30:]


def test_the_plan_counts_the_draft_model(model, draft):
    def rank(*flags):
        return from_json_lines(run([YOKE, "plan", "--json", "--model", model, *flags]).stdout)[0]

    alone, both = rank(), rank("--speculative-model", draft)
    assert [both[key] / alone[key] for key in ("weight_bytes", "kv_bytes_per_token")] == [2, 2]
    assert both["working_bytes"] > alone["working_bytes"]


def test_bench_verifies_the_drafts_that_it_is_told_to(tiny_shape):
    flags = ["--json", "--random-weights", "--model", tiny_shape, "--decode", "2x32", "--drafts", 4]
    (row,) = from_json_lines(run_yoke("bench", *flags).stdout)
    assert 3.5 < row["drafted_per_token"] <= 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--speculative-method", "draft_model"], "needs speculative_model"),
        (["--speculative-method", "eagle"], "draft_model"),
        (["--speculative-config", '{"method": "ngram", "posterior_alpha": 1}'], "posterior_alpha"),
        (["--num-speculative-tokens", 3], "needs a speculative_method"),
        ([*NGRAM, "--speculative-model", "OTHER"], "speculative_model needs"),
        ([*NGRAM, "--prompt-lookup-min", 5, "--prompt-lookup-max", 4], "prompt_lookup_min"),
        (["--speculative-model", "SAME", "--prompt-lookup-min", 3], "needs speculative_method ngram"),
        (["--speculative-model", "OTHER"], "vocabulary"),
        (["--speculative-model", "/missing/draft"], "speculative_model"),
        (["--speculative-model", "SAME", "--pipeline-parallel-size", 2], "pipeline_parallel_size"),
    ],
    ids=str,
)
def test_refusals(model, tmp_path, flags, cause):
    write_config(tmp_path, tiny())
    words = [{"OTHER": tmp_path, "SAME": model}.get(word, word) for word in flags]
    result = run([YOKE, "plan", "--model", model, *words], status=None)
    assert result.returncode != 0
    assert cause in result.stderr


def test_a_flag_switches_off_the_draft_model_of_a_config(model, tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text("speculative_model: /missing/draft\nnum_speculative_tokens: 3\n")
    request = {"prompt_token_ids": [1, 2], "max_tokens": 2}
    (record,) = generate(model, [request], "--config", config, "--speculative-method", "none")
    assert "accepted_draft_tokens" not in record


def test_recurrent_models_are_refused(model):
    recurrent = ROOT / "configs" / "shapes" / "qwen3.5-27b"
    for flags in (["--model", recurrent, *NGRAM], ["--model", model, "--speculative-model", recurrent]):
        result = run_yoke("generate", "--random-weights", "--prompt", "a", *flags, status=None)
        assert result.returncode != 0
        assert "speculative_method) does not work with qwen3_5" in result.stderr
