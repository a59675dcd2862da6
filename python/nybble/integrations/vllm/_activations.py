"""What lies between an expert's two multiplies, by vLLM's name for it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._core.gates import ACTIVATIONS, GPT_OSS_LIMIT

Activation = Callable[[Tensor], Tensor]

_GATES = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2_no_mul": "relu2"}
_UNGATED = {f"{name}_no_mul": function for name, function in ACTIVATIONS.items()}


def _gated(function: Activation, limit: float | None, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return function(gate) * up


def activation_of(layer: Any) -> str | Activation:
    """One of nybble's gates if there is one for it, and else a function."""
    name, limit = layer.activation.value, layer.swiglu_limit
    if layer.swiglu_alpha is None and layer.swiglu_beta is None:
        if name in _GATES and limit is None:
            return _GATES[name]
        if name == "swigluoai" and limit in (None, GPT_OSS_LIMIT):  # vLLM's kernels fix the limit too.
            return "gpt_oss"
        if name == "silu" or (name in ACTIVATIONS and limit is None):
            return functools.partial(_gated, ACTIVATIONS[name], limit)
        if name in _UNGATED and limit is None:
            return _UNGATED[name]
    raise ValueError(
        f"nybble cannot serve {layer.layer_name}: it lacks the activation {name} with limit {limit}, alpha "
        f"{layer.swiglu_alpha} and beta {layer.swiglu_beta}; leave out `--quantization nybble`"
    )
