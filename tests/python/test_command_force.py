"""--force replaces a model's files and nothing else."""

import itertools
import os
import shutil
import subprocess
import time

import pytest

from command_support import (
    add_files,
    arguments,
    assert_refused,
    block,
    command,
    contents,
    file_names,
    link,
    quantize,
    quantized_layers,
    run,
    write_model,
)

NEW = {"config.json", "model.safetensors", "tokenizer.json"}
POOLING = {"modules.json": [{"path": "1_Pooling"}], "1_Pooling/config.json": {}}


@pytest.fixture
def source(tmp_path):
    folder = write_model(tmp_path / "source", block())
    add_files(folder, ["tokenizer.json"])
    return folder


@pytest.fixture
def out(tmp_path):
    """Holds an older model, in shards and with side files that the new one lacks."""
    folder = write_model(tmp_path / "out", block("old."), {"auto_map": {"AutoModel": "old.Old"}}, shards=2)
    add_files(folder, ["vocab.txt", "old.py", "hf_quant_config.json", "model-00007-of-00009.safetensors"])
    add_files(folder, POOLING)
    return folder


def assert_kept(source, destination, *words):
    before = contents(source.parent)
    assert_refused(arguments(source, destination, "--force"), *words)
    assert contents(source.parent) == before
    assert not list(source.parent.glob(".*"))


def test_nothing_of_the_old_model_is_left(source, out):
    assert quantize(source, out, "nf4", "--force")["notes"] == []
    assert set(os.listdir(out)) == NEW
    assert quantized_layers(out).keys() == block().keys()


def test_everything_else_stays_where_it_is(tmp_path, source, out):
    mine = ["train.py", ".git/HEAD", "README.md", "1_Pooling/notes.txt", "run-5/model.safetensors"]
    add_files(out, mine)
    (out / "empty").mkdir()
    link(out / "link", source)
    identities = {name: (out / name).lstat().st_ino for name in [".", "empty", "link", *mine]}
    (note,) = quantize(source, out, "nf4", "--force")["notes"]
    assert note.endswith(".git, 1_Pooling/notes.txt, README.md, empty, link, run-5, train.py")
    assert {name: (out / name).lstat().st_ino for name in identities} == identities
    assert file_names(out) == NEW | set(mine)
    assert quantized_layers(out).keys() == block().keys()
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]


def test_the_current_folder_can_be_the_destination(source, out):
    identity = out.stat().st_ino
    run(*arguments(source, ".", "--force"), cwd=out)
    assert (out.stat().st_ino, file_names(out)) == (identity, NEW)


@pytest.mark.parametrize(
    "files",
    [
        ["papers/draft.tex"],
        ["config.json", "README.md"],
        ["config.json", "model.safetensors.index.json"],
        ["tokenizer.json"],
        ["adapter_config.json", "adapter_model.safetensors"],
        ["latents.safetensors"],
        ["inner/config.json", "inner/model.safetensors"],
    ],
)
def test_a_folder_without_a_model_is_not_replaced(tmp_path, source, files):
    add_files(tmp_path / "home", files)
    assert_kept(source, tmp_path / "home", "holds no model")


def test_a_file_is_not_replaced(tmp_path, source):
    add_files(tmp_path, ["thesis.pdf"])
    assert_kept(source, tmp_path / "thesis.pdf", "it is a file")


@pytest.mark.parametrize("name", ["adapter_config.json", "my_lora.safetensors", "pytorch_model.bin"])
def test_other_weights_are_neither_deleted_nor_mixed_in(source, out, name):
    add_files(out, [name])
    assert_kept(source, out, name, "move it away")


def test_an_index_cannot_claim_other_files(source, out):
    claims = {"a": "notes.txt", "b": "../source/model.safetensors"}
    add_files(out, {"model.safetensors.index.json": {"weight_map": claims}, "notes.txt": "mine"})
    quantize(source, out, "nf4", "--force")
    assert file_names(out) == NEW | {"notes.txt"}
    assert (source / "model.safetensors").exists()


def test_a_new_side_file_does_not_overwrite_the_users(source, out):
    add_files(source, {"config.json": {"auto_map": {"AutoModel": "utils.Net"}}, "utils.py": "theirs"})
    add_files(out, {"utils.py": "mine"})
    assert_kept(source, out, "utils.py")
    add_files(out, {"utils.py": "theirs"})
    quantize(source, out, "nf4", "--force")


def test_files_are_not_deleted_through_a_linked_folder(tmp_path, source, out):
    (out / "1_Pooling").rename(tmp_path / "shared")
    link(out / "1_Pooling", tmp_path / "shared")
    assert_kept(source, out, "1_Pooling", "plain folder")


def test_a_linked_file_is_replaced_and_its_target_is_not(tmp_path, source, out):
    add_files(tmp_path, {"blob": "shared"})
    link(out / "tokenizer.json", tmp_path / "blob")
    quantize(source, out, "nf4", "--force")
    assert (tmp_path / "blob").read_text() == "shared"
    assert (out / "tokenizer.json").read_text() == (source / "tokenizer.json").read_text()


