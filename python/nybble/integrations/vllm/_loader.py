"""Gives vLLM's model the checkpoint as `nybble.load` reads it."""

import functools
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ..._core.tensors import QuantizedTensor, load
from . import NAME
from ._internals import DefaultModelLoader, init_logger
from ._stand_ins import Source, Stored

LOAD_FORMATS = ("auto", "hf", "safetensors")
_logger = init_logger("vllm.nybble")  # vLLM prints only what is logged under its own name.


def _report_decoding(name: str) -> None:
    _logger.warning("nybble decodes %s, as vLLM's code for this model needs its values", name)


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
    for name, q in quantized.items():  # nybble does not round activations.
        values.pop(_native.input_scale_name(name, q), None)
    config = model_config.hf_config.to_json_string(use_diff=False)
    transposed = set(_native.transposed(list(quantized), config))
    for name, value in values.items():
        if isinstance(value, QuantizedTensor):
            outline = torch.empty(value.shape, dtype=model_config.dtype, device="meta")
            stored = Stored(name, value, model_config.dtype, _report_decoding)
            value = Source.of(stored, outline.mT if name in transposed else outline)
        yield name, value


@functools.cache
def install() -> None:
    """A loader of our own would need `--load-format` too. Models of any other quantization pass through."""
    # vLLM's other way to reload writes into the parameters' own memory, which stand-ins do not have.
    if os.environ.get("VLLM_RELOAD_MODE") == "direct":
        raise ValueError("nybble reloads weights layer by layer; unset VLLM_RELOAD_MODE")
    os.environ["VLLM_RELOAD_MODE"] = "layerwise"
    theirs = DefaultModelLoader.get_all_weights

    @functools.wraps(theirs)
    def get_all_weights(loader: Any, model_config: Any, model: torch.nn.Module) -> Any:
        return (_read if model_config.quantization == NAME else theirs)(loader, model_config, model)

    DefaultModelLoader.get_all_weights = get_all_weights
