"""Turns a model with packed layers into the tensors and the config of its format's usual dialect."""

import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from ... import _native
from ..._models.footprint import packed_weights
from ...nn import _pop_weight
from ._conversions import as_stored
from ._files import weight_file_names
from ._internals import remove_tied_weights_from_state_dict


def stored_tensors(model: Any, conversions: list[Any] | None) -> dict[str, Tensor]:
    """Also puts the dialect's config into the model's. `conversions` are those that loaded the model."""
    state = model.state_dict()
    packed = {
        path if len(weight.shape) == 3 else f"{path}.weight": _pop_weight(f"{path}.weight", state)
        for path, weight in packed_weights(model).items()
    }
    # transformers takes these two steps later, when the names that they go by are gone.
    for name in model._keys_to_ignore_on_save or ():
        state.pop(name, None)
    state = as_stored(model, conversions, remove_tied_weights_from_state_dict(state, model) | packed)
    dense = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    quantized = {name: value for name, value in state.items() if name not in dense}
    # `save_pretrained` names the class later too, and the dialect's config may depend on it.
    model.config.architectures = [type(model).__name__]
    tensors, config = _native.store(quantized, dense, model.config.to_json_string(use_diff=False))
    model.config.quantization_config = json.loads(config)
    return dense | tensors


def layout_files(folder: str | os.PathLike[str], variant: str | None) -> dict[Path, tuple[int, int]]:
    """Those of the single file and the index that `folder` has, each with what changes when it is written."""
    paths = [Path(folder, name) for name in weight_file_names(variant)]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths if path.is_file()}


def remove_stale_layout(before: dict[Path, tuple[int, int]], after: dict[Path, tuple[int, int]]) -> None:
    """transformers leaves an older single file beside new shards, and would load it in their place."""
    stale = [path for path in after if after[path] == before.get(path)]
    if len(after) == 2 and len(stale) == 1:
        stale[0].unlink()
