"""Makes and multiplies 4- and 8-bit weights at memory speed."""

from . import _native
from ._ops import dequantize, grouped_linear, linear, quantize, silu_mul_quantize
from ._tensors import PackedWeight, QuantizedTensor, pack, unpack

__version__ = _native.version()

__all__ = [
    "PackedWeight",
    "QuantizedTensor",
    "dequantize",
    "grouped_linear",
    "linear",
    "pack",
    "quantize",
    "silu_mul_quantize",
    "unpack",
]
