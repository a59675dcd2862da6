"""The command takes a model's name on the Hub."""

import fnmatch
import os
import runpy
import shutil
from pathlib import Path

import pytest

from command_support import add_files, assert_refused, block, command, file_names, report, run, write_model

hub = pytest.importorskip("huggingface_hub")

COMMIT = "0" * 40


@pytest.fixture
def offline(tmp_path):
    """Options that run the command with only `me/tiny` to be had, from the cache."""
    repository = tmp_path / "cache/models--me--tiny"
    write_model(repository / "snapshots" / COMMIT, block(), shards=2)
    add_files(repository, {"refs/main": COMMIT, "refs/v2": COMMIT})
    settings = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    return {"env": os.environ | settings, "cwd": tmp_path}


def test_a_name_stands_for_a_folder(tmp_path, offline):
    run("quantize", "me/tiny", "out", "--format", "fp8", "--device", "cpu", **offline)
    assert "faults: 0" in run("inspect", "out", "--original", "me/tiny@v2", **offline).stdout
    assert_refused(["inspect", "me/absent"], "me/absent", "no such folder", "Hub", **offline)


def test_a_local_folder_comes_first(tmp_path, offline):
    (tmp_path / "me").mkdir()
    assert_refused(["inspect", "me/tiny"], "no such folder or file", **offline)


def test_the_command_alone_says_how_to_download(tmp_path):
    alone = shutil.copy(command(), tmp_path)
    assert_refused(["inspect", "me/tiny"], "hf download", executable=alone)


def test_a_real_model(smollm):
    assert report("inspect", "HuggingFaceTB/SmolLM2-135M-Instruct") == report("inspect", smollm)


SHARDED = {
    "model.safetensors.index.json": {"weight_map": {"a": "part1.safetensors"}},
    "part1.safetensors": "",
}
PIPELINE = {"model_index.json": {"unet": [], "vae": []}, "vae/config.json": ""}
PIPELINE |= {"unet/config.json": {"_class_name": "UNet2DModel"}}
MODULES = ["modules.json", "model.safetensors", "2_Dense/config.json", "2_Dense/pytorch_model.bin"]


@pytest.mark.parametrize(
    ("needed", "spare"),
    [
        (["model.safetensors", "tokenizer.model", "modeling.py"], ["pytorch_model.bin", "onnx/model.onnx"]),
        (SHARDED, ["consolidated.safetensors", "original/consolidated.00.pth"]),
        (["gptq_model-4bit.safetensors"], ["model.gguf"]),
        (MODULES, ["tf_model.h5"]),
        (
            PIPELINE
            | {"unet/diffusion_pytorch_model.safetensors": "", "vae/diffusion_pytorch_model.bin": ""},
            [
                "sd.safetensors",
                "unet/diffusion_pytorch_model.fp16.safetensors",
                "unet/diffusion_pytorch_model.bin",
            ],
        ),
    ],
)
def test_only_one_form_of_the_weights_is_downloaded(tmp_path, monkeypatch, needed, spare):
    remote, local = tmp_path / "remote", tmp_path / COMMIT
    add_files(remote, ["config.json"])
    add_files(remote, needed)
    add_files(remote, spare)

    def snapshot_download(name, revision, allow_patterns=("*",), ignore_patterns=()):
        for file in file_names(remote):
            if any(fnmatch.fnmatch(file, each) for each in allow_patterns) and not any(
                fnmatch.fnmatch(file, each) for each in ignore_patterns
            ):
                add_files(local, {file: (remote / file).read_text()})
        return str(local)

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    script = runpy.run_path(str(Path(__file__).parents[2] / "python/nybble-download"))
    assert file_names(script["download"]("me/tiny", None)) == {"config.json", *needed}
