"""peft's LoRA on packed layers."""

import copy
import subprocess
import sys
import weakref

import pytest
import torch

import nybble
from support import (
    assert_near,
    dense_twin,
    every_format,
    gradients,
    logits,
    quantized_copy,
    tiny_experts,
    tiny_llama,
    token_ids,
    with_lora,
)

peft = pytest.importorskip("peft")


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


def test_a_name_that_packed_experts_share_with_other_layers_adapts_those():
    model = with_lora(quantized_copy(tiny_experts("llama4_text")), target_modules=["down_proj"])
    assert {name.split(".")[-2] for name in model.targeted_module_names} == {"shared_expert"}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_lora_trains_and_merges_around_packed_experts(family):
    model = with_lora(
        quantized_copy(tiny_experts(family), "mxfp4"), target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]
    )
    assert all(grad.any() and "experts" not in name for name, grad in gradients(model).items())
    expected, merged = logits(model), nybble.merge_lora(model)
    assert {name.split(".")[-2] for name in nybble.footprint(merged).packed} == {"experts"}
    assert_near(logits(merged), expected, 1e-4)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_pefts_own_merges(use_dora, safe_merge):
    base = quantized_copy(tiny_llama(attention_bias=True))
    model = with_lora(copy.deepcopy(base), use_dora=use_dora)
    expected = logits(model)
    model.merge_adapter(safe_merge=safe_merge)
    assert not nybble.footprint(model).packed
    assert_near(logits(model), expected)
    model.unmerge_adapter()
    assert torch.equal(logits(model), expected)
    model.merge_adapter()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        nybble.merge_lora(model, requantize=True)
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(base))
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert not hasattr(merged.config, "quantization_config")
    assert_near(logits(merged), expected)


@pytest.mark.parametrize("use_dora", [False, True])
def test_two_adapters_merge_as_on_the_dequantized_model(use_dora):
    original = tiny_llama(num_hidden_layers=1)
    packed = quantized_copy(original)

    def merged(base):
        model = with_lora(base, use_dora=use_dora)
        config = peft.LoraConfig(target_modules=["q_proj"], use_dora=use_dora, init_lora_weights=False)
        model.add_adapter("second", config)
        return logits(model.merge_and_unload(adapter_names=["default", "second"]))

    twin = dense_twin(original, packed)
    assert_near(merged(packed), merged(twin))


@pytest.mark.parametrize("merge", [nybble.merge_lora, lambda model: model.merge_adapter(safe_merge=True)])
def test_a_merge_that_fails_leaves_the_layer_packed(merge):
    model = with_lora(quantized_copy(tiny_llama()), size=float("nan"))
    with pytest.raises(ValueError, match="NaNs"):
        merge(model)
    assert len(nybble.footprint(model).packed) == 14


@pytest.mark.parametrize("method", ["ia3", "loha", "mixed"])
def test_other_methods_merge_through_nybble(method):
    targets = {"target_modules": ["q_proj"]}
    config = {
        "ia3": peft.IA3Config(**targets, feedforward_modules=[], init_ia3_weights=False),
        "loha": peft.LoHaConfig(**targets, init_weights=False),
        "mixed": peft.LoraConfig(**targets, init_lora_weights=False),
    }[method]
    model = peft.get_peft_model(quantized_copy(tiny_llama()), config, mixed=method == "mixed")
    expected = logits(model)
    assert_near(logits(nybble.merge_lora(model)), expected, 1e-4)


def test_an_adapter_that_is_added_during_a_merge_runs_afterwards():
    def output(base):
        (model := with_lora(base)).merge_adapter()
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True)
        model.add_adapter("second", config)
        model.unmerge_adapter()
        model.set_adapter("second")
        return logits(model)

    packed = quantized_copy(original := tiny_llama())
    twin = dense_twin(original, packed)
    assert_near(output(packed), output(twin))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_bfloat16_adapters_do_not_round_their_layers_output(dtype):
    base = quantized_copy(tiny_llama().to(dtype))
    wanted, model = logits(base), with_lora(base, size=0)
    for each in model.parameters():
        each.data = each.data.bfloat16() if each.requires_grad else each.data
    assert_near(logits(model), wanted, 2 * torch.finfo(dtype).eps + 2e-5)


def test_dora_saves_no_dense_weight():
    model = with_lora(quantized_copy(tiny_llama()), use_dora=True, lora_dropout=0.1)
    block, saved = model.get_submodule("model.model.layers.0.mlp").train(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(weakref.ref(t)) or t, lambda t: t):
        y = block(torch.randn(2, 128, requires_grad=True))
    assert y.requires_grad
    assert (
        max(each().numel() for each in saved if each() is not None and each().is_floating_point()) < 128 * 128
    )


def test_a_merged_gpt2_is_saved_in_its_own_orientation(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=256, n_embd=128, n_layer=1, n_head=4)
    packed = quantized_copy(transformers.GPT2LMHeadModel(config).eval())
    for merge in (nybble.merge_lora, lambda model: model.merge_and_unload()):
        expected = logits(model := with_lora(copy.deepcopy(packed)))
        merge(model).save_pretrained(tmp_path)
        assert_near(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected, 1e-4)


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_adapter_on_packed_embeddings_is_merged(is_tied, tmp_path):
    packed = quantized_copy(tiny_llama(tie_word_embeddings=is_tied), embeddings="int8")
    expected = logits(model := with_lora(packed, target_modules=["embed_tokens"]))
    model.merge_adapter()
    assert_near(logits(model), expected)
    model.unmerge_adapter()
    assert torch.equal(logits(model), expected)
    with pytest.warns(UserWarning, match=r"requantizing kept (9\d|100)%"):
        nybble.merge_lora(copy.deepcopy(model), requantize=True)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_near(logits(nybble.from_pretrained(tmp_path)), expected)


