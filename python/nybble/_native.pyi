from collections.abc import Sequence
from os import PathLike
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ._core.tensors import BlockSize, QuantizedTensor

_Fields: TypeAlias = dict[str, Any]  # QuantizedTensor's keyword arguments

class Packed: ...

class Layout:
    def assemble(self, storage: Tensor, /) -> Packed: ...

def layout(outline: QuantizedTensor, tiling: bytes, /) -> Layout: ...
def check(operation: str, argument: str, q: QuantizedTensor, /) -> _Fields: ...
def pack(q: QuantizedTensor, /) -> tuple[Tensor, _Fields, bytes]: ...
def unpack(w: Packed, /) -> _Fields: ...
def slice(q: QuantizedTensor, axis: int, begin: int, end: int, /) -> _Fields: ...
def select(q: QuantizedTensor, index: int, /) -> _Fields: ...
def concatenate(pieces: list[QuantizedTensor], axis: int, /) -> _Fields: ...
def stack(pieces: list[QuantizedTensor], /) -> _Fields: ...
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
def gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    split_k: int,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    /,
) -> Tensor: ...
def load(path: str | PathLike[str], /) -> dict[str, Tensor | _Fields]: ...
def store(
    quantized: dict[str, QuantizedTensor], dense: dict[str, Tensor], config: str, /
) -> tuple[dict[str, Tensor], str]: ...
def matches(pattern: str, name: str, /) -> bool: ...
def fused_group(name: str, /) -> str: ...
def input_scale_name(name: str, q: QuantizedTensor, /) -> str: ...
def reason_to_keep(name: str, shape: Sequence[int], /) -> str: ...
def set_overrides(kernel: str, split_k: int, serial_launches: bool, /) -> None: ...
def devices() -> list[tuple[str, list[str]]]: ...
def version() -> str: ...
