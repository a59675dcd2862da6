"""Under a ROCm build of PyTorch, "cuda" means the devices of the HIP runtime that it has loaded."""

import ctypes
import sys

import torch

ctypes.CDLL(sys.argv[1])
torch.version.hip = "7.0"

from nybble import _testing  # noqa: E402

assert _testing.kernels("cuda") == ["matrix_16x32", "matrix_64x128", "fma"]
assert _testing.kernels("cuda:2") == ["fma"]
