"""A parameter's state: making it, and reading it from this or another library's state dict.

codes   uint8 [*shape, moments]
scales  float32 [blocks, moments], for blocks of `_native.MOMENT_BLOCK` flattened elements
step    int64, on the parameter's device, so that a captured graph counts too
shard   Only for a DTensor: the shape of a whole shard. Blocks start again with each shard.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _native

State = dict[str, Any]

TENSORS = ("codes", "scales", "step")
_BITSANDBYTES_NEST = "__bnb_optimizer_quant_state__"
_BITSANDBYTES_BLOCK = 256


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor. Importing that class takes a second, and not every build has it."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor


def new_state(param: Any, moments: int) -> State:
    own, shard = local(param), list(param.shape)
    for axis, placement in enumerate(param.placements if is_distributed(param) else ()):
        if hasattr(placement, "dim"):
            shard[placement.dim] = -(-shard[placement.dim] // param.device_mesh.size(axis))
    blocks = -(-math.prod(shard) // _native.MOMENT_BLOCK)
    state: State = {
        "codes": own.new_zeros((*own.shape, moments), dtype=torch.uint8),
        "scales": own.new_zeros((blocks, moments), dtype=torch.float32),
        "step": own.new_zeros((), dtype=torch.int64),
    }
    if is_distributed(param):
        # Checkpoints take a plain tensor to be the same on every rank, and would keep only the first's.
        from torch.distributed.tensor import DTensor, Shard

        mesh, whole = param.device_mesh, torch.empty((*param.shape, moments), device="meta")
        by_rank = [Shard(0) if hasattr(each, "dim") else each for each in param.placements]
        state["codes"] = DTensor.from_local(
            state["codes"], mesh, param.placements, shape=whole.shape, stride=whole.stride()
        )
        state["scales"] = DTensor.from_local(state["scales"], mesh, by_rank)
        state["shard"] = tuple(shard)
    return state


def is_bitsandbytes(saved: State) -> bool:
    return "state1" in saved or _BITSANDBYTES_NEST in saved


def loaded_state(name: str, saved: State, param: Tensor, moments: int) -> State:
    """A copy of `saved` for `param`. `name` is for errors."""
    state = new_state(param, moments)
    if "codes" in saved:
        if tuple(saved.get("shard", param.shape)) != state.get("shard", tuple(param.shape)):
            raise ValueError(f"{name} was saved in other shards; resume on as many ranks as saved it")
        for key in TENSORS:
            local(state[key]).copy_(_checked(f"{name}.{key}", saved[key], local(state[key]).shape))
        return state
    found = _bitsandbytes_moments(saved) if is_bitsandbytes(saved) else _torch_moments(saved)
    if len(found) != moments:
        raise ValueError(
            f"{name} has {len(found)} moments, but this optimizer has {moments}; load it into its own kind"
        )
    for index, moment in enumerate(found):
        values = _checked(name, moment, local(param).shape).to(local(param).device, torch.float32)
        _encode(values, index, state)
    state["step"].fill_(int(saved.get("step", 0)))
    return state


def _checked(name: str, saved: Tensor, shape: torch.Size) -> Tensor:
    if (own := local(saved)).shape != shape:
        raise ValueError(
            f"{name} has shape {list(own.shape)}, but needs {list(shape)}; "
            "give the optimizer the same parameters, in the same order, as when it was saved"
        )
    return own


def _torch_moments(saved: State) -> list[Tensor]:
    return [saved[key] for key in ("exp_avg", "exp_avg_sq") if key in saved]


def _bitsandbytes_moments(saved: State) -> list[Tensor]:
    """It keeps float32 for small parameters, and otherwise indices into a table, under a scale a block."""
    saved = saved | saved.get(_BITSANDBYTES_NEST, {})

    def decoded(number: int) -> Tensor:
        codes = saved[f"state{number}"]
        if codes.dtype != torch.uint8:
            return codes
        scales = saved.get(f"absmax{number}", ())
        if len(scales) != -(-codes.numel() // _BITSANDBYTES_BLOCK):
            raise ValueError("the state is not in blocks of 256; save it with bitsandbytes 0.44 or later")
        scales = scales.repeat_interleave(_BITSANDBYTES_BLOCK)[: codes.numel()].view(codes.shape)
        return saved[f"qmap{number}"][codes.int()] * scales

    return [decoded(number) for number in (1, 2) if f"state{number}" in saved]


def _encode(moment: Tensor, index: int, state: State) -> None:
    """Adam with betas of zero remembers only its last gradient and its square, so it is the encoder."""
    encoded = new_state(moment, 2)
    gradient = moment.sqrt() if index == 1 else moment
    entry = (index, torch.zeros_like(moment), gradient, *(encoded[key] for key in TENSORS))
    _native.Stepper(_native.UpdateRule.ADAM).step([entry], 0.0, 0.0, 0.0, 1.0, 0.0, 0)
    local(state["codes"])[..., index] = encoded["codes"][..., index]
    local(state["scales"])[: len(encoded["scales"]), index] = encoded["scales"][:, index]
