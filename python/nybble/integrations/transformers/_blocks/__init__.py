"""Runs a model's attention, feed-forward blocks and norms with few kernels between the multiplies."""

from .joined import blank_block, join_blocks

__all__ = ["blank_block", "join_blocks"]
