"""The operators: gradients, tracing, torch.compile and CUDA graphs."""

import dataclasses

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import nybble
from nybble._core import library
from support import (
    RECIPES,
    assert_is_product,
    assert_near,
    assert_same_weight,
    every_format,
    every_recipe,
    exact,
    random_packed,
    random_weight,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def operator_calls(device):
    def floats(*shape):
        return torch.randn(*shape, device=device, requires_grad=True)

    q = random_weight(64, 128, device=device)
    w, experts = nybble.pack(q), random_packed(2, 64, 128, device=device, **RECIPES["nf4-nested"])
    one, many = (w._storage, w._layout), (experts._storage, experts._layout)
    offsets = torch.tensor([1, 4], device=device)
    x, grad = floats(5, 128).detach(), floats(5, 64).detach()
    ops, none = torch.ops.nybble, list(library.Given())
    return {
        "quantize": (ops.quantize, x, None, none, "nf4", [1, 64], "absmax", False, True, "row_major", True),
        "silu_mul_quantize": (
            ops.quantize,
            x,
            x + 1,
            none,
            "mxfp4",
            [1, 32],
            "even",
            False,
            False,
            "swizzled",
            True,
        ),
        "dequantize": (
            ops.dequantize,
            torch.float16,
            *library.flatten(q),
        ),
        "dequantize_packed": (ops.dequantize_packed, torch.float32, *one),
        "look_up_rows": (ops.look_up_rows, torch.float32, *one, offsets.long()),
        "unpack": (ops.unpack, *many),
        "linear": (ops.linear, *one, None, floats(64), torch.float32, floats(2, 3, 128), None),
        "grouped_linear": (ops.linear, *many, offsets, floats(2, 64), torch.float32, floats(5, 128), "fp8"),
        "linear_quantized": (
            ops.linear_quantized,
            *one,
            None,
            None,
            torch.float32,
            *library.flatten(nybble.quantize(x, "nvfp4")),
        ),
        "add_and_normalize": (ops.add_and_normalize, x, x + 1, x[0].clone(), 1e-5),
        "gemm": (ops.gemm, x.half(), floats(128, 8).detach(), x[:, 0].clone(), None, 0, torch.float32),
        "linear_backward": (ops.linear_backward, *one, grad),
        "grouped_linear_backward": (ops.grouped_linear_backward, *many, grad, offsets),
    }


@pytest.mark.parametrize("name", operator_calls("cpu"))
def test_opcheck(device, name):
    operator, *arguments = operator_calls(device)[name]
    assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*inputs).sin().sum(), inputs)


def assert_same_gradients(function, reference, *inputs):
    for actual, expected in zip(gradients(function, *inputs), gradients(reference, *inputs), strict=True):
        assert_near(actual, expected, 1e-4)


@every_format
def test_gradients_are_those_of_the_dequantized_weight(device, format):
    w = random_packed(64, 128, device=device, format=format)
    dense = exact(w).float()
    for shape in [(128,), (2, 3, 128)]:
        x, bias = torch.randn(shape, device=device), torch.randn(64, device=device)
        assert_same_gradients(lambda x, b: nybble.linear(x, w, b), lambda x, b: x @ dense.T + b, x, bias)


