"""The command and files: nothing is lost, bad input is named, and ordinary input just works."""

import json
import os
import shutil
import signal
import struct
import subprocess

import pytest
import torch

from command_support import (
    IS_WINDOWS,
    arguments,
    assert_refused,
    block,
    command,
    config_of,
    contents,
    link,
    not_on_windows,
    paused,
    peak_memory,
    quantize,
    quantized_layers,
    report,
    run,
    safetensors_bytes,
    wait_for_weights,
    weight,
    write_layers,
    write_model,
    write_zeros,
)

INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00002.safetensors"
ABSURD_BYTES = 2**28 if IS_WINDOWS else 2**36  # There, growing a file writes every byte.


@pytest.fixture
def source(tmp_path):
    folder = write_model(tmp_path / "source", block(), shards=2)
    (folder / "tokenizer.json").write_text("{}")
    return folder


def test_an_existing_destination_needs_force(tmp_path, source):
    out = tmp_path / "out"
    out.mkdir()
    run(*arguments(source, out))
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    assert_refused(arguments(source, out), "--force")
    assert contents(out) == before
    quantize(source, out, "fp8", "--force")
    assert {q.format for q in quantized_layers(out).values()} == {"fp8"}
    assert (out / "notes.txt").read_text() == "mine"
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]


@pytest.mark.parametrize(
    "destination", ["source", "source/", "source/inner", ".", "link", "blobs", "blobs/../source"]
)
def test_the_source_is_never_written(tmp_path, source, destination):
    (tmp_path / "blobs").mkdir()
    if destination in ("link", "blobs") or not IS_WINDOWS:
        link(tmp_path / "link", source)
        (source / SHARD).rename(tmp_path / "blobs/1")
        link(source / SHARD, "../blobs/1")
    before = contents(tmp_path)
    assert_refused(arguments(source, f"{tmp_path}/{destination}", "--force"), "would change the source")
    assert contents(tmp_path) == before


def test_a_failed_write_keeps_the_old_destination(tmp_path, source):
    resource = pytest.importorskip("resource")
    quantize(source, tmp_path / "out", "fp8")
    before = contents(tmp_path)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    assert_refused(arguments(source, tmp_path / "out", "--force"), "too large", preexec_fn=limit_file_size)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_stopped_run_leaves_no_destination(tmp_path, source, stop):
    large = write_zeros(tmp_path / "large", 200, 1024)
    out = tmp_path / "out"
    with subprocess.Popen(
        [command(), *arguments(large, out, "--threads", "1", "--shard-size", "10MB")]
    ) as process:
        wait_for_weights(process, out)
        with paused(process):
            try:
                assert_refused(arguments(source, out), "another run")
            finally:
                getattr(process, stop)()
    is_killed = stop == "kill" or IS_WINDOWS  # There both ways kill, and leave the status 1.
    assert process.returncode == (1 if IS_WINDOWS else -signal.SIGKILL if is_killed else -signal.SIGTERM)
    assert not out.exists()
    assert len(os.listdir(tmp_path)) == (3 if is_killed else 2)
    run(*arguments(source, out))
    assert sorted(os.listdir(tmp_path)) == ["large", "out", "source"]
    assert quantized_layers(out).keys() == block().keys()


def test_memory_does_not_grow_with_the_model(tmp_path):
    large = write_zeros(tmp_path / "large", 64, 1024)  # 537 MB
    assert 0 < peak_memory(*arguments(large, tmp_path / "out", "--scale-rule", "absmax")) < 200e6


def test_memory_does_not_grow_with_a_side_file(tmp_path, source):
    os.truncate(source / "tokenizer.json", 300_000_000)
    assert 0 < peak_memory(*arguments(source, tmp_path / "out")) < 200e6
    assert (tmp_path / "out/tokenizer.json").stat().st_size == 300_000_000


def test_a_small_tensor_costs_little_memory(tmp_path):
    def peak(count):
        names = [f"model.layers.{i}.mlp.down_proj.weight" for i in range(count)]
        source = write_layers(tmp_path / f"{count}", names, (16, 64))
        return peak_memory(
            "quantize", source, tmp_path / f"out{count}", "--format", "nvfp4", "--device", "cpu"
        )

    assert (peak(12_000) - peak(2_000)) / 10_000 < 5_000


def edit_index(folder, shard):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["model.layers.0.mlp.up_proj.weight"] = shard
    (folder / INDEX).write_text(json.dumps(index))


def with_header(header, data=bytes(8)):
    return lambda folder: (folder / SHARD).write_bytes(safetensors_bytes(header, data))


def u8(shape, *offsets):
    return {"dtype": "U8", "shape": shape, "data_offsets": offsets}


