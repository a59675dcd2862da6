"""Lets code that knows only dense layers look over a model that has packed ones."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..nn import _PackedModule


class Outlines:
    """For a while, each layer's `weight` is a tensor without memory, which moves and state dicts pass by.

    That matters to accelerate too, which takes state dicts only for their keys. Each would copy the model.
    """

    def __init__(self) -> None:
        self._weights: dict[torch.nn.Module, Any] = {}

    def show(self, layer: Any) -> None:
        weight = self._weights.setdefault(layer, layer.weight)
        vars(layer)["weight"] = torch.empty(tuple(weight.shape), dtype=weight.dtype, device="meta")

    def weight_of(self, layer: torch.nn.Module) -> Any:
        return self._weights[layer]

    def restore(self) -> None:
        for layer, weight in self._weights.items():
            vars(layer)["weight"] = weight
        self._weights.clear()


@contextlib.contextmanager
def showing_outlines(model: torch.nn.Module) -> Iterator[None]:
    outlines = Outlines()
    for layer in model.modules():
        if isinstance(layer, _PackedModule) and not isinstance(layer.weight, torch.Tensor):
            outlines.show(layer)
    try:
        yield
    finally:
        outlines.restore()
