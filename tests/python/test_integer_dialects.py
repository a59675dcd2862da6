"""`load` and `nybble convert` on GPTQ, AWQ, compressed-tensors' integers, auto-round and LLM.int8."""

import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file

import nybble
from command_support import (
    add_files,
    assert_refused,
    block,
    config_of,
    peak_memory,
    quantize,
    quantized_layers,
    relative_error,
    report,
    run,
    safetensors_bytes,
    stored,
    weight,
    write_model,
)
from integer_support import Integers, under, write_layer
from support import assert_same_bits, assert_same_weight

SAMPLES = ["gptq", "gptq-actorder", "awq", "autoround", "ct-int4", "ct-w8a8", "bnb-int8"]
TOKENS = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": True}


def decoded(folder, name="a.weight"):
    return nybble.dequantize(nybble.load(folder)[name], torch.float32)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_peers_checkpoints_decode_as_the_peers_do(tmp_path, vectors, name):
    folder = vectors / f"checkpoints/llama-{name}"
    expected = load_file(f"{folder}.expected.safetensors")
    other = "compressed-tensors" if name in ("gptq", "awq", "autoround") else "gptq"
    run("convert", folder, tmp_path / "other", "--to", other)
    for each in (folder, tmp_path / "other"):
        layers = quantized_layers(each)
        assert layers.keys() == expected.keys() - {"input_ids", "logits"}
        for layer, q in layers.items():
            assert torch.equal(nybble.dequantize(q, expected[layer].dtype), expected[layer])
        assert report("inspect", each)["faults"] == []


LAYERS = [
    {},
    {"sym": False, "group": 32},
    {"bits": 8, "group": -1},
    {"bits": 8, "sym": False, "group": 128},
    {"sym": False, "group": -1, "dtype": torch.bfloat16},
    {"sym": False, "act_order": True, "dtype": torch.float32},
    {"bits": 8, "act_order": True},
    {"cols": 160, "sym": False},  # The last group is short.
    {"cols": 160, "act_order": True},
    {"cols": 64, "group": 128},
    {"cols": 192, "group": 96},
]
DIALECTS = ["gptq", "gptq_v2", "awq", "pack-quantized", "int-quantized"]
CASES = [
    (dialect, options)
    for dialect in DIALECTS
    for options in LAYERS
    if dialect != "awq" or not options.keys() & {"bits", "act_order"}
]
CASES += [
    (name, {"rows": 13, "cols": 99, "bits": bits, "sym": False}) for name in DIALECTS[3:] for bits in (4, 8)
]
CASES += [("gptq_v2", {"rows": 13, "cols": 99, "sym": False})]


@pytest.mark.parametrize(("dialect", "options"), CASES, ids=str)
def test_every_layout_decodes_exactly(tmp_path, dialect, options):
    layer = Integers(**options)
    ((name, q),) = nybble.load(write_layer(tmp_path / "model", *layer.stored(dialect))).items()
    assert (name, q.format, q.scales.dtype) == ("a.weight", f"int{layer.bits}", layer.dtype)
    assert (q.zero_points is None, q.group_index is None) == (layer.sym, not layer.act_order)
    assert torch.equal(nybble.dequantize(q, torch.float32), layer.values())


@pytest.mark.parametrize("options", LAYERS[:5], ids=str)
@pytest.mark.parametrize("target", ["gptq", "awq", "compressed-tensors"])
def test_convert_writes_each_layout_bit_for_bit(tmp_path, options, target):
    layer = Integers(**options | {"dtype": torch.float16})
    source = write_layer(tmp_path / "source", *layer.stored("int-quantized" if target == "gptq" else "gptq"))
    arguments = ["convert", source, tmp_path / "out", "--to", target]
    if target == "awq" and layer.bits == 8:
        return assert_refused(arguments, "a.weight", "no int8")
    run(*arguments)
    dialect = {"gptq": "gptq" if layer.sym else "gptq_v2", "awq": "awq"}.get(target, "pack-quantized")
    wanted, written = under("a", layer.stored(dialect)[0]), stored(tmp_path / "out")
    assert {k: (t.dtype, t.shape) for k, t in written.items()} == {
        k: (t.dtype, t.shape) for k, t in wanted.items()
    }
    for name, tensor in wanted.items():
        assert_same_bits(written[name], tensor)
    assert torch.equal(decoded(tmp_path / "out"), layer.values())


