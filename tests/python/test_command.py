"""`nybble quantize`, `bench` and `info`: what is quantized, and to what."""

import json
import os
import subprocess

import pytest
import torch
from safetensors.torch import save_file

import nybble
from command_support import (
    assert_refused,
    block,
    command,
    config_of,
    contents,
    quantize,
    quantized_layers,
    relative_error,
    report,
    run,
    stored,
    weight,
    write_model,
)
from support import assert_is_product, assert_same_bits, assert_same_weight, exact, weight_dtype

# The command's options, and the same for `nybble.quantize`.
RECIPES = {
    "nvfp4": ("nvfp4", [], {"global_scale_divides": True}),
    "nvfp4-modelopt": ("nvfp4", ["--dialect", "modelopt"], {}),
    "mxfp4": ("mxfp4", [], {}),
    "mxfp8": ("mxfp8", [], {}),
    "nf4": ("nf4", [], {}),
    "nf4-nested": ("nf4", ["--double-quant"], {"double_quant": True}),
    "fp4-128": ("fp4", ["--block-size", "128"], {"block_size": 128}),
    "fp8": ("fp8", [], {}),
    "fp8-tensor": ("fp8", ["--block-size", "tensor"], {"block_size": (-1, -1)}),
    "fp8-block": ("fp8", ["--block-size", "128x128"], {"block_size": (128, 128)}),
    "int4": ("int4", [], {}),
    "int4-zeros": ("int4", ["--asymmetric", "--group-size", "32"], {"symmetric": False, "block_size": 32}),
    "int8": ("int8", [], {}),
    "int8-tensor": (
        "int8",
        ["--asymmetric", "--block-size", "tensor"],
        {"symmetric": False, "block_size": (-1, -1)},
    ),
}
every_recipe = pytest.mark.parametrize(("format", "flags", "options"), RECIPES.values(), ids=RECIPES)


@every_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_streaming_gives_the_bits_of_one_call(tmp_path, device, format, flags, options, dtype):
    w = weight(1500, 384).to(dtype)  # Several chunks, the last one short.
    source = write_model(tmp_path / "source", {"proj.weight": w})
    flags = ["--format", format, "--scale-rule", "absmax", "--device", device, *flags]
    printed = report("quantize", source, tmp_path / "out", *flags)
    q = nybble.load(tmp_path / "out")["proj.weight"]
    assert_same_weight(q, nybble.quantize(w, format, **options))
    assert printed["relative_error"] == pytest.approx(relative_error(exact(q), w), rel=1e-5)
    assert printed["bytes"] == sum(tensor.nbytes for tensor in stored(tmp_path / "out").values())


@pytest.mark.parametrize(
    ("format", "rule"),
    [
        ("nvfp4", "search"),
        ("nf4", "search"),
        ("fp4", "search"),
        ("mxfp4", "even"),
        ("mxfp8", "rceil"),
        ("fp8", "absmax"),
        ("int4", "search"),
        ("int8", "absmax"),
    ],
)
def test_the_default_rule(tmp_path, device, format, rule):
    w = weight(1500, 384)
    source = write_model(tmp_path / "source", {"proj.weight": w})
    assert (
        report("quantize", source, tmp_path / "out", "--format", format, "--device", device)["scale_rule"]
        == rule
    )
    wanted = nybble.quantize(w, format, scale_rule=rule, global_scale_divides=format == "nvfp4")
    assert_same_weight(nybble.load(tmp_path / "out")["proj.weight"], wanted)


@pytest.mark.parametrize(("format", "error"), [("nvfp4", 0.082), ("nf4", 0.088)])
def test_a_real_models_layers_multiply(tmp_path, smollm, device, format, error):
    printed = report("quantize", smollm, tmp_path / "out", "--format", format, "--device", device)
    assert printed["relative_error"] < error
    original = nybble.load(smollm)
    layers = quantized_layers(tmp_path / "out")
    assert len(layers) == 30 * 7
    for name, q in layers.items():
        if name.split(".")[2] not in ("0", "11", "29"):
            continue
        x = torch.randn(3, q.shape[1]).bfloat16()
        y = nybble.linear(x.to(device), nybble.pack(q.to(device))).cpu()
        assert_is_product(y, x, exact(q), weight_dtype=weight_dtype(format, x.dtype))
        assert relative_error(y, x.double() @ original[name].double().T) < 0.14
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (smollm / "tokenizer.json").read_bytes()


