"""What checkpoints say of their activations, through `quantize`, `convert`, loading and saving."""

import pickle

import pytest
import torch

import nybble
from command_support import assert_refused, block, config_of, quantize, report, stored, write_model
from integer_support import Integers, under, write_layer
from support import exact, logits, tiny_experts, tiny_llama

TOKENS = {"num_bits": 8, "symmetric": True, "dynamic": True, "strategy": "token"}
FP8, INT8 = TOKENS | {"type": "float"}, TOKENS | {"type": "int"}


def groups_of(folder):
    return list(config_of(folder)["quantization_config"]["config_groups"].values())


def assert_same_checkpoint(a, b):
    assert groups_of(a) == groups_of(b)
    as_bytes = ({k: v.flatten().view(torch.uint8) for k, v in stored(each).items()} for each in (a, b))
    torch.testing.assert_close(*as_bytes, rtol=0, atol=0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny_llama(tie_word_embeddings=False).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("format", "activations", "layout", "inputs"),
    [
        ("fp8", "fp8", "float-quantized", FP8),
        ("mxfp4", "fp8", "mxfp4-pack-quantized", FP8),
        ("int4", "fp8", "pack-quantized", FP8),
        ("int4", "int8", "pack-quantized", INT8),
        ("int8", "int8", "int-quantized", INT8),
    ],
)
def test_every_route_writes_the_same_declaration(source, tmp_path, format, activations, layout, inputs):
    written = quantize(source, tmp_path / "out", format, "--activations", activations)
    (group,) = groups_of(tmp_path / "out")
    assert (group["format"], group["input_activations"]) == (layout, inputs)
    for each in (written, report("inspect", tmp_path / "out")):
        assert {layer["activations"] for layer in each["layers"]} == {activations}

    converted = report("convert", tmp_path / "out", tmp_path / "converted", "--to", "compressed-tensors")
    assert converted["notes"] == []
    loaded = nybble.from_pretrained(tmp_path / "out")
    assert loaded.model.layers[0].mlp.up_proj.activation_format is None
    pickle.loads(pickle.dumps(loaded)).save_pretrained(tmp_path / "saved")
    model = nybble.quantize_model(nybble.from_pretrained(source), format, activations=activations)
    model.save_pretrained(tmp_path / "made")
    for other in ("converted", "saved", "made"):
        assert_same_checkpoint(tmp_path / "out", tmp_path / other)

    pytest.importorskip("compressed_tensors")
    theirs = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert 0 < (logits(theirs) - logits(loaded)).norm() / logits(loaded).norm() < 0.1


@pytest.mark.parametrize(
    ("recipe", "remedy"),
    [
        ("nvfp4 --activations fp8", "nybble_activations"),
        ("nf4 --activations fp8", "only with fp8, mxfp8, mxfp4 and int4"),
        ("fp8 --activations int8", "only with int4 and int8"),
        ("int4 --group-size 64 --activations fp8", "symmetric groups of 128"),
        ("int4 --asymmetric --activations fp8", "symmetric groups of 128"),
        ("int4 --group-size tensor --activations int8", "each row or group"),
        ("int4 --dialect gptq --activations int8", "use compressed-tensors"),
    ],
)
def test_pairs_that_no_engine_reads_are_refused(tmp_path, recipe, remedy):
    folder = write_model(tmp_path / "source", block())
    assert_refused(["quantize", folder, tmp_path / "out", "--format", *recipe.split()], "no layer", remedy)
    assert list(tmp_path.iterdir()) == [folder]


def test_heads_and_other_formats_keep_exact_activations(source, tmp_path):
    options = ("--format-for", "down_proj=nvfp4", "--head", "fp8", "--activations", "fp8")
    written = quantize(source, tmp_path / "out", "fp8", *options)
    assert any("some layers keep exact activations" in note for note in written["notes"])
    for each in (written, report("inspect", tmp_path / "out")):
        unrounded = {layer["name"].split(".")[-2] for layer in each["layers"] if not layer["activations"]}
        assert unrounded == {"down_proj", "lm_head"}


def test_saving_records_no_permission_that_engines_lack_or_that_came_with_loading(source, tmp_path):
    model = nybble.quantize_model(nybble.from_pretrained(source), "nvfp4", activations="fp8")
    with pytest.warns(UserWarning, match="fp8 activations cannot be recorded"):
        model.save_pretrained(tmp_path / "nvfp4")
    quantize(source, tmp_path / "plain", "int4")
    nybble.from_pretrained(tmp_path / "plain", activations="fp8").save_pretrained(tmp_path / "int4")
    for name in ("nvfp4", "int4"):
        assert [group["input_activations"] for group in groups_of(tmp_path / name)] == [None]


