import copy
import inspect
import operator
import pickle
from pathlib import Path

import pytest
import torch

import nybble
from nybble.compat import bitsandbytes as ours
from nybble.compat import fbgemm
from support import assert_is_product, assert_near, assert_same_bits, exact

every_quant_type = pytest.mark.parametrize("quant_type", ["nf4", "fp4"])


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes")


def test_signatures_are_those_of_bitsandbytes(bnb):
    def signature(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    for name in ours.__all__:
        theirs = next(getattr(place, name) for place in (bnb, bnb.functional, bnb.nn) if hasattr(place, name))
        assert signature(getattr(ours, name)) == signature(theirs)


@every_quant_type
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16], ids=str)
def test_4bit_results_are_those_of_bitsandbytes(bnb, device, quant_type, storage):
    x, options = (
        torch.randn(48, 128, dtype=torch.bfloat16),
        {"quant_type": quant_type, "quant_storage": storage},
    )
    their_codes, their_state = bnb.functional.quantize_4bit(x, **options)
    codes, state = ours.quantize_4bit(x.to(device), **options)
    assert (codes.shape, codes.dtype) == (their_codes.shape, storage)
    assert_same_bits(codes, their_codes)
    for key, value in their_state.as_dict(packed=True).items():
        assert_same_bits(state.as_dict(packed=True)[key], value)
    expected = bnb.functional.dequantize_4bit(their_codes, their_state)
    assert torch.equal(ours.dequantize_4bit(codes, state).cpu(), expected)
    assert torch.equal(ours.dequantize_4bit(codes.t(), state).cpu(), expected.t())
    out = torch.empty_like(x, device=device)
    ours.dequantize_4bit(codes, absmax=state.absmax, out=out, quant_type=quant_type)
    assert torch.equal(out.cpu(), expected)


@every_quant_type
def test_nested_states_pass_both_ways(bnb, quant_type):
    x = torch.randn(300, 128)
    for writer, reader in [(ours, bnb.functional), (bnb.functional, ours)]:
        codes, state = writer.quantize_4bit(x, compress_statistics=True, quant_type=quant_type)
        passed = reader.QuantState.from_dict(state.as_dict(packed=True), "cpu")
        assert passed.nested
        torch.testing.assert_close(
            reader.dequantize_4bit(codes, passed), writer.dequantize_4bit(codes, state)
        )


@pytest.mark.parametrize("nested", [False, True])
def test_blockwise(bnb, device, nested):
    x = torch.randn(7, 1000, device=device)
    codes, state = ours.quantize_blockwise(x, blocksize=256, nested=nested)
    values = ours.dequantize_blockwise(codes, state)
    assert (values - x).abs().max() < 0.02 * x.abs().max()
    state.to("cpu")
    assert torch.equal(state.code, bnb.functional.create_dynamic_map())
    torch.testing.assert_close(bnb.functional.dequantize_blockwise(codes.cpu(), state), values.cpu())
    with pytest.raises(ValueError, match="dynamic map"):
        ours.quantize_blockwise(x, code=torch.linspace(-1, 1, 256))


def test_blockwise_codes_are_the_known_ones(vectors):
    known = pytest.importorskip("safetensors.torch").load_file(vectors / "bnb_dynamic8_b256.safetensors")
    codes, state = ours.quantize_blockwise(known["input"], blocksize=256)
    assert torch.equal(codes, known["codes"])
    assert torch.equal(ours.dequantize_blockwise(codes, state), known["dequant"])


def test_matmul_4bit_follows_its_weight(device):
    x, bias = torch.randn(3, 128, device=device, requires_grad=True), torch.randn(64, device=device)
    codes, state = ours.quantize_4bit(torch.randn(64, 128, device=device), compress_statistics=True)
    for change in (
        lambda: None,
        lambda: codes.bitwise_xor_(0x11),
        lambda: codes.data.bitwise_xor_(0x22),
        lambda: state.offset.add_(1),
        lambda: setattr(state.state2, "code", state.state2.code / 2),
    ):
        change()
        y, weight = ours.matmul_4bit(x, codes.t(), state, bias=bias), ours.dequantize_4bit(codes, state)
        assert_is_product(y, x, weight, bias)
        assert_near(torch.autograd.grad(y.sum(), x)[0][0], weight.sum(0))


