"""Loading and saving transformers' models.

Either way of loading, transformers builds the model on the meta device and hands over one tensor at a time.
A weight that arrives quantized, or that is to be quantized, replaces its module there and then.
"""

import contextlib
import json
import logging
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.models.auto.auto_factory import _get_model_class
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ... import _native
from ..._core.ops import dequantize, quantize
from ..._core.tensors import QuantizedTensor, load
from ..._models.footprint import footprint, packed_weights
from ..._models.quantize import check_experts, fused_groups, install, quantize_group
from ..._models.slots import choose_slots, find_slots
from ...nn import _pop_weight
from ._conversions import StandIn, as_stored, expert_stackers

_METHOD = "nybble"
_HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")
_LEAVE_DENSE = (
    "quantize with `--skip` on these layers, or decode the model with `nybble convert --to bfloat16`"
)


@register_quantization_config(_METHOD)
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

    def _bytes_per_weight(self) -> float:
        sample = torch.empty(1024, 4096, dtype=torch.bfloat16, device="meta")
        return quantize(sample, self.format, **self.options).nbytes / sample.numel()


class _Loader(ConversionOps):  # type: ignore[misc]
    """The last conversion of every parameter of one model."""

    def __init__(self, model: Any, config: NybbleConfig, quantizes: bool) -> None:
        self.config = config
        self.shapes = {name: value.shape for name, value in model.named_parameters()}
        self.slots = find_slots(model)
        self.chosen = choose_slots(model, config.skip)
        groups = fused_groups(self.chosen) if quantizes else []
        self.group_of = {name: group for group in groups for name in group}
        self.waiting: dict[str, Tensor] = {}  # For the rest of their fused group.
        self.stackers: list[Any] = []
        self.errors: list[str] = []
        self.installed: dict[str, list[torch.nn.Module]] = {}

    def convert(
        self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **_: Any
    ) -> dict[str, Any]:
        """Returns the parameters that stay dense."""
        dense: dict[str, Tensor] = {}
        for name, values in input_dict.items():
            missing_keys.discard(name)
            try:
                dense |= self._take(model, name, values[0] if isinstance(values, list) else values)
            except ValueError as error:  # transformers would raise one of its own that names no cause.
                self.errors.append(str(error))
        return dense

    def _take(self, model: Any, name: str, value: Tensor | StandIn) -> dict[str, Tensor]:
        if isinstance(value, StandIn):
            if name not in self.slots:
                if len(value.shape) == 3:  # Nothing says whether its module holds it transposed.
                    kind = type(model.get_submodule(name.rpartition(".")[0])).__name__
                    raise ValueError(f"{name} is quantized, but nybble cannot run {kind}; {_LEAVE_DENSE}")
                warnings.warn(f"{name} is dequantized: nybble cannot run its module packed", stacklevel=1)
                return {name: dequantize(value.weight, model.get_parameter(name).dtype)}
            *experts, rows, cols = self.slots[name].shape
            if experts and rows != cols and list(value.shape) == [*experts, cols, rows]:
                raise ValueError(f"{name} was quantized along its outputs, not its inputs; {_LEAVE_DENSE}")
            self._install(model, name, value.weight)
        elif name in self.group_of:
            self.waiting[name] = self.slots[name].orient(value)
            if all(member in self.waiting for member in self.group_of[name]):
                self._quantize(model, self.group_of[name])
        else:
            return {name: value}
        return {}

    def _quantize(self, model: Any, names: list[str]) -> None:
        dense = {name: self.waiting.pop(name) for name in names}
        for name, weight in quantize_group(dense, self.config.format, self.config.options).items():
            self._install(model, name, weight)

    def _install(self, model: Any, name: str, weight: QuantizedTensor) -> None:
        modules: list[Any] = install(model, name, self.slots[name], weight)
        self.installed[name] = modules
        for loaded in (*modules, modules[-1].weight):
            loaded._is_hf_initialized = True

    def finish(self, model: Any) -> None:
        if self.errors:
            raise ValueError(self.errors[0])
        for group in fused_groups(self.waiting):  # The checkpoint lacked a member of each.
            self._quantize(model, group)
        check_experts(model, self.installed)
        # Saving must not undo them, which would cut up dense stacks too. The dialect cuts the quantized ones.
        ours = {id(stacker) for stacker in self.stackers}
        model._weight_conversions = [each for each in model._weight_conversions if id(each) not in ours]
        # With a quantizer at work, transformers checks no shape.
        for name, value in model.named_parameters():
            if value.shape != self.shapes.get(name, value.shape):
                raise ValueError(
                    f"{name} has shape {list(value.shape)}, but the model needs {list(self.shapes[name])}"
                )
        # Nor has it initialized the biases that the checkpoint lacks, in the modules marked above.
        for modules in self.installed.values():
            for bias in modules[0].parameters(recurse=False):
                if not getattr(bias, "_is_hf_initialized", False):
                    torch.nn.init.zeros_(bias)


