"""Quantizes a model in memory, and tells the libraries that it came from."""

import logging
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from ._models.footprint import footprint
from ._models.quantize import check_experts, finite_range, fused_groups, install, quantize_group
from ._models.slots import choose_slots

Model = TypeVar("Model", bound=torch.nn.Module)


def quantize_model(model: Model, format: str, *, skip: str | Iterable[str] = (), **options: Any) -> Model:
    """Packs the weights of a model's linear layers and experts, in place, and returns the model.

    Embeddings, output heads, routers, image and audio encoders and shared weights stay dense; `footprint`
    lists them. If a weight holds NaN or infinity, the error names it and the model is unchanged.

    Args:
        skip: More to leave dense. A pattern, which may hold `*`, matches whole parts of a name: "layers.1"
            matches "model.layers.1.mlp.up_proj", and nothing in layer 10.
        options: Passed to `quantize`.
    """
    if any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        raise ValueError(
            "quantize_model: the model has peft's adapters; merge them first, or add them afterwards"
        )
    patterns = [skip] if isinstance(skip, str) else list(skip)
    slots = choose_slots(model, patterns)
    if not slots:
        raise ValueError(
            "quantize_model: no dense layer is left to quantize; for one layer, use nybble.nn.Linear"
        )
    check_experts(model, slots)
    for name, slot in slots.items():
        if slot.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"quantize_model: {name} is {slot.dtype}; use float32, float16 or bfloat16")
        finite_range(name, model.get_parameter(name))
    for group in fused_groups(slots):
        dense = {name: slots[name].orient(model.get_parameter(name)) for name in group}
        for name, weight in quantize_group(dense, format, options).items():
            install(model, name, slots[name], weight)
    if "peft" in sys.modules:
        from .integrations import peft

        peft.install()
    if "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel):
        from .integrations.transformers import _loading

        _loading.mark_quantized(model, _loading.NybbleConfig(format, skip=patterns, **options))
    logging.getLogger("nybble").info("%s", footprint(model))
    return model
