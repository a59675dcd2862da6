"""transformers, with compressed-tensors and bitsandbytes, loads what the command writes."""

import pytest
import torch

import nybble
from command_support import config_of, quantize, quantized_layers, run, stored, write_model
from support import tiny_llama

transformers = pytest.importorskip("transformers")


def logits(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map="cpu", output_loading_info=True
    )
    assert not any(info.values())
    # In evaluation mode, bitsandbytes swaps in a CPU kernel that rounds the scales to 16 bits.
    for module in model.modules():
        module.training = type(module).__name__ == "Linear4bit"
    with torch.no_grad():
        return model(torch.arange(24).view(2, 12)).logits.float()


def assert_peer_reads(tmp_path, model, format, *flags, **save_options):
    pytest.importorskip("bitsandbytes" if format in ("nf4", "fp4") else "compressed_tensors")
    model.bfloat16().save_pretrained(tmp_path / "source", **save_options)
    assert quantize(tmp_path / "source", tmp_path / "out", format, *flags)["notes"] == []
    run("convert", tmp_path / "out", tmp_path / "decoded", "--to", "bfloat16")
    original, theirs, ours = (logits(tmp_path / name) for name in ("source", "out", "decoded"))
    assert not torch.equal(ours, original)
    assert torch.equal(theirs, ours)


@pytest.mark.parametrize(
    "recipe",
    [
        "nvfp4",
        "nvfp4 --skip layers.0.mlp --shard-size 50kB",
        "mxfp4",
        "mxfp8",
        "fp8",
        "fp8 --block-size tensor",
        "fp8 --block-size 128x128",
        "fp8 --dialect deepseek",
        "nf4",
        "nf4 --double-quant --skip layers.0.mlp --shard-size 50kB",
        "fp4 --block-size 128",
        "int4",
        "int4 --asymmetric --group-size 32 --skip layers.0.mlp",
        "int8",
        "int8 --asymmetric --group-size 64",
        "int8 --asymmetric --group-size tensor",
        "int4 --format-for down_proj=int8 --format-for layers.0.self_attn=fp8",
        "nvfp4 --format-for layers.1=mxfp8",
        "nf4 --format-for mlp=fp4",
    ],
)
@pytest.mark.parametrize("tied", [False, True])
def test_llama(tmp_path, recipe, tied):
    assert_peer_reads(tmp_path, tiny_llama(tie_word_embeddings=tied), *recipe.split())


@pytest.mark.parametrize("recipe", ["int4 --head int4", "nvfp4 --head fp8", "nf4 --head nf4"])
def test_a_quantized_head(tmp_path, recipe):
    assert_peer_reads(tmp_path, tiny_llama(tie_word_embeddings=False), *recipe.split())


def test_conv1d(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=256, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    assert_peer_reads(tmp_path, transformers.GPT2LMHeadModel(config), "nf4")


def tiny_model(model_type, intermediate_size=96):
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=256,
        hidden_size=64,
        intermediate_size=intermediate_size,
        intermediate_size_mlp=96,
        moe_intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
        num_experts_per_tok=2,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    "recipe", ["nvfp4", "mxfp4", "nf4", "fp8 --block-size 128x128", "fp8 --dialect deepseek", "int4"]
)
def test_layers_that_are_not_whole_blocks(tmp_path, recipe):
    assert_peer_reads(tmp_path, tiny_model("llama", intermediate_size=200), *recipe.split())


@pytest.mark.parametrize("format", ["mxfp4", "fp8", "int4"])
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
def test_experts(tmp_path, format, stacked, model_type):
    assert_peer_reads(tmp_path, tiny_model(model_type), format, save_original_format=not stacked)


@pytest.mark.parametrize(("model_type", "format"), [("gpt_oss", "mxfp4"), ("llama4_text", "nvfp4")])
def test_transposed_experts(tmp_path, model_type, format):
    assert_peer_reads(tmp_path, tiny_model(model_type), format)


def test_the_command_warns_of_llama4s_dense_experts(tmp_path):
    tiny_model("llama4_text").save_pretrained(tmp_path / "source")
    (note,) = quantize(tmp_path / "source", tmp_path / "out", "fp8", "--skip", "experts")["notes"]
    assert "drops this family's unquantized experts" in note