def test_fused_layers_share_a_global_scale_across_shards(tmp_path):
    tensors = block() | block("model.layers.1.")
    source = write_model(tmp_path / "source", tensors, shards=3)
    quantize(source, tmp_path / "out", "nvfp4", "--dialect", "modelopt", "--scale-rule", "absmax")
    layers = quantized_layers(tmp_path / "out")
    for index in "01":
        for group in (["q", "k", "v"], ["o"], ["gate", "up"], ["down"]):
            names = [n for n in tensors if f".{index}." in n and n.split(".")[-2].split("_")[0] in group]
            largest = max(tensors[name].float().abs().max() for name in names)
            assert [layers[name].global_scale.item() for name in names] == [largest / 2688] * len(group)


def test_only_linear_layers_are_quantized(tmp_path):
    reasons = {
        "model.embed_tokens.weight": "embedding",
        "wpe.weight": "embedding",
        "lm_head.weight": "output head",
        "output.weight": "embedding or output head",
        "model.layers.0.mlp.gate.weight": "router",
        "model.layers.0.mlp.router.layer.weight": "router",
        "visual.blocks.0.attn.qkv.weight": "image or audio encoder",
        "model.layers.0.mixer.A_log": "not a linear layer",
    }
    kept = {name: weight(64, 128) for name in reasons}
    kept["model.layers.0.odd.weight"] = weight(64, 72)
    kept["model.layers.0.conv1d.weight"] = weight(64, 1, 16)
    kept["position_ids"] = torch.arange(5)
    kept["nibbles"] = torch.arange(8, dtype=torch.uint8).view(2, 4).view(torch.float4_e2m1fn_x2)
    source = write_model(tmp_path / "source", kept | block(), {"vocab_size": 64})
    printed = quantize(source, tmp_path / "out")
    assert quantized_layers(tmp_path / "out").keys() == block().keys()
    given = {tensor["name"]: tensor["reason"] for tensor in printed["unquantized"]}
    assert given.items() >= reasons.items()
    assert given["model.layers.0.odd.weight"] == "its rows are not whole blocks of 16"
    written = stored(tmp_path / "out")
    for name, tensor in kept.items():
        assert (written[name].dtype, written[name].shape) == (tensor.dtype, tensor.shape)
        assert_same_bits(written[name], tensor)
    assert "model.layers.0.odd" in config_of(tmp_path / "out")["quantization_config"]["ignore"]


def test_skip_matches_whole_components(tmp_path):
    source = write_model(tmp_path / "source", block("model.layers.1.") | block("model.layers.10."))
    quantize(source, tmp_path / "out", "nvfp4", "--skip", "layers.1", "--skip", "mlp.*_proj")
    wanted = {f"model.layers.10.self_attn.{x}_proj.weight" for x in "qkvo"}
    assert quantized_layers(tmp_path / "out").keys() == wanted
    assert_refused(
        ["quantize", source, tmp_path / "typo", "--format", "nf4", "--skip", "mpl"], "mpl", "no tensor"
    )


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "nf4", "fp8"])
@pytest.mark.parametrize(
    ("model_type", "transposed", "one_by_one"),
    [("qwen3_moe", False, True), ("llama4", True, True), ("gpt_oss", True, False), ("new", False, False)],
)
def test_stacked_experts_are_quantized_along_their_inputs(
    tmp_path, format, model_type, transposed, one_by_one
):
    # Square, so that a wrong transposition would still fit. Each expert has its own range.
    ranges = torch.tensor([1, 100, 0.01]).bfloat16().view(3, 1, 1)
    stacks = {
        "mlp.experts.gate_up_proj": weight(3, 128, 128) * ranges,
        "mlp.experts.down_proj": weight(3, 128, 64),
    }
    tensors = {name: w.mT.contiguous() if transposed else w for name, w in stacks.items()}
    source = write_model(tmp_path / "source", tensors, {"model_type": model_type})
    quantize(source, tmp_path / "out", format)
    found = {name: exact(q) for name, q in quantized_layers(tmp_path / "out").items()}
    for expert in range(3):
        if one_by_one:
            gate, up, down = (found[f"mlp.experts.{expert}.{x}_proj.weight"] for x in ("gate", "up", "down"))
            decoded = [torch.cat([gate, up]), down]
        else:
            decoded = [found[name][expert] for name in stacks]
        for values, stack in zip(decoded, stacks.values(), strict=True):
            assert relative_error(values, stack[expert]) < 0.13
    assert report("inspect", tmp_path / "out", "--original", source)["relative_error"] < 0.13

    if model_type != "qwen3_moe":
        run("convert", tmp_path / "out", tmp_path / "dense", "--to", "bfloat16")
        dense = stored(tmp_path / "dense")
        assert dense.keys() == tensors.keys()
        assert all(relative_error(dense[name], tensors[name]) < 0.13 for name in tensors)


