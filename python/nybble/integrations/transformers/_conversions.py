"""Carries quantized weights through transformers' weight conversions.

transformers renames, stacks, joins and splits a checkpoint's tensors to make a model's parameters, and undoes
that to save. diffusers does likewise to a single file. Given a StandIn, the same code does it to a quantized
weight, losslessly.
"""

import dataclasses
import itertools
import math
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ... import _native
from ..._core import checkpoints, slicing
from ..._core.tensors import Device, QuantizedTensor
from ._internals import core_model_loading as loading
from ._internals import get_model_conversion_mapping


def _as_int8(q: QuantizedTensor) -> QuantizedTensor:
    """The values of an int4 weight, to join those that a checkpoint gives 8 bits."""
    nibbles = torch.stack((q.codes & 0xF, q.codes >> 4), -1).flatten(-2)[..., : q.shape[-1]]
    zero_points = None if q.zero_points is None else q.zero_points.to(torch.int8) - 8
    return dataclasses.replace(q, format="int8", codes=nibbles.to(torch.int8) - 8, zero_points=zero_points)


@dataclasses.dataclass
class StandIn:
    """As much of a tensor's interface as the conversions use."""

    weight: QuantizedTensor
    release: Callable[[], None] | None = None  # Takes the pages of its mapped file out of memory.
    is_taken: bool = False  # Whether transformers found a place for it.

    @property
    def shape(self) -> Sequence[int]:
        return self.weight.shape

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def is_floating_point(self) -> bool:
        return True

    def __getitem__(self, rows: slice | int | types.EllipsisType) -> "StandIn":
        """transformers asks for `...` when the weight's turn comes, and lets the result go afterwards.

        It asks for 0 where it takes whatever is no tensor for a list of one.
        """
        if rows not in (..., 0):
            if not isinstance(rows, slice) or rows.step is not None:
                raise ValueError("this model indexes a weight, which cannot be done to a quantized one")
            return self._copied(slicing.slice(self.weight, 0, *rows.indices(self.shape[0])[:2]))
        self.is_taken = True
        checkpoints.trim_heap()  # Of the weights that were read before.
        weight = checkpoints.read(self.weight)
        return StandIn(weight, self.release) if weight is self.weight else self._copied(weight)

    def _copied(self, weight: QuantizedTensor) -> "StandIn":
        """For a result that has memory of its own."""
        if self.release is not None:
            self.release()
        return StandIn(weight)

    def contiguous(self) -> "StandIn":
        return self

    def to(self, device: Device | None = None, dtype: torch.dtype | None = None) -> "StandIn":
        return self if device is None else StandIn(self.weight.to(device), self.release)

    def squeeze(self, dim: int = 0) -> "StandIn":
        """Of a stack of one matrix."""
        return StandIn(dataclasses.replace(self.weight, shape=self.shape[-2:]))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, *shape: Any) -> Any:
        rows = torch.arange(math.prod(self.shape[:-1]), device="cpu")
        return _Rows(self.weight, rows).reshape(*shape)

    view = reshape

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["StandIn"]:
        if sum(sizes) != self.size(dim):
            raise ValueError(f"cannot cut {self.weight} into pieces of {list(sizes)} along axis {dim}")
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self._copied(slicing.slice(self.weight, dim, begin, end)) for begin, end in edges]

    def chunk(self, chunks: int, dim: int = 0) -> list["StandIn"]:
        return self.split([self.size(dim) // chunks] * chunks, dim)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.chunk, torch.split):
            return getattr(args[0], function.__name__)(*args[1:], **kwargs or {})
        dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
        if function is not torch.cat and (function is not torch.stack or dim != 0):
            raise ValueError(f"this model needs {function.__name__} of a weight, which a quantized one lacks")
        if not all(isinstance(piece, StandIn) for piece in args[0]):
            raise ValueError(
                "the model holds these layers as one weight, but only some of them are quantized"
            )
        pieces = [piece.weight for piece in args[0]]
        if {piece.format for piece in pieces} == {"int4", "int8"}:
            pieces = [_as_int8(piece) if piece.format == "int4" else piece for piece in pieces]
        checkpoints.trim_heap()  # Of an earlier step's pieces.
        joined = slicing.stack(pieces) if function is torch.stack else slicing.concatenate(pieces, dim)
        return args[0][0]._copied(joined)


@dataclasses.dataclass
class _Rows:
    """A weight whose rows are being reordered by reshaping and transposing, as for rotary embeddings.

    `order` holds the rows' numbers, and has every axis but the last.
    """

    weight: QuantizedTensor
    order: torch.Tensor

    @property
    def shape(self) -> Sequence[int]:
        return (*self.order.shape, self.weight.shape[-1])

    def transpose(self, first: int, second: int) -> "_Rows":
        if not (0 <= first < self.order.ndim and 0 <= second < self.order.ndim):
            raise ValueError("this model transposes a weight, which cannot be done to a quantized one")
        return _Rows(self.weight, self.order.transpose(first, second))

    def reshape(self, *shape: Any) -> "_Rows | StandIn":
        *leading, columns = shape[0] if isinstance(shape[0], Sequence) else shape
        if columns != self.weight.shape[-1]:
            raise ValueError("this model reshapes a weight's rows, which cannot be done to a quantized one")
        order = self.order.reshape(leading)
        if order.shape != tuple(self.weight.shape[:-1]):
            return _Rows(self.weight, order)
        order = order.reshape(-1, leading[-1])
        if not torch.equal(order, order[0] + leading[-1] * torch.arange(len(order), device="cpu")[:, None]):
            raise ValueError("this model moves rows between experts, which cannot be done to quantized ones")
        rows = [slicing.slice(self.weight, -2, row, row + 1) for row in order[0].tolist()]
        return StandIn(slicing.concatenate(rows, -2))


def _has_step(conversion: Any, kind: type) -> bool:
    return any(isinstance(step, kind) for step in getattr(conversion, "operations", ()))


def expert_stackers(conversions: list[Any], slots: Iterable[str]) -> list[Any]:
    """What `conversions` lack to stack experts that are stored one by one.

    Some models, such as Llama 4 and Qwen3-VL, store dense experts as stacks but quantized ones apart.
    """
    has_stacks = any(name.endswith(".experts.gate_up_proj") for name in slots)
    if not has_stacks or any(_has_step(each, loading.MergeModulelist) for each in conversions):
        return []
    stackers = []
    for names in (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")):
        gate, up, down = (f".experts.*.{name}.weight" for name in names)
        fuse = [loading.MergeModulelist(dim=0), loading.Concatenate(dim=1)]
        stackers += [
            loading.WeightConverter([gate, up], ".experts.gate_up_proj", fuse),
            loading.WeightConverter(down, ".experts.down_proj", [loading.MergeModulelist(dim=0)]),
        ]
    return stackers


def as_stored(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """`state`, in the names and pieces of the model's checkpoints."""
    conversions = getattr(model, "_weight_conversions", None)  # Those that loaded it.

    def revert(values: dict[str, Any], chosen: list[Any]) -> dict[str, Any]:
        kept = getattr(model, "_weight_conversions", None)
        model._weight_conversions = chosen
        try:
            return loading.revert_weight_conversion(model, values)
        finally:
            model._weight_conversions = kept

    if conversions is None:  # It was not loaded. transformers would choose the same.
        usual = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [each for each in usual if not isinstance(each, loading.PrefixChange)]
    dense = {name: value for name, value in state.items() if not isinstance(value, QuantizedTensor)}
    stand_ins = {name: StandIn(value) for name, value in state.items() if name not in dense}
    # A quantized weight is [out, in] in every checkpoint, however its dense original lay.
    untransposed = [each for each in conversions if not _has_step(each, loading.Transpose)]
    stored = revert(dict(stand_ins), untransposed)
    if any(len(v.shape) == 3 and _native.reason_to_keep(name, v.shape) for name, v in stored.items()):
        # `load` would not take these names for experts. transformers also reads the parameters' own.
        stacks = {name: v for name, v in stand_ins.items() if len(v.shape) == 3}
        stored = (
            revert({name: v for name, v in stand_ins.items() if name not in stacks}, untransposed) | stacks
        )
    for name, value in stored.items():
        if len(value.shape) == 2 and not name.endswith(".weight"):
            raise ValueError(f"save_pretrained: no reader would take {name} for a quantized layer; `skip` it")
    return revert(dense, conversions) | {name: v.weight for name, v in stored.items()}
