"""Runs the norms that add the residual in nybble's kernel.

vLLM's would stand between two multiplies, and keep the second from fetching its weights early.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.library import add_and_normalize
from . import _internals


def _forward(norm: Any, theirs: Callable[..., Any], x: Tensor, residual: Tensor | None = None) -> Any:
    if residual is None or residual.dtype != x.dtype or residual.shape != x.shape:
        return theirs(x, residual)
    return add_and_normalize(x, residual, norm.weight.detach(), norm.variance_epsilon)


def _is_plain(module: Any) -> bool:
    if not isinstance(module, _internals.RMSNorm):
        return False
    ways = [name for name in dir(_internals.RMSNorm) if name.startswith("forward_")]
    is_changed = any(getattr(type(module), name) != getattr(_internals.RMSNorm, name) for name in ways)
    return module.has_weight and module.variance_size_override is None and not is_changed


def take_norms(model: torch.nn.Module) -> None:
    """With tensor parallelism they stay vLLM's, which may fuse them with the sum over the ranks."""
    if _internals.get_tensor_model_parallel_world_size() > 1:
        return
    for norm in filter(_is_plain, model.modules()):
        theirs = vars(norm)[_internals.CHOSEN_FORWARD]
        if getattr(theirs, "func", None) is not _forward:
            setattr(norm, _internals.CHOSEN_FORWARD, functools.partial(_forward, norm, theirs))
