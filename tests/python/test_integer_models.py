"""Whole models with integer weights: loaded, run and saved, and read by GPTQModel."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import nybble
from command_support import add_files, config_of, quantize, quantized_layers, run, stored, write_model
from integer_support import Integers, under
from support import assert_near, assert_same_weight, dense_twin, logits, tiny_experts, tiny_llama
from test_integer_dialects import SAMPLES

transformers = pytest.importorskip("transformers")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_the_peers_checkpoints_give_their_logits(tmp_path, vectors, device, name):
    folder = vectors / f"checkpoints/llama-{name}"
    expected = load_file(f"{folder}.expected.safetensors")
    tokens = expected["input_ids"].view(1, -1)
    model = nybble.from_pretrained(folder, dtype=torch.float32, device_map=device)
    assert len(nybble.footprint(model).packed) == 14
    with torch.no_grad():
        packed = model(tokens.to(device)).logits[0].cpu()
    # The peers round each weight to 16 bits, and a multiply in float32 does not.
    rounding = max(torch.finfo(value.dtype).eps for key, value in expected.items() if key.endswith("weight"))
    assert_near(packed, expected["logits"], 2 * rounding)

    model.save_pretrained(tmp_path)
    saved = nybble.load(tmp_path)
    for key, q in quantized_layers(folder).items():
        assert_same_weight(saved[key], q)
        saved[key] = nybble.dequantize(q, expected[key].dtype)
    twin = transformers.LlamaForCausalLM(model.config).eval()
    twin.load_state_dict(saved)
    with torch.no_grad():
        assert_near(twin(tokens).logits[0], expected["logits"])


def write_twins(tmp_path, model, dialect, options_of):
    """A model of random integers, whose values `tmp_path / "dense"` holds. Returns both folders."""
    model.save_pretrained(tmp_path / "source")
    dense, tensors, orders = stored(tmp_path / "source"), {}, {}
    for name, value in dense.items():
        module = name.removesuffix(".weight")
        if value.ndim != 2 or module.endswith(("embed_tokens", "gate")):
            tensors[name] = value
            continue
        layer = Integers(*value.shape, **options_of(module))
        if layer.act_order:  # Layers that share their inputs are calibrated to one order.
            layer.g_idx = orders.setdefault((module.rpartition(".")[0], layer.cols), layer.g_idx)
        parts, config = layer.stored(dialect)
        tensors |= under(module, parts)
        dense[name] = layer.values()
    fields = config_of(tmp_path / "source")
    if dialect.startswith("gptq"):
        config |= {"desc_act": False, "dynamic": {"+:.*": {"sym": not config["sym"], "desc_act": True}}}
    packed = write_model(tmp_path / "packed", tensors, fields | {"quantization_config": config}, shards=2)
    return packed, write_model(tmp_path / "dense", dense, fields)


MODELS = {
    "gptq": ("gptq", lambda _: {"act_order": True, "sym": False, "group": 32}),
    "gptq-mixed": ("gptq_v2", lambda name: {"bits": 8 if ".1." in name else 4, "sym": ".0." in name}),
    # An expert that calibration hardly reached is rounded to nearest, in its own order.
    "gptq-fallback": ("gptq", lambda name: {"act_order": "experts.2" not in name, "group": 32}),
    "awq": ("awq", lambda _: {"sym": False}),
    "packed": ("pack-quantized", lambda _: {"sym": False, "group": 32, "dtype": torch.bfloat16}),
    "bytes": ("int-quantized", lambda _: {"bits": 8, "group": -1}),
}


@pytest.mark.parametrize(("dialect", "options_of"), MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_moe"])
def test_a_model_runs_packed_and_is_saved_unchanged(tmp_path, device, family, dialect, options_of):
    original = tiny_llama() if family == "llama" else tiny_experts(family)
    packed, dense = write_twins(tmp_path, original, dialect, options_of)
    twin = type(original).from_pretrained(dense, device_map=device, experts_implementation="eager")
    model = nybble.from_pretrained(packed, device_map=device)
    assert {name.split(".")[-2] for name, p in model.named_parameters() if p.ndim > 1} <= {
        "embed_tokens",
        "gate",
    }
    assert_near(logits(model), logits(twin))
    model.save_pretrained(tmp_path / "saved")
    values = stored(dense)
    for name, q in quantized_layers(tmp_path / "saved").items():
        assert torch.equal(nybble.dequantize(q, torch.float32), values[name])
    assert_near(logits(nybble.from_pretrained(tmp_path / "saved", device_map=device)), logits(twin))


def test_an_autogptq_folder(tmp_path):
    """Its file is named after its settings, only a side file has those, and each layer has a zero bias."""
    packed, dense = write_twins(tmp_path, tiny_llama(), "gptq", lambda _: {})
    tensors, config = stored(packed), config_of(dense)
    tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(256)
    old = write_model(tmp_path / "old", tensors, config)
    (old / "model.safetensors").rename(old / "gptq_model-4bit-64g.safetensors")
    add_files(old, {"quantize_config.json": {"bits": 4, "group_size": 64, "desc_act": False}})
    assert_near(logits(nybble.from_pretrained(old)), logits(nybble.from_pretrained(dense)))
    with pytest.raises(ValueError, match="already int4"):
        nybble.from_pretrained(old, quantization_config=nybble.NybbleConfig("nvfp4"))


@pytest.mark.parametrize("options", [{}, {"symmetric": False, "block_size": 32}], ids=str)
def test_saving_in_one_dialect_over_another(tmp_path, options):
    original = tiny_llama()
    original.save_pretrained(tmp_path / "dense")
    model = nybble.from_pretrained(
        tmp_path / "dense", quantization_config=nybble.NybbleConfig("int4", **options)
    )
    assert_near(logits(model), logits(dense_twin(original, model)))
    out = tmp_path / "out"
    add_files(out, {"quant_config.json": {"notes": "mine"}})
    for dialect in ("gptq", "awq", None):
        model.save_pretrained(out, dialect=dialect)
        assert config_of(out)["quantization_config"]["quant_method"] == (dialect or "compressed-tensors")
        assert (out / "quantize_config.json").exists() == (dialect == "gptq")
        assert_near(logits(nybble.from_pretrained(out)), logits(model))
    assert (out / "quant_config.json").exists()
    with pytest.raises(ValueError, match="modelopt cannot hold"):
        model.save_pretrained(out, dialect="modelopt")


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize(
    ("format", "dialect", "side_config"),
    [("int4", "gptq", "quantize_config.json"), ("nvfp4", "modelopt", "hf_quant_config.json")],
)
def test_saving_in_place_leaves_no_config_of_the_old_weights(
    tmp_path, format, dialect, side_config, is_dense
):
    out = tmp_path / "out"
    tiny_llama().save_pretrained(tmp_path / "dense")
    quantize(tmp_path / "dense", out, format, "--dialect", dialect)
    model = nybble.from_pretrained(out)
    model.save_pretrained(out, dialect=dialect)
    assert (out / side_config).exists()
    (model.dequantize() if is_dense else model).save_pretrained(out)
    assert not (out / side_config).exists()
    run("inspect", out)
    assert_near(logits(nybble.from_pretrained(out)), logits(model))


def test_saving_in_modelopt_over_another_format_leaves_no_config_of_it(tmp_path):
    out = tmp_path / "out"
    tiny_llama().save_pretrained(tmp_path / "dense")
    quantize(tmp_path / "dense", out, "fp8", "--dialect", "modelopt")
    nybble.quantize_model(tiny_llama(), "nvfp4").save_pretrained(out, dialect="modelopt")
    assert not (out / "hf_quant_config.json").exists()
    run("inspect", out)


READ_WITH_GPTQMODEL = """
import json, sys, torch
from gptqmodel import GPTQModel
from safetensors.torch import save_file