def test_saving_records_what_the_layers_permit_by_then(source, tmp_path):
    def declared():
        model.save_pretrained(tmp_path)
        return [layer["activations"] for layer in report("inspect", tmp_path)["layers"]]

    model = nybble.quantize_model(nybble.from_pretrained(source), "fp8", skip="mlp", activations="fp8")
    nybble.quantize_model(model, "int4", head="fp8")
    with pytest.warns(UserWarning, match=r"q_proj has 'fp8' and model\.layers\.0\.mlp\.gate_proj has None"):
        assert not any(declared())
    for layer in model.model.modules():
        if isinstance(layer, nybble.nn.Linear):
            layer.activation_format = "fp8"
    assert declared().count("fp8") == 14


def test_a_remedy_keeps_gpt_oss_readable(tmp_path):
    tiny_experts("gpt_oss").save_pretrained(tmp_path / "source")
    command = ["quantize", tmp_path / "source", tmp_path / "out", "--format", "mxfp4", "--activations", "fp8"]
    assert_refused(command, "gpt-oss cannot say so", "nybble_activations")


@pytest.mark.parametrize(
    ("recipe", "note"),
    [
        ("mxfp8", "SGLang does not read mxfp8 experts"),
        ("int4 --skip self_attn", None),
        (
            "int4 --format-for self_attn=fp8",
            "SGLang does not read int4 experts with 8-bit activations beside other formats",
        ),
    ],
)
def test_the_command_says_which_experts_sglang_cannot_read(tmp_path, recipe, note):
    tiny_experts("mixtral").save_pretrained(tmp_path / "source")
    written = quantize(tmp_path / "source", tmp_path / "out", *recipe.split(), "--activations", "fp8")
    assert written["engine_notes"].get("SGLang") == note


@pytest.mark.parametrize("options", [["fp8"], ["int4", "--group-size", "64", "--activations", "int8"]])
def test_a_model_with_experts_is_saved_as_it_was_loaded(tmp_path, options):
    tiny_experts("qwen3_moe").bfloat16().save_pretrained(tmp_path / "source")
    quantize(tmp_path / "source", tmp_path / "out", *options)
    nybble.from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "saved")
    assert_same_checkpoint(tmp_path / "out", tmp_path / "saved")


@pytest.mark.filterwarnings("ignore:.*calibrated", "ignore:transformers does not read")
@pytest.mark.parametrize("name", ["llama-modelopt-nvfp4", "llama-modelopt-fp8"])
@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
def test_saving_keeps_calibrated_scales_as_convert_does(vectors, tmp_path, name, dialect):
    folder = vectors / "checkpoints" / name
    nybble.from_pretrained(folder).save_pretrained(tmp_path / "saved", dialect=dialect)
    report("convert", folder, tmp_path / "converted", "--to", dialect)
    saved, converted = (
        {key: value for key, value in stored(tmp_path / each).items() if ".input_" in key and "scale" in key}
        for each in ("saved", "converted")
    )
    assert saved
    torch.testing.assert_close(saved, converted, rtol=0, atol=0)
    assert all(group["input_activations"]["dynamic"] is not True for group in groups_of(tmp_path / "saved"))


@pytest.mark.parametrize(
    ("inputs", "layout"),
    [
        (INT8 | {"strategy": "group", "group_size": 128}, "pack-quantized"),
        (INT8 | {"symmetric": False}, "int-quantized"),
        (INT8 | {"strategy": "tensor", "dynamic": False}, "int-quantized"),
        (FP8 | {"strategy": "tensor", "dynamic": False}, "pack-quantized"),
    ],
)
def test_convert_keeps_the_w4a8_of_other_writers(tmp_path, inputs, layout):
    layer = Integers(bits=4)
    parts = layer.compressed(packed=layout == "pack-quantized")
    parts |= {} if inputs["dynamic"] else {"input_scale": torch.tensor([0.5])}
    folder = write_layer(tmp_path / "model", parts, layer.compressed_config(inputs))
    assert report("convert", folder, tmp_path / "out", "--to", "compressed-tensors")["notes"] == []
    (group,) = groups_of(tmp_path / "out")
    assert (group["format"], group["input_activations"]) == (layout, inputs)
    torch.testing.assert_close(stored(tmp_path / "out"), under("a", parts), rtol=0, atol=0)


def test_groups_that_disagree_declare_nothing_for_a_layer_that_none_names(tmp_path):
    layer = Integers(bits=4)
    groups = {"x": layer.config_group(FP8) | {"targets": ["re:.*b"]}, "y": layer.config_group()}
    config = layer.compressed_config() | {"config_groups": groups}
    folder = write_layer(tmp_path / "model", layer.compressed(), config)
    assert report("inspect", folder)["layers"][0]["activations"] is None
    (note,) = report("convert", folder, tmp_path / "out", "--to", "compressed-tensors")["notes"]
    assert "activations unquantized" in note
    assert torch.equal(*(exact(nybble.load(each)["a.weight"]) for each in (folder, tmp_path / "out")))
