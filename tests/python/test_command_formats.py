"""Several formats in one model, packed embeddings and heads, and float16 as a target."""

import pytest
import torch

import nybble
from command_support import (
    assert_refused,
    block,
    config_of,
    quantize,
    quantized_layers,
    report,
    run,
    stored,
    weight,
    write_model,
)
from support import assert_same_weight

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def language_model(folder, head, **config):
    """`head` is "own", "copy" or None."""
    tensors = block() | {EMBEDDING: weight(96, 128), "model.embed_positions.weight": weight(96, 128)}
    if head:
        tensors[HEAD] = weight(96, 128) if head == "own" else tensors[EMBEDDING].clone()
    return write_model(folder, tensors, {"model_type": "llama", "vocab_size": 96} | config)


def formats_in(folder):
    return {name: q.format for name, q in quantized_layers(folder).items()}


def test_each_layer_is_as_if_the_whole_model_had_its_format(tmp_path):
    source = write_model(tmp_path / "source", block() | block("model.layers.1."))
    rules = ["layers.1=int4", "down_proj=fp8", "layers.1.self_attn=mxfp4"]
    flags = [word for rule in rules for word in ("--format-for", rule)]
    quantize(source, tmp_path / "mixed", "nvfp4", *flags, "--skip", "layers.1.mlp.down_proj")
    mixed = quantized_layers(tmp_path / "mixed")
    wanted = dict.fromkeys(block(), "nvfp4") | {"model.layers.0.mlp.down_proj.weight": "fp8"}
    wanted |= {name: "mxfp4" if "attn" in name else "int4" for name in block("model.layers.1.")}
    del wanted["model.layers.1.mlp.down_proj.weight"]
    assert formats_in(tmp_path / "mixed") == wanted
    for format in set(wanted.values()):
        quantize(source, tmp_path / format, format)
        for name, q in quantized_layers(tmp_path / format).items():
            if wanted.get(name) == format:
                assert_same_weight(mixed[name], q)
    assert report("inspect", tmp_path / "mixed", "--original", source)["faults"] == []


def test_options_are_for_the_main_format(tmp_path):
    source = write_model(tmp_path / "source", block())
    flags = ["--asymmetric", "--group-size", "32", "--dialect", "gptq", "--format-for", "o_proj=int8"]
    layers = quantize(source, tmp_path / "out", "int4", *flags)["layers"]
    found = {(each["format"], each["symmetric"], each["block_size"][1]) for each in layers}
    assert found == {("int4", False, 32), ("int8", True, -1)}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--format-for down_proj", ["PATTERN=FORMAT"]),
        ("--format-for down_proj=fp7", ["fp7"]),
        ("--format-for dwon_proj=fp8", ["dwon_proj", "matches no layer"]),
        ("--format-for embed_tokens=fp8", ["options of their own"]),
        ("--format-for v_proj=fp8", ["k_proj", "v_proj", "together"]),
        ("--format-for down_proj=nf4", ["compressed-tensors", "nf4"]),
        ("--embeddings int8 --head fp8", ["one matrix"]),
        ("--embeddings int8 --dialect gptq", ["gptq", "embedding"]),
        ("--component unet", ["model_index.json"]),
    ],
)
def test_wishes_that_cannot_be_met(tmp_path, flags, words):
    source = language_model(tmp_path / "source", None)
    assert_refused(["quantize", source, tmp_path / "out", "--format", "int4", *flags.split()], *words)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("head", "ties", "flags", "wanted"),
    [
        ("own", False, "--embeddings int8", {EMBEDDING: "int8", HEAD: None}),
        ("own", False, "--head fp8", {EMBEDDING: None, HEAD: "fp8"}),
        ("own", True, "--embeddings int4 --head int8", {EMBEDDING: "int4", HEAD: "int8"}),
        ("own", False, "--embeddings int8 --head int8 --skip lm_head", {EMBEDDING: "int8", HEAD: None}),
        (None, True, "--embeddings nvfp4", {EMBEDDING: "nvfp4"}),
        (None, None, "--head int8", {EMBEDDING: "int8"}),
        ("copy", True, "--head int8", {EMBEDDING: "int8"}),
        # Only the model's class knows whether it needs the copy.
        ("copy", None, "--embeddings int8", {EMBEDDING: "int8", HEAD: "int8"}),
        ("copy", False, "--embeddings int8", {EMBEDDING: "int8", HEAD: None}),
    ],
)
def test_embeddings_and_heads_on_request(tmp_path, head, ties, flags, wanted):
    source = language_model(tmp_path / "source", head, tie_word_embeddings=ties)
    quantize(source, tmp_path / "out", "int4", *flags.split())
    tables = {name: value for name, value in nybble.load(tmp_path / "out").items() if name not in block()}
    assert isinstance(tables.pop("model.embed_positions.weight"), torch.Tensor)
    assert {name: getattr(value, "format", None) for name, value in tables.items()} == wanted
    inspected = report("inspect", tmp_path / "out", "--original", source)
    assert max(layer["relative_error"] for layer in inspected["layers"]) < 0.12


@pytest.mark.parametrize("flag", ["--embeddings", "--head"])
def test_a_model_without_a_vocabulary(tmp_path, flag):
    source = write_model(tmp_path / "source", block())
    assert_refused(
        ["quantize", source, tmp_path / "out", "--format", "int4", flag, "int8"], flag, "vocab_size"
    )


def test_no_dialect_misplaces_an_embedding(tmp_path):
    quantize(language_model(tmp_path / "source", None), tmp_path / "out", "int4", "--embeddings", "int4")
    for dialect in ("gptq", "awq"):
        assert_refused(["convert", tmp_path / "out", tmp_path / "other", "--to", dialect], "an embedding")


def test_converting_to_float16(tmp_path):
    others = {
        "norm.weight": weight(128),
        "mask": torch.tensor([-torch.inf]).bfloat16(),
        "freq": torch.rand(4),
    }
    config = {"dtype": "bfloat16", "text_config": {"torch_dtype": "bfloat16"}}
    quantize(write_model(tmp_path / "source", block() | others, config), tmp_path / "out")
    run("convert", tmp_path / "out", tmp_path / "half", "--to", "float16")
    wanted = {
        name: nybble.dequantize(q, torch.float16) for name, q in quantized_layers(tmp_path / "out").items()
    }
    wanted |= {name: value.half() for name, value in others.items()} | {"freq": others["freq"]}
    torch.testing.assert_close(stored(tmp_path / "half"), wanted, rtol=0, atol=0)
    assert config_of(tmp_path / "half") == {"dtype": "float16", "text_config": {"torch_dtype": "float16"}}


@pytest.mark.parametrize("name", ["norm.weight", "wide.weight"])
def test_values_too_large_for_float16_are_refused(tmp_path, name):
    large = weight(*([64] if name == "norm.weight" else [64, 64]), scale=1e6)
    quantize(write_model(tmp_path / "source", block() | {name: large}), tmp_path / "out")
    assert_refused(["convert", tmp_path / "out", tmp_path / "half", "--to", "float16"], name, "float16")
