"""The `forward` of transformers' modules of experts, once their stacks are `nn.GroupedLinear` layers.

Pickles of a model name these functions.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from ._core.blocks import expert_block, wants_gradient
from ._core.gates import GPT_OSS_ALPHA, GPT_OSS_LIMIT, author_of, gate_of
from ._core.multiply import common_activations
from ._core.ops import grouped_linear
from ._core.routing import visit_experts
from ._core.torch_internals import may_run_again_with_gradients

__all__ = ["run_llama4", "run_routed"]


def _gate_of(experts: Any) -> str | None:
    """nybble's name for what lies between the module's multiplies, if `expert_block` does all the rest."""
    if getattr(experts, "has_post_expert_norm", False) or "_apply_gate" in vars(experts):
        return None
    gate = gate_of(getattr(experts, "act_fn", None), experts.has_gate)
    if not experts.has_gate:
        return gate
    author = author_of(type(experts)._apply_gate)
    if author == "transformers.models.gpt_oss.modeling_gpt_oss":
        return "gpt_oss" if (experts.alpha, experts.limit) == (GPT_OSS_ALPHA, GPT_OSS_LIMIT) else None
    return gate if author == "transformers.integrations.moe" else None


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
    if not is_trained and not may_run_again_with_gradients() and (gate := _gate_of(experts)):
        return expert_block(
            hidden_states,
            getattr(experts, up).weight,
            experts.down_proj.weight,
            top_k_index,
            top_k_weights,
            gate=gate,
            up_bias=up_bias,
            down_bias=down_bias,
            activations=common_activations([getattr(experts, up), experts.down_proj]),
            out_dtype=hidden_states.dtype,
        )

    def project(name: str, x: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
        stack = getattr(experts, name)
        y = grouped_linear(x, stack.weight, offsets, bias, activations=stack.activation_format)
        return _adapted(experts, name, x, offsets, y)

    def run(x: Tensor, offsets: Tensor) -> Tensor:
        activate = experts._apply_gate if experts.has_gate else experts.act_fn
        return project("down_proj", activate(project(up, x, offsets, up_bias)), offsets, down_bias)

    y = visit_experts(hidden_states, top_k_index, experts.down_proj.num_experts, run)
    if getattr(experts, "has_post_expert_norm", False):
        y = experts._apply_post_expert_norm(y, top_k_index.flatten())
    return (y.unflatten(0, top_k_index.shape) * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def run_llama4(experts: Any, hidden_states: Tensor) -> Tensor:
    """Llama 4 gives every expert a copy of every token, scaled by its score."""
    x, count = hidden_states.flatten(0, -2), experts.num_experts
    offsets = torch.arange(1, count + 1, device=x.device) * (x.shape[0] // count)
    gate, up = _adapted(experts, "gate_up_proj", x, offsets, experts.gate_up_proj(x, offsets)).chunk(2, -1)
    x = up * experts.act_fn(gate)
    return _adapted(experts, "down_proj", x, offsets, experts.down_proj(x, offsets))
