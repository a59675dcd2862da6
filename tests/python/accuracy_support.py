"""Tiny models with a tokenizer, for the tests that run one on text."""

import json
import random

import pytest
import torch

from support import tiny_llama

WORDS = [f"w{i}" for i in range(255)]


def tokenizer():
    """A token for each word, and one that begins every text."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    vocabulary = {word: i for i, word in enumerate(["<s>", *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<s>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("[ \n]+"), "removed")
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    template = "{% for message in messages %}{{ message.content + ' ' }}{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", chat_template=template
    )


def lines(count=100, seed=0):
    """Of 16 words each."""
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=16)) for _ in range(count)]


def write_text(path, count=100, seed=0):
    path.write_text("\n".join(lines(count, seed)))
    return path


@torch.no_grad()
def with_structure(model):
    """A random model's activations are white noise. Give them correlated columns, as a real one's have."""
    table = model.get_input_embeddings().weight
    table += torch.randn(len(table), 8) @ torch.randn(8, table.shape[1]) * 0.03
    return model


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_llama(folder):
    return save(with_structure(tiny_llama()).bfloat16(), folder)


def ask(**request):
    """What the command's script would answer, without the seconds that a new Python takes to start."""
    from nybble import _command

    usual = {
        "text": None,
        "tokens": None,
        "seed": 0,
        "trust_remote_code": False,
        "device": "cpu",
        "threads": 0,
    }
    return json.loads(_command.answer(json.dumps(usual | request, default=str)))
