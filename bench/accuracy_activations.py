"""The KL that rounding activations adds to each format's own: a table of docs/accuracy.md.

A CPU never rounds, so this emulates the GPU's arithmetic, for every token. A test holds it to the kernels.
"""

import argparse
import copy
import functools
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import kl_div, linear
from transformers.pytorch_utils import Conv1D

import nybble
from accuracy import MODELS, Study
from nybble import _native, _testing

CHOICES = {"nvfp4": ["fp8"], "mxfp4": ["fp8"], "int4": ["fp8", "int8"], "fp8": ["fp8"], "int8": ["int8"]}


def quantized_layers(model: torch.nn.Module, format: str) -> dict[str, nybble.QuantizedTensor]:
    """One by one, since `quantize_model` would give SmolLM2's int4 groups of 64, which never round."""
    return {
        name: nybble.quantize(
            layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach(),
            format,
            scale_rule=_native.default_scale_rule(format),
        )
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
    }


def multiply(weight: Tensor, bias: Tensor | None, activations: str | None, x: Tensor) -> Tensor:
    return linear(_testing.rounded_input(x, activations) if activations else x, weight, bias)


def emulate(
    model: torch.nn.Module, layers: dict[str, nybble.QuantizedTensor], activations: str | None
) -> None:
    for name, q in layers.items():
        layer = model.get_submodule(name)
        weight = _testing.rounded_weight(q) if activations else nybble.dequantize(q, torch.float32)
        layer.forward = functools.partial(multiply, weight, layer.bias, activations)


def log_probabilities(model: torch.nn.Module, window: Tensor) -> Tensor:
    return model(window[None, :-1], use_cache=False).logits[0].log_softmax(-1)


def with_error(each_window: Tensor) -> str:
    return f"{1000 * each_window.mean():.1f} ± {1000 * each_window.std() / len(each_window) ** 0.5:.1f}"


@torch.no_grad()
def print_rows(label: str, formats: list[str]) -> None:
    study = Study(label, argparse.Namespace(folder=Path()))
    model, windows = copy.deepcopy(study.original).float(), study.windows[::2]
    wanted = [log_probabilities(model, window) for window in windows]

    def divergences(layers: dict[str, nybble.QuantizedTensor], activations: str | None) -> Tensor:
        emulate(model, layers, activations)
        found = (log_probabilities(model, window) for window in windows)
        return torch.stack(
            [kl_div(a, b, reduction="batchmean", log_target=True) for a, b in zip(found, wanted, strict=True)]
        )

    for format in formats:
        layers = quantized_layers(study.original, format)
        exact = divergences(layers, None)
        for activations in CHOICES[format]:
            added = divergences(layers, activations) - exact
            print(
                f"| {label} | {format} | {activations} | {with_error(exact)} | {with_error(added)} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--formats", nargs="+", default=list(CHOICES), choices=CHOICES)
    arguments = parser.parse_args()
    print("| Model | Weights | Activations | KL when exact | KL added |\n|---|---|---|--:|--:|")
    for label in arguments.models:
        print_rows(label, arguments.formats)


if __name__ == "__main__":
    main()
