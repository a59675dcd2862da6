"""How far a quantized model's predictions are from its original's, and which layers are to blame."""

import collections
import contextlib
import dataclasses
import difflib
import functools
import math
import posixpath
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._models.footprint import packed_weights
from . import staging
from .text import progress_bar

WINDOW = 512
TOKENS = 16384
_WINDOWS_AT_ONCE = 4


def _logits(model: Any, windows: Tensor) -> Tensor:
    """For each token but the first."""
    return model(input_ids=windows[:, :-1], use_cache=False).logits


def _divergence(wanted: Tensor, found: Tensor) -> Tensor:
    """The mean KL, from logarithms of probabilities. A token that the original rules out adds nothing."""
    return (wanted.exp() * torch.where(wanted.isneginf(), 0, wanted - found)).sum(-1).mean()


def _measure(original: Tensor, quantized: Tensor, window: Tensor) -> list[float]:
    """From the logits of one window."""
    wanted, found = original.float().log_softmax(-1), quantized.float().log_softmax(-1)
    agreement = (wanted.argmax(-1) == found.argmax(-1)).float().mean()
    losses = [-each.gather(-1, window[1:, None]).mean() for each in (found, wanted)]
    return [float(each) for each in (_divergence(wanted, found), agreement, *losses)]


def check_alike(model: Any, original: Any) -> None:
    def sizes(each: Any) -> str:
        config = each.config.get_text_config()
        fields = ("vocab_size", "hidden_size", "num_hidden_layers")
        return ", ".join([config.model_type, *(f"{name} {getattr(config, name, None)}" for name in fields)])

    if sizes(model) != sizes(original):
        raise ValueError(
            f"the model is {sizes(model)}, but the original is {sizes(original)}; "
            "give the one that it was made from"
        )


@torch.no_grad()
def compare(model: Any, original: Any, windows: Tensor) -> dict[str, Any]:
    """Means over tokens, with standard errors over windows. `original` visits the device of `model`."""
    rows: list[list[float]] = []
    with staging.block_by_block(original, model.device), progress_bar("comparing", len(windows)) as bar:
        for batch in windows.to(model.device).split(_WINDOWS_AT_ONCE):
            rows += map(_measure, _logits(original, batch), _logits(model, batch), batch)
            bar.update(len(batch))
    values = torch.tensor(rows, dtype=torch.float64)
    means, errors = values.mean(0), values.std(0) / len(values) ** 0.5
    means[2:] = means[2:].exp()
    errors[2:] *= means[2:]
    if not means.isfinite().all():
        culprit = "model" if means[3].isfinite() else "original"
        raise ValueError(f"the {culprit} predicts NaN or infinity; check it with `nybble inspect`")
    result: dict[str, Any] = {"tokens": windows[:, 1:].numel(), "windows": len(windows)}
    for name, mean, error in zip(
        ("kl", "top1", "perplexity", "original_perplexity"), means, errors, strict=True
    ):
        result |= {name: float(mean), f"{name}_error": float(error)}
    return result


