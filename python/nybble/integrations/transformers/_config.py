"""What a loader's `quantization_config` asks of nybble."""

import copy
import enum
import json
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import modeling_utils  # noqa: F401  So that `register_hosts` finds transformers in use.
from transformers.utils.quantization_config import QuantizationConfigMixin

from ... import _native
from ..._models.recipe import Recipe
from .._hosts import register_hosts


class _Method(enum.StrEnum):
    """diffusers takes the name of a method for a member of an enumeration. A pickle holds the plain name."""

    NYBBLE = "nybble"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return str, (self.value,)


METHOD = _Method.NYBBLE


class NybbleConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """As `quantization_config`, makes `from_pretrained` return a model with packed weights.

    A checkpoint that is quantized stays in its format, but for the layers in `skip`, which are decoded. Any
    other is quantized as it is read, by default to nvfp4. The arguments are those of `quantize_model`,
    and `activations` applies to either kind of checkpoint.
    """

    __module__ = "nybble"

    def __init__(
        self,
        format: str | None = None,
        *,
        skip: str | Iterable[str] = (),
        format_for: Mapping[str, str] | Iterable[tuple[str, str]] | None = None,
        embeddings: str | None = None,
        head: str | None = None,
        activations: str | None = None,
        **options: Any,
    ) -> None:
        options.pop("quant_method", None)
        self.quant_method = METHOD
        self.format = format
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.format_for = list(dict(format_for or {}).items())  # Order counts, and JSON would sort a dict.
        self.embeddings = embeddings
        self.head = head
        self.activations = activations
        self.options = options.pop("options", {}) | options  # `from_dict` passes what `to_dict` gave.
        self.recipe()  # Checks the arguments before anything is loaded.
        register_hosts()  # A loader will look for the quantizer by this config's `quant_method`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults: dict[str, Any] = {"format_for": [], "embeddings": None, "head": None, "activations": None}
        self.__dict__.update(defaults | state, quant_method=METHOD)
        register_hosts()

    def recipe(self) -> Recipe:
        format = self.format or "nvfp4"
        return Recipe(
            format,
            self.skip,
            dict(self.format_for),
            self.embeddings,
            self.head,
            self.options,
            self.activations,
        )


class AsStoredConfig(NybbleConfig):
    """Quantizes nothing: the checkpoint's layers stay in the form that it gives them."""

    __module__ = "nybble.integrations.transformers"

    declared: dict[str, Any] | None = None  # The checkpoint's own config.

    def to_dict(self) -> dict[str, Any]:
        """So a model's config that is saved over its checkpoint's still describes the weights beside it."""
        return super().to_dict() if self.declared is None else copy.deepcopy(self.declared)


def as_stored_config(given: Any, format: str, source: str) -> AsStoredConfig:
    """For a checkpoint in `format`. `given` is the caller's config, which must ask for nothing else."""
    is_ours = isinstance(given, NybbleConfig) and given.format in (None, format)
    asks_more = is_ours and any((given.format_for, given.embeddings, given.head, given.options))
    if given is not None and (asks_more or not is_ours):
        raise ValueError(
            f"from_pretrained: {source} is already {format}, and stays as it is; "
            "give `quantization_config` as NybbleConfig(), with no argument but `skip` and `activations`"
        )
    if given is None:
        return AsStoredConfig(format)
    return AsStoredConfig(format, skip=given.skip, activations=given.activations)


def config_of(recipe: Recipe) -> NybbleConfig:
    return NybbleConfig(**vars(recipe))


def is_readable(declared: dict[str, Any]) -> bool:
    """Whether a checkpoint's own `quantization_config` names a dialect of nybble's."""
    return declared.get("quant_method") == METHOD or not _native.unsupported_scheme(json.dumps(declared))