def test_only_gptq_holds_act_order(tmp_path):
    layer = Integers(act_order=True, sym=False)
    source = write_layer(tmp_path / "source", *layer.stored("pack-quantized"))
    for target in ("awq", "compressed-tensors"):
        assert_refused(
            ["convert", source, tmp_path / target, "--to", target], "a.weight", "act-order", "gptq"
        )
    run("convert", source, tmp_path / "gptq", "--to", "gptq")
    assert config_of(tmp_path / "gptq")["quantization_config"]["desc_act"]
    assert torch.equal(decoded(tmp_path / "gptq"), layer.values())
    run("convert", tmp_path / "gptq", tmp_path / "dense", "--to", "bfloat16")
    assert torch.equal(stored(tmp_path / "dense")["a.weight"], layer.values().bfloat16())
    assert not (tmp_path / "dense/quantize_config.json").exists()


@pytest.mark.parametrize(("smallest", "dtype"), [(2**-10, torch.float16), (2**-30, torch.bfloat16)])
def test_gptq_gets_float16_scales_unless_that_would_round_one(tmp_path, smallest, dtype):
    layer = Integers(dtype=torch.bfloat16)
    layer.scales = layer.scales.abs() + 2**-9
    layer.scales[0, 0] = smallest
    source = write_layer(tmp_path / "source", *layer.stored("pack-quantized"))
    run("convert", source, tmp_path / "out", "--to", "gptq")
    assert stored(tmp_path / "out")["a.scales"].dtype == dtype
    assert torch.equal(decoded(tmp_path / "out"), layer.values())


@pytest.mark.parametrize("dialect", ["gptq", "auto-round", "compressed-tensors"])
def test_each_layer_may_have_its_own_settings(tmp_path, dialect):
    layers = {
        "m.0.a": Integers(),
        "m.0.b": Integers(bits=8, group=128),
        "m.1.a": Integers(group=32, sym=False),
    }
    overrides = {name: {"bits": x.bits, "group_size": x.group, "sym": x.sym} for name, x in layers.items()}
    first = layers["m.0.a"]
    config = {
        "gptq": first.gptq_config(format="gptq_v2", dynamic=overrides | {r"-:.*\.1\.b": {}}),
        "auto-round": overrides["m.0.a"]
        | {
            "packing_format": "auto_round",
            "extra_config": overrides | {"m.1.b": {"bits": 16, "data_type": "fp"}},
        },
        "compressed-tensors": {
            "config_groups": {n: x.config_group() | {"targets": [f"re:.*{n}"]} for n, x in layers.items()}
        },
    }[dialect] | {"quant_method": dialect}
    tensors = {"m.1.b.weight": weight(8, 64)}
    for name, layer in layers.items():
        tensors |= under(name, layer.compressed() if "config_groups" in config else layer.gptq(2))
    folders = [write_model(tmp_path / "source", tensors, {"quantization_config": config}, shards=3)]
    for target in ("gptq", "compressed-tensors"):
        run("convert", folders[-1], tmp_path / target, "--to", target)
        folders.append(tmp_path / target)
    for folder in folders:
        assert report("inspect", folder)["faults"] == []
        assert torch.equal(nybble.load(folder)["m.1.b.weight"], tensors["m.1.b.weight"])
        for name, layer in layers.items():
            assert torch.equal(decoded(folder, f"{name}.weight"), layer.values())


@pytest.mark.parametrize(
    ("packing", "dialect", "sym"),
    [
        ("auto_round:auto_gptq", "gptq", True),
        ("auto_round:auto_awq", "awq", False),
        ("auto_round:auto_awq", "awq", True),
        ("auto_round:gptqmodel", "gptq_v2", False),
        ("auto_round", "gptq_v2", False),
    ],
)
def test_auto_round(tmp_path, packing, dialect, sym):
    layer = Integers(sym=sym)
    parts = {name: part for name, part in layer.stored(dialect)[0].items() if name != "g_idx"}
    config = {
        "quant_method": "auto-round",
        "packing_format": packing,
        "bits": 4,
        "group_size": 64,
        "sym": sym,
    }
    assert torch.equal(decoded(write_layer(tmp_path / "model", parts, config)), layer.values())


