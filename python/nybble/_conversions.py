"""Carries quantized weights through transformers' weight conversions.

transformers renames, stacks, joins and splits a checkpoint's tensors to make a model's parameters, and undoes
that to save. Given a StandIn, the same code does it to a quantized weight, losslessly.
"""

import dataclasses
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from transformers import core_model_loading as loading

from . import _slicing
from ._tensors import Device, QuantizedTensor


@dataclasses.dataclass
class StandIn:
    """As much of a tensor's interface as the conversions use."""

    weight: QuantizedTensor

    @property
    def shape(self) -> Sequence[int]:
        return self.weight.shape

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def is_floating_point(self) -> bool:
        return True

    def __getitem__(self, everything: types.EllipsisType) -> "StandIn":
        return self

    def contiguous(self) -> "StandIn":
        return self

    def to(self, device: Device | None = None, dtype: torch.dtype | None = None) -> "StandIn":
        return self if device is None else StandIn(self.weight.to(device))

    def squeeze(self, dim: int = 0) -> "StandIn":
        """Of a stack of one matrix."""
        return StandIn(dataclasses.replace(self.weight, shape=self.shape[-2:]))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        dim = (kwargs or {}).get("dim", 0)
        if function is torch.chunk:
            whole, count = args
            return [StandIn(piece) for piece in _slicing.chunk(whole.weight, count, dim, range(count))]
        if function is not torch.cat and (function is not torch.stack or dim != 0):
            raise ValueError(f"this model needs {function.__name__} of a weight, which a quantized one lacks")
        if not all(isinstance(piece, StandIn) for piece in args[0]):
            raise ValueError(
                "the model holds these layers as one weight, but only some of them are quantized"
            )
        pieces = [piece.weight for piece in args[0]]
        if function is torch.stack:
            pieces = [dataclasses.replace(piece, shape=(1, *piece.shape)) for piece in pieces]
        return StandIn(_slicing.cat(pieces, dim))


def _has_step(conversion: Any, kind: type) -> bool:
    return any(isinstance(step, kind) for step in getattr(conversion, "operations", ()))


def expert_stackers(conversions: list[Any], slots: Iterable[str]) -> list[Any]:
    """What `conversions` lack to stack experts that are stored one by one.

    Some models, such as Llama 4 and Qwen3-VL, store dense experts as stacks but quantized ones apart.
    """
    has_stacks = any(name.endswith(".experts.gate_up_proj") for name in slots)
    if not has_stacks or any(_has_step(each, loading.MergeModulelist) for each in conversions):
        return []
    return [
        loading.WeightConverter(
            [".experts.*.gate_proj.weight", ".experts.*.up_proj.weight"],
            ".experts.gate_up_proj",
            [loading.MergeModulelist(dim=0), loading.Concatenate(dim=1)],
        ),
        loading.WeightConverter(
            ".experts.*.down_proj.weight", ".experts.down_proj", [loading.MergeModulelist(dim=0)]
        ),
    ]


def as_stored(model: Any, conversions: list[Any] | None, state: dict[str, Any]) -> dict[str, Any]:
    """`state`, in the names and pieces of the model's checkpoints. `conversions` are those that loaded it."""

    def revert(values: dict[str, Any], chosen: list[Any] | None) -> dict[str, Any]:
        kept = model.__dict__.get("_weight_conversions")
        model._weight_conversions = chosen
        try:
            return loading.revert_weight_conversion(model, values)
        finally:
            model._weight_conversions = kept

    dense = {name: value for name, value in state.items() if not isinstance(value, QuantizedTensor)}
    stand_ins = {name: StandIn(value) for name, value in state.items() if name not in dense}
    # A quantized weight is [out, in] in every checkpoint, however its dense original lay.
    untransposed = conversions and [each for each in conversions if not _has_step(each, loading.Transpose)]
    return revert(dense, conversions) | {
        name: v.weight for name, v in revert(stand_ins, untransposed).items()
    }
