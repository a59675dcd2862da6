"""Installs the integrations of the libraries that a model may have been built with."""

import sys


def register_hosts() -> None:
    """Call this before looking at a model. A library that has built one is already imported."""
    if sys.modules.get("transformers.modeling_utils") is not None:
        from . import transformers

        transformers.install()
