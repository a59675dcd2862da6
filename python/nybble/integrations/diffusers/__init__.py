"""Loading, saving and offloading diffusers' models. Pickles of such a model name the class here."""

from ._patches import install
from ._quantizer import Quantizer

__all__ = ["Quantizer", "install"]
