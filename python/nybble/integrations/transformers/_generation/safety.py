"""Whether a graph does all that a model's step would. It repeats the kernels, and none of the Python."""

import contextlib
import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ...._core.stored import StoredWeight
from ...._core.tensors import PackedWeight
from ...._core.torch_internals import (
    DispatchMode,
    count_dispatch_modes,
    global_hook_tables,
    hooks_around,
    is_compiled_in_place,
)
from ...._models.offload import is_offloaded
from .._blocks.plans import BY_CLASS, only_records_outputs
from .._blocks.reading import TRANSFORMERS, comes_from, functions_used

# Their modules keep no record of a call, except in attributes, where `Watch` sees it.
_KNOWN_PACKAGES = {*TRANSFORMERS, "torch", "peft", "nybble", *sys.stdlib_module_names}


class Unfit(Exception):
    """Says why a step cannot come from a graph."""


def check_model(model: Any) -> None:
    if not model._can_compile_fullgraph or model.config.is_encoder_decoder:
        raise Unfit(f"{type(model).__name__} does not take a cache of fixed size")
    if (attention := attention_of(model)) not in ("sdpa", "eager"):
        raise Unfit(f"its attention is {attention}")
    if not comes_from(AttentionInterface()["sdpa"], _KNOWN_PACKAGES):
        raise Unfit("other code has been registered as sdpa")
    if count_dispatch_modes() or torch.compiler.is_compiling():
        raise Unfit("its operations are being traced")
    if any(type(each) not in (Tensor, torch.nn.Parameter) for each in model.parameters()):
        raise Unfit("it has parameters of another library's class")
    is_known = functools.cache(lambda function: comes_from(function, _KNOWN_PACKAGES))
    uses_known = functools.cache(lambda kind: all(map(is_known, {kind.forward, *functions_used(kind)})))
    for path, module in model.named_modules():
        forward = vars(module).get("forward", type(module).forward)
        function = forward.func if isinstance(forward, functools.partial) else forward
        kind: Any = type(module)
        plan = BY_CLASS.get(kind)
        if not is_known(function) or not uses_known(kind) or (plan and not uses_known(plan.kind)):
            raise Unfit(f"{path or 'the model'} runs code that is not transformers' own")
        if is_compiled_in_place(module) or not all(map(only_records_outputs, hooks_around(module))):
            raise Unfit(f"{path or 'the model'} has a hook, or is compiled")
        if is_offloaded(module):
            raise Unfit(f"{path} is offloaded")  # Each call packs its weight, which waits for the stream.


def attention_of(model: Any) -> str:
    return model.config.get_text_config(decoder=True)._attn_implementation


class Watch:
    """Notices any change in a model but that of a tensor's values, which a graph would see as well.

    It keeps alive all that the model held, so a graph that has become stale still reads valid memory.
    """

    def __init__(self, model: Any) -> None:
        owners = [*model.modules(), model.config, model.config.get_text_config(decoder=True)]
        weights = (vars(each).get("weight") for each in model.modules())
        owners += [each for each in weights if isinstance(each, PackedWeight | StoredWeight)]
        members = [value for each in owners for value in vars(each).values()]
        tables = [*map(vars, owners), *(each for each in members if isinstance(each, dict))]
        self._containers: list[Any] = [each.values() for each in (*tables, *global_hook_tables()) if each]
        self._containers += [each for each in members if isinstance(each, list)]
        self._empty = [each for each in (*tables, *global_hook_tables()) if not each]
        self._contents = list(self._current_contents())
        self._tensors = [*model.parameters(), *model.buffers()]
        self._memory = [each.detach() for each in self._tensors]  # `Module.to` swaps a parameter's memory.
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def _current_contents(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._containers)

    def check(self) -> None:
        contents = list(self._current_contents())
        is_same = len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))
        if not is_same or any(self._empty) or list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            raise Unfit("the model changed while it was generating")


class OnDeviceOnly(DispatchMode):
    """Refuses an operation that involves the host, before a capture can meet it and spoil the stream."""

    _INDEXING = ("aten::index.Tensor", "aten::index_put", "aten::index_put_")
    _WAITING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def _involves_host(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        name, tensors = operation.name(), [each for each in args if isinstance(each, Tensor)]
        if name in self._INDEXING:  # By a mask, it has to count the hits.
            indices = [each for each in args[1] if each is not None]
            return any(each.dtype == torch.bool or each.device != self._device for each in indices)
        if name == "aten::lift_fresh":  # The result of `torch.tensor`
            return tensors[0].device == self._device
        if name in ("aten::_to_copy", "aten::copy_"):
            return len({*(each.device for each in tensors), kwargs.get("device") or tensors[0].device}) > 1
        if operation.namespace not in ("aten", "prim", "nybble") or "grouped_mm" in name:  # They may, unseen.
            return True
        is_elsewhere = any(each.device != self._device and each.numel() > 1 for each in tensors)
        return is_elsewhere or any(tag in operation.tags for tag in self._WAITING)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # In inference mode, an operation arrives here before it is cut into its parts.
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if self._involves_host(operation, args, kwargs):
            raise Unfit(f"its step needs the host for {operation.name()}")
        return operation(*args, **kwargs)


# For each model, the structure with which it was last captured. Inspecting makes a step five times as long.
_captured_as: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def inspection(model: Any) -> Iterator[contextlib.AbstractContextManager[Any]]:
    """Around the making of a graph. Gives `OnDeviceOnly`, unless the model has passed that as it is now."""
    structure = [model.device, model.dtype, attention_of(model), *map(type, model.modules())]
    has_passed = _captured_as.pop(model, None) == structure
    yield contextlib.nullcontext() if has_passed else OnDeviceOnly(model.device)
    _captured_as[model] = structure


class NumbersMadeOnDevice(torch.overrides.TorchFunctionMode):
    """`torch.tensor(0.0, device=...)`, in the masks of eager attention, would copy from the host."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tensor and len(args) == 1 and isinstance(args[0], int | float):
            function, args = torch.full, ((), args[0])
        return function(*args, **(kwargs or {}))
