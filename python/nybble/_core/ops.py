"""The operations. An eager call without gradients goes straight to C++, any other through an operator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from . import library
from .blocks import Norm, fused_linear
from .calls import deliver, is_direct, refuse_tangents, result_dtype, written
from .captured import note_use
from .formats import FORMATS, PARTS
from .multiply import check_activations, multiply
from .stored import StoredWeight
from .tensors import (
    TORCH_FUNCTIONS,
    BlockSize,
    PackedWeight,
    QuantizedTensor,
    check_type,
    parts_of,
    rows_and_columns,
    settings_of,
)
from .tensors import unpack as unpack_eagerly
from .torch_internals import is_in_forward_mode


def _as_scale(scale: Tensor | float | None, x: Tensor) -> Tensor | None:
    if scale is None or isinstance(scale, Tensor):
        return scale
    return torch.full((), scale, dtype=torch.float32, device=x.device)


def _quantize(
    operation: str,
    x: Tensor,
    up: Tensor | None,
    format: str,
    block_size: BlockSize | None,
    scale_rule: str,
    divides: bool,
    double_quant: bool,
    scale_layout: str,
    symmetric: bool,
    out: QuantizedTensor | None,
    global_scale: Tensor | float | None,
    /,
    **given_parts: Tensor | None,
) -> QuantizedTensor:
    check_type(operation, "x" if up is None else "gate", x, Tensor, "pass a tensor")
    check_type(operation, "format", format, str, 'pass a name, such as "nvfp4"')
    check_type(operation, "symmetric", symmetric, bool, "pass True or False")
    if out is not None:
        check_type(operation, "out", out, QuantizedTensor, "pass the result of an earlier call")
    for name, given_part in given_parts.items():
        if given_part is not None:
            check_type(operation, name, given_part, Tensor, f"pass the `{name}` of a QuantizedTensor")
    given = library.Given(_as_scale(global_scale, x), **given_parts)
    inputs = [x, up, *given]
    if is_in_forward_mode():  # Detaching would drop a tangent too.
        refuse_tangents(*inputs)
    tracked = torch.is_grad_enabled() and (x.requires_grad or (up is not None and up.requires_grad))
    if torch.is_grad_enabled():
        inputs = [t.detach() if t is not None and t.requires_grad else t for t in inputs]
    options = (scale_rule, divides, double_quant, scale_layout, symmetric)

    if is_direct(*inputs):
        fields = _native.quantize(x, up, given, format, block_size, *options, out)
        q = QuantizedTensor(**fields) if out is None else out
        if out is not None:
            torch.autograd.graph.increment_version(parts_of(out).values())
    else:
        if format not in FORMATS:
            raise ValueError(f"{operation}: `format` is {format!r}; use one of {', '.join(FORMATS)}")
        facts = FORMATS[format]
        block = rows_and_columns(block_size or facts.default_block_size)
        results = library.quantize(*inputs[:2], inputs[2:], format, block, *options)
        parts = {name: t for name, t in zip(PARTS, results, strict=True) if t.dtype != library.ABSENT}
        q = QuantizedTensor(
            format=format,
            shape=x.shape,
            block_size=(block[0], block[1]) if facts.blocking == "rectangles" else block[1],
            global_scale_divides=divides,
            scale_layout=scale_layout,
            **parts,
        )
        if out is not None:
            if library.flatten(out)[1:] != library.flatten(q)[1:] or list(parts_of(out)) != list(parts):
                raise ValueError(f"{operation}: `out` was made with another shape, format or options")
            for name, part in parts.items():
                deliver(operation, part, getattr(out, name))
            q = out
    q._cuts_gradient = tracked
    return q


def quantize(
    x: Tensor,
    format: str,
    *,
    block_size: BlockSize | None = None,
    scale_rule: str = "absmax",
    global_scale: Tensor | float | None = None,
    global_scale_divides: bool = False,
    double_quant: bool = False,
    scale_layout: str = "row_major",
    symmetric: bool = True,
    scales: Tensor | None = None,
    zero_points: Tensor | None = None,
    group_index: Tensor | None = None,
    out: QuantizedTensor | None = None,
) -> QuantizedTensor:
    """Quantizes `x` in blocks along its last axis; for nf4, fp4 and dynamic8, over all of it flattened.

    A block that holds NaN or infinity gets a NaN scale. No gradient flows to `x`.

    Args:
        x: float32, float16 or bfloat16, with any strides.
        format: "nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2", "nf4", "fp4", "fp8", "dynamic8", "int4" or "int8".
        block_size: For nf4, fp4 and dynamic8, a power of two from 32 to 4096. For fp8, (rows, columns),
            where -1 is a whole axis; the default is a scale per row. For int4 and int8, the group along a
            row: a multiple of 32, -1 for the whole row, or (-1, -1) for the whole matrix. The default is 128
            for int4, and the row for int8.
        scale_rule: "absmax" or "search"; for the MX formats also "floor", "ceil", "even" or "rceil".
        global_scale: For nvfp4: one number, one per row or one per matrix. By default one number, from the
            largest finite magnitude.
        global_scale_divides: Whether values are divided by the global scale, not multiplied.
        double_quant: For nf4 and fp4: store the scales in 8 bits.
        scale_layout: "row_major", or "swizzled" for the 128 x 4 tiles that Blackwell reads.
        symmetric: For int4 and int8: if False, each block gets a zero point.
        scales: Block scales to round under, in place of choosing them, laid out as the result's. Values that
            they cannot reach are clipped. nvfp4 then needs its `global_scale` too.
        zero_points: For int4 and int8: those that go with `scales`.
        group_index: For int4 and int8, int32 [..., K]: the group of each column of each matrix (act-order).
            On a GPU this waits for the stream.
        out: The result of an earlier call with the same shape, type and options, to be overwritten.
    """
    options = (block_size, scale_rule, global_scale_divides, double_quant, scale_layout, symmetric)
    parts = {"scales": scales, "zero_points": zero_points, "group_index": group_index}
    return _quantize("quantize", x, None, format, *options, out, global_scale, **parts)


def silu_mul_quantize(
    gate: Tensor,
    up: Tensor,
    format: str,
    *,
    block_size: BlockSize | None = None,
    scale_rule: str = "absmax",
    global_scale: Tensor | float | None = None,
    global_scale_divides: bool = False,
    double_quant: bool = False,
    scale_layout: str = "row_major",
    symmetric: bool = True,
    out: QuantizedTensor | None = None,
) -> QuantizedTensor:
    """`quantize(silu(gate) * up)` in one pass. The product is computed in float32 and rounded once."""
    check_type("silu_mul_quantize", "up", up, Tensor, "pass a tensor")
    options = (block_size, scale_rule, global_scale_divides, double_quant, scale_layout, symmetric)
    return _quantize("silu_mul_quantize", gate, up, format, *options, out, global_scale)


def dequantize(
    q: QuantizedTensor | PackedWeight, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Decodes either form to `dtype`: float32, float16 or bfloat16. By default that of `out`, or bfloat16."""
    dtype = result_dtype(dtype, out, torch.bfloat16)
    if out is not None and out.dtype != dtype:
        raise ValueError(f"dequantize: `out` is {out.dtype}, but `dtype` is {dtype}; give only one of them")
    if isinstance(q, PackedWeight):
        if not is_direct(q._storage, out):
            return deliver("dequantize", library.dequantize_packed(dtype, q._storage, q._layout), out)
        note_use(q._storage)
        result = _native.dequantize_packed(q._native, dtype, out)
    else:
        check_type("dequantize", "q", q, QuantizedTensor, "pass a QuantizedTensor or a PackedWeight")
        if not is_direct(q.codes, q.scales, q.global_scale, out):
            return deliver("dequantize", library.dequantize(dtype, *library.flatten(q)), out)
        result = _native.dequantize(q, dtype, out)
    return written(result, out)


