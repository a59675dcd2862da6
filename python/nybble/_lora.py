"""Merges peft's adapters into packed layers, by letting peft merge into a dense copy.

An `adapted` module is one of peft's wrappers, around a packed layer or a module of packed experts. Each stack
of experts has a wrapper of its own, and these nest.
"""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ._core.ops import dequantize
from ._core.requantize import requantize as requantize_weight
from ._core.tensors import unpack
from ._core.torch_internals import add_outer_hooks, carry_hooks
from ._models import experts
from ._models.dequantize import dense_like
from ._models.footprint import packed_weights
from ._models.offload import is_offloaded
from ._models.quantize import take_over
from ._models.tables import pack_embedding, unpack_embedding
from .nn import Embedding, GroupedLinear, Linear

_Layer = Linear | GroupedLinear | Embedding
# Packed layers, by the name of the dense parameter that stands for each.
_Packed = dict[str, _Layer]


def dense_layer(weight: Tensor, bias: torch.nn.Parameter | None) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    layer.register_parameter("bias", bias)
    return layer


def _nested(adapted: Any) -> list[Any]:
    """The wrapper, and those inside it."""
    return [adapted, *_nested(adapted.base_layer)] if hasattr(adapted, "base_layer") else []


def packed_layers(adapted: Any) -> _Packed:
    base = _nested(adapted)[-1].base_layer
    if isinstance(base, Linear | Embedding):
        return {"weight": base}
    stacks = {name: getattr(base, name, None) for name in experts.STACKS}
    return {name: stack for name, stack in stacks.items() if isinstance(stack, GroupedLinear)}


def _thaw(adapted: Any) -> _Packed:
    """Puts float32 weights, in which even a small update survives, in place of those that it returns."""
    packed = packed_layers(adapted)
    if any(map(is_offloaded, packed.values())):
        raise ValueError(
            "an adapter cannot be merged into an offloaded layer; load the model onto one device"
        )
    values = {name: dequantize(layer.weight, torch.float32) for name, layer in packed.items()}
    for name, layer in packed.items():
        if isinstance(layer, Linear):
            adapted.base_layer = dense_layer(values[name], layer.bias).train(layer.training)
            take_over(layer, adapted.base_layer)
        elif isinstance(layer, Embedding):  # It changes in place, so another layer keeps its table.
            packed[name] = Embedding.from_weight(layer.weight, dtype=layer.weight.dtype)
            unpack_embedding(layer, torch.nn.Parameter(values[name], requires_grad=False))
        else:
            experts.restore(adapted.get_base_layer(), name, values[name])
            adapted.get_base_layer().get_parameter(name).requires_grad_(False)
    return packed


def _narrow(adapted: Any, packed: _Packed) -> None:
    for name, layer in packed.items():
        weight = adapted.get_base_layer().get_parameter(name)
        weight.data = weight.data.to(layer.weight.dtype)


def _freeze(adapted: Any, packed: _Packed) -> None:
    """Undoes `_thaw`. The model may have moved meanwhile."""
    base = adapted.get_base_layer()
    for name, layer in packed.items():
        layer.to(base.get_parameter(name).device).train(base.training)
        if isinstance(layer, Linear):
            carry_hooks(base, layer)
            adapted.base_layer = layer
        elif isinstance(layer, Embedding):
            pack_embedding(base, layer.weight)
        else:
            experts.install(base, name, layer)


@dataclasses.dataclass
class _Thawed:
    """What the innermost wrapper keeps while adapters are merged."""

    packed: _Packed
    merged: set[str] = dataclasses.field(default_factory=set)  # The parameters that hold an update.
    is_busy: bool = False  # To merge a second adapter, DoRA unmerges and merges the first.


def is_thawed(adapted: Any) -> bool:
    return "thawed" in vars(_nested(adapted)[-1])


