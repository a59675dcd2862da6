"""Puts packed weights into a model in place of its dense ones."""

import collections
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._core.ops import quantize
from .._core.tensors import QuantizedTensor
from ..nn import GroupedLinear, Linear
from . import experts
from .slots import Slot


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[_native.fused_group(name)].append(name)
    return list(groups.values())


def finite_range(name: str, weight: Tensor) -> Tensor:
    """The least and the greatest value."""
    extremes = torch.stack(weight.detach().aminmax()) if weight.numel() else weight.new_zeros(2)
    if not extremes.is_meta and not extremes.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity, which cannot be quantized")
    return extremes


def quantize_group(
    weights: dict[str, Tensor], format: str, options: dict[str, Any]
) -> dict[str, QuantizedTensor]:
    """The weights of a fused group get one global scale, as engines that fuse them require."""
    ranges = [finite_range(name, weight) for name, weight in weights.items()]
    scale = options.get("global_scale")
    if format == "nvfp4" and scale is None:
        extremes = torch.cat([each.to(ranges[0].device) for each in ranges])
        scale = quantize(extremes, format, **options).global_scale
    quantized = {}
    for name, weight in weights.items():
        own = dict(options)
        own["global_scale"] = scale.to(weight.device) if isinstance(scale, Tensor) else scale
        quantized[name] = quantize(weight.detach(), format, **own)
    return quantized


def install(model: torch.nn.Module, name: str, slot: Slot, weight: QuantizedTensor) -> list[torch.nn.Module]:
    """Replaces the parameter `name`. Returns the modules that now hold the weight."""
    if tuple(weight.shape) != slot.shape:
        raise ValueError(f"{name} has shape {list(weight.shape)}, but the model needs {list(slot.shape)}")
    path, _, key = name.rpartition(".")
    old: Any = model.get_submodule(path)
    if key == "weight":
        layer = Linear.from_weight(weight, old.bias, dtype=slot.dtype).train(old.training)
        model.set_submodule(path, layer)
        return [layer]
    stack = GroupedLinear.from_weight(weight, dtype=slot.dtype).train(old.training)
    experts.install(old, key, stack)
    return [old, stack]


def check_experts(model: torch.nn.Module, packed: Iterable[str]) -> None:
    """One module's experts run together, so all or none of its stacks must be among the names `packed`."""
    names = set(packed)
    for name, _ in model.named_parameters():
        path, _, key = name.rpartition(".")
        others = names & {f"{path}.{other}" for other in experts.STACKS}
        if key in experts.STACKS and name not in names and others:
            raise ValueError(f"{others.pop()} is quantized but {name} is not; quantize both or neither")
