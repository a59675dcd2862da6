"""load, from_pretrained, quantizing while loading, and save_pretrained."""

import copy
import importlib
import json

import pytest
import torch

import command_support
import nybble
from support import (
    RECIPES,
    TINY,
    assert_near,
    assert_same_weight,
    dense_twin,
    every_recipe,
    logits,
    tiny_experts,
    tiny_llama,
)

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
AutoModel = transformers.AutoModelForCausalLM

SAMPLES = ["llama-bnb-nf4", "llama-ct-nvfp4", "llama-modelopt-nvfp4"]


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def edit(folder, change):
    tensors = safetensors.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_same_layers(a, b):
    assert nybble.footprint(a).packed.keys() == nybble.footprint(b).packed.keys() != set()
    for name in nybble.footprint(a).packed:
        assert_same_weight(a.get_submodule(name).weight, b.get_submodule(name).weight)


@pytest.mark.filterwarnings("ignore:.*calibrated")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_peers_checkpoint_gives_its_logits(device, vectors, name):
    expected = safetensors.load_file(vectors / "checkpoints" / f"{name}.expected.safetensors")
    model = nybble.from_pretrained(vectors / "checkpoints" / name, dtype=torch.float32, device_map=device)
    assert len(nybble.footprint(model).packed) == 14
    for path in nybble.footprint(model).packed:
        assert torch.equal(
            nybble.dequantize(model.get_submodule(path).weight).cpu(), expected[f"{path}.weight"]
        )
    # The expected logits come from weights rounded to bfloat16, and nybble's are not rounded.
    actual = model(expected["input_ids"][None].to(device)).logits[0].cpu()
    assert_near(actual, expected["logits"], torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("name", ["llama-modelopt-nvfp4", "llama-modelopt-fp8"])
def test_a_checkpoint_with_activation_scales_says_so_once(vectors, name):
    with pytest.warns(UserWarning, match="leaves them in the model's type") as caught:
        model, info = nybble.from_pretrained(vectors / "checkpoints" / name, output_loading_info=True)
    assert len(caught) == 1
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    assert logits(model).dtype == torch.bfloat16


def test_w4a4_in_compressed_tensors_says_so_once_and_leaves_activations_alone(tmp_path):
    def calibrate(tensors):
        for name in [name for name in tensors if name.endswith("weight_global_scale")]:
            tensors[name.replace("weight_global", "input_global")] = torch.tensor([100.0])

    folder = saved(nybble.quantize_model(tiny_llama(), "nvfp4"), tmp_path)
    expected = logits(nybble.from_pretrained(folder))
    edit(folder, calibrate)
    with pytest.warns(UserWarning, match="leaves them in the model's type") as caught:
        actual = logits(nybble.from_pretrained(folder))
    assert len(caught) == 1
    assert torch.equal(actual, expected)


@pytest.mark.filterwarnings("ignore:.*calibrated")
def test_transformers_alone_does_not_misread_a_foreign_checkpoint(vectors):
    folder = vectors / "checkpoints/llama-modelopt-fp8"
    model = AutoModel.from_pretrained(folder, quantization_config=nybble.NybbleConfig())
    assert_same_layers(model, nybble.from_pretrained(folder))
    with pytest.raises(ValueError, match="is already fp8"):
        AutoModel.from_pretrained(folder, quantization_config=nybble.NybbleConfig("nvfp4"))


def test_load_gives_views_that_leave_the_file_alone(tmp_path):
    model = nybble.quantize_model(tiny_llama(), "nf4", double_quant=True)
    values = nybble.load(saved(model, tmp_path))
    assert_same_weight(values["model.layers.1.mlp.up_proj.weight"], model.model.layers[1].mlp.up_proj.weight)
    other = nybble.quantize_model(tiny_llama(), "fp8")
    other.load_state_dict(values)
    assert torch.equal(logits(other), logits(model))
    values["lm_head.weight"].zero_()
    assert torch.equal(nybble.load(str(tmp_path))["lm_head.weight"], model.lm_head.weight)
    with pytest.raises(RuntimeError, match="absent"):
        nybble.load(tmp_path / "absent")


@every_recipe
def test_quantizing_while_loading_equals_quantizing_afterwards(device, recipe, tmp_path):
    original = tiny_llama(attention_bias=True, tie_word_embeddings=True)
    config = nybble.NybbleConfig(**recipe, skip="o_proj")
    model = AutoModel.from_pretrained(
        saved(original, tmp_path), quantization_config=config, device_map=device
    )
    expected = nybble.quantize_model(original.to(device), **recipe, skip="o_proj")
    assert_same_layers(model, expected)
    assert torch.equal(logits(model), logits(expected))


@every_recipe
def test_a_saved_model_loads_again(device, recipe, tmp_path):
    model = nybble.quantize_model(tiny_llama(tie_word_embeddings=True).to(device), **recipe)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    method = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"]
    assert method == ("bitsandbytes" if recipe["format"] in ("nf4", "fp4") else "compressed-tensors")
    loaded = nybble.from_pretrained(tmp_path, device_map=device)
    assert (loaded.name_or_path, loaded.generation_config.max_new_tokens) == (str(tmp_path), 7)
    assert_near(logits(loaded), logits(model))
    # Over the very files that it was read from.
    expected = logits(loaded)
    assert_same_layers(nybble.from_pretrained(saved(loaded, tmp_path)), loaded)
    assert torch.equal(logits(loaded), expected)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "fp8", "nf4-nested"])
