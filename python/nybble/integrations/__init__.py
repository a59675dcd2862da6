"""Support for other libraries. Each module needs the library that it is named after."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Imports an integration on first use, since its library may be absent."""
    if name in ("diffusers", "peft", "transformers"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
