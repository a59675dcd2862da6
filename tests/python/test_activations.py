"""The permission to round activations, from the operations up to whole models."""

import copy
import functools
import pickle
import warnings

import pytest
import torch

import nybble
from nybble import _native, _testing
from nybble._core.multiply import has_rounding_kernel
from support import (
    assert_same_bits,
    logits,
    random_packed,
    random_weight,
    tiny_experts,
    tiny_llama,
    token_ids,
    with_lora,
)


@pytest.fixture
def permissions(monkeypatch):
    """What each multiply permits the back end, which on a CPU changes no result."""
    seen = []

    def watch(name, place):
        def call(*arguments, original=getattr(_native, name)):  # noqa: B008
            seen.append(arguments[place])
            return original(*arguments)

        monkeypatch.setattr(_native, name, call)

    watch("linear", -1)
    watch("fused_linear", -2)
    watch("expert_block", -2)
    return seen


def operation(name, device="cpu", tokens=40):
    """A function of `x[tokens, 128]` and the options."""
    one, stack = random_packed(128, 128, device=device), random_packed(2, 128, 128, device=device)
    offsets = torch.tensor([tokens // 2, tokens], device=device)
    weights, chosen = torch.randn(tokens, 2, device=device).softmax(-1).topk(2)
    norm = (torch.ones(128, device=device), 1e-6)
    return {
        "linear": functools.partial(nybble.linear, w=one),
        "joined": functools.partial(nybble.linear, w=(one, one), norm=norm, gate="silu"),
        "grouped": functools.partial(nybble.grouped_linear, w=stack, offsets=offsets),
        "experts": functools.partial(
            nybble.expert_block, up=stack, down=stack, chosen=chosen, weights=weights, gate="relu2"
        ),
    }[name]


every_operation = pytest.mark.parametrize("name", ["linear", "joined", "grouped", "experts"])


@every_operation
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_every_route_passes_the_permission_on(permissions, name, compiles, trains):
    torch.compiler.reset()
    multiply, x = operation(name), torch.randn(40, 128, dtype=torch.bfloat16, requires_grad=trains)
    expected = multiply(x)
    assert set(permissions) == {None}
    permissions.clear()
    run = torch.compile(multiply, backend="aot_eager", fullgraph=True) if compiles else multiply
    y = run(x, activations="fp8")
    assert set(permissions) == {"fp8"}
    assert_same_bits(y, expected)
    if trains:
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, expected)))


@every_operation
@pytest.mark.parametrize("wrong", ["fp4", True, torch.int8])
def test_an_unknown_type_is_refused(name, wrong):
    with pytest.raises(ValueError, match=r'`activations` is .*; use None, "fp8" or "int8"'):
        operation(name)(torch.randn(40, 128), activations=wrong)


def test_the_emulation_rounds_to_nearest_even():
    x = torch.tensor([[448.0, 17, 19, -0.3], [0, 0, 0, 0]])
    assert _testing.rounded_input(x / 4, "fp8").tolist() == [[112, 4, 5, -0.3125 / 4], [0, 0, 0, 0]]
    assert _testing.rounded_input(torch.tensor([254.0, 1, 3, -5]), "int8").tolist() == [254, 0, 4, -4]
    weight = torch.tensor([[6.0, 4, 3, -1, *[0] * 12]])
    q = nybble.quantize(weight, "nvfp4", global_scale=1.0)
    torch.testing.assert_close(_testing.rounded_weight(q)[0, :5], torch.tensor([6, 4.125, 3, -1.03125, 0]))


@pytest.mark.parametrize(("loudest", "expected"), [(256, [6, 3.75, 0.75]), (1, [6, 4.125, 0.515625])])
def test_the_emulation_has_subnormals_far_below_the_largest_scale(loudest, expected):
    weight = torch.zeros(2, 16)
    weight[0, 0], weight[1, :3] = 6 * loudest, torch.tensor([6, 4, 0.5]) / 64
    q = nybble.quantize(weight, "nvfp4", global_scale=1.0)
    torch.testing.assert_close(_testing.rounded_weight(q)[1, :3] * 64, torch.tensor(expected))


def rounding_kernels(device, activations):
    """The prefix of their names."""
    for prefix in (f"wgmma_{activations}", f"mma_{activations}"):
        if any(name.startswith(prefix) for name in _testing.kernels(device)):
            return prefix
    pytest.skip(f"this device multiplies no {activations} activations")


@pytest.mark.parametrize(
    ("activations", "recipe"),
    [
        *(("fp8", {"format": format}) for format in ("nvfp4", "mxfp4", "fp8", "int4")),
        ("fp8", {"format": "fp8", "block_size": (128, 128)}),
        ("int8", {"format": "int4", "symmetric": False}),
        ("int8", {"format": "int8"}),
    ],
    ids=str,
)
def test_the_emulation_is_what_the_kernels_compute(cuda, activations, recipe):
    q = random_weight(256, 512, device=cuda, **recipe)
    x = torch.randn(256, 512, device=cuda, dtype=torch.bfloat16)
    with _testing.overrides(rounding_kernels(cuda, activations)):
        y = nybble.linear(x, nybble.pack(q), activations=activations, out_dtype=torch.float32)
    emulated = _testing.rounded_input(x, activations).double() @ _testing.rounded_weight(q).double().T
    exact = x.double() @ nybble.dequantize(q, torch.float32).double().T
    # What remains is the error of the sums, which keep fewer bits in FP8's tensor cores.
    assert (y - emulated).norm() < 0.05 * (exact - emulated).norm()