def _costs(model: Any, original: Any, windows: Tensor, paths: list[str]) -> list[float]:
    """Each module's part of the KL, from one backward pass for each window.

    The KL is nearly quadratic in the errors that the modules add to their outputs. So it is half the sum,
    over modules, of its slope along each one's error. `growth`, which is zero, takes those slopes.
    """
    growth = torch.zeros(len(paths), device=model.device, requires_grad=True)

    def add_error(index: int, _: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        twin = original.get_submodule(paths[index])
        with torch.no_grad(), staging.whole(twin, model.device):
            error = output - twin(*args, **kwargs)
        return output + (growth[index] * error.float()).to(output.dtype)

    slopes = torch.zeros_like(growth)
    with contextlib.ExitStack() as undo, progress_bar("weighing layers", len(windows)) as bar:
        for index, path in enumerate(paths):
            hook = functools.partial(add_error, index)
            undo.enter_context(model.get_submodule(path).register_forward_hook(hook, with_kwargs=True))
        for window in windows.to(model.device).split(1):
            with torch.no_grad(), staging.block_by_block(original, model.device):
                wanted = _logits(original, window).float().log_softmax(-1)
            divergence = _divergence(wanted, _logits(model, window).float().log_softmax(-1))
            # The gradients of a mean over tokens would be too small for float16.
            slopes += torch.autograd.grad(divergence * window.numel(), growth)[0]
            bar.update()
    if not slopes.isfinite().all():
        raise ValueError("the model's gradients hold NaN or infinity, so its layers cannot be weighed")
    return (slopes / (2 * windows.numel())).tolist()


@dataclasses.dataclass
class _Layers:
    """Those that engines run together, and which must therefore have one format."""

    modules: set[str] = dataclasses.field(default_factory=set)
    parameters: list[str] = dataclasses.field(default_factory=list)
    bytes: int = 0


def _pattern(members: list[str], everyone: list[str]) -> str:
    """A short one that matches the modules `members`, and no others of `everyone` if that can be done."""
    parent = posixpath.commonpath([member.replace(".", "/") for member in members]).replace("/", ".")
    leaves = [member.removeprefix(f"{parent}.") for member in members]
    shared = functools.reduce(_longest_shared, (leaf[1:] for leaf in leaves)).lstrip("_")
    rest = "" if all(leaf.endswith(shared) for leaf in leaves) else "*"
    by_initials = f"{parent}.[{''.join(dict.fromkeys(leaf[0] for leaf in leaves))}]*{shared}{rest}"
    for full in (parent, by_initials):
        # What comes before a model's blocks differs among its checkpoints.
        for pattern in (re.sub(r"^.*?(?=\b\w+\.\d+\.)", "", full, count=1), full):
            if {path for path in everyone if _native.matches(pattern, path)} == set(members):
                return pattern
    return parent


def _longest_shared(first: str, second: str) -> str:
    start, _, size = difflib.SequenceMatcher(None, first, second).find_longest_match()
    return first[start : start + size]


def costliest_layers(
    model: Any, original: Any, windows: Tensor, count: int, stored: Callable[[list[str]], list[str]] = list
) -> list[dict[str, Any]]:
    """The worst packed layers of `model`, as patterns for `quantize`, with their `kl` and `bytes`.

    `stored` gives the names that some of the original's parameters have in its files.
    """
    weights = packed_weights(model)
    if not weights or packed_weights(original):
        raise ValueError("layers can be weighed only in a quantized model, against an original that is not")
    candidates = [(f"{path}.weight", tuple(weight.shape), "") for path, weight in weights.items()]
    verdicts = _native.choose_layers(candidates, model.config.to_json_string(use_diff=False), [])
    groups = collections.defaultdict[str, _Layers](_Layers)
    for (path, weight), (_, fused) in zip(weights.items(), verdicts, strict=True):
        is_stack = len(weight.shape) == 3  # The module of experts runs its stacks without calling them.
        module = path.rpartition(".")[0] if is_stack else path
        group = groups[module if is_stack or not fused else fused]
        group.modules.add(module)
        group.parameters.append(path if is_stack else f"{path}.weight")
        group.bytes += weight.nbytes

    paths = sorted(module for group in groups.values() for module in group.modules)
    costs = dict(zip(paths, _costs(model, original, windows, paths), strict=True))
    kl = {key: math.fsum(map(costs.__getitem__, group.modules)) for key, group in groups.items()}
    names = {
        key: [n.removesuffix(".weight") for n in stored(each.parameters)] for key, each in groups.items()
    }
    everyone = [name for members in names.values() for name in members]
    return [
        {"pattern": _pattern(names[key], everyone), "kl": kl[key], "bytes": groups[key].bytes}
        for key in sorted(groups, key=lambda key: -kl[key])[:count]
    ]
