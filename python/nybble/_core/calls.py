"""What every operation does about PyTorch: whether it must see a call, and how the result reaches `out`."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .torch_internals import count_dispatch_modes, is_in_forward_mode, is_jit_tracing

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def refuse_tangents(*tensors: Tensor | None) -> None:
    if any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError("nybble has no forward-mode derivatives; use backward, or detach the input")


def is_direct(*tensors: Tensor | None, despite_autograd: bool = False) -> bool:
    """Whether nothing in PyTorch needs to see a call on these tensors."""
    if is_in_forward_mode():
        refuse_tangents(*tensors)
    if torch.compiler.is_compiling() or count_dispatch_modes() or is_jit_tracing():
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TYPES:
            if isinstance(tensor, Tensor):  # C++ names any other argument in its error.
                return False
        elif tensor.is_meta or (tensor.requires_grad and torch.is_grad_enabled() and not despite_autograd):
            return False
    return True


def written(result: Tensor, out: Tensor | None) -> Tensor:
    """A direct call's result. If that is `out`, tells autograd, which may have saved the old values."""
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return result


def deliver(operation: str, result: Tensor, out: Tensor | None) -> Tensor:
    """An operator's result, in `out` if there is one."""
    if out is None:
        return result
    if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
        raise ValueError(
            f"{operation}: `out` is {out.dtype} of shape {list(out.shape)} on {out.device}; "
            f"the result is {result.dtype} of shape {list(result.shape)} on {result.device}"
        )
    return out.copy_(result)


def result_dtype(dtype: torch.dtype | None, out: Tensor | None, default: torch.dtype) -> torch.dtype:
    if dtype is not None:
        return dtype
    return default if out is None else out.dtype


def autocast(x: Tensor) -> Tensor:
    device = x.device.type
    if device != "meta" and x.is_floating_point() and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x
