"""Packed embeddings and output heads, formats by pattern, and the way back to dense weights."""

import copy
import pickle

import pytest
import torch

import nybble
from command_support import quantize
from nybble._models.offload import offload
from support import (
    RECIPES,
    TINY,
    assert_near,
    assert_same_weight,
    dense_twin,
    logits,
    quantized_copy,
    random_weight,
    tiny_experts,
    tiny_llama,
    token_ids,
    with_lora,
)

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

LAYOUTS = RECIPES | {
    "nvfp4-swizzled": {"format": "nvfp4", "scale_layout": "swizzled"},
    "nvfp4-rows": {"format": "nvfp4", "global_scale": torch.linspace(0.001, 0.002, 200)},
    "int8-tensor": {"format": "int8", "block_size": (-1, -1), "symmetric": False},
    "int4-act-order": {"format": "int4", "block_size": 32, "group_index": torch.arange(128).int() % 4},
}


@pytest.mark.parametrize("recipe", LAYOUTS.values(), ids=LAYOUTS)
def test_an_embedding_gives_the_rows_of_its_decoded_table(device, recipe):
    q = random_weight(200, 128, **recipe)
    layer, tied = (nybble.nn.Embedding.from_weight(q) for _ in range(2))
    tied.weight = nybble.nn.TiedWeight.of(q)
    table = nybble.dequantize(q, torch.float32)
    for ids in (torch.tensor([[199, 0, 128], [127, 0, 5]]), torch.tensor(7).int(), torch.zeros(2, 0).long()):
        for each in (layer, tied):
            assert torch.equal(each.to(device, torch.float32)(ids.to(device)).cpu(), table[ids])


