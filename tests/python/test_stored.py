"""What users stored with a release opens with its values, and what they store today names nothing private."""

import io
import pickle
import subprocess
import sys

import pytest
import torch

import nybble
from support import assert_near, logits, quantized_copy, random_packed, random_weight, tiny_experts, with_lora

load_file = pytest.importorskip("safetensors.torch").load_file

PICKLED_MODELS = {"moe.pt": "moe", "lora.pt": "lora"}
CHECKPOINTS = {"moe-saved": "moe", "moe-command": "moe-command", "gpt2-command": "gpt2-command"}
LAYERS_AND_TENSORS = ["modules.pt", "state_dict.pt", "tensors.pt"]


def expected(release):
    return load_file(release / "expected.safetensors")


def assert_values(weight, values):
    assert torch.equal(nybble.dequantize(weight, values.dtype), values)


@torch.no_grad()
def assert_logits(model, release, name):
    values = expected(release)
    actual = model.eval()(values["input_ids"]).logits
    assert actual.dtype == torch.bfloat16
    # Another processor may add in another order, and so round a value the other way.
    assert_near(actual.float(), values[f"{name}.logits"], 2 * torch.finfo(actual.dtype).eps)


def test_every_stored_file_has_a_test(releases):
    for release in releases:
        files = {path.name for path in release.iterdir()}
        assert files == {"expected.safetensors", *PICKLED_MODELS, *CHECKPOINTS, *LAYERS_AND_TENSORS}


def test_layers_and_their_state_dict(releases):
    for release in releases:
        layers, values = torch.load(release / "modules.pt", weights_only=False), expected(release)
        assert layers
        for name, layer in layers.items():
            assert_values(layer.weight, values[name])
            layer.reset_parameters()
        layers.load_state_dict(torch.load(release / "state_dict.pt", weights_only=True))
        for name, layer in layers.items():
            assert_values(layer.weight, values[name])


def test_both_forms_of_a_weight(releases):
    for release in releases:
        weights = torch.load(release / "tensors.pt", weights_only=True).values()
        assert {type(weight) for weight in weights} == {nybble.QuantizedTensor, nybble.PackedWeight}
        for weight in weights:
            assert_values(weight, expected(release)["tensors"])


@pytest.mark.parametrize("file", PICKLED_MODELS)
def test_pickled_models(releases, file, tmp_path):
    pytest.importorskip("peft")
    for release in releases:
        model = torch.load(release / file, weights_only=False)
        assert_logits(model, release, PICKLED_MODELS[file])
        model.save_pretrained(tmp_path / release.name)
        assert not any("._" in name for name in names_in_pickle(model))


@pytest.mark.parametrize("folder", CHECKPOINTS)
def test_checkpoints(releases, folder):
    pytest.importorskip("transformers")
    for release in releases:
        assert_logits(nybble.from_pretrained(release / folder), release, CHECKPOINTS[folder])


def test_an_old_name_opens_before_nybble_is_imported():
    program = r"import pickle; print(pickle.loads(b'cnybble._experts\n_run_routed\n.').__module__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "nybble.experts\n"


@pytest.mark.parametrize(
    "name",
    [
        *("_experts._run_llama4", "_experts._run_routed", "_models.Footprint"),
        *("_peft.LoraA", "_peft.LoraLinear", "_transformers._AsStored", "_transformers._Quantizer"),
    ],
)
def test_private_names_of_old_pickles_lead_to_public_objects(name):
    pytest.importorskip("peft")
    found = pickle.loads("cnybble.{}\n{}\n.".format(*name.split(".")).encode())
    (today,) = names_in_pickle(found)
    assert "._" not in today


def names_in_pickle(value):
    named = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in named if name.startswith("nybble.")}


def test_new_pickles_name_only_public_objects(tmp_path):
    """Users' pickles hold these names, so none may move."""
    quantized_copy(tiny_experts("mixtral")).save_pretrained(tmp_path)
    bases = [nybble.from_pretrained(tmp_path), quantized_copy(tiny_experts("llama4_text"))]
    models = [with_lora(base, target_modules=["q_proj"]) for base in bases]
    for model in models:
        assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
    others = [random_weight(1, 16), random_packed(1, 16), nybble.compat.bitsandbytes.Linear4bit(64, 1).cpu()]
    named = names_in_pickle([models, others, nybble.footprint(models[0])])
    assert {name.removeprefix("nybble.") for name in named} == {
        *("Footprint", "NybbleConfig", "PackedWeight", "QuantizedTensor", "pack_like_state_dict"),
        *(
            "nn.Linear",
            "nn.GroupedLinear",
            "compat.bitsandbytes.Linear4bit",
            "compat.bitsandbytes.Packed4bit",
        ),
        *("experts.run_routed", "experts.run_llama4"),
        *("integrations.peft.LoraA", "integrations.peft.LoraLinear"),
        *("integrations.transformers.AsStoredConfig", "integrations.transformers.Quantizer"),
        "integrations.transformers.blank_block",
    }
