"""The backward passes read the packed weight, in bounded memory and without waiting for a GPU."""

import pytest
import torch

import nybble
from nybble._core import backward
from nybble._core.low_rank import LowRankUpdate
from support import assert_is_product, assert_near, every_recipe, exact, random_packed


def input_gradient(w, grad, offsets=None):
    x = grad.new_zeros((*grad.shape[:-1], w.shape[-1]), requires_grad=True)
    y = nybble.linear(x, w) if offsets is None else nybble.grouped_linear(x, w, offsets)
    return torch.autograd.grad(y, x, grad)[0]


@every_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_expert_gets_its_own_gradient(device, recipe, dtype):
    w, ends = random_packed(3, 136, 256, device=device, **recipe), [5, 5, 12]
    grad = torch.randn(14, 136, dtype=dtype, device=device)
    found = input_gradient(w, grad, torch.tensor(ends, device=device))
    for rows, expert in ((slice(0, 5), 0), (slice(5, 12), 2)):
        assert_is_product(found[rows], grad[rows], exact(w)[expert].T, weight_dtype=dtype)
    assert not found[12:].any()


@every_recipe
def test_a_large_weight_is_decoded_in_pieces(device, recipe, monkeypatch):
    w, grad = random_packed(200, 256, device=device, **recipe), torch.randn(2, 3, 200, device=device)
    sizes, decode = [], nybble._native.dequantize_rows
    monkeypatch.setattr(backward, "PIECE_BYTES", 100 * 256 * 4)
    monkeypatch.setattr(nybble._native, "dequantize_rows", lambda *a: sizes.append(a[3] - a[2]) or decode(*a))
    assert_is_product(input_gradient(w, grad), grad, exact(w).T)
    assert sizes == [64, 64, 64, 8]


@pytest.mark.parametrize(("tokens", "rows", "cols"), [(0, 8, 32), (3, 0, 32), (3, 8, 0)])
def test_empty_axes(device, tokens, rows, cols):
    grad = torch.ones(tokens, rows, device=device)
    for experts, offsets in (((), None), ((1,), torch.tensor([tokens], device=device))):
        found = input_gradient(random_packed(*experts, rows, cols, device=device), grad, offsets)
        assert torch.equal(found, grad.new_zeros(tokens, cols))


@pytest.mark.parametrize("ends", [[3, 2], [-1, 4], [2, 5]])
def test_bad_offsets_give_nan_as_in_the_forward_pass(device, ends):
    w, grad = random_packed(2, 8, 32, device=device), torch.ones(4, 8, device=device)
    assert input_gradient(w, grad, torch.tensor(ends, device=device)).isnan().all()


@pytest.mark.parametrize("grouped", [False, True])
def test_second_derivatives(device, grouped):
    w = random_packed(*[1] * grouped, 8, 32, device=device)
    offsets, dense = torch.tensor([3], device=device), exact(w).float().view(8, 32)
    x = (torch.randn(3, 32, device=device) / 8).requires_grad_()

    def second(y):
        (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    y = nybble.grouped_linear(x, w, offsets) if grouped else nybble.linear(x, w)
    assert_near(second(y), second(x @ dense.T), 1e-4)


def test_the_low_rank_update_has_the_derivatives_of_its_formula():
    shapes = (2, 3, 4), (2, 3, 5), (2, 5), (4, 2)
    y, x, a, b = inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    torch.testing.assert_close(LowRankUpdate.apply(*inputs, 0.3), y + 0.3 * x @ a.T @ b.T)
    assert torch.autograd.gradcheck(LowRankUpdate.apply, (*inputs, 0.3))
    assert torch.autograd.gradgradcheck(LowRankUpdate.apply, (*inputs, 0.3))


def test_a_graph_holds_the_experts_backward_pass(cuda):
    w, offsets = random_packed(4, 512, 768, device=cuda), torch.tensor([100, 200, 300, 400], device=cuda)
    grad = torch.randn(400, 512, dtype=torch.bfloat16, device=cuda)
    input_gradient(w, grad, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = input_gradient(w, grad, offsets)
    offsets.copy_(torch.tensor([0, 390, 391, 400]))
    graph.replay()
    assert torch.equal(found, input_gradient(w, grad, offsets))
    assert_is_product(found[:390], grad[:390], exact(w)[1].T, weight_dtype=torch.bfloat16)


@pytest.mark.parametrize("shape", [(32768, 8192), (4, 8192, 8192)])
def test_scratch_stays_under_256_megabytes(cuda, shape):
    w = nybble.pack(nybble.quantize(torch.randn(shape, dtype=torch.bfloat16, device=cuda), "nvfp4"))
    offsets = torch.tensor([4, 8, 12, 16], device=cuda) if len(shape) == 3 else None
    grad = torch.randn(16, shape[-2], dtype=torch.bfloat16, device=cuda)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    input_gradient(w, grad, offsets)
    assert torch.cuda.max_memory_allocated() - before < 256e6
