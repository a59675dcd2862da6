"""nybble under a stand-in for PyTorch's XPU build: xpu_torch.py QUEUES_LIBRARY

PyTorch's `xpu` takes only real GPUs. But SYCL's CPU device reads the host's memory, so tensors on the CPU can
claim to be on `xpu`, beside a real queue.
"""

import contextlib
import ctypes
import sys
from unittest import mock

import torch

queues = ctypes.CDLL(sys.argv[1])
queues.test_queue.restype = ctypes.c_void_p
torch.version.xpu = "20250302"
torch._C._xpu_getCurrentRawStream = lambda index: queues.test_queue()
real_empty, allocated = torch.empty, []


def empty(*shape, device=None, **options):
    if device != torch.device("xpu:0"):
        return real_empty(*shape, device=device, **options)
    allocated.append(real_empty(*shape, **options))  # The CPU's allocator would not wait for the queue.
    return allocated[-1]


torch.empty = empty

import nybble  # noqa: E402
from nybble import _command, _testing  # noqa: E402


@contextlib.contextmanager
def on_xpu():
    count = len(allocated)
    with (
        mock.patch.multiple(torch.Tensor, is_cpu=False, is_xpu=True, get_device=lambda _: 0),
        mock.patch("torch.get_device_module", return_value=torch.xpu),
        mock.patch("torch.xpu.is_current_stream_capturing", return_value=False),
    ):
        yield
        queues.wait_for_queue()
    assert len(allocated) > count, "nothing came from PyTorch's allocator"


assert _testing.kernels("xpu") == ["fma"]
with mock.patch("torch.xpu.is_available", return_value=True):
    assert _command._device("auto") == _command._device("sycl:0") == torch.device("xpu:0")

torch.manual_seed(0)
weight, x = torch.randn(72, 256, dtype=torch.bfloat16), torch.randn(5, 256)
for format in ("nvfp4", "nf4"):
    with on_xpu():
        q = nybble.quantize(weight, format)
    wanted = nybble.quantize(weight, format)
    assert torch.equal(q.codes, wanted.codes)
    assert torch.equal(q.scales.float(), wanted.scales.float())
    with on_xpu():
        w = nybble.pack(q)
        values = nybble.dequantize(w, torch.float32)
    assert torch.equal(values, nybble.dequantize(wanted, torch.float32))

    # The multiply must follow what the current queue holds: here, a wait during which its input changes.
    late = torch.zeros_like(x)
    with on_xpu():
        nybble.linear(x, w)
        queues.hold_queue()
        y = nybble.linear(late, w)
        late.copy_(x)
        queues.release_queue()
    torch.testing.assert_close(y, x @ values.T, rtol=0, atol=1e-4)

ours, theirs = (torch.nn.Parameter(x.clone()) for _ in range(2))
ours.grad = theirs.grad = torch.randn_like(x)
with on_xpu():
    optimizer = nybble.optim.AdamW8bit([ours], seed=1)
    optimizer.step()
nybble.optim.AdamW8bit([theirs], seed=1).step()
assert torch.equal(ours, theirs)
assert not torch.equal(ours, x)
