"""Fits peft's LoRA to packed layers. `install` wraps the one method through which peft adds adapters.

peft's own hook, a custom module, would have to be repeated on every config, and is lost when one is saved.
Models without packed layers pass through untouched. Pickles of a peft model name the classes here.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import peft
import torch
from packaging.version import Version
from torch import Tensor

from .._core.ops import dequantize
from .._core.torch_internals import carry_hooks
from .._lora import dense_layer
from .._models.experts import STACKS
from .._models.tables import unpack_embedding
from ..nn import Embedding, GroupedLinear, Linear

__all__ = ["LoraA", "LoraLinear", "install"]

# Every private name of peft that nybble uses, by the class that has it. A test checks the list.
# Two undocumented functions are used as well: `check_target_module_exists` and
# `convert_peft_config_for_transformers`.
PRIVATE_MEMBERS = {peft.tuners.lora.Linear: ("_cast_input_dtype",)}

_OLDEST_PEFT = (0, 20)
_INITS_THAT_READ_THE_WEIGHT = ("pissa", "olora", "loftq", "corda", "lora_ga", "mica")

# A module of experts and the name of a stack in it, by the stack's path.
_Stacks = dict[str, tuple[torch.nn.Module, str]]


class _WideProduct(torch.autograd.Function):
    """`x @ weight.T` in the weight's type, which saves `x` in its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.nn.functional.linear(x.to(weight.dtype), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (needs_x, needs_weight) = ctx.saved_tensors, ctx.needs_input_grad
        grad_x = (grad @ weight).to(x.dtype) if needs_x else None
        if not needs_weight:
            return grad_x, None
        return grad_x, grad.reshape(-1, grad.shape[-1]).T @ x.reshape(-1, x.shape[-1]).to(weight.dtype)


class LoraA(torch.nn.Linear):
    """An adapter's first matrix, which widens its own input.

    Adapters are float32. peft widens the input first, so autograd keeps a float32 copy for each adapter: half
    of all saved activations in a Llama. This keeps the 16-bit input, which q, k and v share.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == self.weight.dtype or torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        return _WideProduct.apply(input, self.weight)


class LoraLinear(peft.tuners.lora.Linear):  # type: ignore[misc]
    def _cast_input_dtype(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        # A variant does arithmetic of its own on the input, and hot swapping replaces the matrices.
        if self.lora_variant or not all(isinstance(first, LoraA) for first in self.lora_A.values()):
            return super()._cast_input_dtype(x, dtype)
        return x


def _widen_late(model: Any) -> None:
    """Changes only the exact classes: FSDP2, for one, gives a module a class of its own."""
    for layer in model.modules():
        if type(layer) is peft.tuners.lora.Linear and isinstance(layer.base_layer, Linear):
            layer.__class__ = LoraLinear
        for first in layer.lora_A.values() if isinstance(layer, LoraLinear) else ():
            if type(first) is torch.nn.Linear:
                first.__class__ = LoraA


@contextlib.contextmanager
def _replaced(stacks: _Stacks, with_parameters: bool) -> Iterator[None]:
    """Takes the stacks out for a while. A dense model has parameters there, so peft must find no module."""
    taken = {path: owner._modules.pop(name) for path, (owner, name) in stacks.items()}
    try:
        for owner, name in stacks.values() if with_parameters else ():
            owner._parameters[name] = torch.nn.Parameter(torch.empty(0, device="meta"))
        yield
    finally:
        for path, (owner, name) in stacks.items():
            owner._parameters.pop(name, None)
            owner._modules[name] = taken[path]


def _is_named(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")


def _is_all_linear(config: Any) -> bool:
    return str(config.target_modules).lower() == "all-linear"


def _check_layers(config: Any, paths: list[str]) -> None:
    """Refuses what peft would skip in silence, or fail at with the model half changed."""
    init = str(config.init_lora_weights)
    reads_weight = config.use_dora or init.lower().startswith(_INITS_THAT_READ_THE_WEIGHT)
    is_target = peft.tuners.tuners_utils.check_target_module_exists
    for path in paths:
        if any(_is_named(f"{path}.weight", name) for name in config.target_parameters or ()):
            raise ValueError(
                f"{path}.weight is packed, so it is no parameter; name its layer in `target_modules`"
            )
        if reads_weight and (_is_all_linear(config) or is_target(config, path)):
            option = "use_dora=True" if config.use_dora else f"init_lora_weights={init!r}"
            raise ValueError(
                f"{option} needs dense weights, but {path} is packed; use plain LoRA, or `skip` it"
            )


def _check_copies(config: Any, stacks: _Stacks) -> None:
    """peft copies modules for these two options, while the stacks are taken out."""
    for path in stacks:
        owners = [path.rsplit(".", cut)[0] for cut in range(path.count(".") + 1)]
        is_saved = any(owner.endswith(tuple(config.modules_to_save or ())) for owner in owners)
        if is_saved or config.layer_replication:
            option = "modules_to_save" if is_saved else "layer_replication"
            raise ValueError(
                f'`{option}` cannot copy packed experts, such as {path}; quantize with skip="experts"'
            )


def _thaw_copies(model: torch.nn.Module, adapter_name: str, trains: bool) -> None:
    """`modules_to_save` asks for copies that train in full, so their packed layers become dense ones."""
    wrappers = [each for each in model.modules() if isinstance(each, peft.utils.ModulesToSaveWrapper)]
    for wrapper in wrappers:
        copies = wrapper.modules_to_save
        for path, layer in list(copies.named_modules()):
            if isinstance(layer, Linear):
                dense = dense_layer(dequantize(layer.weight, layer.weight.dtype), layer.bias)
                dense.weight.requires_grad_(trains and adapter_name in wrapper.active_adapters)
                carry_hooks(layer, dense)
                copies.set_submodule(path, dense.train(layer.training))
            elif isinstance(layer, Embedding):
                unpack_embedding(layer, torch.nn.Parameter(dequantize(layer.weight, layer.weight.dtype)))
                layer.requires_grad_(trains and adapter_name in wrapper.active_adapters)


def _leave_out_experts(config: Any, model: torch.nn.Module, stacks: _Stacks) -> None:
    """Asks peft which stacks it would adapt if they were dense. Only "all-linear" may do without them."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    all_linear = _is_all_linear(config)
    named = set(config.target_parameters or ())
    with _replaced(stacks, with_parameters=True):
        convert_peft_config_for_transformers(config, model=model, conversions=None)
    asked = {
        target: path
        for target in sorted(config.target_parameters or ())
        for path in stacks
        if _is_named(path, target)
    }
    if not asked:
        return
    example, remedy = next(iter(asked.values())), 'to adapt them, quantize with skip="experts"'
    if not all_linear or named & asked.keys():
        raise ValueError(
            f"this LoRA config targets packed experts, such as {example}, which take no adapter; "
            f"leave them out of `target_modules` and `target_parameters` or, {remedy}"
        )
    warnings.warn(f'"all-linear" skips packed experts, such as {example}; {remedy}', stacklevel=2)
    # The config is saved with the adapter, so it must claim no more than the adapter holds.
    config.target_parameters = set(config.target_parameters) - asked.keys()
    for patterns in (config.rank_pattern, config.alpha_pattern):
        for target in asked:
            patterns.pop(rf".*\.{re.escape(target)}", None)


