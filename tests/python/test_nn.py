import copy
import io
import pickle

import pytest
import torch

import nybble
from support import (
    assert_is_product,
    assert_same_weight,
    every_recipe,
    exact,
    random_weight,
)


def test_a_layer_is_linear_on_its_weight(device):
    layer, x = nybble.nn.Linear(128, 64, device=device), torch.randn(3, 128, device=device)
    assert isinstance(layer, torch.nn.Linear)
    assert (layer.in_features, layer.out_features, layer.weight.format) == (128, 64, "nvfp4")
    assert_is_product(layer(x), x, exact(layer.weight), layer.bias)
    assert torch.equal(torch.nn.functional.linear(x, layer.weight, bias=layer.bias), layer(x))
    with pytest.raises(TypeError, match=r"nybble\.dequantize"):
        torch.matmul(x, layer.weight)


def test_a_grouped_layer(device):
    layer, x = nybble.nn.GroupedLinear(2, 128, 64, device=device), torch.randn(3, 128, device=device)
    y = copy.deepcopy(layer)(x, torch.tensor([0, 3], device=device))
    assert_is_product(y, x, exact(layer.weight)[1], layer.bias[1])


@every_recipe
def test_casts_moves_and_copies_keep_every_bit(device, recipe):
    q = random_weight(64, 128, **recipe)
    layer = nybble.nn.Linear.from_weight(q, torch.zeros(64)).half().to(device, torch.bfloat16)
    assert layer.weight.device.type == device
    assert layer.weight.dtype == layer.bias.dtype == torch.bfloat16
    x = torch.randn(3, 128, dtype=torch.bfloat16, device=device)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), layer(x))
        assert_same_weight(other.float().cpu().weight, q)


@every_recipe
@pytest.mark.parametrize("strict", [True, False])
def test_a_state_dict_replaces_codes_and_scales(device, recipe, strict, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    source = nybble.nn.Linear(128, 64, device=device, **recipe)
    safetensors.save_file(source.state_dict(), tmp_path / "layer.safetensors")
    for place in {"cpu", device}:
        target = nybble.nn.Linear(128, 64, device=place)
        result = target.load_state_dict(safetensors.load_file(tmp_path / "layer.safetensors"), strict=strict)
        assert result.missing_keys == result.unexpected_keys == []
        assert target.weight.device.type == place
        assert_same_weight(target.weight, source.weight)
        x = torch.randn(3, 128, device=device)
        assert torch.equal(target.to(device)(x), source(x))


@every_recipe
@pytest.mark.parametrize("zipped", [True, False])
def test_both_formats_of_torch_save(device, recipe, zipped):
    w, file = nybble.nn.Linear(128, 64, device=device, **recipe).weight, io.BytesIO()
    torch.save(w, file, _use_new_zipfile_serialization=zipped)
    for place in (None, "cpu"):  # Later PyTorch refuses `weights_only` for the older format.
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place, weights_only=zipped)
        assert (loaded.device.type, loaded.dtype) == (place or device, w.dtype)
        assert_same_weight(loaded, w)


def test_casting_a_packed_weight_points_to_dequantize():
    with pytest.raises(TypeError, match=r"dequantize\(weight, torch.float32\)"):
        nybble.nn.Linear(32, 8).weight.to(torch.float32)


def test_a_meta_layer_pickles():
    layer = pickle.loads(pickle.dumps(nybble.nn.Linear(128, 64, device="meta")))
    assert (layer.weight.device.type, layer.weight.shape) == ("meta", (64, 128))


def test_the_state_dict_keeps_its_stored_form():
    state = {
        "weight.codes": torch.full((1, 16), 0x22, dtype=torch.uint8),
        "weight.scales": torch.tensor([[128]], dtype=torch.uint8),
        "weight.settings": torch.tensor(
            list(
                b'{"format": "mxfp4", "shape": [1, 32], "block_size": 32, '
                b'"global_scale_divides": false, "scale_layout": "row_major"}'
            ),
            dtype=torch.uint8,
        ),
    }
    layer = nybble.nn.Linear(32, 1, bias=False)
    layer.load_state_dict(state)
    assert layer(torch.ones(32)).item() == 64
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)


def test_an_absent_weight_is_a_missing_key():
    layer = nybble.nn.Linear(128, 64)
    assert set(layer.load_state_dict({}, strict=False).missing_keys) == set(layer.state_dict())


@every_recipe
def test_the_meta_device(device, recipe):
    source, x = nybble.nn.Linear(128, 64, device=device, **recipe), torch.randn(3, 128, device=device)
    with torch.device("meta"):
        layer = nybble.nn.Linear(128, 64, **recipe)
    assert layer(x.to("meta")).shape == (3, 64)
    assert layer.state_dict().keys() == source.state_dict().keys()
    assert copy.deepcopy(source).to("meta").weight.device.type == "meta"

    assigned = copy.deepcopy(layer)
    assigned.load_state_dict(source.state_dict(), assign=True)
    assert assigned.weight.device == assigned.bias.device
    assert torch.equal(assigned.to(device)(x), source(x))
    layer.to_empty(device=device).reset_parameters()
    assert 0.04 < exact(layer.weight).std() < 0.06
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer(x), source(x))


def test_autocast(device):
    layer, x = (
        nybble.nn.Linear(128, 64, device=device),
        torch.randn(3, 128, device=device, requires_grad=True),
    )
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), y)
    assert torch.equal(y, layer(x.bfloat16()))
    y.sum().backward()
    assert x.grad.dtype == layer.bias.grad.dtype == torch.float32
