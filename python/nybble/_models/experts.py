"""Puts packed stacks into transformers' modules of experts, whose weights are parameters of three axes."""

import functools
import types
from typing import Any

import torch

from ..experts import run_llama4, run_routed
from ..nn import GroupedLinear

STACKS = ("gate_up_proj", "up_proj", "down_proj")
_KNOWN_STEPS = {"has_gate", "has_bias", "has_post_expert_norm"}


def _is_llama4(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def _is_routed(module: Any) -> bool:
    """Whether `run_routed` does all that the module does.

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
    # Where accelerate has wrapped `forward`, its wrapper stays, and calls `_old_forward`.
    method = "_old_forward" if hasattr(experts, "_old_forward") else "forward"
    setattr(experts, method, functools.partial(run_llama4 if _is_llama4(experts) else run_routed, experts))


def restore(experts: Any, name: str, values: torch.Tensor) -> None:
    """Undoes `install`. `values` are [experts, out, in]."""
    delattr(experts, name)
    is_transposed = transposed_by_name(experts)[name]
    setattr(experts, name, torch.nn.Parameter(values.mT.contiguous() if is_transposed else values))
    if hasattr(experts, "_old_forward"):
        experts._old_forward = types.MethodType(type(experts).forward, experts)
    else:
        vars(experts).pop("forward", None)