for folder, backend in json.loads(sys.argv[1]).items():
    model = GPTQModel.load(folder, device="cpu", dtype=torch.float16, backend=backend).model
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "qweight")}
    with torch.no_grad():
        values = {}
        for name, layer in layers.items():
            values[f"{name}.weight"] = layer(torch.eye(layer.in_features).half()).T.contiguous()
        values["logits"] = model(torch.arange(24).view(2, 12)).logits
    save_file(values, f"{folder}.safetensors")
"""


def test_gptqmodel_reads_what_is_written(tmp_path):
    """In a process of its own, because importing it changes transformers and torch."""
    own_folder = Path(__file__).parents[2] / ".gptqmodel"
    if not own_folder.is_dir() and not importlib.util.find_spec("gptqmodel"):
        pytest.skip("GPTQModel is not installed; `scripts/setup test` installs it")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(256)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")

    model = tiny_llama().half()
    model.save_pretrained(tmp_path / "half")
    recipes = [
        "int4 --dialect gptq",
        "int4 --dialect gptq --asymmetric --group-size 32 --skip layers.0.mlp",
        "int8 --dialect gptq",
        "int8 --dialect gptq --asymmetric --group-size 64",
        "int4 --dialect awq --asymmetric",
    ]
    for index, recipe in enumerate(recipes):
        quantize(tmp_path / "half", tmp_path / f"out{index}", *recipe.split())
    for name in ("gptq", "gptq-mixed"):
        packed, _ = write_twins(tmp_path / name, model, *MODELS[name])
        run("convert", packed, tmp_path / f"out-{name}", "--to", "gptq")
    nybble.quantize_model(model, "int4").save_pretrained(tmp_path / "out-saved", dialect="gptq")

    folders = sorted(tmp_path.glob("out*"))
    backends = {
        str(each): config_of(each)["quantization_config"]["quant_method"] + "_torch" for each in folders
    }
    for folder in folders:
        tokenizer.save_pretrained(folder)
    settings = {"PYTHONPATH": str(own_folder), "HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-c", READ_WITH_GPTQMODEL, json.dumps(backends)]
    result = subprocess.run(command, env=os.environ | settings, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for folder in folders:
        theirs, layers = load_file(f"{folder}.safetensors"), quantized_layers(folder)
        assert theirs.keys() == {"logits", *layers}
        for name, q in layers.items():
            assert torch.equal(theirs[name], nybble.dequantize(q, torch.float16)), (folder.name, name)
        with torch.no_grad():
            ours = nybble.from_pretrained(folder, dtype=torch.float32)(torch.arange(24).view(2, 12)).logits
        assert_near(theirs["logits"].float(), ours, 8 * torch.finfo(torch.float16).eps)
