"""nybble as one of diffusers' quantization methods."""

import contextvars
import dataclasses
import logging
from collections.abc import Callable
from typing import Any, cast

import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer
from torch import Tensor

from ... import _native
from ..._core import checkpoints
from ..._core.tensors import QuantizedTensor
from ..._models.dequantize import dequantize_layers
from ..._models.footprint import footprint, packed_weights
from ..._models.hosts import Facts
from ..._models.intake import LEAVE_DENSE, Intake
from .._hosts import prepare_for_adapters
from ..transformers._config import AsStoredConfig, as_stored_config
from ..transformers._conversions import StandIn
from ..transformers._files import detach_from_files
from ._files import has_codes, read_dense, read_quantized

# During `from_single_file`: takes the pages of the mapped file out of memory.
release_file = contextvars.ContextVar[Callable[[], None]]("release_file", default=lambda: None)


def describe(model: torch.nn.Module) -> Facts | None:
    """Of a model, or of a module that wraps one."""
    inner: Any = next((each for each in model.modules() if isinstance(each, ModelMixin)), None)
    if inner is None:
        return None
    in_float32 = set(inner._keep_in_fp32_modules or ())
    dense = {name for name, _ in model.named_parameters() if in_float32.intersection(name.split("."))}
    return Facts(type(inner).__name__, inner.to_json_string(), dense)


def forget_quantization_config(model: Any) -> None:
    """It belongs to one checkpoint, but other models are built from this one's config."""
    model._internal_dict = FrozenDict({k: v for k, v in model.config.items() if k != "quantization_config"})


class Quantizer(DiffusersQuantizer):  # type: ignore[misc]
    """The `hf_quantizer` of a model with packed layers."""

    __module__ = "nybble.integrations.diffusers"  # Pickles name the class where it will stay.

    is_trainable = True
    is_compileable = True
    is_serializable = True
    use_keep_in_fp32_modules = True
    quantization_config: Any
    loaded_inputs: dict[str, Any] | None = None  # What the model's checkpoint said of activations.

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._stored_names: set[str] = set()  # Of the checkpoint's quantized weights.
        self._layers: dict[str, StandIn] = {}  # Those of a single file, until the dense tensors are in place.
        self._dtype = torch.float32
        self.to_save: dict[str, Tensor] = {}
        prepare_for_adapters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        prepare_for_adapters()

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        tensors = read_quantized(checkpoint_files)[0] if has_codes(checkpoint_files) else {}
        format = checkpoints.main_format(tensors)
        if format is None:
            if isinstance(self.quantization_config, AsStoredConfig):
                raise ValueError(f"{checkpoint_files[0]} has no layer that its config.json says is quantized")
            return loaded_keys
        self.quantization_config = as_stored_config(self.quantization_config, format, checkpoint_files[0])
        self._stored_names = {name for name, value in tensors.items() if isinstance(value, QuantizedTensor)}
        self.loaded_inputs = checkpoints.inputs_of(tensors)
        activations = self.quantization_config.activations
        return list(checkpoints.without_input_scales(tensors, checkpoint_files[0], activations))

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype | None:
        self._dtype = torch_dtype or torch.float32
        return torch_dtype

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        forget_quantization_config(model)
        config, facts = self.quantization_config, describe(model)
        is_stored = isinstance(config, AsStoredConfig)
        self._intake = Intake(model, facts, config.skip if is_stored else config.recipe())
        if facts is not None and "state_dict" in kwargs:
            self._prepare_single_file(kwargs["state_dict"], facts)

    def _prepare_single_file(self, state: dict[str, Any], facts: Facts) -> None:
        """Leaves only what diffusers can load. It builds the model in float32, and casts no 8-bit float."""
        intake = self._intake
        for name in state.keys() & intake.expected.keys():
            dtype = torch.float32 if name in facts.dense else self._dtype
            if name in intake.slots:
                intake.slots[name] = dataclasses.replace(intake.slots[name], dtype=dtype)
            if isinstance(state[name], StandIn) and intake.keeps_packed(name):
                self._layers[name] = state.pop(name)
            elif isinstance(state[name], StandIn):
                state[name] = intake.decoded(name, state[name][...].weight)
            elif state[name].dtype == torch.float8_e4m3fn and name not in intake.group_of:
                state[name] = state[name].to(dtype)

    def _take_layers(self, model: Any) -> None:
        device = next((each.device for each in model.parameters() if not each.is_meta), "cpu")
        while self._layers:
            name, layer = self._layers.popitem()
            self._intake.take_quantized(name, layer[...].weight.to(device))
            release_file.get()()

    def _packed_names(self) -> set[str]:
        return self._intake.group_of.keys() | set(filter(self._intake.keeps_packed, self._stored_names))

    def get_special_dtypes_update(self, model: Any, torch_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """For a device map. No type is as large as a format of 4 bits with its scales, so take the next."""
        return dict.fromkeys(self._packed_names(), torch.uint8)

    def run(self, load: Callable[..., Any], files: list[str], settings: dict[str, Any]) -> Any:
        """`load` is diffusers' loader, with its `settings`. It gets only the tensors that stay dense."""
        intake, packed = self._intake, self._packed_names()
        intake.device_map = settings.get("device_map") or {}
        intake.offload_folder = settings.get("offload_folder")
        if strays := self._stored_names - intake.expected.keys():
            raise ValueError(f"the model has no place for {min(strays)}; give its own class, {LEAVE_DENSE}")

        def read() -> Any:
            tensors, release = read_quantized(files) if self._stored_names else (read_dense(files), None)
            cast(Any, intake.model)._fix_state_dict_keys_on_load(tensors)
            dense = {
                name: intake.decoded(name, value) if isinstance(value, QuantizedTensor) else value[...]
                for name, value in tensors.items()
                if name not in packed
            }
            result = load(dense)
            dense.clear()  # diffusers' arguments still hold the dict.
            detach_from_files(intake.model)
            for name in sorted(packed & tensors.keys()):
                if release is None:
                    intake.take_dense(name, tensors[name][...].to(intake.slots[name].dtype))
                else:
                    release()
                    intake.take_quantized(name, checkpoints.read(tensors[name]))
            return result

        return _native.while_unchanged(files, read)

    def check_if_quantized_param(
        self, model: Any, value: Tensor, name: str, *args: Any, **kwargs: Any
    ) -> bool:
        return name in self._intake.group_of

    def create_quantized_param(
        self,
        model: Any,
        value: Tensor,
        name: str,
        device: Any,
        state: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """For `from_single_file`."""
        state[name] = None  # It has memory of its own if diffusers cut it from a larger weight.
        self._intake.take_dense(name, value.to(device, self._intake.slots[name].dtype))
        release_file.get()()

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._take_layers(model)
        self._intake.complete(missing=())
        self._intake.finish(self.quantization_config.activations)
        del self._intake
        # The mark would forbid `to(dtype)`, which `from_pipe` and `save_lora_adapter` call.
        model.is_quantized = False
        logging.getLogger("nybble").info("%s", footprint(model))
        return model

    def get_state_dict_and_metadata(
        self, *args: Any, **kwargs: Any
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        return self.to_save, {}

    def _dequantize(self, model: Any) -> Any:
        dequantize_layers(model, packed_weights(model, remove_duplicate=False))
        return model