def link_through(source, out):
    (source / "tokenizer.json").rename(source.parent / "blob")
    link(out / "tokenizer.json", "../blob")
    link(source / "tokenizer.json", "../out/tokenizer.json")


@pytest.mark.parametrize(
    "reach",
    [
        lambda source, out: link(source / ".unused", out / "vocab.txt"),
        lambda source, out: link(source / "previous", "../out"),
        lambda source, out: os.link(source / "model.safetensors", out / "model.safetensors"),
        link_through,
    ],
    ids=["unused link", "linked folder", "hard link", "chain of links"],
)
def test_what_the_source_reaches_is_not_replaced(source, out, reach):
    reach(source, out)
    assert_kept(source, out, "would change the source")


def run_with_mount(target, place, *words):
    """In a mount namespace of its own, which ends with the command."""
    script = 'mount --bind "$1" "$2" || exit 77; shift 2; exec "$@"'
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode != 0:
        pytest.skip("this system allows no private mounts")
    line = ["unshare", "-rm", "sh", "-c", script, "sh", target, place, command(), *words]
    result = subprocess.run(list(map(str, line)), capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("this system allows no private mounts")
    return result


@pytest.mark.parametrize(("place", "status"), [("data", 0), ("1_Pooling", 1), (".", 1)])
def test_a_mount_keeps_its_files(tmp_path, source, out, place, status):
    disk = write_model(tmp_path / "disk", block())
    before = contents(disk)
    (out / place).mkdir(exist_ok=True)
    result = run_with_mount(disk, out / place, *arguments(source, out, "--force"))
    assert result.returncode == status, result.stderr
    assert status == 0 or "mount" in result.stderr
    assert contents(disk) == before


def test_the_source_is_known_under_a_mount(tmp_path, out):
    (tmp_path / "alias").mkdir()
    (out / "hf_quant_config.json").unlink()
    before = contents(out)
    result = run_with_mount(out, tmp_path / "alias", *arguments(tmp_path / "alias", out, "--force"))
    assert result.returncode == 1
    assert "would change the source" in result.stderr
    assert contents(out) == before


needs_strace = pytest.mark.skipif(
    not shutil.which("strace") or subprocess.run(["strace", "true"], capture_output=True).returncode != 0,
    reason="strace cannot run here",
)


def tampered(injection, *words):
    """The command line that runs the command with a fault in its system calls."""
    return ["strace", "-o", os.devnull, "-e", f"inject={injection}", command(), *words]


def is_killed_at_rename(count, source, out):
    line = tampered(f"/^rename:signal=KILL:when={count}", *arguments(source, out, "--force"))
    return subprocess.run(line, capture_output=True).returncode != 0


@needs_strace
@pytest.mark.parametrize(
    "mine", [[], ["notes.txt"], ["model_index.json"]], ids=["swapped", "file by file", "beside an index"]
)
def test_a_kill_at_any_rename_leaves_one_whole_model(tmp_path, source, out, mine):
    add_files(out, mine)
    pristine = shutil.copytree(out, tmp_path / "pristine")
    run(*arguments(source, out, "--force"))
    old, new = contents(pristine), contents(out)
    for count in itertools.count(1):
        shutil.rmtree(out)
        shutil.copytree(pristine, out)
        if not is_killed_at_rename(count, source, out):
            break
        opens = any((out / name).exists() for name in ("model.safetensors", "model.safetensors.index.json"))
        assert not opens or contents(out) in (old, new)
        assert all((out / name).exists() for name in mine)
        assert_refused(arguments(source, out), "already exists")
        assert contents(out) in (old, new)
        assert sorted(os.listdir(tmp_path)) == ["out", "pristine", "source"]
    assert count > (len(old) if mine else 1)


@needs_strace
def test_a_killed_run_leaves_a_later_model_alone(tmp_path, source):
    out = write_model(tmp_path / "out", block("old."))
    add_files(out, ["notes.txt"])
    assert is_killed_at_rename(2, source, out)
    shutil.copytree(write_model(tmp_path / "later", block("later."), shards=2), out, dirs_exist_ok=True)
    before = contents(out)
    assert_refused(arguments(source, out), "already exists")
    assert contents(out) == before


@needs_strace
def test_files_that_appear_in_an_empty_destination_at_the_last_moment_stay(tmp_path, source):
    out = tmp_path / "out"
    out.mkdir()
    line = tampered("/^(rename|rmdir):delay_enter=1500000:when=1", *arguments(source, out))
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / ".out.nybble-partial/new/model.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.001)
        time.sleep(0.5)
        add_files(out, ["tokenizer.json", "notes.txt"])
        before = contents(out)
        process.communicate()
    assert process.returncode == 1
    assert contents(out) == before
