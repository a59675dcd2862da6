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
    head = getattr(inner.get_output_embeddings(), "weight", None)
    dense = {
        name
        for name, value in model.named_parameters()
        if value is head or any(re.search(rf"(^|\.){pattern}(\.|$)", name) for pattern in in_float32)
    }
    return Facts(inner.config.model_type, inner.config.to_json_string(use_diff=False), dense)
