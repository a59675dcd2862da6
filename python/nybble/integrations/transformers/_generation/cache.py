"""Gives a growing cache of keys and values the fixed addresses that a graph needs."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from .safety import Unfit


def _with_room(x: Tensor, room: int) -> Tensor:
    # Zeros, since attention multiplies even what it masks.
    return torch.nn.functional.pad(x, (0, 0, 0, room)).contiguous()


class _FixedLayer(CacheLayerMixin):  # type: ignore[misc]
    """Memory for the tokens from `first` on. The layer that it stands for holds views of the filled part."""

    is_compileable = True

    def __init__(self, growing: Any, room: int, counts: "_Counts") -> None:
        super().__init__()
        self.growing, self.is_sliding, self.counts = growing, growing.is_sliding, counts
        self.first = growing.get_seq_length() - growing.keys.shape[2]
        self.keys, self.values = _with_room(growing.keys, room), _with_room(growing.values, room)
        self.is_initialized, self.is_written = True, False
        self.show(growing.get_seq_length())

    def show(self, length: int) -> None:
        """Leaves the growing layer as it would be after `length` tokens."""
        start = 0
        if self.is_sliding:
            start = max(length - self.first - self.growing.sliding_window + 1, 0)
            self.growing.cumulative_length = length
        count = length - self.first - start
        self.shown = self.keys.narrow(2, start, count), self.values.narrow(2, start, count)
        self.growing.keys, self.growing.values = self.shown

    def is_shown(self) -> bool:
        return self.growing.keys is self.shown[0] and self.growing.values is self.shown[1]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.is_written:
            raise Unfit("a layer of its cache is written twice in a step")
        self.is_written = True
        place = self.counts.length_minus(self.first).view(1)
        self.keys.index_copy_(2, place, keys.to(self.keys.dtype))
        self.values.index_copy_(2, place, values.to(self.values.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.counts.length_minus(-1 if self.is_written else 0)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], self.first

    def get_max_length(self) -> int:
        return self.keys.shape[2]

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        """It is never empty."""


class _Counts:
    """The cache's length on the device, less each of some constants. One kernel sets them all."""

    def __init__(self, constants: set[int], device: torch.device) -> None:
        self._negated = -torch.tensor(list(constants), device=device)
        self._all = torch.empty_like(self._negated)
        self._each = dict(zip(constants, self._all, strict=True))

    def set_length(self, length: int) -> None:
        torch.add(self._negated, length, out=self._all)

    def length_minus(self, constant: int) -> Tensor:
        return self._each[constant]


def length_of(cache: Any, device: torch.device) -> int:
    """Of a cache that a `FixedCache` can stand for. Any other is refused."""
    if type(cache) is not DynamicCache or cache.offloading:
        raise Unfit("it does not use a plain DynamicCache")
    for layer in cache.layers:
        is_plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
        if not is_plain or getattr(layer, "record_past", False):
            raise Unfit(f"its cache has a {type(layer).__name__}")
        if layer.keys is None or layer.keys.ndim != 4 or layer.keys.device != device:
            raise Unfit(f"a layer of its cache is empty, or not on {device}")
    lengths = {layer.get_seq_length() for layer in cache.layers}
    if len(lengths) != 1:
        raise Unfit("the layers of its cache have no common length")
    return lengths.pop()


class FixedCache(Cache):  # type: ignore[misc]
    """Takes over the memory of the cache `growing`, and adds room for more tokens."""

    def __init__(self, growing: Any, room: int, device: torch.device) -> None:
        self.growing, self.length = growing, growing.get_seq_length()
        self.end = self.length + room
        firsts = {self.length - layer.keys.shape[2] for layer in growing.layers}
        self.counts = _Counts({0, -1, *firsts}, device)
        super().__init__(layers=[_FixedLayer(layer, room, self.counts) for layer in growing.layers])

    def first_visible(self) -> int:
        """The first token that some layer of the growing cache still holds."""
        if not all(self.is_sliding):
            return 0
        return self.length - max(layer.shown[0].shape[2] for layer in self.layers)

    def begin_step(self) -> None:
        for layer in self.layers:
            layer.is_written = False

    def check(self) -> None:
        """After a step has run: that it wrote every layer, and that no other code has changed the cache."""
        if not all(layer.is_written and layer.is_shown() for layer in self.layers):
            raise Unfit("its cache does not just grow by a token in each step")

    def advance(self) -> None:
        self.length += 1
        for layer in self.layers:
            layer.show(self.length)

    def release(self) -> None:
        """Gives the growing cache memory of its own again, a layer at a time."""
        while self.layers:
            layer = self.layers.pop()
            if layer.is_shown():
                layer.growing.keys, layer.growing.values = (each.contiguous() for each in layer.shown)
