"""The gradients of `linear` and `grouped_linear`, from the packed weight. Nothing here waits for a GPU."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native

# The most that is decoded at once. An act-order weight needs twice as much, and both stay under 256 MB.
PIECE_BYTES = 112 << 20


def input_gradient(
    w: _native.PackedWeight, shape: Sequence[int], offsets: Tensor | None, grad: Tensor
) -> Tensor:
    """`shape` is the weight's. With `offsets`, this is for grouped_linear."""
    if offsets is not None and not grad.is_cpu:
        return _native.grouped_input_gradient(grad, w, offsets)
    result = grad.new_empty((*grad.shape[:-1], shape[-1]))
    if offsets is None:
        tokens = grad.shape[:-1].numel()
        _multiply_decoded(grad.reshape(tokens, shape[-2]), w, 0, result.view(tokens, shape[-1]))
        return result
    ends = [0, *offsets.tolist()]
    if ends != sorted(ends) or ends[-1] > len(grad):  # As in the forward pass.
        return result.fill_(torch.nan)
    for expert, (start, end) in enumerate(itertools.pairwise(ends)):
        if start < end:
            _multiply_decoded(grad[start:end], w, expert, result[start:end])
    result[ends[-1] :] = 0
    return result


def _multiply_decoded(grad: Tensor, w: _native.PackedWeight, matrix: int, result: Tensor) -> None:
    """`result = grad @ w[matrix]`. With as many tokens as training has, decoding first costs little."""
    rows, unit = grad.shape[1], _native.ROW_MULTIPLE
    each = unit * max(PIECE_BYTES // max(unit * result.shape[1] * grad.itemsize, 1), 1)
    for begin in range(0, max(rows, 1), each):
        end = min(begin + each, rows)
        # No name holds a piece, so it is freed before the next is made.
        result.addmm_(
            grad[:, begin:end],
            _native.dequantize_rows(w, matrix, begin, end, grad.dtype),
            beta=int(begin > 0),
        )


def bias_gradient(offsets: Tensor | None, grad: Tensor) -> Tensor:
    if offsets is None:
        return grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
    rows = torch.arange(grad.shape[0], dtype=offsets.dtype, device=grad.device)
    experts = torch.searchsorted(offsets.contiguous(), rows, right=True)
    # The extra sum takes the rows that belong to no expert.
    sums = grad.new_zeros((offsets.shape[0] + 1, grad.shape[1]), dtype=torch.float32)
    return sums.index_add(0, experts, grad.float())[:-1]
