"""What TRL's trainers need of the models that they load. Only the call stack shows that it is they.

Given no `quantization_config`, TRL makes one that dequantizes FP8 and MX weights, because transformers cannot
train through them. nybble can. The same config from a user must be obeyed, and only its maker differs.
"""

import copy
import functools
import inspect
import traceback
import weakref
from typing import Any

from transformers import FineGrainedFP8Config, Mxfp4Config

from ._host import describe

_made_by_trl: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # They cannot be hashed.


def _is_trls(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").startswith("trl.")


def is_trls_default(config: Any) -> bool:
    return id(config) in _made_by_trl


def weights_it_reads(model: Any) -> list[str]:
    """If TRL is loading `model`: the head, by whose values its losses multiply."""
    is_loading = any(_is_trls(frame) for frame, _ in traceback.walk_stack(None))
    facts = describe(model) if is_loading else None
    return [facts.head] if facts and facts.head else []


def _noting_maker(initialize: Any) -> Any:
    @functools.wraps(initialize)
    def noting(config: Any, *args: Any, **kwargs: Any) -> None:
        initialize(config, *args, **kwargs)
        frame: Any = inspect.currentframe()
        if kwargs.get("dequantize") and _is_trls(frame.f_back):
            _made_by_trl[id(config)] = config

    return noting


def _copy_with_maker(config: Any, memo: dict[int, Any]) -> Any:
    """The auto classes pass on a copy of their arguments."""
    twin = object.__new__(type(config))
    vars(twin).update(copy.deepcopy(vars(config), memo))
    if is_trls_default(config):
        _made_by_trl[id(twin)] = twin
    return twin


def install() -> None:
    for kind in (FineGrainedFP8Config, Mxfp4Config):
        kind.__init__ = _noting_maker(kind.__init__)
        kind.__deepcopy__ = _copy_with_maker
