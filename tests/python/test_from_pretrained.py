"""Each argument of transformers' from_pretrained is honoured or refused."""

import codecs
import inspect
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nybble
from support import assert_near, logits, tiny_llama

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
integration = pytest.importorskip("nybble.integrations.transformers")

NEGATED = """
import transformers

class Negated(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        result = super().forward(*args, **kwargs)
        result.logits = -result.logits
        return result
"""


@pytest.fixture
def model():
    return nybble.quantize_model(tiny_llama(), "fp8")


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_manual_lists_every_argument():
    """A release of transformers that adds one fails here, until someone has looked at what it does."""
    function = transformers.PreTrainedModel.from_pretrained
    names = {*inspect.signature(function).parameters} - {"pretrained_model_name_or_path", "kwargs"}
    names |= {*re.findall(r'\bkwargs\.pop\("([a-z]\w*)"', inspect.getsource(function))}
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert {name for name in names if not re.search(rf"`\*?{name}`", manual)} == set()


@pytest.mark.parametrize(
    "arguments",
    [
        {"device_mesh": object()},
        {"distributed_config": object()},
        {"gguf_file": "model.gguf"},
        {"quantization_config": {"quant_method": "nybble"}},
        {"state_dict": {}},
        {"tp_plan": "auto"},
        {"tp_size": 2},
        {"use_safetensors": False},
        {"variant": "absent"},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_what_cannot_be_honoured_is_refused_by_name(folder, arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}`"):
        nybble.from_pretrained(folder, **arguments)


def test_a_proxy_is_not_ignored():
    with pytest.raises(ValueError, match="`proxies`"):
        nybble.from_pretrained("someone/tiny", proxies={"https": "localhost:1"}, local_files_only=True)


def test_an_unknown_argument_is_refused_by_name(folder):
    with pytest.raises(TypeError, match="devise_map"):
        nybble.from_pretrained(folder, devise_map="cpu")


def test_arguments_that_change_nothing_are_accepted(model, folder):
    options = {"low_cpu_mem_usage": True, "weights_only": True, "use_safetensors": True, "tp_plan": None}
    options |= {"disable_mmap": True, "max_memory": None}
    options |= {"revision": "main", "local_files_only": True, "trust_remote_code": False, "dtype": "auto"}
    assert torch.equal(logits(nybble.from_pretrained(folder, **options)), logits(model))


def test_settings_reach_the_config(folder):
    generation = transformers.GenerationConfig(max_new_tokens=3)
    loaded = nybble.from_pretrained(
        folder,
        rms_norm_eps=0.5,
        attn_implementation="eager",
        torch_dtype="float16",
        generation_config=generation,
    )
    assert (loaded.model.norm.variance_epsilon, loaded.config._attn_implementation) == (0.5, "eager")
    assert (loaded.dtype, loaded.generation_config.max_new_tokens) == (torch.float16, 3)


def test_a_config_may_be_an_object_or_a_path(folder, tmp_path):
    config = transformers.AutoConfig.from_pretrained(folder, rms_norm_eps=0.5)
    config.save_pretrained(tmp_path / "other")
    before = config.to_dict()
    for given in (config, tmp_path / "other", str(tmp_path / "other")):
        assert nybble.from_pretrained(folder, config=given).model.norm.variance_epsilon == 0.5
    assert config.to_dict() == before


def test_positional_arguments_reach_the_class(folder):
    class Labelled(transformers.LlamaForCausalLM):
        def __init__(self, config, label, colour=None):
            super().__init__(config)
            self.marks = (label, colour)

    assert nybble.from_pretrained(folder, "a", colour="red", model_class=Labelled).marks == ("a", "red")


def test_a_models_initializer_may_look_at_packed_weights(model, folder):
    class Inspecting(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.gain = torch.nn.Parameter(torch.empty(()))

        def initialize_weights(self):
            super().initialize_weights()
            if hasattr(self, "gain"):
                self.gain.data.fill_(self.model.layers[0].mlp.down_proj.weight.size(1))

    loaded = nybble.from_pretrained(folder, model_class=Inspecting)
    assert loaded.gain == 256
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_variant_and_a_subfolder_choose_the_files(model, folder, shard_size):
    other = nybble.quantize_model(tiny_llama(), "fp8")
    other.save_pretrained(folder, variant="other", max_shard_size=shard_size)
    assert torch.equal(logits(nybble.from_pretrained(folder, variant="other")), logits(other))
    assert torch.equal(logits(nybble.from_pretrained(folder.parent, subfolder="model")), logits(model))


def test_the_config_may_name_the_weights(model, folder):
    (folder / "model.safetensors").rename(folder / "own.safetensors")
    assert torch.equal(logits(nybble.from_pretrained(folder)), logits(model))
    nybble.quantize_model(tiny_llama(), "fp8").save_pretrained(folder)
    edit_config(folder, transformers_weights="own.safetensors")
    assert torch.equal(logits(nybble.from_pretrained(folder)), logits(model))


def test_keys_can_be_mapped(model, folder):
    tensors = safetensors.load_file(folder / "model.safetensors")
    renamed = {name.replace(".mlp.", ".ffn."): value.clone() for name, value in tensors.items()}
    safetensors.save_file(renamed, folder / "model.safetensors")
    assert torch.equal(logits(nybble.from_pretrained(folder, key_mapping={"ffn": "mlp"})), logits(model))


@pytest.mark.parametrize("change", [{"vocab_size": 300}, {"intermediate_size": 64}], ids=["dense", "packed"])
def test_mismatched_sizes_can_be_ignored(model, folder, change):
    with pytest.raises(ValueError, match="but the model needs"):
        nybble.from_pretrained(folder, **change)
    loaded, info = nybble.from_pretrained(
        folder, ignore_mismatched_sizes=True, output_loading_info=True, **change
    )
    assert len(info["mismatched_keys"]) == (2 if "vocab_size" in change else 6)
    assert logits(loaded).isfinite().all()
    assert all(0.01 < value.std() < 0.03 for value in loaded.parameters() if value.ndim == 2)


def test_remote_code_runs_only_if_it_is_trusted(model, folder, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(NEGATED)
    edit_config(folder, auto_map={"AutoModelForCausalLM": "own.Negated"})
    assert torch.equal(logits(nybble.from_pretrained(folder, trust_remote_code=False)), logits(model))
    for architectures in (["LlamaForCausalLM"], ["Negated"], None):
        edit_config(folder, architectures=architectures)
        assert torch.equal(logits(nybble.from_pretrained(folder, trust_remote_code=True)), -logits(model))


@pytest.mark.parametrize("is_beside", [True, False])
@pytest.mark.parametrize("model_class", [None, transformers.AutoModelForCausalLM])
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_an_adapter_is_applied(folder, is_beside, model_class, mark, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    tuned, where = (
        peft.get_peft_model(nybble.from_pretrained(folder), config),
        folder if is_beside else tmp_path,
    )
    tuned.save_pretrained(where)
    (where / "adapter_config.json").write_bytes(mark + (where / "adapter_config.json").read_bytes())
    loaded = nybble.from_pretrained(where, adapter_name="mine", model_class=model_class)
    assert loaded.active_adapters() == ["mine"]
    assert len(nybble.footprint(loaded).packed) == 14
    assert_near(logits(loaded), logits(tuned))


@pytest.mark.parametrize("quantizes", [False, True])
def test_other_tensors_keep_the_type_that_transformers_gives_them(quantizes, tmp_path):
    class Mixed(transformers.LlamaForCausalLM):
        _keep_in_fp32_modules_strict = ("input_layernorm",)

        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("table", torch.arange(2**40, 2**40 + 300))
            self.register_buffer("mask", torch.arange(4) > 1)
            self.precise = torch.nn.Parameter(torch.full((2, 2), 1 + 2**-20, dtype=torch.float32))

    Mixed(tiny_llama().config).save_pretrained(tmp_path / "dense")
    dense = Mixed.from_pretrained(tmp_path / "dense", dtype=torch.bfloat16)
    options = {"model_class": Mixed, "dtype": torch.bfloat16}
    if quantizes:
        loaded = nybble.from_pretrained(
            tmp_path / "dense", quantization_config=nybble.NybbleConfig(), **options
        )
    else:
        nybble.quantize_model(Mixed.from_pretrained(tmp_path / "dense"), "nf4").save_pretrained(
            tmp_path / "packed"
        )
        loaded = nybble.from_pretrained(tmp_path / "packed", **options)
    expected = dense.state_dict()
    kept = {name: value for name, value in loaded.state_dict().items() if name in expected}
    assert {value.dtype for value in kept.values()} == {
        torch.bfloat16,
        torch.float32,
        torch.int64,
        torch.bool,
    }
    for name, value in kept.items():
        assert value.dtype == expected[name].dtype, name
        assert torch.equal(value, expected[name]), name


def test_a_tensor_without_elements_loads(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model("dinov3_vit", num_register_tokens=0, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    model = nybble.from_pretrained(tmp_path, quantization_config=nybble.NybbleConfig("fp8"))
    assert model.embeddings.register_tokens.shape == (1, 0, 64)
    assert nybble.footprint(model).packed


def test_a_config_without_a_type_gives_that_of_the_dense_tensors(tmp_path):
    nybble.quantize_model(tiny_llama().half(), "nvfp4").save_pretrained(tmp_path)
    edit_config(tmp_path, dtype=None)
    assert nybble.from_pretrained(tmp_path).dtype == torch.float16


@pytest.mark.parametrize("is_quantized", [True, False])
def test_json_may_start_with_a_byte_order_mark(model, is_quantized, tmp_path):
    model = model if is_quantized else tiny_llama()
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    for path in tmp_path.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    loaded = nybble.from_pretrained(tmp_path)
    assert (loaded.name_or_path, loaded.generation_config.max_new_tokens) == (str(tmp_path), 7)
    assert torch.equal(logits(loaded), logits(model))


@pytest.fixture(params=["packed", "state dicts", "dense", "NybbleConfig", "NybbleConfig in transformers"])
def load(request, model, tmp_path):
    """Each way to load a model. Its weights are in `tmp_path`."""
    route = request.param
    (model if route == "packed" else tiny_llama()).save_pretrained(tmp_path)
    if route == "state dicts":
        safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    loader = transformers.LlamaForCausalLM if "transformers" in route else nybble
    options = {"quantization_config": nybble.NybbleConfig("fp8")} if "Config" in route else {}
    return lambda: loader.from_pretrained(tmp_path, **options)


def test_a_loaded_model_does_not_change_with_its_file(load, tmp_path):
    loaded, path = load(), tmp_path / "model.safetensors"
    expected = logits(loaded)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(logits(loaded), expected)


@pytest.mark.parametrize("shrinks", [True, False], ids=["shrinks", "is overwritten"])
def test_a_file_that_changes_while_a_model_loads_is_an_error(load, shrinks, tmp_path, monkeypatch):
    convert = transformers.modeling_utils.convert_and_load_state_dict_in_model

    def change_then_convert(*args, **kwargs):
        with (tmp_path / "model.safetensors").open("r+b") as file:
            file.seek(8192)
            file.truncate() if shrinks else file.write(bytes(4096))
        return convert(*args, **kwargs)

    monkeypatch.setattr(
        "transformers.modeling_utils.convert_and_load_state_dict_in_model", change_then_convert
    )
    with pytest.raises(RuntimeError, match="changed while it was being read"):
        load()


@pytest.mark.parametrize("quantizes", [False, True])
def test_a_model_does_not_change_with_its_pickled_weights(quantizes, tmp_path):
    options = {"quantization_config": nybble.NybbleConfig("fp8")} if quantizes else {}
    model, path = tiny_llama(), tmp_path / "pytorch_model.bin"
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), path)
    loaded = nybble.from_pretrained(tmp_path, **options)
    expected = logits(loaded)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(logits(loaded), expected)


def test_an_adapter_that_shrinks_while_it_loads_is_an_error(folder, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear")
    peft.get_peft_model(nybble.from_pretrained(folder), config).save_pretrained(tmp_path)
    convert = transformers.modeling_utils.convert_and_load_state_dict_in_model

    def shrink_then_convert(**arguments):
        if any("lora_A" in name for name in arguments["state_dict"]):
            os.truncate(tmp_path / "adapter_model.safetensors", 8192)
        return convert(**arguments)

    monkeypatch.setattr(
        "transformers.modeling_utils.convert_and_load_state_dict_in_model", shrink_then_convert
    )
    with pytest.raises(RuntimeError, match=r"adapter_model.*changed while it was being read"):
        nybble.from_pretrained(tmp_path)


def test_importing_leaves_transformers_alone_until_a_config_is_made():
    program = """
import pickle, sys, nybble.integrations.transformers
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING as known
print("nybble" in known)
pickle.load(sys.stdin.buffer)
print("nybble" in known)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], input=pickle.dumps(nybble.NybbleConfig())
    )
    assert output.split() == [b"False", b"True"]


def test_layers_that_were_saved_as_state_dicts_open(model, folder):
    """As transformers writes them if nybble was never told of the model."""
    safetensors.save_file(model.state_dict(), folder / "model.safetensors")
    edit_config(folder, quantization_config=nybble.NybbleConfig("fp8").to_dict())
    assert torch.equal(logits(nybble.from_pretrained(folder)), logits(model))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda state, name: state.pop(f"{name}.settings"), "settings` is absent"),
        (lambda state, name: state[f"{name}.scales"].fill_(torch.nan), "NaN"),
        (lambda state, _: state.update({"other.weight_packed": torch.zeros(4)}), "in a dialect"),
    ],
)
def test_a_damaged_state_dict_is_refused(model, folder, damage, cause):
    state = model.state_dict()
    damage(state, "model.layers.1.mlp.up_proj.weight")
    safetensors.save_file(state, folder / "model.safetensors")
    with pytest.raises(ValueError, match=cause):
        nybble.from_pretrained(folder)


