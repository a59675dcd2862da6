"""Cuts and joins quantized tensors without changing any value.

Both work on a grid: a tensor whose parts all have its own axes, so that each can be sliced in proportion.
Where a cut would fall inside a block, the formats with a free block size first repeat the block's scale over
smaller blocks. Nested scales become plain ones, because their groups of 256 follow no axis.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from .library import rows_and_columns
from .ops import dequantize
from .tensors import QuantizedTensor, as_bytes

_CODE_BOOKS = ("nf4", "fp4")
_SMALLEST_CODE_BOOK_BLOCK = 32
_WHOLE = -1


@dataclasses.dataclass
class _Grid:
    like: QuantizedTensor
    shape: list[int]
    block: list[int]  # For every axis; _WHOLE if one scale spans it.
    codes: Tensor
    scales: Tensor
    row_scales: Tensor | None  # The global scale, [..., rows, 1].

    def refine(self, axis: int, multiple: int) -> None:
        """Makes blocks end at every `multiple` along `axis`."""
        extent = self.shape[axis] if self.block[axis] == _WHOLE else self.block[axis]
        finer = math.gcd(extent, multiple)
        if finer != extent:
            _check_block(self.like, finer, multiple)
            self.scales = self.scales.repeat_interleave(extent // finer, axis)
            self.scales = self.scales.narrow(axis, 0, -(-self.shape[axis] // finer))
        self.block[axis] = finer


def _check_block(q: QuantizedTensor, size: int, cut: int) -> None:
    if q.format != "fp8" and (q.format not in _CODE_BOOKS or size < _SMALLEST_CODE_BOOK_BLOCK):
        raise ValueError(f"cannot cut or join {q} at column {cut}, which is inside one of its blocks")


def _plain_scales(q: QuantizedTensor) -> Tensor:
    if q.nested_scales is None or q.nested_offset is None:
        return q.scales
    nested = QuantizedTensor(
        format="dynamic8",
        shape=[q.scales.numel()],
        codes=q.scales.flatten(),
        scales=q.nested_scales,
        code_book=q.code_book,
        block_size=256,
    )
    return dequantize(nested, torch.float32) + q.nested_offset.reshape(())


def _to_grid(q: QuantizedTensor) -> _Grid:
    block = rows_and_columns(_native.check("slice", "weight", q)["block_size"])
    if q.scale_layout != "row_major" or q.format == "dynamic8" or len(q.shape) < 2:
        raise ValueError(f"cannot cut or join {q}: it must be a weight with row-major scales")
    *stack, rows, cols = q.shape
    scales = as_bytes(_plain_scales(q))
    if q.format in _CODE_BOOKS and cols % block[1]:  # Its blocks straddle rows.
        finer = math.gcd(block[1], cols)
        _check_block(q, finer, cols)
        scales = scales.flatten().repeat_interleave(block[1] // finer)[: math.prod(q.shape) // finer]
        block[1] = finer
    row_scales = q.global_scale
    if row_scales is not None:
        row_scales = row_scales.flatten().repeat_interleave(math.prod(q.shape[:-1]) // row_scales.numel())
        row_scales = row_scales.reshape(*stack, rows, 1)
    return _Grid(
        like=q,
        shape=list(q.shape),
        block=[1] * len(stack) + block,
        codes=as_bytes(q.codes).reshape(*stack, rows, -1),
        scales=scales.reshape(*stack, 1 if block[0] == _WHOLE else -(-rows // block[0]), -1),
        row_scales=row_scales,
    )


def _fewest(row_scales: Tensor) -> Tensor:
    """One number, or one per matrix, if that says as much."""
    per_row = row_scales.squeeze(-1)
    if not (per_row == per_row[..., :1]).all():
        return per_row.clone()
    per_matrix = per_row[..., 0]
    first = per_matrix.flatten()[0]
    return (first if (per_matrix == first).all() else per_matrix).clone()


def _from_grid(grid: _Grid) -> QuantizedTensor:
    like = grid.like
    codes, scales = grid.codes.contiguous(), grid.scales.contiguous()
    rows, cols = grid.block[-2:]
    if cols == _WHOLE and rows >= grid.shape[-2] > 1:
        rows = _WHOLE
    if like.format in _CODE_BOOKS:
        codes, scales = codes.flatten(), scales.flatten()
    return QuantizedTensor(
        format=like.format,
        shape=grid.shape,
        codes=codes.view(like.codes.dtype),
        scales=scales if like.nested_scales is not None else scales.view(like.scales.dtype),
        global_scale=None if grid.row_scales is None else _fewest(grid.row_scales),
        global_scale_divides=like.global_scale_divides,
        block_size=(rows, cols) if like.format == "fp8" else cols,
    )


def chunk(q: QuantizedTensor, count: int, axis: int, which: Sequence[int]) -> list[QuantizedTensor]:
    """The pieces numbered `which`, of `count` equal ones along `axis`."""
    grid = _to_grid(q)
    axis %= len(grid.shape)
    length, remainder = divmod(grid.shape[axis], count)
    if remainder:
        raise ValueError(f"cannot cut {q} into {count} equal pieces along axis {axis}")
    if count > 1 and grid.block[axis] != _WHOLE:
        grid.refine(axis, length)

    def piece(part: Tensor, index: int) -> Tensor:
        return part if part.shape[axis] == 1 else part.chunk(count, axis)[index]

    return [
        _from_grid(
            dataclasses.replace(
                grid,
                shape=[*grid.shape[:axis], length, *grid.shape[axis + 1 :]],
                codes=piece(grid.codes, index),
                scales=piece(grid.scales, index),
                row_scales=None if grid.row_scales is None else piece(grid.row_scales, index),
            )
        )
        for index in which
    ]


def cat(pieces: Sequence[QuantizedTensor], axis: int) -> QuantizedTensor:
    """Joins along any axis but the last. Each row keeps its own global scale."""
    grids = [_to_grid(q) for q in pieces]
    first = grids[0]
    axis %= len(first.shape)
    if axis == len(first.shape) - 1:
        raise ValueError(f"cannot join {pieces[0]} along its last axis")
    common = math.gcd(*(grid.shape[axis] for grid in grids))
    for grid in grids:
        grid.refine(axis, common)
    if len({(g.like.format, g.like.global_scale_divides, g.scales.dtype, *g.block) for g in grids}) > 1:
        raise ValueError(f"cannot join {list(pieces)}: their formats, blocks or kinds of scale differ")
    row_scales = [grid.row_scales for grid in grids if grid.row_scales is not None]
    joined = dataclasses.replace(
        first,
        codes=torch.cat([grid.codes for grid in grids], axis),
        scales=torch.cat([grid.scales for grid in grids], axis),
        row_scales=torch.cat(row_scales, axis) if row_scales else None,
    )
    joined.shape = [*joined.codes.shape[:-1], first.shape[-1]]
    return _from_grid(joined)


def split(q: QuantizedTensor, sizes: Sequence[int], axis: int) -> list[QuantizedTensor]:
    """Pieces of the given sizes, along any axis but the last."""
    if sum(sizes) != q.shape[axis]:
        raise ValueError(f"cannot cut {q} into pieces of {list(sizes)} along axis {axis}")
    unit = math.gcd(*sizes)
    count = sum(sizes) // unit
    units = iter(chunk(q, count, axis, range(count)))
    return [cat(list(itertools.islice(units, size // unit)), axis) for size in sizes]
