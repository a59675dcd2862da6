"""Finds the parameters of a model that packed weights can replace."""

import collections
import dataclasses
import fnmatch
from typing import Any

import torch
from torch import Tensor

from .. import _native
from . import code, experts
from .hosts import Facts


@dataclasses.dataclass(frozen=True)
class Slot:
    """A parameter that a packed weight can replace."""

    transposed: bool  # Whether the model holds it as [..., in, out].
    shape: tuple[int, ...]  # [..., out, in]
    dtype: torch.dtype
    looks_up_rows: bool = False  # As an embedding does.

    def orient(self, weight: Tensor) -> Tensor:
        return weight.mT if self.transposed else weight


def _transposed_by_name(module: Any) -> dict[str, bool]:
    if hasattr(module, "weight") and "forward" in vars(module) and not hasattr(module, "_hf_hook"):
        return {}  # Other code than accelerate has replaced its `forward`, which may now do anything.
    if isinstance(module, torch.nn.Linear):
        is_plain = type(module) is torch.nn.Linear or code.only_multiplies(module)
        return {"weight": False} if is_plain else {}
    if isinstance(module, torch.nn.Embedding):
        return {"weight": False} if code.only_looks_up(module) else {}
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return {"weight": True}
    return experts.transposed_by_name(module)


def _shared(model: torch.nn.Module) -> set[str]:
    parameters = list(model.named_parameters(remove_duplicate=False))
    uses = collections.Counter(id(value) for _, value in parameters)
    tied = getattr(model, "all_tied_weights_keys", {})  # While a model is loading, they are still apart.
    return {*tied, *tied.values(), *(name for name, value in parameters if uses[id(value)] > 1)}


def read_by_code(model: torch.nn.Module) -> set[str]:
    """The parameters whose values a module's code reads."""
    names: set[str] = set()
    for path, module in model.named_modules():
        kind: type = type(module)
        if any(True for _ in module.children()):
            for pattern in code.weights_read_by(kind):
                read = (
                    fnmatch.filter(dict(module.named_parameters()), pattern) if "*" in pattern else [pattern]
                )
                names.update(f"{path}.{name}".lstrip(".") for name in read)
    return names


def slot_of(model: torch.nn.Module, name: str) -> Slot | None:
    """Whether the parameter's own module can run it packed."""
    path, _, key = name.rpartition(".")
    value = model.get_parameter(name)
    if not path or value.ndim != (2 if key == "weight" else 3):
        return None
    module = model.get_submodule(path)
    transposed = _transposed_by_name(module).get(key)
    if transposed is None:
        return None
    shape = tuple((value.mT if transposed else value).shape)
    return Slot(transposed, shape, value.dtype, looks_up_rows=isinstance(module, torch.nn.Embedding))


def find_slots(model: torch.nn.Module, facts: Facts | None) -> dict[str, Slot]:
    """By name, the linear layers and experts that the whole model can run packed."""
    dense = _shared(model) | read_by_code(model)
    patterns = _native.read_directly(facts.config) if facts else []
    return {
        name: slot
        for name, _ in model.named_parameters()
        if (slot := slot_of(model, name)) is not None
        and not slot.looks_up_rows
        and name not in dense
        and not any(_native.matches(pattern, name) for pattern in patterns)
    }
