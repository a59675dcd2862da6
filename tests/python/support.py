"""What several test files share."""

import copy

import pytest
import torch

import nybble
from nybble._core.tensors import parts_of

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "nf4", "fp4", "fp8", "int4", "int8"]
FLOATS = [torch.bfloat16, torch.float16, torch.float32]

# Every way in which a weight's parts can be arranged.
RECIPES = {
    **{format: {"format": format} for format in FORMATS},
    "nvfp4-divides": {"format": "nvfp4", "global_scale_divides": True},
    "nf4-nested": {"format": "nf4", "double_quant": True},
    "fp8-tensor": {"format": "fp8", "block_size": (-1, -1)},
    "fp8-block": {"format": "fp8", "block_size": (128, 128)},
    "int4-zeros": {"format": "int4", "block_size": 32, "symmetric": False},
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
    return activations if format in ("nf4", "fp4", "int4", "int8") else torch.float32


TINY = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def tiny_llama(**overrides):
    transformers = pytest.importorskip("transformers")
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY | overrides)).eval()


def tiny_experts(family):
    transformers = pytest.importorskip("transformers")
    own = {
        "mixtral": {"num_local_experts": 4},
        "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64},
        "gpt_oss": {"num_local_experts": 4},
        "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 256},
        "aria_text": {"moe_num_experts": 4, "pad_token_id": 0},
        "minimax_m3_vl_text": {"num_local_experts": 4, "pad_token_id": 0},
        "param2moe": {"num_experts": 4, "moe_intermediate_size": 64, "pad_token_id": 0},
        "ergo": {
            "num_experts": 4,
            "moe_intermediate_size": 128,  # Square, so that a wrong transposition would still fit.
            "first_k_dense_replace": 1,
            "pad_token_id": 0,
        },
    }
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    config = transformers.AutoConfig.for_model(
        family, **TINY, head_dim=32, num_experts_per_tok=2, **own[family]
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("_proj_bias", "post_expert_norm.weight")):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def quantized_copy(model, format="nvfp4", device="cpu", **options):
    return nybble.quantize_model(copy.deepcopy(model).to(device), format, **options)


def dense_twin(original, packed):
    """A copy of `original` that holds the values of the weights of `packed`."""
    twin = copy.deepcopy(original).to(next(packed.parameters()).device)
    for path, module in packed.named_modules():
        if isinstance(module, nybble.nn.Linear | nybble.nn.GroupedLinear | nybble.nn.Embedding):
            name = path if isinstance(module, nybble.nn.GroupedLinear) else f"{path}.weight"
            owner = twin.get_submodule(name.rpartition(".")[0])
            values = nybble.dequantize(module.weight, torch.float32)
            transposed = getattr(
                owner, "is_transposed", type(owner).__name__ in ("Conv1D", "Llama4TextExperts")
            )
            twin.get_parameter(name).data.copy_(values.mT if transposed else values)
    return twin


def token_ids(device="cpu"):
    return torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(1)).to(device)


@torch.no_grad()
def logits(model):
    return model(token_ids(next(model.parameters()).device)).logits


def assert_near(actual, expected, tolerance=2e-5):
    """For whole float32 models, whose sums differ only in order."""
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance * float(expected.detach().abs().max())
    )


def with_lora(model, size=0.05, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.copy_(torch.randn(parameter.shape) * size)
    return model


def gradients(model, device=None):
    torch.manual_seed(3)
    ids = token_ids(device or next(model.parameters()).device)
    model.train()(ids, labels=ids).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
