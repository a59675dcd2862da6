"""Paths in any script and of any length, and names that mean something else on one system or another."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nybble
from command_support import (
    IS_WINDOWS,
    add_files,
    arguments,
    assert_refused,
    block,
    command,
    contents,
    file_names,
    quantize,
    quantized_layers,
    report,
    run,
    write_model,
)

NAMES = ["модель", "模型", "🙂 two  spaces", "it's 100% & [more]"]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source", block())


@pytest.mark.parametrize("name", NAMES)
def test_arguments_messages_and_the_library(tmp_path, name):
    source, out = write_model(tmp_path / name, block()), tmp_path / f"{name} 2" / name
    assert quantize(source, out)["destination"] == out.as_posix()
    assert f"wrote {out.as_posix()}:" in run(*arguments(source, out, "--force")).stdout
    assert os.listdir(out.parent) == [name]
    assert report("inspect", out, "--original", source)["faults"] == []
    assert quantized_layers(out).keys() == nybble.load(out, mmap=True).keys() == block().keys()
    assert_refused(arguments(name, name), f"{name}: writing here would change", cwd=tmp_path)
    with pytest.raises(RuntimeError) as error:
        nybble.load(out / name)
    assert str(error.value).startswith(f"{(out / name).as_posix()}: there is no such")


def test_names_inside_a_model(tmp_path, source):
    (source / "model.safetensors").rename(source / "веса.safetensors")
    own = {
        "modules.json": [{"path": "1_池化", "type": "код.Module"}],
        "1_池化/config.json": {},
        "код.py": "from .辅助 import x\nopen('словарь.model')",
        "辅助.py": "",
        "словарь.model": "",
    }
    add_files(source, own | {INDEX: {"weight_map": dict.fromkeys(block(), "веса.safetensors")}, "🙂.txt": ""})
    (note,) = quantize(source, tmp_path / "out")["notes"]
    assert note.endswith(": 🙂.txt")
    assert file_names(tmp_path / "out") == {"config.json", "model.safetensors", *own}


def test_a_pipelines_component_in_another_script(tmp_path):
    write_model(tmp_path / "source/图像_unet", block(), {"model_type": "llama"})
    add_files(tmp_path / "source", {"model_index.json": {"图像_unet": ["transformers", "Llama"]}})
    quantize(tmp_path / "source", tmp_path / "out")
    run("convert", tmp_path / "out", tmp_path / "dense", "--to", "bfloat16")
    assert report("inspect", tmp_path / "out", "--original", tmp_path / "source")["layers"]
    assert nybble.load(tmp_path / "dense/图像_unet").keys() == block().keys()


def test_a_path_of_more_than_260_characters(tmp_path, source):
    deep = Path(*["ё" * 100] * 4)
    quantize(source, tmp_path / "short", "nf4")
    for _ in range(2):
        run(*arguments(source, deep / "out", "--force"), cwd=tmp_path)
    run("convert", deep / "out", tmp_path / deep / "dense", "--to", "bfloat16", cwd=tmp_path)
    assert nybble.load(tmp_path / deep / "dense").keys() == block().keys()
    # Python itself may need the prefix.
    assert contents(Path(("\\\\?\\" if IS_WINDOWS else "") + str(tmp_path / deep / "out"))) == contents(
        tmp_path / "short"
    )


@pytest.mark.parametrize("end", ["", os.sep])
@pytest.mark.parametrize("prefix", ["", "\\\\?\\", "//?/", "\\\\.\\"] if IS_WINDOWS else ["", "/./"])
def test_every_spelling_of_a_source_gives_the_same_files(tmp_path, source, prefix, end):
    config = {"auto_map": {"AutoModel": "net.Net"}, "transformers_weights": "./model.safetensors"}
    add_files(source, {"config.json": config, "net.py": "open('./a.model'), open('sub//b.model')"})
    add_files(source, ["a.model", "sub/b.model"])
    assert quantize(f"{prefix}{source}{end}", tmp_path / "out")["notes"] == []
    assert file_names(tmp_path / "out") == file_names(source)


def test_lines_end_alike_everywhere(source):
    for words in (["inspect", source], ["inspect", source, "--json"], ["--help"]):
        printed = subprocess.check_output([command(), *words])
        assert b"\n" in printed
        assert b"\r" not in printed


def test_a_script_gets_its_argument_as_it_was_given(tmp_path):
    folder = tmp_path / NAMES[2]
    folder.mkdir()
    alone, script = shutil.copy(command(), folder), folder / "nybble-download"
    code = "import json, sys; print(json.dumps({'error': sys.argv[1].encode().hex()}))"
    script.write_bytes(f"#!{sys.executable}\n{code}".encode())
    script.chmod(0o755)
    name = 'me/model@模型 "a\\" \\\\"b \\'
    assert_refused(["inspect", name], f"says: {name.encode().hex()}\n", executable=alone, cwd=folder)


@pytest.mark.skipif(IS_WINDOWS, reason="a link to Python needs a privilege")
@pytest.mark.parametrize("environment", ["with a space", "/".join(["long" * 20] * 4)], ids=["space", "long"])
def test_a_script_runs_wherever_its_python_is(tmp_path, environment):
    python = tmp_path / environment / "python"
    python.parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    alone, script = shutil.copy(command(), tmp_path), tmp_path / "nybble-download"
    script.write_text(f"#!{python}\nimport json, sys; print(json.dumps({{'error': sys.executable}}))")
    script.chmod(0o755)
    assert_refused(["inspect", "me/model"], f"says: {python}\n", executable=alone, cwd=tmp_path)


def test_a_file_that_is_named_in_two_spellings_is_copied_once(tmp_path, source):
    code = "open('Vocab.txt'), open('Xconfig.json'), open('xconfig.json')"
    add_files(source, {"config.json": {"auto_map": {"AutoModel": "net.Net"}}, "net.py": code})
    add_files(source, ["vocab.txt", "xconfig.json"])
    for flags in ([], ["--force"]):
        assert quantize(source, tmp_path / "out", "nf4", *flags)["notes"] == []
        assert file_names(tmp_path / "out") == file_names(source)


def test_the_source_is_known_in_another_case(tmp_path, source):
    if not (tmp_path / "SOURCE").exists():
        pytest.skip("this file system tells cases apart")
    assert_refused(arguments(source, tmp_path / "SOURCE", "--force"), "would change the source")


def test_other_weights_are_known_in_any_case(tmp_path, source):
    add_files(write_model(tmp_path / "out", block()), ["Mine.SafeTensors"])
    assert_refused(arguments(source, tmp_path / "out", "--force"), "Mine.SafeTensors", "move it away")


@pytest.mark.parametrize(
    ("pattern", "skipped"),
    [
        ("layers.?", "019"),
        ("layers.[0-1]", "01"),
        ("layers.[!0]", "19"),
        ("layers.[^0-8]", "9"),
        ("layers.[]9-]", "9"),
        ("l*s.*0", ["0", "10"]),
        ("layers.\\1", "1"),
        ("Layers.1", ""),
        ("layers.[1", ""),
        ("layers.\\?", ""),
    ],
)
def test_patterns_match_alike_everywhere(pattern, skipped):
    numbers = ["0", "1", "9", "10"]
    assert [n for n in numbers if nybble._native.matches(pattern, f"model.layers.{n}.up")] == list(skipped)


@pytest.mark.skipif(not IS_WINDOWS, reason="other systems allow these names")
@pytest.mark.parametrize(
    "name", ["..\\source\\w", "\\source\\w", "C:w", "w:stream", "NUL", "sub/com1 .txt", "w.", "w ", "w*"]
)
def test_an_index_names_only_plain_files_on_windows(tmp_path, source, name):
    (source / "model.safetensors").rename(source / "w")
    (source / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(block(), name)}))
    assert_refused(arguments(source, tmp_path / "out"), "not a file inside the model's folder")
