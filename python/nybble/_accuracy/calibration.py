"""Rounds each layer of a model with knowledge of its inputs.

All the text goes through the model as one batch. So when a layer is called, its whole input is at hand: it is
rounded there and then, and nothing of it need be kept. The model runs its own code with its own weights.
"""

import contextlib
import dataclasses
import functools
import gc
import inspect
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._core.formats import FORMATS
from .._core.slicing import select, stack
from .._core.tensors import Device, QuantizedTensor, check_type
from .._models.quantize import quantize_group
from .._models.recipe import Group
from .._models.slots import Slot
from . import staging, text
from .statistics import Statistics, statistics_of

WINDOW = 256


@dataclasses.dataclass(frozen=True)
class Calibration:
    """How `quantize_model` is to calibrate.

    Attributes:
        text: A file of plain text or JSON Lines, or token ids as [windows, length]. By default the model
            writes its own.
        tokenizer: By default, the one that lies with the model.
        tokens: The most to use. By default 8 for each input of the widest layer, from 16,384 to 65,536.
        seed: For the text that the model writes.
        device: Where to run the model, a block at a time. By default where it is.
    """

    __module__ = "nybble"

    text: str | os.PathLike[str] | Tensor | None = None
    _: dataclasses.KW_ONLY
    tokenizer: Any = None
    tokens: int | None = None
    seed: int = 0
    device: Device | None = None

    def __post_init__(self) -> None:
        if self.tokens is not None and self.tokens < text.LEAST_TOKENS:
            raise ValueError(f"Calibration: `tokens` is {self.tokens}; give at least {text.LEAST_TOKENS}")
        given = self.text
        kinds: Any = str | os.PathLike | Tensor | None
        check_type("Calibration", "text", given, kinds, "give the path of a file, or a tensor of token ids")
        if isinstance(given, Tensor) and (given.ndim != 2 or given.is_floating_point() or not given.numel()):
            raise ValueError(
                f"Calibration: `text` is {given.dtype} of shape {list(given.shape)}; "
                "give token ids, as [windows, length]"
            )


@dataclasses.dataclass
class Calibrated:
    weight: QuantizedTensor
    largest_input: float


class _Finished(Exception):
    """Ends the forward pass."""


def _finish(*_: Any) -> None:
    raise _Finished


def _visits(arguments: list[Tensor], count: int) -> Iterator[tuple[Tensor, Tensor | float]]:
    """For each expert, its tokens, and what its output for each is multiplied by."""
    x = arguments[0].flatten(0, -2)
    if len(arguments) == 1:  # Llama 4 gives each expert a scaled copy of every token.
        yield from ((copy[copy.any(1)], 1.0) for copy in x.chunk(count))
        return
    for expert in range(count):
        token, choice = (arguments[1] == expert).nonzero(as_tuple=True)
        yield x[token], arguments[2][token, choice, None]


def _hidden(experts: Any, first: str, weight: Tensor, expert: int, x: Tensor) -> Tensor:
    """What an expert's down projection gets, given the `weight` of its projection `first`."""
    bias = getattr(experts, f"{first}_bias")[expert] if getattr(experts, "has_bias", False) else None
    y = torch.nn.functional.linear(x, weight, bias)
    if not hasattr(experts, "has_gate"):
        gate, up = y.chunk(2, -1)
        return up * experts.act_fn(gate)
    return experts._apply_gate(y) if experts.has_gate else experts.act_fn(y)


def _largest(x: Tensor) -> float:
    return max(map(abs, map(float, x.aminmax()))) if x.numel() else 0.0