def test_hooks_on_an_adapters_matrices_still_run():
    model, seen = with_lora(quantized_copy(tiny_llama()), target_modules=["q_proj"]), []
    expected = logits(model)
    for name in "AB":
        matrix = model.get_submodule(f"model.model.layers.0.self_attn.q_proj.lora_{name}.default")
        with matrix.register_forward_hook(lambda *_: seen.append(1)):
            assert_near(logits(model), expected)
    assert len(seen) == 2


def test_preparing_for_kbit_training_casts_nothing(tmp_path):
    (packed := quantized_copy(tiny_llama().bfloat16())).save_pretrained(tmp_path)
    for model in (packed, nybble.from_pretrained(tmp_path)):
        model = peft.prepare_model_for_kbit_training(model)
        assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
        assert model.is_gradient_checkpointing
        assert all(grad.any() for grad in gradients(with_lora(model)).values())


def test_an_adapter_is_saved_and_loaded(tmp_path):
    base = quantized_copy(tiny_llama())
    model = with_lora(copy.deepcopy(base))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(base, tmp_path)), logits(model))


@pytest.mark.parametrize(
    "options",
    [
        {"lora_dropout": 0.2, "use_rslora": True, "bias": "all", "lora_bias": True},
        {"use_dora": True},
        {"use_dora": True, "lora_dropout": 0.2},
        {"modules_to_save": ["o_proj", "1.mlp"]},
        {"layer_replication": [(0, 2), (1, 2)]},
    ],
    ids=["plain", "dora", "dora with dropout", "modules_to_save", "layer_replication"],
)
def test_lora_options_learn_as_on_the_dequantized_model(options):
    original = tiny_llama(attention_bias=True)
    packed = quantized_copy(original)
    twin, model = (
        with_lora(each, target_modules=["q_proj"], **options)
        for each in (dense_twin(original, packed), packed)
    )
    expected, actual = gradients(twin), gradients(model)
    assert actual.keys() == expected.keys()
    assert_near(*(torch.cat([each[name].flatten() for name in actual]) for each in (actual, expected)), 1e-4)
    assert_near(logits(model.eval()), logits(nybble.merge_lora(model)), 1e-4)


def test_modules_to_save_pass_between_dense_and_packed_models(tmp_path):
    original = tiny_llama()
    packed = quantized_copy(original)
    twin = with_lora(dense_twin(original, packed), target_modules=["q_proj"], modules_to_save=["o_proj"])
    for parameter in twin.parameters():
        parameter.data += 0.01 * parameter.requires_grad
    twin.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(packed, tmp_path)
    assert_near(logits(model), logits(twin))
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("'pissa_niter_4' needs dense", {"target_modules": ["v_proj"], "init_lora_weights": "pissa_niter_4"}),
        ("'olora' needs dense", {"target_modules": None, "init_lora_weights": "olora"}),
        ("q_proj.weight is packed", {"target_modules": ["v_proj"], "target_parameters": ["q_proj.weight"]}),
        ("`modules_to_save` cannot copy", {"target_modules": ["v_proj"], "modules_to_save": ["mlp"]}),
        ("`layer_replication` cannot copy", {"target_modules": ["v_proj"], "layer_replication": [(0, 2)]}),
    ],
)
def test_what_lora_cannot_do_packed_is_refused_before_any_change(cause, options):
    model = quantized_copy(tiny_experts("mixtral"))
    modules = dict(model.named_modules())
    with pytest.raises(ValueError, match=cause):
        with_lora(model, **options)
    assert dict(model.named_modules()) == modules


def test_dense_layers_take_every_option():
    model = with_lora(quantized_copy(tiny_llama(), skip="q_proj"), target_modules=["q_proj"], use_dora=True)
    assert all(grad.any() for grad in gradients(model).values())
    assert not any(type(module).__module__ == "nybble.integrations.peft" for module in model.modules())


def test_an_old_peft_is_refused_only_for_packed_layers(monkeypatch):
    packed = quantized_copy(tiny_llama())
    monkeypatch.setattr(peft, "__version__", "0.19.1")
    with pytest.raises(RuntimeError, match=r"needs peft 0\.20 or later, not 0\.19\.1"):
        with_lora(packed)
    assert gradients(with_lora(tiny_llama()))


def test_adapters_are_never_quantized():
    with pytest.raises(ValueError, match="has peft's adapters"):
        nybble.quantize_model(with_lora(tiny_llama()), "nf4")


def test_installing_twice_patches_once():
    install = nybble.integrations.peft.install
    install()
    patched = peft.LoraModel.inject_adapter
    install()
    assert peft.LoraModel.inject_adapter is patched


def test_the_order_of_imports_does_not_matter():
    program = """
import nybble, torch
model = nybble.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 64)), "nf4")
import peft
print(type(peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), model)[0]).__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "LoraLinear\n"
