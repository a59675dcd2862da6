"""Wraps other libraries' functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .._models.footprint import footprint
from ..nn import _lists_only


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of a function or a method of any kind go to `wrapper`, with the original as one more argument."""
    member = inspect.getattr_static(owner, name)
    original = getattr(member, "__func__", member)
    wrapped = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    setattr(owner, name, wrapped if member is original else type(member)(wrapped))


def without_copying(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps code that takes a whole model's state dict, but needs nothing of its packed weights but names.

    Their parts are then on the meta device. Otherwise they would be a copy of the model, in the CPU's memory.
    """
    token = _lists_only.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _lists_only.reset(token)


def get_memory_footprint(original: Callable[..., int], model: Any, *args: Any, **kwargs: Any) -> int:
    """Wraps the method that transformers and diffusers both have, which misses packed weights."""
    return original(model, *args, **kwargs) + sum(footprint(model).packed.values())
