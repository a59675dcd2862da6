"""diffusers' models and pipelines, against their dequantized twins."""

import copy
import functools
import pickle
import re

import pytest
import torch

import nybble
from command_support import quantize, report
from support import assert_near, dense_twin
from test_enable import peak_of
from test_foreign_dialects import comfy_int8, comfy_mxfp8, comfy_nvfp4

diffusers = pytest.importorskip("diffusers")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

FLUX = {
    "in_channels": 16,
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 32,
    "num_attention_heads": 2,
    "joint_attention_dim": 64,
    "pooled_projection_dim": 64,
    "axes_dims_rope": (8, 12, 12),
}
WAN = {
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "in_channels": 4,
    "out_channels": 4,
    "text_dim": 64,
    "freq_dim": 64,
    "ffn_dim": 128,
    "num_layers": 2,
}


def flux():
    return diffusers.FluxTransformer2DModel(**FLUX).eval()


def wan():
    return diffusers.WanTransformer3DModel(**WAN).eval()


every_family = pytest.mark.parametrize("build", [flux, wan])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


@torch.no_grad()
def denoise(model, device="cpu"):
    inputs = {"encoder_hidden_states": noise(1, 3, 64), "timestep": torch.tensor([0.5])}
    if isinstance(model, diffusers.WanTransformer3DModel):
        inputs["hidden_states"] = noise(1, 4, 2, 4, 4)
    else:
        inputs |= {"hidden_states": noise(1, 4, 16), "pooled_projections": noise(1, 64)}
        inputs |= {"img_ids": noise(4, 3), "txt_ids": noise(3, 3)}
    return model(**{name: x.to(device, model.dtype) for name, x in inputs.items()}).sample.cpu()


def flux_pipeline(transformer):
    others = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), transformer=transformer, **others
    )


def load_pipeline(folder, **options):
    absent = {name: None for name, value in flux_pipeline(None).components.items() if value is None}
    del absent["transformer"]
    return diffusers.FluxPipeline.from_pretrained(folder, **absent, **options)


def paint(pipeline, device="cpu"):
    prompt = {"prompt_embeds": noise(1, 3, 64).to(device), "pooled_prompt_embeds": noise(1, 64).to(device)}
    settings = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "latent"}
    return pipeline(**prompt, **settings, latents=noise(1, 4, 16)).images.cpu()


def packed_names(model):
    return list(nybble.footprint(model).packed)


@every_family
@pytest.mark.parametrize("format", ["nvfp4", "nf4", "fp8", "int4"])
def test_quantizing_while_loading_then_saving_and_loading(enabled, build, format, tmp_path):
    original = build()
    original.save_pretrained(tmp_path / "dense", max_shard_size="200KB")
    kind = type(original)
    model = kind.from_pretrained(tmp_path / "dense", quantization_config=nybble.NybbleConfig(format))
    assert len(packed_names(model)) >= 20
    assert_near(denoise(model), denoise(dense_twin(original, model)))
    assert torch.equal(denoise(model), denoise(nybble.quantize_model(copy.deepcopy(original), format)))
    assert model.num_parameters() == original.num_parameters()
    assert model.get_memory_footprint() > sum(nybble.footprint(model).packed.values())

    model.save_pretrained(tmp_path / "packed", max_shard_size="100KB" if format == "nvfp4" else "1GB")
    loaded = diffusers.AutoModel.from_pretrained(str(tmp_path / "packed"))
    for file in (tmp_path / "packed").glob("*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))
    assert packed_names(loaded) == packed_names(model)
    assert_near(denoise(loaded), denoise(model))


def test_a_quantized_folder_never_loads_as_noise(tmp_path):
    model = nybble.quantize_model(flux(), "nvfp4")
    model.save_pretrained(tmp_path, variant="small")
    flux().save_pretrained(tmp_path / "dense")
    (tmp_path / "dense/diffusion_pytorch_model.safetensors").rename(
        tmp_path / diffusers.utils.SAFETENSORS_WEIGHTS_NAME
    )
    load = diffusers.FluxTransformer2DModel.from_pretrained
    with pytest.raises(ValueError, match="compressed-tensors"):
        load(tmp_path, variant="small")
    with pytest.raises(ValueError, match="is already nvfp4"):
        load(tmp_path, variant="small", quantization_config=nybble.NybbleConfig("fp8"))
    loaded = load(tmp_path, variant="small", quantization_config=nybble.NybbleConfig())
    assert torch.equal(denoise(pickle.loads(pickle.dumps(loaded))), denoise(model))


@pytest.mark.parametrize("shard_size", ["100KB", "1GB"])
def test_loading_makes_no_symbolic_link(enabled, shard_size, tmp_path, monkeypatch):
    """Windows lets only some users make one."""
    model = nybble.quantize_model(flux(), "nvfp4")
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    nybble.quantize_model(flux(), "nvfp4").save_pretrained(tmp_path, variant="other")
    monkeypatch.delattr("pathlib.Path.symlink_to")
    assert torch.equal(denoise(type(model).from_pretrained(tmp_path)), denoise(model))


def test_shards_are_read_as_diffusers_chose_despite_a_single_file_beside_them(enabled, tmp_path):
    model, name = nybble.quantize_model(flux(), "nvfp4"), diffusers.utils.SAFETENSORS_WEIGHTS_NAME
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    nybble.quantize_model(flux(), "nvfp4").save_pretrained(tmp_path / "older")
    (tmp_path / "older" / name).rename(tmp_path / name)
    assert torch.equal(denoise(type(model).from_pretrained(tmp_path)), denoise(model))


def test_layers_that_were_saved_as_state_dicts_open(tmp_path):
    model = nybble.quantize_model(flux(), "nvfp4")
    model.save_config(tmp_path)
    safetensors.save_file(model.state_dict(), tmp_path / diffusers.utils.SAFETENSORS_WEIGHTS_NAME)
    with pytest.raises(ValueError, match="NybbleConfig"):
        type(model).from_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=nybble.NybbleConfig())
    assert torch.equal(denoise(loaded), denoise(model))