def _refuse_quantized_files(files: Iterable[str]) -> None:
    """transformers takes a dialect that it does not know for unquantized, and would cast its codes."""
    for file in files:
        if not str(file).endswith(".safetensors"):
            continue
        with safetensors.safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                if "weight" in name and tensors.get_slice(name).get_dtype().startswith(("U8", "F8")):
                    raise ValueError(
                        f"{name} is already quantized; open this model with nybble.from_pretrained"
                    )


def _prepare_for_adapters() -> None:
    with contextlib.suppress(ImportError):  # peft is optional.
        from .. import peft

        peft.install()


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    """The `hf_quantizer` of a model with packed layers."""

    __module__ = "nybble.integrations.transformers"  # Pickles name the class where it will stay.

    is_trainable = True
    is_compileable = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _prepare_for_adapters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _prepare_for_adapters()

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
        _refuse_quantized_files(kwargs.get("checkpoint_files") or ())
        config = self.quantization_config
        self._loader = _Loader(model, config, quantizes=not isinstance(config, AsStoredConfig))
        self._bytes_per_weight: float = config._bytes_per_weight()

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        if hasattr(self, "_loader") and isinstance(self.quantization_config, AsStoredConfig):
            self._loader.stackers = expert_stackers(weight_conversions, self._loader.slots)
            return [*weight_conversions, *self._loader.stackers]
        return weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._bytes_per_weight if param_name in self._loader.chosen else param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return True

    def get_quantize_ops(self) -> _Loader:
        return self._loader

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._loader.finish(model)
        del self._loader
        logging.getLogger("nybble").info("%s", footprint(model))
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """Gives `save_pretrained` the tensors and the config of the format's usual dialect."""
        if getattr(model, "_hf_peft_config_loaded", False):  # It saves only the adapter.
            return None, {}
        state = model.state_dict()
        for path, weight in packed_weights(model).items():
            state[path if len(weight.shape) == 3 else f"{path}.weight"] = _pop_weight(f"{path}.weight", state)
        # The conversions are undone here, on whole weights. transformers must not repeat that on their parts.
        if not hasattr(self, "_conversions"):
            self._conversions = getattr(model, "_weight_conversions", None)
        model._weight_conversions = []
        state = as_stored(model, self._conversions, state)
        dense = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        quantized = {name: value for name, value in state.items() if name not in dense}
        tensors, config = _native.store(quantized, dense, model.config.to_json_string(use_diff=False))
        model.config.quantization_config = json.loads(config)
        return dense | tensors, {}


class AsStoredConfig(NybbleConfig):
    """Quantizes nothing: the checkpoint's layers stay in the form that it gives them."""

    __module__ = "nybble.integrations.transformers"


def mark_quantized(model: Any, config: NybbleConfig) -> None:
    """Leaves `model` as transformers leaves one that it loaded with `config`."""
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        model.hf_quantizer = Quantizer(config, pre_quantized=False)
    model.is_quantized = True
    model.quantization_method = _METHOD
    model.config.quantization_config = config


