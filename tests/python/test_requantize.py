"""Rounding under given scales, and merging adapters with it."""

import dataclasses

import pytest
import torch

import nybble
from nybble._core.formats import FORMATS, PARTS
from nybble._core.requantize import requantize
from support import RECIPES, assert_same_weight, exact, random_weight, with_lora

PLAIN = {name: recipe for name, recipe in RECIPES.items() if "double_quant" not in recipe}
EVERY_FORM = RECIPES | {
    **{
        f"{name}-search": {"format": name, "scale_rule": "search"}
        for name in ("nvfp4", "mxfp4", "nf4", "fp4")
    },
    **{f"mxfp4-{rule}": {"format": "mxfp4", "scale_rule": rule} for rule in ("ceil", "even", "rceil")},
    "mxfp8_e5m2": {"format": "mxfp8_e5m2", "scale_rule": "rceil"},
    "nvfp4-swizzled": {"format": "nvfp4", "scale_layout": "swizzled"},
    "fp4-nested-search": {"format": "fp4", "double_quant": True, "scale_rule": "search"},
}
every_form = pytest.mark.parametrize("recipe", EVERY_FORM.values(), ids=EVERY_FORM)


def test_python_knows_the_librarys_formats_and_parts():
    fields = dataclasses.fields(nybble.QuantizedTensor)
    assert list(PARTS) == [field.name for field in fields if field.type.startswith("Tensor")]
    for name, facts in FORMATS.items():
        q = nybble.quantize(torch.ones(2, 64, dtype=torch.float16), name)
        assert facts.has_global_scale == (q.global_scale is not None)
        assert facts.has_scales_of_input_type == (q.scales.dtype == torch.float16)


@pytest.mark.parametrize("recipe", PLAIN.values(), ids=PLAIN)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_weights_own_scales_give_its_codes(device, recipe, compiled):
    x = torch.randn(48, 128, device=device)
    q = nybble.quantize(x, **recipe)

    def again(x, q):
        given = {"scales": q.scales, "global_scale": q.global_scale, "zero_points": q.zero_points}
        return nybble.quantize(x, **given, **recipe)

    if compiled:
        torch.compiler.reset()
        again = torch.compile(again, fullgraph=True, backend="aot_eager")
    assert_same_weight(again(x, q), q)


def test_values_round_and_clip_under_given_scales(device):
    x, scales = torch.zeros(1, 32, device=device), torch.tensor([[128]], dtype=torch.uint8, device=device)
    x[0, :4] = torch.tensor([0.9, -3.2, 7.5, 100])
    assert exact(nybble.quantize(x, "mxfp4", scales=scales))[0, :4].tolist() == [1, -3, 8, 12]
    with pytest.raises(ValueError, match="scales"):
        nybble.quantize(x.repeat(2, 1), "mxfp4", scales=scales)


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_fp8_keeps_the_type_of_given_scales(place):
    scales = torch.ones(4, 1, dtype=torch.bfloat16, device=place)
    assert (
        nybble.quantize(torch.ones(4, 8, device=place), "fp8", scales=scales).scales.dtype == torch.bfloat16
    )


def adapted(q, size):
    layer = nybble.nn.Linear.from_weight(q, torch.zeros(q.shape[0], device=q.device))
    return with_lora(torch.nn.Sequential(layer), size, target_modules=["0"])


@every_form
@pytest.mark.filterwarnings("error:requantizing")
def test_a_zero_adapter_changes_no_bit(device, recipe):
    q = nybble.quantize(torch.randn(200, 192, device=device).bfloat16(), **recipe)
    assert_same_weight(nybble.merge_lora(adapted(q, 0), requantize=True)[0].weight, q)


def block_errors(q, values):
    """Adds up each block by a loop over the blocks' corners."""
    squares = (exact(q) - values).square()
    rows, cols = q.block_size if isinstance(q.block_size, tuple) else (1, q.block_size)
    rows, cols = (length if size == -1 else size for size, length in zip((rows, cols), q.shape, strict=True))
    corners = [(r, c) for r in range(0, q.shape[0], rows) for c in range(0, q.shape[1], cols)]
    return torch.stack([squares[r : r + rows, c : c + cols].sum() for r, c in corners])


def under_old_scales(values, old):
    plain = nybble.slice(old, 0, 0, old.shape[0])
    names = ("block_size", "scales", "global_scale", "global_scale_divides", "zero_points")
    return nybble.quantize(values, old.format, **{name: getattr(plain, name) for name in names})


@every_form
@pytest.mark.parametrize("size", [0.01, 0.2, 0.5])
def test_a_scale_changes_only_for_less_error(device, recipe, size):
    old = nybble.quantize(torch.randn(200, 192, device=device).bfloat16(), **recipe)
    values = nybble.dequantize(old, torch.float32)
    values[:100] += size * torch.randn_like(values[:100])
    new, kept = requantize(values, old), under_old_scales(values, old)
    changed = under_old_scales(values, new).scales.view(torch.uint8) != kept.scales.view(torch.uint8)
    errors, kept_errors = block_errors(new, values), block_errors(kept, values)
    changed = changed.reshape(len(errors), -1).any(1)
    if old.zero_points is not None:
        changed |= (new.zero_points != old.zero_points).flatten()
    assert (errors[changed] < kept_errors[changed] * (1 + 1e-5)).all()
    assert torch.equal(errors[~changed], kept_errors[~changed])
    assert not changed[kept_errors == 0].any()
    assert (new.scales.dtype, new.scale_layout) == (old.scales.dtype, old.scale_layout)


@every_form
def test_a_large_update_gets_new_scales(device, recipe):
    old = random_weight(200, 192, device=device, **recipe)
    values = torch.randn(200, 192, device=device) * (0.001 if old.global_scale is not None else 30)
    new = requantize(values, old)
    options = {"global_scale": old.global_scale, "scale_rule": "absmax"}
    assert (exact(new) - values).norm() <= (
        exact(nybble.quantize(values, **recipe | options)) - values
    ).norm()
    assert (new.nested_scales is None) == (old.nested_scales is None)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_rows_that_end_inside_a_block(recipe):
    old = random_weight(5, 7, **recipe)
    values = nybble.dequantize(old, torch.float32) * 1.001
    assert (exact(requantize(values, old)) - values).norm() <= (exact(old) - values).norm()


@pytest.mark.filterwarnings("ignore:requantizing")
@pytest.mark.parametrize("packed", [False, True])
def test_merging_keeps_a_layers_hooks(packed):
    model, x = adapted(random_weight(64, 64), 0.1), torch.randn(2, 64)
    model.get_submodule("base_model.model.0.base_layer").register_forward_hook(lambda *_: torch.tensor(7.0))
    assert nybble.merge_lora(model, requantize=packed)(x) == 7