@contextlib.contextmanager
def dense_while_merged(adapted: Any) -> Iterator[None]:
    """Surrounds a `merge` or an `unmerge`. When no update is left, the packed weights return, unchanged."""
    keeper = vars(_nested(adapted)[-1])
    thawed = keeper.get("thawed") or _Thawed(_thaw(adapted))
    if thawed.is_busy or not thawed.packed:
        yield
        return
    keeper["thawed"], thawed.is_busy = thawed, True
    try:
        yield
    finally:
        thawed.is_busy = False
        own = {getattr(adapted, "parameter_name", "weight")}
        thawed.merged = thawed.merged | own if adapted.merged else thawed.merged - own
        if thawed.merged:
            _narrow(adapted, thawed.packed)
        else:
            _freeze(adapted, keeper.pop("thawed").packed)


def note_merged(plain: Any) -> None:
    """Call this on a model that has lost its wrappers and kept their updates."""
    for path, layer in list(plain.named_modules()):
        if type(layer) is torch.nn.Linear and hasattr(layer, "nf"):  # GPT-2's files hold it transposed.
            plain.set_submodule(path, restored := dense_like(layer, layer.weight.detach()))
            restored.weight.requires_grad_(False)
    plain._has_merged_adapters = True  # `save_pretrained` must not put it beside its adapter.
    if not packed_weights(plain) and getattr(plain, "hf_quantizer", None) is not None:
        plain.hf_quantizer.remove_quantization_config(plain)


@dataclasses.dataclass
class _Loss:
    """Sums over all that was packed again."""

    update_squared: float = 0.0
    kept_product: float = 0.0
    error_squared: float = 0.0

    def repacked(self, base: Any, name: str, old: _Layer) -> _Layer:
        merged, like = base.get_parameter(name).detach(), unpack(old.weight)
        if experts.transposed_by_name(base).get(name):
            merged = merged.mT
        q = requantize_weight(merged, like)
        before, after = dequantize(like, torch.float32), dequantize(q, torch.float32)
        self.update_squared += float((merged - before).square().sum())
        self.kept_product += float(((merged - before) * (after - before)).sum())
        self.error_squared += float((after - merged).square().sum())
        if isinstance(old, Embedding):
            return Embedding.from_weight(q, dtype=old.weight.dtype)
        kind = Linear if isinstance(old, Linear) else GroupedLinear
        layer = kind.from_weight(q, old.bias, dtype=old.weight.dtype, activations=old.activation_format)
        take_over(old, layer)
        return layer

    def warn(self) -> None:
        if self.update_squared:
            kept, error = self.kept_product / self.update_squared, self.error_squared / self.update_squared
            warnings.warn(
                f"requantizing kept {kept:.0%} of the adapters' update and left an error "
                f"{math.sqrt(error):.2f} times its size; requantize=False merges it in full",
                stacklevel=4,
            )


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
        raise TypeError(
            f"merge_lora: `model` is a {type(model).__name__}; pass a peft model. To get one from a saved "
            "adapter, call nybble.enable() and open it with peft's AutoPeftModelForCausalLM or the like"
        )
    paths = [
        path for path, module in model.named_modules() if _nested(module) and not path.endswith(".base_layer")
    ]
    if requantize and any(is_thawed(model.get_submodule(path)) for path in paths):
        raise ValueError("merge_lora: the adapters are merged densely already; call `unmerge_adapter` first")
    loss = _Loss()
    for path in paths:
        adapted = model.get_submodule(path)
        if not (packed := _thaw(adapted)):
            continue
        try:
            for wrapper in _nested(adapted):
                wrapper.merge(safe_merge=True)
            if requantize:
                packed = {
                    name: loss.repacked(adapted.get_base_layer(), name, old) for name, old in packed.items()
                }
        except BaseException:
            for wrapper in _nested(adapted):
                if wrapper.merged:
                    wrapper.unmerge()
            _freeze(adapted, packed)
            raise
        (_freeze if requantize else _narrow)(adapted, packed)
        add_outer_hooks(adapted, adapted.get_base_layer())
        model.set_submodule(path, adapted.get_base_layer())
    loss.warn()
    plain = model.merge_and_unload()
    note_merged(plain)
    return plain
