"""The `nybble` logger names the cause of each slow path on a GPU, once."""

import torch

import nybble
from support import random_packed


def causes(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "nybble"]


def test_a_slow_path_is_named_once(cuda, caplog):
    w = random_packed(8, 1003, format="nf4", device=cuda)
    for _ in range(2):
        nybble.linear(torch.randn(2, 1003, device=cuda).bfloat16(), w)
    (cause,) = causes(caplog)
    assert "1003 columns" in cause


def test_a_fast_path_says_nothing(device, caplog):
    w = random_packed(8, 128, device=device)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        nybble.linear(torch.randn(2, 128, device=device).to(dtype), w)
    assert not causes(caplog)
