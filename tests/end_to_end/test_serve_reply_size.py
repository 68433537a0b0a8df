"""max_reply_bytes bounds what the server holds for one reply."""

import contextlib
import json

import pytest
from server import serving, stream_events

COMPLETIONS = "/v1/completions"
# 100 tokens with one log-probability each.
LIMIT = 100 * (8 + 64)


@pytest.fixture(scope="module")
def server(tiny_shape):
    with serving(tiny_shape, "--random-weights", "--threads", 1, "--max-reply-bytes", LIMIT) as running:
        yield running


def assert_refused(answer):
    status, body = answer
    assert (status, body["error"]["code"]) == (400, "reply_too_large")
    assert "max_reply_bytes" in body["error"]["message"]


@pytest.mark.parametrize(
    ("at_limit", "more"),
    [
        ({"prompt": [1] * 10, "n": 10, "echo": True, "logprobs": 0, "max_tokens": 0}, {"n": 11}),
        ({"prompt": [[1] * 50] * 2, "echo": True, "logprobs": 0, "max_tokens": 0}, {"prompt": [[1] * 50, [1] * 51]}),
        ({"prompt": [1] * 100, "echo": True, "logprobs": 0, "max_tokens": 0}, {"logprobs": 1}),
        ({"prompt": [1] * 100, "echo": True, "logprobs": 0, "max_tokens": 0}, {"n": 2, "stream": True}),
        ({"prompt": [1] * 90, "n": 10, "echo": True, "max_tokens": 0}, {"max_tokens": 1}),
        ({"prompt": [1] * 200, "n": 4, "logprobs": 0, "max_tokens": 25}, {"max_tokens": 26}),
        ({"prompt": [1], "n": 2, "max_tokens": 2, "logit_bias": dict.fromkeys(range(56), 1)}, {"n": 3}),
    ],
)
def test_a_request_past_the_limit_is_refused_before_any_work(server, at_limit, more):
    assert server.call(COMPLETIONS, at_limit)[0] == 200
    server.wait_until_idle()
    before = server.metrics()["prompt_tokens_total"]
    assert_refused(server.call(COMPLETIONS, at_limit | more))
    assert server.metrics()["prompt_tokens_total"] == before


def test_a_reply_without_max_tokens_is_refused_only_once_it_outgrows_the_limit(server):
    request = {"prompt": [1], "n": 4, "logprobs": 0}
    assert server.call(COMPLETIONS, request | {"logit_bias": {5: 100}, "stop_token_ids": [5]})[0] == 200
    with contextlib.closing(server.send(COMPLETIONS, request)) as connection:
        response = connection.getresponse()
        assert_refused((response.status, json.load(response)))
        server.wait_until_idle()
        connection.request("POST", COMPLETIONS, json.dumps(request | {"max_tokens": 3}))
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 12


def test_a_stream_may_be_longer(server):
    request = {"prompt": [1], "logprobs": 0, "max_tokens": 300, "stream": True}
    with contextlib.closing(server.send(COMPLETIONS, request)) as connection:
        assert len(stream_events(connection.getresponse().read())) == 300


def test_the_default_limit_refuses_the_largest_request(tiny_shape):
    request = {"prompt": [1] * 4000, "n": 1024, "echo": True, "logprobs": 20, "max_tokens": 0}
    with serving(tiny_shape, "--random-weights") as server:
        assert_refused(server.call(COMPLETIONS, request))
