"""Reads the files that diffusers has found for a model."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from diffusers.models.model_loading_utils import load_state_dict
from diffusers.utils import SAFETENSORS_WEIGHTS_NAME

from ..._core.checkpoints import load_mapped
from ..transformers._files import (
    holds_codes,
    read_state_dict,
    unmapped_tensors,
    weight_file_names,
    weight_files,
)

# The ends of names that only a quantized layer has, in one dialect or another.
_MARKS = (
    ".SCB",
    ".comfy_quant",
    ".qweight",
    ".scale_weight",
    ".weight.absmax",
    ".weight.settings",
    ".weight_scale",
    ".weight_scale_inv",
)


def first_mark(names: Iterable[str]) -> str | None:
    """diffusers would drop such a tensor, and take the layer's codes for its values."""
    return min((name for name in names if name.endswith(_MARKS)), default=None)


def has_codes(files: list[str]) -> bool:
    return any(holds_codes(name, tensor) for name, tensor in (unmapped_tensors(files) or {}).items())


def read_dense(files: list[str]) -> dict[str, Any]:
    """Indexing a value with `...` gives its tensor."""
    return unmapped_tensors(files) or {name: x for file in files for name, x in load_state_dict(file).items()}


def weight_names(variant: str | None = None) -> tuple[str, str]:
    """Of a model in one file, and of the index of one in shards."""
    return weight_file_names(variant, SAFETENSORS_WEIGHTS_NAME.removesuffix(".safetensors"))


@contextlib.contextmanager
def _alone_in_a_folder(paths: list[Path]) -> Iterator[Path]:
    """A file or an index that stands for just `paths`, in a folder where `load` would choose no other.

    That is their own folder, unless they are a variant, such as fp16, or lie beside another model. Then it is
    a folder of links, which Windows lets only some users make.
    """
    single, index = (paths[0].with_name(name) for name in weight_names())
    usual = single if single.exists() else index
    has_transformers_files = any(usual.with_name(name).exists() for name in weight_file_names(None))
    if not has_transformers_files and set(weight_files(usual)) == set(paths):
        yield usual
        return
    weight_map = {name: path.name for path in paths for name in unmapped_tensors([str(path)]) or ()}
    with tempfile.TemporaryDirectory(prefix="nybble_") as links:
        for path in (*paths, paths[0].with_name("config.json")):
            Path(links, path.name).symlink_to(path)
        index = Path(links, weight_file_names(None)[1])
        index.write_text(json.dumps({"weight_map": weight_map}))
        yield index


def read_quantized(files: list[str]) -> tuple[dict[str, Any], Callable[[], None]]:
    """As `load_mapped`, of these files alone: their folder may hold other variants of the model."""
    with _alone_in_a_folder([Path(file).absolute() for file in files]) as weights:
        state = read_state_dict(weights)
        return (state, lambda: None) if state else load_mapped(weights.parent)
