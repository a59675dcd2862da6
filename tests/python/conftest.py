import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import nybble
from nybble import _testing

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Peaks of resident memory repeat in a young process, but stray by megabytes after other tests."""
    items.sort(key=lambda item: item.get_closest_marker("first") is None)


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


def _folder_named_by(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def vectors():
    """The folder of known answers that the peers' own code made."""
    return _folder_named_by("NYBBLE_TEST_VECTORS")


@pytest.fixture(scope="session")
def releases():
    """For each release, the folder of files that it wrote."""
    folders = sorted(path for path in _folder_named_by("NYBBLE_TEST_STORED").iterdir() if path.is_dir())
    assert folders
    return folders


def _download(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")


@pytest.fixture(scope="session")
def smollm():
    """The folder of a small real model."""
    return _download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def minilm():
    return _download("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def flan_t5():
    return _download("google/flan-t5-small")


@pytest.fixture
def enabled(monkeypatch):
    """`nybble.enable()`, for one test."""
    pytest.importorskip("transformers")
    monkeypatch.setattr("nybble.integrations._hosts._is_enabled", False)
    nybble.enable()
