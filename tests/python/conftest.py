import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from nybble import _testing

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def _require_cuda():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    if not _testing.kernels("cuda"):
        pytest.skip("this build of nybble has no kernels for the GPU")
    return "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return _require_cuda() if request.param == "cuda" else "cpu"


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def cuda():
    return _require_cuda()


@pytest.fixture(scope="session")
def vectors():
    """The folder of known answers that the peers' own code made."""
    folder = os.environ.get("NYBBLE_TEST_VECTORS")
    if not folder:
        pytest.skip("NYBBLE_TEST_VECTORS is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def smollm():
    """The folder of a small real model."""
    hub = pytest.importorskip("huggingface_hub")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return Path(hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")
