"""How each kind of module runs with its multiplies joined.

Each layer keeps its own weight, and every call looks at the layers again: one that has a hook, an adapter or
a dense weight is called as ever. A plan belongs to a class, and is kept apart from it, because torch.compile
checks before each step every attribute that was reached through a module.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._core.gates import author_of, gate_of
from ...._core.multiply import common_activations
from ...._core.ops import linear
from ...._core.tensors import PackedWeight
from ...._core.torch_internals import can_skip, hooks_around, is_any_autocast_enabled, is_only_forward
from ....nn import Linear
from .one_token import is_in_captured_step


@dataclasses.dataclass(frozen=True)
class Plan:
    """Stands for `forward`, which was the method of the class `kind` when that was read."""

    kind: Any
    forward: Callable[..., Any]
    _: dataclasses.KW_ONLY
    joined: Any = None  # The subclass that follows the plan...
    methods: tuple[tuple[str, Any], ...] = ()  # ...and by name, its `forward` and the methods that this uses

    def holds_for(self, module: Any) -> bool:
        """False once other code has patched either class."""
        is_unpatched = all(getattr(self.joined, name) is method for name, method in self.methods)
        return is_unpatched and self.kind.forward is self.forward

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The module's result, or None to leave the call to the class's own code."""
        raise NotImplementedError


BY_CLASS: dict[type, Plan] = {}


def plan_of(module: Any) -> Plan | None:
    plan = BY_CLASS.get(type(module))
    return plan if plan is not None and plan.holds_for(module) else None


def only_records_outputs(hook: Any) -> bool:
    """transformers leaves such hooks behind after a call with `output_hidden_states` or the like."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _without_idle_adapter(layer: Any) -> Any:
    """peft's wrapper stays when its adapters are switched off or deleted, and then only calls its layer."""
    if type(layer).__module__ not in ("peft.tuners.lora.layer", "nybble.integrations.peft"):
        return layer
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # peft leaves this to the wrapper's next call.
    is_idle = layer.disable_adapters or not any(name in layer.lora_A for name in layer.active_adapters)
    return layer.base_layer if is_idle and not layer.merged and can_skip(layer) else layer


def _layers(module: Any, names: tuple[str, ...]) -> list[Any]:
    return [_without_idle_adapter(getattr(module, name)) for name in names]


def _is_packed(layer: Any) -> bool:
    is_own = type(layer) is Linear and author_of(Linear.forward) == Linear.__module__
    return is_own and type(layer.weight) is PackedWeight and can_skip(layer)


def _multiply(x: Tensor, layers: list[Any], norm: Any, gate: str | None = None) -> Tensor:
    """By the joined rows of packed `layers`, after the module `norm` if there is one."""
    plan, operands = plan_of(norm), None
    if isinstance(plan, Norm) and not plan.adds_one and can_skip(norm) and plan.takes(norm, x):
        operands = norm.weight, getattr(norm, plan.epsilon)
    elif norm is not None:
        x = norm(x)
    weights, biases = tuple(each.weight for each in layers), tuple(each.bias for each in layers)
    return linear(x, weights, biases, gate=gate, norm=operands, activations=common_activations(layers))


def _project(x: Tensor, layer: Any, residual: Tensor | None) -> Tensor:
    if residual is None:
        return layer(x)
    layer = _without_idle_adapter(layer)
    if _is_packed(layer) and x.dtype == residual.dtype:
        return linear(x, layer.weight, layer.bias, residual=residual, activations=layer.activation_format)
    return residual + layer(x)


