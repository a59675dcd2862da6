"""Files that change under a reader, folders with two saves, and the limits of what is written."""

import json
import os
import shutil
import subprocess
import time

import pytest
import torch

import nybble
from command_support import (
    IS_WINDOWS,
    add_files,
    arguments,
    assert_refused,
    block,
    command,
    config_of,
    not_on_windows,
    paused,
    quantize,
    report,
    run,
    weight,
    write_layers,
    write_model,
    write_zeros,
)

WEIGHTS = "model.safetensors"


def overwrite(file):
    """In place, and with the date set back, as `rsync --inplace --times` may."""
    before = file.stat()
    with open(file, "r+b") as opened:
        opened.seek(-2, os.SEEK_END)
        opened.write(b"\x80\x3f")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "shrinks": lambda folder: os.truncate(folder / WEIGHTS, 100),
    "is overwritten": lambda folder: overwrite(folder / WEIGHTS),
    "is removed": lambda folder: (folder / WEIGHTS).unlink(),
    "gets another config": lambda folder: add_files(folder, {"config.json": {"model_type": "gpt2"}}),
}


def run_while_changing(words, folder, change):
    """Pauses the command once it has mapped the folder's weights, changes the folder, and lets it go on."""
    if IS_WINDOWS:
        pytest.skip("Windows has no /proc")
    line = [command(), *map(str, words), "--threads", "2"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        while process.poll() is None:
            with open(f"/proc/{process.pid}/maps") as maps:
                if str(folder / WEIGHTS) in maps.read():
                    break
            time.sleep(0.001)
        with paused(process):
            change(folder)
        message = process.communicate()[1]
    assert process.returncode == 1, message
    assert "changed while it was being read" in message


@pytest.fixture
def large(tmp_path):
    folder = write_zeros(tmp_path / "large", 40, 1024)
    add_files(folder, {"config.json": {}})
    return folder


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_source_that_changes_is_an_error(tmp_path, large, change):
    run_while_changing(arguments(large, tmp_path / "out"), large, change)
    assert os.listdir(tmp_path) == ["large"]


@pytest.mark.parametrize("subcommand", ["convert", "inspect", "inspect the original"])
def test_the_other_commands_notice_too(tmp_path, large, subcommand):
    quantized = tmp_path / "quantized"
    quantize(large, quantized, "fp8")
    words = ["inspect", quantized, "--original", large]
    if subcommand == "convert":
        words = ["convert", quantized, tmp_path / "out", "--to", "bfloat16"]
    run_while_changing(words, large if "original" in subcommand else quantized, CHANGES["shrinks"])


def values_of(checkpoint):
    return {n: v.clone() if torch.is_tensor(v) else nybble.dequantize(v) for n, v in checkpoint.items()}


@pytest.mark.parametrize("format", ["nvfp4", "nf4", "fp8"])
def test_what_was_loaded_does_not_change_with_its_file(tmp_path, format):
    source = write_model(tmp_path / "source", block() | {"norm.weight": weight(64), "none": weight(0)})
    quantize(source, tmp_path / "out", format, "--shard-size", "10kB")
    loaded = nybble.load(tmp_path / "out")
    wanted = values_of(nybble.load(tmp_path / "out", mmap=True))
    for file in (tmp_path / "out").glob("*.safetensors"):
        file.write_bytes(b"\x11" * (file.stat().st_size // 2))
    torch.testing.assert_close(values_of(loaded), wanted, rtol=0, atol=0)


@not_on_windows("writable mapping larger than its paging file")
def test_mmap_opens_a_model_larger_than_memory(tmp_path):
    loaded = nybble.load(write_zeros(tmp_path / "huge", 2, 2**26), mmap=True)  # 1.1 TB
    assert loaded["1.weight"].shape == (2**26, 4096)
    assert not loaded["1.weight"][-1].any()


@pytest.mark.parametrize("shards", ["different", "the same", "deleted"])
def test_a_folder_with_two_saves(tmp_path, shards):
    tensors = block()
    folder = write_model(tmp_path / "model", block() if shards != "the same" else tensors, shards=2)
    shutil.copy(write_model(tmp_path / "single", tensors) / WEIGHTS, folder)
    if shards == "different":
        with pytest.raises(RuntimeError, match=r"two different models, model\.safetensors and"):
            nybble.load(folder)
        return
    for shard in folder.glob("model-*") if shards == "deleted" else []:
        shard.unlink()
    torch.testing.assert_close(nybble.load(folder), tensors, rtol=0, atol=0)


def test_the_config_may_name_the_weights(tmp_path):
    tensors = block("named.")
    folder = write_model(tmp_path / "model", block(), {"transformers_weights": "best.safetensors"})
    shutil.copy(write_model(tmp_path / "best", tensors) / WEIGHTS, folder / "best.safetensors")
    assert {layer["name"] for layer in quantize(folder, tmp_path / "out")["layers"]} == tensors.keys()
    assert "transformers_weights" not in config_of(tmp_path / "out")


def test_a_lone_shard_is_read_with_the_config_beside_it(tmp_path):
    folder = write_model(
        tmp_path / "model", block(), {"quantization_config": {"quant_method": "hqq"}}, shards=2
    )
    with pytest.raises(RuntimeError, match="hqq"):
        nybble.load(folder / "model-00001-of-00002.safetensors")


def test_names_that_outgrow_a_header_are_refused_before_writing(tmp_path):
    # The source's header has 26 MB. nf4 has four tensors a layer, so no header or index can list them.
    source = write_layers(tmp_path / "source", [f"{i}{'x' * 260_000}.weight" for i in range(100)])
    assert_refused(arguments(source, tmp_path / "out"), "could not read it back", "limit")
    assert os.listdir(tmp_path) == ["source"]


def test_a_config_that_indenting_would_take_past_the_limit_stays_readable(tmp_path):
    table = [0] * 900_000
    for _ in range(60):
        table = [table]
    run(*arguments(write_model(tmp_path / "source", block(), {"table": table}), tmp_path / "out"))
    assert json.loads((tmp_path / "out/config.json").read_text())["table"] == table
    assert report("inspect", tmp_path / "out")["faults"] == []


@not_on_windows("way to shrink a mapped file")
def test_a_mapped_file_that_shrinks_under_the_library_is_an_error(tmp_path):
    file = write_model(tmp_path / "model", {"a.weight": weight(512, 512)}) / WEIGHTS

    def read():
        tensor = nybble.load(file, mmap=True)["a.weight"]
        os.truncate(file, 100)
        return tensor.sum()

    with pytest.raises(RuntimeError, match="changed while it was being read"):
        nybble._native.while_unchanged([file], read)
    assert nybble.load(write_model(tmp_path / "next", block()), mmap=True).keys() == block().keys()
