"""Tensors without values, which show what vLLM's loaders would do with unquantized weights.

A `Source` stands for a quantized weight of the checkpoint, and a `Target` for a layer's parameter. Views of
either are taken on the meta device, so their strides and offset tell which part they cover.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..._core.checkpoints import read
from ..._core.ops import dequantize
from ..._core.tensors import QuantizedTensor

Box = tuple[range, ...]  # The indices that a view covers along each axis.

_VIEWS = {
    *("__getitem__", "chunk", "narrow", "select", "split", "unbind"),
    *("T", "mT", "permute", "t", "transpose"),
    *("data", "detach", "flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"),
}
_QUERIES = {
    *("__len__", "__repr__", "data_ptr", "dim", "element_size", "is_contiguous", "is_floating_point"),
    *("nelement", "numel", "size", "storage_offset", "stride", "untyped_storage"),
}


def box_of(view: Tensor, shape: Sequence[int]) -> Box | None:
    """The part of a contiguous tensor of `shape` that `view` covers, if it keeps the order of the axes."""
    steps = torch.empty(shape, device="meta").stride()
    axes = [(step, length) for step, length in zip(view.stride(), view.shape, strict=True) if length != 1]
    offset, box = int(view.storage_offset()), []
    for step, whole in zip(steps, shape, strict=True):
        first, offset = divmod(offset, step)
        length = axes.pop(0)[1] if axes and axes[0][0] == step and whole > 1 else 1
        if first + length > whole:
            return None
        box.append(range(first, first + length))
    return None if axes else tuple(box)


def _name_of(function: Any) -> tuple[str, bool]:
    """Also whether it reads a property, such as `shape`."""
    is_property = function.__name__ == "__get__"
    return (function.__self__ if is_property else function).__name__, is_property


def _replaced(value: Any, replace: Callable[["_StandIn"], Tensor]) -> Any:
    if isinstance(value, _StandIn):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(_replaced(each, replace) for each in value)
    if isinstance(value, dict):
        return {key: _replaced(each, replace) for key, each in value.items()}
    return value


class _StandIn(torch.nn.Parameter):
    whole: Any  # Shared by all views.
    outline: Tensor  # This view, on the meta device.

    @classmethod
    def of(cls, whole: Any, outline: Tensor) -> Self:
        stand_in = cls(outline, requires_grad=False)
        stand_in.whole, stand_in.outline = whole, outline
        return stand_in

    def with_values(self) -> Tensor:
        raise NotImplementedError

    def write(self, name: str, *args: Any) -> None:
        raise ValueError(f"nybble cannot serve this model: vLLM applies `{name}` to {self.whole.name}")

    def _viewed(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """None if the result would be no view."""
        try:
            result = function(self.outline, *args, **kwargs)
        except RuntimeError:  # With values, it either works or raises the same error.
            return None
        views = [result] if isinstance(result, Tensor) else result
        storage = self.outline.untyped_storage()
        if any(v.untyped_storage() is not storage or v.dtype != self.outline.dtype for v in views):
            return None
        stand_ins = tuple(self.of(self.whole, view) for view in views)
        return stand_ins[0] if isinstance(result, Tensor) else stand_ins

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, is_property = _name_of(function)
        if args and isinstance(self := args[0], _StandIn):
            if name in ("device", "is_meta", "is_cpu", "is_cuda"):
                return function(torch.empty(0, device=self.whole.device))
            if name in _VIEWS:
                if (views := self._viewed(function, args[1:], kwargs)) is not None:
                    return views
            elif is_property or name in _QUERIES:
                return function(self.outline, *args[1:], **kwargs)
            elif name in ("contiguous", "cpu", "cuda", "to"):
                dtypes = {each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)}
                if dtypes <= {self.outline.dtype}:
                    return self
            elif name == "__setitem__":
                return self[args[1]].copy_(args[2])
            elif name == "__set__" or (name.endswith("_") and not name.endswith("__")):
                self.write(name, *args[1:])
                return self
        args, kwargs = _replaced((args, kwargs), lambda stand_in: stand_in.with_values())
        return function(*args, **kwargs)


@dataclasses.dataclass
class Stored:
    name: str
    weight: QuantizedTensor
    dtype: torch.dtype
    on_decoding: Callable[[str], None]
    device = "cpu"

    @functools.cached_property
    def decoded(self) -> Tensor:
        self.on_decoding(self.name)
        return dequantize(read(self.weight), self.dtype)


class Source(_StandIn):
    """Code that does more than take views of it gets the decoded values."""

    whole: Stored

    def with_values(self) -> Tensor:
        view = self.outline
        return self.whole.decoded.as_strided(view.shape, view.stride(), view.storage_offset()).contiguous()


class Copy(NamedTuple):
    target: Tensor  # A view on the meta device.
    source: Tensor


@dataclasses.dataclass
class Record:
    name: str
    shape: Sequence[int]
    device: torch.device
    # By the view that is written: vLLM runs each copy twice when it reloads.
    copies: dict[Any, Copy] = dataclasses.field(default_factory=dict)

    def take(self) -> list[Copy]:
        copies, self.copies = self.copies, {}
        return list(copies.values())


class Target(_StandIn):
    """It keeps references to what is copied into it. Those lie in mapped files, and take no memory."""

    whole: Record

    def with_values(self) -> Tensor:
        raise ValueError(f"nybble cannot serve this model: vLLM reads {self.whole.name} while loading it")

    def write(self, name: str, *args: Any) -> None:
        view = self.outline
        if name == "copy_":
            source = args[0]
            if source.shape != view.shape:
                raise ValueError(
                    f"{self.whole.name} takes a weight of shape {list(view.shape)}, but the checkpoint has "
                    f"{list(source.shape)}; check that its config.json belongs to its weights"
                )
            view.copy_(view)  # When it reloads, vLLM counts the copied elements to see a layer complete.
        elif name == "zero_" or (name == "fill_" and args[0] == 0):
            source = torch.zeros((), dtype=view.dtype, device="cpu").expand(view.shape)
        else:
            return super().write(name, *args)
        if view.numel() > 0:
            self.whole.copies[view.storage_offset(), view.shape, view.stride()] = Copy(view, source)
