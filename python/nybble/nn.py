"""Modules over packed weights."""

import contextvars
import copy
import functools
import json
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from . import _native
from ._core.captured import fit_to_graphs
from ._core.formats import PARTS
from ._core.multiply import check_activations
from ._core.ops import dequantize, grouped_linear, linear, quantize
from ._core.requantize import quantize_like
from ._core.scales import groups_in_order
from ._core.stored import StoredWeight, as_table, rows_of, store
from ._core.tensors import (
    Device,
    PackedWeight,
    QuantizedTensor,
    from_settings,
    hold,
    holder_of,
    map_parts,
    overwrite,
    pack,
    packed_on,
    parts_of,
    settings_of,
    unpack,
)
from ._core.tied import TiedWeight
from ._core.torch_internals import after_load_hooks

__all__ = ["Embedding", "GroupedLinear", "Linear", "StoredWeight", "TiedWeight"]

# Whether a state dict is wanted only for the names and shapes of packed weights, so that none is copied.
_lists_only = contextvars.ContextVar("lists_only", default=False)


class _PackedModule(torch.nn.Module):
    """A frozen `weight` and an ordinary `bias`.

    The weight is neither a parameter nor a buffer. Tools cast, broadcast, shard and move those byte by byte,
    and packed bytes mean nothing without their layout or on another kind of device. It is a
    PackedWeight, except in an offloaded layer or an embedding without a tied head: those hold a StoredWeight.
    """

    weight: Any
    bias: Any
    # Not called `activations`, a name under which users' hooks commonly keep a layer's output.
    activation_format: str | None = None

    def _hold(
        self, weight: PackedWeight | StoredWeight, bias: Tensor | None, dtype: torch.dtype | None
    ) -> None:
        torch.nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape[-2:]
        self.weight = weight
        self.weight.dtype = dtype or (weight.dtype if bias is None else bias.dtype)
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias.detach().clone())
        self.register_parameter("bias", bias)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation_format":
            check_activations(type(self).__name__, value)
        if name == "weight" and isinstance(value, PackedWeight) and not isinstance(value, TiedWeight):
            value = hold(self, value)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self.weight, PackedWeight):
            self.weight = self.weight  # Takes hold of it.

    def __copy__(self) -> Self:
        """Even a shallow copy has its own weight and bias, so that loading one leaves the other alone."""
        other = object.__new__(type(self))
        other.__setstate__(self.__getstate__() | {"_parameters": copy.deepcopy(self._parameters)})
        if isinstance(self.weight, StoredWeight | TiedWeight):
            other.weight = copy.deepcopy(self.weight)
        return other

    def reset_parameters(self) -> None:
        """Draws the weight and the bias as `torch.nn.Linear` does."""
        like = self._outline()
        dense, bias = _initial_values(
            like.shape, self.bias is not None, self.weight.device, self.weight.dtype
        )
        self._replace_weight(pack(quantize_like(dense, like)))
        if bias is not None:
            with torch.no_grad():
                self.bias.copy_(bias)

    def extra_repr(self) -> str:
        text = f"shape={list(self.weight.shape)}, format={self.weight.format}, bias={self.bias is not None}"
        return f"{text}, activations={self.activation_format}" if self.activation_format else text

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if not isinstance(self.weight, Tensor):
            # `fn` does not say what it does, so try it. A cast changes no scale.
            probe = fn(torch.empty(0, dtype=self.weight.dtype, device=self.weight.device))
            if self.weight.device.type == "meta" and not probe.is_meta:  # `to_empty`
                zeros = map_parts(self._outline(), lambda part: torch.zeros_like(part, device=probe.device))
                if zeros.group_index is not None:
                    zeros.group_index = groups_in_order(zeros, probe.device)
                self._replace_weight(pack(zeros))
            if probe.device != self.weight.device:
                self._move_weight(probe.device)
            self.weight.dtype = probe.dtype
        super()._apply(fn, recurse)
        return self

    def _move_weight(self, device: torch.device) -> None:
        self._replace_packed(packed_on(self.weight, device))

    def _replace_packed(self, weight: PackedWeight) -> None:
        if not isinstance(self.weight, TiedWeight):
            del self.weight  # It may be a dense Parameter, which torch lets nothing else replace.
            self.weight = weight
        elif weight is not self.weight:
            self.weight.become(weight)

    def _outline(self) -> QuantizedTensor:
        """The weight's settings, and the shapes and types of its parts."""
        return self.weight._outline if isinstance(self.weight, PackedWeight) else unpack(self.weight)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if isinstance(self.weight, Tensor):  # An outline.
            destination[f"{prefix}weight"] = self.weight
            super()._save_to_state_dict(destination, prefix, keep_vars)
            return
        is_listed = _lists_only.get() and isinstance(self.weight, PackedWeight)
        q = self._outline() if is_listed else unpack(self.weight)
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
        arguments = (prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        assign = local_metadata.get("assign_to_params_buffers", False)
        with after_load_hooks(self, state_dict, *arguments):
            rest, device = dict(state_dict), self.weight.device
            if assign and isinstance(bias := rest.get(f"{prefix}bias"), Tensor):
                # The state dict's tensor may be another layer's bias, which the next load would overwrite.
                rest[f"{prefix}bias"] = bias.detach().clone()
                device = bias.device  # An assigned bias brings its own device, and the weight follows it.
            # The weight is checked and packed before the bias is written, and is written only after it. So a
            # layer that refuses either one keeps both.
            try:
                weight = self._read_weight(f"{prefix}weight", rest, device, missing_keys)
                if weight is not None and not assign and isinstance(self.weight, PackedWeight):
                    weight = fit_to_graphs(f"{prefix}weight", weight, self.weight)
            except (ValueError, TypeError) as error:
                # An error, not a missing key: even a load that is not strict must never take half a weight.
                error_msgs.append(str(error))
                return
            earlier_errors = len(error_msgs)
            super()._load_from_state_dict(rest, *arguments)
            if weight is not None and len(error_msgs) == earlier_errors:
                self._replace_weight(weight, in_place=not assign)

    def _read_weight(
        self, name: str, state: dict[str, Any], device: torch.device, missing_keys: list[str]
    ) -> PackedWeight | None:
        """Takes the weight's entries out of `state`, and packs them for `device`. The layer is unchanged."""
        q = _pop_weight(name, state)
        if q is None:
            missing_keys += [f"{name}.{key}" for key in (*parts_of(self._outline()), "settings")]
            return None
        return self._pack_checked(name, q, device)

    def _pack_checked(self, name: str, q: QuantizedTensor, device: torch.device) -> PackedWeight:
        _native.check("load_state_dict", name, q)
        if q.shape != self.weight.shape:
            raise ValueError(
                f"`{name}` has shape {list(q.shape)}, but the layer is {list(self.weight.shape)}"
            )
        return packed_on(q, None if device.type == "meta" else device)

    def _replace_weight(self, weight: PackedWeight, in_place: bool = True) -> None:
        if isinstance(self.weight, StoredWeight):
            (self.weight.overwrite if in_place else self.weight.become)(unpack(weight))
            return
        weight.dtype = self.weight.dtype
        if in_place and isinstance(self.weight, PackedWeight):
            weight = overwrite(self.weight, weight)
        self._replace_packed(weight)


def _pop_weight(name: str, state: dict[str, Any]) -> QuantizedTensor | None:
    """From the parts that `state_dict` writes, or whole, as `nybble.load` gives it."""
    found = {key: state.pop(f"{name}.{key}") for key in (*PARTS, "settings") if f"{name}.{key}" in state}
    whole = state.pop(name, None)
    if whole is None and not found:
        return None
    if isinstance(whole, QuantizedTensor | PackedWeight):
        return unpack(whole)
    if whole is not None:
        raise ValueError(f"`{name}` is not quantized; load it before calling quantize_model")
    for key in ("settings", "codes", "scales"):
        if key not in found:
            raise ValueError(f"`{name}.{key}` is absent, but other parts of the weight are there")
    try:
        return from_settings(json.loads(bytes(found.pop("settings").tolist())), found)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"`{name}.settings` is not what state_dict writes: {error}") from None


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
        activations: str | None,
        **options: Any,
    ) -> None:
        dense, bias = _initial_values(shape, has_bias, device, dtype)
        self._hold(pack(quantize(dense, **options)), bias, dense.dtype)
        self.activation_format = activations

    @classmethod
    def from_weight(
        cls,
        weight: QuantizedTensor | PackedWeight,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
        activations: str | None = None,
    ) -> Self:
        """A layer on the device of `weight`. `dtype` is the type of the layer that it replaces.

        `weight` is [out, in] and `bias` is [out]. For a `GroupedLinear`, the experts come first in both.

        The layer copies what it is given, so loading it changes nothing else. The exception is a `bias` that
        is a Parameter and does not come from the layer that holds `weight`: it stays that Parameter.
        """
        if isinstance(weight, PackedWeight):
            packed = copy.copy(weight)
            if bias is getattr(holder_of(weight), "bias", None):
                bias = copy.deepcopy(bias)
        else:
            packed = pack(weight)
        if len(packed.shape) != cls._AXES:
            raise ValueError(
                f"{cls.__name__}: `weight` has shape {list(packed.shape)}; give it {cls._AXES} axes"
            )
        layer = cls._holding(packed, bias, dtype)
        layer.activation_format = activations
        return layer

    @classmethod
    def _holding(
        cls, weight: PackedWeight | StoredWeight, bias: Tensor | None, dtype: torch.dtype | None
    ) -> Self:
        module = cls.__new__(cls)
        module._hold(weight, bias, dtype)
        return module


