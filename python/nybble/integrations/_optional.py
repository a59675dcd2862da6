"""Installs the integration with peft if that is present, whether or not the program has imported it yet."""

import importlib.util


def prepare_for_adapters() -> None:
    """Call this whenever a model gains packed layers. It does nothing without peft, or the second time."""
    if importlib.util.find_spec("peft") is not None:
        from . import peft

        peft.install()
