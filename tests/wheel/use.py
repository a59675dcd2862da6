"""Quantizes a model and multiplies, with the package and the command that this Python has installed."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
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


# A Python that is emulated cannot start a program for its own processor by itself.
PROGRAM = [*shlex.split(os.environ.get("EMULATOR", "")), Path(sys.prefix, "bin/nybble")]


def command(*arguments):
    return json.loads(subprocess.check_output([*PROGRAM, *arguments, "--json"]))


def write_model(folder, name, weight):
    data = bytes(weight.view(torch.uint8).flatten().tolist())
    entry = {"dtype": "F32", "shape": weight.shape, "data_offsets": [0, len(data)]}
    header = json.dumps({name: entry}).encode().ljust(256)
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    (folder / "config.json").write_text('{"model_type": "llama"}')


with tempfile.TemporaryDirectory() as place:
    source, output = Path(place, "source"), Path(place, "output")
    name, weight = "model.layers.0.mlp.up_proj.weight", torch.randn(512, 256)
    write_model(source, name, weight)
    source.chmod(0o700)
    # The second run replaces what the first has written.
    for format in ("nf4", "mxfp4"):
        command("quantize", source, output, "--format", format, "--scale-rule", "absmax", "--force")
        stored = nybble.load(output)[name]
        assert stored.format == format
        assert torch.equal(stored.codes, nybble.quantize(weight, format).codes)
    assert output.stat().st_mode & 0o077 == 0
    assert sorted(Path(place).iterdir()) == [output, source]


wanted = {f"sm_{number}" for number in os.environ.get("TARGETS", "").split(";") if number}
wanted |= set(filter(None, os.environ.get("HIP_TARGETS", "").split(";")))
targets = command("info")["targets"]
assert wanted <= set(targets)
assert command("bench", "--gemm", "8x64x64", "--layout", "mk_nk")["results"]
# The command runs a script to download, which must find this environment's Python.
offline = os.environ | {"HF_HUB_OFFLINE": "1", "PATH": ""}
absent = subprocess.run([*PROGRAM, "inspect", "no/model"], env=offline, capture_output=True)
assert b"the Hub's client says" in absent.stderr, absent.stderr
print(f"nybble {nybble.__version__} works on Python {sys.version.split()[0]}, for {' '.join(targets)}")
