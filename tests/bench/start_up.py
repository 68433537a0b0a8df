"""Times a launch to its first token from real files, and finds the memory that a rank takes."""

import json
import math
import os
import random
import resource
import statistics
import struct
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import from_json_lines, gpu_memory_used, run_yoke, started, to_json_lines, yoke_command


def tensor_shapes(config):
    hidden, ffn = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden], "mlp.down_proj": [hidden, ffn]}
    layer |= {f"mlp.{name}_proj": [ffn, hidden] for name in ("gate", "up")}
    layer |= {f"self_attn.{name}_proj": [keys if name in "kv" else hidden, hidden] for name in "qkvo"}
    shapes = {name: [config["vocab_size"], hidden] for name in ("model.embed_tokens", "lm_head")}
    shapes["model.norm"] = [hidden]
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def write_checkpoint(shape, folder):
    """A Llama in bfloat16, whose values repeat one random block: drawing 8 billion would take minutes."""
    config = (shape / "config.json").read_text()
    (folder / "config.json").write_text(config)
    header, size = {}, 0
    for name, dimensions in tensor_shapes(json.loads(config)).items():
        end = size + 2 * math.prod(dimensions)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": dimensions, "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    block = b"".join(struct.pack("<f", random.gauss(0, 0.02))[2:] for _ in range(65521)) * 256
    with (folder / "model.safetensors").open("wb", buffering=0) as file, ThreadPoolExecutor(8) as pool:
        start = file.write(struct.pack("<Q", len(text)) + text)
        offsets = range(0, size, len(block))
        list(pool.map(lambda at: os.pwrite(file.fileno(), memoryview(block)[: size - at], start + at), offsets))


def seconds_to_first_token(folder):
    request = to_json_lines([{"prompt_token_ids": list(range(32)), "max_tokens": 1}])
    (folder / "in.jsonl").write_text(request)
    command = yoke_command("generate", "--model", folder, "--input", folder / "in.jsonl", device="cuda")
    began = time.monotonic()
    with started(command) as job:
        line = job.stdout.readline()
        seconds = time.monotonic() - began
        assert job.wait(30) == 0, job.stderr.read()
    assert len(json.loads(line)["token_ids"]) == 1
    return seconds


def gpu_bytes_beyond_weights_and_kv(shape):
    """At the peak of a job that prefills whole steps and captures every batch bucket."""
    tokens = 32768
    rank = from_json_lines(run_yoke("plan", "--model", shape, "--json", device=None).stdout)[0]
    requests = [{"prompt_token_ids": [i] * 32, "max_tokens": 8 + i // 4, "ignore_eos": True} for i in range(256)]
    before = peak = gpu_memory_used()
    flags = ["--model", shape, "--random-weights", "--kv-cache-tokens", tokens, "--input", "-"]
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_yoke, "generate", *flags, device="cuda", stdin=to_json_lines(requests))
        while not job.done():
            peak = max(peak, gpu_memory_used())
        job.result()
    return peak - before - rank["weight_bytes"] - tokens * rank["kv_bytes_per_token"]


def measure(shape):
    """Call it before any other job, as the host's peak is that of all child processes so far."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write_checkpoint(shape, Path(folder))
        seconds = [seconds_to_first_token(Path(folder)) for _ in range(3)]
    host = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    return {
        "first_token_s": round(statistics.median(seconds), 2),
        "slowest_s": round(max(seconds), 2),
        "host_gib": round(host / 2**30, 2),
        "gpu_gib": round(gpu_bytes_beyond_weights_and_kv(shape) / 2**30, 2),
    }
