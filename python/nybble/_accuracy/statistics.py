"""What rounding needs to know of a layer's inputs. src/formats/calibration.hpp describes the method."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._core.tensors import QuantizedTensor

_TOKENS_AT_ONCE = 4096  # So many are widened to float32.

# Moments from few tokens are mostly chance, and rounding would fit that chance. So each column's own moment
# is raised, which weakens the correlations, and a typical one is added to all, which evens out their
# importance. With no tokens at all, what is left is the rule `search`.
_LEAST_DAMPING = 0.01
_DAMPING_AT_ONE_TOKEN_A_COLUMN = 0.5
_TOKENS_OF_PRIOR = 8


class Statistics(NamedTuple):
    importance: Tensor
    order: Tensor
    feedback: Tensor

    def round(self, weight: Tensor, like: QuantizedTensor) -> QuantizedTensor:
        """`like` is the same matrix, quantized in the usual way."""
        return QuantizedTensor(**_native.calibrate(weight, like, *self))


def statistics_of(name: str, inputs: Tensor) -> Statistics:
    """`inputs` are [tokens, columns]. Rows of zeros do not count."""
    columns = inputs.shape[1]
    moments = inputs.new_zeros(columns, columns, dtype=torch.float32)
    tokens = 1
    for piece in inputs.split(_TOKENS_AT_ONCE):
        wide = piece.float()
        moments.addmm_(wide.T, wide)
        tokens += int(wide.any(1).sum())

    squares = moments.diagonal()
    if not squares.isfinite().all():
        raise ValueError(f"the inputs of {name} hold NaN or infinity; if the model is float16, use bfloat16")
    # The median, since a few columns may be thousands of times larger than the rest.
    moments /= squares[squares > 0].median() if squares.any() else 1
    importance = squares + _LEAST_DAMPING + _TOKENS_OF_PRIOR / tokens
    squares.copy_(importance * (1 + _LEAST_DAMPING + _DAMPING_AT_ONE_TOKEN_A_COLUMN * columns / tokens))

    # The largest columns go first, while many others are left to make up for them. In the opposite order,
    # Cholesky's lower factor is the upper one that is wanted.
    rising = importance.argsort(stable=True)
    del squares
    moments = moments[rising[:, None], rising]
    factor = torch.linalg.cholesky(moments)
    del moments
    factor /= factor.diagonal().clone()
    return Statistics(importance, rising.flip(0).int(), factor.flip(0, 1))
