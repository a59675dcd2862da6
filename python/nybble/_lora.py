"""Merges peft's adapters into packed layers."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from ._core.ops import dequantize
from ._core.requantize import requantize as requantize_weight
from ._core.tensors import unpack
from ._core.torch_internals import add_outer_hooks
from ._models.footprint import packed_weights
from ._models.quantize import take_over
from .nn import Linear


def dense_layer(weight: Tensor, bias: torch.nn.Parameter | None) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    layer.register_parameter("bias", bias)
    return layer


def _merged_weight(adapted: Any, base: Linear) -> Tensor:
    """Lets peft merge into a float32 copy, in which even a small update survives."""
    adapted.base_layer = dense_layer(dequantize(base.weight, torch.float32), base.bias)
    try:
        adapted.merge(safe_merge=True)
        return adapted.base_layer.weight.detach()
    finally:
        adapted.base_layer = base


@torch.no_grad()
def merge_lora(model: Any, *, requantize: bool = False) -> torch.nn.Module:
    """Merges the active adapters of a peft model, in place, and returns the model that it wrapped.

    Each adapted layer becomes a dense one: its dequantized weight plus the update.

    Args:
        requantize: Pack the sums again. Each block keeps its scale unless a new one has less error. Packing
            rounds away most of an update that is small beside the format's steps, so a warning says how much
            of it is left and how much error came in.
    """
    if not hasattr(model, "merge_and_unload"):
        raise TypeError(f"merge_lora: `model` is a {type(model).__name__}; pass a peft model")
    paths = [path for path, m in model.named_modules() if isinstance(getattr(m, "base_layer", None), Linear)]
    update_squared = kept_product = error_squared = 0.0
    for path in paths:
        base = model.get_submodule(path).base_layer
        merged = _merged_weight(model.get_submodule(path), base)
        if requantize:
            like = unpack(base.weight)
            q = requantize_weight(merged, like)
            layer: torch.nn.Module = Linear.from_weight(q, base.bias, dtype=base.weight.dtype)
            before, after = dequantize(like, torch.float32), dequantize(q, torch.float32)
            update_squared += float((merged - before).square().sum())
            kept_product += float(((merged - before) * (after - before)).sum())
            error_squared += float((after - merged).square().sum())
        else:
            layer = dense_layer(merged.to(base.weight.dtype), base.bias)
        take_over(base, layer)
        add_outer_hooks(model.get_submodule(path), layer)
        model.set_submodule(path, layer.train(base.training))
    if update_squared:
        kept, error = kept_product / update_squared, math.sqrt(error_squared / update_squared)
        warnings.warn(
            f"requantizing kept {kept:.0%} of the adapters' update and left an error {error:.2f} times its "
            "size; requantize=False merges it in full",
            stacklevel=3,
        )
    plain = model.merge_and_unload()
    plain._has_merged_adapters = True  # `save_pretrained` must not put it beside its adapter.
    if not packed_weights(plain) and getattr(plain, "hf_quantizer", None) is not None:
        plain.hf_quantizer.remove_quantization_config(plain)
    return plain
