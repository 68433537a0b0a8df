"""Makes the checkpoints that the accuracy tests run: seeded, and written by transformers.

PYTHONPATH=tests/support python tests/reference/checkpoints.py NAME FOLDER

NAME is a key of MODELS, INT4 or FORMATS, llama-3.2-1b, or smollm2-cut.
None has a tokenizer: prompt them with token ids.
"""

import dataclasses
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import formats
import torch
from harness import ROOT, SMOLLM2
from multimodal import REAL_HEADS, TEXT_MODELS, WRAPPED, adjust_seeded, wrap
from safetensors.torch import load_file, save_file
from tiny_models import shape, write_config
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import logging

logging.set_verbosity_error()
logging.disable_progress_bar()

# Inside a quantized checkpoint: the same model with plain float32 weights.
DEQUANTIZED = "dequantized"


LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
RARE_YARN_OPTIONS = {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5}
MULTIPLIERS = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.09,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.7,
}
# Few sizes divide evenly among ranks or are multiples of a kernel's tile.
DENSE = {
    "llama2": shape("llama", 3, 256, (8, 8, 64), 344, 515, "float16", rope_scaling={"type": "linear", "factor": 2.0}),
    "llama3": shape(
        *("llama", 4, 288, (9, 3, 64), 424, 1003),
        tie_word_embeddings=True,
        rope_theta=500000.0,
        rope_scaling=LLAMA3_ROPE | {"original_max_position_embeddings": 64},
    ),
    # A head size off the tuned path, and so few tokens that some ranks own none.
    "llama-biased": shape(
        *("llama", 3, 200, (10, 1, 40), 75, 11, "float32"),
        attention_bias=True,
        mlp_bias=True,
        rope_scaling={"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64} | RARE_YARN_OPTIONS,
    ),
    "mistral": shape("mistral", 3, 256, (8, 2, 128), 448, 768, sliding_window=24, rope_theta=1e6),
    "qwen2": shape(
        *("qwen2", 4, 224, (14, 2, 64), 600, 1000),
        use_sliding_window=True,
        sliding_window=40,
        max_window_layers=2,
        rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    ),
    "qwen3": shape("qwen3", 3, 192, (10, 5, 128), 384, 999, tie_word_embeddings=True, rope_theta=1e6),
    "granite": shape(
        "granite", 3, 192, (8, 4, 64), 416, 600, mlp_bias=True, max_position_embeddings=4096, **MULTIPLIERS
    ),
}


def with_experts(family, hidden, heads, ffn, count, per_token, **more):
    sizes = {"num_local_experts": count, "num_experts_per_tok": per_token, "max_position_embeddings": 4096}
    return shape(family, 3, hidden, heads, ffn, 600, **sizes, **more)


# Up to two or three ranks split these experts by width, and more take them whole. Some of five get none of Mixtral's.
QWEN3_MOE = with_experts("qwen3_moe", 256, (6, 2, 64), 320, 12, 4, moe_intermediate_size=384)
MIXTRAL = with_experts("mixtral", 256, (8, 2, 128), 256, 4, 2, sliding_window=24)
GRANITE_MOE = with_experts("granitemoe", 192, (6, 3, 64), 264, 7, 3, tie_word_embeddings=True, **MULTIPLIERS)
GPT_OSS = with_experts("gpt_oss", 160, (8, 2, 64), 288, 8, 4, sliding_window=20)
EXPERTS = {
    "qwen3_moe": QWEN3_MOE | {"norm_topk_prob": True},
    "qwen3_moe-stacked": QWEN3_MOE | {"mlp_only_layers": [1]},
    "mixtral": MIXTRAL,
    "mixtral-stacked": MIXTRAL,
    "granitemoe": GRANITE_MOE,
    "granitemoe-stacked": GRANITE_MOE,
    "gpt_oss": GPT_OSS,
    # The router's bias sends every token to expert 5, and none to the others.
    "gpt_oss-one-expert": GPT_OSS | {"num_experts_per_tok": 1},
}
# No rounding changes which experts these choose, so their error is that of the arithmetic alone.
WITHOUT_TIES = {f"{name}-without-ties": EXPERTS[name] for name in ("qwen3_moe", "mixtral", "gpt_oss")}
MODELS = DENSE | EXPERTS | WITHOUT_TIES | TEXT_MODELS | WRAPPED | REAL_HEADS
# These keep the older layout of config.json. The others get the one that transformers writes today.
OLDER_LAYOUT = {"llama2", "llama3", "gemma3-wrapped", "gemma4-experts-wrapped"}
SHARDED = {"llama3", "qwen2"}

# On two ranks, each gets three 64-wide heads: a group and a half of 128. The FFN has five such groups.
INT4_SHAPE = shape("qwen2", 2, 256, (6, 2, 64), 640, 520, "float16")


@dataclasses.dataclass(frozen=True)
class Int4:
    """Schemes that differ only in `layout` hold the same weights."""

    layout: str  # "awq", "gptq" or "gptq_v2"
    group_size: int  # -1 is per channel.
    symmetric: bool = False
    # Real tools order the inputs of q, k and v alike ("shared"), as also of gate and up, but nothing says they must.
    act_order: str = ""


INT4 = {
    "awq-128": Int4("awq", 128),
    "gptq-v1-128": Int4("gptq", 128),
    "gptq-v2-128": Int4("gptq_v2", 128),
    "awq-32": Int4("awq", 32),
    "awq-64": Int4("awq", 64),
    "gptq-v1-per-channel": Int4("gptq", -1, symmetric=True),
    "gptq-v1-act-order-128": Int4("gptq", 128, symmetric=True, act_order="shared"),
    "gptq-v2-act-order-64": Int4("gptq_v2", 64, act_order="separate"),
}


@dataclasses.dataclass(frozen=True)
class Format:
    model: str  # Of MODELS.
    quantize: Callable
    settings: dict | None  # None leaves it to `--quantization fp8`.
    dense: tuple = ("mlp.gate", "router")  # Parts of the names of the modules that stay so.
    side_file: str = ""
    fp8_inputs: bool = False  # Whether a GPU may quantize the inputs of its matrices, experts aside.
    wrapped: bool = False

    def converts(self, module):
        return ".layers." in module and not any(f".{part}." in f"{module}." for part in self.dense)


def compressed_tensors(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}


def fp8(*block):
    return {"quant_method": "fp8", "activation_scheme": "dynamic"} | ({"weight_block_size": block} if block else {})


FP8_BLOCKS = partial(formats.fp8_blocks, block=(128, 128))
PACKED_INT4 = partial(compressed_tensors, "pack-quantized", type="int", num_bits=4, strategy="group")
DENSE_IN_QWEN3_5 = ("mlp.gate", "conv1d", "in_proj_a", "in_proj_b", "shared_expert_gate")
FORMATS = {
    "fp8-block": Format("qwen3_moe", FP8_BLOCKS, fp8(128, 128)),
    "fp8-block-stacked-e8m0": Format("qwen3_moe-stacked", partial(FP8_BLOCKS, scale_type=torch.float8_e8m0fnu), fp8()),
    # Heads of 40 make the ranks' slices start where no group of 32 can.
    "fp8-block-ragged": Format(
        "llama-biased",
        partial(formats.fp8_blocks, block=(48, 64), scale_name="weight_scale"),
        compressed_tensors("float-quantized", type="float", num_bits=8, strategy="block", block_structure=[48, 64]),
    ),
    "fp8-tensor": Format("llama3", formats.fp8_tensor, fp8(), fp8_inputs=True),
    "fp8-tensor-stacked": Format("mixtral-stacked", formats.fp8_tensor, fp8(), fp8_inputs=True),
    "fp8-channel": Format(
        "mixtral",
        formats.fp8_channels,
        compressed_tensors("float-quantized", type="float", num_bits=8, strategy="channel"),
        dense=("0.self_attn.k_proj", "1.mlp"),
        fp8_inputs=True,
    ),
    "fp8-modelopt": Format(
        "granite",
        formats.fp8_tensor,
        {"quantization": {"quant_algo": "FP8"}},
        side_file="hf_quant_config.json",
        fp8_inputs=True,
    ),
    "fp8-while-loading": Format("granitemoe", formats.while_loading, None, fp8_inputs=True),
    "fp8-while-loading-gpt_oss": Format("gpt_oss", formats.while_loading, None, fp8_inputs=True),
    "mxfp4": Format("gpt_oss", formats.mxfp4, {"quant_method": "mxfp4"}, dense=("router", "self_attn")),
    "mxfp4-packed": Format(
        "qwen3_moe",
        partial(formats.mxfp4, packed=True),
        compressed_tensors("mxfp4-pack-quantized", type="float", num_bits=4, strategy="group", group_size=32),
    ),
    "packed-int4": Format(
        "qwen3_moe", partial(formats.int4, layout="packed", group_size=32, symmetric=True), PACKED_INT4(group_size=32)
    ),
    "packed-int4-zeros-stacked": Format(
        "mixtral-stacked",
        partial(formats.int4, layout="packed", group_size=64),
        PACKED_INT4(group_size=64, symmetric=False),
    ),
    "packed-int4-zeros-act-order": Format(
        "mistral",
        partial(formats.int4, layout="packed", group_size=64, act_order=True),
        PACKED_INT4(group_size=64, symmetric=False, actorder="group"),
    ),
    "gptq-experts-act-order": Format(
        "mixtral",
        partial(formats.int4, layout="gptq", group_size=64, act_order=True),
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True},
    ),
    "awq-experts": Format("mixtral", partial(formats.int4, layout="awq", group_size=128), {"quant_method": "awq"}),
    "gptq-experts": Format(
        "qwen3_moe",
        partial(formats.int4, layout="gptq", group_size=64),
        {"quant_method": "gptq", "bits": 4, "group_size": 64},
    ),
    "fp8-block-qwen3_5_moe": Format("qwen3_5_moe", FP8_BLOCKS, fp8(128, 128), DENSE_IN_QWEN3_5, wrapped=True),
    "fp8-while-loading-qwen3_5": Format("qwen3_5", formats.while_loading, None, ("conv1d",), fp8_inputs=True),
    "awq-qwen3_5": Format(
        "qwen3_5",
        partial(formats.int4, layout="awq", group_size=32),
        {"quant_method": "awq", "group_size": 32},
        DENSE_IN_QWEN3_5,
    ),
    "packed-int4-qwen3_5_moe": Format(
        "qwen3_5_moe",
        partial(formats.int4, layout="packed", group_size=32, symmetric=True),
        PACKED_INT4(group_size=32),
        ("mlp.gate", "conv1d"),
    ),
    "fp8-tensor-gemma3": Format("gemma3", formats.fp8_tensor, fp8(), fp8_inputs=True, wrapped=True),
    "gptq-gemma4-experts": Format(
        "gemma4-experts",
        partial(formats.int4, layout="gptq", group_size=32),
        {"quant_method": "gptq", "group_size": 32},
    ),
    "mxfp4-gemma4-experts": Format(
        "gemma4-experts",
        partial(formats.mxfp4, packed=True),
        compressed_tensors("mxfp4-pack-quantized", type="float", num_bits=4, strategy="group", group_size=32),
    ),
}


