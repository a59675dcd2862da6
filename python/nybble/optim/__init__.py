"""`torch.optim` optimizers whose state takes a byte for each moment of each element."""

from ._optimizers import Adam8bit, AdamW8bit, Lion8bit

__all__ = ["Adam8bit", "AdamW8bit", "Lion8bit"]
