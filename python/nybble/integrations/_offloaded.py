"""Lets peft add and load adapters while a device map keeps part of a packed model on the CPU or the disk.

Left alone, peft would put an adapter where its layer's weight lies, not where the layer runs. To load one it
would take accelerate's hooks off and place the whole model anew, from its parameters alone.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._models.footprint import packed_weights
from .._models.offload import running_device

_HOOK_MEMBERS = ("_hf_hook", "_old_forward", "forward")


@contextlib.contextmanager
def _without(module: torch.nn.Module, *names: str) -> Iterator[None]:
    hidden = {name: vars(module).pop(name) for name in names if name in vars(module)}
    try:
        yield
    finally:
        vars(module).update(hidden)


@contextlib.contextmanager
def _fetched(module: Any) -> Iterator[None]:
    """An offloaded module as a plain one on the CPU, which peft can read, copy and load."""
    hook, outlines = module._hf_hook, dict(module.named_parameters(recurse=False))
    # accelerate reads from the disk straight to the device that runs the module.
    stored = {name: hook.weights_map[name].to("cpu", outline.dtype) for name, outline in outlines.items()}
    for name, outline in outlines.items():
        module._parameters[name] = torch.nn.Parameter(stored[name].clone(), outline.requires_grad)
    with _without(module, *_HOOK_MEMBERS):
        try:
            yield
        finally:
            values = {name: module._parameters[name].detach().cpu() for name in outlines}
            for name, outline in outlines.items():
                module._parameters[name] = outline.requires_grad_(module._parameters[name].requires_grad)
            if not all(torch.equal(x, stored[name].to(x.dtype)) for name, x in values.items()):
                # An adapter brought them along, as it may a bias.
                hook.weights_map = collections.ChainMap(values, hook.weights_map)


@contextlib.contextmanager
def within_reach(model: torch.nn.Module) -> Iterator[None]:
    """Meanwhile peft sees no offloading. Afterwards, whatever it has added lies where the model runs."""
    placed: Any = next((each for each in model.modules() if vars(each).get("hf_device_map")), None)
    places = set() if placed is None else set(map(str, placed.hf_device_map.values()))
    if places.isdisjoint(("cpu", "disk")) or not packed_weights(model):
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(_without(placed, "hf_device_map"))
        for module in model.modules():
            if getattr(vars(module).get("_hf_hook"), "offload", False):
                stack.enter_context(_fetched(module))
        yield
    # What was offloaded is on the meta device again, so only peft's tensors can be on the CPU.
    for parameter in model.parameters():
        if parameter.is_cpu:
            parameter.data = parameter.data.to(running_device(placed.hf_device_map))


def add_or_load(original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps a method of peft's that is called on a model, or else given one first."""
    model: Any = (*args, kwargs.get("model"))[0] if isinstance(owner, type) else owner
    with within_reach(model):
        return original(owner, *args, **kwargs)
