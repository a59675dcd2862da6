"""Chooses the layers to quantize, by the command's rules and what the model's modules add to them."""

import collections
import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import _native
from .._core.ops import quantize
from .._core.tensors import rows_and_columns
from .hosts import Facts
from .recipe import Group, Recipe
from .slots import Slot

_NO_SLOT = "nybble cannot run its module"


def _matches_any(patterns: list[str], names: Iterable[str]) -> bool:
    return any(_native.matches(pattern, name) for name in names for pattern in patterns)


def _check_patterns(model: torch.nn.Module, skip: list[str]) -> None:
    names = [name for name, _ in (*model.named_parameters(), *model.named_modules())]
    for pattern in skip:
        if not _matches_any([pattern], names):
            raise ValueError(f"`skip` has {pattern!r}, which matches nothing in the model")


def reached_by_skip(
    model: torch.nn.Module,
    slots: dict[str, Slot],
    tables: dict[str, dict[str, Slot]],
    facts: Facts | None,
    skip: list[str],
) -> set[str]:
    """The weights that a pattern matches, with those that are fused with them or tied to them."""
    _check_patterns(model, skip)
    candidates = [(name, slot.shape, "") for name, slot in slots.items()]
    usual, skipping = (
        _native.choose_layers(candidates, facts.config if facts else "{}", each) for each in ([], skip)
    )
    fused = {name for name, before, after in zip(slots, usual, skipping, strict=True) if before != after}
    return fused | {name for name in slots if _matches_any(skip, tables.get(name, [name]))}


def _with_usual_groups(
    slots: dict[str, Slot], config: str, format: str, options: dict[str, Any]
) -> dict[str, Any]:
    """`options`, with the group size that the command would choose, unless they have a `block_size`."""
    size = _native.usual_group_size(format, [(name, slot.shape) for name, slot in slots.items()], config)
    return options | {"block_size": size} if size and options.get("block_size") is None else options


def _objector(format: str, options: dict[str, Any], facts: Facts | None) -> Callable[[tuple[int, ...]], str]:
    """A function that says why a weight of some shape must stay dense. Empty if it need not."""
    layout = {name: value for name, value in options.items() if name != "global_scale"}

    @functools.cache
    def objection(shape: tuple[int, ...]) -> str:
        sample = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        return _native.objection(quantize(sample, format, **layout), facts.model_type if facts else "")

    # A model that could go into a checkpoint keeps dense what the checkpoint could not hold. Any other model,
    # or one in a format that no checkpoint has, is saved as a state dict, which holds any weight.
    block_length = max(rows_and_columns(options.get("block_size"))[1], 1)
    suits_checkpoints = facts is not None and not objection((2, 4096, math.lcm(4096, block_length)))
    return objection if suits_checkpoints else lambda _: ""


def _choose_tables(tables: dict[str, dict[str, Slot]], facts: Facts | None, recipe: Recipe) -> dict[str, str]:
    """The format of each name of the embeddings and the head that `recipe` asks for."""
    chosen: dict[str, str] = {}
    for argument, format, name in (
        ("embeddings", recipe.embeddings, facts.embedding if facts else ""),
        ("head", recipe.head, facts.head if facts else ""),
    ):
        if format is None:
            continue
        if name not in tables:
            cause = f"the model's code needs {name} dense" if name else "the model declares none"
            raise ValueError(f"`{argument}` is {format!r}, but {cause}; leave that argument out")
        if chosen.get(name, format) != format:
            raise ValueError(f"`embeddings` is {chosen[name]!r} and `head` is {format!r}, but they are tied")
        if not _matches_any(recipe.skip, tables[name]):
            chosen |= dict.fromkeys(tables[name], format)
    return chosen


def choose_groups(
    model: torch.nn.Module,
    slots: dict[str, Slot],
    tables: dict[str, dict[str, Slot]],
    facts: Facts | None,
    recipe: Recipe,
) -> list[Group]:
    """The parameters to quantize. Each name of a table is a group of its own."""
    _check_patterns(model, recipe.skip)
    config = facts.config if facts else "{}"
    shapes = {name: tuple(value.shape) for name, value in model.named_parameters()}
    shapes |= {name: slot.shape for name, slot in slots.items()}
    patterns = list(recipe.format_for.items())
    formats = _native.choose_formats(list(shapes.items()), config, recipe.format, patterns, recipe.skip)
    format_of, table_formats = dict(zip(shapes, formats, strict=True)), _choose_tables(tables, facts, recipe)
    used = {*formats, *table_formats.values()}
    options = {each: _with_usual_groups(slots, config, each, recipe.options_of(each)) for each in used}
    objectors = {each: _objector(each, options[each], facts) for each in used}

    def obstacle(name: str) -> str:
        if name not in slots:
            return _NO_SLOT
        if facts is not None and name in facts.dense:
            return "its library needs it dense"
        return objectors[format_of[name]](slots[name].shape)

    for name, format in table_formats.items():
        if objection := objectors[format](tables[name][name].shape):
            raise ValueError(f"{name} cannot be {format}: {objection}")
    candidates = [(name, shape, obstacle(name)) for name, shape in shapes.items()]
    verdicts = _native.choose_layers(candidates, config, recipe.skip)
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
    layers = [Group(names, format_of[names[0]], options[format_of[names[0]]]) for names in groups.values()]
    return layers + [Group([name], format, options[format]) for name, format in table_formats.items()]
