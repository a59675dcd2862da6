"""The way from stand-ins to packed weights, and back to new ones when vLLM reloads."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.tensors import PackedWeight, overwrite, packed_on
from . import NAME, _internals
from ._assembly import Weight, check_complete, replay
from ._rounding import permitted, report_if_futile, setting_of
from ._stand_ins import Copy, Record, Target

LOAD_FORMATS = ("auto", "hf", "safetensors")

Held = PackedWeight | Tensor


def _check_options(config: Any) -> None:
    load_format, offload = config.load_config.load_format, config.offload_config
    if load_format not in LOAD_FORMATS:
        raise ValueError(f"nybble reads checkpoints itself; leave out `--load-format {load_format}`")
    if offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0:
        raise ValueError("nybble cannot offload packed weights; leave out the `offload` options")
    if _internals.envs.VLLM_BATCH_INVARIANT:
        raise ValueError("the last bits of nybble's results depend on the batch; unset VLLM_BATCH_INVARIANT")
    if not isinstance(config.additional_config, dict):
        raise TypeError("nybble adds its layouts to `additional_config`; pass a dict")
    setting_of(config)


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


class Holder:
    """What the methods of all layers share."""

    def __init__(self, prefix: str, may_round: bool = True) -> None:
        self.prefix, self.may_round = prefix, may_round
        self.activations: str | None = None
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
                    replay(copies[name], after.data)
                else:  # A bias, or a head's weight that is tied to the embedding.
                    layer.register_parameter(name, before)
            _internals.record_metadata_for_reloading(layer)
        method.process_weights_after_loading(layer)

    def placed(self, weight: Weight, dtype: torch.dtype) -> Held:
        if isinstance(weight, Tensor):
            values = weight.to(self.device, dtype, copy=True).contiguous()
            return torch.nn.Parameter(values, requires_grad=False)
        return packed_on(weight, self.device)

    def assembled(self, copies: dict[str, list[Copy]]) -> dict[str, Held]:
        """What takes the place of the stand-ins, by the name of its parameter."""
        raise NotImplementedError

    def hold(self, layer: Any, copies: dict[str, list[Copy]]) -> None:
        weights = self.assembled(copies)
        if self.may_round and not self.weights:  # After a reload, graphs still hold the first choice.
            self.activations = permitted(self.config, itertools.chain(*copies.values()))
            for weight in weights.values():
                if isinstance(weight, PackedWeight):
                    report_if_futile(self.config, self.activations, weight._outline)
        self.keep(list(weights.values()))
        for name in copies:
            delattr(layer, name)
        for name, weight in zip(weights, self.weights, strict=True):
            layer.register_parameter(name, _storage_of(weight))

    def keep(self, new: list[Held]) -> None:
        """After the first time, graphs hold the weights' addresses."""
        if not self.weights:
            self.weights = new
            self.extend_compile_key()
        elif len(new) != len(self.weights) or not all(map(_overwritten, self.weights, new)):
            raise self.mismatch()

    def finish_reloading(self, layer: Any) -> None:
        """vLLM overlooks what a model copies without a `weight_loader`, as gpt-oss does its experts."""
        targets = (each for each in layer.parameters(recurse=False) if isinstance(each, Target))
        if self.weights and any(target.whole.copies for target in targets):
            self.keep(list(self.assembled(self.take_copies(layer)).values()))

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
            constants = [self.prefix, self.activations, *map(_layout_of, self.weights)]
            key = repr([config.additional_config.get(NAME), *constants])
            config.additional_config[NAME] = hashlib.sha256(key.encode()).hexdigest()
