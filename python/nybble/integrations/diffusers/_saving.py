"""Saves a model with packed layers in a dialect, through diffusers' own `save_pretrained`."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from ..._models.footprint import packed_weights
from ..._models.outlines import showing_outlines
from ...nn import _pop_weight
from ..transformers._config import AsStoredConfig
from ..transformers._saving import in_dialect, removing_stale_layout, with_offloaded, without_wrappers
from ._files import weight_names
from ._quantizer import Quantizer, forget_quantization_config


def _stored_tensors(model: Any, names: list[str], dialect: str | None) -> tuple[dict[str, Any], Any]:
    """With the dialect's config. `names` are those of the packed weights."""
    state = model.state_dict()
    packed = {name: _pop_weight(name, state) for name in names}
    state = without_wrappers(model, with_offloaded(model, state) | packed)
    tensors, config, notes = in_dialect(model, state, model.to_json_string(), dialect)
    for note in notes:
        warnings.warn(note, stacklevel=4)
    return tensors, config


def save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    dialect = kwargs.pop("dialect", None)
    names = [f"{path}.weight" for path in packed_weights(model, remove_duplicate=False)]
    has_quantizer = isinstance(getattr(model, "hf_quantizer", None), Quantizer)
    if not names:
        if has_quantizer:  # An adapter has been fused into every layer.
            del model.hf_quantizer
        return original(model, *args, **kwargs)
    if not has_quantizer:  # Only a part of it was quantized.
        model.hf_quantizer = Quantizer(AsStoredConfig())
    settings = inspect.signature(original).bind(model, *args, **kwargs).arguments
    if settings.get("safe_serialization") is False or settings.get("use_flashpack"):
        raise ValueError("save_pretrained: a quantized model is saved only as safetensors")
    if any(getattr(module, "_has_groups_on_disk", False) for module in model.modules()):
        # Between calls its dense parameters are uninitialized memory, which diffusers would write.
        raise ValueError("save_pretrained: the model's groups are on the disk; save it before you offload it")
    model.hf_quantizer.to_save, config = _stored_tensors(model, names, dialect)
    model.register_to_config(quantization_config=config)
    files = weight_names(settings.get("variant"))
    try:
        with showing_outlines(model), removing_stale_layout(settings["save_directory"], files):
            return original(model, *args, **kwargs)
    finally:
        model.hf_quantizer.to_save = {}
        forget_quantization_config(model)
