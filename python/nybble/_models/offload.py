"""Takes a model's packed weights off their device, for the tools that do so with its parameters."""

import os

import torch

from .._core.stored import store
from .._core.tensors import PackedWeight, unpack
from ..nn import _PackedModule


def offload(model: torch.nn.Module, folder: str | os.PathLike[str] | None = None) -> None:
    """To the CPU's memory, or to the disk under `folder`. Each call of a layer then fetches its weight.

    Moving the model to a GPU packs the weights there again.
    """
    for layer in model.modules():
        if isinstance(layer, _PackedModule) and isinstance(layer.weight, PackedWeight):
            weight = store(unpack(layer.weight).to("cpu"), folder)
            weight.dtype = layer.weight.dtype
            layer.weight = weight
        elif isinstance(layer, _PackedModule) and not isinstance(layer.weight, torch.Tensor):
            layer.weight.become(layer.weight.to("cpu"))
