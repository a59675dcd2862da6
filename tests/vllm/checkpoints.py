"""Small models, and what transformers makes of their decoded weights."""

import json
import subprocess
import tempfile
from pathlib import Path

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import nybble

# The vocabulary is no multiple of 64, so vLLM pads the head.
SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,  # So tensor-parallel ranks share it.
    "head_dim": 32,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
FAMILIES = {
    "llama": SIZES | {"mlp_bias": True},  # vLLM runs transformers' code for it.
    "qwen3": SIZES,
    "qwen3_narrow": SIZES | {"intermediate_size": 96},
    "qwen3_moe": SIZES | EXPERTS | {"norm_topk_prob": True},
    "qwen2_moe": SIZES | EXPERTS | {"shared_expert_intermediate_size": 128},
    # vLLM's code for it cannot share a head of keys among ranks.
    "gpt_oss": SIZES
    | {"num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}
    | {"intermediate_size": 128},
    "gpt2": {"vocab_size": 300, "n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 128}
    | {"activation_function": "relu"},
    "gpt_neox": {k: v for k, v in SIZES.items() if k not in ("num_key_value_heads", "head_dim")},
}
PROMPT = [(7 * index * index + 11) % 250 + 3 for index in range(20)]


def nybble_command(*arguments):
    done = subprocess.run(["nybble", *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return huggingface_hub.snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")


def write(family, folder, seed=0):
    if family == "smollm":
        folder.symlink_to(smollm())
        return folder
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family.removesuffix("_narrow"), **FAMILIES[family])
    )
    for name, parameter in model.named_parameters():  # Large enough that every weight and bias matters.
        is_norm = "norm" in name or "ln_" in name
        parameter.data.normal_(1 if is_norm and name.endswith("weight") else 0, 0.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def add_tokenizer(folder):
    """Each token is its own number."""
    words = tokenizers.models.WordLevel({str(token): token for token in range(SIZES["vocab_size"])}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)


def rewrite(folder, change):
    """Lets `change` edit the checkpoint's tensors and its config."""
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    change(tensors, config)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def decoded_model(folder):
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    is_transposed = config["model_type"] in ("gpt2", "gpt_oss")
    tensors = {}
    for name, value in nybble.load(folder).items():
        if isinstance(value, nybble.QuantizedTensor):
            value = nybble.dequantize(value, torch.float32)
            if is_transposed and "self_attn" not in name and "wte" not in name:
                value = value.mT
        if not name.endswith(("input_scale", "input_global_scale")):
            tensors[name] = value.float().contiguous()
    with tempfile.TemporaryDirectory() as scratch:
        save_file(tensors, Path(scratch, "model.safetensors"))
        Path(scratch, "config.json").write_text(json.dumps(config))
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            scratch, dtype=torch.float32, output_loading_info=True
        )
    assert not report["missing_keys"]
    return model


@torch.no_grad()
def log_probabilities(model, tokens):
    """Of each token but the first, given those before it."""
    tokens = torch.tensor(tokens)
    return model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
