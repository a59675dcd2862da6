"""The methods of transformers that nybble wraps, since no hook reaches them."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel
from transformers.integrations import PeftAdapterMixin, is_deepspeed_zero3_enabled
from transformers.quantizers import AutoQuantizationConfig, register_quantization_config, register_quantizer

from ... import _native
from ..._models import hosts
from ..._models.dequantize import dequantize_layers
from ..._models.footprint import packed_weights
from ..._models.offload import running_device
from ..._models.recipe import Recipe
from ...nn import Embedding
from .._wrapping import get_memory_footprint, without_copying, wrap
from . import _generation, _host, _routing, _saving, _ties, _trl
from ._blocks import join_blocks
from ._config import METHOD, AsStoredConfig, NybbleConfig, config_of
from ._files import detach_from_files, unmapped_tensors, weight_file_names
from ._quantizer import Quantizer, dialect_to_save, mark_quantized, opened, state_to_save


class _Transformers:
    describe = staticmethod(_host.describe)

    def adopt(self, model: torch.nn.Module, recipe: Recipe) -> None:
        _ties.set_aside(model)
        join_blocks(model)
        if isinstance(model, PreTrainedModel):
            mark_quantized(model, config_of(recipe))


def _on_running_devices(device_map: dict[str, Any]) -> dict[str, Any]:
    """For an adapter. No hook would fetch its tensors, and transformers would not read those for the disk."""
    device = running_device(device_map)
    return {name: device if str(place) in ("cpu", "disk") else place for name, place in device_map.items()}


def _load_adapter(load: Callable[..., Any], model: Any, state: Any, files: Any, settings: Any) -> Any:
    """peft saves an embedding or a head beside its adapter. A packed one was frozen, so the model has it."""
    if state := state or unmapped_tensors(files):
        state = {name: value for name, value in state.items() if ".base_layer.weight." not in name}
    if settings.device_map:
        settings = dataclasses.replace(settings, device_map=_on_running_devices(settings.device_map))
    return load(model, state, files, settings)


def _load_pretrained_model(
    original: Callable[..., Any],
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    **rest: Any,
) -> Any:
    quantizer = load_config.hf_quantizer
    load = functools.partial(original, **rest)
    if isinstance(getattr(model, "hf_quantizer", None), Quantizer):  # The model is already there.
        load = functools.partial(_load_adapter, load)
    if isinstance(quantizer, Quantizer) and hasattr(quantizer, "_loader"):
        load = functools.partial(quantizer._loader.run, load)
        if isinstance(quantizer.quantization_config, AsStoredConfig):
            return load(model, quantizer._loader.opened.tensors, None, load_config)
    elif opened.get() is None or is_deepspeed_zero3_enabled():  # DeepSpeed reads the files its own way.
        return load(model, state_dict, checkpoint_files, load_config)

    def read() -> Any:
        unmapped = unmapped_tensors(checkpoint_files) if state_dict is None else None
        result = load(model, unmapped or state_dict, checkpoint_files, load_config)
        if unmapped is None:
            detach_from_files(model)
        return result

    return _native.while_unchanged(checkpoint_files or [], read)


@contextlib.contextmanager
def _without_our_config(config: Any) -> Iterator[None]:
    """A dense model may have been built from a quantized model's config."""
    ours = {name: value for name, value in vars(config).items() if isinstance(value, NybbleConfig)}
    for name in ours:
        delattr(config, name)
    try:
        yield
    finally:
        vars(config).update(ours)


def _save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    dialect = kwargs.pop("dialect", None)
    call = inspect.signature(original).bind(model, *args, **kwargs)
    folder = call.arguments["save_directory"]
    _saving.check_destination(model, folder)
    weights = list(packed_weights(model).values())
    saves_only_adapter = getattr(model, "_hf_peft_config_loaded", False)
    writes_weights = call.arguments.get("is_main_process", True) and not saves_only_adapter
    if not weights:
        with _without_our_config(model.config):
            result = original(model, *args, **kwargs)
        if writes_weights and getattr(model, "_was_packed", False) and not hasattr(model, "hf_quantizer"):
            _saving.update_side_configs(folder, {})
        return result
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):  # Only a part of it was quantized.
        mark_quantized(model, AsStoredConfig(weights[0].format))
    # The quantizer restores the original names on whole weights. transformers must not repeat that on parts.
    call.arguments["save_original_format"] = False
    context = contextvars.copy_context()
    context.run(state_to_save.set, call.arguments.get("state_dict"))
    context.run(dialect_to_save.set, dialect)
    with _saving.removing_stale_layout(folder, weight_file_names(call.arguments.get("variant"))):
        result = context.run(original, *call.args, **call.kwargs)
    if writes_weights:
        _saving.update_side_configs(folder, model.config.quantization_config)
    return result


def _num_parameters(
    original: Callable[..., int], model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """A tied table counts once, as an embedding."""
    weights = {} if only_trainable else packed_weights(model, remove_duplicate=False)
    tied = _ties.tied_names(model)
    counted = {}
    for path, weight in weights.items():
        is_table = isinstance(model.get_submodule(path), Embedding)
        if not (exclude_embeddings if is_table else f"{path}.weight" in tied):
            counted[id(weight)] = weight.shape.numel()
    return original(model, only_trainable, exclude_embeddings) + sum(counted.values())


def _resize_tables(
    original: Callable[..., Any],
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """New rows are there to be trained, so packed tables become dense."""
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    tied = _ties.tied_names(model)
    paths = [
        path
        for path in packed_weights(model, remove_duplicate=False)
        if model.get_submodule(path) in tables or f"{path}.weight" in tied
    ]
    if paths:
        rows = tables[0].weight.shape[0]
        if new_num_tokens in (None, rows) and rows % (pad_to_multiple_of or 1) == 0:
            return tables[0]
        dequantize_layers(model, paths)
        _ties.restore(model)
    return original(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


@functools.cache
def install() -> None:
    """Teaches transformers about packed layers. Nothing changes for a model that has none.

    `enable`, making a `NybbleConfig`, and loading or quantizing a model call this. It acts only once.
    """
    register_quantization_config(METHOD)(NybbleConfig)
    register_quantizer(METHOD)(Quantizer)
    _trl.install()
    hosts.register(_Transformers())
    wrap(PreTrainedModel, "from_pretrained", _routing.from_pretrained)
    wrap(AutoQuantizationConfig, "from_dict", _routing.config_from_dict)
    wrap(PreTrainedModel, "_load_pretrained_model", _load_pretrained_model)
    wrap(PreTrainedModel, "save_pretrained", _save_pretrained)
    wrap(PeftAdapterMixin, "load_adapter", without_copying)
    wrap(PreTrainedModel, "num_parameters", _num_parameters)
    wrap(PreTrainedModel, "get_memory_footprint", get_memory_footprint)
    wrap(PreTrainedModel, "resize_token_embeddings", _resize_tables)
    wrap(GenerationMixin, "_sample", _generation.sample)