def _as_state_dict(checkpoint: dict[str, Tensor | QuantizedTensor], source: str) -> dict[str, Any]:
    layers = {name: value for name, value in checkpoint.items() if isinstance(value, QuantizedTensor)}
    input_scales = {_native.input_scale_name(name, q) for name, q in layers.items()} & checkpoint.keys()
    if input_scales:
        warnings.warn(
            f"{source} was calibrated to quantize activations too; nybble leaves them in the model's type",
            stacklevel=3,
        )
    dense = {name: value for name, value in checkpoint.items() if name not in input_scales}
    return dense | {name: StandIn(q) for name, q in layers.items()}


def _check_nothing_is_stranded(model: Any, checkpoint: dict[str, Any], info: dict[str, Any]) -> None:
    """If the model lays its layers out otherwise than the checkpoint, transformers draws them at random."""
    unused = sorted(
        name for name in info["unexpected_keys"] if isinstance(checkpoint.get(name), QuantizedTensor)
    )
    for name, value in model.named_parameters():
        if unused and name in info["missing_keys"] and not _native.reason_to_keep(name, value.shape):
            raise ValueError(
                f"the model has no place for {unused[0]}, and the checkpoint has no {name}; "
                f"give the `model_class` that it was made for, {_LEAVE_DENSE}"
            )


def from_pretrained(name_or_folder: str | os.PathLike[str], *, model_class: Any = None, **kwargs: Any) -> Any:
    """Loads a transformers model in any dialect that `load` reads, with its quantized layers still packed.

    Args:
        name_or_folder: A model on the Hugging Face Hub, or a folder.
        model_class: Such as `AutoModelForSequenceClassification`. By default the class that the config names.
        kwargs: As for transformers' `from_pretrained`: `device_map`, `dtype`, `revision` and so on. For a
            checkpoint that is not quantized, `quantization_config=NybbleConfig(...)` quantizes it.
    """
    source = os.fspath(name_or_folder)
    hub = {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs}
    subfolder = kwargs.pop("subfolder", "")
    folder = Path(source)
    if not folder.is_dir():
        if folder.exists() or folder.is_absolute() or source.startswith("."):
            raise FileNotFoundError(f"from_pretrained: {source} is not a folder")
        patterns = [os.path.join(subfolder, name) for name in ("*.json", "model*.safetensors")]
        folder = Path(huggingface_hub.snapshot_download(source, allow_patterns=patterns, **hub))
    folder /= subfolder

    checkpoint = load(folder)
    formats = [value.format for value in checkpoint.values() if isinstance(value, QuantizedTensor)]
    quantization = kwargs.pop("quantization_config", None)
    if formats and quantization is not None:
        raise ValueError(
            f"from_pretrained: {source} is already {formats[0]}; leave out `quantization_config`"
        )
    types = {name: kwargs.pop(name) for name in ("dtype", "torch_dtype") if name in kwargs}
    config = kwargs.pop("config", None)
    if config is None:
        config, kwargs = transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **kwargs)
        kwargs.pop("name_or_path", None)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    if model_class is None:
        named = (config.architectures or [""])[0]
        model_class = getattr(transformers, named, transformers.AutoModelForCausalLM)
    # An auto class insists on a path, so ask it for the class that it would choose.
    if hasattr(model_class, "_model_mapping"):
        if type(config) not in model_class._model_mapping:
            raise ValueError(
                f"from_pretrained: {model_class.__name__} has no {config.model_type}; give `model_class`"
            )
        model_class = _get_model_class(config, model_class._model_mapping)
    if "generation_config" not in kwargs and (folder / "generation_config.json").exists():
        kwargs["generation_config"] = transformers.GenerationConfig.from_pretrained(folder)

    wants_info = kwargs.pop("output_loading_info", False)
    model, info = model_class.from_pretrained(
        None,
        config=config,
        state_dict=_as_state_dict(checkpoint, source),
        quantization_config=AsStoredConfig(formats[0]) if formats else quantization,
        output_loading_info=True,
        **types,
        **kwargs,
    )
    _check_nothing_is_stranded(model, checkpoint, info)
    model.name_or_path = model.config.name_or_path = source  # peft records it beside an adapter.
    return (model, info) if wants_info else model