def test_an_embedding_is_a_module_like_any_other():
    layer, ids = nybble.nn.Embedding(10, 64, format="int8"), torch.arange(10)
    other = nybble.nn.Embedding(10, 64, device="meta").to_empty(device="cpu")
    other.load_state_dict(layer.state_dict())
    copies = [other, copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    expected = layer(ids)
    layer.reset_parameters()
    assert not torch.equal(layer(ids), expected)
    for each in (*copies, torch.compile(other, fullgraph=True, backend="aot_eager")):
        assert torch.equal(each(ids), expected)
    assert other.half()(ids).dtype == torch.float16
    with pytest.raises(IndexError):
        layer(torch.tensor([10]))
    with pytest.raises(ValueError, match="whole blocks"):
        nybble.nn.Embedding(10, 72, format="nf4")


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_graph_holds_an_embedding_and_follows_its_loads(cuda, is_tied):
    layer, other = (nybble.nn.Embedding(100, 64, device=cuda, dtype=torch.bfloat16) for _ in range(2))
    if is_tied:
        layer.weight = nybble.nn.TiedWeight.of(layer.weight)
    ids, graph = torch.arange(5, device=cuda), torch.cuda.CUDAGraph()
    layer(ids)
    with torch.cuda.graph(graph):
        rows = layer(ids)
    ids += 50
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(rows, other(ids))


def tiny(family, **options):
    config = transformers.AutoConfig.for_model(family, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


MODELS = {
    "tied": lambda: tiny_llama(tie_word_embeddings=True),
    "untied": tiny_llama,
    "scaled": lambda: tiny("gemma3_text", **TINY, head_dim=32),
    "transposed": lambda: tiny("gpt2", vocab_size=256, n_embd=128, n_layer=1, n_head=2),
    "tied bias": lambda: tiny("bert", **TINY, is_decoder=True),
}


def formats_of(model):
    return {path: model.get_submodule(path).weight.format for path in nybble.footprint(model).packed}


def is_held_once(model):
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def test_a_tied_table_stays_one_weight(device):
    model, source = (quantized_copy(MODELS["tied"](), embeddings=format) for format in ("int8", "nvfp4"))
    before, twin, head = logits(model), copy.deepcopy(model), copy.copy(model.lm_head)
    emptied = copy.deepcopy(model).to("meta").to_empty(device=device)
    emptied.model.rotary_emb = source.to(device).model.rotary_emb
    for each, assign in ((model.to(device), False), (emptied, False), (emptied, True)):
        each.load_state_dict(source.state_dict(), assign=assign)
        assert is_held_once(each.to(device))
        assert torch.equal(logits(each), logits(source))
    assert is_held_once(twin)
    assert_same_weight(head.weight, twin.lm_head.weight)
    assert torch.equal(logits(twin), before)

    layer, ids = twin.model.embed_tokens, token_ids()
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(ids), layer(ids))
    with pytest.raises(ValueError, match="token 256 is out of range"):
        layer(torch.tensor([256]))
    offload(twin)
    assert is_held_once(twin)
    assert_near(logits(twin), before)


@pytest.mark.parametrize("family", MODELS)
def test_tables_are_packed_on_every_route(device, family, tmp_path):
    original, recipe = MODELS[family](), {"format": "nvfp4", "embeddings": "fp8", "head": "fp8"}
    model = quantized_copy(original, device=device, **recipe)
    assert isinstance(model.get_input_embeddings(), nybble.nn.Embedding)
    assert isinstance(model.get_output_embeddings(), nybble.nn.Linear)
    assert_near(logits(model), logits(dense_twin(original, model)))

    original.save_pretrained(tmp_path / "dense")
    model.save_pretrained(tmp_path / "packed")
    tables = [q for q in nybble.load(tmp_path / "packed").values() if getattr(q, "format", None) == "fp8"]
    assert len(tables) == (2 if family == "untied" else 1)
    config = nybble.NybbleConfig(**recipe)
    for other in (
        nybble.from_pretrained(tmp_path / "dense", quantization_config=config, device_map=device),
        nybble.from_pretrained(tmp_path / "packed", device_map=device),
        pickle.loads(pickle.dumps(model)),
    ):
        other.tie_weights()
        assert formats_of(other) == formats_of(model)
        assert is_held_once(other) == (family != "untied")
        assert torch.equal(logits(other), logits(model))
        for options in ({}, {"exclude_embeddings": True}):
            assert other.num_parameters(**options) == original.num_parameters(**options)


def test_an_encoder_and_a_decoder_share_one_table(tmp_path):
    config = transformers.T5Config(vocab_size=256, d_model=64, d_ff=64, d_kv=32, num_heads=2, num_layers=1)
    original = transformers.T5ForConditionalGeneration(config).eval()
    model = quantized_copy(original, "int8", embeddings="int8")
    model.save_pretrained(tmp_path)
    inputs = {"input_ids": token_ids(), "decoder_input_ids": token_ids()}
    expected = dense_twin(original, model)(**inputs).logits
    for each in (model, nybble.from_pretrained(tmp_path)):
        assert each.shared.weight is each.encoder.embed_tokens.weight is each.decoder.embed_tokens.weight
        assert_near(each(**inputs).logits, expected)
        each.dequantize()
        assert each.shared.weight is each.encoder.embed_tokens.weight is each.lm_head.weight


@pytest.mark.parametrize("tables", [["embeddings"], ["head"], ["embeddings", "head"]], ids="+".join)
def test_a_head_that_only_the_models_code_ties_stays_apart(tables, tmp_path):
    """As Flan-T5's does."""
    config = transformers.T5Config(vocab_size=320, d_model=64, d_ff=64, d_kv=32, num_heads=2, num_layers=1)
    original = transformers.T5ForConditionalGeneration(config).eval()
    original.lm_head.weight = torch.nn.Parameter(original.shared.weight.detach().clone())
    original.lm_head.weight.data[300:].neg_()
    original.save_pretrained(tmp_path / "dense")
    quantize(tmp_path / "dense", tmp_path / "packed", "int8", *(f"--{table}=int8" for table in tables))
    recipe = nybble.NybbleConfig("int8", **dict.fromkeys(tables, "int8"))
    inputs = {"input_ids": token_ids() + 64, "decoder_input_ids": token_ids() + 64}
    for folder, given in (("packed", None), ("dense", recipe)):
        model = nybble.from_pretrained(tmp_path / folder, quantization_config=given)
        assert formats_of(model).keys() & {"shared", "lm_head"} == {
            "lm_head" if table == "head" else "shared" for table in tables
        }
        assert model.shared.weight is model.encoder.embed_tokens.weight is model.decoder.embed_tokens.weight
        assert model.num_parameters() == original.num_parameters()
        expected = dense_twin(original, model)(**inputs).logits
        assert_near(model(**inputs).logits, expected)
        model.resize_token_embeddings(330, mean_resizing=False)
        assert_near(model(**inputs).logits[..., :320], expected)


@pytest.mark.parametrize("tables", [["embeddings"], ["head"], ["embeddings", "head"]], ids="+".join)
def test_a_head_that_was_untied_by_hand_keeps_its_values(tables, tmp_path):
    original = MODELS["tied"]()
    original.lm_head.weight = torch.nn.Parameter(-original.lm_head.weight.detach())
    model = quantized_copy(original, "int8", **dict.fromkeys(tables, "int8"))
    assert len(formats_of(model)) == 14 + len(tables)
    assert_near(logits(model), logits(original), 0.05)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(nybble.from_pretrained(tmp_path)), logits(model))


