"""Makes `generate` replay a CUDA graph for each token, inside transformers' own loop."""

from .loop import sample

__all__ = ["sample"]
