import copy
import dataclasses
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nybble
from nybble import _testing
from support import (
    FLOATS,
    RECIPES,
    assert_is_product,
    assert_same_bits,
    assert_same_weight,
    every_format,
    every_recipe,
    exact,
    random_packed,
    random_weight,
    weight_dtype,
)


def test_ties_round_to_even(device):
    x = torch.zeros(1, 32, device=device)
    x[0, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    q = nybble.quantize(x, "mxfp4")
    assert q.scales.tolist() == [[127]]
    assert q.codes[0, :4].tolist() == [0x20, 0x42, 0x64, 0x76]
    assert nybble.dequantize(q, torch.float32)[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


def test_a_tensor_built_by_keyword_decodes_under_either_convention(device):
    parts = {
        "format": "nvfp4",
        "shape": (1, 16),
        "codes": torch.full((1, 8), 0xF7, dtype=torch.uint8, device=device),
        "scales": torch.full((1, 1), 2.0, device=device).to(torch.float8_e4m3fn),
        "global_scale": torch.tensor(4.0, device=device),
    }
    assert exact(nybble.QuantizedTensor(**parts))[0, :2].tolist() == [48, -48]
    assert exact(nybble.QuantizedTensor(**parts, global_scale_divides=True))[0, :2].tolist() == [3, -3]


@every_recipe
def test_packing_is_lossless(device, recipe):
    q = random_weight(256, 512, device=device, **recipe)
    w = nybble.pack(q)
    assert (w.format, w.shape, w.device) == (q.format, q.shape, q.device)
    assert w.nbytes <= 1.02 * q.nbytes
    assert_same_weight(w, q)
    assert_same_bits(nybble.dequantize(w), nybble.dequantize(q))


@every_recipe
def test_every_device_encodes_alike_and_weights_move(cuda, recipe):
    x = torch.randn(130, 256, dtype=torch.bfloat16)
    q = nybble.quantize(x, **recipe)
    assert_same_weight(nybble.quantize(x.to(cuda), **recipe), q)
    moved = nybble.pack(q).to(cuda)
    assert moved.device.type == "cuda"
    assert_same_weight(moved.to("cpu"), q)


@settings(max_examples=80)
@given(
    recipe=st.sampled_from(list(RECIPES.values())),
    dtype=st.sampled_from(FLOATS),
    batch=st.lists(st.integers(0, 9), max_size=2),
    n=st.sampled_from([64, 130, 7, 1, 0]),
    k=st.sampled_from([128, 512, 232, 72, 1, 0]),
    step=st.integers(1, 2),
    offset=st.integers(0, 1),
    has_bias=st.booleans(),
)
def test_linear_takes_any_shape_stride_and_type(device, recipe, dtype, batch, n, k, step, offset, has_bias):
    w = random_packed(n, k, device=device, **recipe)
    x = torch.randn(*batch, k * step + offset, dtype=dtype, device=device)[..., offset::step]
    bias = torch.randn(n, dtype=dtype, device=device) if has_bias else None
    y = nybble.linear(x, w, bias)
    assert y.dtype == dtype
    assert_is_product(y, x, exact(w), bias, weight_dtype=weight_dtype(w.format, dtype))


@every_format
def test_strided_input_quantizes_as_its_copy(device, format):
    w = torch.randn(128, 256, device=device)
    for view in (w[:, ::2], w.t(), w[1:, 3:67], w[:1].expand(4, -1)):
        assert_same_weight(nybble.quantize(view, format), nybble.quantize(view.contiguous(), format))


def test_silu_mul_quantize_is_the_two_steps(device):
    gate, up = torch.randn(9, 512, dtype=torch.bfloat16, device=device).chunk(2, dim=-1)
    fused = exact(nybble.silu_mul_quantize(gate, up, "nvfp4"))
    apart = exact(nybble.quantize((torch.nn.functional.silu(gate.float()) * up).bfloat16(), "nvfp4"))
    # An exponential that differs in its last bit can move a value across a rounding boundary.
    assert (fused != apart).float().mean() < 0.01


def test_quantized_activations(device):
    x, w = random_weight(5, 128, device=device), random_packed(64, 128, device=device)
    assert nybble.linear(x, w).dtype == torch.bfloat16
    assert_is_product(nybble.linear(x, w, out_dtype=torch.float32), exact(x), exact(w))


@every_format
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_grouped_linear(device, format, index):
    w = random_packed(3, 64, 128, device=device, format=format)
    x, bias = torch.randn(9, 128, device=device), torch.randn(3, 64, device=device)
    y = nybble.grouped_linear(x, w, torch.tensor([2, 2, 7], dtype=index, device=device), bias)
    assert_is_product(y[:2], x[:2], exact(w)[0], bias[0])
    assert_is_product(y[2:7], x[2:7], exact(w)[2], bias[2])
    assert not y[7:].any()


def test_out_is_written_and_returned(device):
    x = torch.randn(4, 128, device=device)
    q = random_weight(4, 128, device=device)
    assert nybble.quantize(x, "nvfp4", out=q) is q
    assert_same_weight(q, nybble.quantize(x, "nvfp4"))
    out = torch.full((128, 4), torch.nan, device=device).t()
    assert nybble.dequantize(q, out=out) is out
    assert torch.equal(out, nybble.dequantize(q, torch.float32))
    out = torch.full((4, 4), torch.nan, dtype=torch.float16, device=device)
    assert nybble.linear(x, nybble.pack(q), out=out) is out
    assert_is_product(out, x, exact(q))


def test_autograd_learns_that_out_changed():
    out = torch.ones(4, 64)
    loss = (out * torch.ones(4, 64, requires_grad=True)).sum()
    nybble.linear(torch.randn(4, 128), random_packed(64, 128), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_recipe
def test_copies_and_pickles(device, recipe):
    q = random_weight(64, 128, device=device, **recipe)
    for weight in (q, nybble.pack(q)):
        file = io.BytesIO()
        torch.save(weight, file)
        file.seek(0)
        loaded = torch.load(file, map_location="cpu", weights_only=True)
        assert loaded.device.type == "cpu"
        for other in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), loaded):
            assert type(other) is type(weight)
            assert_same_weight(other, q)


def test_threads_share_a_weight(device):
    w, inputs = random_packed(256, 512, device=device), torch.randn(16, 3, 512, device=device)
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(lambda x: nybble.linear(x, w), inputs), strict=True):
            assert torch.equal(y, nybble.linear(x, w))


