"""Brings a router's choices into the order that `grouped_linear` takes."""

import torch
from torch import Tensor


def sort_by_expert(choices: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the flattened `choices`, and the experts' offsets. It never waits for a device."""
    chosen, order = choices.flatten().sort(stable=True)
    numbers = torch.arange(num_experts, dtype=chosen.dtype, device=chosen.device)
    return order, torch.searchsorted(chosen, numbers, right=True)
