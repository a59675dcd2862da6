"""Writes checkpoints with random weights in the shapes of real models, for vllm_serving.py.

    python bench/vllm_models.py FOLDER llama-nvfp4 llama-bf16

One decoder layer is drawn, and stored once for each layer of the model. Quantized layers get random codes, in
compressed-tensors' dialect, under scales that give them about the spread of the unquantized ones.
"""

import argparse
import concurrent.futures
import functools
import json
import multiprocessing
from pathlib import Path

import torch
from safetensors.torch import save_file

COMMON = {"head_dim": 128, "num_attention_heads": 32, "max_position_embeddings": 8192, "hidden_act": "silu"}
COMMON |= {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": False, "dtype": "bfloat16"}
LLAMA = COMMON | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128256}
LLAMA |= {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
QWEN = COMMON | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936}
QWEN |= {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "num_key_value_heads": 4}
QWEN |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {"llama": LLAMA, "qwen": QWEN}  # Llama-3-8B and Qwen3-30B-A3B
TINY = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 1024}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TINY |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SCHEMES = {
    "nvfp4": ("nvfp4-pack-quantized", {"type": "float", "strategy": "tensor_group", "group_size": 16}),
    "int4": ("pack-quantized", {"type": "int", "strategy": "group", "group_size": 128}),
}
SPREAD = 0.02


def config_of(name, tiny):
    model, format = name.split("-")
    config = {key: TINY.get(key, value) if tiny else value for key, value in MODELS[model].items()}
    if format in SCHEMES:
        storage, weights = SCHEMES[format]
        weights = weights | {"num_bits": 4, "symmetric": True, "dynamic": False}
        group = {"targets": ["Linear"], "format": storage, "weights": weights, "input_activations": None}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": storage,
            "config_groups": {"group_0": group},
            "ignore": ["lm_head", r"re:.*\.gate$"],
        }
    return config


def normal(*shape, spread=SPREAD):
    return torch.empty(shape, dtype=torch.bfloat16).normal_(0, spread)


def ones(length):
    return torch.ones(length, dtype=torch.bfloat16)


def draw_linear(format, rows, columns):
    if format == "bf16":
        return {"weight": normal(rows, columns)}
    codes = torch.empty(rows, columns // 16, dtype=torch.int64).random_(-(2**63), None)
    factors = torch.empty(rows, columns // SCHEMES[format][1]["group_size"]).uniform_(0.5, 1.5)
    if format == "int4":
        # -8, stored as 0, becomes zero. With a mean below zero, every prompt would end in one of two states.
        pairs = codes.view(torch.uint8)
        pairs |= (pairs % 16 == 0).byte() * 0x08 | (pairs < 16).byte() * 0x80
        return {
            "weight_packed": codes.view(torch.int32),
            "weight_scale": (factors * SPREAD / 4.2).bfloat16(),  # 4.2 is the codes' own spread.
            "weight_shape": torch.tensor([rows, columns]),
        }
    return {
        "weight_packed": codes.view(torch.uint8),
        "weight_scale": (factors * 160).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([160 * 2.9 / SPREAD]),  # And 2.9 is theirs.
    }


@functools.cache
def draw_layer(name, tiny):
    config, format = config_of(name, tiny), name.split("-")[1]
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    torch.manual_seed(0)
    plain = {"input_layernorm": ones(hidden), "post_attention_layernorm": ones(hidden)}
    linear = {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    linear |= {"self_attn.k_proj": (keys, hidden), "self_attn.v_proj": (keys, hidden)}
    blocks, inner = ["mlp"], config["intermediate_size"]
    if experts := config.get("num_experts"):
        plain |= {"self_attn.q_norm": ones(head), "self_attn.k_norm": ones(head)}
        plain["mlp.gate"] = normal(experts, hidden)
        blocks, inner = [f"mlp.experts.{index}" for index in range(experts)], config["moe_intermediate_size"]
    for block in blocks:
        linear |= {f"{block}.gate_proj": (inner, hidden), f"{block}.up_proj": (inner, hidden)}
        linear[f"{block}.down_proj"] = (hidden, inner)
    tensors = {f"{module}.weight": value for module, value in plain.items()}
    for module, shape in linear.items():
        tensors |= {f"{module}.{part}": value for part, value in draw_linear(format, *shape).items()}
    return tensors


def write_shard(folder, tiny, module):
    """Returns its part of the index."""
    config = config_of(folder.name, tiny)
    table = config["vocab_size"], config["hidden_size"]
    torch.manual_seed(len(module))
    match module:
        case "model.embed_tokens":  # Large values keep tokens apart, so that they choose different experts.
            tensors = {"weight": normal(*table, spread=8)}
        case "lm_head":
            tensors = {"weight": normal(*table)}
        case "model.norm":
            tensors = {"weight": ones(table[1])}
        case _:
            tensors = draw_layer(folder.name, tiny)
    tensors = {f"{module}.{name}": value for name, value in tensors.items()}
    save_file(tensors, folder / f"{module}.safetensors")
    return dict.fromkeys(tensors, f"{module}.safetensors")


def write(folder: Path, tiny=False):
    """The folder's name says what it gets, as in "llama-nvfp4". One that is complete is left as it is."""
    if (folder / "config.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    config = config_of(folder.name, tiny)
    layers = [f"model.layers.{index}" for index in range(config["num_hidden_layers"])]
    modules = ["model.embed_tokens", "lm_head", "model.norm", *layers]
    fork = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(5, fork, torch.set_num_threads, (1,)) as pool:
        parts = pool.map(functools.partial(write_shard, folder, tiny), modules)
        index = {name: file for part in parts for name, file in part.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=[f"{m}-{f}" for m in MODELS for f in ("bf16", *SCHEMES)])
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    for name in args.names:
        write(args.folder / name, args.tiny)