def test_the_dialects_own_reader_loads_what_is_saved(name, tmp_path):
    pytest.importorskip("bitsandbytes" if "nf4" in name else "compressed_tensors")
    model = nybble.quantize_model(tiny_llama().bfloat16(), **RECIPES[name])
    theirs = AutoModel.from_pretrained(saved(model, tmp_path), device_map="cpu")
    assert_near(logits(theirs), logits(model), 4 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "nvfp4"),
        ("mixtral", "nf4"),
        ("qwen3_moe", "nf4-nested"),
        ("qwen3_moe", "fp8-tensor"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_experts_are_saved_and_loaded_packed(device, family, name, tmp_path):
    original = tiny_experts(family)
    config = nybble.NybbleConfig(**RECIPES[name], skip="self_attn" if family == "gpt_oss" else ())
    model = nybble.from_pretrained(
        saved(original, tmp_path / "dense"), quantization_config=config, device_map=device
    )
    twin = dense_twin(original, model)
    twin.set_experts_implementation("eager")
    assert_near(logits(model), logits(twin))
    for _ in range(2):
        loaded = nybble.from_pretrained(saved(model, tmp_path / "packed"), device_map=device)
        assert nybble.load(tmp_path / "packed").keys() == nybble.load(tmp_path / "dense").keys()
        assert all(parameter.ndim < 3 for parameter in loaded.parameters())
        assert_near(logits(loaded), logits(model))


def tiny_qwen3_vl():
    text = TINY | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text,
        vision_config=vision | {"deepstack_visual_indexes": [], "num_position_embeddings": 4},
    )
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


@pytest.mark.parametrize("format", ["nvfp4", "nf4", "fp8"])
@pytest.mark.parametrize("build", [lambda: tiny_experts("llama4_text"), tiny_qwen3_vl], ids=["llama4", "vl"])
def test_experts_that_are_stored_apart_only_when_quantized(device, build, format, tmp_path):
    original, packed = build().eval(), tmp_path / "packed"
    command_support.quantize(saved(original, tmp_path / "dense"), packed, format, "--skip", "layers.0")
    model = nybble.from_pretrained(packed, device_map=device)
    assert sum(".experts." in name for name in nybble.footprint(model).packed) == 2
    stored = nybble.load(packed)
    name = next(name for name in stored if name.endswith("experts.2.up_proj.weight"))
    stack = model.get_submodule(name.replace("2.up_proj.weight", "gate_up_proj")).weight
    assert torch.equal(nybble.dequantize(stack)[2].chunk(2)[1].cpu(), nybble.dequantize(stored[name]))
    twin = dense_twin(original, model)
    twin.set_experts_implementation("eager")
    assert_near(logits(model), logits(twin))
    again = saved(model, tmp_path / "again")
    assert nybble.load(again).keys() == stored.keys()
    assert_near(logits(nybble.from_pretrained(again, device_map=device)), logits(model))


