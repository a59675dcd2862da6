"""Builds a layer's quantized weights from the copies that vLLM's loaders made into it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import checkpoints, slicing
from ..._core.tensors import QuantizedTensor
from ._stand_ins import Box, Copy, Source, box_of

Weight = QuantizedTensor | Tensor


class _Rows(NamedTuple):
    """Whole rows of one matrix of the layer."""

    expert: int
    rows: range
    weight: Weight


def _source_box(copy: Copy) -> Box | None:
    """None unless the copy takes rows of a quantized weight as rows."""
    source = copy.source
    if not isinstance(source, Source):
        return None
    box = box_of(source.outline, source.whole.weight.shape)
    return box if box is not None and len(box[-1]) == source.outline.shape[-1] else None


def is_quantized(copies: Sequence[Copy]) -> bool:
    return any(_source_box(copy) is not None for copy in copies)


def check_complete(name: str, shape: Sequence[int], copies: Sequence[Copy]) -> None:
    if sum(copy.target.numel() for copy in copies) < math.prod(shape):
        raise ValueError(
            f"the checkpoint lacks {'part of ' if copies else ''}{name}; check that it is complete with "
            "`nybble inspect MODEL --original SRC`"
        )


def replay(copies: Sequence[Copy], tensor: Tensor) -> Tensor:
    """Makes the copies for real, into a contiguous tensor of their target's shape."""
    for view, source in copies:
        tensor.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(source)
    return tensor


def _cut(source: Source, q: QuantizedTensor, rows: range, columns: range) -> QuantizedTensor:
    for axis, kept in enumerate((rows, columns)):
        if len(kept) == q.shape[axis]:
            continue
        try:
            q = slicing.slice(q, axis, kept.start, kept.stop)
        except ValueError as error:
            raise ValueError(
                f"{source.whole.name} cannot be cut into shards of {len(kept)} {('rows', 'columns')[axis]}; "
                f"use fewer tensor-parallel ranks, or expert or pipeline parallelism ({error})"
            ) from error
    return q


def _matrices(copy: Copy, count: int, rows: int, columns: int) -> Iterator[Weight]:
    """The source of a copy into `count` matrices."""
    source, box = copy.source, _source_box(copy)
    if box is None or len(box[-2]) != rows:
        values = source.with_values() if isinstance(source, Source) else source
        yield from values.reshape(count, rows, columns)
        return
    assert isinstance(source, Source)
    q = checkpoints.read(source.whole.weight)
    for matrix in [q] if len(box) == 2 else (slicing.select(q, expert) for expert in box[0]):
        yield _cut(source, matrix, *box[-2:])


def _pieces(name: str, shape: Sequence[int], copies: Sequence[Copy]) -> list[list[Weight]]:
    """For each matrix of the layer, its pieces from the first row to the last."""
    shape = (1, *shape)[-3:]
    unusual = ValueError(f"nybble cannot serve this model: vLLM does not fill {name} in runs of whole rows")
    found: list[_Rows] = []
    for copy in copies:
        box = box_of(copy.target, shape)
        if box is None or len(box[2]) != shape[2]:
            raise unusual
        experts, rows, _ = box
        weights = _matrices(copy, len(experts), len(rows), shape[2])
        found += [_Rows(expert, rows, weight) for expert, weight in zip(experts, weights, strict=True)]
    matrices: list[list[Weight]] = [[] for _ in range(shape[0])]
    ends = [0] * shape[0]
    for expert, rows, weight in sorted(found, key=lambda piece: piece.rows.start):
        if rows.start != ends[expert]:
            raise unusual
        ends[expert] = rows.stop
        matrices[expert].append(weight)
    if any(end != shape[1] for end in ends):
        raise unusual
    return matrices


def _kind(weight: Weight) -> Any:
    """What pieces must have in common to be joined."""
    if isinstance(weight, Tensor):
        return None
    order = None if weight.group_index is None else tuple(weight.group_index.tolist())
    return weight.format, weight.global_scale_divides, order


def _joined(pieces: Sequence[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat(list(pieces)) if isinstance(pieces[0], Tensor) else slicing.concatenate(pieces)


def assemble_matrix(name: str, shape: Sequence[int], copies: Sequence[Copy]) -> list[Weight]:
    """Its rows, in as few runs as their formats allow: one, unless fused layers differ or vLLM pads."""
    (pieces,) = _pieces(name, shape, copies)
    return [_joined(list(run)) for _, run in itertools.groupby(pieces, _kind)]


def assemble_stack(name: str, shape: Sequence[int], copies: Sequence[Copy]) -> QuantizedTensor:
    matrices = _pieces(name, shape, copies)
    formats = {getattr(piece, "format", "unquantized") for pieces in matrices for piece in pieces}
    if len(formats) > 1 or "unquantized" in formats:
        found = " and ".join(sorted(formats))
        raise ValueError(f"{name} has {found} weights; quantize all the experts of a block in one format")
    return slicing.stack(_joined(pieces) for pieces in matrices)
