"""Quantizes a model in memory, and tells the libraries that it came from."""

import copy
import logging
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch

from ._accuracy.calibration import Calibration, calibrate_groups
from ._core.formats import FORMATS
from ._core.tensors import Device, QuantizedTensor, check_type
from ._models import hosts
from ._models.activations import permit_rounding
from ._models.choice import choose_groups
from ._models.footprint import footprint
from ._models.quantize import install, install_shared, largest_magnitudes, quantize_group
from ._models.recipe import Group, Recipe
from ._models.slots import Slot, find_slots, slot_of
from ._models.tables import find_tables
from .integrations._hosts import prepare_for_adapters, register_hosts
from .nn import _pop_weight

Model = TypeVar("Model", bound=torch.nn.Module)


def pack_like_state_dict(model: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`: packs the layers that are dense in `model`, but packed in `state`.

    So a state dict loads even if it was made with another `skip`, or by a release that chose other layers.
    """
    for name in [name for name, _ in model.named_parameters(remove_duplicate=False)]:
        key = prefix + (name if name.endswith(".weight") else f"{name}.weight")
        if f"{key}.settings" not in state:
            continue
        # Its layer may have been packed just now, under another name.
        is_dense = name in dict(model.named_parameters(remove_duplicate=False))
        if is_dense and (slot := slot_of(model, name)) is not None:
            weight: Any = _pop_weight(key, dict(state))
            install(model, name, slot, weight.to(model.get_parameter(name).device))


pack_like_state_dict.__module__ = "nybble"  # Pickles name the function where it will stay.


def _writer(model: Any, device: Device | None) -> Any:
    """A model to write text. For one in the CPU's memory that is an 8-bit copy, as in the command."""
    if not all(each.is_cpu for each in model.parameters()):
        return model
    lent = {id(each): torch.nn.Parameter(each.detach(), False) for each in model.parameters()}
    twin = quantize_model(copy.deepcopy(model, lent), "int8")
    place = torch.device("cpu" if device is None else device)
    return torch.nn.Module.to(twin, place, torch.float32 if place.type == "cpu" else None)


def _calibrated(
    model: Any, slots: dict[str, Slot], groups: list[Group], settings: Calibration
) -> dict[str, QuantizedTensor]:
    results = calibrate_groups(model, slots, groups, settings, lambda: _writer(model, settings.device))
    wanted = [name for group in groups if FORMATS[group.format].code_bits == 4 for name in group.names]
    if missed := [name for name in wanted if name not in results]:
        warnings.warn(
            f"the text did not reach {len(missed)} layers, such as {missed[0]}, so they are rounded as usual",
            stacklevel=3,
        )
    return {name: each.weight for name, each in results.items()}


def quantize_model(
    model: Model,
    format: str,
    *,
    skip: str | Iterable[str] = (),
    format_for: Mapping[str, str] | None = None,
    embeddings: str | None = None,
    head: str | None = None,
    calibrate: bool | Calibration = False,
    activations: str | None = None,
    **options: Any,
) -> Model:
    """Packs the weights of a model's linear layers and experts, in place, and returns the model.

    It chooses the layers that `nybble quantize` does. Embeddings, output heads, routers, image and audio
    encoders, shared weights and those that the model's code reads stay dense; `footprint` lists them.
    If a weight holds NaN or infinity, the error names it and the model is unchanged.

    Args:
        skip: More to leave dense. A pattern, which may hold `*`, matches whole parts of a name: "layers.1"
            matches "model.layers.1.mlp.up_proj", and nothing in layer 10. Layers that engines fuse with a
            skipped one stay dense too.
        format_for: Other formats, by a pattern of layers, such as {"down_proj": "fp8"}. The last match wins.
        embeddings: A format for the token embeddings, and for a head that is tied to them.
        head: Likewise for the output head.
        calibrate: Whether to round 4-bit layers with knowledge of their inputs, which is slower and more
            accurate. With True the model writes text to run on. A `Calibration` can name a file instead.
        activations: "fp8" or "int8" permits the layers, but for the head, to round them; see `linear`.
        options: Passed to `quantize`, for the weights in `format`. The default `scale_rule` is the format's
            most accurate one.
    """
    if any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        raise ValueError(
            "quantize_model: the model has peft's adapters; merge them first, or add them afterwards"
        )
    check_type("quantize_model", "calibrate", calibrate, bool | Calibration, "pass True, or a Calibration")
    if calibrate and "scale_rule" in options:
        raise ValueError("quantize_model: calibration chooses the scales; leave out `scale_rule`")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    recipe = Recipe(format, patterns, dict(format_for or {}), embeddings, head, options, activations)
    register_hosts()
    facts = hosts.describe(model)
    slots, tables = find_slots(model, facts), find_tables(model, facts)
    groups = choose_groups(model, slots, tables, facts, recipe)
    slots |= {name: table[name] for name, table in tables.items()}
    if not groups:
        raise ValueError(
            "quantize_model: no dense layer is left to quantize; for one layer, use nybble.nn.Linear"
        )
    for name in (name for group in groups for name in group.names):
        if (dtype := slots[name].dtype) not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"quantize_model: {name} is {dtype}; use float32, float16 or bfloat16")
        owner = model.get_submodule(name.rpartition(".")[0])
        if model.get_parameter(name).is_meta and hasattr(owner, "_hf_hook"):
            raise ValueError(
                f"quantize_model: {name} is offloaded; load the model with a NybbleConfig instead"
            )
        largest_magnitudes(name, model.get_parameter(name))  # Refuses NaN before anything has changed.
    calibrated: dict[str, QuantizedTensor] = {}
    if calibrate:
        layers = [group for group in groups if group.names[0] not in tables]
        calibrated = _calibrated(model, slots, layers, Calibration() if calibrate is True else calibrate)
    packed: set[str] = set()
    for group in groups:
        if packed.isdisjoint(group.names):  # A table is packed under all of its names at once.
            dense = {name: slots[name].orient(model.get_parameter(name)) for name in group.names}
            weights = {name: calibrated.pop(name) for name in group.names if name in calibrated}
            if len(weights) < len(dense):
                weights = quantize_group(dense, group.format, group.options) | weights
            for name, weight in weights.items():
                sharers = tables.get(name, {name: slots[name]})
                install_shared(model, sharers, weight)
                packed.update(sharers)
    permit_rounding(model, packed - tables.keys(), activations)
    model.register_load_state_dict_pre_hook(pack_like_state_dict)
    prepare_for_adapters()
    hosts.announce(model, recipe)
    logging.getLogger("nybble").info("%s", footprint(model))
    return model