def test_a_tied_table_that_the_files_repeat_is_held_once(tmp_path):
    original = MODELS["tied"]()
    original.save_pretrained(tmp_path)
    state = {name: value.clone() for name, value in original.state_dict().items()}
    safetensors.save_file(state, tmp_path / "model.safetensors")
    model, info = nybble.from_pretrained(
        tmp_path, quantization_config=nybble.NybbleConfig(head="int8"), output_loading_info=True
    )
    assert is_held_once(model)
    assert not any(info.values())
    assert torch.equal(logits(model), logits(quantized_copy(original, head="int8")))


@pytest.mark.parametrize("family", ["tied", "untied", "transposed"])
def test_the_command_gives_the_same_model(family, tmp_path):
    original = MODELS[family]()
    original.save_pretrained(tmp_path / "dense")
    flags = ("--embeddings", "int8", "--head", "int8", "--format-for", "mlp=fp8")
    quantize(tmp_path / "dense", tmp_path / "packed", "nvfp4", *flags)
    model = quantized_copy(original, embeddings="int8", head="int8", format_for={"mlp": "fp8"})
    loaded = nybble.from_pretrained(tmp_path / "packed")
    assert formats_of(loaded) == formats_of(model)
    assert torch.equal(logits(loaded), logits(model))


def test_either_table_may_be_packed_alone():
    assert "lm_head" not in formats_of(quantized_copy(tiny_llama(), embeddings="int8"))
    assert "model.embed_tokens" not in formats_of(quantized_copy(tiny_llama(), head="int8"))
    assert formats_of(quantized_copy(MODELS["tied"](), head="int8"))["model.embed_tokens"] == "int8"


def test_a_table_that_cannot_be_packed_is_refused():
    with pytest.raises(ValueError, match="they are tied"):
        quantized_copy(MODELS["tied"](), embeddings="int8", head="fp8")
    with pytest.raises(ValueError, match="`head` is 'fp8', but the model declares none"):
        quantized_copy(tiny_llama().model, head="fp8")
    with pytest.raises(ValueError, match="fp9"):
        nybble.NybbleConfig(embeddings="fp9")


