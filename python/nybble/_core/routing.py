"""A block of experts, step by step: for autograd, and for steps that `expert_block` does not have."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

# Takes rows that are sorted by expert, and their offsets.
Experts: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def sort_by_expert(choices: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the flattened `choices`, and the experts' offsets. It never waits for a device.

    An index that names no expert goes last, where `grouped_linear` gives zeros.
    """
    chosen, order = choices.flatten().where(choices.flatten() >= 0, num_experts).sort(stable=True)
    numbers = torch.arange(num_experts, dtype=chosen.dtype, device=chosen.device)
    return order, torch.searchsorted(chosen, numbers, right=True)


class _Spread(torch.autograd.Function):
    """Gives each visit its token: `x[order // copies]`, where `places` is the inverse of `order`.

    Its gradient is a gather too. Indexing's own sorts the indices again, and adds one element at a time.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, places: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = copies
        return x.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


def visit_experts(x: Tensor, chosen: Tensor, num_experts: int, run: Experts) -> Tensor:
    """For each entry of the flattened `chosen`, what that expert makes of the token's row."""
    order, offsets = sort_by_expert(chosen, num_experts)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return _Spread.apply(run(_Spread.apply(x, order, places, chosen.shape[1]), offsets), places, order, 1)


def mix_experts(x: Tensor, chosen: Tensor, weights: Tensor, num_experts: int, run: Experts) -> Tensor:
    """For each token, the weighted sum of its visits."""
    visits = visit_experts(x, chosen, num_experts, run).unflatten(0, chosen.shape)
    return (visits * weights.where((chosen >= 0) & (chosen < num_experts), 0).unsqueeze(-1)).sum(1)
