"""transformers' own loaders, after `enable` or with a NybbleConfig."""

import ctypes
import gc
import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import nybble
from support import assert_near, logits, quantized_copy, tiny_experts, tiny_llama, token_ids, with_lora

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
AutoModel = transformers.AutoModelForCausalLM


@pytest.fixture
def model():
    return nybble.quantize_model(tiny_llama(), "nvfp4")


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def assert_is_packed(loaded, model):
    assert len(nybble.footprint(loaded).packed) == len(nybble.footprint(model).packed) > 0
    assert_near(logits(loaded), logits(model))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("loader", [AutoModel, transformers.LlamaForCausalLM])
@pytest.mark.parametrize(
    ("format", "dialect"),
    [("nvfp4", None), ("nvfp4", "modelopt"), ("nf4", None), ("int4", "gptq"), ("int4", "awq")],
)
def test_each_dialect_runs_packed(enabled, loader, format, dialect, tmp_path):
    model = nybble.quantize_model(tiny_llama(), format)
    model.save_pretrained(tmp_path, dialect=dialect, max_shard_size="100KB")
    assert_is_packed(loader.from_pretrained(tmp_path), model)
    # As lm-eval does.
    declared = transformers.AutoConfig.from_pretrained(tmp_path).quantization_config
    config = transformers.quantizers.AutoQuantizationConfig.from_dict(declared)
    assert_is_packed(loader.from_pretrained(tmp_path, quantization_config=config), model)


def test_a_config_does_it_for_one_call(tmp_path):
    model = quantized_copy(tiny_experts("mixtral"), "fp8")
    model.save_pretrained(tmp_path / "experts")
    for config in (nybble.NybbleConfig(), nybble.NybbleConfig("fp8")):
        assert_is_packed(AutoModel.from_pretrained(tmp_path / "experts", quantization_config=config), model)
    pytest.importorskip("compressed_tensors")
    quantized_copy(tiny_llama(), "fp8").save_pretrained(tmp_path / "plain")
    assert not nybble.footprint(AutoModel.from_pretrained(tmp_path / "plain")).packed


@pytest.mark.parametrize("arguments", [{"format": "nf4"}, {"head": "fp8"}, {"scale_rule": "absmax"}])
def test_a_config_that_asks_for_other_weights_is_refused(folder, arguments):
    with pytest.raises(ValueError, match="is already nvfp4"):
        AutoModel.from_pretrained(folder, quantization_config=nybble.NybbleConfig(**arguments))


@pytest.mark.parametrize(
    ("build", "skip", "dense"),
    [
        (tiny_llama, "layers.1.*.k_proj", 3),
        (tiny_llama, "lm_head", 1),
        (lambda: tiny_llama(tie_word_embeddings=True), "lm_head", 1),
        (lambda: tiny_experts("mixtral"), "layers.0.*.down_proj", 2),
        (lambda: tiny_experts("gpt_oss"), "layers.0.*.experts", 2),
    ],
)
def test_skip_decodes_layers_of_a_quantized_checkpoint(build, skip, dense, tmp_path):
    model = quantized_copy(build(), "mxfp8", head="mxfp8")
    model.save_pretrained(tmp_path / "whole")
    loaded = AutoModel.from_pretrained(tmp_path / "whole", quantization_config=nybble.NybbleConfig(skip=skip))
    assert len(nybble.footprint(model).packed) - len(nybble.footprint(loaded).packed) == dense
    assert loaded.num_parameters() == model.num_parameters()
    assert_near(logits(loaded), logits(model))
    loaded.save_pretrained(tmp_path / "part")
    assert_is_packed(nybble.from_pretrained(tmp_path / "part"), loaded)
    with pytest.raises(ValueError, match="matches nothing"):
        AutoModel.from_pretrained(tmp_path / "whole", quantization_config=nybble.NybbleConfig(skip="typo"))


@pytest.mark.parametrize("table", ["lm_head", "model.embed_tokens"])
def test_code_that_indexes_a_packed_table_is_told_to_skip_it(table):
    model = quantized_copy(tiny_llama(tie_word_embeddings=True), head="int8")
    with pytest.raises(TypeError, match="skip="):
        model.get_submodule(table).weight[:2]