@every_operation
def test_every_operation_reaches_the_rounding_kernels(cuda, name):
    multiply, x = operation(name, cuda, 256), torch.randn(256, 128, device=cuda, dtype=torch.bfloat16)
    exact = multiply(x).float()
    with _testing.overrides(rounding_kernels(cuda, "fp8")):
        y = multiply(x, activations="fp8").float()
    assert 0.01 < (y - exact).norm() / exact.norm() < 0.15


def test_a_layer_keeps_its_permission_but_no_state_dict_holds_it(permissions):
    layer, x = nybble.nn.Linear(128, 8, activations="fp8"), torch.randn(2, 128)
    stack = nybble.nn.GroupedLinear.from_weight(random_weight(1, 8, 128, format="int8"), activations="int8")
    plain = nybble.nn.Linear(128, 8)
    plain.load_state_dict(layer.state_dict())
    layer.load_state_dict(plain.state_dict())
    for each in (layer, copy.copy(layer), pickle.loads(pickle.dumps(layer)), plain):
        each(x)
    stack(x, torch.tensor([2]))
    assert permissions == ["fp8", "fp8", "fp8", None, "int8"]
    assert "activations=fp8" in repr(layer)
    with pytest.raises(ValueError, match="`activations` is 'fp16'"):
        layer.activation_format = "fp16"


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "llama4_text"])
def test_every_multiply_of_a_model_has_the_permission(permissions, family):
    model = tiny_llama() if family == "llama" else tiny_experts(family)
    nybble.quantize_model(model, "nvfp4", activations="fp8", scale_rule="absmax")
    model.generate(token_ids(), max_new_tokens=2)
    model(token_ids())  # With gradients, no layers are joined.
    assert set(permissions) == {"fp8"}


def test_a_head_stays_exact_and_so_do_layers_that_are_joined_with_an_exact_one(permissions):
    model = tiny_llama(num_hidden_layers=1, tie_word_embeddings=False)
    nybble.quantize_model(model, "int8", head="int8", activations="int8")
    model.model.layers[0].self_attn.k_proj.activation_format = None
    logits(model)
    assert permissions == [None, "int8", "int8", "int8", None]


def test_merging_an_adapter_keeps_the_permission(permissions):
    model = with_lora(nybble.quantize_model(tiny_llama(), "fp8", activations="fp8"))
    logits(nybble.merge_lora(model, requantize=True))
    assert set(permissions) == {"fp8"}


@pytest.mark.parametrize(
    ("activations", "format", "options", "applies"),
    [
        ("fp8", "nf4", {}, False),
        ("fp8", "nf4", {"format_for": {"down_proj": "fp8"}}, True),
        ("fp8", "int4", {"block_size": 64}, False),
        ("fp8", "int4", {"symmetric": False}, True),
        ("int8", "nvfp4", {}, False),
        ("int8", "int8", {"symmetric": False}, False),
    ],
)
def test_a_permission_that_applies_to_no_layer_is_reported(activations, format, options, applies):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nybble.quantize_model(tiny_llama(), format, activations=activations, **options)
    assert any("applies to no layer" in str(each.message) for each in caught) != applies


@pytest.mark.parametrize(
    ("format", "width", "applies"), [("fp8", 256, True), ("fp8", 384, False), ("int4", 384, True)]
)
def test_only_integers_round_with_blocks_that_are_no_power_of_two(format, width, applies):
    assert has_rounding_kernel(random_weight(8, 768, format=format, block_size=(1, width)), "fp8") == applies


def test_loading_takes_the_permission_as_an_argument_or_in_the_config(permissions, tmp_path):
    dense, packed = tmp_path / "dense", tmp_path / "packed"
    tiny_llama().save_pretrained(dense)
    nybble.quantize_model(tiny_llama(), "fp8").save_pretrained(packed)
    plain, permissive = nybble.NybbleConfig("fp8"), nybble.NybbleConfig("fp8", activations="fp8")
    for folder, options in [
        (packed, {"activations": "fp8"}),
        (packed, {"quantization_config": permissive}),
        (dense, {"quantization_config": permissive}),
        (dense, {"quantization_config": plain, "activations": "fp8"}),
    ]:
        logits(nybble.from_pretrained(folder, **options))
    assert set(permissions) == {"fp8"}
    assert plain.activations is None
    with pytest.raises(ValueError, match="is not quantized; `activations` needs a NybbleConfig"):
        nybble.from_pretrained(dense, activations="fp8")
    with pytest.raises(ValueError, match="give only one of them"):
        nybble.from_pretrained(packed, quantization_config=permissive, activations="int8")
