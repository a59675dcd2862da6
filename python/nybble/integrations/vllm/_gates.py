"""Moves the activation of a feed-forward module into the multiply before it."""

import copy
import functools
from typing import Any

import torch

from . import _internals
from ._methods import NybbleLinearMethod


def _name_of(activation: Any) -> str | None:
    if type(activation) is _internals.SiluAndMul:
        return "silu"
    if type(activation) is _internals.GeluAndMul:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(activation.approximate)
    return None


def _only_gates_between(mlp: torch.nn.Module) -> bool:
    """Runs its `forward` on objects with which nothing can be done, but to hand them to the next step."""
    x, sums, inner, y = (object() for _ in range(4))
    probe = copy.copy(mlp)
    vars(probe).update(
        gate_up_proj={x: (sums, None)}.__getitem__,
        act_fn={sums: inner}.__getitem__,
        down_proj={inner: (y, None)}.__getitem__,
    )
    try:
        return probe.forward(x) is y
    except (AttributeError, KeyError, TypeError, RuntimeError):
        return False


def _take_gate(mlp: Any, gate: str) -> str:
    mlp.act_fn = torch.nn.Identity()
    return gate


def offer_gates(model: torch.nn.Module) -> None:
    """A layer takes the offer once it knows that it is packed."""
    for mlp in model.modules():
        layer: Any = getattr(mlp, "gate_up_proj", None)
        method = getattr(layer, "quant_method", None)
        # An adapter adds to the sums, which the gate would have used up.
        if not isinstance(method, NybbleLinearMethod) or method.config.lora_config is not None:
            continue
        gate = _name_of(getattr(mlp, "act_fn", None))
        if gate and not layer.skip_bias_add and not layer.gather_output and _only_gates_between(mlp):
            method.take_gate = functools.partial(_take_gate, mlp, gate)
