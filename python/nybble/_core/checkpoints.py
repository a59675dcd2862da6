"""Reads checkpoints."""

import collections
import ctypes
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .formats import PARTS
from .tensors import QuantizedTensor

_PIECE_BYTES = 4 << 20
_C_LIBRARY = ctypes.CDLL(None) if sys.platform == "linux" else None
_malloc_trim = getattr(_C_LIBRARY, "malloc_trim", lambda _: 0)  # Only glibc has it, or needs it.


class DeferredTensor(QuantizedTensor):
    """A layer that its mapped file holds in another layout, such as GPTQ's.

    The first look at a part repacks the layer, and turns this object into a plain QuantizedTensor.
    """

    def __init__(self, outline: dict[str, Any], repack: Callable[[], dict[str, Any]]) -> None:
        super().__init__(**outline)
        self._nbytes = sum(outline[name].nbytes for name in PARTS if name in outline)
        self._repack = repack

    def __getattribute__(self, name: str) -> Any:
        if name in PARTS or name == "__reduce_ex__":
            vars(self).update(vars(read(self)))
            object.__setattr__(self, "__class__", QuantizedTensor)
            for own in ("_nbytes", "_repack"):
                vars(self).pop(own, None)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_repack" in vars(self):  # Repacking later would overwrite the new value.
            _ = self.codes
        object.__setattr__(self, name, value)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def nbytes(self) -> int:
        return self._nbytes


def read(q: QuantizedTensor) -> QuantizedTensor:
    """`q` with its parts at hand. A deferred one stays so, and the result alone holds their memory."""
    repack = vars(q).get("_repack")
    return q if repack is None else QuantizedTensor(**repack(), _inputs=q._inputs)


def load(path: str | os.PathLike[str], *, mmap: bool = False) -> dict[str, Tensor | QuantizedTensor]:
    """Reads a model's folder, or one safetensors file, in any dialect that nybble reads.

    A quantized layer appears once, as [out, in] or [experts, out, in], under the name of the parameter that
    it replaces. Values are on the CPU, and independent of the files.

    With `mmap=True`, for a model larger than memory, values are read when first touched. Writing to one
    still leaves its file alone, but the files must not change while the values are in use. A layer in
    another layout than nybble's, as in GPTQ and AWQ, has memory of its own from then on.
    """
    return _with_layers(_native.load(path, mmap), mmap)


def load_mapped(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Callable[[], None]]:
    """As `load` with `mmap`. The function takes the pages that have been touched out of memory again."""
    values, release = _native.load_mapped(path)
    return _with_layers(values, True), release


def copy_mapped(mapped: Tensor, release: Callable[[], None]) -> Tensor:
    """A piece at a time, or a small model's embeddings would be in memory twice."""
    if not mapped.is_contiguous():
        return mapped.clone()
    copy, length = torch.empty_like(mapped), _PIECE_BYTES // mapped.itemsize
    for target, piece in zip(copy.view(-1).split(length), mapped.view(-1).split(length), strict=True):
        target.copy_(piece)
        release()
    return copy


def trim_heap() -> None:
    """glibc keeps the pages of a layer's temporaries, in holes that the next weight is just too large for.

    They would add up to a third of the model.
    """
    _malloc_trim(0)


def _with_layers(values: dict[str, Any], mmap: bool) -> dict[str, Any]:
    for name, value in values.items():  # In place, so that each stored layer is freed as it is repacked.
        if isinstance(value, dict):
            values[name] = QuantizedTensor(**value)
        elif isinstance(value, tuple):
            values[name] = DeferredTensor(*value) if mmap else read(DeferredTensor(*value))
    return values


def main_format(checkpoint: dict[str, Any]) -> str | None:
    """That of the most layers. None if the checkpoint is not quantized."""
    formats = collections.Counter(q.format for q in checkpoint.values() if isinstance(q, QuantizedTensor))
    return formats.most_common(1)[0][0] if formats else None


def inputs_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What a model must remember, so that saving it declares the same activations, with the same scales."""
    inputs = {}
    for name, q in checkpoint.items():
        if isinstance(q, QuantizedTensor) and q._inputs is not None:
            parts = map(checkpoint.get, _native.input_names(name, q.global_scale_divides))
            scale, zero_point = (None if part is None else part.clone() for part in parts)
            inputs[name] = q._inputs | {"scale": scale, "zero_point": zero_point}
    return inputs


def without_input_scales(checkpoint: dict[str, Any], source: str, activations: str | None) -> dict[str, Any]:
    """For a model, which has no place for them. `activations` is what it permits."""
    layers = {name: value for name, value in checkpoint.items() if isinstance(value, QuantizedTensor)}
    input_scales = checkpoint.keys() & {
        part for name, q in layers.items() for part in _native.input_names(name, q.global_scale_divides)
    }
    if input_scales and activations is None:
        warnings.warn(
            f"{source} was calibrated to quantize activations too; nybble leaves them in the model's type",
            stacklevel=2,
        )
    return {name: value for name, value in checkpoint.items() if name not in input_scales}
