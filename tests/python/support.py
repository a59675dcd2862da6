"""What several test files share."""

import pytest
import torch

import nybble
from nybble._tensors import parts_of

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "nf4", "fp4", "fp8"]
FLOATS = [torch.bfloat16, torch.float16, torch.float32]

# Every way in which a weight's parts can be arranged.
RECIPES = {
    **{format: {"format": format} for format in FORMATS},
    "nvfp4-divides": {"format": "nvfp4", "global_scale_divides": True},
    "nf4-nested": {"format": "nf4", "double_quant": True},
    "fp8-tensor": {"format": "fp8", "block_size": (-1, -1)},
    "fp8-block": {"format": "fp8", "block_size": (128, 128)},
}

every_format = pytest.mark.parametrize("format", FORMATS)
every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def random_weight(*shape, device="cpu", format="nvfp4", **options):
    return nybble.quantize(torch.randn(*shape, device=device), format, **options)


def random_packed(*shape, **options):
    return nybble.pack(random_weight(*shape, **options))


def exact(w):
    return nybble.dequantize(w, torch.float32).double()


def as_bytes(tensor):
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8)


def assert_same_bits(a, b):
    assert torch.equal(as_bytes(a), as_bytes(b))


def assert_same_weight(a, b):
    a, b = (nybble.unpack(w) if isinstance(w, nybble.PackedWeight) else w for w in (a, b))
    for name in ("format", "shape", "block_size", "global_scale_divides", "scale_layout"):
        assert getattr(a, name) == getattr(b, name)
    assert parts_of(a).keys() == parts_of(b).keys()
    for name, part in parts_of(a).items():
        assert part.dtype == getattr(b, name).dtype
        assert_same_bits(part, getattr(b, name))


def assert_is_product(y, x, w, bias=None, *, weight_dtype=torch.float32):
    """Bounds each element's error: a float32 sum of K terms, weights rounded twice, and one last rounding."""
    x, w = x.double(), w.double()
    bias = torch.zeros((), device=x.device) if bias is None else bias.double()
    expected = x @ w.mT + bias
    magnitude = x.abs() @ w.abs().mT + bias.abs()
    summed = (x.shape[-1] + 8) * torch.finfo(torch.float32).eps + torch.finfo(weight_dtype).eps
    result = torch.finfo(y.dtype)
    bound = magnitude * summed + (expected.abs() + result.tiny) * result.eps
    assert y.shape == expected.shape
    assert ((y.double() - expected).abs() <= bound).all()


def weight_dtype(format, activations):
    """The type to which a kernel may round the weights."""
    return activations if format in ("nf4", "fp4") else torch.float32


def tiny_llama(**overrides):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        **overrides,
    )
    return transformers.LlamaForCausalLM(config).eval()
