"""Tied weights that are packed. transformers can tie only parameters, so nybble keeps track of these."""

from typing import Any

import torch
from transformers import PreTrainedModel

from ..._core.ops import dequantize
from ..._core.tensors import as_bytes, parts_of, settings_of
from ..._models.footprint import packed_weights
from ._conversions import StandIn

_PIECE_ROWS = 256


def _models_in(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, PreTrainedModel)]


def packed_ties(model: torch.nn.Module) -> dict[str, str]:
    """By a weight's name, that of the weight that it was tied to."""
    return getattr(model, "_packed_ties", {})


def tied_names(model: torch.nn.Module) -> set[str]:
    """Both ends of each of `packed_ties`."""
    return {*packed_ties(model), *packed_ties(model).values()}


def _have_same_values(first: Any, second: Any) -> bool:
    """Of two tensors in a checkpoint. Neither is decoded whole, and neither stays in memory."""
    first, second = (each[...] if isinstance(each, StandIn) else each for each in (first, second))

    def piece(stored: Any, begin: int) -> torch.Tensor:
        rows = stored[begin : min(begin + _PIECE_ROWS, stored.shape[0])]
        return dequantize(rows.weight, torch.float32) if isinstance(rows, StandIn) else rows.float()

    return tuple(first.shape) == tuple(second.shape) and all(
        torch.equal(piece(first, row), piece(second, row)) for row in range(0, first.shape[0], _PIECE_ROWS)
    )


def follow_checkpoint(model: Any, stored: dict[str, Any]) -> set[str]:
    """Settles the ties of which both ends are stored. Returns the names that only repeat another.

    T5's code ties a head that Flan-T5's files hold apart, and Qwen3's files repeat one that is tied.
    transformers compares them after loading, when they would already be packed.
    """
    copies = set()
    for target, source in list(model.all_tied_weights_keys.items()):
        if not (target.endswith(".weight") and {target, source} <= stored.keys()):
            continue
        if _have_same_values(stored[target], stored[source]):
            copies.add(target)
        else:
            del model.all_tied_weights_keys[target]
            model._tied_weights_keys = dict(model.all_tied_weights_keys)
    return copies


def set_aside(model: torch.nn.Module) -> None:
    """Hides from transformers the ties of which either end is packed."""
    for each in _models_in(model):
        packed = {f"{path}.weight" for path in packed_weights(each, remove_duplicate=False)}
        ties = getattr(each, "all_tied_weights_keys", {})
        if ours := {target: source for target, source in ties.items() if {target, source} & packed}:
            each._packed_ties = packed_ties(each) | ours
            each.all_tied_weights_keys = {target: ties[target] for target in ties if target not in ours}
            each._tied_weights_keys = dict(each.all_tied_weights_keys)


def restore(model: torch.nn.Module) -> None:
    """Once the weights are dense again. Those that have come to differ stay apart."""
    for each in _models_in(model):
        for target, source in vars(each).pop("_packed_ties", {}).items():
            if torch.equal(each.get_parameter(target), each.get_parameter(source)):
                each.get_submodule(target.removesuffix(".weight")).weight = each.get_parameter(source)
                each.all_tied_weights_keys[target] = each._tied_weights_keys[target] = source


def without_copies(model: torch.nn.Module, packed: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint holds a tied weight once."""

    def is_copy(name: str) -> bool:
        source = packed.get(packed_ties(model).get(name, ""))
        if source is None or settings_of(source) != settings_of(packed[name]):
            return False
        ours, theirs = parts_of(packed[name]), parts_of(source)
        return ours.keys() == theirs.keys() and all(
            torch.equal(as_bytes(ours[part]).flatten(), as_bytes(theirs[part]).flatten()) for part in ours
        )

    return {name: weight for name, weight in packed.items() if not is_copy(name)}
