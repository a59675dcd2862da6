"""The layer, and the two kinds of weight that it takes and holds."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..._core.ops import linear, quantize
from ..._core.tensors import Device, PackedWeight, QuantizedTensor, holder_of, pack, rows_and_columns, unpack
from ...nn import _PackedModule
from ._functional import QuantState, check_quant_type, from_4bit, quantize_4bit, to_4bit

_PUBLIC_MODULE = "nybble.compat.bitsandbytes"  # Pickles name each class where it will stay.
_OPTIONS = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
# The members of a tensor that a packed weight answers for its codes.
_TENSOR_READERS = ("clone", "element_size", "equal", "is_cpu", "is_cuda", "is_meta", "numel", "t")


def _entries(name: str, codes: Tensor, state: QuantState) -> dict[str, Tensor]:
    """Of a state dict."""
    return {name: codes} | {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}


class _ShowsState:
    """A weight that also has the entries of its `quant_state` as attributes, by a state dict's names."""

    quant_state: Any

    def __getattr__(self, name: str) -> Any:
        is_entry = name in ("absmax", "code", "quant_map", "offset", "state2") or name.startswith("nested_")
        if is_entry and (state := self.quant_state) is not None:
            entries = state.as_dict() | vars(state)
            if name in entries:
                return entries[name]
        raise AttributeError(f"a {type(self).__name__} has no {name!r}")


class _CountsPacked(type(torch.nn.Parameter)):  # type: ignore[misc]
    """Programs find the layers that are quantized by the type of their weights."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return (cls is Params4bit and isinstance(instance, Packed4bit)) or super().__instancecheck__(instance)


class Params4bit(_ShowsState, torch.nn.Parameter, metaclass=_CountsPacked):
    """Dense values until it is moved to a device, and then their codes, which `quant_state` decodes."""

    __module__ = _PUBLIC_MODULE

    blocksize: int
    compress_statistics: bool
    quant_type: str
    quant_storage: torch.dtype
    module: Any
    bnb_quantized: bool

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = False,
        quant_state: QuantState | None = None,
        blocksize: int | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        module: Any = None,
        bnb_quantized: bool = False,
        **kwargs: Any,  # accelerate makes a copy from all of a parameter's attributes.
    ) -> Self:
        check_quant_type(quant_type)
        self = super().__new__(cls, torch.empty(0) if data is None else data.data, requires_grad)
        # To replace a weight, tools pass its old attributes along with dense values.
        if quant_state is not None and self.is_floating_point() and self.shape == quant_state.shape:
            quant_state, bnb_quantized = None, False
        self.quant_state = quant_state
        self.blocksize = blocksize or 64
        self.compress_statistics = compress_statistics
        self.quant_type = quant_type
        self.quant_storage = quant_storage
        self.module = module
        self.bnb_quantized = bnb_quantized or quant_state is not None
        return self

    @classmethod
    def from_prequantized(
        cls,
        data: Tensor,
        quantized_stats: dict[str, Any],
        requires_grad: bool = False,
        device: Device = "cuda",
        module: Any = None,
        **kwargs: Any,
    ) -> Self:
        """From a state dict's `weight`, and its entries that start with `weight.`."""
        state = QuantState.from_dict(quantized_stats, device)
        options = (state.blocksize, state.nested, state.quant_type, data.dtype)
        return cls(data.to(device), requires_grad, state, *options, module)

    def _arguments(self, data: Tensor, state: QuantState | None) -> tuple[Any, ...]:
        options = (self.blocksize, self.compress_statistics, self.quant_type, self.quant_storage)
        return data, self.requires_grad, state, *options, self.module, self.bnb_quantized

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The first move to a device quantizes the values, in place. A cast leaves codes alone."""
        moved = self.data.to(*args, **kwargs)
        names_device = not isinstance(kwargs.get("device", args[0] if args else None), torch.dtype | None)
        if self.quant_state is not None:
            state = copy.deepcopy(self.quant_state) if moved.device != self.device else self.quant_state
            state.to(moved.device)
            return type(self)(*self._arguments(self.data.to(moved.device), state))
        if not names_device or moved.is_meta or self.bnb_quantized:
            return type(self)(*self._arguments(moved, None))
        self.requires_grad = False
        options = (self.blocksize, self.compress_statistics, self.quant_type, self.quant_storage)
        self.data, self.quant_state = quantize_4bit(moved, None, None, *options)
        self.bnb_quantized = True
        return self

    def cpu(self, *_: Any) -> Self:
        return self.to("cpu")

    def cuda(self, device: Device | None = None, non_blocking: bool = False, *_: Any) -> Self:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), self._arguments(self.data, self.quant_state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(*self._arguments(self.data.clone(), copy.deepcopy(self.quant_state, memo)))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Shards keep their settings. Any other result is a plain tensor."""
        result = torch.nn.Parameter.__torch_function__(function, types, args, kwargs or {})
        if function in (torch.chunk, torch.split):
            return tuple(cls(*args[0]._arguments(shard, args[0].quant_state)) for shard in result)
        return result