@pytest.mark.parametrize("family", ["aria_text", "ergo", "minimax_m3_vl_text", "param2moe"])
def test_layers_that_checkpoints_rename_transpose_or_fuse_are_saved_and_loaded(family, tmp_path):
    model = nybble.quantize_model(tiny_experts(family), "mxfp8")
    assert_near(logits(nybble.from_pretrained(saved(model, tmp_path / "packed"))), logits(model))


def tiny_stacked_experts(family):
    model = tiny_experts(family)
    if not hasattr(model.model.layers[1].mlp.experts, "down_proj"):
        pytest.skip(f"in this transformers, the experts of {family} lack the common interface")
    return model


@pytest.mark.parametrize("family", ["aria_text", "ergo"])
def test_the_command_decodes_saved_experts_as_the_model_holds_them(family, tmp_path):
    model = nybble.quantize_model(tiny_stacked_experts(family), "mxfp8")
    command_support.run("convert", saved(model, tmp_path / "packed"), tmp_path / "dense", "--to", "bfloat16")
    decoded, name = nybble.from_pretrained(tmp_path / "dense"), "model.layers.1.mlp.experts.down_proj"
    expected = nybble.dequantize(model.get_submodule(name).weight)
    assert torch.equal(decoded.get_parameter(name).bfloat16().mT, expected)


def test_the_command_quantizes_arias_experts_along_their_inputs(tmp_path):
    original = tiny_stacked_experts("aria_text")
    command_support.quantize(saved(original, tmp_path / "dense"), tmp_path / "packed", "mxfp8")
    model = nybble.from_pretrained(tmp_path / "packed")
    assert sum(".experts." in name for name in nybble.footprint(model).packed) == 4
    for name, values in dense_twin(original, model).named_parameters():
        assert command_support.relative_error(values, original.get_parameter(name)) < 0.05


def with_a_new_step(model_class):
    class OwnExperts(model_class):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[1].mlp.experts.has_new_step = True

    mappings = importlib.import_module("transformers.conversion_mapping")
    usual = mappings.get_checkpoint_conversion_mapping(model_class.config_class.model_type) or []
    mappings.register_checkpoint_conversion_mapping("OwnExperts", usual, overwrite=True)
    return OwnExperts


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_that_cannot_run_packed_are_decoded(family, tmp_path):
    model = nybble.quantize_model(tiny_experts(family), "mxfp4")
    with pytest.warns(UserWarning, match="layers.1.mlp.experts.* is dequantized"):
        loaded = nybble.from_pretrained(saved(model, tmp_path), model_class=with_a_new_step(type(model)))
    loaded.set_experts_implementation("eager")
    assert_near(logits(loaded), logits(model))


def test_square_experts_that_cannot_run_are_refused_with_a_way_out(tmp_path):
    model = nybble.quantize_model(tiny_experts("ergo"), "mxfp4")
    packed, model_class = saved(model, tmp_path / "packed"), with_a_new_step(type(model))
    with pytest.raises(ValueError, match=r"cannot run ErgoExperts.*convert --to bfloat16"):
        nybble.from_pretrained(packed, model_class=model_class)
    command_support.run("convert", packed, tmp_path / "decoded", "--to", "bfloat16")
    assert logits(nybble.from_pretrained(tmp_path / "decoded", model_class=model_class)).isfinite().all()


