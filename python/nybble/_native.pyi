from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ._tensors import BlockSize, QuantizedTensor

_Fields: TypeAlias = dict[str, Any]  # QuantizedTensor's keyword arguments

class Packed: ...

class Layout:
    def assemble(self, storage: Tensor, /) -> Packed: ...

def layout(outline: QuantizedTensor, tiling: bytes, /) -> Layout: ...
def pack(q: QuantizedTensor, /) -> tuple[Tensor, _Fields, bytes]: ...
def unpack(w: Packed, /) -> _Fields: ...
def quantize(
    x: Tensor,
    up: Tensor | None,
    global_scale: Tensor | None,
    format: str,
    block_size: BlockSize | Sequence[int] | None,
    scale_rule: str,
    global_scale_divides: bool,
    double_quant: bool,
    scale_layout: str,
    out: QuantizedTensor | None,
    /,
) -> _Fields: ...
def outline(
    shape: Sequence[int],
    dtype: torch.dtype,
    global_scale: Tensor | None,
    format: str,
    block_size: BlockSize | Sequence[int] | None,
    scale_rule: str,
    global_scale_divides: bool,
    double_quant: bool,
    scale_layout: str,
    /,
) -> _Fields: ...
def dequantize(q: QuantizedTensor, dtype: torch.dtype, out: Tensor | None, /) -> Tensor: ...
def dequantize_packed(w: Packed, dtype: torch.dtype, out: Tensor | None, /) -> Tensor: ...
def linear(
    x: Tensor,
    w: Packed,
    offsets: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    /,
) -> Tensor: ...
def linear_quantized(
    x: QuantizedTensor,
    w: Packed,
    offsets: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    /,
) -> Tensor: ...
def set_overrides(kernel: str, split_k: int, serial_launches: bool, /) -> None: ...
def devices() -> list[tuple[str, list[str]]]: ...
def version() -> str: ...