@pytest.mark.parametrize(("format", "dialect"), [("nvfp4", None), ("nf4", None), ("int4", "awq")])
def test_an_edited_config_can_be_saved_over_the_checkpoints(enabled, format, dialect, tmp_path):
    model = quantized_copy(tiny_llama(), format)
    model.save_pretrained(tmp_path, dialect=dialect)
    AutoModel.from_pretrained(tmp_path, pad_token_id=7).config.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert loaded.config.pad_token_id == 7
    assert_is_packed(loaded, model)


def test_an_old_diffusers_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "diffusers-0.36.0.dist-info").mkdir()
    (tmp_path / "diffusers-0.36.0.dist-info/METADATA").write_text("Name: diffusers\nVersion: 0.36.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("nybble.integrations._hosts._is_enabled", False)
    monkeypatch.setattr("nybble.integrations._hosts._install", (installed := []).append)
    nybble.enable()
    assert installed == ["transformers"]


def test_the_checks_of_from_pretrained_apply(enabled, folder):
    with pytest.raises(ValueError, match="`tp_plan`"):
        AutoModel.from_pretrained(folder, tp_plan="auto")
    tensors = safetensors.load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight_scale"]
    safetensors.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(RuntimeError, match=r"up_proj\.weight_scale"):
        AutoModel.from_pretrained(folder)


def test_weights_that_no_config_declares_are_not_taken_for_dense(enabled, model, folder):
    safetensors.save_file(model.state_dict(), folder / "model.safetensors")
    edit_config(folder, quantization_config=None)
    assert_is_packed(AutoModel.from_pretrained(folder), model)


def test_everything_else_is_left_to_transformers(enabled, folder, tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    monkeypatch.delattr("nybble.integrations.transformers._routing.open_model")
    dense = tiny_llama()
    dense.save_pretrained(tmp_path / "dense")
    assert torch.equal(logits(AutoModel.from_pretrained(tmp_path / "dense")), logits(dense))
    edit_config(tmp_path / "dense", quantization_config={"quant_method": "someone's own"})
    assert torch.equal(logits(AutoModel.from_pretrained(tmp_path / "dense")), logits(dense))
    with pytest.warns(UserWarning, match="You passed `quantization_config`"):
        AutoModel.from_pretrained(
            folder, quantization_config=transformers.CompressedTensorsConfig(dequantize=True)
        )
    with pytest.raises(OSError, match="cached files"):
        transformers.LlamaForCausalLM.from_pretrained("someone/absent", local_files_only=True)


def test_a_subclasss_loader_runs_once(enabled, model, folder):
    calls = []

    class Own(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *args, **kwargs):
            calls.append(cls)
            return super().from_pretrained(*args, **kwargs)

    assert_is_packed(Own.from_pretrained(pretrained_model_name_or_path=folder), model)
    assert calls == [Own]


def test_a_model_opens_from_the_hubs_cache(enabled, model, folder, tmp_path):
    repository, commit = tmp_path / "cache/models--someone--tiny", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    loaded = AutoModel.from_pretrained("someone/tiny", cache_dir=tmp_path / "cache", local_files_only=True)
    assert_is_packed(loaded, model)


def test_an_adapter_brings_its_packed_model(enabled, folder, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.delattr(nybble._native, "unpack")  # Neither saving nor loading it may copy the model.
    tuned = with_lora(AutoModel.from_pretrained(folder))
    tuned.save_pretrained(tmp_path / "adapter")
    for loader in (peft.AutoPeftModelForCausalLM, AutoModel, transformers.LlamaForCausalLM):
        assert_is_packed(loader.from_pretrained(str(tmp_path / "adapter")), tuned)


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("SequenceClassification", "SEQ_CLS"),
        ("TokenClassification", "TOKEN_CLS"),
        ("TokenClassification", None),
    ],
)
def test_an_adapter_opens_in_the_class_that_it_was_trained_on(folder, kind, task, tmp_path):
    if "AuxiliaryTrainingWrapper" not in inspect.getsource(transformers.integrations.peft):
        pytest.skip("this transformers does not load an adapter's `modules_to_save`")
    base = nybble.from_pretrained(
        folder, model_class=getattr(transformers, f"LlamaFor{kind}"), pad_token_id=0
    )
    tuned = with_lora(base, task_type=task, target_modules=["q_proj"], modules_to_save=["score"])
    tuned.eval().save_pretrained(tmp_path)
    loaded = nybble.from_pretrained(tmp_path, pad_token_id=0)
    assert type(loaded) is type(base)
    assert_near(loaded(token_ids())[0], tuned(token_ids())[0])

    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"task_type": None, "auto_mapping": None}))
    with pytest.raises(ValueError, match="`model_class`"):
        nybble.from_pretrained(tmp_path)


