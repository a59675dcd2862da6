"""A multiply together with the steps around it, and a whole block of experts.

Each is one call of C++, directly or through an operator. Where a gradient is wanted it is put together from
single multiplies instead, which have theirs.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.library import custom_op

from .. import _native
from .calls import autocast, deliver, is_direct, result_dtype, written
from .captured import note_use
from .gates import apply_gate, count_outputs
from .library import assemble
from .multiply import check_activations, multiply, packed_for
from .routing import mix_experts
from .tensors import PackedWeight, check_type
from .torch_internals import is_any_autocast_enabled

Norm: TypeAlias = tuple[Tensor, float]

# An operator cannot take a list of strings, so layouts are joined into one. Not as lines: Inductor copies
# the string into a comment.
_LAYOUT_SEPARATOR = "|"


def _assemble(storages: Sequence[Tensor], layouts: str) -> list[_native.PackedWeight]:
    pairs = zip(storages, layouts.split(_LAYOUT_SEPARATOR), strict=True)
    return [assemble(storage, layout) for storage, layout in pairs]


def _flatten(weights: Sequence[PackedWeight]) -> tuple[list[Tensor], str]:
    return [w._storage for w in weights], _LAYOUT_SEPARATOR.join([w._layout for w in weights])


def _natives(weights: Sequence[PackedWeight]) -> list[_native.PackedWeight]:
    for w in weights:
        note_use(w._storage)
    return [w._native for w in weights]


def _new_result(x: Tensor, outputs: int, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs), dtype=dtype)


@custom_op("nybble::fused_linear", mutates_args=())
def _linear_operator(
    x: Tensor,
    outputs: int,
    dtype: torch.dtype,
    storages: Sequence[Tensor],
    layouts: str,
    biases: Sequence[Tensor | None],
    gate: str | None,
    residual: Tensor | None,
    norm: Tensor | None,
    epsilon: float,
    activations: str | None,
) -> Tensor:
    out = _new_result(x, outputs, dtype)
    _native.fused_linear(
        x, _assemble(storages, layouts), biases, gate, residual, norm, epsilon, activations, out
    )
    return out


@custom_op("nybble::expert_block", mutates_args=())
def _experts_operator(
    x: Tensor,
    outputs: int,
    dtype: torch.dtype,
    storages: Sequence[Tensor],
    layouts: str,
    biases: Sequence[Tensor | None],
    gate: str,
    chosen: Tensor,
    weights: Tensor,
    activations: str | None,
) -> Tensor:
    out = _new_result(x, outputs, dtype)
    _native.expert_block(x, _assemble(storages, layouts), biases, gate, chosen, weights, activations, out)
    return out


_linear_operator.register_fake(_new_result)
_experts_operator.register_fake(_new_result)


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in tensors)


def _checked_input(
    operation: str, x: Any, weights: dict[str, Any], out: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[Tensor, list[PackedWeight], torch.dtype]:
    """`x` under any autocast, the weights, and the result's type."""
    check_type(operation, "x", x, Tensor, "pass a tensor; only a single multiply takes a quantized one")
    packed = {name: packed_for(operation, name, w, x) for name, w in weights.items()}
    for name, w in packed.items():
        if w.device != x.device:  # With a meta tensor among its arguments, an operator checks nothing.
            raise ValueError(
                f"{operation}: `{name}` is on {w.device}, but `x` is on {x.device}; move them to one device"
            )
    if out is not None and out_dtype not in (None, out.dtype):
        raise ValueError(
            f"{operation}: `out` is {out.dtype}, but `out_dtype` is {out_dtype}; give only one of them"
        )
    x = autocast(x) if is_any_autocast_enabled() else x
    return x, list(packed.values()), result_dtype(out_dtype, out, x.dtype)


def _check_floating(operation: str, argument: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"{operation}: `{argument}` is {dtype}; use float32, float16 or bfloat16")


