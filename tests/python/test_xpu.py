"""A tensor on PyTorch's `xpu` that nybble cannot serve. tests/sycl has those that it can."""

import os
import subprocess
import sys

PROGRAM = """
import torch

torch._C._xpu_getCurrentRawStream = lambda index: 0
empty = torch.empty
torch.empty = lambda *shape, device=None, **options: empty(*shape, **options)
import nybble

torch.Tensor.is_cpu, torch.Tensor.is_xpu, torch.Tensor.get_device = False, True, lambda _: 0
nybble.quantize(torch.ones(4, 64), "nf4")
"""


def test_the_error_names_what_is_missing():
    no_devices = os.environ | {"NYBBLE_SYCL_CPU": "0", "ONEAPI_DEVICE_SELECTOR": "opencl:cpu"}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=no_devices, capture_output=True, text=True)
    without_sycl = "rebuild it with NYBBLE_SYCL=ON for Intel's GPUs, which PyTorch calls xpu\n"
    assert done.stderr.endswith((without_sycl, "there is no device sycl:0; this machine has 0\n"))
