"""LoRA's products, for float32 adapters beside 16-bit activations. They save the input in its own type."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


class WideProduct(torch.autograd.Function):
    """`x @ weight.T` in the weight's type, which saves `x` in its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x.to(weight.dtype), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (needs_x, needs_weight) = ctx.saved_tensors, ctx.needs_input_grad
        grad_x = (grad @ weight).to(x.dtype) if needs_x else None
        if not needs_weight:
            return grad_x, None
        return grad_x, grad.reshape(-1, grad.shape[-1]).T @ x.reshape(-1, x.shape[-1]).to(weight.dtype)


class LowRankUpdate(torch.autograd.Function):
    """`y + scale * x @ a.T @ b.T`, computed in the type of `a` and `b`, and returned in that of `y`.

    It takes fewer launches than the separate steps, and fewer passes over tensors as large as `y`.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
        inner = linear(x.flatten(0, -2).to(a.dtype), a)
        ctx.save_for_backward(x, a, b, inner)
        ctx.scale = scale
        return torch.add(y, linear(inner, b).view(y.shape), alpha=scale, out=y.new_empty(y.shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, a, b, inner), (_, needs_x, needs_a, needs_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        rows, wide = x.flatten(0, -2), grad.flatten(0, -2).to(b.dtype)
        if torch.is_grad_enabled():  # A second derivative must see where it came from.
            inner = linear(rows.to(a.dtype), a)
        # With beta=0 the first argument only gives the shape, and the scale needs no launch of its own.
        grad_inner = torch.addmm(inner, wide, b, beta=0, alpha=ctx.scale)
        grad_x = torch.mm(grad_inner, a).to(x.dtype).view(x.shape) if needs_x else None
        grad_a = torch.mm(grad_inner.T, rows.to(a.dtype)) if needs_a else None
        grad_b = torch.addmm(b, wide.T, inner, beta=0, alpha=ctx.scale) if needs_b else None
        return grad, grad_x, grad_a, grad_b, None