def test_a_head_that_an_adapter_has_changed_is_saved_beside_its_embeddings(tmp_path):
    tuned = with_lora(quantized_copy(MODELS["tied"](), embeddings="int8"), target_modules=["lm_head"])
    with pytest.warns(UserWarning, match="requantizing"):
        model = nybble.merge_lora(tuned, requantize=True)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(nybble.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
def test_packed_embeddings_can_be_adapted(option):
    options = {"target_modules": ["q_proj"]} | {option: ["embed_tokens"]}
    original = tiny_llama()
    model = quantized_copy(original, embeddings="int8")
    gradients = []
    for each in (dense_twin(original, model), model):
        each = with_lora(each, **options)
        each(token_ids(), labels=token_ids()).loss.backward()
        gradients.append({n: x.grad for n, x in each.named_parameters() if x.requires_grad and "embed" in n})
    assert gradients[0]
    torch.testing.assert_close(*gradients)


def test_peft_is_not_left_to_untie_a_packed_table():
    with pytest.raises(ValueError, match="skip="):
        with_lora(
            quantized_copy(MODELS["tied"](), head="int8"),
            modules_to_save=["embed_tokens"],
            ensure_weight_tying=True,
        )


@pytest.mark.parametrize("table", ["embed_tokens", "lm_head"])
@pytest.mark.parametrize("skips", [False, True])
def test_an_adapter_on_a_table_loads_into_the_packed_one(table, skips, tmp_path):
    quantized_copy(tiny_llama(), embeddings="int8", head="int8").save_pretrained(tmp_path / "model")
    config = nybble.NybbleConfig(skip=[table] if skips else [])
    base = nybble.from_pretrained(tmp_path / "model", quantization_config=config)
    tuned = with_lora(base, target_modules=["q_proj", table])
    tuned.save_pretrained(tmp_path / "adapter")
    beside = nybble.from_pretrained(tmp_path / "model")
    beside.load_adapter(str(tmp_path / "adapter"))
    for model in (beside, nybble.from_pretrained(tmp_path / "adapter")):
        assert_near(logits(model), logits(tuned))


def test_formats_by_pattern(tmp_path):
    original = tiny_llama()
    recipe = {
        "format": "int4",
        "block_size": 32,
        "format_for": {"mlp": "nvfp4", "layers.0.mlp.down_proj": "fp8"},
    }
    model = quantized_copy(original, **recipe)
    formats = formats_of(model)
    assert [formats[f"model.layers.{i}.mlp.down_proj"] for i in range(2)] == ["fp8", "nvfp4"]
    assert list(formats.values()).count("int4") == 8
    alone = quantized_copy(original, "nvfp4")
    assert_same_weight(model.model.layers[1].mlp.up_proj.weight, alone.model.layers[1].mlp.up_proj.weight)

    original.save_pretrained(tmp_path / "dense")
    model.save_pretrained(tmp_path / "packed")
    config = nybble.NybbleConfig.from_dict(nybble.NybbleConfig(**recipe).to_dict())
    for folder, given in (("dense", config), ("packed", None)):
        loaded = nybble.from_pretrained(tmp_path / folder, quantization_config=given)
        assert formats_of(loaded) == formats
        assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize(("pattern", "cause"), [("k_proj", "q_proj"), ("absent", "absent")])
def test_a_pattern_that_cannot_be_followed_is_refused(pattern, cause):
    with pytest.raises(ValueError, match=cause):
        quantized_copy(tiny_llama(), format_for={pattern: "fp8"})


@pytest.mark.parametrize("family", ["tied", "scaled", "transposed", "mixtral", "gpt_oss", "llama4_text"])
def test_dequantize_gives_the_model_that_transformers_would_have(family, tmp_path):
    original = MODELS[family]() if family in MODELS else tiny_experts(family)
    quantized_copy(original, "fp8", embeddings="fp8").save_pretrained(tmp_path / "packed")
    model = nybble.from_pretrained(tmp_path / "packed")
    twin = dense_twin(original, model)
    assert model.dequantize() is model
    torch.testing.assert_close(dict(model.named_parameters()), dict(twin.named_parameters()), rtol=0, atol=0)
    assert all(value.requires_grad for value in model.parameters())
    assert_near(logits(model), logits(twin))
    model.save_pretrained(tmp_path / "dense")
    assert_near(logits(type(original).from_pretrained(tmp_path / "dense")), logits(twin))


def test_dequantize_takes_a_type():
    model = quantized_copy(tiny_llama()).dequantize(torch.bfloat16)
    assert {value.dtype for value in model.parameters()} == {logits(model).dtype} == {torch.bfloat16}


@pytest.mark.parametrize("family", ["tied", "untied"])
@pytest.mark.parametrize("format", [None, "int8"])
def test_resizing_keeps_the_rows_that_were_there(family, format, tmp_path):
    model = quantized_copy(MODELS[family](), embeddings=format, head=format)
    before, packed = logits(model), formats_of(model)
    model.resize_token_embeddings(256, pad_to_multiple_of=64)
    assert formats_of(model) == packed
    model.resize_token_embeddings(260, mean_resizing=False)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "tied")
    assert len(formats_of(model)) == 14
    assert_near(logits(model)[..., :256], before)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(nybble.from_pretrained(tmp_path)), logits(model))