def has_router(name):
    config = MODELS.get(FORMATS[name].model if name in FORMATS else name, {})
    return "num_experts_per_tok" in config or "top_k_experts" in config


def seeded_model(config, device="cpu"):
    """Every norm, bias and weight matters to the result, and attention is far from uniform."""
    with torch.device("meta"):
        kind = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
        model = kind.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    model.to(getattr(torch, config["torch_dtype"])).to_empty(device=device).tie_weights()
    generator = torch.Generator(device).manual_seed(0)
    for name, values in model.named_parameters():
        if "norm" in name:
            mean, deviation = 1, 0.2
        else:
            mean, deviation = 0, 0.3 if name.endswith("bias") else 1.3 * values.shape[-1] ** -0.5
        values.data.normal_(mean, deviation, generator=generator)
    if config["model_type"].startswith(("qwen3_5", "gemma")):
        adjust_seeded(model, generator)
    return model


def separate_experts(model, count):
    """Routers read only the first `count` channels, where a token has evenly spaced values that no block changes."""
    generator = torch.Generator().manual_seed(2)
    for key, weights in model.named_parameters():
        values = weights.data
        if key.endswith("embed_tokens.weight"):
            values[:, :count] = torch.rand(len(values), count, generator=generator).argsort() / count - 0.5
        elif key.endswith(("mlp.gate.weight", "router.weight")):
            values.zero_()[range(count), torch.randperm(count, generator=generator)] = 4
        elif key.endswith("post_attention_layernorm.weight"):
            values[:count] = 1
        elif key.endswith(("o_proj.weight", "o_proj.bias", "router.bias")):
            values[:count] = 0
        elif "down_proj" in key:
            values.narrow(-1 if model.config.model_type == "gpt_oss" else 1, 0, count).zero_()


