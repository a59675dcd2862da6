"""`from_single_file` for files that are to be quantized, or already are, as ComfyUI's may be.

diffusers renames and cuts up the file's tensors. Quantized layers go through that code as StandIns, and the
quantizer takes them from the result.
"""

import contextvars
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diffusers.loaders.single_file_utils import load_single_file_checkpoint

from ... import _native
from ..._core import checkpoints
from ..._core.tensors import QuantizedTensor
from .._hosts import is_enabled
from ..transformers._config import NybbleConfig, as_stored_config
from ..transformers._conversions import StandIn
from ..transformers._files import detach_from_files, read_state_dict
from ..transformers._loading import HUB_OPTIONS
from ._files import first_mark
from ._quantizer import release_file

# During `from_single_file`: whether another library was asked to read the file.
_has_other_quantizer = contextvars.ContextVar("has_other_quantizer", default=True)
# The file that diffusers read last. Only it knows where a link to the Hub led.
_last_read = contextvars.ContextVar[str]("last_read")


def note_file(original: Callable[..., Any], checkpoint_file: Any, *args: Any, **kwargs: Any) -> Any:
    _last_read.set(checkpoint_file)
    return original(checkpoint_file, *args, **kwargs)


def _load_mapped(load: Callable[..., Any], path: Path, state: dict[str, Any], given: Any) -> Any:
    """`state` is the file as diffusers read it, and keeps that one's metadata."""
    state.clear()
    tensors = read_state_dict(path)
    tensors, release = (tensors, None) if tensors else checkpoints.load_mapped(path)
    if release is not None:
        release_file.set(release)
    format = checkpoints.main_format(tensors)
    config = given if format is None else as_stored_config(given, format, str(path))
    tensors = checkpoints.without_input_scales(tensors, str(path), getattr(config, "activations", None))
    state |= {
        name: StandIn(x, release) if isinstance(x, QuantizedTensor) else x for name, x in tensors.items()
    }
    del tensors  # So that each layer is freed once it is packed.
    model = load(config)
    detach_from_files(model, release_file.get())
    return model


def _load(original: Callable[..., Any], cls: type, source: Any, kwargs: dict[str, Any]) -> Any:
    given = kwargs.get("quantization_config")
    _has_other_quantizer.set(not isinstance(given, NybbleConfig | None))
    is_asked = isinstance(given, NybbleConfig) or (given is None and is_enabled())
    if not is_asked or not isinstance(source, str | os.PathLike):
        return original(cls, source, **kwargs)
    options = {name: kwargs[name] for name in (*HUB_OPTIONS, "disable_mmap") if name in kwargs}
    state = load_single_file_checkpoint(source, **options)
    path = Path(_last_read.get())

    def load(config: Any) -> Any:
        return original(cls, state, **kwargs | {"quantization_config": config})

    if path.suffix != ".safetensors" or (given is None and first_mark(state) is None):
        return load(given)
    return _native.while_unchanged([path], lambda: _load_mapped(load, path, state, given))


def from_single_file(
    original: Callable[..., Any], cls: type, pretrained_model_link_or_path_or_dict: Any = None, **kwargs: Any
) -> Any:
    return contextvars.copy_context().run(_load, original, cls, pretrained_model_link_or_path_or_dict, kwargs)


def refuse_codes(original: Callable[..., bool], expected: dict[str, Any], found: dict[str, Any]) -> bool:
    """Wraps a step that sees the file's own names. If a mark is left, nybble has not read the file."""
    if not _has_other_quantizer.get() and (mark := first_mark(found.keys() - expected.keys())):
        raise ValueError(
            f"from_single_file: the file is already quantized, as {mark} shows; call nybble.enable(), and "
            "give the safetensors file's path to the model's own class. A pipeline can then take that model"
        )
    return original(expected, found)
