"""bitsandbytes' 4-bit and blockwise functions and layers. Codes and states pass between the libraries."""

from ._functional import (
    QuantState,
    dequantize_4bit,
    dequantize_blockwise,
    gemv_4bit,
    matmul_4bit,
    quantize_4bit,
    quantize_blockwise,
)
from ._layers import Linear4bit, Params4bit
from ._layers import Packed4bit as Packed4bit  # Pickles of a layer name it.

__all__ = [
    "Linear4bit",
    "Params4bit",
    "QuantState",
    "dequantize_4bit",
    "dequantize_blockwise",
    "gemv_4bit",
    "matmul_4bit",
    "quantize_4bit",
    "quantize_blockwise",
]