@dataclasses.dataclass(frozen=True)
class Norm(Plan):
    """An RMS norm. By itself, it differs from the model's own code only in a captured step."""

    epsilon: str  # The attribute that holds it
    adds_one: bool = False  # To its weight, as Gemma's does

    def takes(self, norm: Any, x: Tensor) -> bool:
        is_uniform = norm.weight.dtype == x.dtype and not is_any_autocast_enabled()
        return is_uniform and x.dtype != torch.float64 and norm.weight.shape == x.shape[-1:]

    def run(self, norm: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if not is_in_captured_step() or len(args) != 1 or kwargs or not self.takes(norm, x := args[0]):
            return None
        weight = None if self.adds_one else norm.weight
        y = torch.nn.functional.rms_norm(x, x.shape[-1:], weight, getattr(norm, self.epsilon))
        return torch.addcmul(y, y, norm.weight) if self.adds_one else y


@dataclasses.dataclass(frozen=True)
class FeedForward(Plan):
    """Layers whose results meet in an activation, and then `down_proj`."""

    activation: str  # The attribute that holds it
    projections: tuple[str, ...]

    def between(self, mlp: Any, norm: Any, x: Tensor, residual: Tensor | None) -> Tensor | None:
        """`residual + mlp(norm(x))`, where either may be None. None if the first layers must run apart."""
        activation, layers = getattr(mlp, self.activation), _layers(mlp, self.projections)
        gate = gate_of(activation, has_up_half=self.projections != ("up_proj",))
        if not (gate and all(_is_packed(each) for each in layers)):
            return None
        return _project(_multiply(x, layers, norm, gate), mlp.down_proj, residual)

    def run(self, mlp: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        return self.between(mlp, None, args[0], None) if len(args) == 1 and not kwargs else None


@dataclasses.dataclass(frozen=True)
class Attention(Plan):
    projections: tuple[str, ...]
    opened: Callable[..., Any]  # From `reading.open_attention`

    def holds_for(self, module: Any) -> bool:
        hub_kernels = module.__dict__.get("_kernel_funcs", {})  # `use_kernels` gives these a new `forward`.
        return super().holds_for(module) and all(is_only_forward(each) for each in hub_kernels.values())

    def can_skip(self, attention: Any) -> bool:
        # sdpa gives no attention weights, so transformers' own hooks have none to record.
        return is_only_forward(attention) and all(
            only_records_outputs(hook) and attention.config._attn_implementation == "sdpa"
            for hook in hooks_around(attention)
        )

    def between(
        self, attention: Any, norm: Any, x: Tensor, residual: Tensor | None, /, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Any]:
        """`residual + attention(norm(x))`, where either may be None, and the attention weights."""
        layers = _layers(attention, self.projections)
        projected, start = [], 0
        if all(_is_packed(each) for each in layers):
            joined = _multiply(x, layers, norm)
            for rows in [each.weight.shape[0] for each in layers]:
                projected.append(joined[..., start : start + rows])
                start += rows
        elif norm is not None:
            x = norm(x)
        y, weights = self.opened(attention, x, *args, projected=projected, **kwargs)
        return _project(y, attention.o_proj, residual), weights

    def run(self, attention: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.between(attention, None, hidden_states, None, *args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Layer(Plan):
    """Attention and a feed-forward block, each after a norm and added to its input."""

    dropouts: tuple[str, ...] = ()  # Before the additions
    mlp_gives_scores: bool = False  # After its result, as gpt-oss's does

    def _drops_nothing(self, layer: Any) -> bool:
        return all(
            type(each) is torch.nn.Dropout and can_skip(each) and not (each.training and each.p)
            for each in [getattr(layer, name) for name in self.dropouts]
        )

    def run(self, layer: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        is_usual_call = len(args) == 1 and "attention_mask" in kwargs and "position_embeddings" in kwargs
        if not is_usual_call or is_any_autocast_enabled() or not self._drops_nothing(layer):
            return None
        x, attention, mlp = args[0], layer.self_attn, layer.mlp
        # `quantize_model` may have been given one block alone. Once saved and loaded, the model must give the
        # same bits.
        ends = getattr(attention, "o_proj", None), getattr(mlp, "down_proj", None)
        if any(type(each) is torch.nn.Linear for each in ends):
            return None
        norm = layer.input_layernorm
        if isinstance(plan := plan_of(attention), Attention) and plan.can_skip(attention):
            x, _ = plan.between(attention, norm, x, x, **kwargs)
        else:
            x = x + attention(hidden_states=norm(x), **kwargs)[0]
        norm = layer.post_attention_layernorm
        plan = plan_of(mlp) if can_skip(mlp) else None
        if isinstance(plan, FeedForward) and (y := plan.between(mlp, norm, x, x)) is not None:
            return y
        y = mlp(norm(x))
        return x + (y[0] if self.mlp_gives_scores else y)
