"""What vLLM calls a layer's quantization method: it makes the parameters, packs them and multiplies."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.ops import grouped_linear, linear
from ..._core.routing import sort_by_expert
from ..._core.tensors import PackedWeight, overwrite, packed_on
from . import NAME, _internals
from ._activations import activation_of
from ._assembly import Weight, assemble_matrix, assemble_stack, check_complete, is_quantized
from ._loader import LOAD_FORMATS
from ._stand_ins import Copy, Record, Target

Held = PackedWeight | Tensor


def _check_options(config: Any) -> None:
    load_format, offload = config.load_config.load_format, config.offload_config
    if load_format not in LOAD_FORMATS:
        raise ValueError(f"nybble reads checkpoints itself; leave out `--load-format {load_format}`")
    if offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0:
        raise ValueError("nybble cannot offload packed weights; leave out the `offload` options")
    if not isinstance(config.additional_config, dict):
        raise TypeError("nybble adds its layouts to `additional_config`; pass a dict")


def _storage_of(weight: Held) -> Tensor:
    return weight._storage if isinstance(weight, PackedWeight) else weight


def _layout_of(weight: Held) -> str:
    return f"{weight._layout} {weight.nbytes}" if isinstance(weight, PackedWeight) else str(weight.shape)


def _overwritten(old: Held, new: Held) -> bool:
    if isinstance(old, PackedWeight):
        return isinstance(new, PackedWeight) and overwrite(old, new) is old
    if isinstance(new, PackedWeight) or old.shape != new.shape:
        return False
    old.copy_(new)
    return True


class _Loading:
    """The way from stand-ins to packed weights, which all layers share."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.config = _internals.get_current_vllm_config()
        _check_options(self.config)
        self.device = torch.empty(0, device=self.config.device_config.device).device
        self.weights: list[Held] = []

    def add_target(
        self, layer: Any, name: str, shape: Sequence[int], dtype: torch.dtype, attributes: dict[str, Any]
    ) -> None:
        record = Record(f"{self.prefix}.{name}", shape, self.device)
        target = Target.of(record, torch.empty(shape, dtype=dtype, device="meta"))
        vars(target).update(attributes)
        layer.register_parameter(name, target)

    def take_copies(self, layer: Any) -> dict[str, list[Copy]]:
        """For each stand-in, by name."""
        copies = {}
        for name, target in layer.named_parameters(recurse=False):
            if isinstance(target, Target):
                copies[name] = target.whole.take()
                check_complete(target.whole.name, target.shape, copies[name])
        return copies

    def give_back(self, layer: Any, method: Any, create: Callable[[], None], copies: dict[str, Any]) -> None:
        """Makes an unquantized layer what it would have been without nybble."""
        if self.weights:
            raise self.mismatch()
        old = dict(layer.named_parameters(recurse=False))
        with self.device:
            layer.quant_method = method
            create()
            for name, before in old.items():
                after = getattr(layer, name)
                if name in copies:
                    vars(after).update({k: v for k, v in vars(before).items() if not hasattr(after, k)})
                    del after.whole, after.outline
                    for view, source in copies[name]:
                        after.data.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(source)
                else:  # A bias, or a head's weight that is tied to the embedding.
                    layer.register_parameter(name, before)
            _internals.record_metadata_for_reloading(layer)
        method.process_weights_after_loading(layer)

    def placed(self, weight: Weight, dtype: torch.dtype) -> Held:
        if isinstance(weight, Tensor):
            values = weight.to(self.device, dtype, copy=True).contiguous()
            return torch.nn.Parameter(values, requires_grad=False)
        return packed_on(weight, self.device)

    def hold(self, layer: Any, targets: Sequence[str], weights: dict[str, Held]) -> None:
        """Puts `weights` in place of the stand-ins. After the first time, graphs hold their addresses."""
        new = list(weights.values())
        if not self.weights:
            self.weights = new
            self.extend_compile_key()
        elif len(new) != len(self.weights) or not all(map(_overwritten, self.weights, new)):
            raise self.mismatch()
        for name in targets:
            delattr(layer, name)
        for name, weight in zip(weights, self.weights, strict=True):
            layer.register_parameter(name, _storage_of(weight))

    def mismatch(self) -> ValueError:
        return ValueError(
            f"{self.prefix} cannot be reloaded with weights of another format, block size or number of "
            "global scales; restart vLLM with the new checkpoint"
        )

    def extend_compile_key(self) -> None:
        """Layouts are constants of a compiled graph, and vLLM checks none when it reuses one from its cache.

        A model within a model has a config of its own, and either may be compiled.
        """
        for config in (self.config, _internals.get_current_vllm_config_or_none() or self.config):
            key = repr([config.additional_config.get(NAME), self.prefix, *map(_layout_of, self.weights)])
            config.additional_config[NAME] = hashlib.sha256(key.encode()).hexdigest()


