import enum
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from ._core.tensors import BlockSize, QuantizedTensor

_Fields: TypeAlias = dict[str, Any]  # QuantizedTensor's keyword arguments
_Result = TypeVar("_Result")

class PackedWeight: ...

class Layout:
    def assemble(self, storage: Tensor, /) -> PackedWeight: ...

class UpdateRule(enum.Enum):
    ADAM = 0
    ADAMW = 1
    LION = 2

class Stepper:
    def __init__(self, rule: UpdateRule, /) -> None: ...
    def step(
        self,
        entries: list[Any],
        lr: float | Tensor,
        beta1: float,
        beta2: float,
        eps: float,
        decay: float,
        seed: int,
        /,
    ) -> None: ...

MOMENT_BLOCK: int
ROW_MULTIPLE: int

def dequantize_rows(w: PackedWeight, matrix: int, begin: int, end: int, dtype: torch.dtype, /) -> Tensor: ...
def look_up_rows(w: PackedWeight, index: Tensor, dtype: torch.dtype, /) -> Tensor: ...
def grouped_input_gradient(gradient: Tensor, w: PackedWeight, offsets: Tensor, /) -> Tensor: ...
def calibrate(
    x: Tensor, like: QuantizedTensor, importance: Tensor, order: Tensor, feedback: Tensor, /
) -> _Fields: ...
def moment_count(rule: UpdateRule, /) -> int: ...
def formats() -> dict[str, dict[str, Any]]: ...
def parts() -> list[str]: ...
def layout(outline: QuantizedTensor, hints: bytes, /) -> Layout: ...
def check(operation: str, argument: str, q: QuantizedTensor, /) -> _Fields: ...
def pack(q: QuantizedTensor, /) -> tuple[Tensor, _Fields, bytes]: ...
def unpack(w: PackedWeight, /) -> _Fields: ...
def slice(q: QuantizedTensor, axis: int, begin: int, end: int, /) -> _Fields: ...
def select(q: QuantizedTensor, index: int, /) -> _Fields: ...
def concatenate(pieces: list[QuantizedTensor], axis: int, /) -> _Fields: ...
def stack(pieces: list[QuantizedTensor], /) -> _Fields: ...
def quantize(
    x: Tensor,
    up: Tensor | None,
    given: Sequence[Tensor | None],
    format: str,
    block_size: BlockSize | Sequence[int] | None,
    scale_rule: str,
    global_scale_divides: bool,
    double_quant: bool,
    scale_layout: str,
    symmetric: bool,
    out: QuantizedTensor | None,
    /,
) -> _Fields: ...
def outline(
    shape: Sequence[int],
    dtype: torch.dtype,
    given: Sequence[Tensor | None],
    format: str,
    block_size: BlockSize | Sequence[int] | None,
    scale_rule: str,
    global_scale_divides: bool,
    double_quant: bool,
    scale_layout: str,
    symmetric: bool,
    /,
) -> _Fields: ...
def dequantize(q: QuantizedTensor, dtype: torch.dtype, out: Tensor | None, /) -> Tensor: ...
def dequantize_packed(w: PackedWeight, dtype: torch.dtype, out: Tensor | None, /) -> Tensor: ...
def linear(
    x: Tensor,
    w: PackedWeight,
    offsets: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    activations: str | None,
    /,
) -> Tensor: ...
def add_and_normalize(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]: ...
def fused_linear(
    x: Tensor,
    weights: Sequence[PackedWeight],
    biases: Sequence[Tensor | None],
    gate: str | None,
    residual: Tensor | None,
    norm: Tensor | None,
    epsilon: float,
    activations: str | None,
    out: Tensor,
    /,
) -> None: ...
def expert_block(
    x: Tensor,
    weights: Sequence[PackedWeight],
    biases: Sequence[Tensor | None],
    gate: str,
    chosen: Tensor,
    shares: Tensor,
    activations: str | None,
    out: Tensor,
    /,
) -> None: ...
def linear_quantized(
    x: QuantizedTensor,
    w: PackedWeight,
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
def load(
    path: str | PathLike[str], mmap: bool, /
) -> dict[str, Tensor | _Fields | tuple[_Fields, Callable[[], _Fields]]]: ...
def load_mapped(path: str | PathLike[str], /) -> tuple[dict[str, Any], Callable[[], None]]: ...
def unsupported_scheme(quantization_config: str, /) -> str: ...
def while_unchanged(files: Sequence[str | PathLike[str]], work: Callable[[], _Result], /) -> _Result: ...
def store(
    quantized: dict[str, QuantizedTensor],
    dense: dict[str, Tensor],
    config: str,
    dialect: str,
    loaded_inputs: dict[str, Any],
    activations: str | None,
    /,
) -> tuple[dict[str, Tensor], str, list[str]]: ...
def check_values(name: str, q: QuantizedTensor, /) -> None: ...
def matches(pattern: str, name: str, /) -> bool: ...
def choose_layers(
    parameters: Sequence[tuple[str, Sequence[int], str]], config: str, skip: Sequence[str], /
) -> list[tuple[str, str]]: ...
def choose_formats(
    parameters: Sequence[tuple[str, Sequence[int]]],
    config: str,
    format: str,
    rules: Sequence[tuple[str, str]],
    skip: Sequence[str],
    /,
) -> list[str]: ...
def usual_group_size(format: str, parameters: Sequence[tuple[str, Sequence[int]]], config: str, /) -> int: ...
def objection(q: QuantizedTensor, model_type: str, /) -> str: ...
def read_directly(config: str, /) -> list[str]: ...
def transposed(names: Sequence[str], config: str, /) -> list[str]: ...
def shared_scales(largest: Sequence[Sequence[float]], divides: bool, /) -> list[float]: ...
def default_scale_rule(format: str, /) -> str: ...
def usual_scale_divides(format: str, /) -> bool: ...
def input_names(name: str, global_scale_divides: bool, /) -> list[str]: ...
def reason_to_keep(name: str, shape: Sequence[int], /) -> str: ...
def set_overrides(kernel: str, split_k: int, serial_launches: bool, /) -> None: ...
def devices() -> list[tuple[str, list[str]]]: ...
def version() -> str: ...