class _Pass:
    """The hooks of one forward pass, and what they have rounded."""

    def __init__(self, model: Any, slots: dict[str, Slot], groups: list[Group], bar: Any) -> None:
        self.model, self.slots, self.bar = model, slots, bar
        self.waiting = {name: group for group in groups for name in group.names}
        self.homes = {name: model.get_parameter(name).device for name in self.waiting}
        self.plain: dict[str, QuantizedTensor] = {}  # Fused layers get their global scale together.
        self.latest: tuple[weakref.ref[Tensor], Statistics] | None = None  # They also share their input.
        self.results: dict[str, Calibrated] = {}

    def _weight(self, name: str) -> Tensor:
        return self.slots[name].orient(self.model.get_parameter(name).detach())

    def _take(self, name: str) -> tuple[Tensor, QuantizedTensor]:
        """The weight in its own type, and as it would be without calibration."""
        group = self.waiting.pop(name)
        dense = {each: self._weight(each).to(self.slots[each].dtype) for each in group.names}
        if name not in self.plain:
            self.plain |= quantize_group(dense, group.format, group.options | {"scale_rule": "absmax"})
        return dense[name], self.plain.pop(name)

    def _keep(self, name: str, weight: QuantizedTensor, largest_input: float) -> None:
        self.results[name] = Calibrated(weight.to(self.homes[name]), largest_input)
        self.bar.update(torch.Size(weight.shape).numel())
        if not self.waiting:
            _finish()

    def _round_layer(self, name: str, x: Tensor) -> None:
        if self.latest is None or self.latest[0]() is not x:
            self.latest = None  # Its memory is needed.
            self.latest = weakref.ref(x), statistics_of(name, x.reshape(-1, x.shape[-1]))
        self._keep(name, self.latest[1].round(*self._take(name)), _largest(x))

    def _round_experts(self, name: str, experts: Any, arguments: list[Tensor]) -> None:
        path, _, key = name.rpartition(".")
        first = "gate_up_proj" if hasattr(experts, "gate_up_proj") else "up_proj"
        weights, plain = self._take(name)
        rounded, largest = [], 0.0
        for expert, (x, shares) in enumerate(_visits(arguments, len(weights))):
            if key != first:
                x = _hidden(experts, first, self._weight(f"{path}.{first}")[expert], expert, x)
            rounded.append(statistics_of(name, x * shares).round(weights[expert], select(plain, expert)))
            largest = max(largest, _largest(x))
        self._keep(name, stack(rounded), largest)

    def hook(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        if name not in self.waiting:  # A layer that runs again keeps the rounding from its first input.
            return
        arguments = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if len(self.slots[name].shape) == 2:
            self._round_layer(name, arguments[0])
        else:
            self._round_experts(name, module, arguments)


def _four_bit_groups(groups: list[Group], slots: dict[str, Slot]) -> list[Group]:
    chosen = [group for group in groups if FORMATS[group.format].code_bits == 4]
    if not chosen:
        raise ValueError("calibration is for layers of 4 bits, and there would be none; leave it out")
    for group in chosen:
        if group.options.get("double_quant") and len(slots[group.names[0]].shape) == 3:
            raise ValueError(
                "experts cannot be calibrated with double quantization; leave one of the two out"
            )
    return chosen


def _tokenizer_of(model: Any, settings: Calibration) -> Any:
    if settings.tokenizer is not None or not model.name_or_path:
        return settings.tokenizer
    return text.load_tokenizer(model.name_or_path)


def _windows(model: Any, settings: Calibration, widest: int, writer: Callable[[], Any]) -> Tensor:
    if isinstance(settings.text, Tensor):
        ids = settings.text[: max((settings.tokens or settings.text.numel()) // settings.text.shape[1], 1)]
        text.check_tokens("Calibration: `text`", ids := ids.long(), model)
        return ids
    tokens = settings.tokens or min(max(8 * widest, 16384), 65536)
    tokenizer = _tokenizer_of(model, settings)
    if settings.text is not None:
        if tokenizer is None:
            raise ValueError("the model came from no folder, so give Calibration its `tokenizer`")
        return text.read_windows(settings.text, model, tokenizer, tokens, WINDOW)
    if not text.can_write(model):
        raise ValueError(f"{type(model).__name__} cannot write text of its own; give a file to calibrate on")
    written = text.write_windows(writer(), tokenizer, tokens, WINDOW, settings.seed)
    gc.collect()  # A model refers to itself, so the writer would keep the memory that is needed next.
    return written


def spread_positions(model: Any, windows: Tensor) -> dict[str, Tensor]:
    """For a model with a table of positions, such as GPT-2, arguments that spread the windows over all of it.

    Rounding would otherwise push its errors onto the later positions, which seem never to occur. Each window
    keeps the first position, as models treat that token apart.
    """
    longest = getattr(model.config, "max_position_embeddings", None) or 0
    tables = [
        each
        for each in model.modules()
        if isinstance(each, torch.nn.Embedding)
        and longest <= each.num_embeddings <= longest + 2  # OPT's has two spare rows.
        and each is not model.get_input_embeddings()
    ]
    if not tables or "position_ids" not in inspect.signature(model.forward).parameters:
        return {}
    count, length = windows.shape
    first = (tables[0].padding_idx or -1) + 1  # RoBERTa counts from past its padding.
    shifts = torch.linspace(0, max(longest - first - length, 0), min(-(-longest // length), count)).long()
    positions = torch.arange(first, first + length).repeat(count, 1)
    positions[:, 1:] += shifts[torch.arange(count) % len(shifts), None]
    # Without a mask, transformers takes a jump for the start of another text.
    return {"position_ids": positions.to(windows.device), "attention_mask": torch.ones_like(windows)}


@torch.no_grad()
def calibrate_groups(
    model: Any,
    slots: dict[str, Slot],
    groups: list[Group],
    settings: Calibration,
    writer: Callable[[], Any],
) -> dict[str, Calibrated]:
    """Those of the groups' 4-bit layers that text reaches. The model is left as it was.

    `writer` returns a model to write the text, if none is given.
    """
    groups = _four_bit_groups(groups, slots)
    if getattr(model, "main_input_name", None) != "input_ids":
        raise ValueError(
            f"{type(model).__name__} is no transformers model of text, so it cannot be calibrated"
        )
    names = [name for group in groups for name in group.names]
    device = torch.device(model.device if settings.device is None else settings.device)
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        widest = max(slots[name].shape[-1] for name in names)
        windows = _windows(model, settings, widest, writer).to(device)

        weights = sum(torch.Size(slots[name].shape).numel() for name in names)
        run = _Pass(model, slots, groups, undo.enter_context(text.progress_bar("calibrating", weights)))
        if settings.device is not None or all(each.is_cpu for each in model.parameters()):
            undo.enter_context(staging.block_by_block(model, device))
        for name in names:
            owner = model.get_submodule(name.rpartition(".")[0])
            hook = functools.partial(run.hook, name)
            undo.enter_context(owner.register_forward_pre_hook(hook, with_kwargs=True))
        if (head := model.get_output_embeddings()) is not None:  # Its output would be the largest tensor.
            undo.enter_context(head.register_forward_pre_hook(_finish))
        has_decoder = model.config.is_encoder_decoder
        inputs = {"decoder_input_ids": windows} if has_decoder else spread_positions(model, windows)
        with contextlib.suppress(_Finished):
            model(input_ids=windows, use_cache=False, **inputs)
    return run.results
