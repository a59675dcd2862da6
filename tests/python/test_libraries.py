"""Libraries that load models themselves run real ones packed, and agree with the dequantized model."""

import shutil

import pytest
import torch

import nybble
from command_support import quantize, run
from support import assert_near, logits, quantized_copy, tiny_experts, tiny_llama

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("enabled")

SENTENCES = ["The capital of France is Paris.", "Four bits hold one of sixteen values."]


def packed_and_decoded(source, folder, *flags):
    """In mxfp8, whose values bfloat16 holds exactly."""
    quantize(source, folder / "packed", "mxfp8", *flags)
    run("convert", folder / "packed", folder / "decoded", "--to", "bfloat16")
    return str(folder / "packed"), str(folder / "decoded")


@pytest.fixture(scope="module")
def folders(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm")
    yield packed_and_decoded(smollm, folder)
    shutil.rmtree(folder)


def count_packed(model):
    return len(nybble.footprint(model).packed)


def test_pipeline(folders):
    packed, decoded = (
        transformers.pipeline("text-generation", each, dtype=torch.float32) for each in folders
    )
    arguments = {"text_inputs": "The capital of France is", "max_new_tokens": 3, "do_sample": False}
    answer = packed(**arguments)
    assert answer == decoded(**arguments)
    assert "Paris" in answer[0]["generated_text"]
    assert (count_packed(packed.model), count_packed(decoded.model)) == (210, 0)


def test_an_encoder_and_decoder(flan_t5, tmp_path):
    tables = ("--embeddings", "mxfp8", "--head", "mxfp8")
    inputs = transformers.AutoTokenizer.from_pretrained(flan_t5)(
        "Translate to German: How old are you?", return_tensors="pt"
    )
    packed, decoded = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(each, dtype=torch.float32)
        for each in packed_and_decoded(flan_t5, tmp_path, *tables)
    )
    assert torch.equal(*(each.generate(**inputs, max_new_tokens=6) for each in (packed, decoded)))
    assert count_packed(packed) == 130


def test_lm_eval(folders):
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    requests = [
        Instance("loglikelihood", {}, ("The capital of France is", x), 0) for x in (" Paris", " Rome")
    ]
    packed, decoded = (
        huggingface.HFLM(each, dtype="float32", device="cpu", batch_size=2) for each in folders
    )
    scores = [torch.tensor(each.loglikelihood(requests, disable_tqdm=True)) for each in (packed, decoded)]
    assert_near(*scores, 1e-4)
    assert count_packed(packed.model) == 210


def test_trl(folders, tmp_path):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    ids = transformers.AutoTokenizer.from_pretrained(folders[0])(SENTENCES[0]).input_ids

    def train(folder):
        settings = {"max_steps": 2, "logging_steps": 1, "learning_rate": 1e-3, "save_strategy": "no"}
        settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
        settings["dataset_kwargs"] = {"skip_prepare_dataset": True}  # That spends seconds on hashing.
        torch.manual_seed(0)
        trainer = trl.SFTTrainer(
            folder,
            trl.SFTConfig(tmp_path, **settings),
            train_dataset=datasets.Dataset.from_dict({"input_ids": [ids], "labels": [ids]}),
            peft_config=peft.LoraConfig(target_modules=["down_proj"], layers_to_transform=[28, 29]),
        )
        trainer.train()
        return torch.tensor([step["loss"] for step in trainer.state.log_history[:2]]), trainer.model

    (losses, model), (expected, _) = map(train, folders)
    assert_near(losses, expected, 1e-3)
    assert losses[1] < losses[0]
    assert count_packed(model) == 210


@pytest.mark.parametrize(
    ("family", "format", "dialect"), [("llama", "fp8", "deepseek"), ("gpt_oss", "mxfp4", None)]
)
def test_trl_decodes_a_checkpoint_only_if_its_user_asks(family, format, dialect, tmp_path):
    load = pytest.importorskip("trl.trainer.utils").create_model_from_path
    options = {"block_size": (128, 128)} if format == "fp8" else {}
    model = nybble.quantize_model(
        tiny_llama() if family == "llama" else tiny_experts(family), format, **options
    )
    model.save_pretrained(tmp_path, dialect=dialect)
    for architecture in (None, transformers.AutoModelForSequenceClassification):
        assert count_packed(load(str(tmp_path), architecture)) == count_packed(model)
    kind = transformers.FineGrainedFP8Config if format == "fp8" else transformers.Mxfp4Config
    assert count_packed(load(str(tmp_path), quantization_config=kind(dequantize=True))) == 0


@pytest.mark.parametrize("is_tied", [False, True])
def test_trl_gets_the_dense_head_that_its_losses_read(is_tied, tmp_path):
    load = pytest.importorskip("trl.trainer.utils").create_model_from_path
    model = quantized_copy(tiny_llama(tie_word_embeddings=is_tied), embeddings="int8", head="int8")
    model.save_pretrained(tmp_path)
    loaded = load(str(tmp_path))
    assert torch.equal(loaded.lm_head.weight, nybble.dequantize(model.lm_head.weight, torch.float32))
    assert count_packed(loaded) == count_packed(model) - 1
    assert_near(logits(loaded), logits(model))


def test_sentence_transformers(minilm, tmp_path):
    library = pytest.importorskip("sentence_transformers")

    def embed(model):
        return model.encode(SENTENCES, convert_to_tensor=True)

    model = library.SentenceTransformer(str(minilm), device="cpu")
    model.append(library.sentence_transformer.modules.Dense(384, 64))
    original = embed(model)
    nybble.quantize_model(model, "mxfp8").save(str(tmp_path / "saved"))
    loaded = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    assert torch.equal(embed(loaded), embed(model))
    assert torch.cosine_similarity(embed(loaded), original).min() > 0.99
    assert count_packed(loaded) == count_packed(model) == 37

    options = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
    packed, decoded = (
        library.SentenceTransformer(each, **options) for each in packed_and_decoded(minilm, tmp_path)
    )
    assert_near(embed(packed), embed(decoded))
    assert count_packed(packed) == 37
