"""Moves the activation of a feed-forward module into the multiply before it."""

import collections
import copy
import functools
from collections.abc import Callable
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


def _place_of_activation(mlp: Any) -> tuple[Any, str]:
    """Its module and name. Where vLLM runs transformers' code, as for Llama, it lies in a wrapper."""
    wrapper = getattr(mlp, "act_fn", None)
    return (wrapper, "act") if hasattr(wrapper, "act") else (mlp, "act_fn")


def _forward_with(module: Any, **steps: Any) -> Callable[..., Any]:
    """vLLM may have bound a `forward` of its own making to the module, which a copy would still run on."""
    probe = copy.copy(module)
    vars(probe).update(steps)
    return functools.partial(module.forward.__func__, probe)


def _only_gates_between(mlp: Any) -> bool:
    """Runs its `forward` on objects with which nothing can be done, but to hand them to the next step."""
    x, sums, inner, y = (object() for _ in range(4))

    def multiply(layer: Any, given: object, result: object) -> Callable[[object], object]:
        return {given: (result, None) if layer.return_bias else result}.__getitem__

    try:
        activation: Callable[..., object] = {sums: inner}.__getitem__
        if _place_of_activation(mlp)[0] is not mlp:
            activation = _forward_with(mlp.act_fn, act=activation)
        up, down = multiply(mlp.gate_up_proj, x, sums), multiply(mlp.down_proj, inner, y)
        return _forward_with(mlp, gate_up_proj=up, act_fn=activation, down_proj=down)(x) is y
    except Exception:  # Whatever else the code does with them may raise anything, as an `assert` does.
        return False


def _take_gate(place: tuple[Any, str], gate: str) -> str:
    setattr(*place, torch.nn.Identity())
    return gate


def offer_gates(model: torch.nn.Module) -> None:
    """A layer takes the offer once it knows that it is packed."""
    owners = collections.Counter(child for module in model.modules() for child in module.children())
    for mlp in model.modules():
        layer: Any = getattr(mlp, "gate_up_proj", None)
        method = getattr(layer, "quant_method", None)
        # An adapter adds to the sums, which the gate would have used up.
        if not isinstance(method, NybbleLinearMethod) or method.config.lora_config is not None:
            continue
        if owners[layer] > 1:  # Some models lend the layer to another module, which applies its own gate.
            continue
        place = _place_of_activation(mlp)
        gate = _name_of(getattr(*place, None))
        if gate and not layer.skip_bias_add and not layer.gather_output and _only_gates_between(mlp):
            method.take_gate = functools.partial(_take_gate, place, gate)
