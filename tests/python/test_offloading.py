"""Models that `device_map` spreads over a GPU, the CPU and the disk."""

import sys
import types

import pytest
import torch

import nybble
from nybble._core import stored
from nybble._models.offload import offload
from support import (
    assert_near,
    assert_same_weight,
    gradients,
    quantized_copy,
    random_weight,
    tiny_experts,
    tiny_llama,
    token_ids,
    with_lora,
)

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

MODELS = {
    "biases": lambda: tiny_llama(attention_bias=True, tie_word_embeddings=True),
    "experts": lambda: tiny_experts("mixtral"),
}


def spread(device, place, tables=None):
    """With half of the layers offloaded."""
    places = dict.fromkeys(("model.layers.0", "model.norm", "model.rotary_emb"), device)
    return (
        places
        | {"model.layers.1": place}
        | dict.fromkeys(("model.embed_tokens", "lm_head"), tables or device)
    )


@torch.no_grad()
def logits_on(device, model):
    return model(token_ids(device)).logits


def is_offloaded(layer):
    weights = [each.weight for each in layer.modules() if isinstance(each, nybble.nn.Linear)]
    return all(isinstance(each, nybble.nn.StoredWeight) and each.device.type == "cpu" for each in weights)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("quantizes", [False, True])
def test_half_of_the_layers_offloaded_give_the_same_tokens(device, family, place, quantizes, tmp_path):
    if device == place:
        pytest.skip("without a GPU, nothing is offloaded to the CPU")
    original = MODELS[family]()
    (original if quantizes else quantized_copy(original)).save_pretrained(tmp_path / "model")
    options = {"quantization_config": nybble.NybbleConfig("nvfp4"), "offload_folder": tmp_path / "offload"}
    whole, model = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map=places, **options)
        for places in (device, spread(device, place))
    )
    (tmp_path / "model/model.safetensors").write_bytes(b"")
    assert [is_offloaded(layer) for layer in model.model.layers] == [False, True]
    torch.testing.assert_close(logits_on(device, model), logits_on(device, whole))
    tokens = [each.generate(token_ids(device), max_new_tokens=6, do_sample=False) for each in (model, whole)]
    assert torch.equal(*tokens)
    assert is_offloaded(model.model.layers[1])
    assert model.get_memory_footprint() <= whole.get_memory_footprint()

    model.save_pretrained(tmp_path / "again")
    again = nybble.from_pretrained(tmp_path / "again", device_map=device)
    torch.testing.assert_close(logits_on(device, again), logits_on(device, whole))


@pytest.mark.parametrize("embeddings", [None, "int8"])
def test_tied_tables_can_be_on_the_disk(device, embeddings, tmp_path):
    whole = quantized_copy(MODELS["biases"](), "fp8", device, embeddings=embeddings)
    whole.save_pretrained(tmp_path / "model")
    places = spread(device, "disk", "disk")
    model = nybble.from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload")
    torch.testing.assert_close(logits_on(device, model), logits_on(device, whole))