def test_the_type_is_that_of_a_dense_load(enabled, tmp_path):
    original = wan()
    original.save_pretrained(tmp_path / "dense")
    nybble.quantize_model(original, "mxfp4").save_pretrained(tmp_path / "packed")
    dense, packed = (
        type(original).from_pretrained(tmp_path / name, torch_dtype=torch.bfloat16)
        for name in ("dense", "packed")
    )
    types = {name: value.dtype for name, value in packed.named_parameters()}
    assert types == {name: dense.get_parameter(name).dtype for name in types}
    assert denoise(packed).dtype == torch.bfloat16


def test_a_single_file_is_quantized_as_it_loads(tmp_path):
    original = flux()
    original.save_pretrained(tmp_path)
    file, config = tmp_path / diffusers.utils.SAFETENSORS_WEIGHTS_NAME, nybble.NybbleConfig("fp8")
    model = type(original).from_single_file(str(file), config=str(tmp_path), quantization_config=config)
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert torch.equal(denoise(model), denoise(nybble.quantize_model(original, "fp8")))
    model.save_pretrained(tmp_path)


@pytest.mark.parametrize("is_single", [False, True])
@pytest.mark.first
def test_loading_takes_no_more_memory_than_the_model_and_a_block(is_single, tmp_path):
    def load(name):
        kind, folder = diffusers.WanTransformer3DModel, tmp_path / name
        options = {"quantization_config": nybble.NybbleConfig("fp8"), "torch_dtype": torch.bfloat16}
        if not is_single:
            return kind.from_pretrained(folder, **options)
        file = folder / diffusers.utils.SAFETENSORS_WEIGHTS_NAME
        return kind.from_single_file(str(file), config=str(folder), **options)

    wan().save_pretrained(tmp_path / "small")
    load("small").save_pretrained(tmp_path / "small")
    load("small")  # By now, whatever loading needs has been imported.
    with torch.device("meta"):
        sizes = {"num_attention_heads": 24, "ffn_dim": 2048, "num_layers": 3}
        model = diffusers.WanTransformer3DModel(**WAN | sizes).bfloat16()
    for parameter in model.to_empty(device="cpu").requires_grad_(False).parameters():
        parameter.fill_(1)
    model.save_pretrained(tmp_path / "dense")
    block = nybble.footprint(model.blocks[0]).nbytes
    for name in ("dense", "packed"):
        model, peak = peak_of(functools.partial(load, name))
        assert peak < nybble.footprint(model).nbytes + block
        model.save_pretrained(tmp_path / "packed")