def test_a_quantized_model_is_no_original(tmp_path):
    """Its layers would not be compared, so a model that had lost them all would seem sound."""
    quantize(write_model(tmp_path / "source", block()), tmp_path / "out")
    emptied = write_model(tmp_path / "emptied", {"norm.weight": weight(8)})
    assert_refused(["inspect", emptied, "--original", tmp_path / "out"], "it is quantized", "--original")


@pytest.mark.parametrize(
    "names", [("up_proj", "down_proj"), ("fc1.weight", "fc2.weight"), ("gate_and_up_projs", "down_projs")]
)
def test_stacks_whose_inputs_could_be_either_axis_are_kept(tmp_path, names):
    stacks = {f"mlp.experts.{name}": weight(2, 64, 64) for name in names}
    source = write_model(tmp_path / "source", block() | stacks, {"model_type": "new"})
    assert "which of its axes holds the inputs" in str(quantize(source, tmp_path / "out")["unquantized"])
    assert quantized_layers(tmp_path / "out").keys() == block().keys()


@pytest.mark.parametrize(("model_type", "transposed"), [("gpt2", True), ("gpt_bigcode", False)])
def test_conv1d_is_transposed_and_a_linear_of_the_same_name_is_not(tmp_path, model_type, transposed):
    name, w = "h.0.attn.c_proj.weight", weight(128, 128)
    source = write_model(tmp_path / "source", {name: w}, {"model_type": model_type})
    quantize(source, tmp_path / "out", "nf4", "--scale-rule", "absmax")
    assert_same_weight(nybble.load(tmp_path / "out")[name], nybble.quantize(w.T if transposed else w, "nf4"))
    run("convert", tmp_path / "out", tmp_path / "dense", "--to", "bfloat16")
    assert relative_error(stored(tmp_path / "dense")[name], w) < 0.1


def assert_decodes_to(quantized, dense, tensors):
    run("convert", quantized, dense, "--to", "bfloat16")
    decoded = stored(dense)
    assert {name: w.shape for name, w in decoded.items()} == {name: w.shape for name, w in tensors.items()}
    assert all(relative_error(decoded[name], tensors[name]) < 0.13 for name in tensors)
    assert b"nybble.transposed" not in (dense / "model.safetensors").read_bytes()


@pytest.mark.parametrize("model_type", ["mymoe", "qwen3_vl_moe"])
def test_experts_transposed_by_their_shapes_are_transposed_back(tmp_path, model_type):
    tensors = {"mlp.experts.gate_up_proj": weight(2, 64, 192), "mlp.experts.down_proj": weight(2, 96, 64)}
    source = write_model(tmp_path / "source", tensors, {"model_type": model_type})
    quantize(source, tmp_path / "out", "nvfp4", "--shard-size", "5kB")
    assert_decodes_to(tmp_path / "out", tmp_path / "dense", tensors)
    run("convert", tmp_path / "out", tmp_path / "other", "--to", "modelopt")
    assert_decodes_to(tmp_path / "other", tmp_path / "other-dense", tensors)


@pytest.mark.parametrize("part", ["decoder", "text_config", None])
def test_conv1d_is_found_in_a_nested_config_or_by_shape(tmp_path, part):
    tensors = {"h.0.attn.c_proj.weight": weight(64, 64)}
    if part:
        source = write_model(tmp_path / "source", tensors, {"model_type": "x", part: {"model_type": "gpt2"}})
    else:
        tensors["h.0.attn.c_attn.weight"] = weight(64, 192)
        source = tmp_path / "gpt2.safetensors"
        save_file(tensors, source)
    quantize(source, tmp_path / "out", "nf4", "--scale-rule", "absmax")
    for name, w in tensors.items():
        assert_same_weight(nybble.load(tmp_path / "out")[name], nybble.quantize(w.T, "nf4"))
    assert_decodes_to(tmp_path / "out", tmp_path / "dense", tensors)


