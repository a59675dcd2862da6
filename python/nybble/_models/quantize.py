"""Puts packed weights into a model in place of its dense ones."""

import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._core.formats import FORMATS
from .._core.ops import quantize
from .._core.stored import StoredWeight, as_table, store
from .._core.tensors import QuantizedTensor, pack
from .._core.tied import TiedWeight
from .._core.torch_internals import carry_hooks
from ..nn import Embedding, GroupedLinear, Linear
from . import experts
from .slots import Slot
from .tables import is_tied_to_head, pack_embedding


def largest_magnitudes(name: str, weight: Tensor) -> list[float]:
    """One for each matrix."""
    if weight.is_meta or not weight.numel():
        return [0.0] * weight.shape[:-2].numel()
    values = weight.detach()
    largest = torch.maximum(values.amax((-2, -1)), -values.amin((-2, -1))).flatten()
    if not largest.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity, which cannot be quantized")
    return largest.tolist()


def quantize_group(
    weights: dict[str, Tensor], format: str, options: dict[str, Any]
) -> dict[str, QuantizedTensor]:
    """Quantizes one fused group as the command does, unless `options` says otherwise."""
    largest = [largest_magnitudes(name, weight) for name, weight in weights.items()]
    options = {"scale_rule": _native.default_scale_rule(format)} | options
    scale = options.pop("global_scale", None)
    if FORMATS[format].has_global_scale and scale is None:
        divides = options.setdefault("global_scale_divides", _native.usual_scale_divides(format))
        scale = torch.tensor(_native.shared_scales(largest, divides), dtype=torch.float32, device="cpu")
        scale = scale.reshape(next(iter(weights.values())).shape[:-2])
    quantized = {}
    for name, weight in weights.items():
        own = scale.to(weight.device) if isinstance(scale, Tensor) else scale
        quantized[name] = quantize(weight.detach(), format, global_scale=own, **options)
    return quantized


def take_over(old: Any, new: Any) -> None:
    """Gives a layer whatever other code attached to the one that it replaces."""
    carry_hooks(old, new)
    for name, value in (*old.named_parameters(recurse=False), *old.named_children()):
        if name not in ("weight", "bias"):
            setattr(new, name, value)
    for name, value in old.named_buffers(recurse=False):
        new.register_buffer(name, value, persistent=name in old.state_dict())
    for name, value in vars(old).items():
        # What wraps a method, as accelerate does `forward`, would go on calling the old layer.
        if not hasattr(new, name) and name != "_old_forward":
            is_bound = isinstance(value, types.MethodType) and value.__self__ is old
            vars(new)[name] = types.MethodType(value.__func__, new) if is_bound else value
    if hook := vars(new).pop("_hf_hook", None):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)


def install(
    model: torch.nn.Module, name: str, slot: Slot, weight: QuantizedTensor | TiedWeight
) -> list[torch.nn.Module]:
    """Replaces the parameter `name`. Returns the modules that now hold the weight, the innermost last.

    A StoredWeight or a TiedWeight is held as it is, and any other is copied.
    """
    if tuple(weight.shape) != slot.shape:
        raise ValueError(f"{name} has shape {list(weight.shape)}, but the model needs {list(slot.shape)}")
    path, _, key = name.rpartition(".")
    old: Any = model.get_submodule(path)
    if isinstance(weight, StoredWeight | TiedWeight):
        held: Any = weight
    else:
        held = store(as_table(weight)) if slot.looks_up_rows else pack(weight)
    held.dtype = slot.dtype
    if slot.looks_up_rows:
        if not isinstance(old, Embedding):  # One module may have several names.
            pack_embedding(old, held)
        return [old]
    if key == "weight":
        layer = Linear._holding(held, old.bias, slot.dtype).train(old.training)
        take_over(old, layer)
        model.set_submodule(path, layer)
        return [layer]
    stack = GroupedLinear._holding(held, None, slot.dtype).train(old.training)
    experts.install(old, key, stack)
    return [old, stack]


def install_shared(model: torch.nn.Module, slots: dict[str, Slot], weight: QuantizedTensor) -> None:
    """Under each of a weight's names. Those of a table share one copy."""
    held: QuantizedTensor | TiedWeight = weight
    if is_tied_to_head(slots):
        held = TiedWeight.of(weight)
    elif any(slot.looks_up_rows for slot in slots.values()):
        held = store(as_table(weight))
    for name, slot in slots.items():
        install(model, name, slot, held)


def check_experts(model: torch.nn.Module, packed: Iterable[str]) -> None:
    """One module's experts run together, so all or none of its stacks must be among the names `packed`."""
    names = set(packed)
    for name, _ in model.named_parameters():
        path, _, key = name.rpartition(".")
        others = names & {f"{path}.{other}" for other in experts.STACKS}
        if key in experts.STACKS and name not in names and others:
            raise ValueError(f"{others.pop()} is quantized but {name} is not; quantize both or neither")