class NybbleLinearMethod(_Loading, _internals.LinearMethodBase):  # type: ignore[misc]
    def __init__(self, prefix: str, unquantized: Callable[[], Any]) -> None:
        super().__init__(prefix)
        self.unquantized = unquantized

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
        self.add_target(layer, "weight", self.shape, params_dtype, {"input_dim": 1, "output_dim": 0, **attributes})

    def process_weights_after_loading(self, layer: Any) -> None:
        copies = self.take_copies(layer)
        if self.weights and not copies:  # vLLM may ask twice.
            return
        if not is_quantized(copies.get("weight", ())):
            method = self.unquantized()
            arguments = (layer, *self.sizes, self.dtype)
            self.give_back(layer, method, lambda: method.create_weights(*arguments, **self.attributes), copies)
            return
        runs = assemble_matrix(self.prefix, self.shape, copies["weight"])
        # vLLM's LoRA layers look for `weight_packed` to find the device.
        names = ["weight_packed", *(f"weight_packed_{index}" for index in range(1, len(runs)))]
        self.hold(layer, ["weight"], {n: self.placed(run, self.dtype) for n, run in zip(names, runs, strict=True)})

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(self.weights) == 1 and isinstance(self.weights[0], PackedWeight):
            return linear(x, self.weights[0], bias)
        y = torch.cat([x @ w.T if isinstance(w, Tensor) else linear(x, w) for w in self.weights], -1)
        return y if bias is None else y + bias


class NybbleExpertsMethod(_Loading, _internals.FusedMoEMethodBase):  # type: ignore[misc]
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
                bias = torch.nn.Parameter(torch.zeros(shape[:2], dtype=params_dtype), requires_grad=False)
                vars(bias).update(attributes)
                layer.register_parameter(name.replace("weight", "bias"), bias)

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
        stacks = {
            f"{name}_packed": self.placed(assemble_stack(f"{self.prefix}.{name}", shape, copies[name]), self.dtype)
            for name, shape in self.shapes.items()
        }
        self.hold(layer, list(self.shapes), stacks)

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
        up, down = self.weights
        assert isinstance(up, PackedWeight)
        assert isinstance(down, PackedWeight)
        count, top_k = up.shape[0], topk_ids.shape[1]
        chosen = topk_ids if layer.expert_map is None else torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        # -1 marks padding, and another rank's expert. Rows past the last expert give zeros.
        order, offsets = sort_by_expert(chosen % (count + 1), count)
        rows = x[order // top_k]
        if layer.apply_router_weight_on_input:
            rows = (rows * topk_weights.flatten()[order, None]).to(x.dtype)
        rows = self.activation(grouped_linear(rows, up, offsets, getattr(layer, "w13_bias", None)))
        rows = grouped_linear(rows, down, offsets, getattr(layer, "w2_bias", None))
        y = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, topk_ids.shape)
        if not layer.apply_router_weight_on_input:
            y = y * topk_weights.unsqueeze(-1)
        return y.sum(1).to(x.dtype)


def method_for(config: Any, layer: torch.nn.Module, prefix: str) -> Any:
    if isinstance(layer, _internals.LinearBase):
        return NybbleLinearMethod(prefix, _internals.UnquantizedLinearMethod)
    if isinstance(layer, _internals.ParallelLMHead):
        return NybbleLinearMethod(prefix, _internals.UnquantizedEmbeddingMethod)
    if isinstance(layer, _internals.RoutedExperts):
        return NybbleExpertsMethod(prefix, layer)
    if isinstance(layer, _internals.Attention | _internals.MLAAttention):
        return _internals.BaseKVCacheMethod(config)  # Takes the checkpoint's scales for an 8-bit cache.
    return None