@pytest.mark.parametrize(("format", "dialect"), [("fp8", None), ("nf4", None), ("int4", "gptq")])
def test_codes_that_no_config_declares_are_not_taken_for_values(format, dialect, tmp_path):
    model = nybble.quantize_model(flux(), format)
    model.save_pretrained(tmp_path, dialect=dialect)
    flux().save_config(tmp_path)
    with pytest.raises(ValueError, match="NybbleConfig"):
        type(model).from_pretrained(tmp_path)
    file = str(tmp_path / diffusers.utils.SAFETENSORS_WEIGHTS_NAME)
    load = functools.partial(type(model).from_single_file, file, config=str(tmp_path))
    with pytest.raises(ValueError, match="already quantized"):
        load()
    if dialect == "gptq":
        with pytest.raises(RuntimeError, match="config"):
            load(quantization_config=nybble.NybbleConfig())
    else:
        assert torch.equal(denoise(load(quantization_config=nybble.NybbleConfig())), denoise(model))


def flux2():
    sizes = {name: FLUX[name] for name in FLUX if name != "pooled_projection_dim"}
    return diffusers.Flux2Transformer2DModel(**sizes | {"axes_dims_rope": (8, 8, 8, 8)}).eval()


def in_comfyuis_names(model):
    """Some of them. diffusers cuts up Flux's qkv, and swaps the halves of its last modulation."""
    state = model.state_dict()
    if isinstance(model, diffusers.WanTransformer3DModel):
        return {f"model.diffusion_model.{name.replace('norm2', 'norm3')}": x for name, x in state.items()}
    state = {re.sub(r"(stream_modulation\w*)\.linear", r"\1.lin", name): x for name, x in state.items()}
    pieces = [state.pop(f"transformer_blocks.0.attn.to_{name}.weight") for name in "qkv"]
    state["double_blocks.0.img_attn.qkv.weight"] = torch.cat(pieces)
    state["final_layer.adaLN_modulation.1.weight"] = state.pop("norm_out.linear.weight")
    return state


def scaled_fp8(n, k):
    q = torch.randn(n, k).to(torch.float8_e4m3fn)
    return {"weight": q, "scale_weight": torch.tensor(1 / 16)}, q.float() / 16, None


@pytest.mark.parametrize(
    ("build", "layout"), [(flux2, comfy_nvfp4), (flux2, scaled_fp8), (wan, comfy_mxfp8), (wan, comfy_int8)]
)
def test_comfyuis_single_files_run_packed(enabled, device, build, layout, tmp_path, monkeypatch):
    original = build()
    original.save_config(tmp_path)
    dense = in_comfyuis_names(original)
    stored, layers = dict(dense), [name for name, x in dense.items() if x.ndim == 2 and x.shape[1] >= 64]
    for name in layers:
        parts, dense[name], _ = layout(*dense[name].shape)
        stored |= {name.removesuffix("weight") + part: x for part, x in parts.items()}

    def load(state, **options):
        safetensors.save_file(state, file := tmp_path / "single.safetensors")
        with monkeypatch.context() as patch:
            patch.delattr(nybble._native, "unpack")  # That would be a second copy of the model.
            model = type(original).from_single_file(str(file), config=str(tmp_path), device=device, **options)
        file.unlink()
        return model

    model, twin = load(stored, torch_dtype=torch.bfloat16), load(dense, torch_dtype=torch.bfloat16)
    assert len(packed_names(model)) == len(layers) + 2 * (build is flux2)
    skipping = load(stored, torch_dtype=torch.bfloat16, quantization_config=nybble.NybbleConfig(skip="attn*"))
    assert 0 < len(packed_names(skipping)) < len(layers)
    for each in (model, skipping):
        torch.testing.assert_close(each.dequantize().state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_single_file_of_plain_8_bit_floats_is_quantized_as_it_loads(tmp_path):
    original = flux().to(torch.float8_e4m3fn)
    original.save_pretrained(tmp_path)
    file, config = tmp_path / diffusers.utils.SAFETENSORS_WEIGHTS_NAME, nybble.NybbleConfig("fp8")
    options = {"config": str(tmp_path), "quantization_config": config, "torch_dtype": torch.bfloat16}
    model = type(original).from_single_file(str(file), **options)
    assert torch.equal(denoise(model), denoise(nybble.quantize_model(original.bfloat16(), "fp8")))


def test_older_names_of_attention_are_quantized_as_they_load(tmp_path):
    original = diffusers.AutoencoderKL(block_out_channels=(64,)).eval()
    original.save_config(tmp_path)
    state = {name.replace("to_q", "query"): x for name, x in original.state_dict().items()}
    safetensors.save_file(state, tmp_path / diffusers.utils.SAFETENSORS_WEIGHTS_NAME)
    model = type(original).from_pretrained(tmp_path, quantization_config=nybble.NybbleConfig("int8"))
    image = noise(1, 3, 4, 4)
    assert torch.equal(model(image).sample, nybble.quantize_model(original, "int8")(image).sample)


def test_skip_decodes_layers_of_a_quantized_checkpoint(tmp_path):
    model = nybble.quantize_model(wan(), "nvfp4")
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=nybble.NybbleConfig(skip="blocks.0"))
    assert packed_names(loaded) == [name for name in packed_names(model) if name.startswith("blocks.1")]
    assert_near(denoise(loaded), denoise(model))


