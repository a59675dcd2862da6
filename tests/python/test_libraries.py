"""Libraries that load models themselves run real ones packed, and agree with the dequantized model."""

import shutil

import pytest
import torch

import nybble
from command_support import quantize, run
from support import assert_near

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("enabled")

SENTENCES = ["The capital of France is Paris.", "Four bits hold one of sixteen values."]


def packed_and_decoded(source, folder):
    """In mxfp8, whose values bfloat16 holds exactly."""
    quantize(source, folder / "packed", "mxfp8")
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
    inputs = transformers.AutoTokenizer.from_pretrained(flan_t5)(
        "Translate to German: How old are you?", return_tensors="pt"
    )
    packed, decoded = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(each, dtype=torch.float32)
        for each in packed_and_decoded(flan_t5, tmp_path)
    )
    assert torch.equal(*(each.generate(**inputs, max_new_tokens=6) for each in (packed, decoded)))
    assert count_packed(packed) == 128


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

    def train(folder):
        settings = {"max_steps": 2, "logging_steps": 1, "learning_rate": 1e-3, "save_strategy": "no"}
        settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
        torch.manual_seed(0)
        trainer = trl.SFTTrainer(
            folder,
            trl.SFTConfig(tmp_path, **settings),
            train_dataset=datasets.Dataset.from_dict({"text": SENTENCES[:1]}),
            peft_config=peft.LoraConfig(target_modules=["down_proj"], layers_to_transform=[28, 29]),
        )
        trainer.train()
        return torch.tensor([step["loss"] for step in trainer.state.log_history[:2]]), trainer.model

    (losses, model), (expected, _) = map(train, folders)
    assert_near(losses, expected, 1e-3)
    assert losses[1] < losses[0]
    assert count_packed(model) == 210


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
