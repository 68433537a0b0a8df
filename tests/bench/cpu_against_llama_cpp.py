"""Decode speed at batch 1 on the CPU, beside llama.cpp on the same cores and the same 16-bit weights.

Needs llama.cpp's llama-bench and the gguf package. Rounds alternate between the programs, and each setting's median
is reported. The ratio is against llama.cpp's fastest setting; the status is 1 if it is below 0.9.
"""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

YOKE = Path(__file__).resolve().parents[2] / os.environ.get("YOKE_BUILD", "build") / "bin" / "yoke"
REQUIRED_RATIO = 0.9


def write_gguf(folder, path, dtype):
    """For timing only: there is no tokenizer, and query and key rows keep the checkpoint's order."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        kind = gguf.GGMLQuantizationType[dtype if tensor.dim() == 2 else "F32"]
        values = gguf.quantize(tensor.to(torch.float32).numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output_of(*command):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=600)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr}")
    return json.loads(result.stdout)


def measure(folder, converted, options):
    """Yields each setting's name and tokens a second."""
    yoke = ["--device", "cpu", "--threads", options.threads, "--decode", f"1x{options.context}", "--json"]
    yield "Yoke", output_of(YOKE, "bench", "--model", folder, *yoke)["tokens_per_s"]
    llama = ["-t", options.threads, "-d", options.context, "-p", 0, "-n", 32, "-r", 3, "-fa", "0,1", "-o", "json"]
    for dtype, path in converted.items():
        for case in output_of(options.llama_bench, "-m", path, *llama):
            name = f"llama.cpp b{case['build_number']}, {dtype}, flash attention {case['flash_attn']}"
            yield name, statistics.median(case["samples_ts"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a one-file Llama on the hub")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    folder = Path(snapshot_download(options.model, allow_patterns=["config.json", "model.safetensors"]))
    speeds = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        converted = {dtype: Path(scratch) / f"{dtype}.gguf" for dtype in ("F16", "BF16")}
        for dtype, path in converted.items():
            write_gguf(folder, path, dtype)
        for _ in range(options.rounds):
            for name, speed in measure(folder, converted, options):
                speeds[name].append(speed)

    medians = {name: statistics.median(values) for name, values in speeds.items()}
    for name, values in speeds.items():
        print(f"{medians[name]:7.1f} tokens/s ({min(values):.1f} to {max(values):.1f})  {name}")
    ratio = medians.pop("Yoke") / max(medians.values())
    print(f"{ratio:.2f}x llama.cpp's best, at 1x{options.context} on {options.threads} threads")
    return int(ratio < REQUIRED_RATIO)


if __name__ == "__main__":
    sys.exit(main())
