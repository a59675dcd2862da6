"""What the command writes besides weights: only the model's own files, as private as they were."""

import json
import os
import stat

import pytest

from command_support import (
    IS_WINDOWS,
    add_files,
    arguments,
    assert_refused,
    block,
    contents,
    file_names,
    quantize,
    run,
    weight,
    write_model,
)

WRITTEN = {"config.json", "model.safetensors"}


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source", block())


def assert_copies(source, own, others):
    add_files(source, own)
    add_files(source, others)
    out = source.parent / "out"
    (note,) = quantize(source, out)["notes"]
    assert file_names(out) == WRITTEN | set(own)
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in set(own) - WRITTEN)
    return note.split(": ")[1].split(", ")


def test_known_files_are_copied_and_the_rest_are_named(source):
    own = ["tokenizer.json", "tokenizer.model.v3", "merges.txt", "generation_config.json", "qwen.tiktoken"]
    own += ["chat_template.jinja", "additional_chat_templates/tools.jinja", "README.md", "LICENSE.txt"]
    own += ["processor_config.json", "qformer_tokenizer/tokenizer_config.json", "qformer_tokenizer/vocab.txt"]
    others = [".env", "additional_chat_templates/chats.jsonl", "hf_token.txt", "pytorch_model.bin"]
    others += ["tokenizer_corpus.txt", "train.jsonl", "train.py", "trainer_state.json"]
    others += ["LICENSE.key", "LICENSE_KEY.txt"]
    named = assert_copies(source, own, [*others, ".git/HEAD", "run-5/tokenizer.json"])
    assert named == sorted([*others, "run-5"])


def test_remote_code_is_followed_through_its_imports(source):
    own = {
        "config.json": {"auto_map": {"AutoModel": "net.Net"}, "part": {"auto_map": {"A": "org/x--eye.Eye"}}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["words.Words", None]}},
        "net.py": 'print("(")\nfrom .a import A\nfrom . import (\n  b as train,  # c)\n  c,\n)\n'
        "# from .train import x\nif True: from .ops.fused \\\r\n import f\n",
        "a.py": "from .net import Net",
        "b.py": "",
        "c.py": "",
        "eye.py": "",
        "shared.py": "",
        "ops/__init__.py": "",
        "ops/fused.py": "from ..shared import s\nfrom ...outside import o",
        "words.py": "FILES = {'vocab_file': 'rwkv_vocab_v1.txt'}\nopen('train.jsonl'), open('../x.model')",
        "rwkv_vocab_v1.txt": "",
        "custom_generate/generate.py": "",
    }
    add_files(source.parent, ["outside.py", "x.model"])
    others = ["ops/scratch.py", "train.jsonl", "train.py"]
    assert assert_copies(source, own, others) == others


def test_sentence_transformers_modules_are_copied_file_by_file(source):
    paths = ["", "1_Pooling", "./2_Dense/", "3_Router", "../outside", str(source.parent / "outside")]
    own = {
        "modules.json": [{"path": path, "type": "custom_st.Module"} for path in paths],
        "3_Router/router_config.json": {"types": {"query_0_Dense": "x.Dense"}, "structure": {}},
    }
    plain = ["custom_st.py", "sentence_bert_config.json", "config_sentence_transformers.json"]
    plain += ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
    own |= dict.fromkeys([*plain, "3_Router/query_0_Dense/pytorch_model.bin"], "{}")
    own |= {"custom_st.py": 'NAME = "own_config.json"', "2_Dense/own_config.json": "{}"}
    add_files(source.parent, ["outside/config.json"])
    others = ["1_Pooling/pairs.csv", "2_Dense/optimizer.pt", "2_Dense/train_config.json"]
    assert assert_copies(source, own, [*others, "eval/config.json"]) == [*others, "eval"]


def test_a_file_whose_references_cannot_be_read_is_named(tmp_path, source):
    add_files(source, {"modules.json": '[{"path": "1_Pooling"},]', "1_Pooling/config.json": {}})
    cause, left = quantize(source, tmp_path / "out")["notes"]
    assert "modules.json: it is not JSON" in cause
    assert left.endswith(": 1_Pooling")


def test_an_adapter_beside_the_weights_goes_with_them(source):
    assert_copies(source, ["adapter_config.json", "adapter_model.safetensors"], ["optimizer.pt"])
    quantize(source, source.parent / "out", "nf4", "--force")


