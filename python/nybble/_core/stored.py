"""A layer's weight that is not packed: one that is offloaded, or a table whose rows are looked up."""

import dataclasses
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import IO, Any

import torch
from torch import Tensor

from .formats import FORMATS
from .scales import block_extents, with_plain_scales
from .tensors import (
    PackedWeight,
    QuantizedTensor,
    as_bytes,
    map_parts,
    parts_of,
    rows_and_columns,
    settings_of,
)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class StoredWeight(QuantizedTensor):
    """A QuantizedTensor that a layer holds. A multiply packs it anew, on the device of the activations.

    Attributes:
        dtype: The floating type of the layer, as for a PackedWeight.
    """

    __module__ = "nybble.nn"  # Pickles name the class where it will stay.

    dtype: torch.dtype = torch.bfloat16

    def become(self, q: QuantizedTensor) -> None:
        """Takes over the parts of `q`, for every layer that shares this weight."""
        vars(self).update(vars(q), dtype=self.dtype)

    def overwrite(self, q: QuantizedTensor) -> None:
        """Copies `q` into the memory or the file that the parts have now, if it fits."""

        def form(each: QuantizedTensor) -> Any:
            return settings_of(each), {name: (x.dtype, x.shape) for name, x in parts_of(each).items()}

        if self.codes.is_meta or form(q) != form(self):
            self.become(q)
            return
        with torch.inference_mode():  # Only here may a tensor that was made in this mode be written.
            for name, part in parts_of(q).items():
                getattr(self, name).copy_(part)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Tensor:
        return PackedWeight.__torch_function__(function, types, args, kwargs)

    __getitem__ = PackedWeight.__getitem__

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"dtype": self.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.dtype = state["dtype"]


def _map(file: IO[bytes]) -> Tensor:
    if sys.platform == "win32":  # There torch cannot open a file that is to vanish.
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    # Python's own mapping would keep a descriptor for each part, and a model has more than a process may.
    return torch.from_file(file.name, shared=True, size=file.tell(), dtype=torch.uint8, device="cpu")


def _in_file(part: Tensor, folder: str | os.PathLike[str]) -> Tensor:
    """A mapping of a file that has no name. So nothing can change it, and it goes when the tensor does."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix="nybble_") as file:
        file.write(part.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        file.flush()
        mapped = _map(file)
    return mapped.view(part.dtype).view(part.shape)


def store(q: QuantizedTensor, folder: str | os.PathLike[str] | None = None) -> StoredWeight:
    """A copy of `q`: on its device, or on the disk under `folder`."""
    if folder is not None:
        os.makedirs(folder, exist_ok=True)
    q = map_parts(q, lambda part: part.clone() if folder is None else _in_file(part, folder))
    return StoredWeight(**settings_of(q), **parts_of(q))  # type: ignore[arg-type]


def as_table(q: QuantizedTensor) -> QuantizedTensor:
    """The same values, in a form that `rows_of` can cut."""
    facts, length = FORMATS[q.format], q.shape[-1]
    _, block = block_extents(q, (1, math.prod(q.shape)))
    if facts.blocking == "flat" and length % (block or facts.default_block_size[1]):
        raise ValueError(f"the rows of an embedding in {q.format} must be whole blocks, not {length} long")
    return q if q.codes.is_meta else with_plain_scales(q)


def rows_of(table: QuantizedTensor, index: Tensor) -> QuantizedTensor:
    """The rows that a vector names. It never waits for the device, so a graph can hold it."""
    count, length = table.shape
    blocking = FORMATS[table.format].blocking
    height, width = rows_and_columns(table.block_size)
    height = count if height == -1 else height

    def take(part: Tensor, rows_in_one: int) -> Tensor:
        rows = as_bytes(part).reshape(-(-count // rows_in_one), -1)
        rows = rows.index_select(0, index if rows_in_one == 1 else index // rows_in_one).view(part.dtype)
        return rows.flatten() if blocking == "flat" else rows

    scale = table.global_scale
    return QuantizedTensor(
        format=table.format,
        shape=(index.shape[0], length),
        codes=take(table.codes, 1),
        scales=take(table.scales, height),
        zero_points=None if table.zero_points is None else take(table.zero_points, height),
        global_scale=scale if scale is None or scale.numel() == 1 else take(scale, 1).flatten(),
        global_scale_divides=table.global_scale_divides,
        block_size=table.block_size if height == 1 else (1, width),
        group_index=table.group_index,
    )


torch.serialization.add_safe_globals([StoredWeight])
