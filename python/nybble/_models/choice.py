"""Chooses the layers to quantize, by the command's rules and what the model's modules add to them."""

import collections
import functools
import math
import warnings
from typing import Any

import torch

from .. import _native
from .._core.ops import quantize
from .._core.tensors import rows_and_columns
from .hosts import Facts
from .slots import Slot

_NO_SLOT = "nybble cannot run its module"


def _check_patterns(model: torch.nn.Module, skip: list[str]) -> None:
    names = [name for name, _ in (*model.named_parameters(), *model.named_modules())]
    for pattern in skip:
        if not any(_native.matches(pattern, name) for name in names):
            raise ValueError(f"`skip` has {pattern!r}, which matches nothing in the model")


def with_usual_groups(
    slots: dict[str, Slot], facts: Facts | None, format: str, options: dict[str, Any]
) -> dict[str, Any]:
    """`options`, with the group size that the command would choose, unless they have a `block_size`."""
    shapes = [(name, slot.shape) for name, slot in slots.items()]
    size = _native.usual_group_size(format, shapes, facts.config if facts else "{}")
    return options | {"block_size": size} if size and options.get("block_size") is None else options


def choose_groups(
    model: torch.nn.Module,
    slots: dict[str, Slot],
    facts: Facts | None,
    format: str,
    skip: list[str],
    options: dict[str, Any],
) -> list[list[str]]:
    """The names of the parameters to quantize, in the groups that engines fuse."""
    _check_patterns(model, skip)
    layout = {name: value for name, value in options.items() if name != "global_scale"}

    @functools.cache
    def objection(shape: tuple[int, ...]) -> str:
        sample = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        return _native.objection(quantize(sample, format, **layout), facts.model_type if facts else "")

    # A model that could go into a checkpoint keeps dense what the checkpoint could not hold. Any other model,
    # or one in a format that no checkpoint has, is saved as a state dict, which holds any weight.
    block_length = max(rows_and_columns(options.get("block_size"))[1], 1)
    suits_checkpoints = facts is not None and not objection((2, 4096, math.lcm(4096, block_length)))

    def obstacle(name: str) -> str:
        if name not in slots:
            return _NO_SLOT
        if facts is not None and name in facts.dense:
            return "its library needs it dense"
        return objection(slots[name].shape) if suits_checkpoints else ""

    shapes = {name: tuple(value.shape) for name, value in model.named_parameters()}
    shapes |= {name: slot.shape for name, slot in slots.items()}
    candidates = [(name, shape, obstacle(name)) for name, shape in shapes.items()]
    verdicts = _native.choose_layers(candidates, facts.config if facts else "{}", skip)
    groups, stacks = collections.defaultdict(list), []
    for name, (reason, group) in zip(shapes, verdicts, strict=True):
        if not reason:
            groups[group].append(name)
        elif reason == _NO_SLOT and len(shapes[name]) == 3:
            stacks.append(name)
    if stacks:  # They are most of the model.
        warnings.warn(
            f"{stacks[0]} and {len(stacks) - 1} more stay dense: nybble cannot run their module", stacklevel=3
        )
    return list(groups.values())
