"""peft's LoRA on packed experts, beside plain peft on the dequantized model."""

import copy

import pytest
import torch

import nybble
from support import (
    assert_near,
    assert_same_weight,
    dense_twin,
    every_format,
    gradients,
    logits,
    quantized_copy,
    tiny_experts,
    token_ids,
    with_lora,
)

peft = pytest.importorskip("peft")

STACKS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CONFIGS = {
    "all-linear": ("qwen3_moe", {}),
    "names": ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "pattern": ("qwen3_moe", {"target_modules": ".*(q|gate|up)_proj", "r": 3, "use_rslora": True}),
    "old name": ("mixtral", {"target_modules": ["q_proj", "w2"]}),
    "one stack": ("gpt_oss", {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"]}),
    "both stacks": ("gpt_oss", STACKS),
    "llama4": ("llama4_text", STACKS),
}
every_config = pytest.mark.parametrize(("family", "options"), CONFIGS.values(), ids=CONFIGS)


def twins(family, format="nvfp4", device="cpu"):
    original = tiny_experts(family)
    packed = quantized_copy(original, format, device)
    return packed, dense_twin(original, packed)


def assert_same_gradients(model, twin, tolerance=1e-4):
    actual, expected = gradients(model), gradients(twin)
    assert actual.keys() == expected.keys()
    assert any("experts" in name and grad.any() for name, grad in actual.items())
    for name in actual:
        assert_near(actual[name], expected[name], tolerance)


@every_format
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_gradients_are_those_of_the_dequantized_model(device, family, format):
    model, twin = (with_lora(each, **STACKS) for each in twins(family, format, device))
    model.gradient_checkpointing_enable()
    assert_same_gradients(model, twin)


def test_a_block_learns_in_bfloat16(device):
    """One block, so that both route alike. Some of its experts get no token."""
    blocks = [
        with_lora(each.bfloat16(), **STACKS).get_submodule("model.model.layers.0.mlp.experts")
        for each in twins("qwen3_moe", device=device)
    ]
    x = torch.randn(37, 128, device=device).bfloat16().requires_grad_()
    routing = (
        torch.tensor([[3, 1]] * 30 + [[1, 2]] * 7, device=device),
        torch.rand(37, 2, device=device).bfloat16(),
    )
    actual, expected = (
        torch.autograd.grad(each(x, *routing), [x, *(p for p in each.parameters() if p.requires_grad)], x)
        for each in blocks
    )
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair, 4 * torch.finfo(torch.bfloat16).eps)


@every_config
def test_adapters_pass_between_packed_and_dense_models(family, options, tmp_path):
    bases = twins(family)
    model, twin = (with_lora(copy.deepcopy(each), **options) for each in bases)
    assert_same_gradients(model, twin)
    assert model.get_nb_trainable_parameters() == twin.get_nb_trainable_parameters()
    for trained, other in ((model, bases[1]), (twin, bases[0])):
        trained.save_pretrained(tmp_path)
        assert_near(logits(peft.PeftModel.from_pretrained(other, tmp_path)), logits(trained.eval()))


@every_config
def test_merging(family, options):
    model = with_lora(twins(family)[0], **options)
    expected, packed = logits(model), nybble.footprint(model).packed
    assert_near(logits(nybble.merge_lora(copy.deepcopy(model))), expected, 1e-4)
    model.merge_adapter()
    assert_near(logits(model), expected, 1e-4)
    model.unmerge_adapter()
    assert nybble.footprint(model).packed == packed
    assert_near(logits(model), expected)
    assert_near(logits(model.merge_and_unload()), expected, 1e-4)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_requantizing(family):
    packed = twins(family, "int8")[0]
    unchanged = nybble.merge_lora(with_lora(copy.deepcopy(packed), size=0, **STACKS), requantize=True)
    for path in nybble.footprint(packed).packed:
        assert_same_weight(unchanged.get_submodule(path).weight, packed.get_submodule(path).weight)
    with pytest.warns(UserWarning, match=r"requantizing kept (9\d|100)%"):
        nybble.merge_lora(with_lora(packed, size=0.1, **STACKS), requantize=True)


def test_several_adapters_are_switched_and_disabled():
    def outputs(base):
        model = with_lora(base, **STACKS)
        model.add_adapter("second", peft.LoraConfig(init_lora_weights=False, **STACKS))
        for names in (["second"], ["default", "second"]):
            model.base_model.set_adapter(names)
            yield logits(model)
        with model.disable_adapter():
            yield logits(model)
        yield logits(model.unload())

    packed, twin = twins("mixtral")
    for pair in zip(list(outputs(packed)), list(outputs(twin)), strict=True):
        assert_near(*pair, 1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_merged_checkpoint_is_saved(family, tmp_path):
    quantized_copy(tiny_experts(family)).save_pretrained(tmp_path / "base")
    for options in (STACKS, {}):
        model = with_lora(nybble.from_pretrained(tmp_path / "base"), **options)
        expected = logits(model)
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
        assert_near(logits(nybble.from_pretrained(tmp_path / "merged")), expected, 1e-4)


def test_trls_trainer_trains_resumes_and_merges(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.models.WordLevel({str(n): n for n in range(256)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="1", pad_token="0"
    )
    base = quantized_copy(tiny_experts("qwen3_moe"))

    def train(**resume):
        torch.manual_seed(0)
        arguments = trl.SFTConfig(
            tmp_path, max_steps=6, save_steps=3, use_cpu=True, bf16=False, report_to=[], disable_tqdm=True
        )
        trainer = trl.SFTTrainer(
            copy.deepcopy(base),
            arguments,
            train_dataset=datasets.Dataset.from_dict({"input_ids": token_ids().tolist()}),
            processing_class=tokenizer,
            optimizer_cls_and_kwargs=(nybble.optim.AdamW8bit, {"lr": 1e-2}),
            peft_config=peft.LoraConfig(target_modules="all-linear"),
        )
        trainer.train(**resume)
        return trainer.model.eval()

    model, resumed = train(), train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert any(value.any() for name, value in model.named_parameters() if "experts.lora_B" in name)
    before, after = (each(token_ids(), labels=token_ids()).loss for each in (base, model))
    assert after < 0.9 * before
    assert torch.equal(logits(resumed), logits(model))
    assert_near(logits(resumed.merge_and_unload()), logits(model), 1e-4)
