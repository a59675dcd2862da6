"""Token embeddings and output heads, which are packed only on request, and may share one weight."""

import collections
import types
from typing import Any

import torch

from .._core.stored import StoredWeight
from .._core.tied import TiedWeight
from ..nn import embedding_class
from .hosts import Facts
from .slots import Slot, read_by_code, slot_of


def find_tables(model: torch.nn.Module, facts: Facts | None) -> dict[str, dict[str, Slot]]:
    """For each name of a table that the model can run packed: all of that table's names, with their slots."""
    names_of = collections.defaultdict(set)
    for name, value in model.named_parameters(remove_duplicate=False):
        names_of[id(value)].add(name)
    sharing = {name: names for names in names_of.values() for name in names}
    # While a model is loading, tied weights are still apart. Any that are apart later have been untied.
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        if target in sharing and model.get_parameter(target).is_meta:
            names = sharing[target] | sharing.get(source, set())
            sharing |= dict.fromkeys(names, names)
    tables: dict[str, dict[str, Slot]] = {}
    read = read_by_code(model)
    for known in (facts.embedding, facts.head) if facts else ():
        slots: dict[str, Any] = {name: slot_of(model, name) for name in sorted(sharing.get(known, ()))}
        if all(slots.values()) and not slots.keys() & read:
            tables |= dict.fromkeys(slots, slots)
    return tables


def is_tied_to_head(table: dict[str, Slot]) -> bool:
    """Whether it is both looked up and multiplied by."""
    return {slot.looks_up_rows for slot in table.values()} == {True, False}


def _change_class(module: Any, kind: type) -> None:
    """In place, so that it keeps its hooks, its buffers and every place that it has in the model."""
    module.__class__ = kind
    if hasattr(module, "_old_forward"):  # accelerate's wrapper calls this.
        module._old_forward = types.MethodType(module.__class__.forward, module)


def pack_embedding(module: Any, weight: StoredWeight | TiedWeight) -> None:
    del module.weight
    _change_class(module, embedding_class(module.__class__))
    module.bias = None
    module.weight = weight


def unpack_embedding(module: Any, weight: torch.nn.Parameter) -> None:
    del module.weight, module.bias
    _change_class(module, module.dense_class)
    module.weight = weight
