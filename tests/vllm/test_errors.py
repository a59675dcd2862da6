"""What cannot be served is refused at start-up, and other models are left alone."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import vllm

import checkpoints
import engine
import nybble.integrations.vllm as plug_in
from nybble.integrations.vllm import _config, _internals


def test_an_unquantized_model(original):
    with pytest.raises(ValueError, match=r"has no quantized layer; .*`nybble quantize`"):
        engine.run(original("qwen3"))


def test_a_dialect_that_nybble_does_not_read(quantized):
    folder = quantized("qwen3", "fp8")
    checkpoints.rewrite(folder, lambda _, config: config.update(quantization_config={"quant_method": "hqq"}))
    with pytest.raises(RuntimeError, match=r"cannot run what its config names.*hqq"):
        engine.run(folder)


def test_a_missing_layer(quantized):
    def drop(tensors, config):
        for name in [name for name in tensors if "layers.1.mlp.experts.2.up_proj" in name]:
            del tensors[name]

    folder = quantized("qwen3_moe", "nvfp4")
    checkpoints.rewrite(folder, drop)
    with pytest.raises(ValueError, match=r"lacks part of model\.layers\.1\.mlp\.experts.*w13_weight"):
        engine.run(folder)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("layers.1.self_attn.v_proj.bias", "layers.1.self_attn.(qkv|v)"),
        ("layers.1.post_attention_layernorm.weight", "layers.1.post_attention_layernorm"),
        ("embed_tokens.weight", "embed_tokens"),
    ],
)
def test_a_missing_dense_tensor(quantized, name, named):
    folder = quantized("qwen2_moe", "nvfp4")
    checkpoints.rewrite(folder, lambda tensors, _: tensors.pop(f"model.{name}"))
    with pytest.raises(ValueError, match=f"(lacks part of|not initialized from).*{named}"):
        engine.run(folder)


def test_experts_of_mixed_formats(quantized):
    name = "model.layers.0.mlp.experts.1.down_proj.weight"

    def decode_one(tensors, config):
        tensors[name] = tensors[name].bfloat16() * tensors.pop(f"{name}_scale").bfloat16()

    folder = quantized("qwen3_moe", "fp8")
    checkpoints.rewrite(folder, decode_one)
    with pytest.raises(ValueError, match=r"layers\.0.*w2_weight has fp8 and unquantized weights"):
        engine.run(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_format": "dummy"}, "leave out `--load-format dummy`"),
        ({"cpu_offload_gb": 1}, "cannot offload"),
        ({"enable_lora": True}, "cannot apply LoRA adapters to experts"),
    ],
)
def test_options(quantized, options, message):
    with pytest.raises(ValueError, match=message):
        engine.run(quantized("qwen3_moe", "nvfp4"), **options)


def test_batch_invariance(quantized, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match="unset VLLM_BATCH_INVARIANT"):
        engine.run(quantized("qwen3", "nvfp4"))


def test_a_shard_that_splits_a_block(quantized, capfd):
    with pytest.raises(Exception, match="initialization failed"):
        engine.run(quantized("qwen3_narrow", "mxfp4"), tensor_parallel_size=2)
    assert "down_proj.weight cannot be cut into shards of 48 columns; use fewer" in "".join(
        capfd.readouterr()
    )


def test_an_old_vllm(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.25.1")
    with pytest.raises(RuntimeError, match=r"vLLM 0\.25\.1, which is too old; install a release from 0\.26"):
        _config.Config().maybe_update_config("model")


def test_a_vllm_that_lacks_a_name(monkeypatch):
    monkeypatch.delattr(_internals.DefaultModelLoader, "_prepare_weights")
    with pytest.raises(RuntimeError, match=r"cannot serve with vLLM .*_prepare_weights"):
        _config.Config().maybe_update_config("model")


def test_the_names_taken_from_vllm_are_listed():
    importers, private = set(), set()
    for path in Path(plug_in.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and ast.unparse(node).split()[1].startswith(
                "vllm"
            ):
                importers.add(path.name)
            if isinstance(node, ast.Attribute) and node.attr[0] == "_" and not node.attr.endswith("__"):
                private.add(node.attr)
    assert importers == {"__init__.py", "_config.py", "_internals.py"}
    nybbles_own = {"_inputs", "_layout", "_outline", "_storage", "_viewed"}
    assert private - nybbles_own <= set(_internals.LOADER_MEMBERS)
    _internals.check_members()


def answer_and_loader(llm):
    return engine.answer(llm), _internals.DefaultModelLoader.get_all_weights.__code__.co_filename


def test_it_changes_nothing_unless_asked_for(original):
    got, loader_file = engine.run(original("qwen3"), answer_and_loader, quantization=None)
    engine.assert_matches(got, checkpoints.decoded_model(original("qwen3")))
    assert Path(loader_file).is_relative_to(Path(vllm.__file__).parent)


def test_importing_it_does_not_import_vllm():
    code = "import sys, nybble.integrations.vllm; sys.exit('vllm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
