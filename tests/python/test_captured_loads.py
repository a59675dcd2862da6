"""A layer that a CUDA graph reads loads weights that were quantized with other options."""

import pytest
import torch

import nybble
from nybble import _testing
from nybble._core import captured
from nybble.nn import Linear
from support import assert_same_weight

SHAPE = (160, 256)
ROW_SCALES = torch.linspace(0.001, 0.002, SHAPE[0])
ACT_ORDER = torch.arange(SHAPE[1], dtype=torch.int32) % 2


def layer_of(device, format, dtype=torch.float32, **options):
    options = {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in options.items()}
    dense = torch.randn(SHAPE, device=device).to(dtype)
    return Linear.from_weight(nybble.quantize(dense, format, **options), dense[:, 0].float())


@pytest.fixture
def capture(device, monkeypatch):
    """Returns a function that replays `call`. A CPU has no graphs, so there it rereads the same memory."""

    def on_gpu(layer, x, call):
        graph = torch.cuda.CUDAGraph()
        call(x)
        with torch.cuda.graph(graph):
            y = call(x)
        return lambda: (graph.replay(), y)[1]

    def on_cpu(layer, x, call):
        with monkeypatch.context() as patch:
            patch.setattr(captured, "_is_capturing", lambda storage: True)
            call(x)
        same_memory = nybble.PackedWeight(_testing.storage(layer.weight), layer.weight._layout)
        return lambda: nybble.linear(x, same_memory, layer.bias)

    return on_cpu if torch.device(device).type == "cpu" else on_gpu


# The format, the layer's options and those of the weight that it loads.
EXACT = [
    ("fp8", {"dtype": torch.bfloat16}, {}),
    ("fp8", {}, {"dtype": torch.float16}),
    ("fp8", {}, {"block_size": (-1, -1)}),
    ("fp8", {"block_size": (32, 64)}, {"block_size": (128, 128), "dtype": torch.bfloat16}),
    ("nf4", {}, {"double_quant": True}),
    ("fp4", {"block_size": 32}, {"block_size": 512, "double_quant": True}),
    ("mxfp4", {}, {"scale_layout": "swizzled"}),
    ("nvfp4", {"scale_layout": "swizzled"}, {}),
    ("nvfp4", {"global_scale": ROW_SCALES}, {}),
    ("nvfp4", {}, {"global_scale": torch.full(SHAPE[:1], 0.002)}),
    ("int4", {"symmetric": False}, {"dtype": torch.float16}),
    ("int4", {"group_index": ACT_ORDER, "symmetric": False}, {"block_size": -1, "symmetric": False}),
    (
        "int8",
        {"block_size": 128, "group_index": ACT_ORDER, "symmetric": False},
        {"block_size": 128, "group_index": 1 - ACT_ORDER},
    ),
]
INVERTED = [("nvfp4", {"global_scale_divides": True}, {}), ("nvfp4", {}, {"global_scale_divides": True})]
TOO_FINE = [
    ("nf4", {"double_quant": True}, {}),
    ("nf4", {"block_size": 128}, {}),
    ("fp8", {}, {"block_size": (128, 128)}),
    ("nvfp4", {}, {"global_scale": ROW_SCALES}),
    ("int4", {}, {"symmetric": False}),
    ("int4", {}, {"group_index": ACT_ORDER}),
    ("int8", {"dtype": torch.float16}, {}),
]


def every(cases):
    return pytest.mark.parametrize(("format", "own", "other"), cases)


@every(EXACT + INVERTED)
@torch.no_grad()
def test_a_graph_follows_a_weight_with_other_options(device, capture, format, own, other):
    layer, source = layer_of(device, format, **own), layer_of(device, format, **other)
    x = torch.randn(2, SHAPE[1], device=device)
    replay = capture(layer, x, layer)
    layer.load_state_dict(source.state_dict())
    got, want = (nybble.dequantize(each.weight, torch.float32) for each in (layer, source))
    is_inverted = "global_scale_divides" in own | other
    torch.testing.assert_close(got, want, rtol=2**-21 if is_inverted else 0, atol=0)
    torch.testing.assert_close(replay(), source(x), rtol=0, atol=1e-3)


@every(TOO_FINE)
@pytest.mark.parametrize("route", ["direct", "training", "compiled"])
def test_what_a_graph_could_not_follow_is_refused(device, capture, route, format, own, other):
    layer, source = layer_of(device, format, **own), layer_of(device, format, **other)
    kept, x = nybble.unpack(layer.weight), torch.randn(2, SHAPE[1], device=device)
    torch.compiler.reset()
    with torch.set_grad_enabled(route == "training"):
        capture(layer, x, torch.compile(layer, backend="aot_eager") if route == "compiled" else layer)
    with pytest.raises(RuntimeError, match="assign=True and capture the graph again"):
        layer.load_state_dict(source.state_dict())
    assert_same_weight(layer.weight, kept)
    assert not torch.equal(layer.bias, source.bias)
    layer.load_state_dict(source.state_dict(), assign=True)
    assert_same_weight(layer.weight, source.weight)


@torch.no_grad()
def test_another_format_asks_for_a_new_capture(device, capture):
    layer, source = layer_of(device, "nf4"), layer_of(device, "fp8")
    capture(layer, torch.randn(2, SHAPE[1], device=device), layer)
    with pytest.warns(UserWarning, match="capture its CUDA graphs again"):
        layer.load_state_dict(source.state_dict())
    assert_same_weight(layer.weight, source.weight)


@every(EXACT + INVERTED + TOO_FINE)
def test_without_a_graph_every_bit_is_loaded(device, format, own, other):
    layer, source = layer_of(device, format, **own), layer_of(device, format, **other)
    layer(torch.randn(2, SHAPE[1], device=device))
    layer.load_state_dict(source.state_dict())
    assert_same_weight(layer.weight, source.weight)
