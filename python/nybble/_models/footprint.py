"""Lists a model's packed weights, and the bytes that they and its parameters take."""

import collections
import dataclasses
from typing import Any

import torch

from ..nn import _PackedModule


def packed_weights(model: torch.nn.Module, remove_duplicate: bool = True) -> dict[str, Any]:
    """By the path of the module that holds each. A module that is used twice has two paths."""
    modules = model.named_modules(remove_duplicate=remove_duplicate)
    weights = {path: module.weight for path, module in modules if isinstance(module, _PackedModule)}
    first = {id(weight): path for path, weight in reversed(weights.items())}  # A table may be shared.
    return {path: w for path, w in weights.items() if not remove_duplicate or first[id(w)] == path}


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The bytes that a model's weights take. Print it for a summary.

    Attributes:
        packed: Of each packed weight, by its module's name.
        dense: Of each parameter.
    """

    __module__ = "nybble"  # Pickles name the class where it will stay.

    packed: dict[str, int]
    dense: dict[str, int]

    @property
    def nbytes(self) -> int:
        return sum(self.packed.values()) + sum(self.dense.values())

    def __str__(self) -> str:
        sizes = collections.Counter[str]()
        for name, size in self.dense.items():
            sizes["dense   " + ".".join("*" if part.isdigit() else part for part in name.split("."))] += size
        rows = [(f"packed  {len(self.packed)} weights", sum(self.packed.values())), *sizes.most_common()]
        total = max(self.nbytes, 1)
        return "\n".join(f"{size / 2**20:10.1f} MiB {size / total:6.1%}  {label}" for label, size in rows)


def footprint(model: torch.nn.Module) -> Footprint:
    """Lists what is packed and what is not. `model.parameters()` does not include packed weights."""
    weights = packed_weights(model)  # That of a `Linear4bit` is a dense parameter until it is first moved.
    return Footprint(
        packed={path: w.nbytes for path, w in weights.items() if not isinstance(w, torch.nn.Parameter)},
        dense={name: value.numel() * value.itemsize for name, value in model.named_parameters()},
    )
