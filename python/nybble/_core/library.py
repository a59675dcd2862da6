"""The operations as `torch.library` operators, for autograd, tracing and torch.compile.

An operator takes only tensors and constants. A PackedWeight enters as its storage and its layout, and a
QuantizedTensor as what `flatten` returns.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import custom_op

from .. import _native
from .backward import bias_gradient, input_gradient
from .captured import note_use
from .formats import PARTS
from .tensors import (
    PackedWeight,
    QuantizedTensor,
    as_bytes,
    parts_of,
    read_layout,
    rows_and_columns,
    unpacked,
)

Flat = tuple[list[Tensor | None], str, list[int], list[int], bool, str]


def flatten(q: QuantizedTensor) -> Flat:
    parts = [None if getattr(q, name) is None else as_bytes(getattr(q, name)) for name in PARTS]
    block_size = rows_and_columns(q.block_size)
    return parts, q.format, list(q.shape), block_size, q.global_scale_divides, q.scale_layout


def _unflatten(
    parts: Sequence[Any],
    format: str,
    shape: Sequence[int],
    block_size: Sequence[int],
    divides: bool,
    scale_layout: str,
) -> QuantizedTensor:
    return QuantizedTensor(
        format=format,
        shape=shape,
        block_size=(block_size[0], block_size[1]),
        global_scale_divides=divides,
        scale_layout=scale_layout,
        **dict(zip(PARTS, parts, strict=True)),
    )


def assemble(storage: Tensor, layout: str) -> _native.PackedWeight:
    note_use(storage)
    return read_layout(layout).native.assemble(storage)


def _weight_shape(layout: str) -> Sequence[int]:
    return read_layout(layout).outline.shape


# A list of results cannot hold None, so a part that the format lacks is an empty tensor of this type.
ABSENT = torch.bool


class Given(NamedTuple):
    """The options of `quantize` that are tensors."""

    global_scale: Tensor | None = None
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    group_index: Tensor | None = None


@custom_op("nybble::quantize", mutates_args=())
def quantize(
    x: Tensor,
    up: Tensor | None,
    given: Sequence[Tensor | None],
    format: str,
    block_size: Sequence[int],
    scale_rule: str,
    divides: bool,
    double_quant: bool,
    scale_layout: str,
    symmetric: bool,
) -> list[Tensor]:
    options = (scale_rule, divides, double_quant, scale_layout, symmetric)
    fields = _native.quantize(x, up, given, format, block_size, *options, None)
    return [fields[name] if name in fields else x.new_empty(0, dtype=ABSENT) for name in PARTS]


@quantize.register_fake
def _(x: Tensor, up: Tensor | None, given: Sequence[Tensor | None], *options: Any) -> list[Tensor]:
    # Scales that would take the type of `x` keep their own if they are given.
    scales = Given(*given).scales
    dtype = scales.dtype if scales is not None and as_bytes(scales).is_floating_point() else x.dtype
    given = [None if t is None else t.new_empty([int(length) for length in t.shape]) for t in given]
    fields = _native.outline([int(length) for length in x.shape], dtype, given, *options)
    return [
        x.new_empty(fields[name].shape, dtype=fields[name].dtype)
        if name in fields
        else x.new_empty(0, dtype=ABSENT)
        for name in PARTS
    ]


@custom_op("nybble::dequantize", mutates_args=())
def dequantize(
    dtype: torch.dtype,
    parts: Sequence[Tensor | None],
    format: str,
    shape: Sequence[int],
    block_size: Sequence[int],
    divides: bool,
    scale_layout: str,
) -> Tensor:
    return _native.dequantize(
        _unflatten(parts, format, shape, block_size, divides, scale_layout), dtype, None
    )


@dequantize.register_fake
def _(dtype: torch.dtype, parts: Sequence[Tensor], format: str, shape: Sequence[int], *_: Any) -> Tensor:
    return parts[0].new_empty(shape, dtype=dtype)


@custom_op("nybble::dequantize_packed", mutates_args=())
def dequantize_packed(dtype: torch.dtype, storage: Tensor, layout: str) -> Tensor:
    return _native.dequantize_packed(assemble(storage, layout), dtype, None)


@dequantize_packed.register_fake
def _(dtype: torch.dtype, storage: Tensor, layout: str) -> Tensor:
    return storage.new_empty(_weight_shape(layout), dtype=dtype)


@custom_op("nybble::look_up_rows", mutates_args=())
def look_up_rows(dtype: torch.dtype, storage: Tensor, layout: str, index: Tensor) -> Tensor:
    return _native.look_up_rows(assemble(storage, layout), index, dtype)


@look_up_rows.register_fake
def _(dtype: torch.dtype, storage: Tensor, layout: str, index: Tensor) -> Tensor:
    return storage.new_empty((index.shape[0], _weight_shape(layout)[-1]), dtype=dtype)


@custom_op("nybble::unpack", mutates_args=())
def unpack(storage: Tensor, layout: str) -> list[Tensor]:
    """The parts that the weight has, in the order of PARTS."""
    return list(parts_of(unpacked(assemble(storage, layout), read_layout(layout).outline)).values())


@unpack.register_fake
def _(storage: Tensor, layout: str) -> list[Tensor]:
    parts = parts_of(read_layout(layout).outline).values()
    return [storage.new_empty(part.shape, dtype=part.dtype) for part in parts]


@custom_op("nybble::linear", mutates_args=())
def linear(
    storage: Tensor,
    layout: str,
    offsets: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    x: Tensor,
    activations: str | None,
) -> Tensor:
    """With `offsets`, this is grouped_linear."""
    return _native.linear(x, assemble(storage, layout), offsets, bias, None, dtype, activations)


@linear.register_fake
def _(
    storage: Tensor, layout: str, offsets: Any, bias: Any, dtype: torch.dtype, x: Tensor, *_: Any
) -> Tensor:
    return x.new_empty((*x.shape[:-1], _weight_shape(layout)[-2]), dtype=dtype)


@custom_op("nybble::linear_quantized", mutates_args=())
def linear_quantized(
    storage: Tensor,
    layout: str,
    offsets: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    parts: Sequence[Tensor | None],
    format: str,
    shape: Sequence[int],
    block_size: Sequence[int],
    divides: bool,
    scale_layout: str,
) -> Tensor:
    x = _unflatten(parts, format, shape, block_size, divides, scale_layout)
    return _native.linear_quantized(x, assemble(storage, layout), offsets, bias, None, dtype)


@linear_quantized.register_fake
def _(storage: Tensor, layout: str, offsets: Any, bias: Any, dtype: torch.dtype, *x: Any) -> Tensor:
    _, _, shape, *_ = x
    return storage.new_empty((*shape[:-1], _weight_shape(layout)[-2]), dtype=dtype)


@custom_op("nybble::add_and_normalize", mutates_args=())
def add_and_normalize(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The RMS norm of `x + residual`, and that sum. It has no gradient."""
    return _native.add_and_normalize(x, residual, weight, epsilon)


