"""Runs the real vLLM on the CPU, on loopback only. `scripts/test-vllm` makes its environment."""

import os
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SCRATCH = tempfile.TemporaryDirectory(prefix="nybble-vllm-")


def declare_plug_ins():
    """The package in a build folder is not installed, so its entry point is copied from pyproject.toml."""
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    points = project["entry-points"]["vllm.general_plugins"] | {"cpu_operators": "cpu_operators:register"}
    folder = Path(SCRATCH.name, "nybble_tests-0.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text("Name: nybble_tests\nVersion: 0\n")
    lines = ["[vllm.general_plugins]", *(f"{name} = {target}" for name, target in points.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines))
    sys.path.append(SCRATCH.name)
    paths = [os.environ.get("PYTHONPATH"), SCRATCH.name, str(HERE)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


declare_plug_ins()
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",  # The tests fork, which a pool of threads would not survive.
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CACHE_ROOT=SCRATCH.name,
    VLLM_CONFIG_ROOT=SCRATCH.name,
)


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """Gives the folder of a family's unquantized model."""
    import checkpoints

    root = tmp_path_factory.mktemp("originals")
    return lambda family: (
        root / family if (root / family).exists() else checkpoints.write(family, root / family)
    )


@pytest.fixture
def quantized(original, tmp_path_factory):
    """Gives the folder that `nybble quantize` writes for a family and the command's options."""
    import checkpoints

    def quantize(family, options):
        folder = tmp_path_factory.mktemp("quantized") / family
        checkpoints.nybble_command("quantize", original(family), folder, "--format", *options.split())
        return folder

    return quantize
