"""Fits peft's LoRA to packed layers. `install` wraps the methods that add and unload adapters.

peft's own hook, a custom module, would have to be repeated on every config, and is lost when one is saved.
Models without packed layers pass through untouched. Pickles of a peft model name the classes here.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import peft
import torch
from packaging.version import Version
from torch import Tensor

from .._core.low_rank import LowRankUpdate, WideProduct
from .._core.ops import dequantize, linear
from .._core.torch_internals import hooks_around, is_only_forward
from .._lora import dense_layer, dense_while_merged, is_thawed, note_merged, packed_layers
from .._models.dequantize import dequantize_layers
from .._models.experts import STACKS, transposed_by_name
from .._models.footprint import packed_weights
from ..nn import Embedding, GroupedLinear, Linear
from ._offloaded import add_or_load, within_reach
from ._wrapping import without_copying, wrap

__all__ = ["DoraLayer", "LoraA", "LoraEmbedding", "LoraLinear", "ParamWrapper", "install"]

# Every private name of peft that nybble uses, by the class that has it. A test checks the list.
# The undocumented `check_target_module_exists` and `DoraLinearLayer` are used as well.
PRIVATE_MEMBERS = {
    peft.tuners.lora.Linear: ("_cast_input_dtype",),
    peft.tuners.lora.ParamWrapper: ("_activate_lora",),
}

_OLDEST_PEFT = (0, 20)
_INITS_THAT_READ_THE_WEIGHT = ("pissa", "olora", "loftq", "corda", "lora_ga", "mica", "astra")

# A module of experts and the name of a stack in it, by the stack's path.
_Stacks = dict[str, tuple[torch.nn.Module, str]]


class LoraA(torch.nn.Linear):
    """An adapter's first matrix, which widens its own input.

    Adapters are float32. peft widens the input first, so autograd keeps a float32 copy for each adapter: half
    of all saved activations in a Llama. This keeps the 16-bit input, which q, k and v share.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == self.weight.dtype or torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        return WideProduct.apply(input, self.weight)


class _MergesDensely:
    """While an adapter is merged the layer is dense, since four bits cannot hold a small update."""

    def merge(self, *args: Any, **kwargs: Any) -> None:
        with dense_while_merged(self):
            super().merge(*args, **kwargs)  # type: ignore[misc]

    def unmerge(self) -> None:
        with dense_while_merged(self):
            super().unmerge()  # type: ignore[misc]


