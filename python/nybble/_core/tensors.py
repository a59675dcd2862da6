"""The two forms of a weight, and the way between them."""

from __future__ import annotations

import copy
import dataclasses
import functools
import io
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeAlias, TypeVar

import torch
from torch import Tensor

from .. import _native
from .formats import FORMATS, PARTS
from .torch_internals import is_recording_graph, without_dispatch_modes

BlockSize: TypeAlias = int | tuple[int, int]
Device: TypeAlias = torch.device | str | int
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

SETTINGS = ("format", "shape", "block_size", "global_scale_divides", "scale_layout")

# The functions of torch that take a PackedWeight, and what runs in their place. The operations fill it.
TORCH_FUNCTIONS: dict[Callable[..., Any], Callable[..., Tensor]] = {}


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class QuantizedTensor:
    """The interchange form: row-major codes and scales, exactly as a checkpoint holds them.

    The operations that take one check its parts against its format and shape.

    Attributes:
        format: Such as "nvfp4".
        shape: Of the values that it stands for.
        global_scale: For nvfp4, float32: one number, one per row or one per expert.
        global_scale_divides: Whether values are divided by the global scale, not multiplied.
        block_size: How many values share a scale. For fp8, int4 and int8, (rows, columns), where -1 is a
            whole axis.
        scale_layout: "row_major", or "swizzled" for the 128 x 4 tiles that Blackwell reads.
        nested_scales: Under double quantization, block i's scale is
            `code_book[scales[i]] * nested_scales[i // 256] + nested_offset`.
        zero_points: For int4 and int8, typed as the codes and shaped as the scales. A value is
            `(code - zero point) * scale`. None stands for 8 in int4, and 0 in int8.
        group_index: For int4 and int8, int32 [..., K]: the group of each column (act-order).
    """

    __module__ = "nybble"  # Pickles name the class where it will stay.

    format: str
    shape: Sequence[int]
    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None = None
    global_scale_divides: bool = False
    block_size: BlockSize | None = None
    scale_layout: str = "row_major"
    nested_scales: Tensor | None = None
    nested_offset: Tensor | None = None
    code_book: Tensor | None = None
    zero_points: Tensor | None = None
    group_index: Tensor | None = None

    # Set if it was made from a tensor that autograd tracks, whose gradient a multiply would silently lose.
    _cuts_gradient: bool = False
    # Set by `load` if the checkpoint quantizes this layer's activations. Its "type" names their 8-bit type.
    _inputs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.shape = torch.Size(self.shape)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in parts_of(self).values())

    def to(self, device: Device) -> QuantizedTensor:
        """Returns the same bits on `device`."""
        target = torch.device(device)
        return map_parts(self, lambda part: part.to(target))

    def __repr__(self) -> str:
        return f"QuantizedTensor(format={self.format!r}, shape={list(self.shape)}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        dtypes = {name: part.dtype for name, part in parts_of(self).items()}
        return {"settings": settings_of(self), "parts": parts_of(map_parts(self, as_bytes)), "dtypes": dtypes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = {name: part.view(state["dtypes"][name]) for name, part in state["parts"].items()}
        vars(self).update(vars(from_settings(state["settings"], parts)))


def as_bytes(part: Tensor) -> Tensor:
    """Views 8-bit floats as uint8. Little of torch takes them, and `pickle` cannot load them."""
    return part.view(torch.uint8) if part.is_floating_point() and part.dtype.itemsize == 1 else part


def rows_and_columns(block_size: BlockSize | None) -> list[int]:
    if block_size is None:
        return [1, 0]
    return [1, block_size] if isinstance(block_size, int) else list(block_size)


def parts_of(q: QuantizedTensor) -> dict[str, Tensor]:
    return {name: getattr(q, name) for name in PARTS if getattr(q, name) is not None}


def map_parts(q: QuantizedTensor, function: Callable[[Tensor], Tensor]) -> QuantizedTensor:
    mapped: dict[str, Any] = {name: function(part) for name, part in parts_of(q).items()}
    return dataclasses.replace(q, **mapped)


def settings_of(q: QuantizedTensor) -> dict[str, Any]:
    """Everything but the parts, in types that JSON has."""
    return {name: getattr(q, name) for name in SETTINGS} | {"shape": list(q.shape)}


def from_settings(settings: dict[str, Any], parts: dict[str, Any]) -> QuantizedTensor:
    q = QuantizedTensor(**settings, **parts)
    if isinstance(settings["block_size"], list):
        q.block_size = tuple(settings["block_size"])
    return q


def _has_narrow_scales(q: QuantizedTensor) -> bool:
    is_narrow = isinstance(q.scales, Tensor) and q.scales.dtype in (torch.float16, torch.bfloat16)
    return is_narrow and q.format in FORMATS and FORMATS[q.format].scales_sums


def _as_stored(q: QuantizedTensor) -> QuantizedTensor:
    """A packed weight holds fp8's scales as float32, so that it has room for scales of any type."""
    return dataclasses.replace(q, scales=q.scales.float()) if _has_narrow_scales(q) else q


class Layout(NamedTuple):
    """What a packed weight's bytes mean. As text, it is a constant that a compiled graph can hold."""

    outline: QuantizedTensor  # on the meta device
    native: _native.Layout


def write_layout(outline: QuantizedTensor, hints: bytes) -> str:
    parts = {
        name: [str(part.dtype).removeprefix("torch."), part.shape] for name, part in parts_of(outline).items()
    }
    return json.dumps([settings_of(outline), parts, hints.hex()], separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def read_layout(text: str) -> Layout:
    settings, specs, hints = json.loads(text)
    # The result is cached, so it must not belong to whatever tracing mode is active now.
    with without_dispatch_modes():
        parts = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            for name, (dtype, shape) in specs.items()
        }
        outline = from_settings(settings, parts)
        return Layout(outline, _native.layout(_as_stored(outline), bytes.fromhex(hints)))


class PackedWeight:
    """A quantized matrix [N, K], or a stack [E, N, K], in the order that one device's kernels read.

    `pack` makes one. At most one layer holds it, unless it is tied, and only that layer overwrites it, on
    loading or resetting. A copy has memory of its own. Pickling stores the interchange form.

    Attributes:
        format: Such as "nvfp4".
        shape: Of the values that it stands for.
        dtype: The floating type of the layer that holds it, for code that asks a layer's weight for that.
            No result depends on it.
    """

    __module__ = "nybble"

    def __init__(self, _storage: Tensor, _layout: str) -> None:
        self.dtype = torch.bfloat16
        # torch.compile takes a Parameter to stay where it is. Any other input of a CUDA graph is copied
        # before each replay.
        self._storage = torch.nn.Parameter(_storage, requires_grad=False)
        self._holder: weakref.ref[torch.nn.Module] | None = None
        self._writes = 0  # Lets a backward pass notice that the values have changed since its forward pass.
        self._set_layout(_layout)

    def _set_layout(self, text: str) -> None:
        layout = read_layout(text)
        self.format = layout.outline.format
        self.shape = torch.Size(layout.outline.shape)
        self._layout = text
        self._outline = layout.outline
        self._native: Any = None if self._storage.is_meta else layout.native.assemble(self._storage)

    @property
    def device(self) -> torch.device:
        return self._storage.device

    @property
    def nbytes(self) -> int:
        return self._storage.nbytes

    def to(self, device: Device) -> PackedWeight:
        """Returns the same weight, packed for `device`."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"a PackedWeight has no values to cast; use nybble.dequantize(weight, {device})")
        target = torch.empty(0, device=device).device
        if target == self.device:
            return self
        q = self._outline if target.type == "meta" else unpack(self)
        moved = pack(q.to(target))
        moved.dtype = self.dtype
        return moved

    def __repr__(self) -> str:
        return f"PackedWeight(format={self.format!r}, shape={list(self.shape)}, device='{self.device}')"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Tensor:
        if function not in TORCH_FUNCTIONS:
            raise TypeError(f"{function.__name__} cannot take a PackedWeight; pass nybble.dequantize(weight)")
        return TORCH_FUNCTIONS[function](*args, **(kwargs or {}))

    @property
    def data(self) -> NoReturn:
        """Where code that edits weights in place, such as peft's merge, arrives."""
        raise AttributeError(
            "a PackedWeight has no values to edit; use nybble.dequantize(weight) to read them, "
            "or nybble.merge_lora(model) to merge adapters"
        )

    def __getitem__(self, index: Any) -> NoReturn:
        """Where code that reads a head or an embedding in pieces, such as TRL's losses, arrives."""
        raise TypeError(
            "a packed weight has no values to index; use nybble.dequantize(weight), or load the model with "
            'that layer dense, as in quantization_config=nybble.NybbleConfig(skip="lm_head")'
        )

    def __copy__(self) -> PackedWeight:
        other = PackedWeight(self._storage.clone(), self._layout)
        finish_writing(other)
        other.dtype = self.dtype
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeight:
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        # torch.save's older format fills tensors only after __setstate__ has run, so the values go as bytes.
        # The empty tensor lets `map_location` choose the device.
        q, file = unpack(self), io.BytesIO()
        torch.save(q if q.codes.is_meta else q.to("cpu"), file)
        return {"weight": file.getvalue(), "like": torch.empty(0, dtype=self.dtype, device=self.device)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        q = torch.load(io.BytesIO(state["weight"]), weights_only=True)
        vars(self).update(vars(packed_on(q, state["like"].device)), dtype=state["like"].dtype)


def packed_on(weight: QuantizedTensor | PackedWeight, device: Device | None) -> PackedWeight:
    if device is not None:
        weight = weight.to(device)
    return weight if isinstance(weight, PackedWeight) else pack(weight)


def holder_of(w: PackedWeight) -> torch.nn.Module | None:
    return None if w._holder is None else w._holder()


def hold(layer: torch.nn.Module, w: PackedWeight) -> PackedWeight:
    """Returns `w` as the weight of `layer`, or a copy if another layer holds it.

    A captured CUDA graph reads a fixed address. If two layers shared one, loading the first would have to
    change the second too, or move away and leave its own graph behind.
    """
    holder = holder_of(w)
    if holder is not None and holder is not layer:
        w = copy.copy(w)
    w._holder = weakref.ref(layer)
    return w


def _meaning_of_bytes(w: PackedWeight) -> tuple[Any, ...]:
    """Leaves out what checkpoints vary without changing a byte: axes of length 1, and the type of a byte."""
    stored = _as_stored(w._outline)
    parts = {name: (as_bytes(part).dtype, part.numel()) for name, part in parts_of(stored).items()}
    return w.device, w.nbytes, settings_of(stored), parts


def fits_in(new: PackedWeight, old: PackedWeight) -> bool:
    return old._native is not None and _meaning_of_bytes(old) == _meaning_of_bytes(new)


def overwrite(old: PackedWeight, new: PackedWeight) -> PackedWeight:
    """Returns `new`, in the storage of `old` if it can be: a captured CUDA graph still reads that."""
    if not fits_in(new, old):
        return new
    with torch.inference_mode():  # Only here may a tensor that was made in this mode be written.
        old._storage.copy_(new._storage)
    old._set_layout(new._layout)
    old._writes += 1
    finish_writing(old)
    return old


def finish_writing(w: PackedWeight) -> None:
    """Follows every write of a weight's storage: a multiply reads it before the previous kernel has ended."""
    if w.device.type == "cuda":
        torch.cuda.current_stream(w.device).synchronize()


def check_type(operation: str, argument: str, value: object, wanted: Any, remedy: str) -> None:
    if not isinstance(value, wanted):
        raise TypeError(f"{operation}: `{argument}` is a {type(value).__name__}; {remedy}")


def outside_graphs(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For work that is done once for each weight. It breaks a compiled graph, and refuses to be traced."""
    name = function.__name__

    @functools.wraps(function)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_dynamo_compiling():  # As a decorator, `disable` would import the whole compiler.
            reason = f"{name} each weight once, outside the compiled function"
            return torch.compiler.disable(function, reason=reason)(*args, **kwargs)
        if is_recording_graph():  # The record would allocate the result and never fill it.
            raise RuntimeError(
                f"{name} cannot be traced or exported; {name} the weight beforehand, and pass it in"
            )
        return function(*args, **kwargs)

    return guarded


@outside_graphs
def pack(q: QuantizedTensor) -> PackedWeight:
    """Reorders `q`, [N, K] or [E, N, K], for its device's kernels. Waits for the current stream."""
    check_type("pack", "q", q, QuantizedTensor, "pass a QuantizedTensor, such as nybble.quantize returns")
    if isinstance(q.codes, Tensor) and q.codes.is_meta:
        return PackedWeight(torch.empty(q.nbytes, dtype=torch.uint8, device="meta"), write_layout(q, b""))
    storage, outline, hints = _native.pack(_as_stored(q))
    if _has_narrow_scales(q):
        outline["scales"] = outline["scales"].to(q.scales.dtype)
    return PackedWeight(storage, write_layout(QuantizedTensor(**outline), hints))


def unpacked(native: _native.PackedWeight, outline: QuantizedTensor) -> QuantizedTensor:
    q = QuantizedTensor(**_native.unpack(native))
    if _has_narrow_scales(outline):
        q.scales = q.scales.to(outline.scales.dtype)
    return q


def unpack(w: PackedWeight | QuantizedTensor) -> QuantizedTensor:
    if isinstance(w, QuantizedTensor):  # A layer's StoredWeight.
        return from_settings(settings_of(w), parts_of(w))
    if w._native is None:
        return map_parts(w._outline, torch.empty_like)
    return unpacked(w._native, w._outline)


torch.serialization.add_safe_globals([QuantizedTensor, PackedWeight])
