"""Each encoder against its named peer's own code, run here on the same input."""

import pytest
import torch

import nybble
from support import FLOATS, assert_same_bits

every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def sample(dtype, rows=256, cols=512):
    """Rows of very different sizes, and a block of zeros."""
    x = torch.randn(rows, cols) * torch.logspace(-2, 1, rows)[:, None]
    x[3, :128] = 0
    return x.to(dtype)


def extremes(x, block_size):
    """The least and the greatest value of each block."""
    rows, cols = (
        length if extent < 0 else extent for extent, length in zip(block_size, x.shape, strict=True)
    )
    blocks = x.unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


@every_float
@pytest.mark.parametrize("format", ["nf4", "fp4"])
@pytest.mark.parametrize("block_size", [32, 64, 4096])
def test_code_books_match_bitsandbytes(device, dtype, format, block_size):
    peer = pytest.importorskip("bitsandbytes.functional")
    x = sample(dtype)
    codes, state = peer.quantize_4bit(x, blocksize=block_size, quant_type=format)
    q = nybble.quantize(x.to(device), format, block_size=block_size)
    assert_same_bits(q.codes, codes)
    assert_same_bits(q.scales, state.absmax)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize(
    ("format", "element"),
    [("mxfp4", torch.float4_e2m1fn_x2), ("mxfp8", torch.float8_e4m3fn), ("mxfp8_e5m2", torch.float8_e5m2)],
)
def test_mx_matches_torchao(device, dtype, rule, format, element):
    peer = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = sample(dtype)
    scales, codes = peer.to_mx(x, element, 32, peer.ScaleCalculationMode(rule))
    q = nybble.quantize(x.to(device), format, scale_rule=rule)
    assert_same_bits(q.scales, scales)
    assert_same_bits(q.codes, codes)


def test_nvfp4_decodes_and_swizzles_as_torchao(device):
    peer = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = sample(torch.float32, rows=130, cols=208)
    scale = peer.per_tensor_amax_to_scale(x.abs().max())
    for layout in ("row_major", "swizzled"):
        theirs = peer.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, is_swizzled_scales=layout == "swizzled")
        q = nybble.QuantizedTensor(
            format="nvfp4",
            shape=x.shape,
            codes=theirs.qdata,
            scales=theirs.scale.flatten() if layout == "swizzled" else theirs.scale,
            global_scale=scale,
            scale_layout=layout,
        )
        assert torch.equal(nybble.dequantize(q.to(device), torch.float32).cpu(), theirs.dequantize(x.dtype))


@every_float
@pytest.mark.parametrize(
    ("block_size", "strategy"),
    [
        ((-1, -1), {"strategy": "tensor"}),
        ((1, -1), {"strategy": "channel"}),
        ((128, 128), {"strategy": "block", "block_structure": [128, 128]}),
    ],
)
def test_fp8_matches_compressed_tensors(device, dtype, block_size, strategy):
    peer = pytest.importorskip("compressed_tensors.quantization")
    x = sample(dtype)
    args = peer.QuantizationArgs(num_bits=8, type="float", symmetric=True, **strategy)
    scales, zeros = peer.utils.calculate_qparams(*extremes(x, block_size), args)
    codes = peer.quantize(x, scales, zeros, args, dtype=torch.float8_e4m3fn)
    q = nybble.quantize(x.to(device), "fp8", block_size=block_size)
    assert_same_bits(q.scales, scales)
    assert_same_bits(q.codes, codes)


@every_float
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("block_size", "strategy"),
    [
        ((-1, -1), {"strategy": "tensor"}),
        ((1, -1), {"strategy": "channel"}),
        ((1, 32), {"strategy": "group", "group_size": 32}),
        ((1, 128), {"strategy": "group", "group_size": 128}),
    ],
)
def test_integers_match_compressed_tensors(device, dtype, bits, symmetric, block_size, strategy):
    peer = pytest.importorskip("compressed_tensors.quantization")
    x = sample(dtype)
    x[5], x[6], x[7] = x[5].abs(), -x[6].abs(), x[7] * 1e-3
    args = peer.QuantizationArgs(num_bits=bits, type="int", symmetric=symmetric, **strategy)
    scales, zeros = peer.utils.calculate_qparams(*extremes(x, block_size), args)
    codes = peer.quantize(x, scales, zeros, args, dtype=torch.int8)
    q = nybble.quantize(x.to(device), f"int{bits}", block_size=block_size, symmetric=symmetric)
    assert_same_bits(nybble.dequantize(q, dtype), peer.dequantize(codes, scales, zeros, args, dtype=dtype))
    if bits == 4:
        codes, zeros = (codes + 8).view(torch.uint8), zeros + 8
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    assert_same_bits(q.scales, scales)
    assert_same_bits(q.codes, codes)
    if not symmetric:
        assert_same_bits(q.zero_points, zeros)