@pytest.mark.parametrize(
    ("dialect", "file", "fields"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False, "sym": False}),
        ("gptq_v2", "quantize_config.json", {"bits": 4, "group_size": 64, "checkpoint_format": "gptq_v2"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_older_folders_have_the_config_in_a_file_of_its_own(tmp_path, dialect, file, fields):
    layer = Integers(sym=False)
    layer.zeros.clamp_(min=1)
    folder = write_layer(tmp_path / "model", layer.stored(dialect)[0], None)
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    add_files(folder, {file: fields})
    assert torch.equal(decoded(folder), layer.values())


@pytest.mark.parametrize("dialect", ["pack-quantized", "int-quantized"])
def test_one_scale_and_zero_point_for_a_tensor(tmp_path, dialect):
    layer = Integers(bits=8, group=-1, sym=False)
    layer.scales[:], layer.zeros[:] = 0.125, 100
    parts = layer.stored(dialect)[0]
    parts |= {"weight_scale": layer.scales[0], "weight_zero_point": torch.tensor([-28], dtype=torch.int8)}
    folder = write_layer(tmp_path / "model", parts, layer.compressed_config(strategy="tensor"))
    assert torch.equal(decoded(folder), layer.values())
    for target in ("gptq", "compressed-tensors"):
        run("convert", folder, tmp_path / target, "--to", target)
        assert torch.equal(decoded(tmp_path / target), layer.values())


@pytest.mark.parametrize("static", [False, True])
def test_w8a8_keeps_its_activations_where_the_dialect_can_say_so(tmp_path, static):
    layer = Integers(bits=8, group=-1)
    parts, inputs = layer.compressed(packed=False), TOKENS
    if static:
        parts |= {"input_scale": torch.tensor([0.5]), "input_zero_point": torch.tensor([3], dtype=torch.int8)}
        inputs = TOKENS | {"strategy": "tensor", "dynamic": False, "symmetric": False}
    folder = write_layer(tmp_path / "model", parts, layer.compressed_config(inputs))
    assert nybble.load(folder).keys() == under("a", parts).keys() - {"a.weight_scale"}
    assert report("convert", folder, tmp_path / "same", "--to", "compressed-tensors")["notes"] == []
    (group,) = config_of(tmp_path / "same")["quantization_config"]["config_groups"].values()
    assert (group["format"], group["input_activations"]) == ("int-quantized", inputs)
    torch.testing.assert_close(stored(tmp_path / "same"), under("a", parts), rtol=0, atol=0)
    (note,) = report("convert", folder, tmp_path / "gptq", "--to", "gptq")["notes"]
    assert "activations unquantized" in note
    assert nybble.load(tmp_path / "gptq").keys() == {"a.weight"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_llm_int8_decodes_to_its_models_type_as_bitsandbytes_does(tmp_path, dtype):
    codes = torch.arange(-127, 128, dtype=torch.int8).repeat(1024, 1)
    maxima = torch.linspace(1, 2, 1024).to(dtype).float()
    parts = {"weight": codes, "SCB": maxima, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    folder = write_layer(tmp_path / "model", parts, {"quant_method": "bitsandbytes", "load_in_8bit": True})
    (q,) = nybble.load(folder).values()
    assert torch.equal(nybble.dequantize(q, dtype), (codes * maxima[:, None] * (1 / 127)).to(dtype))


@pytest.mark.parametrize(
    "touch", [copy.copy, copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q)), nybble.pack]
)
def test_a_mapped_layer_is_repacked_when_it_is_first_used(tmp_path, touch):
    folder = write_layer(tmp_path / "model", *Integers(sym=False, act_order=True).stored("gptq"))
    eager, lazy = (nybble.load(folder, mmap=mmap)["a.weight"] for mmap in (False, True))
    assert (repr(lazy), lazy.nbytes) == (repr(eager), eager.nbytes)
    assert type(lazy) is not nybble.QuantizedTensor
    assert_same_weight(touch(lazy), eager)
    assert type(lazy) is nybble.QuantizedTensor


def write_large_model(folder, config, parts):
    """64 layers of 8 MB in a sparse file. `parts` maps a name to its type, bytes for an element and shape."""
    header, end = {}, 0
    for layer in range(64):
        for name, (dtype, size, rows, cols) in parts.items():
            begin, end = end, end + size * rows * cols
            header[f"{layer}.{name}"] = {"dtype": dtype, "shape": [rows, cols], "data_offsets": [begin, end]}
    add_files(folder, {"config.json": {"quantization_config": config}})
    with open(folder / "model.safetensors", "wb") as file:
        file.truncate(file.write(safetensors_bytes(header, b"")) + end)
    return folder


@pytest.mark.parametrize("source", ["awq", "int-quantized"])
def test_converting_holds_one_layer_at_a_time(tmp_path, source):
    if source == "awq":
        config = Integers(sym=False, group=128).awq_config()
        parts = {
            "qweight": ("I32", 4, 4096, 512),
            "qzeros": ("I32", 4, 32, 512),
            "scales": ("F16", 2, 32, 4096),
        }
    else:
        config = Integers(bits=8, group=-1).compressed_config()
        parts = {"weight": ("I8", 1, 2048, 4096), "weight_scale": ("F16", 2, 2048, 1)}
    folder = write_large_model(tmp_path / "large", config, parts)
    assert 0 < peak_memory("convert", folder, tmp_path / "out", "--to", "gptq") < 150e6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("recipe", ["int4 gptq", "int8 gptq --asymmetric", "int4 awq --asymmetric"])
def test_codes_are_chosen_for_the_float16_scales_that_gptq_and_awq_store(tmp_path, dtype, recipe):
    format, dialect, *flags = recipe.split()
    w = (torch.randn(64, 256) * 2e-4).to(dtype)  # In float16, these scales are subnormal.
    source = write_model(tmp_path / "source", {"a.weight": w})
    printed = quantize(source, tmp_path / "out", format, "--dialect", dialect, *flags)
    q = nybble.load(tmp_path / "out")["a.weight"]
    assert q.scales.dtype == torch.float16
    again = nybble.quantize(w, format, scales=q.scales, zero_points=q.zero_points)
    assert_same_bits(q.codes, again.codes)
    assert printed["relative_error"] == pytest.approx(relative_error(decoded(tmp_path / "out"), w), rel=1e-5)


def test_weights_too_large_for_float16_scales_are_refused(tmp_path):
    source = write_model(tmp_path / "source", {"a.weight": weight(8, 128, scale=1e7)})
    flags = ["--format", "int4", "--dialect", "gptq"]
    assert_refused(["quantize", source, tmp_path / "out", *flags], "a.weight", "float16")


@pytest.mark.parametrize(("cols", "group"), [(256, 128), (192, 64), (96, 32)])
def test_the_default_group_is_the_longest_that_the_rows_allow(tmp_path, cols, group):
    tensors = {"a.weight": weight(64, cols), "b.weight": weight(64, 128), "c.weight": weight(1, 32)}
    layers = quantize(write_model(tmp_path / "source", tensors), tmp_path / "out", "int4")["layers"]
    assert [layer["block_size"] for layer in layers[:2]] == [[1, group]] * 2


def test_force_replaces_the_old_models_side_config_and_no_namesake(tmp_path):
    source, out = write_model(tmp_path / "source", block()), tmp_path / "out"
    quantize(source, out, "int4", "--dialect", "gptq")
    assert json.loads((out / "quantize_config.json").read_text()) == config_of(out)["quantization_config"]
    add_files(out, {"quant_config.json": {"notes": "mine"}})
    quantize(source, out, "int8", "--force")
    assert not (out / "quantize_config.json").exists()
    assert (out / "quant_config.json").exists()


def test_awqs_layout_under_gptqs_name(tmp_path):
    """As GPTQModel saves it."""
    layer = Integers()
    folder = write_layer(tmp_path / "model", layer.awq(), layer.gptq_config(format="gemm"))
    assert torch.equal(nybble.dequantize(nybble.load(folder)["a.weight"], torch.float32), layer.values())


@pytest.mark.parametrize(
    ("options", "words"),
    [({"sym": False, "act_order": True}, "1 x 64, zero points, act-order"), ({"group": -1}, "int4    row")],
)
def test_inspect_shows_a_layers_settings(tmp_path, options, words):
    assert (
        words in run("inspect", write_layer(tmp_path / "model", *Integers(**options).stored("gptq"))).stdout
    )