@pytest.mark.parametrize("name", ["", "adapter_model.safetensors"])
def test_an_adapter_alone_is_refused(tmp_path, name):
    adapter = write_model(tmp_path / "adapter", {"q_proj.lora_A.weight": weight(16, 64)})
    (adapter / "config.json").rename(adapter / "adapter_config.json")
    (adapter / "model.safetensors").rename(adapter / "adapter_model.safetensors")
    assert_refused(arguments(adapter / name, tmp_path / "out"), "is an adapter")


def test_json_loses_its_byte_order_mark(tmp_path, source):
    names = ["config.json", "generation_config.json", "tokenizer_config.json"]
    for name in [*names, "vocab.txt"]:
        (source / name).write_text('{"name": "é"}', "utf-8-sig")
    quantize(source, tmp_path / "out")
    for name in names:
        assert json.loads((tmp_path / "out" / name).read_text("utf-8"))["name"] == "é"
    assert (tmp_path / "out/vocab.txt").read_bytes() == (source / "vocab.txt").read_bytes()


def test_a_side_file_of_many_pieces_is_whole(tmp_path, source):
    data = bytes(range(251)) * 40_000
    (source / "tokenizer.json").write_bytes(b"\xef\xbb\xbf" + data)
    quantize(source, tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_bytes() == data


def modes(folder):
    return {str(p.relative_to(folder)): stat.S_IMODE(p.stat().st_mode) for p in [folder, *folder.rglob("*")]}


PUBLIC = {
    ".": 0o755,
    "1_Pooling": 0o755,
    **dict.fromkeys([*WRITTEN, "modules.json", "1_Pooling/config.json"], 0o644),
}


@pytest.fixture
def public(source):
    if IS_WINDOWS:
        pytest.skip("Windows has no modes")
    add_files(source, {"modules.json": [{"path": "1_Pooling"}], "1_Pooling/config.json": {}})
    for name, mode in PUBLIC.items():
        (source / name).chmod(mode)
    return source


def masked(mask):
    return {name: mode & ~mask for name, mode in PUBLIC.items()}


@pytest.mark.parametrize(
    ("changed", "umask", "wanted"),
    [
        ({}, 0o022, PUBLIC),
        ({}, 0o077, masked(0o077)),
        ({".": 0o700}, 0o022, masked(0o077)),
        ({".": 0o750}, 0o022, masked(0o007)),
        ({"model.safetensors": 0o400}, 0o022, PUBLIC | {"model.safetensors": 0o600}),
        ({"config.json": 0o604}, 0o022, PUBLIC | {"config.json": 0o600}),
        ({"1_Pooling": 0o700}, 0o022, PUBLIC | {"1_Pooling": 0o700, "1_Pooling/config.json": 0o600}),
    ],
)
def test_output_is_no_more_readable_than_its_source(tmp_path, public, changed, umask, wanted):
    for name, mode in changed.items():
        (public / name).chmod(mode)
    run(*arguments(public, tmp_path / "out"), umask=umask)
    assert modes(tmp_path / "out") == wanted


def test_a_private_folder_above_the_source_counts(tmp_path, public):
    (tmp_path / "home").mkdir(0o700)
    run(*arguments(public.rename(tmp_path / "home/source"), tmp_path / "out"), umask=0o022)
    assert modes(tmp_path / "out") == masked(0o077)


def test_another_group_gains_nothing(tmp_path, public):
    (public / "model.safetensors").chmod(0o640)
    try:
        os.chown(public / "model.safetensors", -1, os.getegid() + 1)
    except OSError:
        pytest.skip("this user cannot give a file to another group")
    run(*arguments(public, tmp_path / "out"), umask=0o022)
    assert modes(tmp_path / "out") == PUBLIC | {"model.safetensors": 0o600}


@pytest.mark.parametrize("has_model", [False, True])
def test_a_private_destination_stays_private(tmp_path, public, has_model):
    out = write_model(tmp_path / "out", block()) if has_model else tmp_path / "out"
    out.mkdir(exist_ok=True)
    out.chmod(0o700)
    run(*arguments(public, out, "--force"), umask=0o022)
    assert modes(out)["."] == 0o700
    assert contents(out).keys() == contents(public).keys()