def test_overrides_reach_kernel_selection(device):
    x, w = torch.randn(2, 128, dtype=torch.bfloat16, device=device), random_packed(64, 128, device=device)
    with _testing.overrides(kernel="no such kernel"), pytest.raises(ValueError, match="no such kernel"):
        nybble.linear(x, w)
    assert_is_product(nybble.linear(x, w), x, exact(w))


def test_work_runs_on_the_current_stream(cuda):
    w = random_packed(256, 512, device=cuda)
    x = torch.zeros(4, 512, dtype=torch.bfloat16, device=cuda)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y = nybble.linear(x.fill_(1), w)
    torch.cuda.synchronize()
    assert_is_product(y, x, exact(w))


def test_work_runs_on_its_tensors_device(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, w = torch.randn(4, 128, device="cuda:1"), random_packed(64, 128, device="cuda:1")
    assert_is_product(nybble.linear(x, w), x, exact(w))
    assert torch.cuda.current_device() == 0


def test_two_processes_agree_bit_for_bit(device):
    script = f"""
import hashlib, torch, nybble
torch.manual_seed(0)
for m, n, k in [(16, 512, 3584), (1, 512, 8192)]:
    w = nybble.pack(nybble.quantize(torch.randn(n, k).to("{device}"), "nvfp4"))
    y = nybble.linear(torch.randn(m, k).bfloat16().to("{device}"), w, out_dtype=torch.float32)
    print(hashlib.sha256(str(y.tolist()).encode()).hexdigest())
"""
    runs = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (run.communicate()[0].split() for run in runs)
    assert len(first) == 2
    assert first == second


def test_torch_and_its_openmp_are_loaded_before_the_extension():
    script = """
import sys

def note(event, arguments):
    if event == "import" and arguments[0] == "nybble._native":
        print("torch._C" in sys.modules)

sys.addaudithook(note)
import nybble
"""
    assert set(subprocess.check_output([sys.executable, "-c", script], text=True).split()) == {"True"}


X = torch.ones(2, 128)
Q = nybble.quantize(torch.ones(64, 128), "nvfp4")
W = nybble.pack(Q)

BAD_CALLS = {
    "`format`": lambda: nybble.quantize(X, "fp3"),
    "int4, int8": lambda: nybble.quantize(X, "int3"),
    "`format` is a NoneType": lambda: nybble.quantize(X, None),
    "`x` is a list": lambda: nybble.quantize([1.0], "nf4"),
    "`x` is float64": lambda: nybble.quantize(X.double(), "nf4"),
    "`x` has the type torch.complex128": lambda: nybble.quantize(X.cdouble(), "nf4"),
    "`block_size` is 1 x 48": lambda: nybble.quantize(X, "nf4", block_size=48),
    "`block_size` is 'big'": lambda: nybble.quantize(X, "nf4", block_size="big"),
    "`scale_rule`": lambda: nybble.quantize(X, "nf4", scale_rule="best"),
    "`scale_layout`": lambda: nybble.quantize(X, "nvfp4", scale_layout=1),
    "`out` is nvfp4": lambda: nybble.quantize(X, "nvfp4", out=Q),
    "`up` is": lambda: nybble.silu_mul_quantize(X, X[:1], "nvfp4"),
    "`q` is a Tensor": lambda: nybble.dequantize(X),
    "`dtype` is int8": lambda: nybble.dequantize(Q, torch.int8),
    "`q.global_scale` is absent": lambda: nybble.dequantize(dataclasses.replace(Q, global_scale=None)),
    "`q.scales` is": lambda: nybble.pack(dataclasses.replace(Q, scales=Q.scales[1:])),
    "`q.codes` is a NoneType": lambda: nybble.pack(dataclasses.replace(Q, codes=None)),
    "`w` is a QuantizedTensor": lambda: nybble.linear(X, Q),
    "`x` has 64 columns": lambda: nybble.linear(X[:1, :64], W),
    "`x` is int64": lambda: nybble.linear(X.long(), W),
    "`x` is a scalar": lambda: nybble.linear(X[0, 0], W),
    "`x` is a lazily negated": lambda: nybble.linear(X.cfloat().conj().imag, W),
    "`bias` has shape": lambda: nybble.linear(X, W, X[0]),
    "`bias` is a float": lambda: nybble.linear(X, W, 1.0),
    "`out` has shape": lambda: nybble.linear(X, W, out=X),
    "`out_dtype` is int32": lambda: nybble.linear(X, W, out_dtype=torch.int32),
    "`w` is on meta": lambda: nybble.linear(X, W.to("meta")),
    "use linear": lambda: nybble.grouped_linear(X, W, torch.tensor([2])),
    "`offsets` is a list": lambda: nybble.grouped_linear(X, W, [2]),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_a_bad_argument_is_named(cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        BAD_CALLS[cause]()


def test_importing_everything_needs_no_transformers(monkeypatch):
    for module in ("transformers", "nybble.integrations.transformers"):
        monkeypatch.setitem(sys.modules, module, None)
    names = {}
    exec("from nybble import *", names)
    assert names["linear"] is nybble.linear
