"""vLLM's own code finds a scheme for what `nybble quantize` writes by default, or the command says it won't.

Most of its kernels need a GPU, so each scheme's constructor is left out.
"""

import functools
import importlib
import inspect
import json
import pkgutil
import shutil
import types

import pytest
import torch
from safetensors.torch import load_file
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.quantization import compressed_tensors, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    CompressedTensorsMoEMethod,
)
from vllm.platforms import PlatformEnum

import checkpoints
import engine
import nybble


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


@pytest.mark.parametrize(
    ("format", "activations", "dense", "experts"),
    [
        ("fp8", "fp8", "W8A8Fp8", "W8A8Fp8"),
        ("int8", "int8", "W8A8Int8", "W8A8Int8"),
        ("mxfp4", "fp8", "W4A8Mxfp4", "W4A8Mxfp4"),
        ("mxfp8", "fp8", "W8A8Mxfp8", "W8A8Mxfp8"),
        ("int4", "fp8", "W4A8Fp8", None),  # These experts are too small for its kernel.
        ("int4", "int8", "WNA8Int", None),
    ],
)
def test_8_bit_activations(original, tmp_path, format, activations, dense, experts, without_kernels):
    options = ("--format", format, "--activations", activations, "--json")
    printed = checkpoints.nybble_command("quantize", original("qwen3_moe"), tmp_path / "out", *options)
    assert ("vLLM" in json.loads(printed)["engine_notes"]) == (experts is None)
    fields = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    config = quantization.get_quantization_config("compressed-tensors").from_config(fields)
    scheme = config.get_scheme(torch.nn.Linear(1, 1), "model.layers.0.self_attn.o_proj")
    assert type(scheme).__name__ == f"CompressedTensors{dense}"
    if experts:
        name = "model.layers.0.mlp.experts"
        method = CompressedTensorsMoEMethod.get_moe_method(config, RoutedExperts(), name)
        assert type(method).__name__ == f"CompressedTensors{experts}MoEMethod"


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


def test_a_calibrated_model_runs_with_its_activation_scales(original, tmp_path, monkeypatch):
    """In the whole engine. Of its FP4 x FP4 kernels, the one that is written in PyTorch needs no GPU."""
    source, out = shutil.copytree(original("qwen3"), tmp_path / "source"), tmp_path / "out"
    checkpoints.add_tokenizer(source)
    options = ["--format", "nvfp4", "--calibrate", "--tokens", 512, "--activation-scales"]
    checkpoints.nybble_command("quantize", source, out, *options)
    monkeypatch.setitem(linear._POSSIBLE_NVFP4_KERNELS, PlatformEnum.CPU, [linear.EmulationNvFp4LinearKernel])
    got, layers = engine.run(out, quantization=None)
    assert not engine.formats_in(layers)
    model, stored = checkpoints.decoded_model(out), load_file(out / "model.safetensors")

    def round_input(scale, _, args):
        q = nybble.quantize(args[0][0], "nvfp4", global_scale=scale[0], global_scale_divides=True)
        return nybble.dequantize(q, torch.float32)[None]

    for path, layer in model.named_modules():
        if (scale := stored.get(f"{path}.input_global_scale")) is not None:
            layer.register_forward_pre_hook(functools.partial(round_input, scale))
    engine.assert_matches(got, model)
