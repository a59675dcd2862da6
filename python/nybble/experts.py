"""The `forward` of transformers' modules of experts, once their stacks are `nn.GroupedLinear` layers.

Pickles of a model name these functions.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from ._core.blocks import expert_block, wants_gradient
from ._core.gates import GPT_OSS_ALPHA, GPT_OSS_LIMIT, gate_of
from ._core.ops import grouped_linear
from ._core.routing import sort_by_expert

__all__ = ["run_llama4", "run_routed"]


def _gate_of(experts: Any) -> str | None:
    """nybble's name for what lies between the module's multiplies, if `expert_block` does all the rest."""
    if getattr(experts, "has_post_expert_norm", False) or "_apply_gate" in vars(experts):
        return None
    gate = gate_of(getattr(experts, "act_fn", None), experts.has_gate)
    if not experts.has_gate:
        return gate
    author = type(experts)._apply_gate.__module__
    if author == "transformers.models.gpt_oss.modeling_gpt_oss":
        return "gpt_oss" if (experts.alpha, experts.limit) == (GPT_OSS_ALPHA, GPT_OSS_LIMIT) else None
    return gate if author == "transformers.integrations.moe" else None


class _Spread(torch.autograd.Function):
    """Gives each visit its token: `x[order // copies]`, where `places` is the inverse of `order`.

    Its gradient is a gather too. Indexing's own sorts the indices again, and adds one element at a time.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, places: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = copies
        return x.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


def _adapted(experts: Any, name: str, x: Tensor, offsets: Tensor, y: Tensor) -> Tensor:
    """Adds LoRA to a stack's output. For the length of a call, peft's wrappers put factors in `low_rank`."""
    for first, second in getattr(experts, "low_rank", {}).get(name, ()):
        padding, ends = -first.shape[-1] % 8, offsets.int()  # torch needs rows of whole 16 bytes.
        first = pad(first.to(y.dtype).mT, (0, 0, 0, padding)).contiguous().mT
        second = pad(second.to(y.dtype), (0, 0, 0, padding)).contiguous()
        y = y + grouped_mm(grouped_mm(x.to(y.dtype), first, offs=ends), second, offs=ends)
    return y


def run_routed(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """transformers' common interface. It never waits for the device, so a graph can hold it."""
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    up_bias, down_bias = (
        (getattr(experts, f"{up}_bias"), experts.down_proj_bias) if experts.has_bias else (None, None)
    )
    is_trained = getattr(experts, "low_rank", None) or wants_gradient(
        hidden_states, top_k_weights, up_bias, down_bias
    )
    if not is_trained and (gate := _gate_of(experts)):
        return expert_block(
            hidden_states,
            getattr(experts, up).weight,
            experts.down_proj.weight,
            top_k_index,
            top_k_weights,
            gate=gate,
            up_bias=up_bias,
            down_bias=down_bias,
            out_dtype=hidden_states.dtype,
        )
    tokens, top_k = top_k_index.shape
    order, offsets = sort_by_expert(top_k_index, experts.down_proj.num_experts)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))

    def project(name: str, x: Tensor) -> Tensor:
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        return _adapted(
            experts, name, x, offsets, grouped_linear(x, getattr(experts, name).weight, offsets, bias)
        )

    x = _Spread.apply(hidden_states, order, places, top_k)
    if experts.has_gate:
        x = experts._apply_gate(project("gate_up_proj", x))
    else:
        x = experts.act_fn(project("up_proj", x))
    y = _Spread.apply(project("down_proj", x), places, order, 1)
    if getattr(experts, "has_post_expert_norm", False):
        y = experts._apply_post_expert_norm(y, top_k_index.flatten())
    return (y.unflatten(0, (tokens, top_k)) * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def run_llama4(experts: Any, hidden_states: Tensor) -> Tensor:
    """Llama 4 gives every expert a copy of every token, scaled by its score."""
    x, count = hidden_states.flatten(0, -2), experts.num_experts
    offsets = torch.arange(1, count + 1, device=x.device) * (x.shape[0] // count)
    gate, up = _adapted(experts, "gate_up_proj", x, offsets, experts.gate_up_proj(x, offsets)).chunk(2, -1)
    x = up * experts.act_fn(gate)
    return _adapted(experts, "down_proj", x, offsets, experts.down_proj(x, offsets))
