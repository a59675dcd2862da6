"""What loading a state dict changes, and what it must leave alone."""

import copy
import dataclasses
import pickle

import pytest
import torch

import nybble
from nybble import _testing
from nybble._core.tensors import as_bytes, map_parts
from nybble.compat.bitsandbytes import Linear4bit
from nybble.nn import GroupedLinear, Linear
from support import assert_is_product, assert_same_weight, every_recipe, exact, random_weight, weight_dtype

# Of the weights. The scales of the first and the last lie outside the range of float16.
MAGNITUDES = [1e-12, 0.02, 1.0, 300.0, 1e9]


def addresses(layer):
    return _testing.storage(layer.weight).data_ptr(), layer.bias.data_ptr()


def values(layer):
    return exact(layer.weight).tolist(), layer.bias.tolist()


def layer_of(magnitude, shape, device, dtype=torch.float32, **recipe):
    dense = (torch.randn(shape, device=device) * magnitude).to(dtype)
    kind = Linear if len(shape) == 2 else GroupedLinear
    return kind.from_weight(nybble.quantize(dense, **recipe), dense[..., 0])


@every_recipe
@pytest.mark.parametrize("shape", [(64, 128), (37, 96), (2, 64, 128)], ids=str)
def test_any_values_load_in_place(device, recipe, shape):
    layer = layer_of(0.02, shape, device, **recipe)
    before, x = addresses(layer), torch.randn(3, shape[-1], device=device)
    inputs = (x,) if len(shape) == 2 else (x, torch.tensor([1, 3], device=device))
    for magnitude in MAGNITUDES:
        source = layer_of(magnitude, shape, device, **recipe)
        layer.load_state_dict(source.state_dict())
        assert addresses(layer) == before
        assert_same_weight(layer.weight, source.weight)
        assert torch.equal(layer(*inputs), source(*inputs))
    layer.reset_parameters()
    assert addresses(layer) == before
    assert exact(layer.weight).abs().max() < 1


def test_linear4bit_loads_in_place(device):
    layer, source = (Linear4bit(128, 64).to(device) for _ in range(2))
    before = addresses(layer)
    for state in (torch.nn.Linear(128, 64).state_dict(), source.state_dict()):
        layer.load_state_dict(state)
        assert addresses(layer) == before
    assert values(layer) == values(source)


def test_parts_that_a_checkpoint_spells_otherwise_load_in_place(device):
    layer, q = Linear(128, 64, device=device), map_parts(random_weight(64, 128), as_bytes)
    q = dataclasses.replace(q, global_scale=q.global_scale.reshape(1))
    before = addresses(layer)
    layer.load_state_dict({"weight": q, "bias": torch.ones(64)})
    assert addresses(layer) == before
    assert_same_weight(layer.weight, q)


def tied(layer):
    other = Linear(layer.in_features, layer.out_features, device=layer.weight.device)
    other.weight = layer.weight
    return other


def assigned(layer):
    other = Linear(layer.in_features, layer.out_features, device="meta")
    other.load_state_dict(layer.state_dict(keep_vars=True), assign=True)
    return other


def made_before_a_cast(layer):
    weight = layer.weight
    layer.half().float()
    return Linear.from_weight(weight, layer.bias.detach())


# Each makes a second layer out of the first.
RELATIVES = {
    "from_weight": lambda layer: Linear.from_weight(layer.weight, layer.bias),
    "from_weight-cast": made_before_a_cast,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "tied": tied,
    "assigned": assigned,
}
every_relative = pytest.mark.parametrize("relative", RELATIVES.values(), ids=RELATIVES)