class LoraLinear(_MergesDensely, peft.tuners.lora.Linear):  # type: ignore[misc]
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # Under autocast nothing is widened, and a compiler joins the steps itself.
        is_cheap = torch.compiler.is_compiling() or torch.is_autocast_enabled(x.device.type)
        name = None if is_cheap or args or kwargs or x.ndim < 2 else self._lone_plain_adapter(x.dtype)
        if name is None:
            return super().forward(x, *args, **kwargs)
        y, a, b = self.base_layer(x), self.lora_A[name].weight, self.lora_B[name].weight
        return LowRankUpdate.apply(y, self.lora_dropout[name](x), a, b, self.scaling[name])

    def _lone_plain_adapter(self, dtype: torch.dtype) -> str | None:
        """The only active one, if its two matrices would only multiply, in a type that holds `dtype`."""
        names = [name for name in self.active_adapters if name in self.lora_A]
        if len(names) != 1 or self.disable_adapters or self.merged or self.lora_variant:
            return None
        first, second = self.lora_A[names[0]], self.lora_B[names[0]]
        is_plain = type(first) is LoraA and type(second) is torch.nn.Linear and second.bias is None
        is_watched = any(hooks_around(each) or not is_only_forward(each) for each in (first, second))
        is_wide = is_plain and second.weight.dtype in (dtype, torch.float32)
        return names[0] if is_wide and not is_watched else None

    def _cast_input_dtype(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        # A variant does arithmetic of its own on the input, and hot swapping replaces the matrices.
        if self.lora_variant or not all(isinstance(first, LoraA) for first in self.lora_A.values()):
            return super()._cast_input_dtype(x, dtype)
        return x


class LoraEmbedding(_MergesDensely, peft.tuners.lora.Embedding):  # type: ignore[misc]
    pass


class DoraLayer(peft.tuners.lora.dora.DoraLinearLayer):  # type: ignore[misc]
    """Decodes the weight for its norm alone, so that autograd saves no dense copy."""

    def forward(
        self, x: Tensor, *, base_layer: Any, base_result: Tensor | None = None, **rest: Any
    ) -> Tensor:
        weight, bias = base_layer.weight, base_layer.bias
        if base_result is None:  # Dropout has changed `x`.
            base_result = linear(x.to(weight.dtype), weight, bias, activations=base_layer.activation_format)
        dense = dense_layer(dequantize(weight, x.dtype).to(x.device), bias)
        return super().forward(x, base_layer=dense, base_result=base_result, **rest)


def _stand_in(experts: Any, name: str, stack: GroupedLinear) -> torch.nn.Parameter:
    """The shape, type and device that a stack has in the dense model, without its memory."""
    weight = stack.weight
    values = torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
    return torch.nn.Parameter(values.mT if transposed_by_name(experts)[name] else values, requires_grad=False)


class ParamWrapper(_MergesDensely, peft.tuners.lora.ParamWrapper):  # type: ignore[misc]
    """An adapter on a stack of packed experts. peft knows such a wrapper by its class's name.

    peft adds the update to the whole stack for each call. This hands its two factors to `nybble.experts`.
    """

    def get_param(self) -> Tensor:
        stack = super().get_param()
        return (
            stack
            if isinstance(stack, Tensor)
            else _stand_in(self.get_base_layer(), self.parameter_name, stack)
        )

    def factors(self, adapter: str) -> tuple[Tensor, Tensor]:
        """[experts, in, rank] and [experts, rank, out]."""
        experts = self.get_base_layer()
        a = self.lora_A[adapter].weight.unflatten(0, (self.num_experts, -1))
        b = self.lora_B[adapter].weight.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
        b = b * self.scaling[adapter]
        # peft takes Llama 4's stacks, which do not say that they are transposed, for [experts, out, in].
        is_misread = (
            getattr(experts, "is_transposed", False) != transposed_by_name(experts)[self.parameter_name]
        )
        return (b, a) if is_misread else (a.mT, b.mT)

    @contextlib.contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        experts = self.get_base_layer()
        if isinstance(getattr(experts, self.parameter_name), Tensor):  # Another stack's adapter is merged.
            with super()._activate_lora(active_adapters):
                yield
            return
        outer = getattr(experts, "low_rank", {})
        own = [self.factors(adapter) for adapter in active_adapters if adapter in self.lora_A]
        experts.low_rank = outer | {self.parameter_name: own} if own else outer
        try:
            yield
        finally:
            experts.low_rank = outer


def _adopt(model: Any) -> None:
    """Changes only the exact classes: FSDP2, for one, gives a module a class of its own."""
    lora = peft.tuners.lora
    for layer in model.modules():
        if type(layer) is lora.Linear and isinstance(layer.base_layer, Linear):
            layer.__class__ = LoraLinear
        if type(layer) is lora.Embedding and isinstance(layer.base_layer, Embedding):
            layer.__class__ = LoraEmbedding
        if type(layer) is lora.ParamWrapper and layer.parameter_name in packed_layers(layer):
            layer.__class__ = ParamWrapper
        for part in layer.modules() if isinstance(layer, LoraLinear) else ():
            if type(part) is lora.dora.DoraLinearLayer:
                part.__class__ = DoraLayer
        for first in layer.lora_A.values() if isinstance(layer, LoraLinear) else ():
            if type(first) is torch.nn.Linear:
                first.__class__ = LoraA


@contextlib.contextmanager
def _looking_dense(layers: list[Linear], stacks: _Stacks) -> Iterator[None]:
    """Shows peft what it reads while it adds adapters, so that it makes those of the dense model."""
    taken: Any = {path: owner._modules.pop(name) for path, (owner, name) in stacks.items()}
    try:
        # The order of the parameters decides how peft's wrappers nest, and so the names in an adapter's file.
        for path, (owner, name) in sorted(stacks.items(), key=lambda item: STACKS.index(item[1][1])):
            owner._parameters[name] = _stand_in(owner, name, taken[path])
        for layer in layers:  # DoRA reads the weight, which peft decodes if it finds HQQ's two members.
            weight = layer.weight
            vars(layer).update(W_q=weight, dequantize=functools.partial(dequantize, weight, weight.dtype))
        yield
    finally:
        for layer in layers:
            vars(layer).pop("W_q", None)
            vars(layer).pop("dequantize", None)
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
    reads_weight = init.lower().startswith(_INITS_THAT_READ_THE_WEIGHT)
    names_none = config.target_modules is None  # peft has yet to choose the model's usual layers.
    is_target = peft.tuners.tuners_utils.check_target_module_exists
    for path in paths:
        if any(_is_named(f"{path}.weight", name) for name in config.target_parameters or ()):
            raise ValueError(
                f"{path}.weight is packed, so it is no parameter; name its layer in `target_modules`"
            )
        if reads_weight and (names_none or _is_all_linear(config) or is_target(config, path)):
            raise ValueError(
                f"init_lora_weights={init!r} needs dense weights, but {path} is packed; "
                "use plain LoRA, or `skip` it"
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


def _check_ties(config: Any, model: torch.nn.Module) -> None:
    """peft sees only ties between parameters, and would train two copies apart."""
    if config.ensure_weight_tying and any(getattr(each, "_packed_ties", None) for each in model.modules()):
        raise ValueError(
            "`ensure_weight_tying` needs dense embeddings; load the model with "
            'quantization_config=nybble.NybbleConfig(skip="lm_head")'
        )


def _thaw_copies(model: torch.nn.Module, adapter_name: str, trains: bool) -> None:
    """`modules_to_save` asks for copies that train in full, so their packed layers become dense ones."""
    wrappers = [each for each in model.modules() if isinstance(each, peft.utils.ModulesToSaveWrapper)]
    for wrapper in wrappers:
        copies = wrapper.modules_to_save
        paths = list(packed_weights(copies, remove_duplicate=False))
        dequantize_layers(copies, paths)
        for path in paths:
            copies.get_submodule(path).weight.requires_grad_(
                trains and adapter_name in wrapper.active_adapters
            )


def _inject(
    inject_adapter: Callable[..., None],
    tuner: Any,
    model: torch.nn.Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    layers: dict[str, Linear] = {}
    stacks: _Stacks = {}
    for path, module in model.named_modules():
        owner, _, name = path.rpartition(".")
        if isinstance(module, GroupedLinear) and name in STACKS:
            stacks[path] = model.get_submodule(owner), name
        elif isinstance(module, Linear):
            layers[path.removesuffix(".base_layer")] = module
    if not packed_weights(model) and not any(isinstance(each, _MergesDensely) for each in model.modules()):
        inject_adapter(tuner, model, adapter_name, *args, **kwargs)
        return
    if Version(peft.__version__).release < _OLDEST_PEFT:
        oldest = ".".join(map(str, _OLDEST_PEFT))
        raise RuntimeError(f"LoRA on packed layers needs peft {oldest} or later, not {peft.__version__}")
    config = tuner.peft_config[adapter_name]
    _check_layers(config, list(layers))
    _check_copies(config, stacks)
    _check_ties(config, model)
    with within_reach(model):
        with _looking_dense(list(layers.values()), stacks):
            inject_adapter(tuner, model, adapter_name, *args, **kwargs)
        _thaw_copies(model, adapter_name, trains=not config.inference_mode)
    _adopt(model)


def _unload(unload: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
    ours = [each for each in tuner.modules() if isinstance(each, _MergesDensely)]
    plain = unload(tuner, *args, **kwargs)
    if any(map(is_thawed, ours)):
        note_merged(plain)
    return plain


def _adapter_state(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """peft picks an adapter out of the whole model's state. Of packed weights it keeps only tables."""
    state = without_copying(original, *args, **kwargs)
    has_table = any(name.endswith(".weight.codes") for name in state)
    return original(*args, **kwargs) if has_table else state


def _count_parameters(original: Callable[..., tuple[int, int]], model: Any) -> tuple[int, int]:
    """Those that train, and all. peft has counted a `Linear4bit` that is still dense."""
    trainable, total = original(model)
    packed = [weight for weight in packed_weights(model).values() if not isinstance(weight, Tensor)]
    return trainable, total + sum(weight.shape.numel() for weight in packed)


def install() -> None:
    """Makes peft's LoRA aware of packed layers. Calling it again changes nothing."""
    # `wrap` copies attributes, so the mark is still seen if another library wraps this wrapper.
    if not getattr(peft.LoraModel.inject_adapter, "_knows_packed_layers", False):
        wrap(peft.LoraModel, "inject_adapter", _inject)
        wrap(peft.LoraModel, "merge_and_unload", _unload)
        wrap(peft.LoraModel, "unload", _unload)
        for kind in (peft.PeftModel, peft.PeftMixedModel):
            wrap(kind, "from_pretrained", add_or_load)
            wrap(kind, "get_nb_trainable_parameters", _count_parameters)
        wrap(peft.PeftModel, "load_adapter", add_or_load)
        wrap(peft.PeftModel, "load_adapter", without_copying)
        for module in (peft, peft.utils, peft.peft_model):
            wrap(module, "get_peft_model_state_dict", _adapter_state)
        vars(peft.LoraModel.inject_adapter)["_knows_packed_layers"] = True
