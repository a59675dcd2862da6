"""Tiny models of many families, and a stand-in for CUDA graphs on the CPU."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import nybble
from support import TINY

transformers = pytest.importorskip("transformers")

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "qwen2": {},  # Biases
    "qwen3": {},  # Norms of queries and keys
    "mistral": {"sliding_window": 8},
    "gemma": {},  # Norms that add one to their weights, and GELU
    "gemma3_text": _ALTERNATING,  # Norms after each block too, and two rotary embeddings
    "phi3": {"partial_rotary_factor": 0.5},  # Weights that are joined already
    "olmo2": {},  # Norms only after each block
    "glm": {},  # A rotary embedding that turns neighbours
    "arcee": {},  # Squared ReLU
    "qwen2_moe": _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "gpt_oss": _ALTERNATING | {"num_experts_per_tok": 2, "num_local_experts": 4},  # Eager attention
}
every_family = pytest.mark.parametrize("family", FAMILIES)


def tiny_dense(family="llama", **overrides):
    """No norm or bias has a value that would hide its absence, and attention depends on positions."""
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    fields = TINY | tokens | {"head_dim": 32, "initializer_range": 0.1} | FAMILIES.get(family, {}) | overrides
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += torch.randn_like(parameter) * 0.2
    return model


@functools.cache
def _packed(family):
    return nybble.quantize_model(tiny_dense(family), "nvfp4", scale_rule="absmax")


def tiny_packed(family="llama"):
    return copy.deepcopy(_packed(family))


class Operations(TorchDispatchMode):
    """Lists each operation that runs, with its arguments and results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    def count(self, prefix):
        return sum(operation.name().startswith(prefix) for operation, *_ in self.calls)


class RecordedGraph:
    """Repeats a step's operations on the same memory, and none of its Python, as a CUDA graph does."""

    def __init__(self, device):
        self.calls = []

    def stream(self):
        return contextlib.nullcontext()

    def capture(self, step):
        with Operations() as seen:
            outputs = step()
        assert not seen.count("aten::_local_scalar_dense")
        self.calls = tree_map_only(torch.Tensor, torch.Tensor.detach, seen.calls)  # Addresses, not objects
        outputs.logits.fill_(torch.nan)  # A real capture computes nothing.
        return outputs

    def replay(self):
        for operation, args, kwargs, recorded in self.calls:
            results = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(results), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
