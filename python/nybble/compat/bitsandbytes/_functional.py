"""The functions, and the state that they pass around."""

from __future__ import annotations

import dataclasses
import functools
import json
from typing import Any

import torch
from torch import Tensor

from ..._core.formats import NESTED_BLOCK_SIZE
from ..._core.ops import dequantize, linear, quantize
from ..._core.tensors import Device, PackedWeight, QuantizedTensor, pack

_PACKED_STATE = "quant_state.bitsandbytes__"


@dataclasses.dataclass(eq=False)
class QuantState:
    """What decodes a tensor of codes. If nested, `absmax` holds codes itself, which `state2` decodes."""

    __module__ = "nybble.compat.bitsandbytes"  # Pickles name the class where it will stay.

    absmax: Tensor
    shape: Any = None
    code: Any = None
    blocksize: Any = None
    quant_type: Any = None
    dtype: Any = None
    offset: Any = None
    state2: Any = None

    @property
    def nested(self) -> bool:
        return self.state2 is not None

    def __eq__(self, other: object) -> bool:
        def same(a: Any, b: Any) -> bool:
            return torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a == b

        return isinstance(other, QuantState) and all(
            same(x, vars(other)[key]) for key, x in vars(self).items()
        )

    def __getattr__(self, name: str) -> Tensor:
        """Some tools follow a state dict's keys as attributes."""
        if name.startswith("bitsandbytes__") and name.endswith(f"__{self.quant_type}"):
            return self.as_dict(packed=True)[f"quant_state.{name}"]
        raise AttributeError(f"a QuantState has no {name!r}")

    def to(self, device: Device) -> None:
        """Moves the state in place."""
        for name, value in list(vars(self).items()):
            if isinstance(value, Tensor):
                setattr(self, name, value.to(device))
        if self.nested:
            self.state2.to(device)

    def as_dict(self, packed: bool = False) -> dict[str, Any]:
        """If `packed`, whatever is not a tensor becomes one, holding JSON, as in a checkpoint."""
        tensors = {"absmax": self.absmax, "quant_map": self.code}
        rest = {
            "quant_type": self.quant_type,
            "blocksize": self.blocksize,
            "dtype": str(self.dtype).removeprefix("torch."),
            "shape": None if self.shape is None else tuple(self.shape),
        }
        if self.nested:
            inner = self.state2.as_dict()
            tensors |= {"nested_absmax": inner["absmax"], "nested_quant_map": inner["quant_map"].clone()}
            rest |= {"nested_blocksize": inner["blocksize"], "nested_dtype": inner["dtype"]}
            rest["nested_offset"] = float(self.offset)
        if not packed or self.quant_type is None:
            return tensors | rest
        text = torch.tensor(list(json.dumps(rest).encode()), dtype=torch.uint8, device="cpu")
        return tensors | {_PACKED_STATE + self.quant_type: text}

    @classmethod
    def from_dict(cls, qs_dict: dict[str, Any], device: Device) -> QuantState:
        """The inverse of `as_dict`. The keys may have a prefix."""
        fields: dict[str, Any] = {}
        for key, value in qs_dict.items():
            fields |= (
                json.loads(bytes(value.tolist())) if _PACKED_STATE in key else {key.split(".")[-1]: value}
            )

        def state(prefix: str) -> QuantState:
            try:
                return cls(
                    absmax=fields[f"{prefix}absmax"],
                    code=fields[f"{prefix}quant_map"],
                    blocksize=fields[f"{prefix}blocksize"],
                    dtype=getattr(torch, fields[f"{prefix}dtype"]),
                )
            except KeyError as absent:
                raise ValueError(f"QuantState.from_dict: `qs_dict` lacks {absent}") from None

        result = state("")
        result.quant_type = fields.get("quant_type")
        result.shape = None if fields.get("shape") is None else torch.Size(fields["shape"])
        if "nested_offset" in fields:
            result.state2 = state("nested_")
            result.offset = torch.tensor(fields["nested_offset"], dtype=torch.float32)
        result.to(device)
        return result


@functools.cache
def _code_book(format: str) -> Tensor:
    """What each code decodes to at a scale of 1."""
    if format == "dynamic8":
        return quantize(torch.empty(0, dtype=torch.float32, device="cpu"), format).code_book  # type: ignore[return-value]
    codes = torch.tensor(list(bytes.fromhex("0123456789abcdef")), dtype=torch.uint8, device="cpu")
    q = QuantizedTensor(format=format, shape=[16], codes=codes, scales=codes.new_ones(1, dtype=torch.float32))
    return dequantize(q, torch.float32) + 0.0  # bitsandbytes' table has no negative zero.


def check_quant_type(quant_type: str) -> None:
    if quant_type not in ("nf4", "fp4"):
        raise ValueError(f"`quant_type` is {quant_type!r}; use nf4 or fp4")


