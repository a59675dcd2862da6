"""Layers sharded over the ranks of a process group, without requantizing.

Every rank passes the same whole weight, as from `nybble.load(path, mmap=True)`, and keeps its own share.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._core import slicing
from ._core.calls import autocast
from ._core.ops import linear
from ._core.tensors import Device, PackedWeight, QuantizedTensor, packed_on, unpack
from ._core.torch_internals import all_reduce_sum
from .nn import _PackedModule

__all__ = ["ColumnParallelLinear", "RowParallelLinear"]

_Step = Callable[[Tensor, Any], Tensor]


def _keep(x: Tensor, group: Any) -> Tensor:
    return x.view_as(x)


def _split(x: Tensor, group: Any) -> Tensor:
    return x.chunk(group.size(), -1)[group.rank()].contiguous()


def _gather(x: Tensor, group: Any) -> Tensor:
    pieces = x.new_empty((group.size(), *x.shape))
    dist.all_gather(list(pieces.unbind()), x.contiguous(), group)
    return torch.cat(pieces.unbind(), -1)


class _Exchange(torch.autograd.Function):
    """One step on the values, and its adjoint on their gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, step: _Step, adjoint: _Step, group: Any) -> Tensor:
        ctx.adjoint, ctx.group = adjoint, group
        return step(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return ctx.adjoint(grad, ctx.group), None, None, None


class _ParallelLinear(_PackedModule):
    def _shard(
        self,
        weight: QuantizedTensor | PackedWeight,
        bias: Tensor | None,
        axis: int,
        group: dist.ProcessGroup | None,
        device: Device | None,
    ) -> None:
        if len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            shapes = (
                f"`weight` is {list(weight.shape)} and `bias` is {bias if bias is None else list(bias.shape)}"
            )
            raise ValueError(f"{type(self).__name__}: {shapes}; pass the whole [out, in] and [out]")
        ranks, rank = dist.get_world_size(group), dist.get_rank(group)
        whole = unpack(weight) if isinstance(weight, PackedWeight) else weight
        share, remainder = divmod(whole.shape[axis], ranks)
        if remainder:
            raise ValueError(
                f"{type(self).__name__}: cannot cut a `weight` of {list(whole.shape)} into {ranks} equal "
                f"pieces along axis {axis}; use a number of ranks that divides {whole.shape[axis]}"
            )
        shard = packed_on(slicing.slice(whole, axis, rank * share, (rank + 1) * share), device)
        if bias is not None:
            bias = (bias.chunk(ranks)[rank] if axis == 0 else bias).detach().to(shard.device, copy=True)
        self._hold(shard, bias, None)
        self.group = group

    def _exchange(self, x: Tensor, step: _Step, adjoint: _Step) -> Tensor:
        group = dist.group.WORLD if self.group is None else self.group
        return _Exchange.apply(x, step, adjoint, group)


class ColumnParallelLinear(_ParallelLinear):
    """Each rank computes its share of the outputs from the whole input.

    Args:
        weight: The whole weight, [out, in]. The number of ranks must divide `out`.
        bias: The whole bias.
        group: By default all ranks.
        gather_output: Return all outputs on every rank, not only this rank's.
        device: Where the share goes. By default where `weight` is.
    """

    def __init__(
        self,
        weight: QuantizedTensor | PackedWeight,
        bias: Tensor | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        gather_output: bool = False,
        device: Device | None = None,
    ) -> None:
        self._shard(weight, bias, 0, group, device)
        self.gather_output = gather_output

    def forward(self, input: Tensor) -> Tensor:
        y = linear(
            self._exchange(input, _keep, all_reduce_sum),
            self.weight,
            self.bias,
            activations=self.activation_format,
        )
        return self._exchange(y, _gather, _split) if self.gather_output else y


class RowParallelLinear(_ParallelLinear):
    """Each rank multiplies its share of the inputs. The ranks' sums are added in float32 and rounded once.

    Args:
        weight: The whole weight, [out, in]. Each rank's share of `in` must be a multiple of 16 for nvfp4, and
            of 32 for the MX formats, nf4, fp4 and the integers.
        bias: The whole bias.
        group: By default all ranks.
        split_input: Take the whole input, not only this rank's share.
        device: Where the share goes. By default where `weight` is.
    """

    def __init__(
        self,
        weight: QuantizedTensor | PackedWeight,
        bias: Tensor | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        split_input: bool = False,
        device: Device | None = None,
    ) -> None:
        self._shard(weight, bias, 1, group, device)
        self.split_input = split_input

    def forward(self, input: Tensor) -> Tensor:
        x = autocast(self._exchange(input, _split, _gather) if self.split_input else input)
        sums = linear(x, self.weight, activations=self.activation_format, out_dtype=torch.float32)
        y = self._exchange(sums, all_reduce_sum, _keep)
        return (y if self.bias is None else y + self.bias).to(x.dtype)