@every_quant_type
def test_linear4bit_trades_state_with_bitsandbytes(bnb, device, quant_type):
    dense, x = torch.nn.Linear(128, 64), torch.randn(3, 128)
    layer = ours.Linear4bit(128, 64, compress_statistics=False, quant_type=quant_type)
    theirs = bnb.nn.Linear4bit(128, 64, compress_statistics=False, quant_type=quant_type)
    for each in (layer, theirs):
        each.load_state_dict(dense.state_dict())
    state, expected = layer.to(device).state_dict(), theirs.to("cpu").state_dict()
    assert state.keys() == expected.keys()
    for key, value in expected.items():
        assert_same_bits(state[key], value)
    assert_near(layer(x.to(device)).cpu(), theirs(x))
    for other in (ours.Linear4bit(128, 64), ours.Linear4bit(128, 64).to(device)):
        other.load_state_dict(expected)
        assert torch.equal(copy.deepcopy(other).to(device)(x.to(device)), layer(x.to(device)))


@every_quant_type
def test_params4bit_is_quantized_by_its_first_move(bnb, device, quant_type):
    dense, options = torch.randn(48, 128), {"blocksize": 128, "quant_type": quant_type}
    options |= {"compress_statistics": False, "quant_storage": torch.bfloat16}
    weight, theirs = ours.Params4bit(dense, **options), bnb.nn.Params4bit(dense.clone(), **options).to("cpu")
    assert weight.to(torch.float16).quant_state is None
    assert weight.to(device) is weight
    for each in (
        copy.copy(weight),
        copy.deepcopy(weight),
        pickle.loads(pickle.dumps(weight)),
        weight.to(torch.half),
    ):
        assert (type(each), each.blocksize, each.quant_state) == (ours.Params4bit, 128, weight.quant_state)
        assert_same_bits(each, theirs)
        assert_same_bits(each.absmax, theirs.quant_state.absmax)
    assert weight.quant_state != ours.Params4bit(2 * dense, **options).to(device).quant_state
    assert {(type(shard), shard.quant_type) for shard in torch.chunk(weight, 2)} == {
        (type(weight), quant_type)
    }
    assert type(weight + 1) is torch.Tensor


def test_linear4bit_takes_a_params4bit_and_shows_its_state(device):
    dense, x = torch.randn(48, 256), torch.randn(1, 256, device=device)
    codes, state = ours.quantize_4bit(
        dense.to(device), blocksize=128, compress_statistics=True, quant_type="nf4"
    )
    values = ours.dequantize_4bit(codes, state)
    assert_is_product(ours.gemv_4bit(x, codes.t(), state=state), x, values)
    for given in (
        ours.Params4bit(dense, blocksize=128, quant_type="nf4"),
        ours.Params4bit.from_prequantized(codes, state.as_dict(packed=True), device=device),
    ):
        layer = ours.Linear4bit(256, 48, bias=False, device="meta")
        layer.weight = given
        weight = pickle.loads(pickle.dumps(layer.to(device))).weight
        assert_is_product(layer(x), x, values)
        assert weight.quant_state == state
        assert torch.equal(weight.data, codes)
        assert torch.equal(ours.dequantize_4bit(weight, weight.quant_state), values)
        assert torch.equal(ours.matmul_4bit(x, weight.t(), weight.quant_state), layer(x))
        for key, value in layer.state_dict().items():
            assert torch.equal(operator.attrgetter(key)(layer), value)


def test_a_linear4bit_counts_once_in_the_footprint():
    model = torch.nn.Sequential(ours.Linear4bit(64, 8, bias=False))
    assert nybble.footprint(model) == nybble.Footprint(packed={}, dense={"0.weight": 64 * 8 * 4})
    assert nybble.footprint(model.cpu()) == nybble.Footprint(packed={"0": model[0].weight.nbytes}, dense={})


def test_dense_values_replace_the_state_that_comes_with_them():
    old, values = ours.Params4bit(torch.randn(8, 64), quant_type="nf4").to("cpu"), torch.randn(8, 64)
    new = ours.Params4bit(values, **vars(old) | {"bnb_quantized": False}).to("cpu")
    codes, state = ours.quantize_4bit(values, compress_statistics=True, quant_type="nf4")
    assert torch.equal(new.data, codes)
    assert new.quant_state == state


