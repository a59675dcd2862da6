"""The functions of diffusers that nybble wraps, since no hook reaches them."""

import functools
import inspect
import json
import warnings
from collections.abc import Callable
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModelMixin
from diffusers.hooks import group_offloading
from diffusers.loaders import FluxLoraLoaderMixin
from diffusers.quantizers import auto

from ... import _native
from ..._models import hosts
from ..._models.footprint import packed_weights
from ..._models.offload import offload
from ..._models.outlines import showing_outlines
from ..._models.recipe import Recipe
from ...nn import _pop_weight
from .._hosts import is_enabled
from .._wrapping import get_memory_footprint, wrap
from ..transformers._config import METHOD, AsStoredConfig, NybbleConfig, config_of, is_readable
from ..transformers._saving import without_wrappers
from ._internals import FLUX_LORA_MEMBERS
from ._quantizer import Quantizer, describe, forget_quantization_config


class _Diffusers:
    describe = staticmethod(describe)

    def adopt(self, model: Any, recipe: Recipe) -> None:
        if isinstance(model, ModelMixin):
            model.hf_quantizer = Quantizer(config_of(recipe))


def _merge_configs(original: Callable[..., Any], cls: type, declared: Any, given: Any) -> Any:
    """Decides who loads a quantized checkpoint."""
    if isinstance(given, NybbleConfig):
        return given
    # diffusers' own ModelOpt checkpoints have a `quant_type`, and hold that library's state, not its dialect.
    if given is None and is_enabled() and is_readable(declared) and "quant_type" not in declared:
        return AsStoredConfig()
    return original(cls, declared, given)


def _load_pretrained_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    settings = call.arguments
    quantizer = settings.get("hf_quantizer")
    if not isinstance(quantizer, Quantizer):
        if any(name.endswith(".weight.settings") for name in settings["loaded_keys"]):
            raise ValueError(
                "this model was saved with packed layers; pass quantization_config=NybbleConfig()"
            )
        return original(*args, **kwargs)

    if settings["state_dict"] is not None:  # Its mapping of the file would stay in memory beside the model.
        settings["state_dict"].clear()

    def load(dense: dict[str, torch.Tensor]) -> Any:
        settings["state_dict"] = dense
        return original(*call.args, **call.kwargs)

    return quantizer.run(load, settings["resolved_model_file"], settings)


def _save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    dialect = kwargs.pop("dialect", None)
    names = [f"{path}.weight" for path in packed_weights(model, remove_duplicate=False)]
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        if not names:
            return original(model, *args, **kwargs)
        model.hf_quantizer = Quantizer(AsStoredConfig())  # Only a part of it was quantized.
    settings = inspect.signature(original).bind(model, *args, **kwargs).arguments
    if settings.get("safe_serialization") is False or settings.get("use_flashpack"):
        raise ValueError("save_pretrained: a quantized model is saved only as safetensors")
    state = model.state_dict()
    state |= {name: _pop_weight(name, state) for name in names}
    state = without_wrappers(model, state)
    dense = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    quantized = {name: value for name, value in state.items() if name not in dense}
    tensors, config, notes = _native.store(quantized, dense, model.to_json_string(), dialect or "")
    for note in notes:
        warnings.warn(note, stacklevel=3)
    model.hf_quantizer.to_save = dense | tensors
    model.register_to_config(quantization_config=json.loads(config))
    try:
        with showing_outlines(model):
            return original(model, *args, **kwargs)
    finally:
        model.hf_quantizer.to_save = {}
        forget_quantization_config(model)


def _num_parameters(
    original: Callable[..., int], model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any
) -> int:
    packed = 0 if only_trainable else sum(weight.shape.numel() for weight in packed_weights(model).values())
    return original(model, only_trainable, *args, **kwargs) + packed


def _offload_sequentially(original: Callable[..., None], pipeline: Any, *args: Any, **kwargs: Any) -> None:
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            offload(component)
    original(pipeline, *args, **kwargs)


def _offload_groups(original: Callable[..., None], module: torch.nn.Module, config: Any) -> None:
    offload(module, config.offload_to_disk_path)
    original(module, config)


def _compare_shapes(
    original: Callable[..., Any], cls: type, transformer: Any, *args: Any, **kwargs: Any
) -> Any:
    with showing_outlines(transformer):
        return original(cls, transformer, *args, **kwargs)


@functools.cache
def install() -> None:
    """Teaches diffusers about packed layers. Nothing changes for a model that has none.

    `enable`, making a `NybbleConfig`, and quantizing a model call this. A second call does nothing.
    """
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = NybbleConfig
    auto.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer
    hosts.register(_Diffusers())
    wrap(auto.DiffusersAutoQuantizer, "merge_quantization_configs", _merge_configs)
    wrap(ModelMixin, "_load_pretrained_model", _load_pretrained_model)
    wrap(ModelMixin, "save_pretrained", _save_pretrained)
    wrap(ModelMixin, "num_parameters", _num_parameters)
    wrap(ModelMixin, "get_memory_footprint", get_memory_footprint)
    wrap(DiffusionPipeline, "enable_sequential_cpu_offload", _offload_sequentially)
    wrap(group_offloading, "_apply_group_offloading", _offload_groups)
    for name in FLUX_LORA_MEMBERS:
        wrap(FluxLoraLoaderMixin, name, _compare_shapes)