def test_shards_replace_an_older_single_file(tmp_path):
    flux().save_pretrained(tmp_path)
    nybble.quantize_model(flux(), "nvfp4").save_pretrained(tmp_path, max_shard_size="100KB")
    assert any(isinstance(value, nybble.QuantizedTensor) for value in nybble.load(tmp_path).values())


def test_dequantize_gives_a_plain_model(tmp_path):
    model = nybble.quantize_model(flux(), "nf4")
    expected = denoise(model)
    model.dequantize().save_pretrained(tmp_path)
    assert not packed_names(model)
    assert_near(denoise(type(model).from_pretrained(tmp_path)), expected)


def test_a_pipeline_is_quantized_saved_and_loaded(enabled, tmp_path):
    original = flux()
    flux_pipeline(original).save_pretrained(tmp_path / "dense")
    config = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": nybble.NybbleConfig("nvfp4")})
    load_pipeline(tmp_path / "dense", quantization_config=config).save_pretrained(tmp_path / "packed")
    pipeline = load_pipeline(tmp_path / "packed")
    assert_near(paint(pipeline), paint(flux_pipeline(dense_twin(original, pipeline.transformer))))
    assert packed_names(pipeline.transformer)


@every_family
def test_the_command_gives_the_same_model(enabled, build, tmp_path):
    original = build()
    original.save_pretrained(tmp_path / "dense")
    quantize(tmp_path / "dense", tmp_path / "packed")
    model = type(original).from_pretrained(tmp_path / "packed")
    assert packed_names(model) == packed_names(nybble.quantize_model(original, "nvfp4"))
    assert torch.equal(denoise(model), denoise(original))


def adapter_for(model):
    model = copy.deepcopy(model)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    return {f"transformer.{name}": x for name, x in peft.get_peft_model_state_dict(model).items()}


@every_family
def test_lora(build):
    original = build()
    model = nybble.quantize_model(copy.deepcopy(original), "nvfp4")
    twin, adapter, before = dense_twin(original, model), adapter_for(original), denoise(model)
    for each in (model, twin):
        if build is flux:
            pipeline = flux_pipeline(each)
        else:
            pipeline = diffusers.WanPipeline(
                tokenizer=None, text_encoder=None, vae=None, scheduler=None, transformer=each
            )
        pipeline.load_lora_weights(dict(adapter))
    assert_near(denoise(model), denoise(twin))
    assert not torch.allclose(denoise(model), before, atol=1e-3)
    assert len(packed_names(model)) >= 20
    model.unload_lora()
    assert torch.equal(denoise(model), before)


def test_an_adapter_is_saved_and_its_pipeline_reused(tmp_path):
    flux().save_pretrained(tmp_path)
    model = diffusers.FluxTransformer2DModel.from_pretrained(
        tmp_path, quantization_config=nybble.NybbleConfig()
    )
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q"], init_lora_weights=False))
    expected = denoise(model)
    model.save_lora_adapter(tmp_path / "adapter")
    model.unload_lora()
    model.load_lora_adapter(str(tmp_path / "adapter"), prefix=None, use_safetensors=True)
    assert torch.equal(
        denoise(diffusers.FluxImg2ImgPipeline.from_pipe(flux_pipeline(model)).transformer), expected
    )


