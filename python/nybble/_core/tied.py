"""The one packed weight that several layers hold: a table that is both the embeddings and the output head."""

from typing import Self

import torch
from torch import Tensor

from .. import _native
from . import library
from .calls import is_direct
from .captured import note_use
from .stored import as_table
from .tensors import PackedWeight, QuantizedTensor, pack


class TiedWeight(PackedWeight):
    """As with a tied Parameter, moving or loading one of its layers does so to all of them."""

    __module__ = "nybble.nn"  # Pickles name the class where it will stay.

    @classmethod
    def of(cls, q: QuantizedTensor) -> Self:
        packed = pack(as_table(q))
        return cls(packed._storage, packed._layout)

    def become(self, other: PackedWeight) -> None:
        """Takes over the memory of `other`."""
        vars(self).update(vars(other), dtype=self.dtype, _writes=self._writes + 1)

    def look_up(self, index: Tensor) -> Tensor:
        """The decoded rows that a vector names. It never waits for the device, so a graph can hold it."""
        if not is_direct(self._storage, index):
            return library.look_up_rows(self.dtype, self._storage, self._layout, index.long())
        note_use(self._storage)
        return _native.look_up_rows(self._native, index.long(), self.dtype)

    def __deepcopy__(self, memo: dict[int, object]) -> PackedWeight:
        other = self.__copy__()
        other.__class__ = TiedWeight
        return other


torch.serialization.add_safe_globals([TiedWeight])
