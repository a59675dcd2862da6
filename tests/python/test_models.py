"""quantize_model, and the models that it gives."""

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
    quantized_copy,
    tiny_experts,
    tiny_llama,
    token_ids,
)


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
    assert scales[3] > 1  # It divides.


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


def test_experts_keep_their_norm(device):
    original = tiny_experts("ergo")
    model = quantized_copy(original, "mxfp4", device)
    assert "model.layers.1.mlp.experts.up_proj" in nybble.footprint(model).packed
    assert_near(logits(model), logits(dense_twin(original, model)))


def test_experts_that_may_do_more_than_nybble_knows_stay_dense():
    model = tiny_experts("mixtral")
    flagged, derived = (layer.mlp.experts for layer in model.model.layers)
    flagged.has_new_step = True

    class Doubled(type(derived)):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    derived.__class__ = Doubled
    with pytest.warns(UserWarning, match="3 more stay dense"):
        nybble.quantize_model(model, "nf4")
    assert not any("experts" in name for name in nybble.footprint(model).packed)


def test_a_skipped_layer_keeps_those_that_run_with_it_dense():
    model = nybble.quantize_model(tiny_experts("mixtral"), "nvfp4", skip=["down_proj", "layers.0.*.k_proj"])
    assert set(nybble.footprint(model).packed) == {
        "model.layers.0.self_attn.o_proj",
        *(f"model.layers.1.self_attn.{name}_proj" for name in "qkvo"),
    }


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
