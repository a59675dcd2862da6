"""Each gate in PyTorch's own operations, for when autograd must see it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .torch_internals import can_skip

GPT_OSS_LIMIT, GPT_OSS_ALPHA = 7.0, 1.702

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}
GATES = ("silu", "gelu", "gelu_tanh", "gpt_oss", "relu2")
_BY_CLASS_NAME = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLUSquaredActivation": "relu2",
}


def count_outputs(operation: str, rows: list[int], gate: str | None) -> int:
    """Of weights with these numbers of rows."""
    if gate is not None and gate not in GATES:
        raise ValueError(f"{operation}: `gate` is {gate!r}; use one of {', '.join(GATES)}")
    if gate is None or gate == "relu2":
        return sum(rows)
    if sum(rows) % 2 or len(rows) > 2 or rows[0] != rows[-1]:
        raise ValueError(
            f"{operation}: the gate {gate} cannot halve weights of {' and '.join(map(str, rows))} rows; "
            "pass one with an even number, or two of one shape"
        )
    return sum(rows) // 2


def apply_gate(gate: str | None, *sums: Tensor) -> Tensor:
    """To the results of one weight or more."""
    if gate is None or gate == "relu2":
        joined = sums[0] if len(sums) == 1 else torch.cat(sums, -1)
        return joined if gate is None else ACTIVATIONS[gate](joined)
    if len(sums) == 1:
        sums = (sums[0][..., ::2], sums[0][..., 1::2]) if gate == "gpt_oss" else sums[0].chunk(2, -1)
    first, up = sums
    if gate != "gpt_oss":
        return ACTIVATIONS[gate](first) * up
    first, up = first.clamp(max=GPT_OSS_LIMIT), up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
    return first * torch.sigmoid(first * GPT_OSS_ALPHA) * (up + 1)


def author_of(method: Any) -> str | None:
    """The module in which it was written. None for a wrapper, which may have copied that name."""
    return None if hasattr(method, "__wrapped__") else getattr(method, "__module__", None)


def gate_of(activation: Any, has_up_half: bool) -> str | None:
    """The gate that can stand in for a module of activation. None if there is none, or it must be called."""
    name = type(activation).__name__
    if name not in _BY_CLASS_NAME or not can_skip(activation):
        return None
    if author_of(type(activation).forward) not in ("transformers.activations", "torch.nn.modules.activation"):
        return None
    gate = _BY_CLASS_NAME[name]
    return gate if has_up_half == (gate != "relu2") else None