@pytest.mark.parametrize("compiled", [False, True])
def test_grouped_gradients(device, compiled):
    w, offsets = random_packed(3, 64, 128, device=device), torch.tensor([2, 2, 5], device=device)
    dense = exact(w).float()

    def grouped(x, bias):
        return nybble.grouped_linear(x, w, offsets, bias)

    def reference(x, bias):
        return torch.cat([x[:2] @ dense[0].T + bias[0], x[2:5] @ dense[2].T + bias[2]])

    function = torch.compile(grouped, fullgraph=True, backend="aot_eager") if compiled else grouped
    assert_same_gradients(
        function, reference, torch.randn(7, 128, device=device), torch.randn(3, 64, device=device)
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_saves_no_dense_weight(compiled):
    layer, saved = nybble.nn.Linear(256, 256), []
    function = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(torch.randn(2, 256, requires_grad=True)).square().sum().backward()
    assert max(tensor.nbytes for tensor in saved) <= layer.weight.nbytes


def test_a_path_without_a_backward_raises():
    x, w = torch.randn(2, 128, requires_grad=True), random_packed(64, 128)
    with pytest.raises(ValueError, match="requires a gradient"):
        nybble.linear(nybble.quantize(x, "nvfp4"), w)
    y = nybble.linear(nybble.quantize(x.detach(), "nvfp4"), w, torch.zeros(64, requires_grad=True))
    with pytest.raises(RuntimeError, match="no autograd formula"):
        y.sum().backward()


def test_a_moved_or_edited_tensor_still_cuts_the_gradient():
    q, w = nybble.quantize(torch.randn(2, 128, requires_grad=True), "nvfp4"), random_packed(64, 128)
    for other in (q.to("cpu"), dataclasses.replace(q)):
        with pytest.raises(ValueError, match="requires a gradient"):
            nybble.linear(other, w)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_forward_mode_raises(requires_grad):
    x, w = torch.randn(2, 128, requires_grad=requires_grad), random_packed(64, 128)
    for function in (
        lambda x: nybble.linear(x, w),
        lambda x: nybble.gemm(x, x.T),
        lambda x: nybble.dequantize(nybble.quantize(x, "nvfp4")),
    ):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(function, (x,), (x,))
        expected = function(x)
        with forward_ad.dual_level():
            assert torch.equal(function(x), expected)
            with pytest.raises(NotImplementedError, match="forward-mode"):
                function(forward_ad.make_dual(x, torch.ones_like(x)))


def test_inductor_compiles_checkpointed_layers_whole(device):
    model = torch.nn.Sequential(
        nybble.nn.Linear(128, 256),
        torch.nn.GELU(),
        nybble.nn.Linear(256, 64, format="nf4", double_quant=True),
    ).to(device)

    def step(x):
        return checkpoint(model, x, use_reentrant=False)

    x = torch.randn(5, 128, device=device)
    assert_same_gradients(torch.compile(step, fullgraph=True), model, x)


def test_one_graph_serves_every_batch_size(device):
    layer, graphs = nybble.nn.Linear(128, 64, device=device), []
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    for tokens in (2, 7, 33):
        x = torch.randn(tokens, 128, device=device)
        assert torch.equal(compiled(x), layer(x))
    assert len(graphs) == 1


def test_a_compiled_layer_follows_its_weight(device):
    layer, other = (nybble.nn.Linear(128, 64, device=device, format=f) for f in ("nvfp4", "mxfp4"))
    compiled, x = (
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
        torch.randn(2, 128, device=device),
    )
    compiled(x)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(compiled(x), other(x))


@every_recipe
def test_quantizing_compiles(device, recipe):
    w = random_packed(64, 128, device=device)

    def function(gate, up, out):
        q = nybble.silu_mul_quantize(gate, up, **recipe)
        return q, nybble.dequantize(nybble.quantize(up, **recipe)), nybble.linear(q, w, out=out)

    gate, up = torch.randn(2, 5, 128, device=device)
    out = torch.empty(2, 5, 64, device=device).unbind()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    (q, values, _), (expected_q, expected, _) = compiled(gate, up, out[0]), function(gate, up, out[1])
    assert_same_weight(q, expected_q)
    assert torch.equal(values, expected)
    assert torch.equal(*out)


@pytest.mark.parametrize("name", ["nvfp4", "nf4-nested", "fp8-block"])
def test_unpacking_compiles(device, name):
    q = random_weight(64, 128, device=device, **RECIPES[name])
    assert_same_weight(torch.compile(nybble.unpack, fullgraph=True, backend="aot_eager")(nybble.pack(q)), q)


@pytest.mark.filterwarnings("ignore")
def test_packing_stays_out_of_graphs():
    def function(w):
        return nybble.dequantize(nybble.pack(nybble.quantize(w, "nf4")))

    compiled = torch.compile(function, backend="aot_eager")
    for w in torch.randn(2, 64, 128):
        assert torch.equal(compiled(w), function(w))
    with pytest.raises(RuntimeError, match="pack the weight beforehand"):
        make_fx(function)(w)


def test_tracing_sees_the_multiply():
    w, x = random_packed(64, 128), torch.randn(2, 128)
    traced = make_fx(lambda x: nybble.linear(x, w))(torch.zeros(2, 128))
    assert_is_product(traced(x), x, exact(w))
    layer = nybble.nn.Linear(128, 64)
    assert torch.equal(torch.export.export(layer, (torch.zeros(2, 128),)).module()(x), layer(x))


@every_format
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_replayed_graph_equals_the_eager_result(cuda, format, tokens):
    w, experts = (random_packed(*stack, 256, 2048, device=cuda, format=format) for stack in ((), (2,)))
    x = torch.randn(tokens, 2048, dtype=torch.bfloat16, device=cuda)
    offsets = torch.tensor([0, tokens], device=cuda)

    def function():
        quantized = nybble.linear(nybble.quantize(x, format), w)
        return nybble.linear(x, w), quantized, nybble.grouped_linear(x, experts, offsets)

    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = function()
    x.normal_()
    offsets[0] = (tokens + 1) // 2
    graph.replay()
    for actual, expected in zip(replayed, function(), strict=True):
        assert torch.equal(actual, expected)


@torch.no_grad()
def test_the_compiler_knows_that_a_weight_stays_in_place():
    """A CUDA graph copies every other input before each replay."""
    layer, moving = nybble.nn.Linear(128, 64), []

    def record(graph, inputs):
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        moving.extend(tensor.shape for index, tensor in enumerate(inputs) if index not in static)
        return graph

    torch.compile(layer, fullgraph=True, backend=aot_autograd(fw_compiler=record))(torch.randn(2, 128))
    assert moving == [(2, 128)]


@torch.no_grad()
def test_the_compiler_makes_cuda_graphs(cuda):
    layer = nybble.nn.Linear(4096, 512, device=cuda, dtype=torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(2, 4096, dtype=torch.bfloat16, device=cuda)
        assert torch.equal(compiled(x), layer(x))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
