"""Quantizes new values into the form of an existing weight."""

import dataclasses
import math

import torch
from torch import Tensor

from .formats import FORMATS, NESTED_BLOCK_SIZE
from .ops import dequantize, quantize
from .scales import block_extents, groups_in_order, in_tiles, swizzled, with_plain_scales
from .tensors import QuantizedTensor, as_bytes

# Nested scales bound what a block's scale can be, so values may outgrow them. New ones move every block's
# scale, some for the worse, so they are taken only if they leave less than this share of the squared error.
_WORTH_NESTING_AGAIN = 0.9


def quantize_like(
    values: Tensor, like: QuantizedTensor, global_scale: Tensor | None = None
) -> QuantizedTensor:
    """With new scales, and parts of the same types and sizes as those of `like`, which may be an outline."""
    facts = FORMATS[like.format]
    group_index = like.group_index
    if group_index is not None and group_index.is_meta:
        group_index = groups_in_order(like, values.device)
    q = quantize(
        values.to(like.scales.dtype) if facts.has_scales_of_input_type else values,
        like.format,
        block_size=like.block_size,
        scale_rule="search" if facts.may_search else "absmax",
        global_scale=global_scale,
        global_scale_divides=like.global_scale_divides,
        double_quant=like.nested_scales is not None,
        scale_layout=like.scale_layout,
        symmetric=like.zero_points is None,
        group_index=group_index,
    )
    if q.global_scale is not None and like.global_scale is not None:
        q.global_scale = q.global_scale.expand(like.global_scale.shape).contiguous()
    return q


def requantize(values: Tensor, old: QuantizedTensor) -> QuantizedTensor:
    """Float32 `values` in the form of `old`.

    Each block keeps its scale and zero point unless new ones have less error. The global scale stays, because
    layers that engines fuse must go on sharing one.
    """
    if torch.equal(values, dequantize(old, torch.float32)):
        return old
    fresh = quantize_like(values, old, old.global_scale)
    old_scales, new_scales = as_bytes(old.scales), _scales_to_try(fresh, old)
    old_errors = _block_errors(values, _round_under(values, old, old_scales, old.zero_points))
    new_errors = _block_errors(values, _round_under(values, old, new_scales, fresh.zero_points))
    if old.nested_scales is not None:
        kept_error = old_errors.minimum(new_errors).sum()
        if _block_errors(values, fresh).sum() < _WORTH_NESTING_AGAIN * kept_error:
            return fresh
    is_better = new_errors < old_errors
    zeros = old.zero_points
    if zeros is not None and fresh.zero_points is not None:
        zeros = torch.where(is_better.reshape(zeros.shape), fresh.zero_points.view(zeros.shape), zeros)
    return _round_under(values, old, torch.where(is_better, new_scales, old_scales), zeros)


def _unnested_scales(q: QuantizedTensor) -> Tensor:
    return q.scales if q.nested_scales is None else with_plain_scales(q).scales


def _scales_to_try(fresh: QuantizedTensor, old: QuantizedTensor) -> Tensor:
    """The scales of `fresh`, as `old` would store them."""
    scales = _unnested_scales(fresh)
    if old.nested_offset is not None:
        centred = scales - old.nested_offset.reshape(())
        scales = quantize(centred, "dynamic8", block_size=NESTED_BLOCK_SIZE, scales=old.nested_scales).codes
    return as_bytes(scales).reshape(old.scales.shape)


def _round_under(
    values: Tensor, old: QuantizedTensor, scales: Tensor, zero_points: Tensor | None
) -> QuantizedTensor:
    q = dataclasses.replace(old, scales=scales.view(old.scales.dtype), zero_points=zero_points)
    rounded = quantize(
        values,
        q.format,
        block_size=q.block_size,
        scales=_unnested_scales(q),
        global_scale=q.global_scale,
        global_scale_divides=q.global_scale_divides,
        scale_layout=q.scale_layout,
        zero_points=q.zero_points,
        group_index=q.group_index,
    )
    return dataclasses.replace(q, codes=rounded.codes.view(q.codes.dtype).reshape(q.codes.shape))


def _block_errors(values: Tensor, q: QuantizedTensor) -> Tensor:
    """Each block's squared error, laid out as its scale is."""
    squares = (dequantize(q, torch.float32) - values).square_()
    if FORMATS[q.format].blocking == "flat":
        squares = squares.reshape(1, math.prod(q.shape))
    if q.group_index is not None:
        order = q.group_index.reshape(*q.shape[:-2], 1, q.shape[-1]).argsort(stable=True)
        squares = squares.take_along_dim(order, -1)
    errors = in_tiles(squares, *block_extents(q, squares.shape[-2:])).sum((-3, -1))
    if q.scale_layout == "swizzled":
        errors = swizzled(errors)
    return errors.reshape(q.scales.shape)
