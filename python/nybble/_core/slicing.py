"""Cuts and joins quantized tensors without changing any value.

A result is new memory on the same device, with row-major scales that are not nested. On a GPU these may wait
for the stream, so they are for loading, and no graph can hold them.
"""

from collections.abc import Iterable

from .. import _native
from .tensors import QuantizedTensor, check_type, outside_graphs

_REMEDY = "pass a QuantizedTensor; nybble.unpack makes one from a PackedWeight"


def _checked(operation: str, pieces: Iterable[QuantizedTensor]) -> list[QuantizedTensor]:
    listed = list(pieces)
    for index, piece in enumerate(listed):
        check_type(operation, f"pieces[{index}]", piece, QuantizedTensor, _REMEDY)
    return listed


@outside_graphs
def slice(q: QuantizedTensor, axis: int, begin: int, end: int) -> QuantizedTensor:
    """Entries `begin` up to, but not including, `end` along `axis`.

    Blocks shrink where an edge falls inside one. If the format has no smaller ones, the error names the
    multiple to use.
    """
    check_type("slice", "q", q, QuantizedTensor, _REMEDY)
    return QuantizedTensor(**_native.slice(q, axis, begin, end))


@outside_graphs
def select(q: QuantizedTensor, index: int) -> QuantizedTensor:
    """One entry of the first axis of a stack, such as one expert's matrix."""
    check_type("select", "q", q, QuantizedTensor, _REMEDY)
    return QuantizedTensor(**_native.select(q, index))


@outside_graphs
def concatenate(pieces: Iterable[QuantizedTensor], axis: int = 0) -> QuantizedTensor:
    """Pieces of one format, side by side.

    Each row keeps its own global scale. So along the last axis, the pieces' global scales must be equal.
    """
    return QuantizedTensor(**_native.concatenate(_checked("concatenate", pieces), axis))


@outside_graphs
def stack(pieces: Iterable[QuantizedTensor]) -> QuantizedTensor:
    """Matrices of one format and shape, along a new first axis."""
    return QuantizedTensor(**_native.stack(_checked("stack", pieces)))
