"""Keeps CUDA graphs right when a layer loads a weight.

A graph goes on reading the address that it was captured with, in the layout of that moment. So a weight that
a graph reads is overwritten in place, and new values are first put into its layout.
"""

import contextlib
import dataclasses
import math
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .formats import FORMATS
from .scales import block_extents, groups_in_order, swizzled, with_plain_scales
from .tensors import PackedWeight, QuantizedTensor, as_bytes, fits_in, pack, unpack
from .torch_internals import current_raw_stream

_captured: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _is_capturing(tensor: Tensor) -> bool:
    """Whether work on `tensor` would now go into a graph."""
    if not tensor.is_cuda:
        return tensor.is_xpu and torch.xpu.is_current_stream_capturing()
    # The default stream is 0. It cannot be captured, and is much the quicker to ask about.
    return (
        current_raw_stream is not None
        and current_raw_stream(tensor.get_device()) != 0
        and torch.cuda.is_current_stream_capturing()
    )


def note_use(storage: Tensor) -> None:
    """Called before a kernel reads a packed weight's storage."""
    if _is_capturing(storage):
        _captured.add(storage.untyped_storage())


@contextlib.contextmanager
def without_noting() -> Iterator[None]:
    """Around the capture of a graph that is dropped when a weight changes, so that loading may ignore it."""
    before = list(_captured)
    try:
        yield
    finally:
        _captured.intersection_update(before)


def _in_blocks_of(scales: Tensor, q: QuantizedTensor, like: QuantizedTensor) -> Tensor | None:
    """The scales of `q`, one for each block of `like`. None if such a block would need two."""
    shape = (1, math.prod(q.shape)) if FORMATS[q.format].blocking == "flat" else tuple(q.shape[-2:])
    have, want = block_extents(q, shape), block_extents(like, shape)
    scales = scales.reshape(-1, *(-(-length // extent) for length, extent in zip(shape, have, strict=True)))
    for axis, length, old, new in zip((1, 2), shape, have, want, strict=True):
        if old < length and old % new:
            return None
        scales = scales.index_select(axis, torch.arange(0, length, new, device=scales.device) // old)
    return scales


def _global_scale_like(scale: Tensor, q: QuantizedTensor, count: int) -> Tensor | None:
    """`count` global scales that give each row the one it had. None if there are none such."""
    for_rows = scale.reshape(-1).repeat_interleave(math.prod(q.shape[:-1]) // scale.numel()).view(count, -1)
    return for_rows[:, 0] if bool((for_rows == for_rows[:, :1]).all()) else None


def _integer_parts_like(q: QuantizedTensor, like: QuantizedTensor, scales: Tensor) -> dict[str, Any] | None:
    """The parts that only int4 and int8 need converted. `scales` are already in the blocks of `like`."""
    narrowed = scales.to(like.scales.dtype)
    if not torch.allclose(narrowed.float(), scales.float(), rtol=0, atol=0, equal_nan=True):
        return None
    parts: dict[str, Any] = {"scales": narrowed}
    middle = 0 if q.codes.dtype.is_signed else 8
    if like.zero_points is not None:
        zeros = q.codes.new_full(q.scales.shape, middle) if q.zero_points is None else q.zero_points
        parts["zero_points"] = _in_blocks_of(zeros, q, like)
    elif q.zero_points is not None and bool((q.zero_points != middle).any()):
        return None
    if q.group_index is not None:
        if like.group_index is None or block_extents(q, q.shape[-2:]) != block_extents(like, q.shape[-2:]):
            return None
        parts["group_index"] = q.group_index
    elif like.group_index is not None:
        parts["group_index"] = groups_in_order(like, q.device)
    return {name: part.reshape(getattr(like, name).shape) for name, part in parts.items()}


def _in_layout_of(q: QuantizedTensor, like: QuantizedTensor) -> QuantizedTensor | None:
    """The same values, except that a global scale is rounded if it has to be inverted."""
    if like.nested_scales is not None:
        return None
    scales = _in_blocks_of(as_bytes(with_plain_scales(q).scales), q, like)
    if scales is None:
        return None
    scales = swizzled(scales) if like.scale_layout == "swizzled" else scales
    result = dataclasses.replace(like, codes=q.codes, scales=scales.reshape(like.scales.shape))
    if FORMATS[q.format].may_have_zero_points:
        parts = _integer_parts_like(q, like, scales)
        return None if parts is None else dataclasses.replace(result, **parts)
    if q.global_scale is not None and like.global_scale is not None:
        scale = _global_scale_like(q.global_scale, q, like.global_scale.numel())
        if scale is None:
            return None
        scale = scale if q.global_scale_divides == like.global_scale_divides else 1 / scale
        result.global_scale = scale.reshape(like.global_scale.shape)
    return result


def fit_to_graphs(name: str, new: PackedWeight, old: PackedWeight) -> PackedWeight:
    """`new`, in a form that can overwrite `old` if a graph reads that."""
    if fits_in(new, old) or old._storage.untyped_storage() not in _captured:
        return new
    if new.format != old.format:
        warnings.warn(
            f"`{name}` changes from {old.format} to {new.format}, so it gets new memory; "
            "capture its CUDA graphs again",
            stacklevel=1,
        )
        return new
    converted = _in_layout_of(unpack(new), old._outline)
    if converted is None:
        raise ValueError(
            f"`{name}` has more scales, more exact ones or other parts than the weight that a CUDA graph was "
            "captured with; quantize it with the layer's options, or pass assign=True and capture the graph "
            "again"
        )
    return pack(converted)