def _check_operand(operation: str, argument: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    """What C++ checks, and PyTorch's own operations would broadcast or convert."""
    if tensor is None:
        return
    check_type(operation, argument, tensor, Tensor, "pass a tensor")
    _check_floating(operation, argument, tensor.dtype)
    if tensor.shape != tuple(shape):
        raise ValueError(
            f"{operation}: `{argument}` has shape {list(tensor.shape)}; give it shape {list(shape)}"
        )


def fused_linear(
    x: Any,
    weights: Sequence[Any],
    biases: Any,
    norm: Norm | None,
    gate: str | None,
    residual: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    activations: str | None,
) -> Tensor:
    """See `linear`."""
    biases = (None,) * len(weights) if biases is None else biases
    if not weights or not isinstance(biases, (tuple, list)) or len(biases) != len(weights):
        raise ValueError(
            f"linear: `w` holds {len(weights)} weights; pass at least one, and as `bias` None or a tuple "
            "with an entry for each"
        )
    if norm is not None:
        if not (isinstance(norm, tuple) and len(norm) == 2):
            raise TypeError(f"linear: `norm` is a {type(norm).__name__}; pass (weight, epsilon)")
        if norm[0] is None or norm[1] is None:  # As either may be in a `torch.nn.RMSNorm`.
            raise TypeError("linear: `norm` holds None; pass a weight, of ones if need be, and an epsilon")
    x, weights, dtype = _checked_input(
        "linear", x, {f"w[{i}]": w for i, w in enumerate(weights)}, out, out_dtype
    )
    outputs = count_outputs("linear", [w.shape[-2] for w in weights], gate)
    scales, epsilon = norm or (None, 0.0)
    tensors = (x, residual, scales, *biases)
    if is_direct(*tensors, out):
        result = _new_result(x, outputs, dtype) if out is None else out
        _native.fused_linear(
            x, _natives(weights), biases, gate, residual, scales, epsilon, activations, result
        )
        return written(result, out)
    _check_floating("linear", "x", x.dtype)
    _check_operand("linear", "norm", scales, x.shape[-1:])
    _check_operand("linear", "residual", residual, (*x.shape[:-1], outputs))
    _check_floating("linear", "out_dtype" if out is None else "out", dtype)
    if not 0 <= epsilon <= torch.finfo(torch.float32).max:
        raise ValueError(f"linear: `norm` has an epsilon of {epsilon}; give it a finite one of 0 or more")
    if not wants_gradient(*tensors):
        result = _linear_operator(
            x, outputs, dtype, *_flatten(weights), biases, gate, residual, scales, epsilon, activations
        )
        return deliver("linear", result, out)
    if scales is not None:
        wide = x.float()
        x = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon) * scales).to(x.dtype)
    sums_dtype = dtype if gate is None and residual is None else torch.float32
    sums = [
        multiply("linear", x, w, None, b, None, sums_dtype, activations)
        for w, b in zip(weights, biases, strict=True)
    ]
    result = apply_gate(gate, *sums)
    return deliver("linear", (result if residual is None else result + residual).to(dtype), out)


def expert_block(
    x: Tensor,
    up: PackedWeight,
    down: PackedWeight,
    chosen: Tensor,
    weights: Tensor,
    *,
    gate: str = "silu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activations: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """For each token of `x[M, K]`, the sum over its experts of `weight * down(gate(up(x)))`.

    It never waits for the device, so a graph can hold it. Gradients flow to `x`, `weights` and the biases.

    Args:
        up: [E, N, K], with the rows that `gate` takes, as in `linear`. Its bias is [E, N].
        down: [E, out, inner]. The results of both may be rounded to the type of `x`.
        chosen: [M, top_k], int32 or int64. An index that names no expert, such as -1, adds nothing.
        weights: [M, top_k], floating.
        activations: As in `linear`, for both multiplies.
    """
    name = "expert_block"
    x, (up, down), dtype = _checked_input(name, x, {"up": up, "down": down}, out, out_dtype)
    check_type(name, "gate", gate, str, 'pass a name, such as "silu"')
    check_activations(name, activations)
    biases = (up_bias, down_bias)
    if is_direct(x, chosen, weights, *biases, out):
        result = _new_result(x, down.shape[-2], dtype) if out is None else out
        _native.expert_block(x, _natives((up, down)), biases, gate, chosen, weights, activations, result)
        return written(result, out)
    count_outputs(name, [up.shape[-2]], gate)
    check_type(name, "chosen", chosen, Tensor, "pass a tensor")
    if chosen.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name}: `chosen` is {chosen.dtype}; use int32 or int64")
    if x.ndim != 2 or chosen.ndim != 2 or chosen.shape[0] != x.shape[0]:
        raise ValueError(
            f"{name}: `x` has shape {list(x.shape)} and `chosen` has {list(chosen.shape)}; "
            "pass [tokens, in] and [tokens, top_k]"
        )
    _check_floating(name, "x", x.dtype)
    _check_operand(name, "weights", weights, chosen.shape)
    _check_floating(name, "out_dtype" if out is None else "out", dtype)
    if not wants_gradient(x, weights, *biases):
        result = _experts_operator(
            x, down.shape[-2], dtype, *_flatten((up, down)), biases, gate, chosen, weights, activations
        )
        return deliver(name, result, out)

    def run(rows: Tensor, offsets: Tensor) -> Tensor:
        inner = apply_gate(gate, multiply(name, rows, up, offsets, up_bias, None, None, activations))
        return multiply(name, inner, down, offsets, down_bias, None, None, activations)

    return deliver(name, mix_experts(x, chosen, weights, up.shape[0], run).to(dtype), out)
