"""One weight's multiply, with its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from . import library
from .calls import autocast, deliver, is_direct, result_dtype, written
from .captured import note_use
from .formats import FORMATS
from .stored import StoredWeight
from .tensors import PackedWeight, QuantizedTensor, check_type, packed_on, rows_and_columns
from .torch_internals import is_any_autocast_enabled

# For each type of activations, the formats that a GPU multiplies by it.
_ROUNDED_WITH = {"fp8": ("nvfp4", "mxfp4", "fp8", "int4"), "int8": ("int4", "int8")}


def check_activations(operation: str, activations: Any) -> None:
    if activations not in (None, "fp8", "int8"):
        raise ValueError(f'{operation}: `activations` is {activations!r}; use None, "fp8" or "int8"')


def has_rounding_kernel(q: QuantizedTensor, activations: str) -> bool:
    """On any device. The parts of `q` need no values."""
    if q.format not in _ROUNDED_WITH[activations] or (q.format == "int8" and q.zero_points is not None):
        return False
    facts = FORMATS[q.format]
    _, width = rows_and_columns(q.block_size or facts.default_block_size)
    if facts.blocking != "rectangles" or width < 0 or width >= q.shape[-1]:
        return True
    return width % 128 == 0 and (q.format != "fp8" or width.bit_count() == 1)


def common_activations(layers: Sequence[Any]) -> str | None:
    """What modules that run in one call may round to: only what each of them permits."""
    first = layers[0].activation_format
    return first if all(layer.activation_format == first for layer in layers) else None


def packed_for(operation: str, argument: str, w: Any, x: Tensor | QuantizedTensor) -> PackedWeight:
    """An offloaded layer's weight is packed for this call alone."""
    if isinstance(w, PackedWeight):
        return w
    check_type(operation, argument, w, StoredWeight, "pass nybble.pack(q), made once for each weight")
    return packed_on(w, x.device)


def multiply(
    operation: str,
    x: Tensor | QuantizedTensor,
    w: PackedWeight | StoredWeight,
    offsets: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    activations: str | None,
) -> Tensor:
    w = packed_for(operation, "w", w, x)
    result: Any
    if isinstance(x, Tensor):
        if is_any_autocast_enabled():
            x = autocast(x)
        if is_direct(x, w._storage, offsets, bias, out):
            note_use(w._storage)
            result = _native.linear(x, w._native, offsets, bias, out, out_dtype, activations)
            return written(result, out)
        dtype = result_dtype(out_dtype, out, x.dtype)
        if is_direct(x, w._storage, offsets, bias, despite_autograd=True):
            result = library.EagerLinear.apply(w, offsets, bias, dtype, x, activations)
        else:
            result = library.linear(w._storage, w._layout, offsets, bias, dtype, x, activations)
    else:
        check_type(operation, "x", x, QuantizedTensor, "pass a tensor or a QuantizedTensor")
        if x._cuts_gradient and torch.is_grad_enabled():
            raise ValueError(
                f"{operation}: `x` was quantized from a tensor that requires a gradient, and quantization "
                "has none; pass that tensor itself, or detach it"
            )
        if is_direct(x.codes, x.scales, x.global_scale, w._storage, offsets, bias, out):
            note_use(w._storage)
            result = _native.linear_quantized(x, w._native, offsets, bias, out, out_dtype)
            return written(result, out)
        dtype = result_dtype(out_dtype, out, torch.bfloat16)
        result = library.linear_quantized(w._storage, w._layout, offsets, bias, dtype, *library.flatten(x))
    if x.device != w.device:  # With a meta tensor among its arguments, an operator checks nothing.
        raise ValueError(
            f"{operation}: `w` is on {w.device}, but `x` is on {x.device}; move them to one device"
        )
    return deliver(operation, result, out)