def from_4bit(q: QuantizedTensor, dtype: torch.dtype, storage: torch.dtype) -> tuple[Tensor, QuantState]:
    code = _code_book(q.format).to(q.device, copy=True)
    state = QuantState(q.scales, q.shape, code, q.block_size, q.format, dtype, q.nested_offset)
    if q.nested_scales is not None:
        state.state2 = QuantState(q.nested_scales, None, q.code_book, NESTED_BLOCK_SIZE, None, torch.float32)
    return q.codes.flatten().view(storage).unsqueeze(1), state


def to_4bit(codes: Tensor, state: QuantState) -> QuantizedTensor:
    check_quant_type(state.quant_type)
    q = QuantizedTensor(
        format=state.quant_type,
        shape=state.shape,
        codes=codes.detach().flatten().view(torch.uint8),
        scales=state.absmax,
        block_size=state.blocksize,
    )
    if state.nested and state.state2.blocksize == NESTED_BLOCK_SIZE:
        q.nested_scales, q.code_book, q.nested_offset = state.state2.absmax, state.state2.code, state.offset
    else:
        q.scales = _plain_absmax(state)
    return q


def _plain_absmax(state: QuantState) -> Tensor:
    if not state.nested:
        return state.absmax
    return (dequantize_blockwise(state.absmax, state.state2) + state.offset).float()


def _into(out: Tensor | None, value: Tensor) -> Tensor:
    return value if out is None else out.copy_(value)


def quantize_4bit(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_type: str = "fp4",
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """Returns the codes, as one column of `quant_storage`, and their state."""
    check_quant_type(quant_type)
    q = quantize(A, quant_type, block_size=blocksize, double_quant=compress_statistics)
    codes, state = from_4bit(q, A.dtype, quant_storage)
    state.absmax = _into(absmax, state.absmax)
    return _into(out, codes), state


def dequantize_4bit(
    A: Tensor | PackedWeight,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    quant_type: str = "fp4",
) -> Tensor:
    """Codes passed as one row, such as `codes.t()`, give the transposed tensor."""
    if isinstance(A, PackedWeight):
        A = A.data
    if quant_state is None:
        if absmax is None or out is None:
            raise ValueError("dequantize_4bit: give `quant_state`, or both `absmax` and `out`")
        quant_state = QuantState(absmax, out.shape, None, blocksize, quant_type, out.dtype)
    values = dequantize(to_4bit(A, quant_state), quant_state.dtype, out=out)
    return values.t() if A.shape[0] == 1 else values


def quantize_blockwise(
    A: Tensor,
    code: Tensor | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> tuple[Tensor, QuantState]:
    """Returns a byte for each element, and their state. `code` may only be the default, the dynamic map."""
    if code is not None and not torch.equal(code.cpu(), _code_book("dynamic8")):
        raise ValueError(
            "quantize_blockwise: `code` is not the dynamic map, the only one that nybble encodes"
        )
    q = quantize(A, "dynamic8", block_size=blocksize)
    state = QuantState(q.scales, code=q.code_book, blocksize=blocksize, dtype=A.dtype)
    if nested:
        state.offset = q.scales.mean()
        state.absmax, state.state2 = quantize_blockwise(q.scales - state.offset, blocksize=blocksize)
    state.absmax = _into(absmax, state.absmax)
    return _into(out, q.codes), state


def dequantize_blockwise(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> Tensor:
    """Decodes with any 256 values as the code book. Without a state, the result is float32."""
    if quant_state is None:
        if absmax is None:
            raise ValueError("dequantize_blockwise: give `quant_state` or `absmax`")
        code = _code_book("dynamic8") if code is None else code
        quant_state = QuantState(absmax, code=code, blocksize=blocksize, dtype=torch.float32)
    q = QuantizedTensor(
        format="dynamic8",
        shape=A.shape,
        codes=A,
        scales=_plain_absmax(quant_state),
        block_size=quant_state.blocksize,
        code_book=quant_state.code.to(A.device),
    )
    return dequantize(q, quant_state.dtype, out=out)


def matmul_4bit(
    A: Tensor,
    B: Tensor | PackedWeight,
    quant_state: QuantState,
    out: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`A @ W.T + bias`, where `B` and `quant_state` hold W as [out, in].

    Every call packs the weight, since nothing tells whether it has changed. In a loop, load the codes and
    their state into a `Linear4bit`, which packs them once.
    """
    codes = B.data if isinstance(B, PackedWeight) else B
    return linear(A, pack(to_4bit(codes, quant_state)), bias, out=out)


def gemv_4bit(
    A: Tensor,
    B: Tensor | PackedWeight,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
    state: QuantState | None = None,
) -> Tensor:
    """`matmul_4bit`, under the name that bitsandbytes has for one token. It too ignores the two flags."""
    if state is None:
        raise ValueError("gemv_4bit: give the `state` that quantize_4bit returned")
    return matmul_4bit(A, B, state, out)