@add_and_normalize.register_fake
def _(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


@custom_op("nybble::gemm", mutates_args=())
def gemm(
    a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor | None, split_k: int, dtype: torch.dtype
) -> Tensor:
    return _native.gemm(a, b, scale_a, scale_b, split_k, None, dtype)


@gemm.register_fake
def _(a: Tensor, b: Tensor, scale_a: Any, scale_b: Any, split_k: int, dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[-1]), dtype=dtype)


# Decoding and multiplying are one operator, so that no compiler keeps the dense weight from the forward pass.
@custom_op("nybble::linear_backward", mutates_args=())
def linear_backward(storage: Tensor, layout: str, grad: Tensor) -> Tensor:
    return input_gradient(assemble(storage, layout), _weight_shape(layout), None, grad)


@custom_op("nybble::grouped_linear_backward", mutates_args=())
def grouped_linear_backward(storage: Tensor, layout: str, grad: Tensor, offsets: Tensor) -> Tensor:
    return input_gradient(assemble(storage, layout), _weight_shape(layout), offsets, grad)


@linear_backward.register_fake
@grouped_linear_backward.register_fake
def _(storage: Tensor, layout: str, grad: Tensor, *_: Any) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], _weight_shape(layout)[-1]))


def _save_for_second(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    storage, ctx.layout, _, *offsets = inputs
    ctx.save_for_backward(storage, *offsets)


def _second_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """The backward pass is linear too, and its own is the forward pass."""
    storage, *offsets = ctx.saved_tensors
    result = linear(storage, ctx.layout, offsets[0] if offsets else None, None, grad.dtype, grad, None)
    return None, None, result, *(None for _ in offsets)


linear_backward.register_autograd(_second_backward, setup_context=_save_for_second)
grouped_linear_backward.register_autograd(_second_backward, setup_context=_save_for_second)


def _recorded_gradient(storage: Tensor, layout: str, offsets: Tensor | None, grad: Tensor) -> Tensor:
    if offsets is None:
        return linear_backward(storage, layout, grad)
    return grouped_linear_backward(storage, layout, grad, offsets)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    storage, ctx.layout, offsets, _, _, x, _ = inputs
    ctx.save_for_backward(storage, offsets)
    ctx.x_dtype = x.dtype


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    storage, offsets = ctx.saved_tensors
    _, _, _, needs_bias, _, needs_x, _ = ctx.needs_input_grad
    grad_x = _recorded_gradient(storage, ctx.layout, offsets, grad.to(ctx.x_dtype)) if needs_x else None
    return None, None, None, bias_gradient(offsets, grad) if needs_bias else None, None, grad_x, None


linear.register_autograd(_backward, setup_context=_save)


class EagerLinear(torch.autograd.Function):
    """`linear` for eager training, where the operator's host time would exceed that of many a kernel."""

    @staticmethod
    def forward(
        ctx: Any,
        w: PackedWeight,
        offsets: Tensor | None,
        bias: Tensor | None,
        dtype: torch.dtype,
        x: Tensor,
        activations: str | None,
    ) -> Tensor:
        ctx.w, ctx.writes, ctx.x_dtype = w, w._writes, x.dtype
        ctx.save_for_backward(offsets)
        note_use(w._storage)
        return _native.linear(x, w._native, offsets, bias, None, dtype, activations)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if ctx.w._writes != ctx.writes:
            raise RuntimeError("linear: the weight was overwritten between the forward and backward passes")
        (offsets,) = ctx.saved_tensors
        _, _, needs_bias, _, needs_x, _ = ctx.needs_input_grad
        w, grad_x = ctx.w, None
        if needs_x and torch.is_grad_enabled():  # For a second derivative.
            grad_x = _recorded_gradient(w._storage, w._layout, offsets, grad.to(ctx.x_dtype))
        elif needs_x:
            grad_x = input_gradient(w._native, w.shape, offsets, grad.to(ctx.x_dtype))
        return None, None, bias_gradient(offsets, grad) if needs_bias else None, None, grad_x, None
