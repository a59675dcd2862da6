"""Permits a model's layers to round their activations."""

import warnings
from collections.abc import Iterable

import torch

from .._core.multiply import has_rounding_kernel
from ..nn import GroupedLinear, Linear


def permit_rounding(model: torch.nn.Module, names: Iterable[str], activations: str | None) -> None:
    """`names` are those of the parameters that the packed layers replaced."""
    if activations is None:
        return
    modules = [model.get_submodule(name.removesuffix(".weight")) for name in names]
    layers = [module for module in modules if isinstance(module, Linear | GroupedLinear)]
    for layer in layers:
        layer.activation_format = activations
    if not any(has_rounding_kernel(layer._outline(), activations) for layer in layers):
        warnings.warn(
            f"activations={activations!r} applies to no layer of this model, so they stay exact. fp8 needs "
            "nvfp4, mxfp4, fp8 or int4 weights, and int8 needs int4 or symmetric int8; the blocks of fp8, "
            "int4 and int8 must be whole rows, or 128, 256, 512 and so on wide",
            stacklevel=3,
        )


def permissions_of(model: torch.nn.Module, head: torch.nn.Module | None) -> dict[str | None, str]:
    """Each permission that a packed layer other than the head has, with the path of the first to have it."""
    first: dict[str | None, str] = {}
    for path, module in model.named_modules():
        if isinstance(module, Linear | GroupedLinear) and module is not head:
            first.setdefault(module.activation_format, path)
    return first
