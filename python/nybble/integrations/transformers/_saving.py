"""Turns a model with packed layers into the tensors and the config of a dialect."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ... import _native
from ..._core.torch_internals import COMPILED_STEP
from ..._models.activations import permissions_of
from ..._models.footprint import packed_weights
from ...nn import _pop_weight
from . import _ties
from ._config import AsStoredConfig
from ._conversions import as_stored
from ._files import MODELOPT_CONFIG, QWEIGHT_CONFIGS, is_qweight_config, read_json
from ._internals import load_offloaded_parameter, remove_tied_weights_from_state_dict


def without_wrappers(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """`torch.compile` and peft add a step to the names inside them. peft's outlasts a deleted adapter."""
    modules = model.named_modules(remove_duplicate=False)
    adapted = {path: module for path, module in modules if hasattr(module, "adapter_layer_names")}
    for path, module in adapted.items():
        if any(not name.startswith("base_layer.") for name, _ in module.named_parameters()):
            raise ValueError(
                f"save_pretrained: {path} has an adapter; save peft's own model, or call merge_lora first. "
                "In diffusers, call unload_lora, after fuse_lora if the adapter is to stay"
            )

    def plain(name: str) -> str:
        path, step, rest = name.partition(".base_layer.")
        return (f"{path}.{rest}" if step and path in adapted else name).replace(COMPILED_STEP, "")

    return {plain(name): value for name, value in state.items()}


def with_offloaded(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Fetches the tensors that accelerate keeps elsewhere."""
    if not any(hasattr(module, "_hf_hook") for module in model.modules()):
        return state
    return state | {name: load_offloaded_parameter(model, name) for name, x in state.items() if x.is_meta}


def check_destination(model: Any, folder: str | os.PathLike[str]) -> None:
    saves_only_adapter = getattr(model, "_hf_peft_config_loaded", False)
    saves_merged_weights = getattr(model, "_has_merged_adapters", False) and not saves_only_adapter
    if saves_merged_weights and Path(folder, "adapter_config.json").exists():
        raise ValueError(
            f"save_pretrained: {folder} holds an adapter, which loading would apply on top of the merged "
            "one; name another folder"
        )


def _activations_to_save(model: Any, head: Any) -> tuple[dict[str, Any], str | None]:
    """The last arguments of `_native.store`. A model that came quantized says what its checkpoint said."""
    loaded = model.hf_quantizer.loaded_inputs or {}
    if isinstance(model.hf_quantizer.quantization_config, AsStoredConfig):
        return loaded, None
    permissions = permissions_of(model, head)
    if len(permissions) > 1:  # Engines refuse a config in which layers that they fuse differ.
        examples = " and ".join(f"{path} has {each!r}" for each, path in permissions.items())
        warnings.warn(
            f"8-bit activations are not recorded, as the layers differ in `activation_format`: {examples}; "
            "give them all the same one",
            stacklevel=2,
        )
        return loaded, None
    return loaded, next(iter(permissions), None)


def in_dialect(
    model: Any, state: dict[str, Any], config: str, dialect: str | None, head: Any = None
) -> tuple[dict[str, Tensor], dict[str, Any], list[str]]:
    """The tensors that stand for `state`, the `quantization_config`, and notes for the user."""
    dense = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    quantized = {name: value for name, value in state.items() if name not in dense}
    activations = _activations_to_save(model, head)
    tensors, declared, notes = _native.store(quantized, dense, config, dialect or "", *activations)
    return dense | tensors, json.loads(declared), notes


def stored_tensors(model: Any, given: dict[str, Any] | None, dialect: str | None) -> dict[str, Tensor]:
    """Also puts the dialect's config into the model's. `given` takes the place of the model's state dict."""
    state = model.state_dict() if given is None else dict(given)
    packed = {
        path if len(weight.shape) == 3 else f"{path}.weight": _pop_weight(f"{path}.weight", state)
        for path, weight in packed_weights(model, remove_duplicate=False).items()
    }
    packed = {name: weight for name, weight in packed.items() if weight is not None}
    # transformers takes these two steps later, when the names that they go by are gone.
    for name in model._keys_to_ignore_on_save or ():
        state.pop(name, None)
    state = with_offloaded(model, remove_tied_weights_from_state_dict(state, model))
    state |= _ties.without_copies(model, packed)
    state = as_stored(model, without_wrappers(model, state))

    # `save_pretrained` names the class later too, and the dialect's config may depend on it.
    model.config.architectures = [type(model).__name__]
    config, head = model.config.to_json_string(use_diff=False), model.get_output_embeddings()
    tensors, model.config.quantization_config, notes = in_dialect(model, state, config, dialect, head)
    for note in notes:
        warnings.warn(note, stacklevel=6)
    return tensors


def _modelopt_format(side_config: Path) -> str | None:
    try:
        fields = read_json(side_config)
    except ValueError:
        return None
    return fields.get("quantization", fields).get("quant_algo")


def update_side_configs(folder: str | os.PathLike[str], config: dict[str, Any]) -> None:
    """Some readers prefer these files to config.json, so none may be left that describes older weights."""
    method = config.get("quant_method")
    paths = [Path(folder, name) for name in QWEIGHT_CONFIGS]
    for path in filter(is_qweight_config, paths):
        path.unlink()
    if method == "gptq" and not paths[0].exists():
        paths[0].write_text(json.dumps(config, indent=2))
    older = Path(folder, MODELOPT_CONFIG)
    if method != "modelopt" or _modelopt_format(older) != config.get("quant_algo"):
        older.unlink(missing_ok=True)


def _versions(paths: list[Path]) -> dict[Path, tuple[int, int]]:
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths if path.is_file()}


@contextlib.contextmanager
def removing_stale_layout(folder: str | os.PathLike[str], names: tuple[str, str]) -> Iterator[None]:
    """A library leaves an older single file beside new shards, and a loader may take it in their place.

    Likewise it may leave an older index beside a new single file. `names` are the file's and the index's.
    """
    paths = [Path(folder, name) for name in names]
    before = _versions(paths)
    yield
    after = _versions(paths)
    stale = [path for path in after if after[path] == before.get(path)]
    if len(after) == 2 and len(stale) == 1:
        stale[0].unlink()
