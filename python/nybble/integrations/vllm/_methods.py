"""What vLLM calls a layer's quantization method: it makes the parameters, packs them and multiplies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.blocks import expert_block
from ..._core.ops import grouped_linear, linear
from ..._core.routing import mix_experts
from ..._core.tensors import PackedWeight
from . import _internals
from ._activations import activation_of
from ._assembly import Weight, assemble_matrix, assemble_stack, is_quantized, replay
from ._holding import Held, Holder
from ._stand_ins import Copy


class NybbleLinearMethod(Holder, _internals.LinearMethodBase):  # type: ignore[misc]
    def __init__(self, prefix: str, unquantized: Callable[[], Any], may_round: bool = True) -> None:
        super().__init__(prefix, may_round)
        self.unquantized = unquantized
        self.gate: str | None = None
        self.take_gate: Callable[[], str] | None = None  # Set by `offer_gates`.

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self.sizes = (input_size_per_partition, output_partition_sizes, input_size, output_size)
        self.shape = (sum(output_partition_sizes), input_size_per_partition)
        self.dtype, self.attributes = params_dtype, attributes
        self.add_target(
            layer, "weight", self.shape, params_dtype, {"input_dim": 1, "output_dim": 0, **attributes}
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        copies = self.take_copies(layer)
        if self.weights and not copies:  # vLLM may ask twice.
            return
        if not is_quantized(copies.get("weight", ())):
            method = self.unquantized()
            arguments = (layer, *self.sizes, self.dtype)
            self.give_back(
                layer, method, lambda: method.create_weights(*arguments, **self.attributes), copies
            )
            return
        self.hold(layer, copies)
        if (
            self.take_gate is not None
            and all(isinstance(w, PackedWeight) for w in self.weights)
            and len(self.weights) == 1
        ):
            self.gate = self.take_gate()

    def assembled(self, copies: dict[str, list[Copy]]) -> dict[str, Held]:
        runs = assemble_matrix(self.prefix, self.shape, copies["weight"])
        # vLLM's LoRA layers look for `weight_packed` to find the device.
        names = ["weight_packed", *(f"weight_packed_{index}" for index in range(1, len(runs)))]
        return {name: self.placed(run, self.dtype) for name, run in zip(names, runs, strict=True)}

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(self.weights) == 1 and isinstance(self.weights[0], PackedWeight):
            return linear(x, self.weights[0], bias, gate=self.gate, activations=self.activations)
        runs = [
            x @ w.T if isinstance(w, Tensor) else linear(x, w, activations=self.activations)
            for w in self.weights
        ]
        y = torch.cat(runs, -1)
        return y if bias is None else y + bias


class NybbleExpertsMethod(Holder, _internals.FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, prefix: str, layer: Any) -> None:
        _internals.FusedMoEMethodBase.__init__(self, layer.moe_config)
        super().__init__(prefix)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self.sizes = (num_experts, hidden_size, intermediate_size_per_partition)
        self.dtype, self.attributes = params_dtype, attributes
        inner = intermediate_size_per_partition
        self.shapes = {
            "w13_weight": (num_experts, inner * (2 if self.moe.is_act_and_mul else 1), hidden_size),
            "w2_weight": (num_experts, hidden_size, inner),
        }
        for name, shape in self.shapes.items():
            self.add_target(layer, name, shape, params_dtype, attributes)
            if self.moe.has_bias:
                self.add_target(layer, name.replace("weight", "bias"), shape[:2], params_dtype, attributes)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        copies = self.take_copies(layer)
        if not copies:  # vLLM may ask twice.
            return
        if not any(map(is_quantized, copies.values())):
            self.leave_unquantized(layer, copies)
            return
        self.check_servable()
        self.activation = activation_of(layer)
        self.hold(layer, copies)

    def assembled(self, copies: dict[str, list[Copy]]) -> dict[str, Held]:
        weights: dict[str, Weight] = {}
        for name, shape in self.shapes.items():
            weights[f"{name}_packed"] = assemble_stack(f"{self.prefix}.{name}", shape, copies[name])
            if (bias := name.replace("weight", "bias")) in copies:
                weights[bias] = replay(copies[bias], torch.empty(shape[:2], dtype=self.dtype, device="cpu"))
        return {name: self.placed(weight, self.dtype) for name, weight in weights.items()}

    def leave_unquantized(self, layer: Any, copies: dict[str, list[Copy]]) -> None:
        method = _internals.UnquantizedFusedMoEMethod(self.moe)
        sizes = self.sizes[1:]
        if method.maybe_roundup_sizes(*sizes, self.moe.in_dtype, self.moe.moe_parallel_config) != sizes:
            raise ValueError(
                f"{self.prefix} is not quantized, and vLLM's kernel for it needs padding; "
                "pass `--moe-backend triton`"
            )
        arguments = (layer, *self.sizes, self.dtype)
        self.give_back(layer, method, lambda: method.create_weights(*arguments, **self.attributes), copies)

    def check_servable(self) -> None:
        if self.moe.dp_size > 1:
            raise ValueError(
                "nybble cannot share experts among data-parallel ranks; use tensor parallelism, with or "
                "without `--enable-expert-parallel`"
            )
        lora = self.config.lora_config
        if lora is not None and (lora.target_modules is None or "experts" in lora.target_modules):
            raise ValueError(
                "nybble cannot apply LoRA adapters to experts; name the other layers, as in "
                "`--lora-target-modules qkv_proj o_proj`"
            )

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        """vLLM runs any shared experts itself. Nothing here waits for the device, so a graph can hold it."""
        up, down = (weight for weight in self.weights if isinstance(weight, PackedWeight))
        up_bias, down_bias = getattr(layer, "w13_bias", None), getattr(layer, "w2_bias", None)
        # -1 marks padding, and another rank's expert.
        if layer.expert_map is not None:
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        shape = topk_ids.shape
        if layer.apply_router_weight_on_input:  # Each visit becomes a token of its own.
            x = (x.unsqueeze(1) * topk_weights.unsqueeze(-1)).to(x.dtype).flatten(0, 1)
            topk_ids, topk_weights = topk_ids.reshape(-1, 1), torch.ones_like(topk_weights).reshape(-1, 1)
        activation = self.activation
        if isinstance(activation, str):
            y = expert_block(
                x,
                up,
                down,
                topk_ids,
                topk_weights,
                gate=activation,
                up_bias=up_bias,
                down_bias=down_bias,
                activations=self.activations,
            )
        else:

            def run(rows: Tensor, offsets: Tensor) -> Tensor:
                sums = grouped_linear(rows, up, offsets, up_bias, activations=self.activations)
                return grouped_linear(
                    activation(sums), down, offsets, down_bias, activations=self.activations
                )

            y = mix_experts(x, topk_ids, topk_weights, up.shape[0], run).to(x.dtype)
        return y.unflatten(0, shape).sum(1) if layer.apply_router_weight_on_input else y


def method_for(config: Any, layer: torch.nn.Module, prefix: str) -> Any:
    if isinstance(layer, _internals.LinearBase):
        return NybbleLinearMethod(prefix, _internals.UnquantizedLinearMethod)
    if isinstance(layer, _internals.ParallelLMHead):
        return NybbleLinearMethod(prefix, _internals.UnquantizedEmbeddingMethod, may_round=False)
    if isinstance(layer, _internals.RoutedExperts):
        return NybbleExpertsMethod(prefix, layer)
    if isinstance(layer, _internals.Attention | _internals.MLAAttention):
        return _internals.BaseKVCacheMethod(config)  # Takes the checkpoint's scales for an 8-bit cache.
    return None
