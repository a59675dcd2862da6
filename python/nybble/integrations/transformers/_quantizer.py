"""nybble as one of transformers' quantization methods."""

import contextlib
import contextvars
import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ... import _native
from ..._core.ops import quantize
from ..._models import hosts
from ..._models.footprint import footprint, packed_weights
from .._optional import prepare_for_adapters
from . import _host, _saving
from ._conversions import expert_stackers
from ._files import detach_from_files, holds_codes, unmapped_tensors
from ._loader import Loader

_METHOD = "nybble"

# What `from_pretrained` has read, while transformers builds the model for it.
checkpoint: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("checkpoint")
# The arguments of `save_pretrained` that transformers does not pass to a quantizer.
_state_to_save: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar("state", default=None)
_dialect_to_save: contextvars.ContextVar[str | None] = contextvars.ContextVar("dialect", default=None)


class NybbleConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """As `quantization_config`, makes transformers' `from_pretrained` quantize each weight as it is read.

    The arguments are those of `quantize_model`.
    """

    __module__ = "nybble"

    def __init__(self, format: str = "nvfp4", *, skip: str | Iterable[str] = (), **options: Any) -> None:
        self.quant_method = options.pop("quant_method", _METHOD)
        self.format = format
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.options = options.pop("options", {}) | options  # `from_dict` passes what `to_dict` gave.
        self._bytes_per_weight()  # Checks the options before anything is loaded.
        install()  # transformers will look for the quantizer by this config's `quant_method`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        install()

    def _bytes_per_weight(self) -> float:
        sample = torch.empty(1024, 4096, dtype=torch.bfloat16, device="meta")
        return quantize(sample, self.format, **self.options).nbytes / sample.numel()


class AsStoredConfig(NybbleConfig):
    """Quantizes nothing: the checkpoint's layers stay in the form that it gives them."""

    __module__ = "nybble.integrations.transformers"


def _refuse_quantized_files(files: list[str] | None) -> None:
    """transformers takes a dialect that it does not know for unquantized, and would cast its codes."""
    for name, tensor in (unmapped_tensors(files) or {}).items():
        if holds_codes(name, tensor):
            raise ValueError(f"{name} is already quantized; open this model with nybble.from_pretrained")


class Quantizer(HfQuantizer):  # type: ignore[misc]
    """The `hf_quantizer` of a model with packed layers."""

    __module__ = "nybble.integrations.transformers"  # Pickles name the class where it will stay.

    is_trainable = True
    is_compileable = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        prepare_for_adapters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        prepare_for_adapters()

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if self.pre_quantized:
            raise ValueError("this config.json names nybble, which has no dialect; save with save_pretrained")
        # Called again with the device map that transformers worked out.
        device_map = kwargs.get("device_map")
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "packed weights cannot be offloaded; give `device_map` only GPUs, or only the CPU"
            )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("transformers cannot shard packed weights; use the layers of nybble.distributed")
        config = self.quantization_config
        as_stored = isinstance(config, AsStoredConfig)
        if not as_stored:
            _refuse_quantized_files(kwargs.get("checkpoint_files"))
        self._loader = Loader(model, None if as_stored else config)
        self._bytes_per_weight: float = config._bytes_per_weight()

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        if hasattr(self, "_loader") and isinstance(self.quantization_config, AsStoredConfig):
            self._loader.stackers = expert_stackers(weight_conversions, self._loader.slots)
            return [*weight_conversions, *self._loader.stackers]
        return weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        is_packed = hasattr(self, "_loader") and param_name in self._loader.group_of
        return self._bytes_per_weight if is_packed else param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return hasattr(self, "_loader")  # An adapter's tensors, which come later, are not its concern.

    def get_quantize_ops(self) -> Loader:
        return self._loader

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._loader.zero_missing_biases()
        del self._loader
        logging.getLogger("nybble").info("%s", footprint(model))
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # `save_pretrained` saves only the adapter.
            return None, {}
        return _saving.stored_tensors(model, _state_to_save.get(), _dialect_to_save.get()), {}


def _mark_quantized(model: Any, config: NybbleConfig) -> None:
    """Leaves `model` as transformers leaves one that it loaded with `config`."""
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        model.hf_quantizer = Quantizer(config, pre_quantized=False)
    model.is_quantized = True
    model.quantization_method = _METHOD
    model.config.quantization_config = config


class _Transformers:
    describe = staticmethod(_host.describe)

    def adopt(self, model: torch.nn.Module, format: str, skip: list[str], options: dict[str, Any]) -> None:
        if isinstance(model, PreTrainedModel):
            _mark_quantized(model, NybbleConfig(format, skip=skip, **options))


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
    if isinstance(quantizer, Quantizer) and hasattr(quantizer, "_loader"):
        load = functools.partial(quantizer._loader.run, load)
        if isinstance(quantizer.quantization_config, AsStoredConfig):
            state_dict = checkpoint.get(state_dict)
    elif (
        checkpoint.get(None) is None or is_deepspeed_zero3_enabled()
    ):  # DeepSpeed reads the files its own way.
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
    if not weights:
        with _without_our_config(model.config):
            return original(model, *args, **kwargs)
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):  # Only a part of it was quantized.
        _mark_quantized(model, AsStoredConfig(weights[0].format))
    # The quantizer restores the original names on whole weights. transformers must not repeat that on parts.
    call.arguments["save_original_format"] = False
    context = contextvars.copy_context()
    context.run(_state_to_save.set, call.arguments.get("state_dict"))
    context.run(_dialect_to_save.set, dialect)
    with _saving.removing_stale_layout(folder, call.arguments.get("variant")):
        result = context.run(original, *call.args, **call.kwargs)
    if call.arguments.get("is_main_process", True) and not getattr(model, "_hf_peft_config_loaded", False):
        _saving.update_side_configs(folder, model.config.quantization_config)
    return result


def _num_parameters(
    original: Callable[..., int], model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any
) -> int:
    packed = 0 if only_trainable else sum(weight.shape.numel() for weight in packed_weights(model).values())
    return original(model, only_trainable, *args, **kwargs) + packed


def _get_memory_footprint(original: Callable[..., int], model: Any, *args: Any, **kwargs: Any) -> int:
    return original(model, *args, **kwargs) + sum(footprint(model).packed.values())


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


@functools.cache
def install() -> None:
    """Teaches transformers about packed layers. Nothing changes for a model that has none.

    Making a `NybbleConfig`, or loading or quantizing a model, calls this. A second call does nothing.
    transformers has no hook for supplying a checkpoint's tensors or for counting weights that are not
    parameters, and tells a quantizer only of the model that it loaded, so four methods of `PreTrainedModel`
    are wrapped.
    """
    register_quantization_config(_METHOD)(NybbleConfig)
    register_quantizer(_METHOD)(Quantizer)
    hosts.register(_Transformers())
    base: Any = PreTrainedModel
    base._load_pretrained_model = staticmethod(_wrapped(base._load_pretrained_model, _load_pretrained_model))
    base.save_pretrained = _wrapped(base.save_pretrained, _save_pretrained)
    base.num_parameters = _wrapped(base.num_parameters, _num_parameters)
    base.get_memory_footprint = _wrapped(base.get_memory_footprint, _get_memory_footprint)
