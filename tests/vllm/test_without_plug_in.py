"""vLLM's own code finds a scheme for what `nybble quantize` writes by default, or the command says it won't.

Its kernels need a GPU, so each scheme's constructor is left out.
"""

import importlib
import inspect
import json
import pkgutil
import types

import pytest
import torch
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.quantization import compressed_tensors, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    CompressedTensorsMoEMethod,
)

import checkpoints


@pytest.fixture
def without_kernels(monkeypatch):
    found = pkgutil.walk_packages(compressed_tensors.__path__, f"{compressed_tensors.__name__}.")
    names = [each.name for each in found if ".schemes." in each.name or "_moe_w" in each.name]
    for module in (mxfp4, *(importlib.import_module(name) for name in names if "flydsl" not in name)):
        for _, kind in inspect.getmembers(module, inspect.isclass):
            if kind.__module__ == module.__name__:
                monkeypatch.setattr(kind, "__init__", lambda *_, **__: None)
    config = quantization.get_quantization_config("compressed-tensors")
    monkeypatch.setattr(config, "_check_scheme_supported", lambda *_, **__: True)


class RoutedExperts(torch.nn.Module):
    ckpt_gate_proj_name, ckpt_up_proj_name, ckpt_down_proj_name = "gate_proj", "up_proj", "down_proj"
    moe_config = types.SimpleNamespace()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8", "int4", "int8", "nf4", "fp4"])
def test_the_default_output(original, tmp_path, format, without_kernels):
    arguments = ("quantize", original("qwen3_moe"), tmp_path / "out", "--format", format, "--json")
    notes = json.loads(checkpoints.nybble_command(*arguments))["engine_notes"]
    fields = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    if fields["quant_method"] not in quantization.QUANTIZATION_METHODS:
        assert "--quantization nybble" in notes["vLLM"]
        return
    assert "vLLM" not in notes
    config = quantization.get_quantization_config(fields["quant_method"]).from_config(fields)
    config.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
    layer = torch.nn.Linear(1, 1)
    assert config.get_scheme(layer, "model.layers.0.self_attn.qkv_proj") is not None
    assert config.get_scheme(layer, "model.layers.0.mlp.gate") is None
    method = CompressedTensorsMoEMethod.get_moe_method(config, RoutedExperts(), "model.layers.0.mlp.experts")
    assert "Unquantized" not in type(method).__name__


def test_layers_in_several_formats(original, tmp_path, without_kernels):
    options = ["--format", "int4", "--format-for", "self_attn=fp8", "--embeddings", "int8", "--head", "int8"]
    printed = checkpoints.nybble_command("quantize", original("qwen3"), tmp_path / "out", *options, "--json")
    assert json.loads(printed)["engine_notes"] == {}
    fields = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    config = quantization.get_quantization_config("compressed-tensors").from_config(fields)
    config.packed_modules_mapping = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }
    for name, codes in {
        "model.layers.1.self_attn.qkv_proj": ("float", 8),
        "model.layers.1.mlp.gate_up_proj": ("int", 4),
        "model.embed_tokens": ("int", 8),
        "lm_head": ("int", 8),
    }.items():
        weights = config.get_scheme_dict(torch.nn.Module(), name)["weights"]
        assert (weights.type, weights.num_bits) == codes
