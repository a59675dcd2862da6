"""For nybble's own tests and benchmarks. Not a stable interface."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from . import _native
from ._core.ops import dequantize
from ._core.tensors import Device, PackedWeight, QuantizedTensor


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


def storage(w: PackedWeight) -> Tensor:
    """All of the weight's memory, as bytes. `copy.deepcopy(w)` gives a weight over a copy of them."""
    return w._storage.detach()


# What the kernels multiply once they round activations, as float32 values on any device.


def rounded_input(x: Tensor, activations: str) -> Tensor:
    """Each token's largest magnitude becomes the type's largest code."""
    limit = {"fp8": 448.0, "int8": 127.0}[activations]
    largest = x.float().abs().amax(-1, keepdim=True).clamp(min=2.0**-110)  # Keeps the factor finite.
    scaled = x.float() * (torch.full_like(largest, limit) / largest)
    codes = scaled.round() if activations == "int8" else scaled.to(torch.float8_e4m3fn).float()
    return codes * (largest / limit)


def rounded_weight(q: QuantizedTensor) -> Tensor:
    """nvfp4's code / 6 * block scale becomes E4M3, once the largest scale has been raised to 128 or more.

    Other formats enter exactly. For mxfp4 that takes a row's scales to lie within 2^14 of each other.
    """
    values = dequantize(q, torch.float32)
    if q.global_scale is None:
        return values
    unscaled = dataclasses.replace(q, global_scale=torch.ones_like(q.global_scale))
    _, exponent = math.frexp(q.scales.float().max())
    exact = dequantize(unscaled, torch.float32) * 2 ** max(8 - exponent, 0) / 6
    return torch.where(exact == 0, 0, values * (exact.to(torch.float8_e4m3fn).float() / exact))