def named_model(name):
    model = seeded_model(MODELS[name])
    for key, values in model.named_parameters():
        if name.startswith("gpt_oss") and key.endswith("gate_up_proj"):
            values.data[..., ::7] *= 6  # Some reach the clamp.
        if name.endswith("one-expert") and key.endswith("router.bias"):
            values.data[5] = 50
    if name in WITHOUT_TIES:
        separate_experts(model, MODELS[name]["num_local_experts"])
    return model


def write_dense(name, folder):
    shard_size = "2MB" if name in SHARDED else "1GB"
    named_model(name).save_pretrained(folder, max_shard_size=shard_size, save_original_format="stacked" not in name)
    if name in OLDER_LAYOUT:
        write_config(folder, MODELS[name])


def quantization_config(scheme):
    config = {"bits": 4, "group_size": scheme.group_size}
    if scheme.layout == "awq":
        return config | {"quant_method": "awq", "version": "gemm", "zero_point": True}
    options = {"checkpoint_format": scheme.layout, "sym": scheme.symmetric, "desc_act": bool(scheme.act_order)}
    return config | {"quant_method": "gptq"} | options


def write_int4(scheme, folder):
    """The dequantized twin is computed from the drawn codes, so it owes nothing to any packing or unpacking."""
    model = seeded_model(INT4_SHAPE)
    tensors = dict(model.state_dict())
    generator = torch.Generator().manual_seed(1)
    for name, module in model.named_modules():
        if not name.endswith("_proj"):
            continue
        outputs, inputs = tensors.pop(f"{name}.weight").shape
        groups = torch.arange(inputs) // (scheme.group_size if scheme.group_size > 0 else inputs)
        if scheme.act_order:
            orderer = generator if scheme.act_order == "separate" else torch.Generator().manual_seed(inputs)
            groups = groups[torch.randperm(inputs, generator=orderer)]
        per_group = (int(groups.max()) + 1, outputs)
        codes = torch.randint(16, (inputs, outputs), generator=generator)
        zeros = torch.full(per_group, 8) if scheme.symmetric else torch.randint(16, per_group, generator=generator)
        scales = ((0.5 + torch.rand(per_group, generator=generator)) / (5 * inputs**0.5)).half()
        module.weight.data = ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()
        packed = formats.pack_module(scheme.layout, codes, zeros, scales, groups)
        tensors |= {f"{name}.{part}": values for part, values in packed.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_config(folder, INT4_SHAPE | {"quantization_config": quantization_config(scheme)})
    model.float().save_pretrained(folder / DEQUANTIZED)


def quantize_in_place(scheme, weights):
    tensors, values = scheme.quantize(weights)
    weights.copy_(values)
    return tensors


def quantize_experts(scheme, name, stack):
    """The tensors that take the place of `name`, a stack of experts, as the family's publishers lay them out."""
    family = MODELS[scheme.model]["model_type"]
    if "stacked" in scheme.model or family in ("gpt_oss", "granitemoe"):
        experts = [quantize_in_place(scheme, slab.T if family == "gpt_oss" else slab) for slab in stack]
        stacks = {part: torch.stack([expert[part] for expert in experts]) for part in experts[0]}
        if family == "gpt_oss" and "weight" in stacks:
            stacks["weight"] = stacks["weight"].mT
        return {name + part.removeprefix("weight"): values for part, values in stacks.items()}
    block, _, kind = name.rpartition(".")
    modules = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}[kind]
    if family == "mixtral":
        block, modules = block.replace("mlp", "block_sparse_moe"), ("w1", "w3") if len(modules) == 2 else ("w2",)
    return {
        f"{block}.{expert}.{module}.{part}": values
        for expert, slab in enumerate(stack)
        for module, weights in zip(modules, slab.chunk(len(modules)), strict=True)
        for part, values in quantize_in_place(scheme, weights).items()
    }


