"""The examples, on a real model."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(monkeypatch, capsys):
    def run_script(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def test_a_real_model_in_nvfp4_answers_sensibly(run, smollm):
    output = run("examples/generate.py", smollm, "--format", "nvfp4")
    assert "packed  210 weights" in output
    assert "Paris" in output


def test_a_short_lora_run_lowers_the_loss(run, smollm, tmp_path):
    pytest.importorskip("peft")
    output = run("examples/finetune.py", smollm, tmp_path, "--format", "nvfp4")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2
    assert "lora_A" in run("examples/generate.py", tmp_path, "--format", "nvfp4")