@pytest.mark.parametrize("format", ["nvfp4", "nf4"])
def test_the_command_warns_of_experts_that_transformers_misreads(tmp_path, format):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "source")
    (note,) = quantize(tmp_path / "source", tmp_path / "out", format)["notes"]
    assert "misreads experts" in note


@pytest.mark.parametrize(
    ("model_type", "recipe", "words"),
    [
        ("qwen3_moe", "mxfp8", "misreads experts"),
        ("qwen3_moe", "fp8 --block-size 32x32", "misreads experts"),
        ("qwen3_moe", "mxfp4 --skip experts", "drops unquantized experts"),
        ("qwen3_moe", "int4 --asymmetric", "misreads experts"),
        ("qwen3_moe", "int8 --skip experts", "drops unquantized experts"),
        ("llama", "int4 --embeddings int8", "embedding"),
        ("falcon", "nf4", "this dialect"),
        ("llama", "nvfp4 --dialect modelopt", "modelopt"),
    ],
)
def test_the_command_says_what_transformers_cannot_read(tmp_path, model_type, recipe, words):
    tiny_model(model_type).save_pretrained(tmp_path / "source")
    (note,) = quantize(tmp_path / "source", tmp_path / "out", *recipe.split())["notes"]
    assert words in note
    assert "nybble.from_pretrained" in note


@pytest.mark.parametrize(
    ("model_type", "recipe", "engine", "words"),
    [
        ("llama", "nf4", "vLLM", "bitsandbytes"),
        ("llama", "int4 --asymmetric --dialect gptq", "vLLM", "zero points"),
        ("llama", "int8 --block-size tensor", "vLLM", "groups or rows"),
        ("llama", "fp8 --embeddings fp8", "vLLM", "embedding"),
        ("gpt2", "fp8", "vLLM", "Conv1D"),
        ("llama", "mxfp8", "SGLang", "mxfp8"),
        ("llama", "fp8 --block-size 32x32", "SGLang", "deepseek"),
    ],
)
def test_the_command_says_what_an_engine_cannot_read(tmp_path, model_type, recipe, engine, words):
    tiny_model(model_type).save_pretrained(tmp_path / "source")
    notes = quantize(tmp_path / "source", tmp_path / "out", *recipe.split())["engine_notes"]
    assert list(notes) == [engine]
    assert words in notes[engine]


@pytest.mark.parametrize(
    "recipe",
    ["fp8 --block-size tensor", "fp8 --skip experts", "mxfp8 --skip experts", "int8 --group-size 32"],
)
def test_experts_beside_other_layers(tmp_path, recipe):
    assert_peer_reads(tmp_path, tiny_model("mixtral"), *recipe.split())


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_weights_are_decoded_in_time_and_to_the_models_type(tmp_path, format):
    """GPT-BigCode touches a layer's `.weight` while it is built."""
    pytest.importorskip("compressed_tensors")
    pytest.importorskip("transformers", minversion="5.27")
    tiny_model("gpt_bigcode").float().save_pretrained(tmp_path / "source")
    assert quantize(tmp_path / "source", tmp_path / "out", format)["notes"] == []
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    for name, q in quantized_layers(tmp_path / "out").items():
        # The peer rounds a scale and a product to bfloat16 on the way.
        torch.testing.assert_close(loaded[name], nybble.dequantize(q, torch.float32), rtol=2**-7, atol=0)


def test_layers_in_several_formats_that_transformers_renames(tmp_path):
    pytest.importorskip("compressed_tensors")
    config = transformers.ViTConfig(
        hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=2, image_size=32
    )
    transformers.ViTModel(config).bfloat16().save_pretrained(tmp_path / "source")
    tensors = {}
    for format in ("mxfp4", "fp8"):
        quantize(tmp_path / "source", tmp_path / format, format, "--skip", "pooler")
        tensors |= {
            name: t
            for name, t in stored(tmp_path / format).items()
            if ("attention" in name) == (format == "fp8")
        }
    write_model(tmp_path / "mixed", tensors, config_of(tmp_path / "source"))
    loaded = []
    for target in ("compressed-tensors", "bfloat16"):
        run("convert", tmp_path / "mixed", tmp_path / target, "--to", target)
        loaded.append(transformers.ViTModel.from_pretrained(tmp_path / target))
    pixels = torch.randn(1, 3, 32, 32).bfloat16()
    with torch.no_grad():
        theirs, ours = (model(pixels).pooler_output for model in loaded)
    assert torch.equal(theirs, ours)