@pytest.mark.parametrize("targets", [["to_q", "to_k", "to_v"], "all-linear"])
def test_a_fused_adapter_is_saved_in_the_weights(enabled, targets, tmp_path):
    model = nybble.quantize_model(flux(), "nvfp4")
    model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    expected = denoise(model)
    model.fuse_lora()
    model.unload_lora()
    model.save_pretrained(tmp_path)
    assert_near(denoise(type(model).from_pretrained(tmp_path)), expected)


@pytest.mark.parametrize("way", ["model", "sequential", "blocks", "leaves", "disk"])
def test_offloading(device, way, tmp_path, monkeypatch):
    if device == "cpu":  # diffusers wants an accelerator, and gives it an index that accelerate trips over.
        offload = accelerate.cpu_offload
        monkeypatch.setattr(accelerate, "cpu_offload", lambda x, _, **rest: offload(x, "cpu", **rest))
        monkeypatch.setattr("diffusers.pipelines.pipeline_utils.get_device", lambda: torch.device("cpu"))
    model = nybble.quantize_model(flux(), "nvfp4")
    adapter = adapter_for(flux())
    resident, pipeline = flux_pipeline(copy.deepcopy(model)).to(device), flux_pipeline(model)
    if way in ("model", "sequential"):
        getattr(pipeline, f"enable_{way}_cpu_offload")(device=device)
    else:
        options = {"offload_type": "leaf_level"} if way == "leaves" else {"num_blocks_per_group": 1}
        options |= {"offload_to_disk_path": str(tmp_path)} if way == "disk" else {}
        model.enable_group_offload(torch.device(device), **options)
    assert torch.equal(paint(pipeline, device), paint(resident, device))
    weights = [model.get_submodule(name).weight for name in packed_names(model)]
    form = nybble.PackedWeight if way == "model" else nybble.nn.StoredWeight
    assert {(type(weight), weight.device.type) for weight in weights} == {(form, "cpu")}
    if way == "disk":  # diffusers can neither save nor adapt groups that are on the disk.
        with pytest.raises(ValueError, match="before you offload"):
            model.save_pretrained(tmp_path / "saved")
        return
    model.save_pretrained(tmp_path / "saved")
    saved = type(model).from_pretrained(tmp_path / "saved", quantization_config=nybble.NybbleConfig())
    assert torch.equal(paint(flux_pipeline(saved).to(device), device), paint(resident, device))
    for each in (pipeline, resident):
        each.load_lora_weights(dict(adapter))
    assert torch.equal(paint(pipeline, device), paint(resident, device))


def test_a_device_map_offloads_to_the_disk(enabled, device, tmp_path):
    model = nybble.quantize_model(wan(), "fp8")
    model.save_pretrained(tmp_path / "packed")
    places = {name: device for name, _ in (*model.named_children(), *model.named_parameters(recurse=False))}
    places = places | {"blocks.0": "disk", "blocks.1": "cpu"}
    del places["blocks"]
    loaded = type(model).from_pretrained(
        tmp_path / "packed", device_map=places, offload_folder=tmp_path / "off"
    )
    assert isinstance(loaded.blocks[0].attn1.to_q.weight, nybble.nn.StoredWeight)
    assert torch.equal(denoise(loaded, device), denoise(model.to(device), device))


def test_8_bit_activations_are_permitted_while_loading_and_recorded_on_saving(tmp_path):
    flux().save_pretrained(tmp_path / "dense")
    config, kind = nybble.NybbleConfig("fp8", activations="fp8"), diffusers.FluxTransformer2DModel
    for source, copy_of_it in (("dense", "packed"), ("packed", "again")):
        model = kind.from_pretrained(tmp_path / source, quantization_config=config)
        layers = [layer for layer in model.modules() if isinstance(layer, nybble.nn.Linear)]
        assert {layer.activation_format for layer in layers} == {"fp8"}
        model.save_pretrained(tmp_path / copy_of_it)
        assert {layer["activations"] for layer in report("inspect", tmp_path / copy_of_it)["layers"]} == {
            "fp8"
        }


def test_a_permission_that_came_with_loading_a_quantized_model_is_not_recorded(tmp_path):
    nybble.quantize_model(flux(), "fp8").save_pretrained(tmp_path / "exact")
    config, kind = nybble.NybbleConfig(activations="fp8"), diffusers.FluxTransformer2DModel
    kind.from_pretrained(tmp_path / "exact", quantization_config=config).save_pretrained(tmp_path / "again")
    assert not any(layer["activations"] for layer in report("inspect", tmp_path / "again")["layers"])
