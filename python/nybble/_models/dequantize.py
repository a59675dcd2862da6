"""Puts dense weights into a model in place of its packed ones."""

from collections.abc import Iterable
from typing import Any

import torch

from .._core.ops import dequantize
from ..nn import Embedding, GroupedLinear
from . import experts
from .offload import is_offloaded
from .quantize import take_over
from .tables import unpack_embedding


def dense_like(old: Any, weight: torch.Tensor) -> torch.nn.Module:
    """Of the kind that `old` replaced. It took over that one's attributes, and only GPT-2's has `nf`."""
    layer: Any
    with torch.device("meta"):
        if hasattr(old, "nf"):
            from transformers.pytorch_utils import Conv1D

            layer, weight = Conv1D(old.out_features, old.in_features), weight.T.contiguous()
        else:
            layer = torch.nn.Linear(old.in_features, old.out_features)
    layer.weight, layer.bias = torch.nn.Parameter(weight), old.bias
    take_over(old, layer)
    return layer.train(old.training)


def dequantize_layers(model: torch.nn.Module, paths: Iterable[str], dtype: torch.dtype | None = None) -> None:
    """The packed layers at `paths` become dense and trainable. By default each keeps its type."""
    layers: dict[str, Any] = {path: model.get_submodule(path) for path in paths}
    lacks_parameters = any(value.is_meta for value in model.parameters())
    for path, layer in layers.items():
        if lacks_parameters or is_offloaded(layer):
            raise ValueError(f"cannot dequantize {path}: the model is offloaded; load it onto one device")
    dense: dict[int, Any] = {}  # By layer, for one that is used twice.
    for path in list(layers):
        layer = layers.pop(path)  # So that each packed weight is freed in turn.
        if isinstance(layer.weight, torch.Tensor):
            continue
        values = dequantize(layer.weight, dtype or layer.weight.dtype)
        owner, _, name = path.rpartition(".")
        if isinstance(layer, Embedding):
            unpack_embedding(layer, torch.nn.Parameter(values))
        elif isinstance(layer, GroupedLinear):
            experts.restore(model.get_submodule(owner), name, values)
        else:
            model.set_submodule(path, dense.setdefault(id(layer), dense_like(layer, values)))
