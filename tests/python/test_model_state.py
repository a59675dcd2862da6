"""What a model keeps when it is quantized, and what saving it leaves in a folder."""

import pickle
import re
import types

import pytest
import torch

import command_support
import nybble
from support import assert_near, logits, tiny_experts, tiny_llama, with_lora

transformers = pytest.importorskip("transformers")


def test_hooks_survive_and_their_handles_still_remove_them():
    model, x, calls = torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(3, 64, requires_grad=True), []
    handles = [
        model[0].register_forward_pre_hook(
            lambda _, args, kwargs: ((args[0] * 4,), kwargs), with_kwargs=True
        ),
        model[0].register_forward_hook(lambda module, args, y: y + 1),
        model[0].register_full_backward_hook(lambda module, *_: calls.append(module)),
    ]
    layer = nybble.quantize_model(model, "fp8")[0]
    assert torch.equal(model(x), nybble.linear(x * 4, layer.weight, layer.bias) + 1)
    model(x).sum().backward()
    assert calls == [layer]
    for handle in handles:
        handle.remove()
    assert torch.equal(model(x), nybble.linear(x, layer.weight, layer.bias))


def test_what_a_hook_keeps_on_its_layer_survives():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(3, 64)
    model[0].gain, model[0].after = torch.nn.Parameter(torch.tensor(3.0)), torch.nn.ReLU()
    model[0].register_buffer("shift", torch.tensor(1.0))
    model[0].register_buffer("cache", torch.tensor(2.0), persistent=False)
    model[0].register_forward_hook(lambda m, _, y: m.after(y) * m.gain + m.shift + m.cache)
    layer = nybble.quantize_model(model, "fp8")[0]
    assert torch.equal(model(x), nybble.linear(x, layer.weight, layer.bias).relu() * 3 + 1 + 2)
    assert {name for name in layer.state_dict() if "weight" not in name} == {"bias", "gain", "shift"}


def test_a_layer_whose_forward_was_replaced_stays_dense():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    usual = model[0].forward
    model[0].forward = lambda x: 2 * usual(x)
    assert list(nybble.footprint(nybble.quantize_model(model, "fp8")).packed) == ["1"]


def test_an_offloaded_model_is_refused():
    model = pytest.importorskip("accelerate").cpu_offload(tiny_llama(), torch.device("cpu"))
    with pytest.raises(ValueError, match="is offloaded"):
        nybble.quantize_model(model, "fp8")


def test_accelerates_hooks_survive():
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    model = tiny_experts("mixtral")
    layer = model.model.layers[0]
    for module in (layer.self_attn.o_proj, layer.mlp.experts):
        hooks.add_hook_to_module(module, Doubling())
    nybble.quantize_model(model, "fp8")
    x = torch.randn(3, 128)
    routed = (x, torch.tensor([[0, 1]] * 3), torch.ones(3, 2))
    doubled = layer.self_attn.o_proj(x), layer.mlp.experts(*routed)
    assert torch.equal(doubled[0], 2 * nybble.linear(x, layer.self_attn.o_proj.weight))
    assert torch.equal(doubled[1], 2 * nybble.experts.run_routed(layer.mlp.experts, *routed))


def test_transformers_still_records_hidden_states_and_attentions():
    model, ids = tiny_llama(attn_implementation="eager"), torch.arange(6)[None]
    model(ids, output_hidden_states=True)
    result = nybble.quantize_model(model, "fp8")(ids, output_hidden_states=True, output_attentions=True)
    assert (len(result.hidden_states), len(result.attentions)) == (3, 2)


@pytest.mark.parametrize("build", [tiny_llama, lambda: tiny_experts("mixtral")], ids=["dense", "experts"])
def test_packed_weights_are_counted(build):
    model = build()

    def counts():
        return model.num_parameters(), model.num_parameters(False, True), model.model.num_parameters()

    expected = counts()
    nybble.quantize_model(model, "nvfp4")
    assert counts() == expected
    assert model.num_parameters(only_trainable=True) == sum(each.numel() for each in model.parameters())
    assert model.get_memory_footprint(return_buffers=False) == nybble.footprint(model).nbytes


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.0.mlp"])
def test_a_model_with_a_quantized_part_is_saved_in_a_dialect(part, tmp_path):
    model = tiny_llama()
    nybble.quantize_model(model.get_submodule(part), "nvfp4")
    model.save_pretrained(tmp_path)
    loaded = nybble.from_pretrained(tmp_path)
    assert nybble.footprint(loaded).packed == nybble.footprint(model).packed
    assert torch.equal(logits(loaded), logits(model))


def test_a_part_of_a_quantized_model_is_saved_in_a_dialect(tmp_path):
    inner, ids = nybble.quantize_model(tiny_llama(), "nf4").model, torch.arange(6)[None]
    inner.save_pretrained(tmp_path)
    assert torch.equal(nybble.from_pretrained(tmp_path)(ids).last_hidden_state, inner(ids).last_hidden_state)


@pytest.mark.parametrize("variant", [None, "small"])
def test_what_was_saved_last_is_what_loads(variant, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for shard_size in ("1GB", "100KB", "1GB"):
        model = nybble.quantize_model(tiny_llama(), "fp8")
        model.save_pretrained(tmp_path, max_shard_size=shard_size, variant=variant)
        assert torch.equal(logits(nybble.from_pretrained(tmp_path, variant=variant)), logits(model))
    assert len(list(tmp_path.glob("model*"))) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_model_that_no_dialect_holds_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="mxfp8_e5m2"):
        nybble.quantize_model(tiny_llama(), "mxfp8_e5m2").save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_state_dict_may_have_more_layers_packed_than_the_model():
    saved = nybble.quantize_model(tiny_experts("mixtral"), "nvfp4")
    model = nybble.quantize_model(tiny_experts("mixtral"), "nvfp4", skip=["experts", "q_proj"])
    model = pickle.loads(pickle.dumps(model))
    model.load_state_dict(saved.state_dict())
    assert torch.equal(logits(model), logits(saved))


