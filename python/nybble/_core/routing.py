"""A block of experts, step by step: for autograd, and for steps that `expert_block` does not have."""

from collections.abc import Callable

import torch
from torch import Tensor


def sort_by_expert(choices: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the flattened `choices`, and the experts' offsets. It never waits for a device.

    An index that names no expert goes last, where `grouped_linear` gives zeros.
    """
    chosen, order = choices.flatten().where(choices.flatten() >= 0, num_experts).sort(stable=True)
    numbers = torch.arange(num_experts, dtype=chosen.dtype, device=chosen.device)
    return order, torch.searchsorted(chosen, numbers, right=True)


def mix_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, num_experts: int, run: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """For each token, the weighted sum of `run(rows, offsets)` of its row, over its experts."""
    order, offsets = sort_by_expert(chosen, num_experts)
    visits = run(x[order // chosen.shape[1]], offsets)[order.argsort()].unflatten(0, chosen.shape)
    return (visits * weights.where((chosen >= 0) & (chosen < num_experts), 0).unsqueeze(-1)).sum(1)
