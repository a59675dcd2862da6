"""Adapters, reloading and compiling."""

import functools
import json

import pytest
import torch
from safetensors.torch import save_file
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.compilation.counter import compilation_counter
from vllm.lora.request import LoRARequest

import checkpoints
import engine


def write_adapter(model, folder, targets):
    """In peft's layout. It also merges the adapter into `model`."""
    torch.manual_seed(1)
    tensors = {}
    for name, layer in model.named_modules():
        if name.endswith(targets):
            a, b = 0.1 * torch.randn(8, layer.in_features), 0.1 * torch.randn(layer.out_features, 8)
            tensors |= {
                f"base_model.model.{name}.lora_A.weight": a,
                f"base_model.model.{name}.lora_B.weight": b,
            }
            layer.weight.data += b @ a
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("qwen3", ("q_proj", "v_proj", "up_proj", "down_proj"), {}),
        ("qwen3_moe", ("k_proj", "o_proj"), {"lora_target_modules": ["qkv_proj", "o_proj"]}),
    ],
)
def test_lora(quantized, tmp_path, family, targets, options):
    folder = quantized(family, "nvfp4")
    model = checkpoints.decoded_model(folder)
    write_adapter(model, tmp_path, targets)
    use = functools.partial(engine.answer, lora_request=LoRARequest("adapter", 1, str(tmp_path)))
    engine.assert_matches(engine.run(folder, use, enable_lora=True, **options), model)


def fused_gates(model):
    return {layer.mlp.gate_up_proj.quant_method.gate for layer in model.model.layers}


def answer_and_gates(llm):
    return engine.answer(llm), llm.apply_model(fused_gates)[0]


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_the_gate_runs_inside_its_multiply(quantized, family):
    folder = quantized(family, "nvfp4")
    got, gates = engine.run(folder, answer_and_gates)
    assert gates == {"silu"}
    engine.assert_matches(got, checkpoints.decoded_model(folder))


def answer_and_operators(llm):
    with torch.profiler.profile() as profile:
        got = engine.answer(llm)
    return got, {event.name for event in profile.events()}


def test_the_norms_that_add_the_residual_run_in_nybble(quantized):
    folder = quantized("qwen3", "nvfp4")
    got, operators = engine.run(folder, answer_and_operators)
    assert "nybble::add_and_normalize" in operators
    engine.assert_matches(got, checkpoints.decoded_model(folder))


def reload_from(folder, llm):
    before = engine.answer_and_layers(llm)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    return before, engine.answer_and_layers(llm)


@pytest.mark.parametrize(
    ("family", "options"), [("qwen2_moe", "nvfp4 --skip layers.1.self_attn"), ("gpt_oss", "mxfp4")]
)
def test_reloading_keeps_the_addresses(quantized, tmp_path, family, options):
    other = checkpoints.write(family, tmp_path / "original", seed=1)
    checkpoints.nybble_command("quantize", other, tmp_path / "other", "--format", *options.split())
    use = functools.partial(reload_from, tmp_path / "other")
    (old_answer, old_layers), (new_answer, new_layers) = engine.run(quantized(family, options), use)
    assert new_answer != old_answer
    engine.assert_matches(new_answer, checkpoints.decoded_model(tmp_path / "other"))
    assert old_layers
    assert new_layers == old_layers


def test_reloading_another_format_is_refused(quantized):
    with pytest.raises(ValueError, match=r"layers\.0\..* cannot be reloaded with weights of another format"):
        engine.run(quantized("qwen3", "nvfp4"), functools.partial(reload_from, quantized("qwen3", "mxfp4")))


def answer_and_compilations(llm):
    return engine.answer(llm), compilation_counter.num_aot_compiles


def test_compiled(quantized):
    folder = quantized("qwen3_moe", "nvfp4")
    got, compilations = engine.run(folder, answer_and_compilations, enforce_eager=False)
    assert compilations == 1
    engine.assert_matches(got, checkpoints.decoded_model(folder))


def compile_key(llm):
    return llm.collective_rpc(lambda worker: aot_compile_hash_factors(worker.vllm_config))


def test_the_compile_cache_tells_layouts_apart(quantized):
    """The checkpoint changes in place, and its config stays the same."""

    def rescale(tensors, config):
        tensors["model.layers.1.self_attn.k_proj.weight_global_scale"] *= 2

    folder = quantized("qwen3", "nvfp4")
    first, second = engine.run(folder, compile_key), engine.run(folder, compile_key)
    checkpoints.rewrite(folder, rescale)
    assert first == second != engine.run(folder, compile_key)