@torch.no_grad()
def write_format(scheme, folder):
    torch.manual_seed(1)
    config = MODELS[scheme.model]
    model = named_model(scheme.model).float()
    tensors = {name: values for name, values in model.named_buffers() if name.endswith("layer_scalar")}
    for name, weights in model.named_parameters():
        module = name.removesuffix(".weight")
        if weights.dim() == 1 or name.endswith("bias") or not scheme.converts(module):
            tensors[name] = weights.to(getattr(torch, config["torch_dtype"]))
        elif weights.dim() == 3:
            tensors |= quantize_experts(scheme, name, weights)
        else:
            tensors |= {f"{module}.{part}": values for part, values in quantize_in_place(scheme, weights).items()}
    if scheme.wrapped:
        config = wrap(config)
        tensors = {name.replace("model.", "model.language_model."): values for name, values in tensors.items()}
    save_file({name: values.contiguous() for name, values in tensors.items()}, folder / "model.safetensors")
    write_config(folder, config | ({} if scheme.side_file else {"quantization_config": scheme.settings}))
    if scheme.side_file:
        (folder / scheme.side_file).write_text(json.dumps(scheme.settings))
    model.save_pretrained(folder / DEQUANTIZED)


def write_smollm2_cut(whole, folder):
    """The first layers and tokens of the real model: under 25 MB, to carry to a machine with no network."""
    layers, vocabulary = 2, 8192
    tensors = {
        name: values[:vocabulary].clone() if "embed_tokens" in name else values
        for name, values in load_file(whole / "model.safetensors").items()
        if ".layers." not in name or int(name.split(".")[2]) < layers
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((whole / "config.json").read_text())
    write_config(folder, config | {"num_hidden_layers": layers, "vocab_size": vocabulary})


def download(model_id):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model_id, allow_patterns=["config.json", "*.safetensors*", "tokenizer*.json"]))


def write_checkpoint(name, folder, device="cpu"):
    """`device` is where the large model's weights are drawn."""
    folder.mkdir(parents=True, exist_ok=True)
    if name in MODELS:
        write_dense(name, folder)
    elif name in FORMATS:
        write_format(FORMATS[name], folder)
    elif name in INT4:
        write_int4(INT4[name], folder)
    elif name == "smollm2-cut":
        write_smollm2_cut(download(SMOLLM2), folder)
    else:
        config = json.loads((ROOT / "configs" / "shapes" / name / "config.json").read_text())
        seeded_model(config, device).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(f"{__doc__}\nThe keys: {', '.join(MODELS | INT4 | FORMATS)}")
    write_checkpoint(sys.argv[1], Path(sys.argv[2]))