DAMAGE = {
    "truncated": (lambda f: os.truncate(f / SHARD, 20_000), [SHARD, "truncated", "_proj.weight"]),
    "truncated header": (lambda f: os.truncate(f / SHARD, 50), [SHARD, "truncated"]),
    "empty": (lambda f: os.truncate(f / SHARD, 0), [SHARD, "truncated"]),
    "pointer": (
        lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"),
        [SHARD, "LFS"],
    ),
    "web page": (
        lambda f: (f / SHARD).write_text("<!DOCTYPE html><html>"),
        [SHARD, "not a safetensors file"],
    ),
    "missing shard": (lambda f: (f / SHARD).unlink(), [SHARD, "missing", "_proj.weight"]),
    "missing index": (lambda f: (f / INDEX).unlink(), [INDEX, "missing"]),
    "pipe or folder": (
        lambda f: ((f / SHARD).unlink(), (os.mkdir if IS_WINDOWS else os.mkfifo)(f / SHARD)),
        [SHARD, "not a regular file"],
    ),
    "repeated shard": (lambda f: shutil.copy(f / SHARD.replace("2-of", "1-of"), f / SHARD), ["_proj.weight"]),
    "parent": (lambda f: edit_index(f, f"../source/{SHARD}"), [INDEX, "up_proj", "inside"]),
    "absolute": (lambda f: edit_index(f, str(f / SHARD)), [INDEX, "up_proj", "inside"]),
    "overlap": (with_header({"a": u8([6], 0, 6), "b": u8([4], 4, 8)}), [SHARD, '"b" overlaps tensor "a"']),
    "hole": (with_header({"a": u8([4], 4, 8)}), [SHARD, '"a"', "no tensor"]),
    "offset overflow": (with_header({"a": u8([8], 2**64 - 4, 4)}), [SHARD, '"a"', "data_offsets"]),
    "shape overflow": (with_header({"a": u8([2**32, 2**32], 0, 0)}), [SHARD, '"a"', "limit"]),
    "negative length": (with_header({"a": u8([-2, -4], 0, 8)}), [SHARD, '"a"', "shape"]),
    "wrong size": (with_header({"a": u8([7], 0, 8)}), [SHARD, '"a"', "7 bytes"]),
    "repeated key": (with_header(b'{"a": 1, "a": 2}'), [SHARD, '"a" twice']),
    "nesting": (with_header(b'{"a":' + b"[" * 1_000_000), [SHARD, "limit of 64"]),
    "absurd header": (lambda f: (f / SHARD).write_bytes(struct.pack("<Q", 2**60) + b"{}"), [SHARD, "limit"]),
    "absurd config": (lambda f: os.truncate(f / "config.json", ABSURD_BYTES), ["config.json", "limit"]),
    "UTF-16": (lambda f: (f / "config.json").write_text("{}", "utf-16"), ["config.json", "as UTF-8"]),
    "broken config": (lambda f: (f / "config.json").write_text('{\n"a": 1,\n}'), ["config.json", "line 3"]),
}


@pytest.mark.parametrize(("damage", "words"), DAMAGE.values(), ids=DAMAGE)
def test_bad_input_is_named(tmp_path, source, damage, words):
    damage(source)
    assert_refused(arguments(source, tmp_path / "out"), *words, timeout=60)
    assert os.listdir(tmp_path) == ["source"]


def link_as_the_hub_cache_does(folder):
    (folder.parent / "blobs").mkdir()
    for i, file in enumerate(list(folder.iterdir())):
        file.rename(folder.parent / f"blobs/{i}")
        link(file, f"../blobs/{i}")


def save_as_windows_does(folder):
    for file in (folder / "config.json", folder / INDEX):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=2), "utf-8-sig", newline="\r\n")


def misalign(folder):
    for file in folder.glob("*.safetensors"):
        data = file.read_bytes()
        end = 8 + struct.unpack("<Q", data[:8])[0]
        file.write_bytes(safetensors_bytes(data[8:end] + b" ", data[end:]))


@pytest.mark.parametrize("change", [link_as_the_hub_cache_does, save_as_windows_does, misalign])
def test_ordinary_input_gives_the_same_output(tmp_path, source, change):
    quantize(source, tmp_path / "clean")
    change(source)
    quantize(source.rename(tmp_path / "mon modèle"), tmp_path / "new folder/résultat 4 bits")
    assert contents(tmp_path / "new folder/résultat 4 bits") == contents(tmp_path / "clean")


def test_the_config_keeps_pythons_numbers_and_any_text(tmp_path):
    config = {"limits": [0.0, float("inf"), float("-inf")], "eps": 1e-5, "note": 'é "Infinity" \\ NaN'}
    quantize(write_model(tmp_path / "source", block(), config), tmp_path / "out")
    written = config_of(tmp_path / "out")
    del written["quantization_config"]
    assert written == config


@not_on_windows("control characters in names")
def test_names_print_as_text(tmp_path):
    name = "\x1b[2J\x9b31m\n\u202e.weight"
    source = write_model(tmp_path / "\x1b]0;title\x07", {name: weight(16, 64), "\x1b[1m": weight(3)})
    broken = write_model(tmp_path / "broken", {name: torch.full((16, 64), torch.nan)})
    results = [
        run(*arguments(source, tmp_path / "\x1b[5m")),
        run("inspect", tmp_path / "\x1b[5m", "--original", source),
        run("inspect", tmp_path / "\x1b[5m", "--json"),
        run(*arguments(broken, tmp_path / "out"), status=1),
        run("inspect", source / "\x1b[0m", status=1),
        run("inspect", source, "--\x1b[0m", status=2),
    ]
    for result in results:
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()
    assert report("inspect", tmp_path / "\x1b[5m")["layers"][0]["name"] == name


@pytest.mark.parametrize("next_run", ["unforced", "failing", "forced"])
def test_a_model_moved_aside_by_a_killed_run_is_put_back(tmp_path, next_run):
    # What a kill leaves between the two renames of --force.
    old = contents(write_model(tmp_path / ".out.nybble-partial/old", block()))
    write_model(tmp_path / ".out.nybble-partial/new", block())
    tensors = block()
    if next_run == "failing":
        tensors["model.layers.0.mlp.up_proj.weight"][0, 0] = torch.nan
    arguments = ["quantize", write_model(tmp_path / "source", tensors), tmp_path / "out", "--format", "nf4"]
    if next_run == "forced":
        run(*arguments, "--force")
        assert quantized_layers(tmp_path / "out").keys() == tensors.keys()
    else:
        flags, words = (["--force"], "NaN") if next_run == "failing" else ([], "already exists")
        assert_refused([*arguments, *flags], words)
        assert contents(tmp_path / "out") == old
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]
