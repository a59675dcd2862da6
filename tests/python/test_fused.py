"""`linear` with joined weights and its other steps, and `expert_block`. The C++ tests cover every kernel."""

import copy

import pytest
import torch
from torch.nn import functional

import nybble

GATES = ["silu", "gelu", "gelu_tanh", "gpt_oss", "relu2"]


def packed(device, *shape, format="nvfp4"):
    return nybble.pack(nybble.quantize(torch.randn(shape, device=device) / shape[-1] ** 0.5, format))


def dense(w):
    return nybble.dequantize(w, torch.float32)


def gated(gate, sums, alternates):
    if gate == "relu2":
        return sums.relu() ** 2
    first, up = (sums[..., ::2], sums[..., 1::2]) if alternates else sums.chunk(2, -1)
    if gate == "gpt_oss":
        first = first.clamp(max=7)
        return first * (1.702 * first).sigmoid() * (up.clamp(-7, 7) + 1)
    if gate == "silu":
        return functional.silu(first) * up
    return functional.gelu(first, approximate="tanh" if gate == "gelu_tanh" else "none") * up


def assert_same_with_gradients(ours, theirs, *inputs):
    """Directly, compiled and under autograd, which are three ways through the code."""
    wanted = theirs(*inputs)
    torch.testing.assert_close(ours(*inputs), wanted, rtol=1e-4, atol=1e-4)
    torch.compiler.reset()
    assert torch.equal(torch.compile(ours, fullgraph=True, backend="aot_eager")(*inputs), ours(*inputs))
    inputs = [t.clone().requires_grad_() for t in inputs]
    direction = torch.randn_like(wanted)
    found, wanted = (
        (f(*inputs), *torch.autograd.grad(f(*inputs), inputs, direction)) for f in (ours, theirs)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("gate", "count"), [(None, 3), *((gate, 1) for gate in GATES), ("gpt_oss", 2)])
def test_linear_with_every_step(device, gate, count):
    weights = tuple(packed(device, 24, 64) for _ in range(count))
    outputs = 24 * count // (1 if gate in (None, "relu2") else 2)

    def ours(x, scales, bias, residual):
        biases = (bias, *[None] * (count - 1))
        return nybble.linear(x, weights, biases, norm=(scales, 0.1), gate=gate, residual=residual)

    def theirs(x, scales, bias, residual):
        sums = functional.rms_norm(x, (64,), scales, 0.1) @ torch.cat([dense(w) for w in weights]).T
        sums = sums + functional.pad(bias, (0, 24 * (count - 1)))
        return (gated(gate, sums, gate == "gpt_oss" and count == 1) if gate else sums) + residual

    shapes = (2, 3, 64), (64,), (24,), (2, 3, outputs)
    assert_same_with_gradients(ours, theirs, *(torch.randn(shape, device=device) * 2 for shape in shapes))


@pytest.mark.parametrize("gate", ["silu", "gpt_oss", "relu2"])
def test_expert_block(device, gate):
    up, down = packed(device, 4, 32 if gate == "relu2" else 64, 64), packed(device, 4, 48, 32)
    chosen = torch.tensor([[0, 3], [2, -1], [4, 1], [3, 3], [-7, 99]], device=device)

    def ours(x, weights, up_bias, down_bias):
        return nybble.expert_block(
            x, up, down, chosen, weights, gate=gate, up_bias=up_bias, down_bias=down_bias
        )

    def theirs(x, weights, up_bias, down_bias):
        inner = gated(gate, torch.einsum("tk,enk->ten", x, dense(up)) + up_bias, gate == "gpt_oss")
        each = torch.einsum("tek,enk->ten", inner, dense(down)) + down_bias
        shares = ((chosen.unsqueeze(-1) == torch.arange(4, device=device)) * weights.unsqueeze(-1)).sum(1)
        return (each * shares.unsqueeze(-1)).sum(1)

    shapes = (5, 64), (5, 2), up.shape[:2], down.shape[:2]
    assert_same_with_gradients(ours, theirs, *(torch.randn(shape, device=device) for shape in shapes))