def test_saving_says_when_transformers_could_not_read_the_result(tmp_path):
    model = tiny_experts("qwen3_moe")
    model.save_pretrained(tmp_path / "dense")
    (note,) = command_support.quantize(tmp_path / "dense", tmp_path / "written", "nvfp4")["notes"]
    with pytest.warns(UserWarning, match=re.escape(note)) as caught:
        nybble.quantize_model(model, "nvfp4").save_pretrained(tmp_path / "saved")
    assert [each.filename for each in caught] == [__file__]


def test_a_state_dict_that_is_given_is_what_is_saved(tmp_path):
    model, other = (nybble.quantize_model(tiny_llama(), "nf4") for _ in range(2))
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert torch.equal(logits(nybble.from_pretrained(tmp_path)), logits(other))


def test_saving_twice_gives_the_same_names(tmp_path):
    model = nybble.quantize_model(tiny_experts("mixtral"), "mxfp4")
    for name in "ab":
        model.save_pretrained(tmp_path / name)
    assert nybble.load(tmp_path / "a").keys() == nybble.load(tmp_path / "b").keys()
    assert_near(logits(nybble.from_pretrained(tmp_path / "b")), logits(model))


def assert_saved_whole(model, folder):
    model.save_pretrained(folder)
    command_support.run("inspect", folder)
    assert torch.equal(logits(nybble.from_pretrained(folder)), logits(model))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_layer_that_is_used_twice_is_saved_under_both_names(format, tmp_path):
    model = nybble.quantize_model(tiny_llama(), format)
    model.model.layers[1].mlp = model.model.layers[0].mlp
    assert_saved_whole(model, tmp_path)


def test_a_compiled_part_is_saved_under_its_own_names(tmp_path):
    model = nybble.quantize_model(tiny_llama(), "fp8")
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    with torch.compiler.set_stance("force_eager"):
        assert_saved_whole(model, tmp_path)


def test_a_deleted_adapter_leaves_no_trace_in_a_checkpoint(tmp_path):
    model = nybble.quantize_model(tiny_llama(), "fp8")
    model.add_adapter(pytest.importorskip("peft").LoraConfig(init_lora_weights=False))
    model.delete_adapter("default")
    assert_saved_whole(model, tmp_path)


def test_the_model_inside_pefts_is_not_saved_without_its_adapters(tmp_path):
    tuned = with_lora(nybble.quantize_model(tiny_llama(), "fp8"))
    with pytest.raises(ValueError, match="has an adapter; save peft's own model"):
        tuned.get_base_model().save_pretrained(tmp_path)


def test_a_dense_model_with_a_quantized_models_config_is_saved_as_dense(tmp_path):
    config = nybble.quantize_model(tiny_llama(), "fp8").config
    assert_saved_whole(transformers.AutoModelForCausalLM.from_config(config).eval(), tmp_path)
    assert config.quantization_config.format == "fp8"


@pytest.mark.parametrize("requantize", [False, True])
@pytest.mark.filterwarnings("ignore:requantizing")
def test_a_merged_model_is_not_saved_beside_its_adapter(requantize, tmp_path):
    tuned = with_lora(nybble.quantize_model(tiny_llama(), "fp8"))
    tuned.save_pretrained(tmp_path)
    before = command_support.contents(tmp_path)
    with pytest.raises(ValueError, match="holds an adapter"):
        nybble.merge_lora(tuned, requantize=requantize).save_pretrained(tmp_path)
    assert command_support.contents(tmp_path) == before


def test_a_merged_models_next_adapter_can_be_saved_again(tmp_path):
    model = nybble.merge_lora(with_lora(nybble.quantize_model(tiny_llama(), "fp8"), size=0), requantize=True)
    model.add_adapter(pytest.importorskip("peft").LoraConfig())
    for _ in range(2):
        model.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["adapter_model.safetensors"]


@pytest.mark.parametrize("requantize", [False, True])
def test_hooks_inside_and_outside_an_adapter_survive_merging(requantize):
    model, x = nybble.quantize_model(tiny_llama(), "fp8"), torch.randn(3, 128)
    attention = model.model.layers[0].self_attn
    plain = attention.v_proj(x)
    attention.v_proj.register_buffer("shift", torch.tensor(1.0))
    handles = [attention.v_proj.register_forward_hook(lambda layer, _, y: y + layer.shift)]
    tuned = with_lora(model, size=0)
    handles.append(attention.v_proj.register_forward_hook(lambda _, __, y: y * 3))
    handles.append(attention.v_proj.register_forward_pre_hook(lambda _, args: (args[0] * 2,)))
    nybble.merge_lora(tuned, requantize=requantize)
    assert_near(attention.v_proj(x), (plain * 2 + 1) * 3)
    for handle in handles:
        handle.remove()
    assert_near(attention.v_proj(x), plain)


def test_functions_that_a_hook_keeps_on_its_layer_survive():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(3, 64)
    model[0].squash, model[0].itself = torch.tanh, types.MethodType(lambda layer: layer, model[0])
    model[0].register_forward_hook(lambda layer, _, y: layer.squash(y))
    layer = nybble.quantize_model(model, "fp8")[0]
    assert torch.equal(model(x), nybble.linear(x, layer.weight, layer.bias).tanh())
    assert layer.itself() is layer
