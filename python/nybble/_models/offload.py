"""Takes a model's packed weights off their device, for the tools that do so with its parameters."""

import os
from typing import Any

import torch

from .._core.stored import StoredWeight, as_table, store
from .._core.tensors import PackedWeight, unpack
from .._core.tied import TiedWeight
from ..nn import Embedding, _PackedModule


def running_device(device_map: dict[str, Any]) -> Any:
    """Where the layers run that a device map puts on the CPU or the disk."""
    return next((place for place in device_map.values() if str(place) not in ("cpu", "disk")), "cpu")


def is_offloaded(layer: torch.nn.Module) -> bool:
    """Whether each call fetches and packs its weight. An embedding holds that form wherever it lies."""
    return isinstance(vars(layer).get("weight"), StoredWeight) and not isinstance(layer, Embedding)


def _stored(packed: PackedWeight, folder: str | os.PathLike[str] | None) -> StoredWeight:
    q = unpack(packed).to("cpu")
    weight = store(as_table(q) if isinstance(packed, TiedWeight) else q, folder)
    weight.dtype = packed.dtype
    return weight


def offload(model: torch.nn.Module, folder: str | os.PathLike[str] | None = None) -> None:
    """To the CPU's memory, or to the disk under `folder`. Each call of a layer then fetches its weight.

    Moving the model to a GPU packs the weights there again.
    """
    tied: dict[TiedWeight, StoredWeight] = {}
    for layer in model.modules():
        if isinstance(layer, _PackedModule) and isinstance(layer.weight, TiedWeight):
            if layer.weight not in tied:
                tied[layer.weight] = _stored(layer.weight, folder)
            layer.weight = tied[layer.weight]
        elif isinstance(layer, _PackedModule) and isinstance(layer.weight, PackedWeight):
            layer.weight = _stored(layer.weight, folder)
        elif isinstance(layer, _PackedModule) and not isinstance(layer.weight, torch.Tensor):
            layer.weight.become(layer.weight.to("cpu"))
