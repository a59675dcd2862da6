"""The functions of diffusers that nybble wraps, since no hook reaches them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModelMixin
from diffusers.hooks import group_offloading
from diffusers.loaders import FluxLoraLoaderMixin, PeftAdapterMixin, single_file_model, single_file_utils
from diffusers.quantizers import auto

from ..._models import hosts
from ..._models.footprint import packed_weights
from ..._models.offload import offload
from ..._models.outlines import showing_outlines
from ..._models.recipe import Recipe
from .._hosts import is_enabled
from .._wrapping import get_memory_footprint, without_copying, wrap
from ..transformers._config import METHOD, AsStoredConfig, NybbleConfig, config_of, is_readable
from . import _single_file
from ._files import first_mark
from ._internals import FLUX_LORA_MEMBERS
from ._quantizer import Quantizer, describe
from ._saving import save_pretrained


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
        mark = None if quantizer else first_mark(settings["loaded_keys"])
        if mark and mark not in settings["model"].state_dict():
            raise ValueError(
                f"this model is quantized, as {mark} shows, but its config.json does not say so; "
                "pass quantization_config=NybbleConfig()"
            )
        return original(*args, **kwargs)

    if settings["state_dict"] is not None:  # Its mapping of the file would stay in memory beside the model.
        settings["state_dict"].clear()

    def load(dense: dict[str, torch.Tensor]) -> Any:
        settings["state_dict"] = dense
        return original(*call.args, **call.kwargs)

    return quantizer.run(load, settings["resolved_model_file"], settings)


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


def _offload_groups(original: Callable[..., None], module: Any, config: Any) -> None:
    offload(module, config.offload_to_disk_path)
    if config.offload_to_disk_path and packed_weights(module):
        module._has_groups_on_disk = True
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
    wrap(ModelMixin, "save_pretrained", save_pretrained)
    wrap(single_file_model.FromOriginalModelMixin, "from_single_file", _single_file.from_single_file)
    wrap(single_file_model, "dispatch_model", without_copying)
    wrap(PeftAdapterMixin, "load_lora_adapter", without_copying)
    wrap(single_file_utils, "load_state_dict", _single_file.note_file)
    wrap(single_file_model, "_should_convert_state_dict_to_diffusers", _single_file.refuse_codes)
    wrap(ModelMixin, "num_parameters", _num_parameters)
    wrap(ModelMixin, "get_memory_footprint", get_memory_footprint)
    wrap(DiffusionPipeline, "enable_sequential_cpu_offload", _offload_sequentially)
    wrap(group_offloading, "_apply_group_offloading", _offload_groups)
    for name in FLUX_LORA_MEMBERS:
        wrap(FluxLoraLoaderMixin, name, _compare_shapes)
