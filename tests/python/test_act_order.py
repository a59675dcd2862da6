"""Integer weights whose groups are scattered over each row, as GPTQ's `desc_act` leaves them."""

import copy
import dataclasses
import pickle

import pytest
import torch

import nybble
from nybble._core.requantize import requantize
from support import assert_is_product, assert_near, assert_same_weight, exact

GROUP, COLS = 32, 144  # The last group is short.


def shuffled_groups(*experts, device):
    return (torch.rand(*experts, COLS, device=device).argsort() // GROUP).int()


def weight(*experts, device, format="int4"):
    dense = torch.randn(*experts, 24, COLS, dtype=torch.float16, device=device)
    index = shuffled_groups(*experts, device=device)
    return nybble.quantize(dense, format, block_size=GROUP, symmetric=False, group_index=index)


def test_each_column_takes_its_groups_scale_and_zero_point(device):
    q = weight(device=device)
    codes = torch.stack([q.codes & 15, q.codes >> 4], -1).flatten(1)
    groups = q.group_index.long()
    values = (codes.double() - q.zero_points[:, groups]) * q.scales[:, groups]
    assert torch.equal(exact(q), values)
    assert torch.equal(exact(nybble.pack(q)), values)


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("compiled", [False, True])
def test_experts_multiply_and_give_gradients(device, format, compiled):
    q, offsets = weight(2, device=device, format=format), torch.tensor([2, 5], device=device)
    layer, dense = nybble.nn.GroupedLinear.from_weight(q), exact(q)
    torch.compiler.reset()
    function = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    x, grad = torch.randn(5, COLS, device=device, requires_grad=True), torch.randn(5, 24, device=device)
    y = function(x, offsets)
    y.backward(grad)
    for expert, rows in enumerate([slice(0, 2), slice(2, 5)]):
        assert_is_product(y[rows], x[rows], dense[expert])
        assert_near(x.grad[rows], grad[rows] @ dense[expert].float())


def test_quantizing_and_unpacking_compile(device):
    def function(x, index, w):
        q = nybble.quantize(x, "int4", block_size=GROUP, group_index=index)
        return q, nybble.unpack(w)

    arguments = (
        torch.randn(3, COLS, device=device),
        shuffled_groups(device=device),
        nybble.pack(weight(device=device)),
    )
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for found, wanted in zip(compiled(*arguments), function(*arguments), strict=True):
        assert_same_weight(found, wanted)


def test_a_layer_keeps_its_order_through_copies_and_loads_another_in_place(device):
    q, other = weight(device=device), weight(device=device)
    layer = nybble.nn.Linear.from_weight(q)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same_weight(twin.weight, q)
    held = layer.weight
    layer.load_state_dict(nybble.nn.Linear.from_weight(other).state_dict())
    assert layer.weight is held
    assert_same_weight(held, other)
    x = torch.randn(3, COLS, device=device)
    assert_is_product(layer(x), x, exact(other))


def test_a_layer_comes_back_from_the_meta_device(device):
    source = nybble.nn.Linear.from_weight(weight(device=device))
    layer = copy.deepcopy(source).to("meta").to_empty(device=device)
    layer.reset_parameters()
    assert exact(layer.weight).std() > 0
    layer.load_state_dict(source.state_dict())
    assert_same_weight(layer.weight, source.weight)


def test_requantizing_changes_only_the_group_that_grew(device):
    old = weight(device=device)
    values = nybble.dequantize(old, torch.float32)
    values[:, old.group_index == 1] *= 10
    new = requantize(values, old)
    assert (new.scales != old.scales).any(0).tolist() == [False, True, False, False, False]
    assert (exact(new) - values).norm() < 0.1 * values.norm()


def test_an_index_of_the_wrong_type_is_refused():
    q = weight(device="cpu")
    with pytest.raises(ValueError, match=r"`q.group_index` is int64.*needs int32"):
        nybble.pack(dataclasses.replace(q, group_index=q.group_index.long()))
