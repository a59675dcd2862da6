"""Which layers may round their activations to 8 bits."""

from collections.abc import Iterable
from typing import Any

from ..._core.multiply import has_rounding_kernel
from ..._core.tensors import QuantizedTensor
from ._internals import logger
from ._stand_ins import Copy, Source

SETTING = "nybble_activations"  # A key of vLLM's `additional_config`.


def setting_of(config: Any) -> str | None:
    value = config.additional_config.get(SETTING)
    if value not in (None, "fp8", "int8", "exact"):
        raise ValueError(f'`{SETTING}` is {value!r}; use "fp8", "int8" or "exact"')
    return value


def permitted(config: Any, copies: Iterable[Copy]) -> str | None:
    """What the checkpoint declares for all the weights that make up a layer, or else the user's setting."""
    weights = [copy.source.whole.weight for copy in copies if isinstance(copy.source, Source)]
    declared = {(q._inputs or {}).get("type") for q in weights}
    setting = setting_of(config)
    if setting == "exact":
        return None
    return (declared.pop() if len(declared) == 1 else None) or setting


def report_if_futile(config: Any, activations: str | None, q: QuantizedTensor) -> None:
    """Says so if the user has permitted what no kernel does with this weight."""
    if activations and activations == setting_of(config) and not has_rounding_kernel(q, activations):
        logger.warning_once(
            "`%s` is %r, but some %s layers stay exact: no kernel pairs that with their format or blocks",
            SETTING,
            activations,
            q.format,
        )