def test_experts_stored_apart_keep_their_own_global_scales(tmp_path):
    original = tiny_experts("mixtral")
    folder = saved(nybble.quantize_model(copy.deepcopy(original), "nvfp4"), tmp_path)
    before = nybble.dequantize(nybble.from_pretrained(folder).model.layers[0].mlp.experts.gate_up_proj.weight)
    edit(folder, lambda t: t["model.layers.0.block_sparse_moe.experts.2.w3.weight_global_scale"].div_(2))
    after = nybble.dequantize(nybble.from_pretrained(folder).model.layers[0].mlp.experts.gate_up_proj.weight)
    before[2, 256:] *= 2
    assert torch.equal(after, before)


def test_gpt2s_transposed_layers(tmp_path):
    config = transformers.GPT2Config(vocab_size=256, n_embd=64, n_layer=1, n_head=2)
    original = transformers.GPT2LMHeadModel(config).eval()
    model = AutoModel.from_pretrained(
        saved(original, tmp_path / "a"), quantization_config=nybble.NybbleConfig("nf4")
    )
    assert len(nybble.footprint(model).packed) == 4
    assert_near(logits(model), logits(dense_twin(original, model)))
    assert torch.equal(logits(nybble.from_pretrained(saved(model, tmp_path / "b"))), logits(model))


def test_another_head_on_a_packed_model(tmp_path):
    folder = saved(nybble.quantize_model(tiny_llama(), "nvfp4"), tmp_path)
    model = nybble.from_pretrained(
        folder, model_class=transformers.AutoModelForSequenceClassification, num_labels=3
    )
    assert len(nybble.footprint(model).packed) == 14
    assert model(torch.tensor([[1, 2]])).logits.shape == (1, 3)


SCALE = "model.layers.1.mlp.up_proj.weight_scale"
DAMAGE = {
    "absent scale": (SCALE, lambda t: t.pop(SCALE)),
    "short scale": (SCALE, lambda t: t.update({SCALE: t[SCALE][1:].clone()})),
    "short norm": ("model.norm.weight", lambda t: t.update({"model.norm.weight": torch.ones(1)})),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_refused_by_name(damage, tmp_path):
    name, change = DAMAGE[damage]
    edit(saved(nybble.quantize_model(tiny_llama(), "nvfp4"), tmp_path), change)
    with pytest.raises((RuntimeError, ValueError), match=name):
        nybble.from_pretrained(tmp_path)


def test_weights_that_do_not_fit_the_config_are_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"mlp.down_proj.weight has shape \[128, 256\]"):
        nybble.from_pretrained(
            saved(nybble.quantize_model(tiny_llama(), "nvfp4"), tmp_path), intermediate_size=64
        )


def test_a_nan_met_while_loading_is_named(tmp_path):
    edit(saved(tiny_llama(), tmp_path), lambda t: t["model.layers.1.mlp.up_proj.weight"][0].fill_(torch.nan))
    with pytest.raises(ValueError, match=r"layers.1.mlp.up_proj.weight holds NaN"):
        AutoModel.from_pretrained(tmp_path, quantization_config=nybble.NybbleConfig())


def test_a_path_that_is_no_folder_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        nybble.from_pretrained(tmp_path / "absent")


def test_layers_that_find_no_place_are_refused(tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if "up_proj" in name]:
            tensors[name.replace("up_proj", "w3")] = tensors.pop(name)

    edit(saved(nybble.quantize_model(tiny_llama(), "nvfp4"), tmp_path), rename)
    with pytest.raises(ValueError, match=r"no place for model\.layers\.0\.mlp\.w3"):
        nybble.from_pretrained(tmp_path)


def test_loading_never_holds_the_dense_model(cuda, tmp_path):
    original = tiny_llama(num_hidden_layers=16).bfloat16()
    folder = saved(original, tmp_path / "dense")
    for config in (nybble.NybbleConfig("nvfp4"), None):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model = nybble.from_pretrained(folder, quantization_config=config, device_map=cuda)
        assert torch.cuda.max_memory_allocated() - before < nybble.footprint(original).nbytes / 2
        folder = saved(model, tmp_path / "packed")
