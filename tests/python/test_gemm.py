import pytest
import torch

import nybble

NARROW = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def integers(rows, cols, dtype, device):
    """Small enough that every type holds them, and every sum is exact."""
    return torch.randint(-2, 3, (rows, cols)).float().to(dtype).to(device)


def product(a, b):
    return a.cpu().float() @ b.cpu().float()


@pytest.mark.parametrize("narrow", NARROW)
@pytest.mark.parametrize("wide", [torch.float16, torch.bfloat16, torch.float32])
def test_equals_torch_in_every_layout(device, wide, narrow):
    for a in (integers(5, 60, wide, device), integers(60, 5, wide, device).T):
        for b in (integers(60, 24, narrow, device), integers(24, 60, narrow, device).T):
            c = nybble.gemm(a, b, split_k=2)
            assert c.dtype == wide
            assert torch.equal(c.cpu().float(), product(a, b))
            assert torch.equal(nybble.gemm(b.T, a.T), c.T)


def test_scales_and_out(device):
    a, b = integers(4, 32, NARROW[0], device), integers(32, 4, torch.float16, device)
    scale = torch.tensor([1.0, 2, 4, 8], device=device)
    out = torch.empty(4, 4, device=device).T
    assert nybble.gemm(a, b, scale_a=scale, scale_b=0.5, out=out) is out
    assert torch.equal(out.cpu(), product(a, b) * scale.cpu()[:, None] / 2)
    with pytest.raises(ValueError, match="`scale_b`"):
        nybble.gemm(a, b, scale_b=scale[:, None])
    with pytest.raises(TypeError, match="`b` is a list"):
        nybble.gemm(a, [1.0])


@pytest.mark.parametrize("left", [torch.float16, torch.bfloat16, NARROW[0]])
@pytest.mark.parametrize("right", [torch.float16, NARROW[1]])
def test_compiles_to_the_eager_result(device, left, right):
    a, b = integers(3, 16, left, device), integers(16, 8, right, device)
    compiled = torch.compile(lambda a, b: nybble.gemm(a, b, scale_a=2.0), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(a, b), nybble.gemm(a, b, scale_a=2.0), rtol=0, atol=0)


def test_backward_raises():
    a = torch.ones(2, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="autograd"):
        nybble.gemm(a, torch.ones(8, 2)).sum().backward()
