"""What only Windows does to the command: files that others hold open cannot move, and access goes by list."""

import ctypes
import os
import subprocess
import time

import pytest

from command_support import (
    IS_WINDOWS,
    add_files,
    arguments,
    assert_refused,
    block,
    command,
    contents,
    file_names,
    paused,
    quantize,
    run,
    wait_for_weights,
    write_model,
    write_zeros,
)

pytestmark = pytest.mark.skipif(not IS_WINDOWS, reason="this is not Windows")

OLD = [
    "model.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "model-00002-of-00002.safetensors",
    "vocab.txt",
]


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source", block())


@pytest.fixture
def large(tmp_path):
    return write_zeros(tmp_path / "large", 40, 1024)


@pytest.fixture
def out(tmp_path):
    """An older model that was saved twice, so that two files open its weights."""
    folder = write_model(tmp_path / "out", block("old."), shards=2)
    add_files(folder, ["model.safetensors", "vocab.txt"])
    return folder


def start(source, out, *more):
    line = [command(), *map(str, arguments(source, out, "--threads", "1", *more))]
    return subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, encoding="utf-8")


def wait_until_stuck(process, path):
    """From when `path` appears, the command waits two seconds for a file to be closed."""
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)
    time.sleep(0.5)
    assert process.poll() is None


@pytest.mark.parametrize("name", OLD)
def test_a_model_that_is_open_elsewhere_is_kept_whole(tmp_path, source, out, name):
    before = contents(out)
    with open(out / name):
        assert_refused(arguments(source, out, "--force"), name, "cannot move it")
    assert contents(out) == before
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]


def test_a_model_beside_a_pipelines_index_is_kept_whole(source, out):
    add_files(out, {"model_index.json": {}})
    before = contents(out)
    with open(out / "vocab.txt"):
        assert_refused(arguments(source, out, "--force"), "cannot move it")
    assert contents(out) == before


def test_a_file_that_is_open_for_a_moment_is_waited_for(tmp_path, source, out):
    with open(out / "vocab.txt") as held, start(source, out, "--force") as process:
        wait_until_stuck(process, tmp_path / ".out.nybble-partial/old")
        held.close()
        assert process.wait() == 0
    assert file_names(out) == file_names(source)


@pytest.mark.parametrize("name", OLD)
def test_a_kill_while_the_old_model_leaves_is_undone(tmp_path, source, out, name):
    before = contents(out)
    with open(out / name), start(source, out, "--force") as process:
        wait_until_stuck(process, tmp_path / ".out.nybble-partial/old")
        process.kill()
    assert_refused(arguments(source, out), "already exists")
    assert contents(out) == before
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]


def test_a_kill_while_the_new_model_arrives_leaves_one_whole_model(tmp_path, source, large, out):
    old = contents(out)
    with start(large, out, "--force") as process:
        wait_for_weights(process, out)
        with open(tmp_path / ".out.nybble-partial/new/config.json"):
            wait_until_stuck(process, tmp_path / ".out.nybble-partial/old")
            process.kill()
            process.wait()
    assert not list(out.glob("*.safetensors*"))
    assert_refused(arguments(source, out), "already exists")
    quantize(large, tmp_path / "new", "nf4")
    assert contents(out) in (old, contents(tmp_path / "new"))


def test_a_source_that_changes_is_an_error(tmp_path, large):
    add_files(large, {"config.json": {}})
    with start(large, tmp_path / "out") as process:
        wait_for_weights(process, tmp_path / "out")
        with paused(process):
            add_files(large, {"config.json": {"model_type": "gpt2"}})
        assert "changed while it was being read" in process.communicate()[1]
    assert os.listdir(tmp_path) == ["large"]


def test_a_file_named_in_another_case_keeps_its_config(tmp_path, source):
    add_files(source, {"config.json": {"model_type": "llama"}})
    quantize(source / "MODEL.safetensors", tmp_path / "new", "nf4")
    assert "llama" in (tmp_path / "new/config.json").read_text()


def test_a_read_only_model_is_replaced(tmp_path, source, out):
    (out / "vocab.txt").chmod(0o444)
    run(*arguments(source, out, "--force"))
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]


@pytest.mark.parametrize("name", ["NUL", "aux.model/out", "out:stream", "what?"])
def test_a_destination_that_is_no_name_is_refused(tmp_path, source, name):
    assert_refused(arguments(source, name), "allows no folder of that name", cwd=tmp_path)
    assert os.listdir(tmp_path) == ["source"]


FILE, LIST = 1, 4  # SE_FILE_OBJECT and DACL_SECURITY_INFORMATION.


def set_readers(*paths, everyone):
    api, descriptor = ctypes.windll.advapi32, ctypes.c_void_p()
    # All for the owner and the administrators.
    text = "D:P(A;OICI;FA;;;OW)(A;OICI;FA;;;BA)" + "(A;OICI;FRFX;;;WD)" * everyone
    assert api.ConvertStringSecurityDescriptorToSecurityDescriptorW(text, 1, ctypes.byref(descriptor), None)
    for path in paths:
        assert api.SetFileSecurityW(str(path), LIST, descriptor)
        assert is_public(path) == everyone


def is_public(path):
    api, descriptor, text = ctypes.windll.advapi32, ctypes.c_void_p(), ctypes.c_wchar_p()
    assert (
        api.GetNamedSecurityInfoW(str(path), FILE, LIST, None, None, None, None, ctypes.byref(descriptor))
        == 0
    )
    assert api.ConvertSecurityDescriptorToStringSecurityDescriptorW(
        descriptor, 1, LIST, ctypes.byref(text), None
    )
    return ";WD)" in text.value


@pytest.mark.parametrize("private", [None, "model.safetensors", "vocab.txt"])
@pytest.mark.parametrize("replaces", [False, True])
def test_output_is_as_readable_as_its_source(tmp_path, source, private, replaces):
    add_files(source, ["vocab.txt"])
    set_readers(tmp_path, source, *source.iterdir(), everyone=True)
    if replaces:
        write_model(tmp_path / "out", block())
    if private:
        set_readers(source / private, everyone=False)
    run(*arguments(source, tmp_path / "out", "--force"))
    assert is_public(tmp_path / "out")
    assert {name for name in file_names(tmp_path / "out") if not is_public(tmp_path / "out" / name)} == (
        {private} - {None}
    )


def test_a_private_destination_stays_private(tmp_path, source):
    set_readers(tmp_path, source, *source.iterdir(), everyone=True)
    (tmp_path / "out").mkdir()
    set_readers(tmp_path / "out", everyone=False)
    run(*arguments(source, tmp_path / "out"))
    assert not is_public(tmp_path / "out")
