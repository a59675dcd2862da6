"""Other libraries' functions, with their signatures and results, for code that moves to nybble."""

from . import bitsandbytes, fbgemm

__all__ = ["bitsandbytes", "fbgemm"]
