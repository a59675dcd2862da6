"""How a model is to be quantized."""

import dataclasses
import functools
from typing import Any

import torch

from .._core.multiply import check_activations
from .._core.ops import quantize


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The arguments of `quantize_model`."""

    format: str
    skip: list[str]
    format_for: dict[str, str]
    embeddings: str | None
    head: str | None
    options: dict[str, Any]
    activations: str | None = None

    def __post_init__(self) -> None:
        """Checks the formats and the options before anything is loaded or changed."""
        check_activations("quantize_model", self.activations)
        if "calibrate" in self.options:
            raise ValueError(
                "a model cannot be calibrated as it loads; load it dense, then call quantize_model"
            )
        for format in filter(None, (self.format, *self.format_for.values(), self.embeddings, self.head)):
            bytes_per_weight(format, self.options_of(format))

    def options_of(self, format: str) -> dict[str, Any]:
        """The options belong to the main format. Any other has its defaults."""
        return self.options if format == self.format else {}


@dataclasses.dataclass(frozen=True)
class Group:
    """Parameters that engines fuse, and which are therefore quantized together."""

    names: list[str]
    format: str
    options: dict[str, Any]

    @functools.cached_property
    def bytes_per_weight(self) -> float:
        return bytes_per_weight(self.format, self.options)


def bytes_per_weight(format: str, options: dict[str, Any]) -> float:
    sample = torch.empty(1024, 4096, dtype=torch.bfloat16, device="meta")
    layout = {name: value for name, value in options.items() if not isinstance(value, torch.Tensor)}
    return quantize(sample, format, **layout).nbytes / sample.numel()
