"""Decides which calls of transformers' own `from_pretrained` nybble serves.

Every other loader, from the auto classes to TRL, ends in that method.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers.quantizers import AutoQuantizationConfig

from .._hosts import is_enabled
from ._config import AsStoredConfig, NybbleConfig, is_readable
from ._files import MODELOPT_CONFIG, QWEIGHT_CONFIGS, Source, declared_quantization, has_codes
from ._loading import HUB_OPTIONS, open_model
from ._quantizer import opened
from ._trl import is_trls_default


def _find_configs(source: Source) -> Path | None:
    """The folder of a model's configs. As transformers fetches them, so that its cache serves offline."""
    if os.path.isdir(source.name):
        return Path(source.name, source.subfolder)
    files = ("config.json", "adapter_config.json", MODELOPT_CONFIG, *QWEIGHT_CONFIGS)
    found = [Path(path) for file in files if (path := _cached_file(source, file))]
    return found[0].parent if found else None


def _cached_file(source: Source, file: str) -> str | None:
    try:
        return transformers.utils.cached_file(source.name, file, subfolder=source.subfolder, **source.hub)
    except (OSError, ValueError):  # If the model needs this file, transformers will say why it is not there.
        return None


def _restates(given: Any, declared: dict[str, Any]) -> bool:
    """lm-eval hands a checkpoint's own config back to the loader."""
    if isinstance(given, dict):
        return given == declared
    return bool(declared) and given.to_dict() == AutoQuantizationConfig.from_dict(dict(declared)).to_dict()


def _is_for_nybble(name: str, kwargs: dict[str, Any]) -> bool:
    given = kwargs.get("quantization_config")
    given = None if is_trls_default(given) else given
    is_asked = isinstance(given, NybbleConfig)
    if not (is_asked or is_enabled()) or kwargs.get("gguf_file"):
        return False
    hub = {key: kwargs[key] for key in HUB_OPTIONS if kwargs.get(key) is not None}
    source = Source(name, kwargs.get("subfolder") or "", hub)
    folder = _find_configs(source)
    if folder is not None and (base := source.base_of_adapter(folder)):
        source, folder = base, _find_configs(base)
    if folder is None:
        return False
    declared = declared_quantization(folder)
    if declared is None:
        return (is_asked or given is None) and has_codes(folder)
    if is_asked:
        return True
    if not is_readable(declared) or not (given is None or _restates(given, declared)):
        return False
    has_safetensors = source.find_weights(source.fetch("*.json"), kwargs.get("variant")) is not None
    return has_safetensors and kwargs.get("use_safetensors") is not False


def from_pretrained(
    original: Callable[..., Any], cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    name = pretrained_model_name_or_path
    if name is None or opened.get() is not None or not _is_for_nybble(os.fspath(name), kwargs):
        return original(cls, name, *args, **kwargs)
    if not isinstance(kwargs.get("quantization_config"), NybbleConfig):
        kwargs.pop("quantization_config", None)
    # A subclass's own `from_pretrained` has run already.
    return open_model(os.fspath(name), cls, functools.partial(original, cls), args, kwargs)


def config_from_dict(
    original: Callable[..., Any], cls: type, quantization_config_dict: dict[str, Any]
) -> Any:
    """lm-eval parses a checkpoint's config before it loads the model, even if only nybble could."""
    try:
        return original(cls, quantization_config_dict)
    except (ImportError, ValueError):
        if is_enabled() and is_readable(quantization_config_dict):
            return AsStoredConfig()
        raise