def _inject(
    inject_adapter: Callable[..., None],
    tuner: Any,
    model: torch.nn.Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    layers = []
    stacks: _Stacks = {}
    for path, module in model.named_modules():
        owner, _, name = path.rpartition(".")
        if isinstance(module, GroupedLinear) and name in STACKS:
            stacks[path] = model.get_submodule(owner), name
        elif isinstance(module, Linear):
            layers.append(path.removesuffix(".base_layer"))
    if not layers and not stacks:
        inject_adapter(tuner, model, adapter_name, *args, **kwargs)
        return
    if Version(peft.__version__).release < _OLDEST_PEFT:
        oldest = ".".join(map(str, _OLDEST_PEFT))
        raise RuntimeError(f"LoRA on packed layers needs peft {oldest} or later, not {peft.__version__}")
    config = tuner.peft_config[adapter_name]
    _check_layers(config, layers)
    if stacks:
        _check_copies(config, stacks)
        _leave_out_experts(config, model, stacks)
    with _replaced(stacks, with_parameters=False):
        inject_adapter(tuner, model, adapter_name, *args, **kwargs)
    _thaw_copies(model, adapter_name, trains=not config.inference_mode)
    _widen_late(model)


def install() -> None:
    """Makes peft's LoRA aware of packed layers. Calling it again changes nothing."""
    original = peft.LoraModel.inject_adapter
    # `functools.wraps` copies attributes, so the mark is still seen if another library wraps this wrapper.
    if getattr(original, "_knows_packed_layers", False):
        return

    @functools.wraps(original)
    def inject_adapter(*args: Any, **kwargs: Any) -> None:
        _inject(original, *args, **kwargs)

    vars(inject_adapter)["_knows_packed_layers"] = True
    peft.LoraModel.inject_adapter = inject_adapter
