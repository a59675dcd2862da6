"""Gives vLLM's model the checkpoint as `nybble.load` reads it."""

import functools
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ..._core.checkpoints import load
from ..._core.tensors import QuantizedTensor
from . import NAME
from ._gates import offer_gates
from ._holding import Holder
from ._internals import DefaultModelLoader, UnquantizedEmbeddingMethod, logger
from ._norms import take_norms
from ._stand_ins import Source, Stored


def _report_decoding(name: str) -> None:
    logger.warning("nybble decodes %s, as vLLM's code for this model needs its values", name)


def _read(loader: Any, model_config: Any, model: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    if getattr(model, "secondary_weights", ()):
        raise ValueError("nybble cannot serve this model: vLLM gathers its weights from several checkpoints")
    folder, *_ = loader._prepare_weights(
        model_config.model, None, model_config.revision, False, ["*.safetensors"]
    )
    loader.counter_before_loading_weights = time.perf_counter()  # For the time that vLLM logs.
    values = load(folder, mmap=True)
    quantized = {name: value for name, value in values.items() if isinstance(value, QuantizedTensor)}
    if not quantized:
        raise ValueError(
            f"{model_config.model} has no quantized layer; write a quantized copy with `nybble quantize`, "
            "or leave out `--quantization nybble`"
        )
    for name, q in quantized.items():  # Where nybble rounds activations, it finds a scale for each token.
        for part in _native.input_names(name, q.global_scale_divides):
            values.pop(part, None)
    config = model_config.hf_config.to_json_string(use_diff=False)
    transposed = set(_native.transposed(list(quantized), config))
    for name, value in values.items():
        if isinstance(value, QuantizedTensor):
            outline = torch.empty(value.shape, dtype=model_config.dtype, device="meta")
            stored = Stored(name, value, model_config.dtype, _report_decoding)
            value = Source.of(stored, outline.mT if name in transposed else outline)
        yield name, value
    for layer in model.modules():
        if isinstance(method := getattr(layer, "quant_method", None), Holder):
            method.finish_reloading(layer)


def _unchecked_parameters(model: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those that vLLM leaves uninitialized, and takes on trust, or counts as loaded once any part is."""
    for path, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, UnquantizedEmbeddingMethod) and not layer.weight.is_meta:
            yield f"{path}.weight", layer.weight.data[:1]
        elif isinstance(method, Holder) and getattr(layer, "bias", None) is not None:
            yield f"{path}.bias", layer.bias.data


def _load_all(load_weights: Any, loader: Any, model: torch.nn.Module, model_config: Any) -> None:
    """vLLM would serve a quantized model whatever its checkpoint lacks."""
    offer_gates(model)
    take_norms(model)
    if model_config.runner_type == "draft":  # It may borrow from the model that it serves.
        load_weights(loader, model, model_config)
        return
    if loader.enable_weights_track is None:
        # By its rule for unquantized models. The other one misses parameters that have two names.
        track = loader.track_weights_loading
        loader.track_weights_loading = lambda model, loaded, **_: track(model, loaded)
        loader.enable_weights_track = True
    for _, value in _unchecked_parameters(model):
        value.fill_(torch.nan)
    load_weights(loader, model, model_config)
    for name, value in _unchecked_parameters(model):
        if value.isnan().any():
            raise ValueError(f"the checkpoint lacks part of {name}, or has NaN there")


@functools.cache
def install() -> None:
    """A loader of our own would need `--load-format` too. Models of any other quantization pass through."""
    # vLLM's other way to reload writes into the parameters' own memory, which stand-ins do not have.
    if os.environ.get("VLLM_RELOAD_MODE") == "direct":
        raise ValueError("nybble reloads weights layer by layer; unset VLLM_RELOAD_MODE")
    os.environ["VLLM_RELOAD_MODE"] = "layerwise"
    theirs, their_load = DefaultModelLoader.get_all_weights, DefaultModelLoader.load_weights

    @functools.wraps(theirs)
    def get_all_weights(loader: Any, model_config: Any, model: torch.nn.Module) -> Any:
        return (_read if model_config.quantization == NAME else theirs)(loader, model_config, model)

    @functools.wraps(their_load)
    def load_weights(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
        load = functools.partial(_load_all, their_load) if model_config.quantization == NAME else their_load
        load(loader, model, model_config)

    DefaultModelLoader.get_all_weights, DefaultModelLoader.load_weights = get_all_weights, load_weights
