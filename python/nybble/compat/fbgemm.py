"""FBGEMM's FP4 operations, on any device that nybble runs on."""

import torch
from torch import Tensor

from .._core.ops import linear, quantize
from .._core.tensors import QuantizedTensor, pack

__all__ = ["f4f4bf16", "scaled_fp4_quant"]


def scaled_fp4_quant(input: Tensor, input_global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Returns NVFP4 codes [m, n / 2] and swizzled scales. `input_global_scale` is 2688 / max(abs(input)).

    FBGEMM divides approximately, so it may round a value on a boundary the other way.
    """
    if input.ndim == 0 or input.shape[-1] % 16:
        raise ValueError(f"scaled_fp4_quant: `input` has shape {list(input.shape)}; pad its rows to 16s")
    q = quantize(
        input.unsqueeze(0).flatten(0, -2),
        "nvfp4",
        global_scale=input_global_scale.float(),
        global_scale_divides=True,
        scale_layout="swizzled",
    )
    return q.codes, q.scales


def _operand(codes: Tensor, scales: Tensor, global_scale: Tensor | None) -> QuantizedTensor:
    return QuantizedTensor(
        format="mxfp4" if global_scale is None else "nvfp4",
        shape=(*codes.shape[:-1], 2 * codes.shape[-1]),
        codes=codes.view(torch.uint8),
        scales=scales.view(torch.uint8).flatten(),
        global_scale=global_scale,
        scale_layout="swizzled",
    )


def f4f4bf16(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    global_scale: Tensor | None = None,
    use_mx: bool = False,
) -> Tensor:
    """`global_scale * X @ W.T` in bfloat16, from codes and swizzled scales. MXFP4 has no global scale.

    Every call packs the weight, since nothing tells whether it has changed. `nybble.linear` takes one that
    was packed once.
    """
    if global_scale is None and not use_mx:
        raise ValueError("f4f4bf16: NVFP4 needs `global_scale`; for MXFP4, pass use_mx=True")
    weight = pack(_operand(WQ, w_scale, None if use_mx else WQ.new_ones((), dtype=torch.float32)))
    return linear(_operand(XQ, x_scale, None if use_mx else global_scale), weight)
