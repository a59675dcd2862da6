"""Runs transformers' modules of experts, whose weights are parameters of three axes, on packed stacks."""

import functools
from typing import Any

import torch
from torch import Tensor

from ._ops import grouped_linear
from .nn import GroupedLinear

STACKS = ("gate_up_proj", "up_proj", "down_proj")
_KNOWN_STEPS = {"has_gate", "has_bias", "has_post_expert_norm"}


def _is_llama4(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def _is_routed(module: Any) -> bool:
    """Whether `_run_routed` does all that the module does.

    transformers' decorator wraps `forward`, and sets a flag for each optional step. Releases add to those.
    """
    flags = {name: value for name, value in vars(module).items() if name.startswith("has_")}
    if "has_gate" not in flags or not hasattr(module, "is_transposed"):
        return False
    has_own_forward = not hasattr(type(module).forward, "__wrapped__")
    return not has_own_forward and not any(flags[name] for name in flags.keys() - _KNOWN_STEPS)


def transposed_by_name(module: Any) -> dict[str, bool]:
    """For each stack that `module` may have, whether it is [experts, in, out]. Empty for other modules."""
    if _is_llama4(module):
        return dict.fromkeys(STACKS, True)
    if _is_routed(module):
        return dict.fromkeys(STACKS, module.is_transposed)
    return {}


def install(experts: Any, name: str, stack: GroupedLinear) -> None:
    delattr(experts, name)
    experts.add_module(name, stack)
    # Pickles of a model name these functions.
    experts.forward = functools.partial(_run_llama4 if _is_llama4(experts) else _run_routed, experts)


def _run_routed(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """transformers' common interface. It never waits for the device, so a graph can hold it."""
    tokens, top_k = top_k_index.shape
    chosen, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(experts.down_proj.num_experts, dtype=chosen.dtype, device=chosen.device)
    offsets = torch.searchsorted(chosen, numbers, right=True)

    def project(name: str, x: Tensor) -> Tensor:
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        return grouped_linear(x, getattr(experts, name).weight, offsets, bias)

    x = hidden_states[order // top_k]
    if experts.has_gate:
        x = experts._apply_gate(project("gate_up_proj", x))
    else:
        x = experts.act_fn(project("up_proj", x))
    y = project("down_proj", x)[order.argsort()]
    if getattr(experts, "has_post_expert_norm", False):
        y = experts._apply_post_expert_norm(y, top_k_index.flatten())
    return (y.unflatten(0, (tokens, top_k)) * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def _run_llama4(experts: Any, hidden_states: Tensor) -> Tensor:
    """Llama 4 gives every expert a copy of every token, scaled by its score."""
    x, count = hidden_states.flatten(0, -2), experts.num_experts
    offsets = torch.arange(1, count + 1, device=x.device) * (x.shape[0] // count)
    gate, up = experts.gate_up_proj(x, offsets).chunk(2, -1)
    return experts.down_proj(up * experts.act_fn(gate), offsets)
