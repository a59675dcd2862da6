"""`nybble evaluate`."""

import shutil

import pytest
import torch

import nybble
from accuracy_support import ask, save, save_llama, tokenizer, with_structure, write_text
from command_support import assert_refused, command, quantize, quantized_layers, run
from nybble import _native
from nybble._accuracy import evaluation, text
from support import quantized_copy, tiny_experts, tiny_llama

transformers = pytest.importorskip("transformers")
tiny = pytest.importorskip("sweep.tiny")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("evaluate")
    quantize(save_llama(root / "original"), root / "model", "nf4")
    write_text(root / "text.txt")
    return root


def evaluate(files, **request):
    usual = {
        "model": files / "model",
        "original": files / "original",
        "text": files / "text.txt",
        "layers": 0,
    }
    return ask(command="evaluate", **usual | request)


@torch.no_grad()
def test_the_figures_are_those_of_their_definitions(files):
    original = transformers.AutoModelForCausalLM.from_pretrained(files / "original", dtype=torch.float32)
    model = nybble.from_pretrained(files / "model", dtype=torch.float32)
    windows = text.read_windows(files / "text.txt", original, tokenizer(), 1600, 512)
    wanted, found = (each(windows, labels=windows) for each in (original, model))
    p, q = (torch.distributions.Categorical(logits=each.logits[:, :-1].double()) for each in (wanted, found))
    divergences = torch.distributions.kl_divergence(p, q).mean(1)

    result = evaluate(files)
    assert (result["windows"], result["tokens"]) == (4, 4 * 399)
    assert result["kl"] == pytest.approx(divergences.mean().item(), rel=0.01)
    assert result["kl_error"] == pytest.approx(divergences.std().item() / 2, rel=0.05)
    assert result["top1"] == pytest.approx(p.mode.eq(q.mode).float().mean().item(), abs=0.002)
    assert result["perplexity"] == pytest.approx(found.loss.exp().item(), rel=1e-5)
    assert result["original_perplexity"] == pytest.approx(wanted.loss.exp().item(), rel=1e-5)


def test_a_model_equals_itself_on_its_own_text(files, device):
    result = evaluate(files, model=files / "original", text=None, tokens=512, device=device)
    assert result["kl"] == pytest.approx(0, abs=1e-6)
    assert result["top1"] == 1


@pytest.mark.parametrize(
    ("family", "loud", "pattern"),
    [
        ("llama", "layers.1.mlp.down_proj", "layers.1.mlp.down_proj"),
        ("llama", "layers.0.self_attn.v_proj", "layers.0.self_attn.[qkv]*proj"),
        ("qwen3_moe", "layers.0.mlp.experts.down_proj", "layers.0.mlp.experts"),
    ],
)
def test_the_layer_that_is_to_blame_comes_first(device, family, loud, pattern):
    original = with_structure(tiny_llama() if family == "llama" else tiny_experts(family))
    model = quantized_copy(original, "int8", device, format_for={pattern: "mxfp4"})
    assert model.model.get_submodule(loud).weight.format == "mxfp4"
    windows = torch.randint(256, (4, 64))
    layers = evaluation.costliest_layers(model, original, windows, 99)
    total = evaluation.compare(model, original, windows)["kl"]
    assert layers[0]["pattern"] == pattern
    assert sum(layer["bytes"] for layer in layers) == sum(nybble.footprint(model).packed.values())
    if family == "llama":  # A change of route has no slope.
        assert sum(layer["kl"] for layer in layers) == pytest.approx(total, rel=0.1)


def test_the_command_prints_patterns_that_quantize_takes(files, tmp_path):
    arguments = ["--original", files / "original", "--text", files / "text.txt", "--layers", 3]
    printed = run("evaluate", files / "model", *arguments, "--device", "cpu").stdout
    assert "on 1596 tokens" in printed
    patterns = [line.split()[0] for line in printed.splitlines()[-3:]]
    quantize(
        files / "original", tmp_path / "out", "nvfp4", *(f"--format-for={each}=fp8" for each in patterns)
    )
    assert sum(q.format == "fp8" for q in quantized_layers(tmp_path / "out").values()) >= 3


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek_v3"])
def test_each_pattern_names_its_own_layers_in_the_files(files, tmp_path, family):
    """Loading renames the experts of the first two, and engines fuse only some of the third's attention."""
    source = save(tiny.build(family)[0], tmp_path / "source")
    quantize(source, tmp_path / "model", "nvfp4")
    (tmp_path / "text").write_text("w3 w4 w5 " * 200)
    request = {"model": tmp_path / "model", "original": source, "text": tmp_path / "text"}
    patterns = [layer["pattern"] for layer in evaluate(files, layers=99, **request)["layers"]]
    for name in quantized_layers(tmp_path / "model"):
        assert sum(_native.matches(pattern, name) for pattern in patterns) == 1
    quantize(source, tmp_path / "out", "nvfp4", *(f"--format-for={each}=fp8" for each in patterns[::2]))


def test_layers_are_weighed_in_float16(cuda):
    original = with_structure(tiny_llama()).half()
    model, windows = quantized_copy(original, "int4", cuda), torch.randint(256, (2, 512))
    parts = sum(layer["kl"] for layer in evaluation.costliest_layers(model, original, windows, 99))
    assert parts == pytest.approx(evaluation.compare(model, original, windows)["kl"], rel=0.1)


def test_gradients_that_are_not_numbers_are_refused():
    original = tiny_llama()
    model = quantized_copy(original)
    model.model.norm.register_full_backward_hook(lambda _, inputs, __: (inputs[0] * torch.nan,))
    with pytest.raises(ValueError, match="cannot be weighed"):
        evaluation.costliest_layers(model, original, torch.randint(256, (2, 8)), 1)


def test_what_cannot_be_compared_is_refused(files, tmp_path):
    other = save(tiny_llama(num_hidden_layers=1), tmp_path / "other")
    assert "give the one that it was made from" in evaluate(files, original=other)["error"]
    assert "absent.txt cannot be read" in evaluate(files, text=tmp_path / "absent.txt")["error"]
    tiny_llama().save_pretrained(tmp_path / "bare")
    assert "tokenizer" in evaluate(files, original=tmp_path / "bare")["error"]
    encoder = save(tiny_llama().model, tmp_path / "encoder")
    assert "does not predict the next token" in evaluate(files, original=encoder)["error"]


def test_the_command_alone_says_how_to_get_pytorch(files, tmp_path):
    alone = shutil.copy(command(), tmp_path)
    assert_refused(
        ["evaluate", files / "model", "--original", files / "original"], "pip install", executable=alone
    )
    arguments = ["quantize", files / "original", tmp_path / "out", "--format", "nf4", "--calibrate"]
    assert_refused(arguments, "pip install", executable=alone)
