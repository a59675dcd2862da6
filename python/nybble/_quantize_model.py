"""Quantizes a model in memory, and tells the libraries that it came from."""

import itertools
import logging
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from ._models import hosts
from ._models.choice import choose_groups, with_usual_groups
from ._models.footprint import footprint
from ._models.quantize import install, largest_magnitudes, quantize_group
from ._models.slots import find_slots, slot_of
from .integrations._hosts import register_hosts
from .integrations._optional import prepare_for_adapters
from .nn import _pop_weight

Model = TypeVar("Model", bound=torch.nn.Module)


def pack_like_state_dict(model: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`: packs the layers that are dense in `model`, but packed in `state`.

    So a state dict loads even if it was made with another `skip`, or by a release that chose other layers.
    """
    for name in [name for name, _ in model.named_parameters()]:
        key = prefix + (name if name.endswith(".weight") else f"{name}.weight")
        slot = slot_of(model, name) if f"{key}.settings" in state else None
        if slot is not None:
            weight: Any = _pop_weight(key, dict(state))
            install(model, name, slot, weight.to(model.get_parameter(name).device))


pack_like_state_dict.__module__ = "nybble"  # Pickles name the function where it will stay.


def quantize_model(model: Model, format: str, *, skip: str | Iterable[str] = (), **options: Any) -> Model:
    """Packs the weights of a model's linear layers and experts, in place, and returns the model.

    It chooses the layers that `nybble quantize` does. Embeddings, output heads, routers, image and audio
    encoders, shared weights and those that the model's code reads stay dense; `footprint` lists them.
    If a weight holds NaN or infinity, the error names it and the model is unchanged.

    Args:
        skip: More to leave dense. A pattern, which may hold `*`, matches whole parts of a name: "layers.1"
            matches "model.layers.1.mlp.up_proj", and nothing in layer 10. Layers that engines fuse with a
            skipped one stay dense too.
        options: Passed to `quantize`. The default `scale_rule` is the format's most accurate one.
    """
    if any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        raise ValueError(
            "quantize_model: the model has peft's adapters; merge them first, or add them afterwards"
        )
    patterns = [skip] if isinstance(skip, str) else list(skip)
    register_hosts()
    facts = hosts.describe(model)
    slots = find_slots(model, facts)
    options = with_usual_groups(slots, facts, format, options)
    groups = choose_groups(model, slots, facts, format, patterns, options)
    if not groups:
        raise ValueError(
            "quantize_model: no dense layer is left to quantize; for one layer, use nybble.nn.Linear"
        )
    for name in itertools.chain(*groups):
        if (dtype := slots[name].dtype) not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"quantize_model: {name} is {dtype}; use float32, float16 or bfloat16")
        owner = model.get_submodule(name.rpartition(".")[0])
        if model.get_parameter(name).is_meta and hasattr(owner, "_hf_hook"):
            raise ValueError(
                f"quantize_model: {name} is offloaded; load the model with a NybbleConfig instead"
            )
        largest_magnitudes(name, model.get_parameter(name))  # Refuses NaN before anything has changed.
    for group in groups:
        dense = {name: slots[name].orient(model.get_parameter(name)) for name in group}
        for name, weight in quantize_group(dense, format, options).items():
            install(model, name, slots[name], weight)
    model.register_load_state_dict_pre_hook(pack_like_state_dict)
    prepare_for_adapters()
    hosts.announce(model, format, patterns, options)
    logging.getLogger("nybble").info("%s", footprint(model))
    return model