def resident_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def peak_of(load):
    """Its result, and the most bytes that it added to the resident memory."""
    ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pytest.skip("this kernel cannot reset a process's peak memory")
    before = resident_bytes("VmRSS")
    gc.freeze()  # Collecting earlier tests' garbage would hide some of the growth.
    try:
        return load(), resident_bytes("VmHWM") - before
    finally:
        gc.unfreeze()


WIDE = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4, "num_key_value_heads": 4}
TIED = {"num_hidden_layers": 6, "vocab_size": 1 << 15, "tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("family", "sizes", "options", "dialect"),
    [
        ("llama", TIED, {}, "gptq"),
        ("llama", TIED, {"embeddings": "fp8"}, None),
        ("mixtral", {"num_hidden_layers": 2, "vocab_size": 256}, {}, None),
    ],
)
@pytest.mark.first
def test_loading_takes_no_more_memory_than_the_model_and_a_layer(family, sizes, options, dialect, tmp_path):
    def load(name, **recipe):
        return AutoModel.from_pretrained(
            tmp_path / name, quantization_config=nybble.NybbleConfig("int8", **recipe)
        )

    small = tiny_experts(family) if family == "mixtral" else tiny_llama()
    small.save_pretrained(tmp_path / "small")
    load("small").save_pretrained(tmp_path / "small", dialect=dialect)
    load("small")  # By now, whatever loading needs has been imported.
    with torch.device("meta"):
        model = AutoModel.from_config(transformers.AutoConfig.for_model(family, **WIDE, **sizes)).bfloat16()
    model.to_empty(device="cpu").requires_grad_(False).tie_weights()
    for parameter in model.parameters():
        parameter.fill_(1)
    model.save_pretrained(tmp_path / "dense")
    layer = nybble.footprint(model.model.layers[0]).nbytes
    table = model.lm_head.weight.nbytes if options else 0  # It is a layer too, once it is to be quantized.

    model, peak = peak_of(lambda: load("dense", **options))
    assert peak < nybble.footprint(model).nbytes + max(layer, table)
    model.save_pretrained(tmp_path / "packed", dialect=dialect)
    loaded, peak = peak_of(lambda: load("packed"))
    assert peak < (tmp_path / "packed/model.safetensors").stat().st_size + max(layer // 2, 8 << 20)
    assert nybble.footprint(loaded) == nybble.footprint(model)


@pytest.mark.first
def test_comparing_a_head_with_its_embeddings_keeps_neither_in_memory(tmp_path):
    for name, rows in (("small", 256), ("large", 1 << 15)):
        sizes = {"d_model": 512, "d_ff": 128, "d_kv": 64, "num_heads": 2, "num_layers": 1}
        with torch.device("meta"):
            model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=rows, **sizes))
        model.bfloat16().to_empty(device="cpu").tie_weights()
        for parameter in model.requires_grad_(False).parameters():
            parameter.fill_(1)
        model.lm_head.weight = torch.nn.Parameter(-model.shared.weight)
        nybble.quantize_model(model, "int8", embeddings="int8", head="int8").save_pretrained(tmp_path / name)
    nybble.from_pretrained(tmp_path / "small")
    loaded, peak = peak_of(lambda: nybble.from_pretrained(tmp_path / "large"))
    assert loaded.lm_head.weight is not loaded.shared.weight
    assert peak < nybble.footprint(loaded).nbytes + loaded.shared.weight.nbytes + (8 << 20)
