"""A checkpoint loads as exactly what its files say, or not at all."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import nybble
from command_support import (
    assert_refused,
    block,
    config_of,
    quantize,
    report,
    run,
    stored,
    weight,
    write_model,
)
from support import exact

E4M3 = torch.float8_e4m3fn
Q = "model.layers.0.self_attn.q_proj"


def codes(*shape):
    return torch.randn(*shape).to(E4M3)


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def model(tmp_path, tensors, config=None, header=None):
    folder = write_model(tmp_path / "model", {}, {"quantization_config": config})
    save_file(tensors, folder / "model.safetensors", header)
    return folder


def groups(*weights, method="compressed-tensors", bits=8, targets=None):
    """A config with a group for each of `weights`."""
    listed = {
        f"group_{i}": {
            "targets": [targets[i] if targets else "Linear"],
            "weights": {"type": "float", "num_bits": bits, **fields},
        }
        for i, fields in enumerate(weights)
    }
    return {"quant_method": method, "config_groups": listed}


def assert_nothing_takes(folder, *words):
    """`load`, `inspect`, `convert` and `quantize` all refuse it, in these words."""
    with pytest.raises(RuntimeError) as refusal:
        nybble.load(folder)
    inspected = run("inspect", folder, status=1)
    for word in words:
        assert word in str(refusal.value)
        assert word in inspected.stdout + inspected.stderr
    out = folder.parent / "refused"
    assert_refused(["convert", folder, out, "--to", "bfloat16"], *words)
    assert_refused(["convert", folder, out, "--to", "compressed-tensors"], *words)
    assert_refused(["quantize", folder, out, "--format", "nf4"], *words)
    assert not out.exists()


def nvfp4_parts(group=16, shape=(8, 128)):
    """ModelOpt's tensors for one layer, and the values that they stand for."""
    q = nybble.quantize(torch.randn(*shape), "nvfp4")
    scales = (torch.rand(*shape[:-1], shape[-1] // group) + 1).to(E4M3)
    nibbles = torch.stack([q.codes & 15, q.codes >> 4], -1).flatten(-2).long()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    values = torch.cat([magnitudes, -magnitudes])[nibbles] * scales.double().repeat_interleave(group, -1) / 4
    return {"weight": q.codes, "weight_scale": scales, "weight_scale_2": torch.tensor(0.25)}, values


def named(parts, module="a"):
    return {f"{module}.{part}": tensor for part, tensor in parts.items()}


@pytest.mark.parametrize(
    ("recipe", "part", "value", "words"),
    [
        ("nvfp4", "weight_global_scale", 0, "0 as its global scale"),
        ("nvfp4", "weight_global_scale", -1, "-1 as its global scale"),
        ("nvfp4 --dialect modelopt", "weight_scale_2", torch.nan, "global scale"),
        ("nvfp4", "weight_scale", 0x7F, "block scales"),
        ("mxfp4", "weight_scale", 0xFF, "block scales"),
        ("mxfp8", "weight", 0xFF, "codes"),
        ("fp8", "weight", 0x7F, "codes"),
        ("fp8 --dialect deepseek", "weight_scale_inv", torch.inf, "block scales"),
        ("nf4", "weight.absmax", torch.nan, "block scales"),
        ("nf4 --double-quant", "weight.nested_absmax", torch.inf, "block scales"),
    ],
)
def test_a_fault_in_a_layers_values_is_refused(tmp_path, recipe, part, value, words):
    out = tmp_path / "out"
    quantize(write_model(tmp_path / "source", {f"{Q}.weight": weight(64, 128)}), out, *recipe.split())
    tensors = stored(out)
    spoiled = tensors[f"{Q}.{part}"]
    (spoiled.view(torch.uint8) if spoiled.itemsize == 1 else spoiled).view(-1)[-1] = value
    save_file(tensors, out / "model.safetensors")
    assert_nothing_takes(out, Q, words)


@pytest.mark.parametrize("scale", [None, 0.0])
def test_calibrated_activations_need_a_sound_scale(tmp_path, scale):
    tensors = {"a.weight": codes(8, 8), "a.weight_scale": torch.ones(())}
    if scale is not None:
        tensors["a.input_scale"] = torch.tensor(scale)
    folder = model(tmp_path, tensors, {"quant_method": "fp8", "activation_scheme": "static"})
    assert_nothing_takes(folder, "activation")


def test_transformers_name_for_an_activation_scale_serves(tmp_path):
    tensors = {"weight": codes(8, 8), "weight_scale_inv": torch.ones(()), "activation_scale": torch.ones(())}
    folder = model(tmp_path, named(tensors), {"quant_method": "fp8", "activation_scheme": "static"})
    assert nybble.load(folder).keys() == {"a.weight", "a.activation_scale"}


@pytest.mark.parametrize(
    ("name", "dtype", "scale"),
    [
        ("proj.weight", E4M3, "proj.w_scale"),
        ("proj.weight", E4M3, "proj.scale"),
        ("proj.weight", E4M3, "proj.weight._scale"),
        ("proj.weight", torch.float8_e5m2, "proj.weight_scale"),
        ("proj.weight", torch.float8_e5m2, "proj.scale_weight"),
        ("proj.weight", torch.float8_e4m3fnuz, "proj.weight_scale_inv"),
        ("proj.weight", torch.int8, "proj.scales"),
        ("proj.weight", torch.int8, "proj.SCB"),
        ("proj.in_proj_weight", E4M3, "proj.in_proj_weight_scale"),
        ("proj.weight", torch.bfloat16, "proj.weight_scale"),
        ("proj.weight", torch.bfloat16, "proj.weight_scale_2"),
        ("proj.weight", torch.bfloat16, "proj.weight_global_scale"),
        ("proj.weight", torch.float32, "proj.weight_scale_inv"),
        ("proj.weight", torch.float16, "proj.scale_weight"),
        ("proj.weight", torch.bfloat16, "proj.weight.absmax"),
        ("proj.weight", torch.bfloat16, "proj.pre_quant_scale"),
        ("proj.experts.down_proj", torch.bfloat16, "proj.experts.down_proj_scale"),
        ("b.weight", torch.bfloat16, "proj.weight_scale_2"),
        ("b.weight", torch.bfloat16, "proj.mlp1_weight.scales"),
    ],
)
def test_codes_and_scales_are_never_parted(tmp_path, name, dtype, scale):
    shape = (2, 8, 8) if "experts" in name else (8, 8)
    assert_nothing_takes(
        model(tmp_path, {name: torch.ones(shape).to(dtype), scale: torch.tensor(2.0)}), "proj."
    )


@pytest.mark.parametrize(
    "extra", ["weight_scale_inv", "weight_global_scale", "scale_weight", "weight_scale_3"]
)
def test_a_second_scale_is_not_ignored(tmp_path, extra):
    parts, _ = nvfp4_parts()
    assert_nothing_takes(model(tmp_path, named(parts | {extra: torch.tensor(2.0)}, "proj")), "proj.")


def test_a_models_own_scales_and_plain_fp8_are_ordinary_tensors(tmp_path):
    names = ["a.scale", "a.k_scale", "weight_head.scale", "loss_weight_scale", "m.experts.per_expert_scale"]
    tensors = {name: torch.tensor(2.0) for name in names} | {
        "a.weight": weight(8, 8),
        "b.weight": codes(8, 8),
    }
    assert nybble.load(model(tmp_path, tensors)).keys() == tensors.keys()


@pytest.mark.parametrize(
    ("scale", "extra", "config", "header"),
    [
        ("scale_weight", {"scale_input": torch.tensor(3.0)}, None, None),
        ("weight_scale", {"comfy_quant": marker(format="float8_e4m3fn")}, None, None),
        ("weight_scale", {}, None, {"_quantization_metadata": '{"layers":{"a":{"format":"float8_e4m3fn"}}}'}),
        ("weight_scale", {}, None, {"quantization_config": '{"quant_method": "modelopt"}'}),
        ("scale", {}, {"quant_method": "fp8"}, None),
    ],
)
def test_other_spellings_of_fp8(tmp_path, scale, extra, config, header):
    parts = {"weight": codes(8, 32), scale: torch.tensor(0.25)}
    folder = model(tmp_path, named(parts | extra), config, header)
    wanted = parts["weight"].double() / 4
    assert torch.equal(exact(nybble.load(folder)["a.weight"]), wanted)
    run("convert", folder, tmp_path / "other", "--to", "compressed-tensors")
    assert torch.equal(exact(nybble.load(tmp_path / "other")["a.weight"]), wanted)
    run("convert", folder, tmp_path / "dense", "--to", "bfloat16")
    assert nybble.load(tmp_path / "dense").keys() == {"a.weight"}
    with safe_open(tmp_path / "dense/model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_gptqmodels_fp8_is_not_taken_for_deepseeks(tmp_path):
    parts = {"weight": codes(8, 8), "weight_scale_inv": torch.full((8,), 448.0)}
    config = {"quant_method": "fp8", "weight_scale_method": "row", "weight_scale_semantics": "inverse"}
    assert_nothing_takes(model(tmp_path, named(parts), config), "GPTQModel", "divides")


def test_an_unknown_option_in_a_marker_is_refused(tmp_path):
    parts = {"weight": codes(8, 8), "weight_scale": torch.ones(())}
    parts["comfy_quant"] = marker(format="float8_e4m3fn", convrot=True)
    assert_nothing_takes(model(tmp_path, named(parts)), "convrot")


@pytest.mark.parametrize(
    ("shape", "stored_as", "config", "block"),
    [
        ((4, 512), (1, 4), None, (128, 128)),
        ((4, 512), (4, 1), None, (1, 512)),
        ((4, 512), (4,), None, (1, 512)),
        ((256, 2), (2, 1), None, (128, 128)),
        ((256, 384), (2, 1, 3, 1), None, (128, 128)),
        ((192, 192), (2, 2), {"quant_method": "fp8", "weight_block_size": [96, 96]}, (96, 96)),
        ((4, 512), (1, 4), groups({"strategy": "channel"}, {"block_structure": [128, 128]}), (128, 128)),
        (
            (192, 192),
            (2, 2),
            groups({"block_structure": [96, 96]}, {"block_structure": [128, 128]}, targets=["b", "a"]),
            (128, 128),
        ),
    ],
)
def test_fp8_blocks_follow_the_config_and_the_exact_shape(tmp_path, shape, stored_as, config, block):
    parts = {"weight": codes(*shape), "weight_scale": torch.rand(stored_as) + 1}
    grid = parts["weight_scale"].double().reshape(-(-shape[0] // block[0]), -1)
    wanted = parts["weight"].double() * torch.kron(grid, torch.ones(block))[: shape[0], : shape[1]]
    got = nybble.load(model(tmp_path, named(parts), config))["a.weight"]
    assert torch.equal(nybble.dequantize(got, torch.float32), wanted.float())


@pytest.mark.parametrize(
    ("shape", "stored_as", "config", "words"),
    [
        ((64, 64), (1, 64), None, "fits no usual blocks"),
        ((256, 256), (2, 2), {"quant_method": "fp8", "weight_block_size": [64, 64]}, "need [4, 4]"),
        ((4, 512), (4, 1), {"quant_method": "fp8", "weight_block_size": [128, 128]}, "need [1, 4]"),
        ((4, 512), (1,), groups({"strategy": "channel"}), "need [4, 1]"),
        ((192, 192), (2, 2), groups({"block_structure": [96, 96]}, {"block_structure": [128, 128]}), "both"),
        ((4, 4), (1,), groups(*({"group_size": size} for size in range(1, 300))), "limit of 256"),
    ],
)
def test_fp8_blocks_are_not_guessed(tmp_path, shape, stored_as, config, words):
    parts = {"weight": codes(*shape), "weight_scale": torch.ones(stored_as)}
    assert_nothing_takes(model(tmp_path, named(parts), config), "a.weight_scale", words)


@pytest.mark.parametrize(
    ("group", "config"),
    [
        (32, None),
        (32, groups({"group_size": 32}, method="modelopt", bits=4)),
        (64, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 64}),
        (
            64,
            {
                "quant_method": "modelopt",
                "quantized_layers": {"a": {"quant_algo": "NVFP4", "group_size": 64}},
            },
        ),
    ],
)
def test_nvfp4_in_longer_blocks_keeps_its_values(tmp_path, group, config):
    parts, wanted = nvfp4_parts(group)
    folder = model(tmp_path, named(parts), config)
    assert torch.equal(exact(nybble.load(folder)["a.weight"]), wanted)
    assert report("inspect", folder)["faults"] == []
    for target in ("modelopt", "compressed-tensors"):
        run("convert", folder, tmp_path / target, "--to", target)
        assert torch.equal(exact(nybble.load(tmp_path / target)["a.weight"]), wanted)
    run("convert", folder, tmp_path / "dense", "--to", "bfloat16")
    assert torch.equal(stored(tmp_path / "dense")["a.weight"], wanted.bfloat16())


def test_a_stack_in_longer_blocks_is_cut_into_experts(tmp_path):
    parts, wanted = nvfp4_parts(32, (3, 8, 64))
    tensors = {part.replace("weight", "m.experts.down_proj"): tensor for part, tensor in parts.items()}
    folder = write_model(tmp_path / "model", tensors, {"model_type": "qwen3_moe"})
    run("convert", folder, tmp_path / "cut", "--to", "compressed-tensors")
    assert torch.equal(torch.stack([exact(q) for q in nybble.load(tmp_path / "cut").values()]), wanted)
    run("convert", folder, tmp_path / "dense", "--to", "bfloat16")
    assert torch.equal(stored(tmp_path / "dense")["m.experts.down_proj"], wanted.bfloat16())


@pytest.mark.parametrize(("group", "declared"), [(32, 16), (16, 32), (8, 8), (64, None)])
def test_nvfp4_blocks_are_not_guessed(tmp_path, group, declared):
    config = declared and groups({"group_size": declared}, method="modelopt", bits=4)
    assert_nothing_takes(model(tmp_path, named(nvfp4_parts(group)[0]), config), "a.weight_scale")


def test_scales_for_8_bit_activations_do_not_become_scales_for_4(tmp_path, vectors):
    source = vectors / "checkpoints/llama-modelopt-nvfp4-block32"
    (note,) = report("convert", source, tmp_path / "out", "--to", "compressed-tensors")["notes"]
    assert "8-bit activations" in note
    (group,) = config_of(tmp_path / "out")["quantization_config"]["config_groups"].values()
    assert group["input_activations"] is None


@pytest.mark.parametrize("lost", [f"{Q}.", "norm.", "experts.1.up_proj."])
def test_inspect_names_what_the_original_has_and_the_model_lacks(tmp_path, lost):
    tensors = block() | {"norm.weight": weight(8), "m.experts.gate_up_proj": weight(2, 64, 64)}
    source, out = write_model(tmp_path / "source", tensors, {"model_type": "qwen3_moe"}), tmp_path / "out"
    quantize(source, out)
    assert report("inspect", out, "--original", source)["faults"] == []
    save_file({name: t for name, t in stored(out).items() if lost not in name}, out / "model.safetensors")
    (fault,) = report("inspect", out, "--original", source, status=1)["faults"]
    assert lost in json.dumps(fault)


def test_a_global_scale_does_not_turn_mxfp4_into_nvfp4(tmp_path):
    q = nybble.quantize(weight(64, 128), "mxfp4")
    tensors = {
        f"{Q}.weight_packed": q.codes,
        f"{Q}.weight_scale": q.scales.view(torch.uint8),
        f"{Q}.weight_global_scale": torch.ones(1),
    }
    assert_nothing_takes(model(tmp_path, tensors), "weight_global_scale", "left unused")


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2])
def test_scaled_fp8_is_told_from_plain_fp8_by_its_values(tmp_path, dtype):
    plain = weight(64, 128).float()
    save_file({f"{Q}.weight": plain.to(dtype)}, tmp_path / "plain.safetensors")
    assert torch.equal(
        nybble.load(tmp_path / "plain.safetensors")[f"{Q}.weight"].float(), plain.to(dtype).float()
    )
    scale = plain.abs().max() / torch.finfo(dtype).max
    tensors = {f"{Q}.weight": (plain / scale).to(dtype), f"{Q}.multiplier": scale}
    assert_nothing_takes(model(tmp_path, tensors), "q_proj", "without its scales")


@pytest.mark.parametrize("dtype", [E4M3, torch.int8])
def test_a_weight_that_readers_would_take_for_codes_is_not_written(tmp_path, dtype):
    folder = model(tmp_path, {"a.weight": weight(64, 64).to(dtype), "b.weight": weight(64, 64)})
    assert_refused(["quantize", folder, tmp_path / "out", "--format", "nf4"], "a.weight", "cast it")
    assert not (tmp_path / "out").exists()
