"""Which layers the plug-in permits to round their activations, and whose gates it takes over."""

import types

import pytest
import torch

import engine
from nybble import _native
from nybble.integrations.vllm import _gates, _internals


def permissions_of_one_answer(llm):
    """The engine has a process of its own, so nothing needs undoing."""
    seen = set()

    def watch(name, place):
        def call(*arguments, original=getattr(_native, name)):  # noqa: B008
            seen.add((name, arguments[place]))
            return original(*arguments)

        setattr(_native, name, call)

    watch("linear", -1)
    watch("fused_linear", -2)
    watch("expert_block", -2)
    engine.answer(llm)
    return seen


@pytest.mark.parametrize(
    ("family", "recipe", "setting", "expected"),
    [
        ("qwen3", "int4 --activations int8", None, {("linear", "int8"), ("fused_linear", "int8")}),
        ("qwen3", "fp8 --activations fp8", "exact", {("linear", None), ("fused_linear", None)}),
        (  # Only the attention declares any, and the head stays exact.
            "qwen3_moe",
            "nvfp4 --format-for self_attn=int8 --head nvfp4 --activations int8",
            "fp8",
            {("linear", "int8"), ("expert_block", "fp8"), ("linear", None)},
        ),
    ],
)
def test_the_checkpoint_decides_and_then_the_setting(quantized, family, recipe, setting, expected):
    options = {"additional_config": {"nybble_activations": setting} if setting else {}}
    assert engine.run(quantized(family, recipe), permissions_of_one_answer, **options) == expected


def test_a_setting_that_no_kernel_follows_is_reported(quantized, monkeypatch):
    def refuse(message, *arguments):
        raise UserWarning(message % arguments)

    monkeypatch.setattr(_internals.logger, "warning_once", refuse)
    with pytest.raises(UserWarning, match="is 'int8', but some nvfp4 layers stay exact"):
        engine.run(quantized("qwen3", "nvfp4"), additional_config={"nybble_activations": "int8"})


def test_a_module_that_checks_its_input_keeps_its_own_gate():
    class Plain(torch.nn.Module):
        gate_up_proj = down_proj = types.SimpleNamespace(return_bias=False)

        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_up_proj(x)))

    class Strict(Plain):
        def forward(self, x):
            assert isinstance(x, torch.Tensor)
            return super().forward(x)

    assert _gates._only_gates_between(Plain())
    assert not _gates._only_gates_between(Strict())
