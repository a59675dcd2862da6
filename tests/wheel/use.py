"""Quantizes a model and multiplies, with the package and the command that this Python has installed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

import nybble

assert Path(nybble.__file__).is_relative_to(sys.prefix)
assert Path(nybble.__file__).with_name("py.typed").exists()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256))
x = torch.randn(8, 256)
expected = model(x)
nybble.quantize_model(model, "nvfp4")
assert isinstance(model[0], nybble.nn.Linear)
assert 0.01 < (model(x) - expected).norm() / expected.norm() < 0.2


def command(*arguments):
    return json.loads(subprocess.check_output([Path(sys.prefix, "bin/nybble"), *arguments, "--json"]))


wanted = {f"sm_{number}" for number in os.environ.get("TARGETS", "").split(";") if number}
wanted |= set(filter(None, os.environ.get("HIP_TARGETS", "").split(";")))
targets = command("info")["targets"]
assert wanted <= set(targets)
assert command("bench", "--gemm", "8x64x64", "--layout", "mk_nk")["results"]
# The command runs a script to download, which must find this environment's Python.
offline = os.environ | {"HF_HUB_OFFLINE": "1", "PATH": ""}
absent = subprocess.run(
    [Path(sys.prefix, "bin/nybble"), "inspect", "no/model"], env=offline, capture_output=True
)
assert b"the Hub's client says" in absent.stderr, absent.stderr
print(f"nybble {nybble.__version__} works on Python {sys.version.split()[0]}, for {' '.join(targets)}")
