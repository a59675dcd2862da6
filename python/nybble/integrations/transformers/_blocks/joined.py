"""Gives each module whose code is known a subclass that follows a plan. It has the same name."""

import dataclasses
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from transformers import PreTrainedModel

from ...._core.torch_internals import may_run_again_with_gradients
from ...._models.footprint import packed_weights
from . import one_token, reading
from .plans import BY_CLASS, Attention, FeedForward, Layer, Norm, Plan, plan_of


def _known_formulas() -> dict[str | None, Callable[..., Plan]]:
    """By what `reading.formula` gives, the plan that computes the same."""

    def unit(x: str, epsilon: str) -> str:
        return f"{x} * torch.rsqrt({x}.pow(2).mean(-1, keepdim=True) + self.{epsilon})"

    def layer(after_attention: str = "{}", after_mlp: str = "{}") -> str:
        attention = "self.self_attn(hidden_states=self.input_layernorm(x), **others)[0]"
        middle = f"x + {after_attention.format(attention)}"
        return f"{middle} + {after_mlp.format(f'self.mlp(self.post_attention_layernorm({middle}))')}"

    def mlp(activation: str, *projections: str) -> Callable[..., Plan]:
        return partial(FeedForward, activation=activation, projections=projections)

    llama, gemma = unit("x.to(torch.float32)", "variance_epsilon"), unit("x.float()", "eps")
    gated = "self.down_proj(self.{}(self.gate_proj(x)) * self.up_proj(x))"
    halves = "self.gate_up_proj(x).chunk(2, dim=-1)"
    dropouts = ("resid_attn_dropout", "resid_mlp_dropout")
    return {
        f"self.weight * ({llama}).to(x.dtype)": partial(Norm, epsilon="variance_epsilon"),
        f"(self.weight * ({llama})).to(x.dtype)": partial(Norm, epsilon="variance_epsilon"),
        f"({gemma}).type_as(x) * self.weight": partial(Norm, epsilon="eps"),
        f"({gemma} * (1.0 + self.weight.float())).type_as(x)": partial(Norm, epsilon="eps", adds_one=True),
        **{gated.format(name): mlp(name, "gate_proj", "up_proj") for name in ("act_fn", "activation_fn")},
        f"self.down_proj({halves}[1] * self.activation_fn({halves}[0]))": mlp(
            "activation_fn", "gate_up_proj"
        ),
        "self.down_proj(self.act_fn(self.up_proj(x)))": mlp("act_fn", "up_proj"),
        layer(): Layer,
        layer(after_mlp="{}[0]"): partial(Layer, mlp_gives_scores=True),
        layer(*(f"self.{name}({{}})" for name in dropouts)): partial(Layer, dropouts=dropouts),
    }


def _recognize(kind: Any) -> Plan | None:
    if not kind.__module__.startswith("transformers."):
        return None
    for projections in (("q_proj", "k_proj", "v_proj"), ("qkv_proj",)):
        if opened := reading.open_attention(kind, projections, one_token.rotate, one_token.attend):
            return Attention(kind, kind.forward, projections, opened)
    make = _known_formulas().get(reading.formula(kind))
    return make(kind, kind.forward) if make else None


@cache
def _joined_class(kind: Any) -> Any:
    """The subclass of `kind`, or `kind` itself if it has none."""
    if (plan := _recognize(kind)) is None:
        return kind

    @wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Apart, the layers save less for backward. A checkpoint's two passes must round alike.
        own = None if torch.is_grad_enabled() or may_run_again_with_gradients() else plan_of(self)
        result = None if own is None else own.run(self, *args, **kwargs)
        return kind.forward(self, *args, **kwargs) if result is None else result

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return blank_block, (kind,), self.__getstate__()

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    joined = type(kind.__name__, (kind,), {"forward": forward, "__reduce_ex__": reduce, **names})
    used = sorted({each.__name__ for each in reading.functions_used(kind)} & set(dir(kind)))
    methods = tuple((name, getattr(joined, name)) for name in used)
    BY_CLASS[joined] = dataclasses.replace(plan, joined=joined, methods=methods)
    return joined


def blank_block(kind: type) -> Any:
    """A joined module of the class `kind`, for `pickle` and `copy` to fill."""
    return object.__new__(_joined_class(kind))


blank_block.__module__ = "nybble.integrations.transformers"  # Pickles name the function where it will stay.


def join_blocks(model: Any) -> None:
    """Changes the modules in place. A part without packed layers, such as an image encoder, is left alone."""
    if isinstance(model, PreTrainedModel) and not packed_weights(model):
        return
    model.__class__ = _joined_class(model.__class__)
    for child in model.children():
        join_blocks(child)
