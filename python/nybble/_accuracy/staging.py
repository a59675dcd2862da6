"""Runs a model on a device that holds only one of its blocks at a time."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def _tensors(module: torch.nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


@contextlib.contextmanager
def _moved(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """On a CPU they also become float32: most CPUs multiply 16-bit floats several times more slowly."""
    kept = [(tensor, tensor.data) for tensor in tensors]
    try:
        for tensor, data in kept:
            widens = device.type == "cpu" and data.dtype in (torch.float16, torch.bfloat16)
            tensor.data = data.to(device, torch.float32 if widens else None)
        yield
    finally:
        for tensor, data in kept:
            tensor.data = data


def whole(module: torch.nn.Module, device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, all of `module` is on `device`."""
    return _moved(_tensors(module), device)


def _blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The members of the outermost lists, of those that can be called."""
    if isinstance(module, torch.nn.ModuleList):
        is_callable = [type(each).forward is not torch.nn.Module.forward for each in module]
        if all(is_callable):
            return list(module)
    return [block for child in module.children() for block in _blocks(child)]


@contextlib.contextmanager
def block_by_block(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Meanwhile, each block is on `device` while it runs, and the rest of the model stays there."""
    blocks = _blocks(model)
    in_blocks = {id(tensor) for block in blocks for tensor in _tensors(block)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_moved((t for t in _tensors(model) if id(t) not in in_blocks), device))
        running = stack.enter_context(contextlib.ExitStack())

        def arrive(block: torch.nn.Module, _: Any) -> None:
            running.enter_context(whole(block, device))

        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(arrive, prepend=True))
            stack.enter_context(block.register_forward_hook(lambda *_: running.close()))
        yield
