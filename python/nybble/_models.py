"""Puts packed weights into a model in place of its dense ones."""

import collections
import dataclasses
import logging
import sys
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import _experts, _native
from ._ops import quantize
from ._tensors import PackedWeight, QuantizedTensor
from .nn import GroupedLinear, Linear, _PackedModule

Model = TypeVar("Model", bound=torch.nn.Module)


@dataclasses.dataclass(frozen=True)
class Slot:
    """A parameter that a packed weight can replace."""

    transposed: bool  # Whether the model holds it as [..., in, out].
    shape: tuple[int, ...]  # [..., out, in]
    dtype: torch.dtype

    def orient(self, weight: Tensor) -> Tensor:
        return weight.mT if self.transposed else weight


def _transposed_by_name(module: Any) -> dict[str, bool]:
    # A subclass may do more than multiply, so only the classes themselves will do.
    if type(module) is torch.nn.Linear:
        return {"weight": False}
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return {"weight": True}
    return _experts.transposed_by_name(module)


def find_slots(model: torch.nn.Module) -> dict[str, Slot]:
    """By parameter name. A parameter that two modules share has none."""
    uses = collections.Counter(id(value) for _, value in model.named_parameters(remove_duplicate=False))
    tied = getattr(model, "all_tied_weights_keys", {})
    slots = {}
    for path, module in model.named_modules():
        parameters = dict(module.named_parameters(recurse=False))
        for key, transposed in _transposed_by_name(module).items():
            name, value = f"{path}.{key}", parameters.get(key)
            if path and value is not None and uses[id(value)] == 1 and name not in (*tied, *tied.values()):
                slots[name] = Slot(transposed, tuple((value.mT if transposed else value).shape), value.dtype)
    return slots


def choose_slots(model: Any, skip: Iterable[str]) -> dict[str, Slot]:
    """Those that are worth quantizing and that no pattern of `skip` matches."""
    shapes = {name: value.shape for name, value in model.named_parameters()}
    patterns = list(skip)
    for pattern in patterns:
        if not any(_native.matches(pattern, name) for name in (*shapes, *dict(model.named_modules()))):
            raise ValueError(f"`skip` has {pattern!r}, which matches nothing in the model")
    patterns += getattr(model, "_keep_in_fp32_modules", None) or []
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    wanted = [
        name
        for name, shape in shapes.items()
        if not _native.reason_to_keep(name, shape)
        and not any(_native.matches(pattern, name) for pattern in patterns)
        and model.get_submodule(name.rpartition(".")[0]) is not head
    ]
    slots = find_slots(model)
    if stacks := [name for name in wanted if name not in slots and len(shapes[name]) == 3]:
        warnings.warn(
            f"{stacks[0]} and {len(stacks) - 1} more stay dense: nybble cannot run their module", stacklevel=3
        )
    return {name: slots[name] for name in wanted if name in slots}


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[_native.fused_group(name)].append(name)
    return list(groups.values())


def finite_range(name: str, weight: Tensor) -> Tensor:
    """The least and the greatest value."""
    extremes = torch.stack(weight.detach().aminmax()) if weight.numel() else weight.new_zeros(2)
    if not extremes.is_meta and not extremes.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity, which cannot be quantized")
    return extremes


def quantize_group(
    weights: dict[str, Tensor], format: str, options: dict[str, Any]
) -> dict[str, QuantizedTensor]:
    """The weights of a fused group get one global scale, as engines that fuse them require."""
    ranges = [finite_range(name, weight) for name, weight in weights.items()]
    scale = options.get("global_scale")
    if format == "nvfp4" and scale is None:
        extremes = torch.cat([each.to(ranges[0].device) for each in ranges])
        scale = quantize(extremes, format, **options).global_scale
    quantized = {}
    for name, weight in weights.items():
        own = dict(options)
        own["global_scale"] = scale.to(weight.device) if isinstance(scale, Tensor) else scale
        quantized[name] = quantize(weight.detach(), format, **own)
    return quantized


