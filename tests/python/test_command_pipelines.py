"""The command on a component of diffusers, and on a whole pipeline's folder."""

import pytest
import torch
from safetensors.torch import save_file

import nybble
from command_support import (
    add_files,
    assert_refused,
    block,
    config_of,
    contents,
    file_names,
    quantize,
    quantized_layers,
    report,
    run,
    stored,
    weight,
    write_model,
)

WEIGHTS = "diffusion_pytorch_model.safetensors"
IN_BLOCKS = [
    "blocks.0.attn.to_q",
    "blocks.0.attn.to_out.0",
    "blocks.0.norm1.linear",
    "single_blocks.3.proj_out",
]
AROUND = ["x_embedder", "t_embedder.mlp.0.proj", "time_projection.1", "norm_out.linear", "proj_out"]


def write_component(folder, name="FluxTransformer2DModel"):
    add_files(folder, {"config.json": {"_class_name": name, "_diffusers_version": "0.44.0"}})
    save_file({f"{module}.weight": weight(64, 64) for module in IN_BLOCKS + AROUND}, folder / WEIGHTS)
    return folder


@pytest.fixture
def pipeline(tmp_path):
    folder = tmp_path / "pipeline"
    write_component(folder / "transformer")
    write_component(folder / "vae", "AutoencoderKL")
    write_model(folder / "text_encoder", block(), shards=2)
    names = ("transformer", "vae", "text_encoder", "tokenizer", "scheduler")
    index = {"_class_name": "FluxPipeline", "image_encoder": [None, None]}
    add_files(folder, {"model_index.json": index | {name: ["diffusers", "Class"] for name in names}})
    add_files(folder, ["README.md", "scheduler/scheduler_config.json", "tokenizer/vocab.json"])
    return folder


def test_a_component_keeps_diffusers_names(tmp_path):
    source = write_component(tmp_path / "source")
    add_files(source, ["diffusion_pytorch_model.fp16.safetensors"])
    out = tmp_path / "out"
    assert quantize(source, out, "int4", "--shard-size", "30kB")["engine_notes"] == {}
    assert (out / f"{WEIGHTS}.index.json").exists()
    assert quantized_layers(out).keys() == {f"{module}.weight" for module in IN_BLOCKS}
    quantize(source, out, "fp8", "--force")
    assert file_names(out) == {"config.json", WEIGHTS}
    assert len(quantized_layers(out / WEIGHTS)) == len(IN_BLOCKS)


def test_a_component_under_transformers_names_still_opens(tmp_path):
    quantize(write_component(tmp_path / "source"), tmp_path / "out")
    (tmp_path / "out" / WEIGHTS).rename(tmp_path / "out/model.safetensors")
    assert len(quantized_layers(tmp_path / "out")) == len(IN_BLOCKS)


def test_a_pipeline_gets_a_new_denoiser_and_a_copy_of_the_rest(tmp_path, pipeline):
    before = contents(pipeline)
    strays = ["flux1-dev.safetensors", "vae/diffusion_pytorch_model.bin", "transformer/log.txt"]
    add_files(pipeline, strays)
    out = tmp_path / "out"
    result = quantize(pipeline, out)
    assert {layer["name"] for layer in result["layers"]} == {f"transformer/{x}.weight" for x in IN_BLOCKS}
    assert all(stray in result["notes"][-1] for stray in strays)
    after = contents(out)
    assert after.keys() == before.keys()
    assert {path.parent.name for path in after if after[path] != before[path]} == {"transformer"}
    assert len(report("inspect", out, "--original", pipeline)["layers"]) == len(IN_BLOCKS)
    with pytest.raises(RuntimeError, match="pipeline of several models"):
        nybble.load(out)

    run("convert", out, tmp_path / "dense", "--to", "bfloat16")
    assert file_names(tmp_path / "dense") == file_names(out)
    assert config_of(tmp_path / "dense/transformer") == config_of(pipeline / "transformer")
    for name, q in quantized_layers(out / "transformer").items():
        assert torch.equal(stored(tmp_path / "dense/transformer")[name], nybble.dequantize(q, torch.bfloat16))


def test_components_by_name_and_patterns_across_them(tmp_path, pipeline):
    flags = "--component transformer --component text_encoder --skip to_out --format-for down_proj=fp8"
    quantize(pipeline, tmp_path / "out", "int4", *flags.split())
    assert len(quantized_layers(tmp_path / "out/transformer")) == len(IN_BLOCKS) - 1
    assert file_names(tmp_path / "out/text_encoder") == {"config.json", "model.safetensors"}
    assert {q.format for q in quantized_layers(tmp_path / "out/text_encoder").values()} == {"int4", "fp8"}
    arguments = ["quantize", pipeline, tmp_path / "other", "--format", "fp8", "--component"]
    assert_refused([*arguments, "../pipeline/vae"], "--component", "text_encoder")


@pytest.mark.parametrize("name", ["diffusion_pytorch_model.fp16.safetensors", "diffusion_pytorch_model.bin"])
def test_a_copied_component_may_have_its_weights_in_another_form(tmp_path, pipeline, name):
    (pipeline / "vae" / WEIGHTS).rename(pipeline / "vae" / name)
    quantize(pipeline, tmp_path / "out")
    assert contents(tmp_path / "out/vae") == contents(pipeline / "vae")


def test_force_replaces_a_pipeline_and_keeps_the_rest(tmp_path, pipeline):
    out = tmp_path / "out"
    quantize(pipeline, out, "nvfp4", "--shard-size", "30kB")
    mine = ["cat.png", "transformer/notes.txt"]
    add_files(out, mine)
    quantize(pipeline, out, "fp8", "--force")
    assert file_names(out) == file_names(pipeline) | set(mine)
    assert {q.format for q in quantized_layers(out / "transformer").values()} == {"fp8"}

    add_files(out, ["transformer/diffusion_pytorch_model.fp16.safetensors"])
    before = contents(out), contents(pipeline)
    for destination, word in ((out, "mix"), (pipeline, "source"), (pipeline / "vae", "source")):
        assert_refused(["quantize", pipeline, destination, "--format", "nf4", "--force"], word)
    assert (contents(out), contents(pipeline)) == before


def test_a_failure_in_the_last_component_leaves_nothing(tmp_path, pipeline):
    save_file({"blocks.0.ff.weight": torch.full((64, 64), torch.nan)}, pipeline / "vae" / WEIGHTS)
    flags = ["--format", "fp8", "--component", "transformer", "--component", "vae"]
    assert_refused(["quantize", pipeline, tmp_path / "out", *flags], "NaN")
    assert list(tmp_path.iterdir()) == [pipeline]