def test_output_is_sharded_and_does_not_depend_on_threads(tmp_path):
    source = write_model(tmp_path / "source", block() | {"big.weight": weight(2048, 512)})
    for threads in "13":
        quantize(
            source, tmp_path / threads, "nf4", "--double-quant", "--shard-size", "20kB", "--threads", threads
        )
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    index = json.loads((tmp_path / "1/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    assert index["weight_map"].keys() == stored(tmp_path / "1").keys()


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "nf4", "fp8"])
def test_a_weight_that_is_not_finite_is_named(tmp_path, format, value):
    tensors = block()
    tensors["model.layers.0.self_attn.v_proj.weight"][63, 127] = value
    source = write_model(tmp_path / "source", tensors)
    assert_refused(["quantize", source, tmp_path / "out", "--format", format], "v_proj.weight", "NaN")
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize(
    ("flags", "words", "status"),
    [
        ([], "--format", 2),
        (["--format", "int3"], "int4, int8", 1),
        (["--format", "nf4", "--dialect", "modelopt"], "it has no nf4", 1),
        (["--format", "nf4", "--block-size", "48"], "power of two", 1),
        (["--format", "fp8", "--block-size", "8x"], "--block-size", 1),
        (["--format", "fp8", "--block-size", "tensor", "--dialect", "modelopt"], "calibrated", 1),
        (["--format", "nvfp4", "--double-quant"], "nf4, fp4", 1),
        (["--format", "mxfp4", "--dialect", "gpt-oss"], "only stacks of experts", 1),
        (["--format", "nf4", "--device", "cuda:99"], "cuda:99", 1),
    ],
)
def test_bad_options_are_named(tmp_path, flags, words, status):
    source = write_model(tmp_path / "source", block())
    assert_refused(["quantize", source, tmp_path / "out", *flags], words, status=status)
    assert words in report("quantize", source, tmp_path / "out", *flags, status=status)["error"]
    assert os.listdir(tmp_path) == ["source"]


def test_progress_shows_only_on_a_terminal(tmp_path):
    pty = pytest.importorskip("pty", exc_type=ImportError)
    arguments = ["quantize", write_model(tmp_path / "source", block()), "--format", "nf4"]
    assert run(*arguments, tmp_path / "piped").stderr == ""
    ours, theirs = pty.openpty()
    subprocess.run([command(), *arguments, tmp_path / "shown"], stderr=theirs, check=True)
    assert b"100%" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)


def test_info_lists_targets_and_devices():
    printed = report("info")
    assert printed["targets"]
    assert printed["devices"][0]["device"] == "cpu"
    assert printed["devices"][0]["kernels"][0]["name"] in run("info").stdout


def test_selftest_checks_every_kernel(device):
    present = next(each for each in report("info")["devices"] if each["device"].startswith(device))
    checks = report("selftest", "--device", device)["checks"]
    kernels = {f"kernel {kernel['name']}" for kernel in present["kernels"]}
    operations = {"quantize", "dequantize", "pack", "whole layers", "expert_block"}
    assert kernels | operations <= {check["name"] for check in checks}
    assert not any(check["fault"] for check in checks)


def test_bench_reports_size_error_and_speed(tmp_path, device):
    source = write_model(tmp_path / "source", block())
    quantize(source, tmp_path / "out")
    options = ["--format", "nvfp4", "--batch", "2", "--device", device, "--threads", "1"]
    (dense,), (packed,) = (
        report("bench", "--model", m, *options)["results"] for m in (source, tmp_path / "out")
    )
    assert dense["bytes"] == packed["bytes"] == 7 * (64 * 128 * 9 // 16 + 4)
    assert dense["relative_error"] == pytest.approx(0.095, abs=0.002)
    assert packed["linear"][0]["batch"] == 2
    assert packed["linear"][0]["seconds"] > 0


def test_bench_profiles_gemm_by_type_layout_and_split(device):
    options = ["--b-type", "float16,float8_e5m2fnuz", "--layout", "km_nk", "--split-k", "0,2"]
    results = report("bench", "--gemm", "3x40x72", *options, "--device", device, "--threads", "1")["results"]
    assert [(r["a"], r["b"], r["layout"], r["split_k"]) for r in results] == [
        ("float16", b, "km_nk", split) for b in ("float16", "float8_e5m2fnuz") for split in (0, 2)
    ]
    assert all(r["flops_per_second"] * r["seconds"] == pytest.approx(2 * 3 * 40 * 72) for r in results)