class Packed4bit(_ShowsState, PackedWeight):
    """The `Params4bit` of a `Linear4bit`, once that has packed it.

    Its `data` and `quant_state` are bitsandbytes', copied at each look. Assigning to either loads the layer.
    """

    __module__ = _PUBLIC_MODULE

    bnb_quantized = True
    requires_grad = False

    @property
    def quant_type(self) -> str:
        return self.format

    @property
    def blocksize(self) -> int:
        return rows_and_columns(self._outline.block_size)[1]

    @property
    def compress_statistics(self) -> bool:
        return self._outline.nested_scales is not None

    @property
    def quant_storage(self) -> torch.dtype:
        return getattr(holder_of(self), "quant_storage", torch.uint8)

    def _stored(self) -> tuple[Tensor, QuantState]:
        return from_4bit(unpack(self), self.dtype, self.quant_storage)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self._stored()[0]

    @data.setter
    def data(self, codes: Tensor) -> None:
        self._load(codes, self.quant_state)

    @property
    def quant_state(self) -> QuantState:
        return self._stored()[1]

    @quant_state.setter
    def quant_state(self, state: QuantState | None) -> None:
        if state is not None:  # bitsandbytes too puts back a state that a layer's weight has lost.
            self._load(self.data, state)

    def _load(self, codes: Tensor, state: QuantState) -> None:
        layer: Any = holder_of(self)
        if layer is None or layer.weight is not self:
            raise AttributeError("this weight is no longer a layer's; give the layer a new Params4bit")
        layer.load_state_dict(_entries("weight", codes, state), strict=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.data, name) if name in _TENSOR_READERS else super().__getattr__(name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ in _TENSOR_READERS:
            return function(*(each.data if isinstance(each, cls) else each for each in args), **kwargs or {})
        return super().__torch_function__(function, types, args, kwargs)


class Linear4bit(_PackedModule, torch.nn.Linear):
    """Holds a dense weight until it is moved to a device or first called, and a packed one from then on.

    Its state dict is that of bitsandbytes' layer, and it loads dense weights too. Assigning a `Params4bit` to
    `weight` gives the layer its values and its options.
    """

    __module__ = _PUBLIC_MODULE

    blocksize: int | None = None

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device | None = None,
    ) -> None:
        check_quant_type(quant_type)
        torch.nn.Linear.__init__(self, input_features, output_features, bias, device)
        self.compute_dtype = compute_dtype
        self.compress_statistics = compress_statistics
        self.quant_type = quant_type
        self.quant_storage = quant_storage
        self._hold_dense(self.weight)

    def _hold_dense(self, values: Tensor) -> None:
        self.weight = Params4bit(values, **{option: getattr(self, option) for option in _OPTIONS})

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, Params4bit) and isinstance(value, Tensor):
            for option in _OPTIONS:
                setattr(self, option, getattr(value, option))
            if (state := value.quant_state) is not None:
                value = pack(to_4bit(value.data, state))
                value.dtype = state.dtype
                del self.weight  # It may be a dense Parameter, which torch lets nothing else replace.
        super().__setattr__(name, value)
        self._show_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._show_state()

    def _show_state(self) -> None:
        if isinstance(weight := vars(self).get("weight"), PackedWeight):
            weight.__class__ = Packed4bit

    def forward(self, x: Tensor) -> Tensor:
        if self._is_dense():
            self._replace_weight(pack(self._quantize(self.weight)))
        return linear(x.to(self.compute_dtype or x.dtype), self.weight, self.bias, out_dtype=x.dtype)

    def reset_parameters(self) -> None:
        (torch.nn.Linear if self._is_dense() else _PackedModule).reset_parameters(self)

    def extra_repr(self) -> str:
        return torch.nn.Linear.extra_repr(self)

    def _is_dense(self) -> bool:
        """Codes are packed first. A Params4bit comes to hold them if it is moved alone, as by accelerate."""
        if isinstance(self.weight, Tensor) and getattr(self.weight, "quant_state", None) is not None:
            self.weight = self.weight
        return isinstance(self.weight, Tensor)

    def _quantize(self, dense: Tensor) -> QuantizedTensor:
        return quantize(
            dense.detach(), self.quant_type, block_size=self.blocksize, double_quant=self.compress_statistics
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if not self._is_dense():
            return super()._apply(fn, recurse)
        dtype, device = self.weight.dtype, self.weight.device
        self.weight = torch.nn.Parameter(self.weight.data, requires_grad=False)  # So that `fn` only moves it.
        torch.nn.Linear._apply(self, fn, recurse)
        only_cast = self.weight.dtype != dtype and self.weight.device == device
        if not only_cast and not self.weight.is_meta:
            self._replace_weight(pack(self._quantize(self.weight)))
        else:
            self._hold_dense(self.weight)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if not self._is_dense():
            codes, state = from_4bit(unpack(self.weight), self.weight.dtype, self.quant_storage)
            destination.update(_entries(f"{prefix}weight", codes, state))
        torch.nn.Linear._save_to_state_dict(self, destination, prefix, keep_vars)

    def _read_weight(
        self, name: str, state: dict[str, Any], device: torch.device, missing_keys: list[str]
    ) -> PackedWeight | None:
        parts = [key for key in state if key.startswith(f"{name}.")]
        if self._is_dense() and not (parts and name in state):
            return None  # torch loads it, as for any dense layer.
        if name not in state:
            missing_keys.append(name)
            return None
        stored = state.pop(name)
        if self._is_dense():  # Or torch would report its parameter as missing.
            state[name] = self.weight
        if parts:
            q = to_4bit(stored, QuantState.from_dict({key: state.pop(key) for key in parts}, stored.device))
        else:
            q = self._quantize(stored if device.type == "meta" else stored.to(device))
        return self._pack_checked(name, q, device)