def unpack(w: PackedWeight | StoredWeight) -> QuantizedTensor:
    """Returns exactly what `pack` was given, on the same device."""
    if isinstance(w, StoredWeight):
        return unpack_eagerly(w)
    check_type("unpack", "w", w, PackedWeight, "pass a PackedWeight")
    if is_direct(w._storage):
        return unpack_eagerly(w)
    parts = zip(parts_of(w._outline), library.unpack(w._storage, w._layout), strict=True)
    return QuantizedTensor(**settings_of(w._outline), **dict(parts))


def linear(
    x: Tensor | QuantizedTensor,
    w: PackedWeight | Sequence[PackedWeight],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm: Norm | None = None,
    gate: str | None = None,
    residual: Tensor | None = None,
    activations: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x[..., K] @ w[N, K].T + bias[N]`, summed in float32 and rounded once.

    Gradients flow to every tensor but the weight. Under autocast, `x` is first cast as `F.linear` would.

    Args:
        x: float32, float16 or bfloat16. With one weight and no other step, it may be a QuantizedTensor.
        w: One weight, or a tuple of them, as if their rows were joined. `bias` is then a tuple too.
        norm: (weight, epsilon) of an RMS normalization of `x`, computed in float32 and rounded to its type.
        gate: "silu", "gelu" or "gelu_tanh": that of the first half of the sums, times the second half.
            "gpt_oss": that model's clamped form, whose halves alternate if `w` is one weight. "relu2": each
            sum's squared ReLU.
        residual: Shaped as the result, and added last.
        activations: "fp8" or "int8" permits rounding a 16-bit `x` to that type, under a scale for each token,
            where that is faster. With few tokens, or no such kernel for the device and format, it stays
            exact. Gradients are those of the exact multiply.
        out: Written and returned.
        out_dtype: By default that of `out`, else of `x`, else bfloat16.
    """
    check_activations("linear", activations)
    if isinstance(w, (tuple, list)):
        return fused_linear(x, w, bias, norm, gate, residual, out, out_dtype, activations)
    if norm is None and gate is None and residual is None:
        return multiply("linear", x, w, None, bias, out, out_dtype, activations)  # type: ignore[arg-type]
    return fused_linear(x, (w,), (bias,), norm, gate, residual, out, out_dtype, activations)


def _functional_linear(input: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Serves models that pass a layer's weight to `F.linear` themselves."""
    return linear(input, weight, bias)


TORCH_FUNCTIONS[torch.nn.functional.linear] = _functional_linear


def grouped_linear(
    x: Tensor | QuantizedTensor,
    w: PackedWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear` for experts: `w` is [E, N, K], `bias` is [E, N], and `x[M, K]` is sorted by expert.

    `offsets[E]`, int32 or int64 on the same device, holds the experts' cumulative ends. Rows past the last
    end give zeros. Offsets that decrease or leave [0, M] fill the result with NaN.
    """
    check_type("grouped_linear", "offsets", offsets, Tensor, "pass a tensor on the weight's device")
    check_activations("grouped_linear", activations)
    return multiply("grouped_linear", x, w, offsets, bias, out, out_dtype, activations)


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    scale_a: Tensor | float | None = None,
    scale_b: Tensor | float | None = None,
    split_k: int | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`a[M, K] @ b[K, N]` for plain matrices of mixed types, summed in float32, scaled, and rounded once.

    Each may be float32, float16, bfloat16, or an 8-bit E4M3 or E5M2 float, OCP or FNUZ, with any strides. It
    has no gradient: backward raises.

    Args:
        scale_a: float32: one number, or one for each row, as [M] or [M, 1].
        scale_b: float32: one number, or one for each column, as [N] or [1, N].
        split_k: The most parts into which a GPU cuts K. By default, enough to fill it.
        out: Written and returned.
        out_dtype: By default that of `out`, else the operands' type of 16 or 32 bits. That is float32 if they
            have two, and bfloat16 if they have none.
    """
    check_type("gemm", "a", a, Tensor, "pass a matrix")
    check_type("gemm", "b", b, Tensor, "pass a matrix")
    scale_a, scale_b = _as_scale(scale_a, a), _as_scale(scale_b, a)
    if is_direct(a, b, scale_a, scale_b, out):
        result = _native.gemm(a, b, scale_a, scale_b, split_k or 0, out, out_dtype)
        return written(result, out)
    wide = [x.dtype for x in (a, b) if x.dtype.itemsize > 1] or [torch.bfloat16]
    dtype = result_dtype(out_dtype, out, wide[0] if wide[0] == wide[-1] else torch.float32)
    return deliver("gemm", library.gemm(a, b, scale_a, scale_b, split_k or 0, dtype), out)
