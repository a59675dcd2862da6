"""Opens a model: nybble reads the tensors, and transformers' own loader does everything else.

So each of its arguments has the meaning that transformers gives it, unless it is refused here.
"""

import copy
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ... import _native
from ..._core.checkpoints import inputs_of, load, load_mapped, main_format, without_input_scales
from ..._core.multiply import check_activations
from ..._core.tensors import QuantizedTensor
from .._hosts import register_hosts
from ._config import NybbleConfig, as_stored_config
from ._conversions import StandIn
from ._files import Source, declared_quantization, read_json, read_state_dict, usual_layout, weight_files
from ._internals import get_model_conversion_mapping
from ._loader import Opened
from ._quantizer import UNSHARDED, opened

HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only", "proxies")

# The arguments that a quantized checkpoint cannot honour, unless they are None or False.
_REFUSED = {
    "device_mesh": UNSHARDED,
    "distributed_config": UNSHARDED,
    "state_dict": "load the model without it, then call `load_state_dict`",
    "tp_plan": UNSHARDED,
    "tp_size": UNSHARDED,
}

# By peft's `task_type`, the classes whose head an adapter brings along.
_CLASS_FOR_TASK = {
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


def _read_config(where: str, model_class: Any, hub: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """A config of our own. Takes the arguments that override its fields out of `kwargs`."""
    given = kwargs.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given)
    reader = getattr(model_class, "config_class", None) or transformers.AutoConfig
    # A config would take the first four for its own fields. The model needs the rest as well as the config.
    withheld = {"dtype", "torch_dtype", "quantization_config", "generation_config"}
    shared = {"gguf_file", "trust_remote_code", "code_revision"}
    if reader is not transformers.AutoConfig:
        withheld |= shared - {"gguf_file"}
    offered = {
        name: kwargs[name] if name in shared else kwargs.pop(name) for name in kwargs.keys() - withheld
    }
    config, unused = reader.from_pretrained(given or where, return_unused_kwargs=True, **hub, **offered)
    kwargs |= {name: value for name, value in unused.items() if name in offered}
    return config


def _default_class(config: Any, trusts_code: bool | None) -> Any:
    """The class that the config names, or the auto class that finds it in the model's own code."""
    named = (config.architectures or [""])[0]
    known = getattr(transformers, named, None)
    if not (isinstance(known, type) and issubclass(known, transformers.PreTrainedModel)):
        known = None
    own_code = {
        getattr(transformers, auto): reference
        for auto, reference in (getattr(config, "auto_map", None) or {}).items()
        if auto.startswith("AutoModel") and hasattr(transformers, auto)
    }
    if trusts_code or known is None:
        for auto, reference in own_code.items():
            if reference.endswith(f".{named}"):
                return auto
        for auto in own_code:
            if known is not None and auto._model_mapping.get(type(config), None) is known:
                return auto
    if known is None and own_code and transformers.AutoModelForCausalLM not in own_code:
        return next(iter(own_code))
    return known or transformers.AutoModelForCausalLM


def _check_class(model_class: Any, config: Any) -> None:
    if hasattr(model_class, "_model_mapping") and type(config) not in model_class._model_mapping:
        name = model_class.__name__
        if name not in (getattr(config, "auto_map", None) or {}):
            raise ValueError(f"from_pretrained: {name} has no {config.model_type}; give `model_class`")


def _prepare_packed(
    source: str, checkpoint: dict[str, Any], format: str, config: Any, kwargs: dict[str, Any]
) -> None:
    for name, remedy in _REFUSED.items():
        if (value := kwargs.pop(name, None)) is not None and value is not False:
            raise ValueError(f"from_pretrained: {source} is already {format}; leave out `{name}`: {remedy}")
    kwargs["quantization_config"] = as_stored_config(kwargs.get("quantization_config"), format, source)
    if (kwargs.get("dtype") or kwargs.get("torch_dtype") or "auto") == "auto" and config.dtype is None:
        # transformers would take the type of the file's first tensor, which may be a scale.
        types = (value.dtype for value in checkpoint.values() if isinstance(value, Tensor) and value.ndim)
        kwargs["dtype"] = next((each for each in types if each.is_floating_point), torch.bfloat16)


def _permit_rounding(source: str, activations: str | None, kwargs: dict[str, Any]) -> None:
    if activations is None:
        return
    config = kwargs.get("quantization_config")
    if not isinstance(config, NybbleConfig):
        raise ValueError(
            f"from_pretrained: {source} is not quantized; `activations` needs a NybbleConfig to quantize it"
        )
    if config.activations not in (None, activations):
        raise ValueError(
            f"from_pretrained: `activations` is {activations!r}, but that of `quantization_config` is "
            f"{config.activations!r}; give only one of them"
        )
    kwargs["quantization_config"] = config = copy.copy(config)
    config.activations = activations


def _find_weights(source: Source, folder: Path, kwargs: dict[str, Any]) -> Path | None:
    """None for a dense model in a kind of file that only transformers reads."""
    asks_for_another_kind = {
        "gguf_file": bool(kwargs.get("gguf_file")),
        "use_safetensors": kwargs.get("use_safetensors") is False,
    }
    causes = [name for name, asks in asks_for_another_kind.items() if asks]
    weights = None if causes else source.find_weights(folder, kwargs.get("variant"))
    if weights is None and declared_quantization(folder) is not None:
        causes += ["variant"] if kwargs.get("variant") else []
        raise ValueError(
            f"from_pretrained: {source.name} is quantized, and nybble reads that only from safetensors; "
            + (f"`{causes[0]}` names no such file" if causes else "it has no such file")
        )
    return weights


def _read_tensors(source: Source, folder: Path, config: Any, mmap: bool) -> Opened:
    """Mapped files let a model that is larger than memory go to a GPU."""
    extra = [source.fetch(name) / name for name in getattr(type(config), "extra_files", ())]
    paths = [folder, *filter(Path.is_file, extra)]
    if not mmap:
        return Opened({name: value for path in paths for name, value in load(path).items()})
    parts, releases = zip(*map(load_mapped, paths), strict=True)

    def release() -> None:
        for each in releases:
            each()

    return Opened({name: value for part in parts for name, value in part.items()}, release)


def _load(
    source: Source,
    folder: Path,
    weights: Path | None,
    model_class: Any,
    build: Callable[..., Any] | None,
    model_args: Any,
    kwargs: dict[str, Any],
) -> Any:
    activations = kwargs.pop("activations", None)
    check_activations("from_pretrained", activations)
    with usual_layout(folder, weights) as usual:
        where, hub = source.name, source.hub | {"subfolder": source.subfolder}
        hub.pop("tqdm_class", None)
        if weights is not None:  # Already fresh.
            hub.pop("force_download", None)
        if usual != folder:
            where, hub = str(usual), {}
            kwargs |= {"variant": None} if weights else {}
        config = _read_config(where, model_class, hub, kwargs)
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
        model_class = model_class or _default_class(config, kwargs.get("trust_remote_code"))
        _check_class(model_class, config)
        if not hasattr(model_class, "_model_mapping"):  # Only an auto class fetches code.
            kwargs.pop("code_revision", None)

        checkpoint = Opened({})
        if weights is not None:
            state, mmap = read_state_dict(weights), not kwargs.get("disable_mmap")
            checkpoint = Opened(state) if state else _read_tensors(source, usual, config, mmap)
        if format := main_format(checkpoint.tensors):
            _prepare_packed(source.name, checkpoint.tensors, format, config, kwargs)
            kwargs["quantization_config"].declared = declared_quantization(folder) or {}
        _permit_rounding(source.name, activations, kwargs)
        activations = getattr(kwargs.get("quantization_config"), "activations", None)
        checkpoint.inputs = inputs_of(checkpoint.tensors)
        checkpoint.tensors = {
            name: StandIn(value, checkpoint.release) if isinstance(value, QuantizedTensor) else value
            for name, value in without_input_scales(checkpoint.tensors, source.name, activations).items()
        }
        token = opened.set(checkpoint)
        try:
            model, info = (build or model_class.from_pretrained)(
                where, *model_args, config=config, output_loading_info=True, **hub, **kwargs
            )
        finally:
            opened.reset(token)
    model.name_or_path = model.config.name_or_path = source.name  # peft records it beside an adapter.
    return model, info


def _class_of_adapter(folder: Path) -> Any:
    """That of the model that it was trained on. None if its config does not say."""
    config = read_json(folder / "adapter_config.json")
    recorded = (config.get("auto_mapping") or {}).get("base_model_class", "")
    return getattr(transformers, _CLASS_FOR_TASK.get(config.get("task_type", ""), recorded), None)


def _load_adapter(model: Any, folder: Path, options: dict[str, Any]) -> Any:
    """It takes the place of any adapter that lay beside the model's weights."""
    if names := list(getattr(model, "peft_config", ())):
        model.delete_adapter(names)
    options["weight_mapping"] = get_model_conversion_mapping(model, options.pop("key_mapping", None))
    token = opened.set(Opened({}))  # So that its file is read as the model's were.
    try:
        with usual_layout(folder, None) as usual:
            return model.load_adapter(str(usual), **options).to_dict()
    finally:
        opened.reset(token)


def open_model(
    name: str, model_class: Any, build: Callable[..., Any] | None, model_args: Any, kwargs: dict[str, Any]
) -> Any:
    """Reads a model or an adapter, for `build` to load. By default that is the class's `from_pretrained`."""
    hub = {key: kwargs.pop(key) for key in (*HUB_OPTIONS, "tqdm_class") if key in kwargs}
    source = Source(name, kwargs.pop("subfolder", None) or "", hub)
    wants_info = kwargs.pop("output_loading_info", False)
    folder = source.fetch("*.json", "*.py", "adapter_model.*")
    lone_adapter, guesses_class = None, model_class is None
    if base := source.base_of_adapter(folder):
        lone_adapter, model_class = folder, model_class or _class_of_adapter(folder)
        options = {name: kwargs.pop(name) for name in kwargs.keys() & {"adapter_name", "adapter_kwargs"}}
        options |= {name: kwargs[name] for name in kwargs.keys() & {"key_mapping", "ignore_mismatched_sizes"}}
        source, folder = base, base.fetch("*.json", "*.py")
    weights = _find_weights(source, folder, kwargs)
    model, info = _native.while_unchanged(
        [weights, *weight_files(weights)] if weights else [],
        functools.partial(_load, source, folder, weights, model_class, build, model_args, kwargs),
    )
    if lone_adapter:
        info = _load_adapter(model, lone_adapter, options)
        dropped = [key for key in info["unexpected_keys"] if ".base_layer." not in key]
        if guesses_class and dropped:  # transformers would only log them.
            raise ValueError(
                f"from_pretrained: {type(model).__name__} has no place for {min(dropped)} of "
                f"{name}; give the `model_class` that it was trained on, or use peft's AutoPeftModel"
            )
    return (model, info) if wants_info else model


def from_pretrained(
    name_or_folder: str | os.PathLike[str], *model_args: Any, model_class: Any = None, **kwargs: Any
) -> Any:
    """Loads a transformers model in any dialect that `load` reads, with its quantized layers still packed.

    Args:
        name_or_folder: A model or an adapter, on the Hugging Face Hub or in a folder.
        model_class: Such as `AutoModelForSequenceClassification`. By default the class that the configs name.
        kwargs: As for transformers' `from_pretrained`: `device_map`, `dtype`, `revision` and so on. For a
            checkpoint that is not quantized, `quantization_config=NybbleConfig(...)` quantizes it.
            `activations="fp8"` or `"int8"` permits the layers to round theirs; see `linear`.
    """
    register_hosts()
    return open_model(os.fspath(name_or_folder), model_class, None, model_args, kwargs)
