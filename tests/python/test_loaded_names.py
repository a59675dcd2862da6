"""The configs that nybble writes pick out the right layers under the names that transformers gives them."""

import json
import re

import pytest
import torch

from command_support import block, config_of, quantize, weight, write_model

transformers = pytest.importorskip("transformers")
match = pytest.importorskip("compressed_tensors.utils.match")

CLASSES = """
    ASTModel AlbertForMaskedLM BertForMaskedLM BioGptForCausalLM Blip2ForConditionalGeneration Dinov2Model
    ElectraForMaskedLM GPTNeoXForCausalLM Gemma3ForConditionalGeneration GitForCausalLM LlamaForCausalLM
    LlavaForConditionalGeneration ModernBertForMaskedLM NomicBertForMaskedLM PhimoeForCausalLM
    Qwen2VLForConditionalGeneration RobertaForMaskedLM SegformerModel SwinModel T5ForConditionalGeneration
    ViTModel WhisperForConditionalGeneration XLNetLMHeadModel
"""


def layers_of(model):
    """Its linear layers' names, each with the name that a checkpoint stores its weight under, if any."""
    from transformers.core_model_loading import revert_weight_conversion

    weights = {
        f"{name}.weight": torch.empty_like(module.weight)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not re.search(r"\.([2-9]|\d\d+)\.", name)
    }
    tied = {name: weights.pop(name) for name in model.all_tied_weights_keys if name in weights}
    stored_as = {id(tensor): name for name, tensor in revert_weight_conversion(model, dict(weights)).items()}
    names = {name: stored_as[id(tensor)] for name, tensor in weights.items() if id(tensor) in stored_as}
    return {name.removesuffix(".weight"): stored for name, stored in (names | dict.fromkeys(tied)).items()}


def is_quantized(config, name):
    """As transformers decides it for a linear layer."""
    if config["quant_method"] == "compressed-tensors":
        targets = [target for group in config["config_groups"].values() for target in group["targets"]]
        return match.is_match(name, torch.nn.Linear(1, 1), targets, config["ignore"])
    skipped = config["llm_int8_skip_modules"]
    return transformers.quantizers.quantizers_utils.should_convert_module(name, skipped)


@pytest.mark.parametrize("model_class", CLASSES.split())
def test_each_layer_is_read_as_it_is_stored(tmp_path, model_class):
    if not hasattr(transformers, model_class):
        pytest.skip("this version of transformers lacks the model")
    model_class = getattr(transformers, model_class)
    with torch.device("meta"):
        model = model_class(model_class.config_class())
    layers = layers_of(model)
    names = sorted(filter(None, layers.values()))
    config = json.loads(model.config.to_json_string(use_diff=False))
    source = write_model(tmp_path / "source", {name: weight(4, 64) for name in names}, config)
    for format in ("fp8", "nf4"):
        for first in (len(names), 0, 1, 2):
            out = tmp_path / f"{format}-{first}"
            report = quantize(source, out, format, *(f"--skip={name}" for name in names[first::7]))
            packed = {layer["name"] for layer in report["layers"]}
            written = config_of(out)["quantization_config"]
            wanted = {name for name, stored in layers.items() if stored in packed}
            assert {name for name in layers if is_quantized(written, name)} == wanted


@pytest.mark.parametrize("format", ["fp8", "nf4"])
def test_a_name_is_not_taken_for_a_pattern(tmp_path, format):
    dense = {f"{name}.weight": torch.ones(4, 64, dtype=torch.float64) for name in ("a(", ".*", "re:.*")}
    quantize(write_model(tmp_path / "source", block() | dense), tmp_path / "out", format)
    written = config_of(tmp_path / "out")["quantization_config"]
    assert is_quantized(written, "model.layers.0.mlp.up_proj")
    assert not is_quantized(written, "a(")


@pytest.mark.parametrize(("blocks", "inputs"), [("row", "token"), ("tensor", "tensor"), ("32x32", "group")])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
def test_engines_find_activations_for_fp8_experts(tmp_path, model_type, blocks, inputs):
    """vLLM looks up `<experts>.0.gate_proj`, and takes these pairs of strategies and no others."""
    experts = "model.layers.0.mlp.experts"
    tensors = block() | {
        f"{experts}.gate_up_proj": weight(2, 128, 64),
        f"{experts}.down_proj": weight(2, 64, 64),
    }
    source = write_model(tmp_path / "source", tensors, {"model_type": model_type})
    quantize(source, tmp_path / "out", "fp8", "--block-size", blocks)
    linear, routed = config_of(tmp_path / "out")["quantization_config"]["config_groups"].values()
    assert (linear["targets"], linear["input_activations"]) == (["Linear"], None)
    (target,) = routed["targets"]
    assert all(match.match_name(f"{experts}.0.{x}_proj", target) for x in ("gate", "up", "down"))
    assert not match.match_name("model.layers.0.mlp.shared_experts.up_proj", target)
    assert routed["input_activations"].items() >= {"strategy": inputs, "dynamic": True}.items()