def test_an_operator_prints_on_one_line():
    """Inductor copies that line into a comment in the source of a GPU's kernels."""
    weights, lines = (packed("cpu", 64, 64), packed("cpu", 64, 64)), []

    def record(graph, _inputs):
        lines.extend(node.format_node() for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    torch.compile(lambda x: nybble.linear(x, weights), fullgraph=True, backend=record)(torch.ones(3, 64))
    assert any("fused_linear" in line for line in lines)
    assert not any("\n" in line for line in lines)


def test_out_autocast_and_no_tokens():
    w, x = packed("cpu", 32, 64), torch.randn(3, 64)
    out = torch.empty(3, 16, dtype=torch.float16)
    assert nybble.linear(x, w, gate="silu", out=out) is out
    assert torch.equal(out, nybble.linear(x, w, gate="silu", out_dtype=torch.float16))
    with torch.autocast("cpu"):
        assert nybble.linear(x, (w, w)).dtype == torch.bfloat16
    assert nybble.linear(x[:0], (w, w), norm=(x[0], 0.1), gate="gelu").shape == (0, 32)
    up, down, chosen = packed("cpu", 2, 64, 64), packed("cpu", 2, 8, 32), torch.zeros(0, 2, dtype=torch.int32)
    assert nybble.expert_block(x[:0], up, down, chosen, chosen.float()).shape == (0, 8)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gate": "swish"}, "use one of silu"),
        ({"residual": torch.ones(32)}, "`residual` has shape"),
        ({"norm": (torch.ones(1), 0.1)}, "`norm` has"),
        ({"norm": torch.ones(64)}, r"pass \(weight, epsilon\)"),
        ({"norm": (None, 0.1)}, "`norm` holds None"),
        ({"norm": (torch.ones(64), None)}, "`norm` holds None"),
        ({"norm": (torch.ones(64), -0.1)}, "a finite one of 0 or more"),
        ({"norm": (torch.ones(64), float("nan"))}, "a finite one of 0 or more"),
        ({"norm": (torch.ones(64), 1e300)}, "a finite one of 0 or more"),
        ({"norm": (torch.ones(64, dtype=torch.int32), 0.1)}, "`norm` is .*int32; use float32"),
        ({"residual": torch.ones(2, 32, dtype=torch.int32)}, "`residual` is .*int32; use float32"),
        ({"gate": "silu", "out_dtype": torch.int32}, "is .*int32; use float32"),
        ({"residual": 1.0}, "`residual` is a float"),
        ({"bias": torch.ones(32)}, "an entry for each"),
    ],
)
def test_bad_arguments_are_named(options, words, trains):
    with pytest.raises((ValueError, TypeError), match=words):
        nybble.linear(torch.ones(2, 64, requires_grad=trains), (packed("cpu", 32, 64),), **options)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("chosen", "words"),
    [
        (torch.full((3, 2), 0.5), "use int32 or int64"),
        (torch.zeros(3, dtype=torch.int64), "top_k"),
        ([[0, 1]] * 3, "`chosen` is a list"),
    ],
)
def test_bad_choices_are_named(chosen, words, trains):
    x, up, down = torch.ones(3, 64, requires_grad=trains), packed("cpu", 2, 64, 64), packed("cpu", 2, 8, 32)
    with pytest.raises((ValueError, TypeError), match=words):
        nybble.expert_block(x, up, down, chosen, torch.ones(3, 2))


@pytest.mark.parametrize("trains", [False, True])
def test_integer_weights_of_a_router_are_refused(trains):
    x, up, down = torch.ones(3, 64, requires_grad=trains), packed("cpu", 2, 64, 64), packed("cpu", 2, 8, 32)
    chosen = torch.zeros(3, 2, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"`weights` is .*int32; use float32"):
        nybble.expert_block(x, up, down, chosen, chosen)


def test_copying_a_weight_waits_for_the_stream(cuda):
    w, work = packed("cuda", 64, 64), torch.ones(8192, 8192, device="cuda")
    torch.mm(work, work)  # It far outlasts the next line's Python.
    copy.copy(w)
    assert torch.cuda.current_stream().query()


@pytest.mark.parametrize("tokens", [1, 16, 200])
@pytest.mark.parametrize("format", ["nvfp4", "nf4", "fp8"])
def test_a_weight_written_just_before_a_multiply_is_the_one_it_reads(format, tokens, cuda):
    """Multiplies read weights before the previous kernel has ended, so every writer must have."""
    values = [nybble.quantize(torch.randn(2048, 4096, device="cuda") * size, format) for size in (1, 50)]
    x = torch.randn(tokens, 4096, device="cuda", dtype=torch.bfloat16)
    layers = [nybble.nn.Linear.from_weight(q) for q in values]
    wanted = [layer(x) for layer in layers]
    layer = copy.deepcopy(layers[0])
    for turn in [1, 0] * 4:
        layer.load_state_dict({"weight": values[turn]})
        assert torch.equal(layer(x), wanted[turn])
        assert torch.equal(nybble.linear(x, nybble.pack(values[1 - turn])), wanted[1 - turn])
        assert torch.equal(nybble.linear(x, copy.copy(layers[turn].weight)), wanted[turn])


@pytest.mark.parametrize("tokens", [1, 2, 40, 700])
def test_a_graph_of_blocks_follows_its_router(tokens, cuda):
    """Each block reads what the one before has just written, and its routing from a kernel of torch's."""
    up, down = packed("cuda", 32, 512, 1024), packed("cuda", 32, 1024, 256)
    x = torch.randn(tokens, 1024, device="cuda", dtype=torch.bfloat16)

    def run(pause):
        y = x
        for _ in range(4):
            weights, chosen = y[:, :32].topk(4)
            pause()
            y = nybble.expert_block(y, up, down, chosen, weights.softmax(-1) * 8)
            pause()
        return y

    run(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run(lambda: None)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert torch.equal(y, run(torch.cuda.synchronize))
