"""Opens pickles that name private objects, as those of the first release do.

A pickle finds each class and function by module and name, so the modules that held them stay importable, with
nothing else in them. Today's pickles name only public objects, so this table need not grow.
"""

import functools
import pkgutil
import sys
import types
from typing import Any

# By old module, then by old name: where the object is now.
_MOVED = {
    "nybble._experts": {
        "_run_llama4": "nybble.experts:run_llama4",
        "_run_routed": "nybble.experts:run_routed",
    },
    "nybble._models": {"Footprint": "nybble:Footprint"},
    "nybble._peft": {
        "LoraA": "nybble.integrations.peft:LoraA",
        "LoraLinear": "nybble.integrations.peft:LoraLinear",
    },
    "nybble._transformers": {
        "_AsStored": "nybble.integrations.transformers:AsStoredConfig",
        "_Quantizer": "nybble.integrations.transformers:Quantizer",
    },
}


def _find(module: str, name: str) -> Any:
    if name not in _MOVED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_MOVED[module][name])


def install() -> None:
    """Registers the old modules. Each imports an object's new home only when a pickle asks for it."""
    for name in _MOVED:
        module = sys.modules.setdefault(name, types.ModuleType(name))  # `_models` is still a package.
        vars(module)["__getattr__"] = functools.partial(_find, name)
