"""Installs the integrations whose libraries are present, whether or not the program has imported them yet."""

import importlib.util
import sys


def prepare_for_adapters() -> None:
    """Call this whenever a model gains packed layers. It does nothing without peft, or the second time."""
    if importlib.util.find_spec("peft") is not None:
        from . import peft

        peft.install()


def register_hosts() -> None:
    """Call this before looking at a model. A library that has built one is already imported."""
    if sys.modules.get("transformers.modeling_utils") is not None:
        from . import transformers

        transformers.install()