class Linear(_Layer, torch.nn.Linear):
    """`torch.nn.Linear` with a frozen, packed weight. Gradients flow to the input and the bias.

    The constructor draws random values, as torch's does, and passes `format` and `options` to `quantize`.

    Attributes:
        weight: A PackedWeight, [out_features, in_features].
        activation_format: What it passes to the multiply as `activations`.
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
        activations: str | None = None,
        **options: Any,
    ) -> None:
        self._draw((out_features, in_features), bias, device, dtype, activations, format=format, **options)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, activations=self.activation_format)


class GroupedLinear(_Layer):
    """One `Linear` for each expert, run by `grouped_linear`.

    Attributes:
        weight: A PackedWeight, [num_experts, out_features, in_features].
        activation_format: What it passes to the multiply as `activations`.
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
        activations: str | None = None,
        **options: Any,
    ) -> None:
        self._draw(
            (num_experts, out_features, in_features),
            bias,
            device,
            dtype,
            activations,
            format=format,
            **options,
        )

    @property
    def num_experts(self) -> int:
        return int(self.weight.shape[0])

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        """The rows of `input` are sorted by expert, and `offsets` holds their cumulative ends."""
        return grouped_linear(input, self.weight, offsets, self.bias, activations=self.activation_format)


class Embedding(_PackedModule, torch.nn.Embedding):
    """`torch.nn.Embedding` with a frozen, quantized table. It decodes only the rows that it is asked for.

    Attributes:
        weight: [num_embeddings, embedding_dim]. A StoredWeight, or the TiedWeight that a head holds too.
    """

    dense_class: ClassVar[type] = torch.nn.Embedding

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "nvfp4",
        **options: Any,
    ) -> None:
        dense = torch.randn(num_embeddings, embedding_dim, device=device, dtype=dtype)
        self._hold_table(quantize(dense, format, **options), dense.dtype)

    @classmethod
    def from_weight(cls, weight: QuantizedTensor | PackedWeight, *, dtype: torch.dtype | None = None) -> Self:
        """A layer with a copy of `weight`, on its device. It returns `dtype`, by default bfloat16."""
        if len(weight.shape) != 2:
            raise ValueError(f"Embedding: `weight` has shape {list(weight.shape)}; give it 2 axes")
        module = cls.__new__(cls)
        module._hold_table(unpack(weight), dtype or torch.bfloat16)
        return module

    def _hold_table(self, q: QuantizedTensor, dtype: torch.dtype) -> None:
        rows, length = q.shape
        torch.nn.Embedding.__init__(self, rows, length, _weight=torch.empty(rows, length, device="meta"))
        del self.weight
        self.weight, self.bias = store(as_table(q)), None
        self.weight.dtype = dtype

    def reset_parameters(self) -> None:
        dense = torch.randn(tuple(self.weight.shape), device=self.weight.device, dtype=self.weight.dtype)
        if self.padding_idx is not None:
            dense[self.padding_idx] = 0
        self._replace_weight(pack(quantize_like(dense, self._outline())))

    def forward(self, input: Tensor) -> Tensor:
        index = input.flatten().to(self.weight.device)
        if isinstance(self.weight, TiedWeight):
            rows = self.weight.look_up(index).to(input.device)
        else:  # If the table is offloaded, only these rows' codes travel.
            rows = dequantize(rows_of(self.weight, index).to(input.device), self.weight.dtype)
        return rows.view(*input.shape, self.embedding_dim)

    def _move_weight(self, device: torch.device) -> None:
        self.weight.become(self.weight.to(device))

    def _pack_checked(self, name: str, q: QuantizedTensor, device: torch.device) -> PackedWeight:
        _native.check("load_state_dict", name, q)
        return super()._pack_checked(name, as_table(q), device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return new_embedding, (self.dense_class,), self.__getstate__()


@functools.cache
def embedding_class(dense: type) -> type:
    """The packed twin of a kind of `torch.nn.Embedding`. Whatever that adds, such as a scale, stays."""
    if dense is torch.nn.Embedding:
        return Embedding
    return type(dense.__name__, (dense, Embedding), {"dense_class": dense, "__module__": __name__})


def new_embedding(dense: type) -> Any:
    """Pickles of an embedding name this function, since its class may have no name to import."""
    return object.__new__(embedding_class(dense))
