"""What lies between an expert's two multiplies, by vLLM's name for it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]

_PLAIN: dict[str, Activation] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}
_UNGATED = {f"{name}_no_mul": function for name, function in _PLAIN.items()}
# vLLM's kernels fix these too.
_GPT_OSS_LIMIT, _GPT_OSS_ALPHA = 7.0, 1.702


def _gated(function: Activation, limit: float | None, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return function(gate) * up


def _gpt_oss(x: Tensor) -> Tensor:
    gate, up = x[..., ::2].clamp(max=_GPT_OSS_LIMIT), x[..., 1::2].clamp(-_GPT_OSS_LIMIT, _GPT_OSS_LIMIT)
    return gate * torch.sigmoid(gate * _GPT_OSS_ALPHA) * (up + 1)


def activation_of(layer: Any) -> Activation:
    name, limit = layer.activation.value, layer.swiglu_limit
    if layer.swiglu_alpha is None and layer.swiglu_beta is None:
        if name == "silu" or (name in _PLAIN and limit is None):
            return functools.partial(_gated, _PLAIN[name], limit)
        if name in _UNGATED and limit is None:
            return _UNGATED[name]
        if name == "swigluoai" and limit in (None, _GPT_OSS_LIMIT):
            return _gpt_oss
    raise ValueError(
        f"nybble cannot serve {layer.layer_name}: it lacks the activation {name} with limit {limit}, alpha "
        f"{layer.swiglu_alpha} and beta {layer.swiglu_beta}; leave out `--quantization nybble`"
    )
