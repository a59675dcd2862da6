"""Broken, ambiguous and unsupported integer checkpoints are refused by name, and `inspect` says why."""

import json

import pytest
import torch

import nybble
from command_support import add_files, report, write_model
from integer_support import Integers, under, write_layer


def assert_fault(folder, *words):
    with pytest.raises(RuntimeError) as error:
        nybble.load(folder)
    printed = report("inspect", folder, status=1)
    for word in words:
        assert word in str(error.value)
        assert word in json.dumps(printed.get("faults") or printed["error"])


def auto_round(**changes):
    return {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"} | changes


@pytest.mark.parametrize(
    ("dialect", "changes", "word"),
    [
        ("gptq", {"bits": 3}, "3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"is_marlin_format": True}, "marlin"),
        ("gptq", {"checkpoint_format": "bitblas"}, "bitblas"),
        ("gptq", {"checkpoint_format": "gptq_p"}, "gptq_p"),
        ("gptq", {"format": "gptq_v2"}, "at once"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        ("gptq", auto_round(data_type="mx_fp"), "data_type"),
        ("gptq", auto_round(extra_config={"a": {"act_bits": 8}}), "act_bits"),
        ("gptq", auto_round(packing_format="auto_round:mlx"), "auto_round:mlx"),
        ("awq", {"version": "GEMV"}, "gemv"),
        ("awq", {"format": "gemv_fast"}, "gemv_fast"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"pack_method": "order"}, "pack_method"),
        ("awq", {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        ("awq", {"bits": 8}, "8 bits"),
        ("pack-quantized", {"format": "marlin-24"}, "marlin-24"),
        ("pack-quantized", Integers().compressed_config(num_bits=2), "num_bits 2"),
        ("int-quantized", Integers().compressed_config(strategy="block"), "block"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, dialect, changes, word):
    parts, config = Integers().stored(dialect)
    assert_fault(write_layer(tmp_path / "model", parts, config | changes), word)


@pytest.mark.parametrize("dialect", ["gptq_v2", "pack-quantized"])
@pytest.mark.parametrize(
    ("options", "words"), [({"bits": 2}, "2 bits"), ({"bits": 3}, "3 bits"), ({"group": 16}, "groups of 16")]
)
def test_the_tensors_show_what_the_config_does_not(tmp_path, dialect, options, words):
    parts = Integers(rows=32, **options).stored(dialect)[0]
    config = Integers(group=options.get("group", 64)).stored(dialect)[1]
    assert_fault(write_layer(tmp_path / "model", parts, config), words)


PARTS = {
    "gptq": ["qweight", "qzeros", "scales", "g_idx"],
    "awq": ["qweight", "qzeros", "scales"],
    "pack-quantized": ["weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx"],
    "int-quantized": ["weight_scale", "weight_zero_point"],
}


@pytest.mark.parametrize("damage", ["absent", "halved", "retyped"])
@pytest.mark.parametrize(("dialect", "part"), [(name, part) for name in PARTS for part in PARTS[name]])
def test_a_damaged_part_is_refused(tmp_path, dialect, part, damage):
    parts, config = Integers(rows=32, sym=False, act_order=dialect != "awq").stored(dialect)
    tensor = parts.pop(part)
    if damage != "absent":
        parts[part] = tensor.chunk(2, -1)[0] if damage == "halved" else tensor.to(torch.int16)
    is_named = damage == "absent" and part != "weight_packed"
    assert_fault(write_layer(tmp_path / "model", parts, config), f"a.{part}" if is_named else "a.")


@pytest.mark.parametrize(("dialect", "name"), [("gptq", "g_idx"), ("pack-quantized", "weight_g_idx")])
@pytest.mark.parametrize(("group", "words"), [(4, "out of range"), (-1, "out of range"), (0, "65 columns")])
def test_a_group_index_is_checked(tmp_path, dialect, name, group, words):
    layer = Integers(act_order=True)
    layer.g_idx[layer.g_idx.argmax()] = group
    assert_fault(write_layer(tmp_path / "model", *layer.stored(dialect)), f"a.{name}", words)


@pytest.mark.parametrize("dialect", PARTS)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_scales_must_be_finite(tmp_path, dialect, value):
    layer = Integers()
    layer.scales[-1, -1] = value
    assert_fault(write_layer(tmp_path / "model", *layer.stored(dialect)), "NaN or infinity in 1 of its 96")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("version", "label"), [(2, "gptq"), (1, "gptq_v2")])
def test_zero_points_in_the_other_versions_convention(tmp_path, bits, version, label):
    layer = Integers(bits=bits)
    folder = write_layer(tmp_path / "model", layer.gptq(version), layer.gptq_config(checkpoint_format=label))
    assert_fault(folder, "a.qzeros", f"as GPTQ v{version} stores them")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "meta", [None, {"quantizer": ["gptqmodel:0.8.1"]}, {"quantizer": ["optimum:1.24.0"]}]
)
def test_only_gptqmodel_is_trusted_with_a_zero_point_of_0_in_v1(tmp_path, bits, meta):
    layer = Integers(bits=bits, sym=False)
    assert_fault(write_layer(tmp_path / "model", layer.gptq(), layer.gptq_config(meta=meta)), "ambiguous")


@pytest.mark.parametrize(("dialect", "word"), [("awq", "zero_point"), ("pack-quantized", "symmetric")])
def test_zero_points_under_a_symmetric_config(tmp_path, dialect, word):
    parts, config = Integers(sym=False).stored(dialect)[0], Integers().stored(dialect)[1]
    assert_fault(write_layer(tmp_path / "model", parts, config), word)


def test_the_two_config_files_must_name_one_version(tmp_path):
    layer = Integers(sym=False)
    folder = write_layer(tmp_path / "model", *layer.stored("gptq"))
    add_files(folder, {"quantize_config.json": layer.gptq_config(format="gptq_v2")})
    assert_fault(folder, "quantize_config.json", "gptq_v2")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sym": True}, "the config has sym"),
        ({"desc_act": False}, "desc_act"),
        ({"bits": 8}, "bits 4"),
        ({"group_size": 128}, "group_size 64"),
    ],
)
def test_what_only_other_engines_would_misread_loads_and_is_reported(tmp_path, changes, words):
    layer = Integers(sym=False, act_order=True)
    folder = write_layer(tmp_path / "model", layer.gptq(), layer.gptq_config(**changes))
    assert torch.equal(nybble.dequantize(nybble.load(folder)["a.weight"], torch.float32), layer.values())
    (fault,) = report("inspect", folder, status=1)["faults"]
    assert words in fault["cause"]


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"weight_format": torch.tensor(2, dtype=torch.uint8)}, "tiled"),
        ({"SCB": None}, "a.SCB"),
        ({"SCB": torch.ones(4)}, "a.SCB"),
        ({"SCB": torch.full((8,), torch.inf)}, "infinity"),
        ({"weight": None}, "a.SCB"),
        ({"weight": torch.ones(8, 8)}, "int8"),
    ],
)
def test_llm_int8(tmp_path, changes, word):
    parts = {"weight": torch.ones(8, 8, dtype=torch.int8), "SCB": torch.ones(8)} | changes
    parts = {name: part for name, part in parts.items() if part is not None}
    assert_fault(write_layer(tmp_path / "model", parts, {"quant_method": "bitsandbytes"}), word)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (under("embed_tokens", Integers().awq()), "embedding"),
        ({"mlp.act.scales": torch.ones(8)}, "activation function"),
    ],
)
def test_modules_that_are_no_linear_layers(tmp_path, tensors, words):
    config = {"quantization_config": Integers().awq_config()}
    assert_fault(write_model(tmp_path / "model", tensors, config), words)
