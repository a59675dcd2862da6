"""These libraries pass a weight's codes to every multiply, and nybble must not pack them every time."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._tensors import PackedWeight, QuantizedTensor, pack

_packed = WeakIdKeyDictionary()


def packed_once(
    owner: object, sources: Sequence[Tensor], settings: Hashable, build: Callable[[], QuantizedTensor]
) -> PackedWeight:
    """`pack(build())`, kept while `owner` lives and neither `sources` nor `settings` change."""
    if any(tensor.is_inference() for tensor in sources):  # They do not count their changes.
        return pack(build())
    stamp = (settings, [(tensor.data_ptr(), tensor.numel(), tensor._version) for tensor in sources])
    entry = _packed.get(owner)
    if entry is None or entry[0] != stamp:
        # Holding the storages keeps their addresses from passing to other tensors.
        entry = _packed[owner] = (stamp, pack(build()), [tensor.untyped_storage() for tensor in sources])
    return entry[1]
