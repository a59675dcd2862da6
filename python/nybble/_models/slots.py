"""Finds the parameters of a model that packed weights can replace."""

import collections
import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from . import experts


@dataclasses.dataclass(frozen=True)
class Slot:
    """A parameter that a packed weight can replace."""

    transposed: bool  # Whether the model holds it as [..., in, out].
    shape: tuple[int, ...]  # [..., out, in]
    dtype: torch.dtype

    def orient(self, weight: Tensor) -> Tensor:
        return weight.mT if self.transposed else weight


def _transposed_by_name(module: Any) -> dict[str, bool]:
    # A subclass may do more than multiply, so only the classes themselves will do.
    if type(module) is torch.nn.Linear:
        return {"weight": False}
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return {"weight": True}
    return experts.transposed_by_name(module)


def find_slots(model: torch.nn.Module) -> dict[str, Slot]:
    """By parameter name. A parameter that two modules share has none."""
    uses = collections.Counter(id(value) for _, value in model.named_parameters(remove_duplicate=False))
    tied = getattr(model, "all_tied_weights_keys", {})
    slots = {}
    for path, module in model.named_modules():
        parameters = dict(module.named_parameters(recurse=False))
        for key, transposed in _transposed_by_name(module).items():
            name, value = f"{path}.{key}", parameters.get(key)
            if path and value is not None and uses[id(value)] == 1 and name not in (*tied, *tied.values()):
                slots[name] = Slot(transposed, tuple((value.mT if transposed else value).shape), value.dtype)
    return slots


def choose_slots(model: Any, skip: Iterable[str]) -> dict[str, Slot]:
    """Those that are worth quantizing and that no pattern of `skip` matches."""
    shapes = {name: value.shape for name, value in model.named_parameters()}
    patterns = list(skip)
    for pattern in patterns:
        if not any(_native.matches(pattern, name) for name in (*shapes, *dict(model.named_modules()))):
            raise ValueError(f"`skip` has {pattern!r}, which matches nothing in the model")
    patterns += getattr(model, "_keep_in_fp32_modules", None) or []
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    wanted = [
        name
        for name, shape in shapes.items()
        if not _native.reason_to_keep(name, shape)
        and not any(_native.matches(pattern, name) for pattern in patterns)
        and model.get_submodule(name.rpartition(".")[0]) is not head
    ]
    slots = find_slots(model)
    if stacks := [name for name in wanted if name not in slots and len(shapes[name]) == 3]:
        warnings.warn(
            f"{stacks[0]} and {len(stacks) - 1} more stay dense: nybble cannot run their module", stacklevel=3
        )
    return {name: slots[name] for name in wanted if name in slots}
