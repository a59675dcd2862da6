"""The rotary embedding and attention of a decoding step, where every kernel costs more than its work."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ...._core.torch_internals import has_fused_attention

# By the identity of their sources, the tensors that the layers of one step share, and those sources.
_Shared = dict[tuple[int, ...], tuple[Any, Any]]
_shared: contextvars.ContextVar[_Shared | None] = contextvars.ContextVar("shared", default=None)


@contextlib.contextmanager
def captured_step() -> Iterator[None]:
    """Around a graph's step. No mask or angle changes in it, so what follows from them is computed once."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def is_in_captured_step() -> bool:
    return not torch.compiler.is_compiling() and _shared.get() is not None


def _once(compute: Callable[[], Any], *sources: Any) -> Any:
    shared: Any = _shared.get()
    key = tuple(map(id, sources))
    if key not in shared:
        shared[key] = compute(), sources
    return shared[key][0]


def rotate(embed: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """`embed(q, k, cos, sin)` for [batch, heads, tokens, size], in two kernels instead of ten.

    The embedding is linear, so applying it to the identity gives its matrix, whichever pairs it turns.
    """
    if not (
        is_in_captured_step() and q.ndim == 4 and q.shape[2] == 1 and cos.ndim == 3 and cos.dtype == q.dtype
    ):
        return embed(q, k, cos, sin)
    batch, size = len(q), q.shape[-1]

    def matrices() -> list[Tensor]:
        rows = torch.eye(size, dtype=q.dtype, device=q.device)[:, None].expand(batch, -1, -1, -1)
        return [each.squeeze(2) for each in embed(rows, rows, cos, sin)]

    pairs = zip((q, k), _once(matrices, embed, cos, sin), strict=True)
    return [torch.bmm(x.squeeze(2), matrix).unsqueeze(2) for x, matrix in pairs]


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(mask, -torch.inf, dtype=dtype).masked_fill_(mask, 0)


def _is_plain_attention(options: dict[str, Any]) -> bool:
    """Whether `options` ask for nothing but a scale."""
    tensors = [name for name, value in options.items() if isinstance(value, Tensor)]
    return tensors in ([], ["position_ids"]) and not options.get("dropout") and not options.get("softcap")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _kernel_shares_heads(device: torch.device, dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    """Under a mask. On a GPU only cuDNN's does, which torch picks on few GPUs, and not for every size."""
    shapes = (2, 1, key_size), (1, 64, key_size), (1, 64, value_size), (1, 1, 64)
    return has_fused_attention(*(torch.empty(1, *shape, device=device, dtype=dtype) for shape in shapes))


def attend(
    function: Callable[..., Any], module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, /, **options: Any
) -> Any:
    """`function(module, q, k, v, mask, **options)`, without copying the keys and values for each head.

    transformers makes that copy when there is a mask, as there always is with a cache of fixed size.
    """
    applies = function is sdpa_attention_forward and q.shape[2] == 1 and isinstance(mask, Tensor)
    if not (applies and mask.ndim == 4 and mask.shape[1] == 1 and _is_plain_attention(options)):
        return function(module, q, k, v, mask, **options)
    if mask.dtype == torch.bool and is_in_captured_step():  # torch would convert it in every layer.
        mask = _once(lambda: _additive(mask, q.dtype), mask, q.dtype)
    batch, heads, _, size = q.shape
    if not _kernel_shares_heads(q.device, q.dtype, int(size), int(v.shape[-1])):
        # The heads that share their keys can stand as tokens of one head. That is second best, since kernels
        # cut a long cache into parallel parts only for a single token.
        q = q.reshape(batch, k.shape[1], -1, size)
    is_grouped = q.shape[1] != k.shape[1]
    y = scaled_dot_product_attention(q, k, v, mask, scale=options.get("scaling"), enable_gqa=bool(is_grouped))
    return y.reshape(batch, 1, heads, -1).contiguous(), None
