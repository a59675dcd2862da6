"""Stacks a dense checkpoint's experts in half of the memory that transformers takes for it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core.checkpoints import trim_heap
from ._internals import core_model_loading as loading


class _StackAndJoin(loading.ConversionOps):  # type: ignore[misc]
    """Puts each expert's gate above its up, and lets the pieces go as it fills the stack."""

    def convert(
        self,
        input_dict: dict[str, list[Tensor]],
        source_patterns: list[str],
        target_patterns: list[str],
        **_: Any,
    ) -> dict[str, Tensor]:
        sides = [input_dict.pop(pattern) for pattern in source_patterns if pattern in input_dict]
        is_even = all(x.shape == side[0].shape for side in sides for x in side)
        if not is_even or len({len(side) for side in sides}) > 1:
            raise ValueError("the checkpoint's experts are incomplete, or differ in shape")
        first = torch.cat([side[0] for side in sides])
        stack = first.new_empty(len(sides[0]), *first.shape)
        for expert in stack:
            expert.copy_(torch.cat([side.pop(0) for side in sides]))
            trim_heap()
        return {target_patterns[0]: stack}


@contextlib.contextmanager
def stacking_in_place(conversions: list[Any]) -> Iterator[None]:
    """Around loading. Saving needs the conversions as they were, to undo them."""
    usual = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
    replaced = [
        (each, each.operations)
        for each in conversions
        if [(type(step), getattr(step, "dim", None)) for step in getattr(each, "operations", ())] == usual
    ]
    for each, _ in replaced:
        each.operations = [_StackAndJoin()]
    try:
        yield
    finally:
        for each, steps in replaced:
            each.operations = steps
