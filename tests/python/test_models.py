"""quantize_model, and LoRA on what it gives."""

import copy
import pickle

import pytest
import torch

import nybble
from support import (
    assert_near,
    dense_twin,
    every_format,
    logits,
    tiny_experts,
    tiny_llama,
    token_ids,
    with_lora,
)


def quantized_copy(model, format="nvfp4", device="cpu", **options):
    return nybble.quantize_model(copy.deepcopy(model).to(device), format, **options)


@every_format
def test_a_quantized_model_is_its_dequantized_twin(device, format):
    original = tiny_llama(attention_bias=True)
    model = quantized_copy(original, format, device)
    assert len(nybble.footprint(model).packed) == 14
    assert_near(logits(model), logits(dense_twin(original, model)))


def test_what_stays_dense_is_listed():
    model = nybble.quantize_model(tiny_llama(num_hidden_layers=11), "nvfp4", skip="layers.1")
    footprint = nybble.footprint(model)
    assert "model.layers.10.mlp.up_proj" in footprint.packed
    assert footprint.dense["model.layers.1.mlp.up_proj.weight"] == 256 * 128 * 4
    assert f"{footprint.dense['lm_head.weight'] / footprint.nbytes:.1%}  dense   lm_head" in str(footprint)


def test_fused_layers_share_a_global_scale():
    original = tiny_llama()
    original.model.layers[0].self_attn.k_proj.weight.data[0, 0] = -2688
    attention = quantized_copy(original).model.layers[0].self_attn
    scales = [nybble.unpack(getattr(attention, f"{name}_proj").weight).global_scale for name in "qkvo"]
    assert scales[:3] == [1, 1, 1]
    assert scales[3] < 1


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("layers.1.mlp.down_proj.weight holds NaN", {"format": "nf4"}),
        ("matches nothing", {"format": "nf4", "skip": ["layers.2"]}),
        ("`format`", {"format": "nf5", "skip": "layers.1"}),
        ("no dense layer", {"format": "nf4", "skip": "layers"}),
    ],
)
def test_a_refused_model_is_unchanged(cause, arguments):
    model = tiny_llama()
    model.model.layers[1].mlp.down_proj.weight.data[5, 7] = torch.inf
    with pytest.raises(ValueError, match=cause):
        nybble.quantize_model(model, **arguments)
    assert not nybble.footprint(model).packed


def test_any_module_can_be_quantized():
    original = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    model, x = quantized_copy(original), torch.randn(2, 5, 64)
    assert list(nybble.footprint(model).packed) == ["linear1", "linear2"]
    with torch.no_grad():
        assert_near(model(x), dense_twin(original, model)(x))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_experts_run_packed(device, family):
    original = tiny_experts(family)
    model = quantized_copy(original, "mxfp4", device)
    shapes = {m.weight.shape for name, m in model.named_modules() if name.endswith("experts.gate_up_proj")}
    assert shapes == {(4, 512, 128)}
    assert all(parameter.ndim < 3 for parameter in model.parameters())
    twin = dense_twin(original, model)
    twin.set_experts_implementation("eager")
    assert_near(logits(model), logits(twin))
    assert torch.equal(logits(pickle.loads(pickle.dumps(copy.deepcopy(model)))), logits(model))
    for each in (model, twin):
        each(token_ids(device), labels=token_ids(device)).loss.backward()
    assert_near(model.model.embed_tokens.weight.grad, twin.model.embed_tokens.weight.grad, 1e-4)


def test_half_a_module_of_experts_is_refused():
    with pytest.raises(ValueError, match="both or neither"):
        nybble.quantize_model(tiny_experts("mixtral"), "nvfp4", skip="down_proj")


@pytest.mark.parametrize("build", [tiny_llama, lambda: tiny_experts("mixtral")], ids=["dense", "experts"])
def test_a_model_compiles_whole(device, build):
    torch.compiler.reset()
    model = quantized_copy(build(), device=device)
    assert_near(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model))


def assert_generates_alike_when_compiled(model, **compile_options):
    config = pytest.importorskip("transformers").CompileConfig(fullgraph=True, **compile_options)
    config._compile_all_devices = True
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "cache_implementation": "static"}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    for ids in (token_ids(model.device), token_ids(model.device).flip(1)):
        expected = model.generate(ids, disable_compile=True, **options)
        actual = model.generate(ids, compile_config=config, **options)
        assert torch.equal(actual.sequences, expected.sequences)
        assert_near(torch.stack(actual.logits), torch.stack(expected.logits), 1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


def test_generate_compiles_with_a_static_cache():
    assert_generates_alike_when_compiled(quantized_copy(tiny_llama()), backend="aot_eager", mode=None)


@pytest.mark.parametrize("build", [tiny_llama, lambda: tiny_experts("mixtral")], ids=["dense", "experts"])
def test_generate_replays_cuda_graphs(cuda, build):
    assert_generates_alike_when_compiled(quantized_copy(build(), device=cuda), mode="reduce-overhead")
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


@every_format
def test_lora_beneath_frozen_layers_gets_the_dequantized_models_gradient(device, format):
    original = tiny_llama()
    packed = quantized_copy(original, format, device)
    options = {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [0]}
    models = [with_lora(model, **options) for model in (dense_twin(original, packed), packed)]
    models[1].gradient_checkpointing_enable()
    for model in models:
        model.train()(token_ids(device), labels=token_ids(device)).loss.backward()
    expected, actual = ([p.grad for p in model.parameters() if p.requires_grad] for model in models)
    assert len(actual) == 4
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair, 1e-4)


