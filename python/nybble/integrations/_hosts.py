"""Installs the integrations of the libraries that models come from, and that with peft."""

import importlib
import importlib.metadata
import importlib.util
import sys

_OLDEST_DIFFUSERS = (0, 44)

_is_enabled = False


def _is_installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def _can_serve_diffusers() -> bool:
    """An older one is left alone. It may be a leftover that no longer even imports."""
    installed = next(iter(importlib.metadata.distributions(name="diffusers")), None)
    if installed is None or not _is_installed("transformers"):  # Its integration rests on that one's.
        return False
    return tuple(map(int, installed.version.split(".")[:2])) >= _OLDEST_DIFFUSERS


def _install(library: str) -> None:
    importlib.import_module(f"{__package__}.{library}").install()


def register_hosts() -> None:
    """Call this before looking at a model. A library that has built one is already imported."""
    has_diffusers = sys.modules.get("diffusers") is not None and _can_serve_diffusers()
    if has_diffusers or sys.modules.get("transformers.modeling_utils") is not None:
        _install("transformers")
    if has_diffusers:
        _install("diffusers")


def prepare_for_adapters() -> None:
    """Call this whenever a model gains packed layers. The program may import peft only afterwards."""
    if _is_installed("peft"):
        _install("peft")


def enable() -> None:
    """From now on, the loaders of transformers and diffusers run every dialect that `load` reads, packed.

    So does whatever calls them, such as `pipeline`, peft, TRL, lm-eval and sentence-transformers. Any other
    checkpoint loads as it did before.
    """
    global _is_enabled
    _install("transformers")
    if _can_serve_diffusers():
        _install("diffusers")
    _is_enabled = True


def is_enabled() -> bool:
    return _is_enabled
