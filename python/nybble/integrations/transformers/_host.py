"""What transformers knows about a model that bears on which of its layers are quantized."""

import re
from typing import Any

import torch
from transformers import PreTrainedModel

from ..._models.hosts import Facts


def describe(model: torch.nn.Module) -> Facts | None:
    """Of a model, or of a module that wraps one."""
    inner: Any = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if inner is None:
        return None
    in_float32 = [*(inner._keep_in_fp32_modules or ()), *(inner._keep_in_fp32_modules_strict or ())]
    try:
        embedding = getattr(inner.get_input_embeddings(), "weight", None)
    except (NotImplementedError, AttributeError):  # The model takes no tokens.
        embedding = None
    head = getattr(inner.get_output_embeddings(), "weight", None)
    names = {id(value): name for name, value in model.named_parameters()}
    dense = {
        name
        for name, value in model.named_parameters()
        if value is head or any(re.search(rf"(^|\.){pattern}(\.|$)", name) for pattern in in_float32)
    }
    if any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).__mro__):
        # It saves its own small layers in files that nybble never gets to read.
        parts = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
        inside = {id(value) for part in parts for value in part.parameters()}
        dense |= {name for key, name in names.items() if key not in inside}
    config = inner.config.to_json_string(use_diff=False)
    return Facts(
        inner.config.model_type, config, dense, names.get(id(embedding), ""), names.get(id(head), "")
    )
