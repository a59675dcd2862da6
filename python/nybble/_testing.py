"""For nybble's own tests and benchmarks. Not a stable interface."""

import contextlib
from collections.abc import Iterator

import torch

from . import _native
from ._core.tensors import Device, PackedWeight


@contextlib.contextmanager
def overrides(kernel: str = "", split_k: int = 0, serial_launches: bool = False) -> Iterator[None]:
    """Bypasses kernel selection on this thread. `kernel` is a name from `kernels`, or a prefix of several."""
    _native.set_overrides(kernel, split_k, serial_launches)
    try:
        yield
    finally:
        _native.set_overrides("", 0, False)


def kernels(device: Device) -> list[str]:
    """The multiply kernels that this build can run on `device`; none if it has no back end for it."""
    place = torch.device(device)
    name = "cpu" if place.type == "cpu" else f"{place.type}:{place.index or 0}"
    return dict(_native.devices()).get(name, [])


def storage(w: PackedWeight) -> torch.Tensor:
    """All of the weight's memory, as bytes. `copy.deepcopy(w)` gives a weight over a copy of them."""
    return w._storage.detach()