@pytest.mark.parametrize("nested", [False, True])
def test_a_layers_weight_shows_its_options(nested):
    options = {"blocksize": 128, "compress_statistics": nested, "quant_type": "nf4", "requires_grad": False}
    options["quant_storage"] = torch.bfloat16
    layer = ours.Linear4bit(128, 8)
    layer.weight = ours.Params4bit(torch.randn(8, 128), **options)
    assert {name: getattr(layer.to("cpu").weight, name) for name in options} == options


def test_a_layers_weight_is_a_params4bit_throughout(device):
    layer, x = ours.Linear4bit(128, 8, bias=False, quant_type="nf4"), torch.randn(3, 128, device=device)
    assert (type(layer.half().weight), layer.weight.quant_state) == (ours.Params4bit, None)
    moved_alone = copy.deepcopy(layer)
    moved_alone.weight.to(device)
    weight = layer.to(device).weight
    assert torch.equal(moved_alone(x), layer(x))
    assert isinstance(weight, ours.Params4bit)
    assert isinstance(weight, nybble.PackedWeight)
    assert not isinstance(nybble.pack(nybble.unpack(weight)), ours.Params4bit)
    assert weight.numel() * weight.element_size() == 8 * 64

    codes, state = ours.quantize_4bit(torch.randn(8, 128, device=device), blocksize=128)
    layer.weight.data, layer.weight.quant_state = codes, state
    assert_is_product(layer(x), x, ours.dequantize_4bit(codes, state))
    with pytest.raises(RuntimeError, match="codes"):
        layer.weight.data = torch.randn(8, 128, device=device)


def test_linear4bit_loads_a_known_layer(vectors):
    known = pytest.importorskip("safetensors.torch").load_file(vectors / "bnb_linear4bit_nf4.safetensors")
    layer = ours.Linear4bit(*reversed(known["input"].shape))
    layer.load_state_dict({key: value for key, value in known.items() if key.startswith(("weight", "bias"))})
    assert_near(layer(known["x"]), known["y"], torch.finfo(known["input"].dtype).eps * 8)


def test_fbgemm_nvfp4(device):
    x, w = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in ((2, 5, 96), (144, 96)))
    x_global, w_global = (2688 / tensor.abs().max().float() for tensor in (x, w))
    (xq, x_scale), (wq, w_scale) = fbgemm.scaled_fp4_quant(x, x_global), fbgemm.scaled_fp4_quant(w, w_global)
    assert (xq.shape, xq.dtype) == ((10, 48), torch.uint8)
    assert (w_scale.shape, w_scale.dtype) == ((256, 8), torch.float8_e4m3fn)
    y = fbgemm.f4f4bf16(xq, wq, x_scale, w_scale, 1 / (x_global * w_global))
    x_values, w_values = (
        exact(nybble.quantize(tensor.flatten(0, -2), "nvfp4", global_scale=scale, global_scale_divides=True))
        for tensor, scale in ((x, x_global), (w, w_global))
    )
    assert y.dtype == torch.bfloat16
    assert_is_product(y, x_values, w_values)


def test_the_documented_ways_to_pack_once(device):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    example = page[page.index("# For matmul_4bit") :].partition("```")[0]
    x, weight = (torch.randn(rows, 128, dtype=torch.bfloat16, device=device) for rows in (3, 48))
    codes, state = ours.quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
    w_global = 2688 / weight.abs().max().float()
    wq, w_scale = fbgemm.scaled_fp4_quant(weight, w_global)
    names = locals() | {"nybble": nybble, "Linear4bit": ours.Linear4bit}
    exec(example, names)
    assert torch.equal(names["layer"](x), ours.matmul_4bit(x, codes, state))
    same = nybble.quantize(weight, "nvfp4", global_scale=w_global, global_scale_divides=True)
    assert_is_product(names["y"], x, exact(same))


def test_fbgemm_mxfp4(device):
    x, w = (
        nybble.quantize(torch.randn(n, 64, device=device), "mxfp4", scale_layout="swizzled") for n in (3, 32)
    )
    for _ in range(2):
        y = fbgemm.f4f4bf16(x.codes, w.codes, x.scales, w.scales, use_mx=True)
        assert_is_product(y, exact(x), exact(w))
        w.codes.data.bitwise_xor_(0x11)
