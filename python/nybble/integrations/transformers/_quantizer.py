"""nybble as one of transformers' quantization methods."""

import contextvars
import logging
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer

from ..._models.dequantize import dequantize_layers
from ..._models.footprint import footprint, packed_weights
from .._hosts import prepare_for_adapters
from . import _saving, _ties, _trl
from ._blocks import join_blocks
from ._config import METHOD, AsStoredConfig, NybbleConfig
from ._files import holds_codes, unmapped_tensors
from ._loader import Loader, Opened

UNSHARDED = "transformers cannot shard packed weights; use the layers of nybble.distributed"

# What nybble has read, while transformers builds the model for it.
opened: contextvars.ContextVar[Opened | None] = contextvars.ContextVar("opened", default=None)
# The arguments of `save_pretrained` that transformers does not pass to a quantizer.
state_to_save: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar("state", default=None)
dialect_to_save: contextvars.ContextVar[str | None] = contextvars.ContextVar("dialect", default=None)


def _refuse_codes(unmapped: dict[str, Any]) -> None:
    """transformers takes a dialect that it does not know for unquantized, and would cast its codes."""
    for name, tensor in unmapped.items():
        if holds_codes(name, tensor):
            raise ValueError(f"{name} is already quantized; open this model with nybble.from_pretrained")


def _keep_types_in_peft(model: Any) -> None:
    """`prepare_model_for_kbit_training` would cast the model to float32, which is off the fast path.

    It spares only methods that it knows, and this flag, HQQ's, is the one that does nothing else.
    """
    model.hqq_quantized = True


class Quantizer(HfQuantizer):  # type: ignore[misc]
    """The `hf_quantizer` of a model with packed layers."""

    __module__ = "nybble.integrations.transformers"  # Pickles name the class where it will stay.

    is_trainable = True
    is_compileable = True
    loaded_inputs: dict[str, Any] | None = None  # What the model's checkpoint said of activations.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        prepare_for_adapters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        prepare_for_adapters()

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if self.pre_quantized:
            raise ValueError("this config.json names nybble, which has no dialect; save with save_pretrained")

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(UNSHARDED)
        config = self.quantization_config
        source = opened.get() if isinstance(config, AsStoredConfig) else config.recipe()
        if source is None:
            raise ValueError("this `quantization_config` is of a quantized checkpoint; pass a NybbleConfig")
        if isinstance(source, Opened):
            stored = source.tensors
        else:
            stored = unmapped_tensors(kwargs.get("checkpoint_files")) or {}
            _refuse_codes(stored)
        self._loader = Loader(model, stored, source, [*config.skip, *_trl.weights_it_reads(model)])
        self.loaded_inputs = self._loader.opened.inputs

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        if hasattr(self, "_loader") and isinstance(self.quantization_config, AsStoredConfig):
            return self._loader.with_stackers(weight_conversions)
        return weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        packed = self._loader.bytes_per_weight if hasattr(self, "_loader") else {}
        return packed.get(param_name, param.element_size())

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return hasattr(self, "_loader")  # An adapter's tensors, which come later, are not its concern.

    def get_quantize_ops(self) -> Loader:
        return self._loader

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._loader.finish(self.quantization_config.activations)
        del self._loader
        _keep_types_in_peft(model)
        join_blocks(model)
        logging.getLogger("nybble").info("%s", footprint(model))
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        before = model.dtype
        dequantize_layers(model, packed_weights(model, remove_duplicate=False), dtype)
        _ties.restore(model)
        for parameter in model.parameters() if dtype is not None else ():
            if parameter.dtype == before:
                parameter.data = parameter.data.to(dtype)
        for each in [each for each in model.modules() if getattr(each, "is_quantized", False)]:
            self.remove_quantization_config(each)
        return model

    def remove_quantization_config(self, model: Any) -> None:
        super().remove_quantization_config(model)
        vars(model).pop("hqq_quantized", None)
        model._was_packed = True  # It may be saved over its checkpoint, whose side configs must then go.

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # `save_pretrained` saves only the adapter.
            return None, {}
        return _saving.stored_tensors(model, state_to_save.get(), dialect_to_save.get()), {}


def mark_quantized(model: Any, config: NybbleConfig) -> None:
    """Leaves `model` as transformers leaves one that it loaded with `config`."""
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        model.hf_quantizer = Quantizer(config, pre_quantized=False)
    model.is_quantized = True
    _keep_types_in_peft(model)
    model.quantization_method = METHOD
    model.config.quantization_config = config
