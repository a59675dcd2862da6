"""Takes a model's tensors from transformers, one at a time, while the model is still on the meta device.

A weight that arrives quantized, or that is to be quantized, replaces its module there and then.
"""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ..._core.ops import dequantize
from ..._core.tensors import QuantizedTensor
from ..._models.choice import choose_groups, with_usual_groups
from ..._models.quantize import check_experts, install, quantize_group
from ..._models.slots import find_slots
from ._conversions import StandIn
from ._host import describe
from ._internals import core_model_loading

LEAVE_DENSE = (
    "quantize with `--skip` on these layers, or decode the model with `nybble convert --to bfloat16`"
)


class Loader(core_model_loading.ConversionOps):  # type: ignore[misc]
    """The last conversion of every tensor of one model. `config` says how to quantize, or is None."""

    def __init__(self, model: Any, config: Any) -> None:
        self.config = config
        self.expected = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor)}
        facts = describe(model)
        self.slots = find_slots(model, facts)
        self.groups = []
        if config is not None:
            self.options = with_usual_groups(self.slots, facts, config.format, config.options)
            self.groups = choose_groups(model, self.slots, facts, config.format, config.skip, self.options)
        self.group_of = {name: group for group in self.groups for name in group}
        self.waiting: dict[str, Tensor] = {}  # For the rest of their fused group.
        self.stackers: list[Any] = []
        self.errors: list[str] = []
        self.mismatched: list[tuple[str, torch.Size, torch.Size]] = []
        self.installed: dict[str, list[Any]] = {}

    def run(self, load: Callable[..., Any], model: Any, state: Any, files: Any, settings: Any) -> Any:
        """Calls `load`, which is transformers' `_load_pretrained_model`, and checks what it did."""
        result = load(model, state, files, dataclasses.replace(settings, dtype_plan=self._types(settings)))
        info = result[0]
        # transformers would raise an error of its own that names no cause.
        for name, trace in info.conversion_errors.items():
            causes = re.findall(r"^ValueError: (.*)", trace, re.MULTILINE)
            self.errors += [f"{name}: {cause}; {LEAVE_DENSE}" for cause in causes[-1:] if self.config is None]
        if not settings.ignore_mismatched_sizes:
            self.errors += [
                f"{name} has shape {list(given)}, but the model needs {list(needed)}"
                for name, given, needed in self.mismatched
            ]
        if self.errors:
            raise ValueError(self.errors[0])
        info.mismatched_keys.update(self.mismatched)
        for group in self.groups:  # Those of which the checkpoint lacked a member.
            if names := [name for name in group if name in self.waiting]:
                self._quantize(model, names)
        check_experts(model, self.installed)
        self._check_nothing_is_stranded(model, state or {}, info.missing_keys)
        # Saving must not undo them, which would cut up dense stacks too. The dialect cuts the quantized ones.
        ours = {id(stacker) for stacker in self.stackers}
        model._weight_conversions = [each for each in model._weight_conversions if id(each) not in ours]
        model.initialize_weights = functools.partial(self._draw_missing_weights, model)
        return result

    def _draw_missing_weights(self, model: Any) -> None:
        """transformers draws the missing weights next, with code that may look at any layer's weight.

        For that one call, each packed layer shows it a tensor without memory.
        """
        del model.initialize_weights
        packed = {layer: layer.weight for *_, layer in self.installed.values()}
        for layer, weight in packed.items():
            vars(layer)["weight"] = torch.empty(tuple(weight.shape), device="meta")
        try:
            model.initialize_weights()
        finally:
            for layer, weight in packed.items():
                vars(layer)["weight"] = weight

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

    def convert(
        self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **_: Any
    ) -> dict[str, Any]:
        """Returns the tensors that stay dense."""
        dense: dict[str, Tensor] = {}
        for name, values in input_dict.items():
            missing_keys.discard(name)
            value = values[0] if isinstance(values, list) else values
            take = self._take_quantized if isinstance(value, StandIn) else self._take_dense
            try:
                dense |= take(model, name, value)
            except ValueError as error:
                self.errors.append(str(error))
        return dense

    def _fits(self, name: str, shape: Any, needed: Any) -> bool:
        """With a quantizer at work, transformers checks no shape."""
        if tuple(shape) != tuple(needed):
            self.mismatched.append((name, torch.Size(shape), torch.Size(needed)))
        return tuple(shape) == tuple(needed)

    def _take_dense(self, model: Any, name: str, value: Tensor) -> dict[str, Tensor]:
        if not self._fits(name, value.shape, self.expected.get(name, value).shape):
            return {}
        if name not in self.group_of:
            return {name: value}
        self.waiting[name] = self.slots[name].orient(value)
        if all(member in self.waiting for member in self.group_of[name]):
            self._quantize(model, self.group_of[name])
        return {}

    def _take_quantized(self, model: Any, name: str, value: StandIn) -> dict[str, Tensor]:
        if name not in self.slots:
            return self._take_dense(model, name, self._decoded(model, name, value.weight))
        *experts, rows, cols = self.slots[name].shape
        if experts and rows != cols and list(value.shape) == [*experts, cols, rows]:
            raise ValueError(f"{name} was quantized along its outputs, not its inputs; {LEAVE_DENSE}")
        if self._fits(name, value.shape, self.slots[name].shape):
            self._install(model, name, value.weight)
        return {}

    def _decoded(self, model: Any, name: str, weight: QuantizedTensor) -> Tensor:
        """As the parameter `name` holds it, for a module that cannot run it packed."""
        kind, expected = type(model.get_submodule(name.rpartition(".")[0])).__name__, self.expected[name]
        is_stack = len(weight.shape) == 3
        if is_stack and weight.shape[1] == weight.shape[2]:  # Nothing says whether it is held transposed.
            raise ValueError(f"{name} is quantized, but nybble cannot run {kind}; {LEAVE_DENSE}")
        warnings.warn(f"{name} is dequantized: nybble cannot run its module packed", stacklevel=1)
        dense = dequantize(weight, expected.dtype)
        is_transposed = dense.mT.shape == expected.shape if is_stack else kind == "Conv1D"
        return dense.mT.contiguous() if is_transposed else dense

    def _quantize(self, model: Any, names: list[str]) -> None:
        dense = {name: self.waiting.pop(name) for name in names}
        for name, weight in quantize_group(dense, self.config.format, self.options).items():
            self._install(model, name, weight)

    def _install(self, model: Any, name: str, weight: QuantizedTensor) -> None:
        modules: list[Any] = install(model, name, self.slots[name], weight)
        self.installed[name] = modules
        for module in modules:
            module._is_hf_initialized = True

    def zero_missing_biases(self) -> None:
        """transformers skips the modules that `_install` marked, even if the checkpoint lacks a bias."""
        for modules in self.installed.values():
            for bias in modules[0].parameters(recurse=False):
                if not getattr(bias, "_is_hf_initialized", False):
                    torch.nn.init.zeros_(bias)
