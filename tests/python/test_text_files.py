"""The text that calibration and evaluation read."""

import json
import re

import pytest
import torch

from accuracy_support import lines, tokenizer
from nybble._accuracy import text
from support import tiny_llama

PLAIN = "\n".join(lines())
RECORDS = "\n".join(json.dumps({"text": line, "id": 1}) for line in lines())
CHATS = "\n".join(json.dumps({"messages": [{"role": "user", "content": line}]}) for line in lines())


def windows_of(path, content, tokens=1024, reader=None):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return text.read_windows(path, tiny_llama(), reader or tokenizer(), tokens, 256)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("marked.txt", PLAIN.encode("utf-8-sig")),
        ("windows.txt", PLAIN.replace("\n", "\r\n") + "\r\n"),
        ("wide.txt", PLAIN.encode("utf-16")),
        ("records.jsonl", RECORDS),
        ("records", ("\n" + RECORDS + "\n\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("chats.jsonl", CHATS),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_way_to_save_a_text_gives_the_same_tokens(tmp_path, name, content):
    wanted = windows_of(tmp_path / "plain.txt", PLAIN)
    assert wanted.shape == (4, 256)
    assert wanted[:, 0].eq(0).all()
    assert wanted[0, 1:].tolist() == tokenizer()(PLAIN).input_ids[1:256]
    assert torch.equal(windows_of(tmp_path / name, content), wanted)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "", "is empty"),
        ("a.txt", "\ufeff \r\n", "is empty"),
        ("a.txt", "w1 w2 w3", "has 3 tokens; give at least 512"),
        ("a.txt", "caf\xe9".encode("latin-1"), "not UTF-8, from byte 3"),
        ("a.txt", "w1 w2".encode("utf-16-le"), "zero bytes"),
        ("a.txt", RECORDS + '\n{"text": 1}', "line 101"),
        ("a.jsonl", '{"prompt": "w1"}', "line 1 "),
        ("a.jsonl", '{"messages": ["w1"]}', "line 1 "),
        ("a.json", '[\n{"text": "w1"}\n]', "on each line"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_file_that_will_not_do_is_refused(tmp_path, name, content, words):
    with pytest.raises(ValueError, match=f"{name}.*{re.escape(words)}"):
        windows_of(tmp_path / name, content)


def test_chats_need_a_template(tmp_path):
    plain = tokenizer()
    plain.chat_template = None
    with pytest.raises(ValueError, match="no chat template"):
        windows_of(tmp_path / "a.jsonl", CHATS, reader=plain)


def test_windows_come_from_all_of_a_long_file(tmp_path):
    windows = windows_of(tmp_path / "a.txt", "w1 w1\n" * 100_000 + "w2 w2\n" * 100_000)
    assert windows[[0, -1], 1:].mode().values.tolist() == [2, 3]


def test_what_gives_no_tokens_does_not_thin_out_the_rest(tmp_path):
    attached = [{"role": "user", "content": "w1", "image": "x" * 1_000_000}]
    assert windows_of(tmp_path / "a.jsonl", CHATS + "\n" + json.dumps({"messages": attached})).numel() == 1024


def test_half_of_a_character_reads_as_an_unknown_one(tmp_path):
    broken, marked = (json.dumps({"text": f"w1 {each} {PLAIN}"}) for each in ("\ud83d", "\ufffd"))
    assert torch.equal(windows_of(tmp_path / "a.jsonl", broken), windows_of(tmp_path / "b.jsonl", marked))


def test_a_token_that_the_model_lacks_is_refused(tmp_path):
    larger = tokenizer()
    larger.add_tokens("<image>")
    with pytest.raises(ValueError, match="holds token 256, but the model has only 256"):
        windows_of(tmp_path / "a.txt", f"<image> {PLAIN}", reader=larger)


@pytest.mark.parametrize(
    "content", ["x" * 10_000, "ab\n" * 5000 + "c", "\n" * 9000 + "x" * 4097 + "\n"], ids=len
)
def test_passages_lose_nothing(tmp_path, content):
    (tmp_path / "a.txt").write_text(content)
    assert "".join(text.read_passages(tmp_path / "a.txt")) == content


def test_a_model_writes_by_its_own_probabilities_and_the_seed_alone():
    model = tiny_llama(num_hidden_layers=1)
    model.lm_head = torch.nn.Linear(128, 256).requires_grad_(False)
    model.lm_head.weight.zero_()
    model.lm_head.bias.fill_(-100)[[7, 9]] = torch.tensor([0.75, 0.25]).log()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=2.0, no_repeat_ngram_size=2)
    model.generation_config.update(num_return_sequences=2, return_dict_in_generate=True, stop_strings=["w6"])
    state = torch.get_rng_state()
    first, again, other = (text.write_windows(model, tokenizer(), 2048, 16, seed) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert first[:, 2:].eq(7).float().mean() == pytest.approx(0.75, abs=0.04)
    assert model.generation_config.top_k == 1

    model.lm_head.bias[0] = torch.inf
    with pytest.raises(ValueError, match="predicts NaN"):
        text.write_windows(model, tokenizer(), 2048, 16, 0)