def install(model: torch.nn.Module, name: str, slot: Slot, weight: QuantizedTensor) -> list[torch.nn.Module]:
    """Replaces the parameter `name`. Returns the modules that now hold the weight."""
    if tuple(weight.shape) != slot.shape:
        raise ValueError(f"{name} has shape {list(weight.shape)}, but the model needs {list(slot.shape)}")
    path, _, key = name.rpartition(".")
    old: Any = model.get_submodule(path)
    if key == "weight":
        layer = Linear.from_weight(weight, old.bias, dtype=slot.dtype).train(old.training)
        model.set_submodule(path, layer)
        return [layer]
    stack = GroupedLinear.from_weight(weight, dtype=slot.dtype).train(old.training)
    _experts.install(old, key, stack)
    return [old, stack]


def check_experts(model: torch.nn.Module, packed: Iterable[str]) -> None:
    """One module's experts run together, so all or none of its stacks must be among the names `packed`."""
    names = set(packed)
    for name, _ in model.named_parameters():
        path, _, key = name.rpartition(".")
        others = names & {f"{path}.{other}" for other in _experts.STACKS}
        if key in _experts.STACKS and name not in names and others:
            raise ValueError(f"{others.pop()} is quantized but {name} is not; quantize both or neither")


def packed_weights(model: torch.nn.Module) -> dict[str, PackedWeight]:
    """By the path of the module that holds each."""
    return {
        path: module.weight for path, module in model.named_modules() if isinstance(module, _PackedModule)
    }


def quantize_model(model: Model, format: str, *, skip: str | Iterable[str] = (), **options: Any) -> Model:
    """Packs the weights of a model's linear layers and experts, in place, and returns the model.

    Embeddings, output heads, routers, image and audio encoders and shared weights stay dense; `footprint`
    lists them. If a weight holds NaN or infinity, the error names it and the model is unchanged.

    Args:
        skip: More to leave dense. A pattern, which may hold `*`, matches whole parts of a name: "layers.1"
            matches "model.layers.1.mlp.up_proj", and nothing in layer 10.
        options: Passed to `quantize`.
    """
    if any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        raise ValueError(
            "quantize_model: the model has peft's adapters; merge them first, or add them afterwards"
        )
    patterns = [skip] if isinstance(skip, str) else list(skip)
    slots = choose_slots(model, patterns)
    if not slots:
        raise ValueError(
            "quantize_model: no dense layer is left to quantize; for one layer, use nybble.nn.Linear"
        )
    check_experts(model, slots)
    for name, slot in slots.items():
        if slot.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"quantize_model: {name} is {slot.dtype}; use float32, float16 or bfloat16")
        finite_range(name, model.get_parameter(name))
    for group in fused_groups(slots):
        dense = {name: slots[name].orient(model.get_parameter(name)) for name in group}
        for name, weight in quantize_group(dense, format, options).items():
            install(model, name, slots[name], weight)
    if "peft" in sys.modules:
        from . import _peft  # noqa: F401
    if "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel):
        from . import _transformers

        _transformers.mark_quantized(model, _transformers.NybbleConfig(format, skip=patterns, **options))
    logging.getLogger("nybble").info("%s", footprint(model))
    return model


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The bytes that a model's weights take. Print it for a summary.

    Attributes:
        packed: Of each packed weight, by its module's name.
        dense: Of each parameter.
    """

    packed: dict[str, int]
    dense: dict[str, int]

    @property
    def nbytes(self) -> int:
        return sum(self.packed.values()) + sum(self.dense.values())

    def __str__(self) -> str:
        sizes = collections.Counter[str]()
        for name, size in self.dense.items():
            sizes["dense   " + ".".join("*" if part.isdigit() else part for part in name.split("."))] += size
        rows = [(f"packed  {len(self.packed)} weights", sum(self.packed.values())), *sizes.most_common()]
        total = max(self.nbytes, 1)
        return "\n".join(f"{size / 2**20:10.1f} MiB {size / total:6.1%}  {label}" for label, size in rows)


def footprint(model: torch.nn.Module) -> Footprint:
    """Lists what is packed and what is not. `model.parameters()` does not include packed weights."""
    return Footprint(
        packed={path: weight.nbytes for path, weight in packed_weights(model).items()},
        dense={name: value.numel() * value.itemsize for name, value in model.named_parameters()},
    )