@every_relative
@pytest.mark.parametrize("duplicate", [list, copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
@pytest.mark.parametrize("loaded", [0, 1])
def test_loading_changes_no_other_layer(device, relative, duplicate, loaded):
    first, source = (Linear(64, 16, device=device) for _ in range(2))
    pair = duplicate([first, relative(first)])
    layer, other = pair[loaded], pair[1 - loaded]
    places, kept = (addresses(layer), addresses(other)), values(other)
    layer.load_state_dict(source.state_dict())
    assert values(layer) == values(source)
    layer.reset_parameters()
    assert values(other) == kept
    assert (addresses(layer), addresses(other)) == places


def test_loading_leaves_the_arguments_of_from_weight_alone():
    q, bias = random_weight(16, 64), torch.ones(16)
    w = nybble.pack(q)
    Linear.from_weight(w, bias).load_state_dict(Linear(64, 16).state_dict())
    assert_same_weight(w, q)
    assert torch.equal(bias, torch.ones(16))


def test_a_dense_layers_bias_stays_the_same_parameter():
    dense = torch.nn.Linear(64, 16)
    assert Linear.from_weight(nybble.pack(random_weight(16, 64)), dense.bias).bias is dense.bias


def test_a_layer_loads_its_own_state():
    layer = Linear(64, 16)
    kept = values(layer)
    for state in (layer.state_dict(), {"weight": layer.weight, "bias": layer.bias}):
        layer.load_state_dict(state)
        assert values(layer) == kept


def capture(layer, x):
    graph = torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)

    def replay():
        graph.replay()
        return y

    return replay


@every_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [2, 200])
@pytest.mark.parametrize("captured", [0.02, 300.0])
@torch.no_grad()
def test_a_captured_graph_follows_any_load(cuda, recipe, dtype, tokens, captured):
    layer = layer_of(captured, (256, 512), cuda, **recipe)
    x = torch.randn(tokens, 512, device=cuda, dtype=dtype)
    replay = capture(lambda x: nybble.linear(x, layer.weight, layer.bias, out_dtype=torch.float32), x)
    rounding = weight_dtype(recipe["format"], dtype)
    for magnitude in MAGNITUDES:
        source = layer_of(magnitude, (256, 512), cuda, **recipe)
        layer.load_state_dict(source.state_dict())
        # The graph keeps the kernel that suited the first values, so its sums may be in another order.
        assert_is_product(replay(), x, exact(source.weight), source.bias, weight_dtype=rounding)


@every_relative
@torch.no_grad()
def test_related_layers_graphs_each_follow_their_own_layer(cuda, relative):
    layer, source = (Linear(256, 128, device=cuda) for _ in range(2))
    other, x = relative(layer), torch.randn(2, 256, device=cuda, dtype=torch.bfloat16)
    kept, replay, replay_other = other(x), capture(layer, x), capture(other, x)
    layer.load_state_dict(source.state_dict())
    assert torch.equal(replay(), source(x))
    assert torch.equal(replay_other(), kept)


def test_a_layer_made_in_inference_mode_loads():
    with torch.inference_mode():
        layer = Linear(128, 64, bias=False)
    source = Linear(128, 64, bias=False)
    layer.load_state_dict(source.state_dict())
    assert_same_weight(layer.weight, source.weight)


def test_loading_before_backward_is_an_error():
    layer = Linear(128, 64)
    y = layer(torch.randn(128, requires_grad=True))
    layer.half().load_state_dict(Linear(128, 64).state_dict())
    with pytest.raises(RuntimeError, match="overwritten"):
        y.sum().backward()


def test_a_hook_may_edit_the_state_dict_once():
    layer, source, calls = Linear(64, 16), Linear(64, 16), []

    def rename(module, state, *_):
        calls.append(module)
        for key in list(state):
            state[key.removeprefix("old_")] = state.pop(key)

    layer.register_load_state_dict_pre_hook(rename)
    for _ in range(2):
        layer.load_state_dict(source.state_dict(prefix="old_"))
    assert values(layer) == values(source)
    assert calls == [layer, layer]


DAMAGE = {
    "weight.global_scale` is absent": lambda state: state.pop("weight.global_scale"),
    "weight.scales` is absent": lambda state: state.pop("weight.scales"),
    "weight.settings` is absent": lambda state: state.pop("weight.settings"),
    "weight.settings` is not": lambda state: state.update({"weight.settings": state["weight.settings"][:9]}),
    "weight.scales` is float8": lambda state: state.update({"weight.scales": state["weight.scales"][1:]}),
    "weight` has shape": lambda state: state.update(Linear(64, 128, bias=False).state_dict()),
    "weight` is not quantized": lambda state: state.update(weight=torch.zeros(64, 128)),
    "size mismatch for bias": lambda state: state.update(bias=torch.zeros(3)),
}


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize("assign", [False, True])
def test_a_damaged_state_dict_changes_nothing_even_if_not_strict(cause, assign):
    layer, state = Linear(128, 64), Linear(128, 64).state_dict()
    before = addresses(layer), values(layer)
    DAMAGE[cause](state)
    with pytest.raises(RuntimeError, match=cause):
        layer.load_state_dict(state, strict=False, assign=assign)
    assert (addresses(layer), values(layer)) == before


@pytest.mark.parametrize("key", ["bias", "weight.absmax"])
def test_a_damaged_state_dict_leaves_linear4bit_alone(key):
    layer, state = Linear4bit(128, 64).cpu(), Linear4bit(128, 64).cpu().state_dict()
    before = values(layer)
    with pytest.raises(RuntimeError, match=r"bias|scales"):
        layer.load_state_dict(state | {key: state[key][1:]})
    assert values(layer) == before
