"""vLLM gives transformers' log-probabilities on the decoded weights, and holds the weights packed."""

import os
from pathlib import Path

import pytest
import torch

import checkpoints
import engine
import nybble

EVERY_DIALECT = [
    "nvfp4",
    "mxfp4",
    "mxfp8",
    "fp8",
    "nvfp4 --dialect modelopt",
    "fp8 --block-size tensor",
    "fp8 --dialect deepseek",
    "nf4 --double-quant",
    "fp4",
    "int4 --asymmetric",
    "int4 --dialect gptq",
    "int4 --dialect awq",
    "int8",
]
ONE_OF_EACH = [
    "nvfp4",
    "nvfp4 --dialect modelopt",
    "fp8 --dialect deepseek --block-size 64x64",
    "nf4 --double-quant",
]
INTEGER_SAMPLES = [f"llama-{name}" for name in ("gptq-actorder", "awq", "autoround", "bnb-int8", "ct-w8a8")]
QWEIGHTS = ["int4 --dialect gptq", "int4 --dialect awq"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(("qwen3", options) for options in EVERY_DIALECT),
        *(("qwen3_moe", options) for options in [*ONE_OF_EACH, *QWEIGHTS, "fp8", "int4"]),
        *(("gpt_oss", options) for options in [*ONE_OF_EACH, "mxfp4", "int4"]),
        *(("smollm", options) for options in [*ONE_OF_EACH, *QWEIGHTS]),
        ("qwen2_moe", "mxfp4"),
        ("gpt2", "nf4"),
    ],
)
def test_what_the_command_writes(quantized, family, options):
    folder = quantized(family, options)
    layers = engine.check(folder)
    assert engine.formats_in(layers) == {options.split()[0]}
    assert any("experts" in name for name in layers) == ("moe" in family or family == "gpt_oss")


def test_several_formats_and_a_quantized_embedding(quantized):
    layers = engine.check(
        quantized("qwen3", "nvfp4 --format-for down_proj=int8 --head fp8 --embeddings int4")
    )
    assert engine.formats_in(layers) == {"nvfp4", "int8", "fp8"}


@pytest.mark.parametrize(
    "name",
    ["llama-bnb-nf4", "llama-ct-nvfp4", "llama-modelopt-fp8", "llama-modelopt-nvfp4", *INTEGER_SAMPLES],
)
def test_what_other_libraries_wrote(name):
    if not os.environ.get("NYBBLE_TEST_VECTORS"):
        pytest.skip("NYBBLE_TEST_VECTORS is not set")
    assert engine.check(Path(os.environ["NYBBLE_TEST_VECTORS"], "checkpoints", name))


def test_fused_layers_keep_their_own_global_scales(quantized):
    def rescale(tensors, config):
        for name in tensors:
            if name.endswith("weight_global_scale") and ("k_proj" in name or "up_proj" in name):
                tensors[name] = tensors[name] * 1.7

    folder = quantized("qwen3_moe", "nvfp4")
    checkpoints.rewrite(folder, rescale)
    assert len(engine.check(folder)["model.layers.0.self_attn.qkv_proj"]) == 1


def test_each_layer_has_its_own_format(quantized, original):
    """Here q is nvfp4, k is not quantized and v is fp8; so is the head, which vLLM pads."""
    dense = nybble.load(original("qwen3"))

    def mix(tensors, config):
        for module in ("model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.v_proj", "lm_head"):
            for name in [name for name in tensors if name.startswith(f"{module}.weight")]:
                del tensors[name]
            tensors[f"{module}.weight"] = dense[f"{module}.weight"]
            if "k_proj" not in module:
                q = nybble.quantize(dense[f"{module}.weight"], "fp8")
                tensors[f"{module}.weight"] = q.codes.view(torch.float8_e4m3fn)
                tensors[f"{module}.weight_scale"] = q.scales
        scheme = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True}
        group = {"targets": ["model.layers.0.self_attn.v_proj", "lm_head"], "weights": scheme}
        config["quantization_config"]["config_groups"]["fp8"] = group
        config["quantization_config"]["ignore"] = ["model.layers.0.self_attn.k_proj"]

    folder = quantized("qwen3", "nvfp4 --skip layers.1.mlp")
    checkpoints.rewrite(folder, mix)
    layers = engine.check(folder)
    assert [format for format, _ in layers["model.layers.0.self_attn.qkv_proj"]] == ["nvfp4", "fp8"]
    assert [format for format, _ in layers["lm_head"]] == ["fp8"]
    assert "model.layers.1.mlp.down_proj" not in layers


def test_unquantized_experts_are_left_to_vllm(quantized):
    layers = engine.check(quantized("qwen3_moe", "nvfp4 --skip layers.0.mlp"))
    assert [name.split(".")[2] for name in layers if "experts" in name] == ["1"]


def test_a_weight_that_vllm_rearranges_is_decoded(quantized):
    layers = engine.check(quantized("gpt_neox", "nvfp4"))
    assert any("dense_4h_to_h" in name for name in layers)


def test_a_quantized_embedding_that_is_tied(quantized):
    assert engine.check(quantized("gpt2", "nf4 --embeddings nf4"))


@pytest.mark.parametrize(("method", "format"), [("fbgemm_fp8", "fp8"), ("quark", "fp8"), ("mxfp8", "mxfp8")])
def test_dialects_that_differ_only_in_names(quantized, method, format):
    def rename(tensors, config):
        config["quantization_config"] = {"quant_method": method}
        for name in [name for name in tensors if method == "mxfp8" and name.endswith("_scale")]:
            tensors[f"{name}_inv"] = tensors.pop(name)

    folder = quantized("qwen3", format)
    checkpoints.rewrite(folder, rename)
    assert engine.formats_in(engine.check(folder)) == {format}
