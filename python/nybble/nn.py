"""Modules over packed weights."""

import json
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from . import _native
from ._core.ops import grouped_linear, linear, quantize
from ._core.tensors import (
    PARTS,
    Device,
    PackedWeight,
    QuantizedTensor,
    from_settings,
    map_parts,
    overwrite,
    pack,
    packed_on,
    parts_of,
    settings_of,
    share,
    unpack,
    with_dtype,
)

__all__ = ["GroupedLinear", "Linear"]


class _PackedModule(torch.nn.Module):
    """A frozen `weight` and an ordinary `bias`.

    The weight is neither a parameter nor a buffer. Tools cast, broadcast, shard and move those byte by byte,
    and packed bytes mean nothing without their layout or on another kind of device.
    """

    weight: Any
    bias: Any

    def _hold(self, weight: PackedWeight, bias: Tensor | None, dtype: torch.dtype | None) -> None:
        torch.nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape[-2:]
        self.weight = with_dtype(weight, dtype or (weight.dtype if bias is None else bias.dtype))
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias)
        self.register_parameter("bias", bias)

    def reset_parameters(self) -> None:
        """Draws the weight and the bias as `torch.nn.Linear` does."""
        like = self.weight._outline
        dense, bias = _initial_values(
            like.shape, self.bias is not None, self.weight.device, self.weight.dtype
        )
        self.weight = overwrite(self.weight, pack(_quantize_like(dense, like)))
        if bias is not None:
            with torch.no_grad():
                self.bias.copy_(bias)

    def extra_repr(self) -> str:
        return f"shape={list(self.weight.shape)}, format={self.weight.format}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `fn` does not say what it does, so try it. A cast changes no scale.
        probe = fn(torch.empty(0, dtype=self.weight.dtype, device=self.weight.device))
        if self.weight.device.type == "meta" and not probe.is_meta:  # `to_empty`
            zeros = map_parts(unpack(self.weight), lambda part: torch.zeros_like(part, device=probe.device))
            self.weight = pack(zeros)
        self.weight = with_dtype(self.weight.to(probe.device), probe.dtype)
        super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        q = unpack(self.weight)
        # The parts are copies. On a GPU they would double the model's memory.
        for name, part in parts_of(q if q.codes.is_meta else q.to("cpu")).items():
            destination[f"{prefix}weight.{name}"] = part
        settings = list(json.dumps(settings_of(q)).encode())
        destination[f"{prefix}weight.settings"] = torch.tensor(settings, dtype=torch.uint8, device="cpu")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        name = f"{prefix}weight"
        rest = dict(state_dict)
        try:
            if (q := _pop_weight(name, rest)) is not None:
                # An assigned bias brings its own device, and the weight follows it.
                assign = local_metadata.get("assign_to_params_buffers", False)
                bias = rest.get(f"{prefix}bias") if assign else None
                self._load_weight(name, q, self.weight.device if bias is None else bias.device, assign)
            else:
                parts = parts_of(self.weight._outline)
                missing_keys += [f"{name}.{key}" for key in (*parts, "settings")]
        except (ValueError, TypeError) as error:
            # An error, not a missing key: even a load that is not strict must never take half a weight.
            error_msgs.append(str(error))
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_weight(self, name: str, q: QuantizedTensor, device: torch.device, assign: bool) -> None:
        _native.check("load_state_dict", name, q)
        if q.shape != self.weight.shape:
            raise ValueError(
                f"`{name}` has shape {list(q.shape)}, but the layer is {list(self.weight.shape)}"
            )
        weight = packed_on(q, None if device.type == "meta" else device)
        self.weight = with_dtype(weight, self.weight.dtype) if assign else overwrite(self.weight, weight)


def _pop_weight(name: str, state: dict[str, Any]) -> QuantizedTensor | None:
    """From the parts that `state_dict` writes, or whole, as `nybble.load` gives it."""
    found = {key: state.pop(f"{name}.{key}") for key in (*PARTS, "settings") if f"{name}.{key}" in state}
    whole = state.pop(name, None)
    if whole is None and not found:
        return None
    if isinstance(whole, QuantizedTensor):
        return whole
    if whole is not None:
        raise ValueError(f"`{name}` is not quantized; load it before calling quantize_model")
    for key in ("settings", "codes", "scales"):
        if key not in found:
            raise ValueError(f"`{name}.{key}` is absent, but other parts of the weight are there")
    try:
        return from_settings(json.loads(bytes(found.pop("settings").tolist())), found)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"`{name}.settings` is not what state_dict writes: {error}") from None


def _quantize_like(
    dense: Tensor, like: QuantizedTensor, global_scale: Tensor | None = None
) -> QuantizedTensor:
    return quantize(
        dense,
        like.format,
        block_size=like.block_size,
        # Under `floor`, a largest value just below a power of two would be clipped.
        scale_rule="even" if like.format.startswith("mx") else "absmax",
        global_scale=global_scale,
        global_scale_divides=like.global_scale_divides,
        double_quant=like.nested_scales is not None,
        scale_layout=like.scale_layout,
    )


def _initial_values(
    shape: Any, has_bias: bool, device: Device | None, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    bound = max(shape[-1], 1) ** -0.5
    weight = torch.empty(shape, device=device, dtype=dtype).uniform_(-bound, bound)
    return weight, weight.new_empty(shape[:-1]).uniform_(-bound, bound) if has_bias else None


class _Layer(_PackedModule):
    """The two ways to make a `Linear` or a `GroupedLinear`."""

    _AXES: ClassVar[int]

    def _draw(
        self,
        shape: tuple[int, ...],
        has_bias: bool,
        device: Device | None,
        dtype: torch.dtype | None,
        **options: Any,
    ) -> None:
        dense, bias = _initial_values(shape, has_bias, device, dtype)
        self._hold(pack(quantize(dense, **options)), bias, dense.dtype)

    @classmethod
    def from_weight(
        cls,
        weight: QuantizedTensor | PackedWeight,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """A layer on the device of `weight`. `dtype` is the type of the layer that it replaces.

        `weight` is [out, in] and `bias` is [out]. For a `GroupedLinear`, the experts come first in both.
        """
        packed = share(weight) if isinstance(weight, PackedWeight) else pack(weight)
        if len(packed.shape) != cls._AXES:
            raise ValueError(
                f"{cls.__name__}: `weight` has shape {list(packed.shape)}; give it {cls._AXES} axes"
            )
        module = cls.__new__(cls)
        module._hold(packed, bias, dtype)
        return module


class Linear(_Layer, torch.nn.Linear):
    """`torch.nn.Linear` with a frozen, packed weight. Gradients flow to the input and the bias.

    The constructor draws random values, as torch's does, and passes `format` and `options` to `quantize`.

    Attributes:
        weight: A PackedWeight, [out_features, in_features].
    """

    _AXES = 2

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "nvfp4",
        **options: Any,
    ) -> None:
        self._draw((out_features, in_features), bias, device, dtype, format=format, **options)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class GroupedLinear(_Layer):
    """One `Linear` for each expert, run by `grouped_linear`.

    Attributes:
        weight: A PackedWeight, [num_experts, out_features, in_features].
    """

    _AXES = 3

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "nvfp4",
        **options: Any,
    ) -> None:
        self._draw((num_experts, out_features, in_features), bias, device, dtype, format=format, **options)

    @property
    def num_experts(self) -> int:
        return int(self.weight.shape[0])

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        """The rows of `input` are sorted by expert, and `offsets` holds their cumulative ends."""
        return grouped_linear(input, self.weight, offsets, self.bias)
