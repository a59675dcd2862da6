"""Calibration, in Python and by the command."""

import copy
import itertools
import json
import math
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import nybble
from accuracy_support import ask, save, save_llama, tokenizer, with_structure, write_text
from command_support import (
    arguments,
    assert_refused,
    block,
    command,
    config_of,
    contents,
    quantize,
    quantized_layers,
    relative_error,
    run,
    stored,
    write_model,
)
from nybble._accuracy.statistics import statistics_of
from nybble._models.footprint import packed_weights
from support import TINY, assert_same_weight, logits, quantized_copy, tiny_experts, tiny_llama

transformers = pytest.importorskip("transformers")


def ids(seed, windows=16):
    return torch.randint(256, (windows, 64), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def output_error(model, original):
    """On tokens that calibration has not seen."""
    return (model(ids(9, 4).to(model.device)).logits.cpu() - original(ids(9, 4)).logits).square().sum()


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("nvfp4", {"block_size": 0}),  # The default, as the command gives it.
        ("mxfp4", {}),
        ("nf4", {"double_quant": True}),
        ("int4", {}),
        ("int4", {"block_size": 32, "symmetric": False}),
    ],
    ids=str,
)
def test_a_calibrated_model_is_closer_and_no_larger(device, format, options):
    original = with_structure(tiny_llama())
    plain = quantized_copy(original, format, device, **options)
    calibrated = quantized_copy(original, format, device, calibrate=nybble.Calibration(ids(0)), **options)
    assert nybble.footprint(calibrated) == nybble.footprint(plain)
    assert output_error(calibrated, original) < 0.5 * output_error(plain, original)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_each_expert_is_rounded_for_its_own_inputs(device, family):
    original = with_structure(tiny_experts(family))
    path, experts = next(each for each in original.named_modules() if each[0].endswith("experts"))
    calls = []
    with torch.no_grad(), experts.register_forward_hook(lambda _, args, y: calls.append((args, y))):
        original(ids(9, 4))
    [(inputs, wanted)] = calls

    def error(**options):
        twin = quantized_copy(original, "nvfp4", device, **options).get_submodule(path)
        return (twin(*(each.to(device) for each in inputs)).cpu() - wanted).square().sum()

    assert error(calibrate=nybble.Calibration(ids(0))) < 0.5 * error()