@every_format
def test_merging_keeps_an_update_far_below_one_step(device, format):
    model = with_lora(quantized_copy(tiny_llama(), format, device), size=0.003)
    expected = logits(model)
    with model.disable_adapter():
        effect = (logits(model) - expected).abs().max()
    merged = nybble.merge_lora(model)
    assert not nybble.footprint(merged).packed
    assert not hasattr(merged.config, "quantization_config")
    assert (logits(merged) - expected).abs().max() < 0.01 * effect


@every_format
def test_requantizing_reports_what_it_lost(format):
    def merge(size):
        model = with_lora(quantized_copy(tiny_llama(), format), size=size)
        with pytest.warns(UserWarning, match="requantizing kept") as caught:
            merged = nybble.merge_lora(model, requantize=True)
        assert [merged.get_submodule(name).weight.format for name in nybble.footprint(merged).packed] == [
            format
        ] * 14
        return float(str(caught[0].message).split()[2].rstrip("%"))

    assert merge(0.001) < 20
    assert merge(0.05) > 85


@pytest.mark.parametrize("mode", ["eager", "autocast", "compiled"])
def test_adapters_keep_no_wide_input_and_learn_the_same(device, mode):
    packed = quantized_copy(tiny_llama(num_hidden_layers=1).bfloat16(), device=device)
    ours, stock = (with_lora(copy.deepcopy(packed)) for _ in range(2))
    for module in stock.modules():
        if hasattr(module, "lora_A"):
            module.lora_A.default.__class__ = torch.nn.Linear

    def step(model):
        block, saved = model.get_submodule("model.model.layers.0.mlp"), {}
        if mode == "compiled":
            block = torch.compile(block, fullgraph=True, backend="aot_eager")
        x = torch.linspace(-1, 1, 64 * 128, device=device).view(2, 32, 128).bfloat16().requires_grad_()

        def keep(tensor):
            saved[tensor.data_ptr()] = tensor.nbytes
            return tensor

        with (
            torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"),
            torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        ):
            y = block(x)
        inputs = [x, *(p for p in block.parameters() if p.requires_grad)]
        return sum(saved.values()), y, *torch.autograd.grad(y.square().sum(), inputs)

    torch.compiler.reset()
    (kept, *actual), (stock_kept, *expected) = step(ours), step(stock)
    assert kept < stock_kept
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair, 2 * torch.finfo(torch.bfloat16).eps if pair[0].dtype == torch.bfloat16 else 1e-5)


def test_adapters_whose_matrices_peft_replaces_still_run():
    model = with_lora(quantized_copy(tiny_llama().bfloat16()))
    expected = logits(model)
    pytest.importorskip("peft.utils.hotswap").prepare_model_for_compiled_hotswap(model, target_rank=8)
    assert_near(logits(model), expected, 2 * torch.finfo(torch.bfloat16).eps)


ASKING_FOR_EXPERTS = [
    ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    ("qwen3_moe", {"target_modules": ".*(q|gate|up)_proj"}),
    ("mixtral", {"target_modules": ["q_proj", "w2"]}),
    ("gpt_oss", {"target_parameters": ["1.mlp.experts.down_proj"]}),
]


@pytest.mark.parametrize(("family", "options"), ASKING_FOR_EXPERTS)
def test_lora_on_packed_experts_is_refused(family, options):
    original = tiny_experts(family)
    model = quantized_copy(original)
    expected = logits(model)
    with pytest.raises(ValueError, match=r'targets packed experts.*skip="experts"'):
        with_lora(model, **options)
    assert torch.equal(logits(model), expected)
    adapted = with_lora(quantized_copy(original, skip="experts"), **options)
    assert any("experts" in name for name, value in adapted.named_parameters() if value.requires_grad)


def test_all_linear_says_that_it_skips_packed_experts(tmp_path):
    original = tiny_experts("mixtral")
    with pytest.warns(UserWarning, match="skips packed experts") as caught:
        model = with_lora(quantized_copy(original))
    assert len(caught) == 1
    model.save_pretrained(tmp_path / "packed")
    load = type(model).from_pretrained
    assert torch.equal(logits(load(quantized_copy(original), tmp_path / "packed")), logits(model))
    with_lora(copy.deepcopy(original)).save_pretrained(tmp_path / "dense")
    with pytest.raises(ValueError, match="targets packed experts"):
        load(quantized_copy(original), tmp_path / "dense")


def test_a_name_that_packed_experts_share_with_other_layers_adapts_those():
    model = with_lora(quantized_copy(tiny_experts("llama4_text")), target_modules=["down_proj"])
    assert {name.split(".")[-2] for name in model.targeted_module_names} == {"shared_expert"}


@pytest.mark.filterwarnings("ignore:.*skips packed experts")
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_lora_trains_and_merges_around_packed_experts(family):
    model = with_lora(quantized_copy(tiny_experts(family), "mxfp4"))
    model(token_ids(), labels=token_ids()).loss.backward()
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    assert any("q_proj" in name for name in trained)
    assert all(value.grad.any() and "experts" not in name for name, value in trained.items())
    expected, merged = logits(model), nybble.merge_lora(model)
    assert {name.split(".")[-2] for name in nybble.footprint(merged).packed} == {"experts"}
    assert_near(logits(merged), expected, 1e-4)


def test_pefts_own_merge_points_to_ours():
    model = with_lora(quantized_copy(tiny_llama()))
    with pytest.raises(AttributeError, match="merge_lora"):
        model.merge_and_unload(safe_merge=True)


def test_an_adapter_is_saved_and_loaded(tmp_path):
    base = quantized_copy(tiny_llama())
    model = with_lora(copy.deepcopy(base))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(base, tmp_path)), logits(model))