ADAPTERS = {
    "biases": {
        "target_modules": ["q_proj", "lm_head"],
        "bias": "lora_only",
        "modules_to_save": ["input_layernorm"],
    },
    "experts": {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"], "use_rslora": True},
}


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_pefts_classes_adapt_and_train_the_offloaded_layers(enabled, device, family, place, tmp_path):
    peft = pytest.importorskip("peft")
    if device == place:
        pytest.skip("without a GPU, nothing is offloaded to the CPU")
    quantized_copy(MODELS[family]()).save_pretrained(tmp_path / "model")
    options = {"device_map": spread(device, place, place), "offload_folder": tmp_path / "offload"}

    def base(**changes):
        return nybble.from_pretrained(tmp_path / "model", **options | changes)

    tuned, fresh = (with_lora(each, **ADAPTERS[family]) for each in (base(device_map=device), base()))
    expected, found = gradients(tuned, device), gradients(fresh, device)
    assert_near(*(torch.cat([x[name].flatten() for name in x if "lora_" in name]) for x in (found, expected)))

    for name, value in tuned.named_parameters():
        if value.requires_grad and "lora_" not in name:
            value.data += torch.randn_like(value) / 8
    tuned.eval().save_pretrained(adapter := str(tmp_path / "adapter"))
    fresh.load_adapter(adapter, "default")
    for model in (
        fresh.eval(),
        peft.AutoPeftModel.from_pretrained(adapter, **options),
        peft.PeftModel.from_pretrained(base(), adapter, low_cpu_mem_usage=family == "experts"),
    ):
        assert_near(logits_on(device, model), logits_on(device, tuned))
        assert is_offloaded(model.get_base_model().model.layers[1])


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_transformers_loads_an_adapter_into_the_offloaded_layers(device, place, tmp_path):
    quantized_copy(tiny_llama()).save_pretrained(tmp_path / "model")
    tuned = with_lora(nybble.from_pretrained(tmp_path / "model", device_map=device))
    tuned.save_pretrained(tmp_path / "adapter")
    options = {"device_map": spread(device, place), "offload_folder": tmp_path / "offload"}
    beside = nybble.from_pretrained(tmp_path / "model", **options)
    beside.load_adapter(str(tmp_path / "adapter"))
    for model in (beside, nybble.from_pretrained(tmp_path / "adapter", **options)):
        assert_near(logits_on(device, model), logits_on(device, tuned))


@pytest.mark.parametrize("platform", [sys.platform, "win32"])
def test_a_weight_on_the_disk_can_be_overwritten_and_leaves_no_file(platform, tmp_path, monkeypatch):
    first, second = random_weight(8, 64), random_weight(8, 64)
    monkeypatch.setattr(stored, "sys", types.SimpleNamespace(platform=platform))
    weight = stored.store(first, tmp_path)
    assert_same_weight(weight, first)
    weight.overwrite(second)
    assert_same_weight(weight, second)
    del weight
    assert not list(tmp_path.iterdir())


def test_a_map_is_worked_out_from_the_packed_sizes(tmp_path):
    model = quantized_copy(tiny_experts("mixtral"))
    model.save_pretrained(tmp_path / "model")

    def places(share):
        room = {"cpu": int(share * model.get_memory_footprint())}
        options = {"device_map": "auto", "max_memory": room, "offload_folder": tmp_path / "offload"}
        loaded = nybble.from_pretrained(tmp_path / "model", **options)
        torch.testing.assert_close(logits_on("cpu", loaded), logits_on("cpu", model))
        return set(getattr(loaded, "hf_device_map", {"": "cpu"}).values())

    assert places(1.5) == {"cpu"}
    assert places(0.8) == {"cpu", "disk"}


def test_accelerate_streams_every_layer_as_diffusers_has_it_do(device):
    whole, model = (quantized_copy(tiny_llama(attention_bias=True), device=device) for _ in range(2))
    model.load_state_dict(whole.state_dict())
    offload(model)
    accelerate.cpu_offload(model.cpu(), torch.device(device))
    torch.testing.assert_close(logits_on(device, model), logits_on(device, whole))
    assert is_offloaded(model)


@pytest.fixture
def pair(tmp_path):
    """A model, and a copy of it with a layer on the disk."""
    whole = quantized_copy(tiny_llama(), "nf4")
    whole.save_pretrained(tmp_path / "model")
    options = {"device_map": spread("cpu", "disk"), "offload_folder": tmp_path / "offload"}
    return whole, nybble.from_pretrained(tmp_path / "model", **options)


def test_an_adapter_is_not_merged_into_an_offloaded_layer(pair):
    with pytest.raises(ValueError, match="offloaded layer"):
        nybble.merge_lora(with_lora(pair[1], target_modules=["q_proj"]))


def test_an_offloaded_layer_loads_a_state_dict_and_stays_offloaded(pair):
    source, layer = pair[0].model.layers[0].mlp, pair[1].model.layers[1].mlp
    layer.load_state_dict(source.state_dict())
    assert is_offloaded(layer)
    assert_same_weight(layer.up_proj.weight, source.up_proj.weight)


def test_what_offloading_cannot_do_is_refused(pair, tmp_path):
    with pytest.raises(ValueError, match="is offloaded"):
        pair[1].dequantize()
    with pytest.raises(ValueError, match="`offload_folder`"):
        nybble.from_pretrained(tmp_path / "model", device_map=spread("cpu", "disk"))