def test_positions_past_the_windows_are_calibrated_too():
    sizes = {"vocab_size": 256, "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 256}
    original = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    original.transformer.wpe.weight.data = torch.randn(4, 64).repeat_interleave(64, 0) / 4
    text = ids(9).view(4, 256)

    @torch.no_grad()
    def errors(**options):
        difference = quantized_copy(original, "nf4", **options)(text).logits - original(text).logits
        return difference.square().view(4, 4, -1).sum((0, 2))

    assert (errors(calibrate=nybble.Calibration(ids(0))) < 0.5 * errors()).all()


@pytest.mark.parametrize("tokens", [0, 1, 4, 32])
def test_few_tokens_do_little_harm(tokens):
    weight = torch.randn(64, 256)
    plain = nybble.quantize(weight, "nvfp4", scale_rule="search")
    rounded = statistics_of("layer", torch.randn(tokens, 256)).round(weight, plain)
    errors = [(nybble.dequantize(q, torch.float32) - weight).norm() for q in (rounded, plain)]
    assert errors[0] <= errors[1] * (1.03 if tokens else 1.0001)


def test_feedback_is_the_factor_of_the_moments():
    x = torch.randn(200_000, 6) @ torch.randn(6, 6)
    _, order, feedback = statistics_of("layer", x)
    assert x.square().sum(0)[order].diff().le(0).all()
    moments = (x.T @ x)[order][:, order]
    moments.diagonal().mul_(1.01).add_(0.01 * moments.diagonal().median())
    unmixed = torch.linalg.solve(feedback, torch.linalg.solve(feedback, moments).T)
    assert (unmixed - unmixed.diagonal().diag()).abs().max() < 1e-3 * moments.max()


def test_results_repeat_and_the_rest_of_the_model_is_untouched(device):
    original = with_structure(tiny_llama(num_hidden_layers=1, max_position_embeddings=16)).bfloat16().train()

    def calibrated(seed):
        settings = nybble.Calibration(tokens=512, seed=seed, device=device)
        return quantized_copy(original, "int4", format_for={"down_proj": "fp8"}, calibrate=settings)

    first, again, other = map(calibrated, (1, 1, 2))
    for path, weight in packed_weights(first).items():
        assert_same_weight(nybble.unpack(weight), nybble.unpack(again.get_submodule(path).weight))
        same = torch.equal(nybble.dequantize(weight), nybble.dequantize(other.get_submodule(path).weight))
        assert same == (weight.format == "fp8")
    assert all(module.training for module in first.modules())
    for name, value in first.named_parameters():
        torch.testing.assert_close(value, original.get_parameter(name), rtol=0, atol=0)


def test_the_writer_is_freed_before_calibration_starts(device):
    model, writers, alive = tiny_experts("mixtral"), [], []
    model.config.max_position_embeddings = 8

    def watch(block, _):
        if block is model.model.layers[0]:
            alive.extend(each() is not None for each in writers)
        else:
            writers.append(weakref.ref(block.mlp.experts))

    model.model.layers[0].register_forward_pre_hook(watch)
    nybble.quantize_model(model, "nf4", calibrate=nybble.Calibration(tokens=512, device=device))
    assert set(alive) == {False}


def test_a_model_that_cannot_write_asks_for_a_file(tmp_path):
    model = transformers.BertModel(transformers.BertConfig(**TINY)).eval()
    with pytest.raises(ValueError, match="cannot write text of its own; give a file"):
        nybble.quantize_model(model, "nf4", calibrate=True)
    settings = nybble.Calibration(write_text(tmp_path / "text"), tokenizer=tokenizer())
    assert nybble.footprint(nybble.quantize_model(model, "nf4", calibrate=settings)).packed


def test_layers_that_the_text_misses_are_named():
    model = tiny_llama(num_hidden_layers=1)
    model.model.idle = torch.nn.Linear(128, 128)
    with pytest.warns(UserWarning, match="did not reach 1 layers, such as model.idle.weight"):
        nybble.quantize_model(model, "nf4", calibrate=nybble.Calibration(ids(0)))
    assert model.model.idle.weight.format == "nf4"


def test_a_refusal_leaves_the_model_as_it_was():
    model = tiny_llama().bfloat16()
    model.model.layers[1].input_layernorm.weight.data[0] = math.inf
    before = copy.deepcopy(model.state_dict())
    for format, options, words in [
        ("nvfp4", {"calibrate": nybble.Calibration(ids(0))}, "inputs of model.layers.1.self_attn.q_proj"),
        ("fp8", {"calibrate": True}, "4 bits"),
        ("nf4", {"calibrate": True, "scale_rule": "absmax"}, "scale_rule"),
        ("nf4", {"calibrate": nybble.Calibration("text.txt")}, "tokenizer"),
        ("nf4", {"calibrate": nybble.Calibration(ids(0) - 1)}, "holds token -1"),
    ]:
        with pytest.raises(ValueError, match=words):
            nybble.quantize_model(model, format, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(TypeError, match="pass True, or a Calibration"):
        nybble.quantize_model(model, "nf4", calibrate="text.txt")
    with pytest.raises(TypeError, match="the path of a file"):
        nybble.Calibration(["A passage."])
    with pytest.raises(ValueError, match="load it dense"):
        nybble.NybbleConfig("nf4", calibrate=True)


def test_the_command_stores_what_python_rounds(tmp_path):
    source, text = save_llama(tmp_path / "source"), write_text(tmp_path / "text")
    options = ["--calibrate", text, "--activation-scales", "--skip", "layers.1.mlp"]
    assert quantize(source, tmp_path / "out", "nvfp4", *options)["uncalibrated"] == []
    assert {path.name for path in (tmp_path / "out").iterdir()} == {path.name for path in source.iterdir()}

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    nybble.quantize_model(model, "nvfp4", skip="layers.1.mlp", calibrate=nybble.Calibration(text))
    layers = quantized_layers(tmp_path / "out")
    assert len(layers) == 11
    for name, q in layers.items():
        assert_same_weight(q, nybble.unpack(model.get_submodule(name.removesuffix(".weight")).weight))

    [group] = config_of(tmp_path / "out")["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["num_bits"] == 4
    largest = model.model.layers[0].input_layernorm(model.model.embed_tokens.weight.float()).abs().max()
    scale = stored(tmp_path / "out")["model.layers.0.self_attn.k_proj.input_global_scale"]
    assert scale.item() == pytest.approx(6 * 448 / largest.item(), rel=0.01)

    pytest.importorskip("compressed_tensors")  # Which rounds the activations too.
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    with torch.no_grad():
        assert relative_error(theirs(ids(9, 2)).logits, model(ids(9, 2)).logits) < 0.1


def test_the_command_calibrates_experts_that_loading_renames(tmp_path):
    torch.manual_seed(0)
    original = with_structure(tiny_experts("mixtral"))
    source = save(original, tmp_path / "source")
    options = ["--calibrate", "--tokens", 512, "--activation-scales", "--dialect", "modelopt"]
    assert quantize(source, tmp_path / "out", "nvfp4", *options)["uncalibrated"] == []
    quantize(source, tmp_path / "plain", "nvfp4")
    assert stored(tmp_path / "out")["model.layers.1.block_sparse_moe.experts.3.w2.input_scale"] > 0
    with pytest.warns(UserWarning, match="activations"):
        model = nybble.from_pretrained(tmp_path / "out")
    assert output_error(model, original) < output_error(nybble.from_pretrained(tmp_path / "plain"), original)


def test_renamed_layers_are_calibrated_in_their_own_formats(tmp_path):
    source, file = save(tiny_experts("mixtral"), tmp_path / "source"), tmp_path / "file"
    layers = {
        f"model.layers.{block}.block_sparse_moe.experts.{expert}.w{number}.weight": format
        for (block, format), expert, number in itertools.product(enumerate(["nf4", "int4"]), range(4), "123")
    }
    file.write_text(json.dumps(layers))
    options = {format: {"block_size": [1, 64]} for format in layers.values()}
    request = {"options": options, "scale_dtype": "float32", "activation_scales": False}
    ask(command="calibrate", model=source, file=file, text=write_text(tmp_path / "text"), **request)
    assert {name.rpartition(".")[0] for name in load_file(file)} == layers.keys()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4"])
def test_compressed_tensors_reads_a_calibrated_model(tmp_path, format):
    pytest.importorskip("compressed_tensors")
    model = quantized_copy(
        with_structure(tiny_llama()).bfloat16(), format, calibrate=nybble.Calibration(ids(0))
    )
    model.save_pretrained(tmp_path / "out")
    run("convert", tmp_path / "out", tmp_path / "decoded", "--to", "bfloat16")
    theirs, ours = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("out", "decoded")
    )
    assert (len(quantized_layers(tmp_path / "out")), packed_weights(theirs)) == (14, {})
    assert torch.equal(logits(theirs), logits(ours))


def test_layers_are_found_without_the_prefix_of_their_model(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=256, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    source, file = save(transformers.GPT2LMHeadModel(config), tmp_path / "source"), tmp_path / "file"
    file.write_text(json.dumps({"h.0.mlp.c_fc.weight": "int4", "unused.weight": "int4"}))
    request = {
        "options": {"int4": {"block_size": [1, 32]}},
        "scale_dtype": "float16",
        "activation_scales": False,
    }
    assert (
        ask(command="calibrate", model=source, file=file, text=write_text(tmp_path / "text"), **request) == {}
    )
    parts = load_file(file)
    assert parts.keys() == {"h.0.mlp.c_fc.weight.codes", "h.0.mlp.c_fc.weight.scales"}
    scales = parts["h.0.mlp.c_fc.weight.scales"]
    assert (scales.shape, scales.dtype) == ((256, 2), torch.float16)


def test_the_command_refuses_what_it_cannot_calibrate(tmp_path):
    source = save_llama(tmp_path / "source")
    (tmp_path / "empty").touch()

    def refused(format, *options, words, status=1, source=source):
        given = ["quantize", source, tmp_path / "out", "--format", format, "--device", "cpu", *options]
        assert_refused(given, words, status=status)
        assert {path.name for path in tmp_path.iterdir()} == {"source", "empty"}

    refused("fp8", "--calibrate", words="formats of 4 bits")
    refused("nf4", "--calibrate", "--activation-scales", words="is for nvfp4")
    refused("nvfp4", "--activation-scales", words="requires --calibrate", status=2)
    refused("nf4", "--calibrate", "--scale-rule", "absmax", words="excludes", status=2)
    refused("nf4", "--calibrate", words="needs the folder", source=source / "model.safetensors")
    refused("nf4", "--calibrate", tmp_path / "absent", words="no such text file")
    refused("nf4", "--calibrate", tmp_path / "empty", words="is empty")


def test_stopping_the_command_stops_its_script_and_leaves_nothing(tmp_path):
    alone, script = shutil.copy(command(), tmp_path), tmp_path / "nybble-torch"
    script.write_text("#!/bin/sh\necho started >&2\nexec sleep 60\n")
    script.chmod(0o755)
    source = write_model(tmp_path / "source", block())
    with subprocess.Popen(
        [alone, *arguments(source, tmp_path / "out", "--calibrate")], stderr=subprocess.PIPE
    ) as process:
        assert process.stderr.readline() == b"started\n"
        process.terminate()
        process.communicate(timeout=30)  # The script holds the pipe too.
    assert process.returncode == -signal.SIGTERM
    assert {path.name for path in tmp_path.iterdir()} == {"nybble", "nybble-torch", "source"}


def test_the_script_ends_when_the_command_is_killed():
    script = Path(__file__).parents[2] / "python/nybble-torch"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script, "not a request"], **pipes) as process:
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()


def test_layers_that_calibration_misses_are_rounded_as_usual_and_named(tmp_path):
    alone, script = shutil.copy(command(), tmp_path), tmp_path / "nybble-torch"
    save_file({}, tmp_path / "nothing")
    script.write_text(
        f"#!/bin/sh\ncp {tmp_path}/nothing {tmp_path}/.out.nybble-partial/scratch/weights\necho {{}}\n"
    )
    script.chmod(0o755)
    source = write_model(tmp_path / "source", block())
    calibrating = ["quantize", source, tmp_path / "out", "--format", "nvfp4", "--calibrate"]
    assert_refused([*calibrating, "--activation-scales"], "no activation scale", executable=alone)
    assert "did not reach 7 layers" in run(*calibrating, executable=alone).stdout
    quantize(source, tmp_path / "plain", "nvfp4")
    assert contents(tmp_path / "out") == contents(tmp_path / "plain")
    mixed = [*calibrating[:3], "--force", "--format", "fp8", "--format-for", "mlp=nvfp4", "--calibrate"]
    assert "did not reach 3 layers" in run(*mixed, executable=alone).stdout
