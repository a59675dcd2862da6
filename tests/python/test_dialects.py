"""`load`, `nybble convert` and `nybble inspect` on every dialect."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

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
from support import assert_same_bits, assert_same_weight, exact

Q = "model.layers.0.self_attn.q_proj"


def edited(tmp_path, format, *flags, edit):
    """A quantized block whose stored tensors `edit` has changed."""
    quantize(write_model(tmp_path / "source", block()), tmp_path / "out", format, *flags)
    tensors = stored(tmp_path / "out")
    edit(tensors)
    save_file(tensors, tmp_path / "out/model.safetensors")
    return tmp_path / "out"


@pytest.mark.parametrize("name", ["llama-bnb-nf4", "llama-ct-nvfp4", "llama-modelopt-nvfp4"])
def test_the_peers_checkpoints_decode_as_the_peers_do(tmp_path, vectors, name):
    folder = vectors / "checkpoints" / name
    expected = load_file(f"{folder}.expected.safetensors")
    layers = quantized_layers(folder)
    assert layers.keys() == expected.keys() - {"input_ids", "logits"}
    run("convert", folder, tmp_path / "dense", "--to", "bfloat16")
    dense = stored(tmp_path / "dense")
    for layer, q in layers.items():
        assert torch.equal(nybble.dequantize(q, torch.bfloat16), expected[layer])
        assert torch.equal(dense[layer], expected[layer])
    assert dense.keys() == stored(vectors / "checkpoints/llama-bf16").keys()
    assert "quantization_config" not in config_of(tmp_path / "dense")
    assert report("inspect", folder)["faults"] == []


def test_modelopt_fp8_loads_with_its_activation_scales(tmp_path, vectors):
    folder = shutil.copytree(
        vectors / "checkpoints/llama-modelopt-fp8", tmp_path / "older", copy_function=shutil.copyfile
    )
    (folder / "config.json").write_text("{}")  # Older exports have only hf_quant_config.json.
    tensors, loaded = stored(folder), nybble.load(folder)
    assert loaded.keys() == {name for name in tensors if not name.endswith("weight_scale")}
    assert loaded[f"{Q}.input_scale"] == tensors[f"{Q}.input_scale"]
    wanted = tensors[f"{Q}.weight"].float() * tensors[f"{Q}.weight_scale"]
    assert torch.equal(nybble.dequantize(loaded[f"{Q}.weight"], torch.float32), wanted)
    assert report("inspect", folder)["layers"][0]["dialect"] == "modelopt"


@pytest.mark.parametrize(
    "name", ["bnb_nf4_storage_bf16", "bnb_fp4_odd_nested", "bnb_nf4_straddle", "fp8_ct_block"]
)
def test_one_layer_in_a_lone_file(vectors, name):
    loaded = nybble.load(vectors / f"{name}.safetensors")
    assert torch.equal(nybble.dequantize(loaded["weight"], loaded["dequant"].dtype), loaded["dequant"])


@pytest.mark.parametrize("stem", ["mlp.experts.down_proj_", "block.0.mlp.mlp2_weight."])
def test_gpt_oss(tmp_path, vectors, stem):
    known = load_file(vectors / "mxfp4_gptoss_decode.safetensors")
    folder = write_model(
        tmp_path / "model", {stem + part: known[part] for part in ("blocks", "scales")}, shards=2
    )
    (q,) = nybble.load(folder).values()
    assert torch.equal(nybble.dequantize(q, known["dequant"].dtype).mT, known["dequant"])
    run("convert", folder, tmp_path / "other", "--to", "compressed-tensors")
    run("convert", tmp_path / "other", tmp_path / "back", "--to", "gpt-oss")
    assert_same_bits(stored(tmp_path / "back")[stem + "blocks"], known["blocks"])


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu])
def test_deepseek_scales_multiply_and_edge_blocks_are_short(tmp_path, scale_dtype):
    codes = torch.randn(200, 300).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1, 2, 4], [0.5, 0.25, 8]])
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    folder = write_model(
        tmp_path / "model", {"a.weight": codes, "a.weight_scale_inv": scales.to(scale_dtype)}, config
    )
    wanted = codes.double() * torch.kron(scales, torch.ones(128, 128))[:200, :300]
    assert torch.equal(exact(nybble.load(folder)["a.weight"]), wanted)
    run("convert", folder, tmp_path / "other", "--to", "compressed-tensors")
    assert torch.equal(exact(nybble.load(tmp_path / "other")["a.weight"]), wanted)


def test_each_layer_has_its_own_format_and_nothing_is_dropped(tmp_path):
    recipes = {
        "a": ["nvfp4"],
        "b": ["nvfp4", "--dialect", "modelopt"],
        "c": ["mxfp4"],
        "d": ["fp8"],
        "e": ["nf4"],
    }
    tensors = {"attn.k_scale": torch.tensor(2.0), "unknown": torch.arange(3)}
    wanted = {}
    for name, recipe in recipes.items():
        quantize(
            write_model(tmp_path / name, {f"{name}.weight": weight(32, 64)}), tmp_path / f"{name}4", *recipe
        )
        tensors |= stored(tmp_path / f"{name}4")
        wanted |= quantized_layers(tmp_path / f"{name}4")
    mixed = write_model(tmp_path / "mixed", tensors, shards=4)
    loaded = nybble.load(mixed)
    assert loaded.keys() == wanted.keys() | {"attn.k_scale", "unknown"}
    for name, q in wanted.items():
        assert_same_weight(loaded[name], q)
    assert_refused(["convert", mixed, tmp_path / "out", "--to", "compressed-tensors"], "e.weight", "no nf4")


@pytest.mark.parametrize("name", ["llama-ct-nvfp4", "llama-modelopt-nvfp4", "llama-modelopt-fp8"])
def test_convert_keeps_codes_and_block_scales(tmp_path, vectors, name):
    source = vectors / "checkpoints" / name
    own, other = ("compressed-tensors", "modelopt")[:: 1 if "-ct-" in name else -1]
    run("convert", source, tmp_path / "other", "--to", other)
    run("convert", tmp_path / "other", tmp_path / "back", "--to", own)
    assert report("inspect", tmp_path / "other")["faults"] == []
    converted = quantized_layers(tmp_path / "other")
    for layer, q in quantized_layers(source).items():
        assert_same_bits(converted[layer].codes, q.codes)
        assert_same_bits(converted[layer].scales, q.scales)
        torch.testing.assert_close(exact(converted[layer]), exact(q), rtol=2**-21, atol=0)
    back = stored(tmp_path / "back")
    assert back.keys() == stored(source).keys()
    for key, tensor in stored(source).items():
        assert (back[key].dtype, back[key].shape) == (tensor.dtype, tensor.shape)
        torch.testing.assert_close(back[key].float(), tensor.float(), rtol=2**-23, atol=0)


@pytest.mark.parametrize(
    ("config", "tensors", "words"),
    [
        ({"quant_method": "hqq"}, {}, "hqq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, {}, "NVFP4_AWQ"),
        ({"config_groups": {"g": {"weights": {"type": "int", "num_bits": 3}}}}, {}, '"int" with num_bits 3'),
        ({"transform_config": {"config_groups": {"u": {}}}}, {}, "transform_config"),
        (None, {"a.qweight": torch.int32}, "GPTQ"),
        (None, {"a.weight_packed": torch.int32}, "weight_shape"),
        (None, {"a.weight": torch.int8, "a.weight_scale": torch.float32}, "int8"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, config, tensors, words):
    tensors = {name: torch.ones(8, 8, dtype=dtype) for name, dtype in tensors.items()}
    folder = write_model(tmp_path / "model", tensors, {"quantization_config": config})
    with pytest.raises(RuntimeError, match=words):
        nybble.load(folder)


PARTS = [
    (["nvfp4"], ["weight_packed", "weight_scale", "weight_global_scale"]),
    (["nvfp4", "--dialect", "modelopt"], ["weight", "weight_scale", "weight_scale_2"]),
    (["mxfp4"], ["weight_scale"]),
    (["fp8"], ["weight_scale"]),
    (["fp8", "--dialect", "deepseek"], ["weight_scale_inv"]),
    (["nf4", "--double-quant"], ["weight", "weight.absmax", "weight.nested_absmax", "weight.quant_map"]),
    (["nf4"], ["weight.quant_state.bitsandbytes__nf4"]),
]


@pytest.mark.parametrize("absent", [True, False], ids=["absent", "misshapen"])
@pytest.mark.parametrize(("recipe", "part"), [(recipe, part) for recipe, parts in PARTS for part in parts])
def test_an_absent_or_misshapen_part_is_named(tmp_path, recipe, part, absent):
    def edit(tensors):
        tensor = tensors.pop(f"{Q}.{part}")
        if not absent:
            tensors[f"{Q}.{part}"] = tensor.flatten()[:1].repeat(3)

    folder = edited(tmp_path, *recipe, edit=edit)
    name = f"{Q}.weight" if part == "weight_packed" and absent else f"{Q}.{part}"
    with pytest.raises(RuntimeError, match=name):
        nybble.load(folder)
    printed = report("inspect", folder, status=1)
    assert name in json.dumps(printed["faults"])
    assert len(printed["layers"]) == 6


def fill(part, value):
    def edit(tensors):
        tensor = tensors[f"{Q}.{part}"]
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[-1] = value

    return edit


@pytest.mark.parametrize(
    ("recipe", "edit", "words"),
    [
        (["nvfp4"], fill("weight_scale", 0x7F), "NaN or infinity in 1 of its 512 block scales"),
        (["nvfp4"], fill("weight_scale", 0xFF), "NaN or infinity in 1 of"),
        (["nvfp4"], fill("weight_global_scale", torch.inf), "inf as its global scale"),
        (["nvfp4"], fill("weight_global_scale", 0), "0 as its global scale"),
        (["nvfp4"], fill("weight_global_scale", 3), "engines fuse it"),
        (["mxfp4"], fill("weight_scale", 0xFF), "block scales"),
        (["fp8"], fill("weight_scale", torch.inf), "block scales"),
        (["fp8"], fill("weight", 0x7F), "codes"),
        (["nf4"], fill("weight.absmax", torch.nan), "block scales"),
        (["nf4", "--double-quant"], fill("weight.nested_absmax", torch.nan), "block scales"),
        (["nf4"], fill("weight.quant_map", 0.5), "code book"),
        (["nf4"], lambda tensors: tensors.update({"mlp.experts.down_proj": weight(2, 8, 64)}), "experts"),
    ],
)
def test_inspect_finds_faults(tmp_path, recipe, edit, words):
    assert words in run("inspect", edited(tmp_path, *recipe, edit=edit), status=1).stdout


@pytest.mark.parametrize("stated_in", ["both", "side file", "side file alone", "config"])
def test_modelopt_keeps_its_kv_cache_algorithm(tmp_path, stated_in):
    out = tmp_path / "out"
    quantize(write_model(tmp_path / "source", block()), out, "nvfp4", "--dialect", "modelopt")
    config, side = config_of(out), json.loads((out / "hf_quant_config.json").read_text())
    if stated_in != "config":
        side["quantization"]["kv_cache_quant_algo"] = "FP8"
    if stated_in in ("both", "config"):
        config["quantization_config"]["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "dynamic": False}
    if stated_in == "side file alone":
        del config["quantization_config"]
    (out / "config.json").write_text(json.dumps(config))
    (out / "hf_quant_config.json").write_text(json.dumps(side))
    assert "KV cache" not in run("convert", out, tmp_path / "same", "--to", "modelopt").stdout
    written = json.loads((tmp_path / "same/hf_quant_config.json").read_text())
    assert written["quantization"]["kv_cache_quant_algo"] == "FP8"
    assert "KV cache" in run("convert", out, tmp_path / "other", "--to", "compressed-tensors").stdout


@pytest.mark.parametrize(("format", "part"), [("nvfp4", "weight_scale"), ("nf4", "weight.absmax")])
def test_a_nan_scale_is_not_decoded_in_silence(tmp_path, format, part):
    def spoil(tensors):
        tensors[f"{Q}.{part}"].view(torch.uint8).view(-1)[:4] = 0xFF

    out = edited(tmp_path, format, edit=spoil)
    assert_refused(["convert", out, tmp_path / "dense", "--to", "bfloat16"], f"{Q}.weight", "NaN")
    assert not (tmp_path / "dense").exists()