def test_a_lone_adapters_keys_can_be_mapped(folder, tmp_path):
    peft = pytest.importorskip("peft")
    tuned = peft.get_peft_model(nybble.from_pretrained(folder), peft.LoraConfig(init_lora_weights=False))
    tuned.save_pretrained(tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    renamed = {
        name.replace("self_attn", "mixer"): x.clone() for name, x in safetensors.load_file(path).items()
    }
    safetensors.save_file(renamed, path)
    assert_near(logits(nybble.from_pretrained(tmp_path, key_mapping={"mixer": "self_attn"})), logits(tuned))


def test_a_lone_adapters_mismatched_sizes_can_be_ignored(folder, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(nybble.from_pretrained(folder), config).save_pretrained(tmp_path)
    config.r *= 2
    config.save_pretrained(tmp_path)
    _, info = nybble.from_pretrained(tmp_path, ignore_mismatched_sizes=True, output_loading_info=True)
    assert len(info["mismatched_keys"]) == 4


def test_a_lone_adapter_replaces_the_one_beside_its_model(folder, tmp_path):
    peft = pytest.importorskip("peft")
    beside, lone = (
        peft.get_peft_model(nybble.from_pretrained(folder), peft.LoraConfig(init_lora_weights=False))
        for _ in range(2)
    )
    beside.save_pretrained(folder)
    lone.save_pretrained(tmp_path)
    assert_near(logits(nybble.from_pretrained(tmp_path)), logits(lone))


def test_a_model_opens_from_the_hubs_cache(model, folder, tmp_path):
    repository, commit = tmp_path / "cache/models--someone--tiny", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit / "packed")
    (repository / "refs").mkdir()
    (repository / "refs/v2").write_text(commit)
    loaded = nybble.from_pretrained(
        "someone/tiny", subfolder="packed", revision="v2", cache_dir=tmp_path / "cache", local_files_only=True
    )
    assert loaded.name_or_path == "someone/tiny"
    assert torch.equal(logits(loaded), logits(model))
