"""Takes a model's tensors from transformers, one at a time, while the model is still on the meta device.

A weight that arrives quantized, or that is to be quantized, replaces its module there and then.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ..._core.checkpoints import copy_mapped
from ..._models.intake import LEAVE_DENSE, Intake
from ..._models.recipe import Recipe
from . import _ties
from ._conversions import StandIn, expert_stackers
from ._host import describe
from ._internals import core_model_loading
from ._stacking import stacking_in_place


@dataclasses.dataclass
class Opened:
    """A checkpoint that nybble has read. If it is mapped, `release` takes its pages out of memory."""

    tensors: dict[str, Any]
    release: Callable[[], None] | None = None
    inputs: dict[str, Any] = dataclasses.field(default_factory=dict)  # From `inputs_of`.


class Loader(core_model_loading.ConversionOps):  # type: ignore[misc]
    """The last conversion of every tensor of one model.

    `source` is a quantized checkpoint, or the recipe by which to quantize one. `skip` is for the former.
    `stored` has the checkpoint's tensors in either case.
    """

    def __init__(self, model: Any, stored: dict[str, Any], source: Opened | Recipe, skip: list[str]) -> None:
        self.copies = _ties.follow_checkpoint(model, stored)
        self.opened = source if isinstance(source, Opened) else Opened({})
        self.recipe = source if isinstance(source, Recipe) else None
        self.model = model
        self.intake = Intake(model, describe(model), self.recipe or skip)
        self.expected, self.slots = self.intake.expected, self.intake.slots
        self.conversions: list[Any] = []
        self.stackers: list[Any] = []
        self.errors: list[str] = []
        self.mismatched: list[tuple[str, torch.Size, torch.Size]] = []

    def with_stackers(self, conversions: list[Any]) -> list[Any]:
        self.stackers = expert_stackers(conversions, self.slots)
        self.conversions = [*conversions, *self.stackers]
        return self.conversions

    @functools.cached_property
    def bytes_per_weight(self) -> dict[str, float]:
        """Of each parameter that will be packed, from which transformers works out a device map."""
        if self.recipe is not None:
            return {name: group.bytes_per_weight for name, group in self.intake.group_of.items()}
        renamings, converters = (
            [each for each in self.conversions if isinstance(each, kind)]
            for kind in (core_model_loading.WeightRenaming, core_model_loading.WeightConverter)
        )
        sizes = {}
        for key, value in self.opened.tensors.items():
            if isinstance(value, StandIn):
                name, _ = core_model_loading.rename_source_key(
                    key, renamings, converters, self.model.base_model_prefix, self.expected
                )
                sizes[name] = value.weight.nbytes / max(math.prod(value.shape), 1)
        return {name: size for name, size in sizes.items() if self.intake.keeps_packed(name)}

    def run(self, load: Callable[..., Any], model: Any, state: Any, files: Any, settings: Any) -> Any:
        """Calls `load`, which is transformers' `_load_pretrained_model`, and checks what it did."""
        self.intake.device_map = settings.device_map or {}
        self.intake.offload_folder = settings.disk_offload_folder
        if "disk" in self.intake.device_map.values():
            if settings.disk_offload_folder is None:
                raise ValueError("`device_map` puts part of the model on the disk; give an `offload_folder`")
            # Or transformers would run those tensors from the checkpoint, where some of them are codes.
            files = None if state else files
        state = state and {name: value for name, value in state.items() if name not in self.copies}
        settings = dataclasses.replace(settings, dtype_plan=self._types(settings))
        with stacking_in_place((settings.weight_mapping or []) if self.recipe else []):
            result = load(model, state, files, settings)
        info, on_disk = result
        # transformers would raise an error of its own that names no cause.
        for name, trace in info.conversion_errors.items():
            causes = re.findall(r"^ValueError: (.*)", trace, re.MULTILINE)
            self.errors += [f"{name}: {cause}; {LEAVE_DENSE}" for cause in causes[-1:] if self.recipe is None]
        if not settings.ignore_mismatched_sizes:
            self.errors += [
                f"{name} has shape {list(given)}, but the model needs {list(needed)}"
                for name, given, needed in self.mismatched
            ]
        if self.errors:
            raise ValueError(self.errors[0])
        info.mismatched_keys.update(self.mismatched)
        self.intake.complete(info.missing_keys)
        info.missing_keys -= self.intake.installed.keys()
        for name, modules in self.intake.installed.items():
            # An embedding's buffers, such as its scale, are yet to be filled.
            for module in () if self.slots[name].looks_up_rows else modules:
                module._is_hf_initialized = True
        _ties.set_aside(model)
        for target, source in model.all_tied_weights_keys.items():
            if on_disk and source in on_disk:
                on_disk.setdefault(target, on_disk[source])
        self._check_nothing_is_stranded(model, state or {}, info.missing_keys)
        # Saving must not undo them, which would cut up dense stacks too. The dialect cuts the quantized ones.
        ours = {id(stacker) for stacker in self.stackers}
        model._weight_conversions = [each for each in model._weight_conversions if id(each) not in ours]
        return result

    def _types(self, settings: Any) -> dict[str, torch.dtype]:
        """By pattern, the type of each tensor that is not of the model's type, such as a table of integers.

        transformers casts whatever it hands to a quantizer to the model's type, unless this plan has it.
        """
        plan = dict(settings.dtype_plan or {})
        planned = [pattern.replace("*", ".*") for pattern in plan]
        for name, value in self.expected.items():
            if value.dtype != settings.dtype and not any(re.search(pattern, name) for pattern in planned):
                plan[f"^{re.escape(name)}$"] = value.dtype
        return plan

    def _check_nothing_is_stranded(self, model: Any, state: dict[str, Any], missing: set[str]) -> None:
        """Where a model and its checkpoint name layers differently, transformers draws them at random."""
        unused = [name for name, value in state.items() if isinstance(value, StandIn) and not value.is_taken]
        for name in sorted(missing & self.expected.keys()) if unused else ():
            is_tied = name in model.all_tied_weights_keys
            if not is_tied and not _native.reason_to_keep(name, self.expected[name].shape):
                raise ValueError(
                    f"the model has no place for {min(unused)}, and the checkpoint has no {name}; "
                    f"give the `model_class` that it was made for, {LEAVE_DENSE}"
                )

    def convert(self, input_dict: dict[str, Any], missing_keys: set[str], **_: Any) -> dict[str, Any]:
        """Returns the tensors that stay dense."""
        dense: dict[str, Tensor] = {}
        for name, values in input_dict.items():
            missing_keys.discard(name)
            value = values[0] if isinstance(values, list) else values
            take = self._take_quantized if isinstance(value, StandIn) else self._take_dense
            try:
                dense |= take(name, value)
            except ValueError as error:
                self.errors.append(str(error))
        if release := self.opened.release:
            # A tensor that needed no cast and no move is still a view of its file.
            dense = {name: copy_mapped(x, release) if x.is_cpu else x for name, x in dense.items()}
            release()
        return dense

    def _fits(self, name: str, shape: Any, needed: Any) -> bool:
        """With a quantizer at work, transformers checks no shape."""
        if tuple(shape) != tuple(needed):
            self.mismatched.append((name, torch.Size(shape), torch.Size(needed)))
        return tuple(shape) == tuple(needed)

    def _take_dense(self, name: str, value: Tensor) -> dict[str, Tensor]:
        if not self._fits(name, value.shape, self.expected.get(name, value).shape):
            return {}
        if name not in self.intake.group_of:
            return {name: value}
        self.intake.take_dense(name, value)
        return {}

    def _take_quantized(self, name: str, value: StandIn) -> dict[str, Tensor]:
        if not self.intake.keeps_packed(name):
            return self._take_dense(name, self.intake.decoded(name, value.weight))
        *experts, rows, cols = self.slots[name].shape
        if experts and rows != cols and list(value.shape) == [*experts, cols, rows]:
            raise ValueError(f"{name} was quantized along its outputs, not its inputs; {LEAVE_DENSE}")
        if self._fits(name, value.shape, self.slots[name].shape):
            self.intake.take_quantized(name, value.weight)
        return {}

    def finish(self, activations: str | None) -> None:
        """transformers has skipped the modules that `run` marked, even if the checkpoint lacks a bias."""
        self.intake.finish(activations)
        for modules in self.intake.installed.values():
            for bias in modules[0].parameters(recurse=False):
                if not getattr(bias, "_is_hf_initialized", False):
                    torch.nn.init.zeros_(bias)
