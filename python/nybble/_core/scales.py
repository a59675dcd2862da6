"""How a weight's block scales are laid out, for code that rearranges them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import slicing
from .tensors import QuantizedTensor, rows_and_columns


def with_plain_scales(q: QuantizedTensor) -> QuantizedTensor:
    """Row-major and not nested, which is how any slice has them."""
    is_plain = q.nested_scales is None and q.scale_layout == "row_major"
    return q if is_plain else slicing.slice(q, 0, 0, q.shape[0])


def block_extents(q: QuantizedTensor, matrix: Sequence[int]) -> list[int]:
    """The rows and columns of a block, cut to a matrix of the given shape."""
    extents = zip(rows_and_columns(q.block_size), matrix, strict=True)
    return [length if extent == -1 else min(extent, length) for extent, length in extents]


def groups_in_order(like: QuantizedTensor, device: torch.device) -> Tensor:
    """The `group_index` that changes nothing, for a weight of the shape and block size of `like`."""
    _, group = block_extents(like, like.shape[-2:])
    columns = torch.arange(like.shape[-1], dtype=torch.int32, device=device)
    return (columns // max(group, 1)).repeat(*like.shape[:-2], 1)


def in_tiles(matrices: Tensor, rows: int, cols: int) -> Tensor:
    """Pads with zeros, to [..., tiles down, rows, tiles across, cols]."""
    padded = torch.nn.functional.pad(matrices, (0, -matrices.shape[-1] % cols, 0, -matrices.shape[-2] % rows))
    return padded.unflatten(-1, (-1, cols)).unflatten(-3, (-1, rows))


def swizzled(row_major: Tensor) -> Tensor:
    """One value for each block, in the order that docs/formats.md gives for swizzled scales."""
    return in_tiles(row_major.flatten(0, -2), 128, 4).unflatten(1, (4, 32)).permute(0, 3, 2, 1, 4)
