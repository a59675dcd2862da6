"""Cutting and joining change no value."""

import itertools

import pytest
import torch

import nybble
from support import assert_is_product, every_recipe, exact, random_packed, random_weight


@every_recipe
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_pieces_keep_their_values_and_join_again(device, recipe, axis):
    q = random_weight(3, 192, 192, device=device, **recipe)
    edges = list(itertools.pairwise([0, 1, 3] if axis == 0 else [0, 32, 96, 192]))
    pieces = [nybble.slice(q, axis, begin, end) for begin, end in edges]
    for piece, (begin, end) in zip(pieces, edges, strict=True):
        assert piece.device == q.device
        assert torch.equal(exact(piece), exact(q).narrow(axis, begin, end - begin))
    assert torch.equal(exact(nybble.concatenate(pieces, axis)), exact(q))


@every_recipe
def test_fused_parts_keep_their_own_scales(device, recipe):
    parts = [
        nybble.quantize(torch.randn(rows, 96, device=device) * size, **recipe)
        for rows, size in [(128, 3.85), (32, 4.83), (32, 0.01)]
    ]
    fused, x = nybble.pack(nybble.concatenate(parts)), torch.randn(3, 96, device=device)
    assert_is_product(nybble.linear(x, fused), x, torch.cat([exact(part) for part in parts]))


@every_recipe
def test_experts_stack_and_come_apart(device, recipe):
    experts = [random_weight(48, 96, device=device, **recipe) for _ in range(3)]
    stacked = nybble.stack(iter(experts))
    assert torch.equal(exact(stacked), torch.stack([exact(q) for q in experts]))
    assert torch.equal(exact(nybble.select(stacked, 2)), exact(experts[2]))


def test_swizzled_scales_become_row_major(device):
    q = random_weight(200, 96, device=device, scale_layout="swizzled")
    piece = nybble.slice(q, 0, 100, 150)
    assert piece.scale_layout == "row_major"
    assert torch.equal(exact(piece), exact(q)[100:150])


@every_recipe
def test_a_piece_outlives_the_whole(device, recipe):
    q = random_weight(8, 64, device=device, **recipe)
    values, results = exact(q), [nybble.slice(q, 0, 0, 8), nybble.concatenate([q])]
    for part in vars(q).values():
        if isinstance(part, torch.Tensor):
            part.reshape(-1).view(torch.uint8).zero_()
    assert all(torch.equal(exact(result), values) for result in results)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "nf4"])
def test_a_cut_inside_a_block_is_refused(format):
    with pytest.raises(ValueError, match="inside one of its blocks"):
        nybble.slice(random_weight(8, 64, format=format), 1, 8, 16)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"`pieces\[1\]` is a PackedWeight.*unpack"):
        nybble.concatenate([random_weight(8, 64), random_packed(8, 64)])
    with pytest.raises(ValueError, match="`pieces` is empty"):
        nybble.stack([])


def test_no_graph_holds_a_cut():
    from torch.fx.experimental.proxy_tensor import make_fx

    def first_row(x):
        return nybble.dequantize(nybble.slice(nybble.quantize(x, "nf4"), 0, 0, 1))

    x = torch.randn(2, 64)
    assert torch.equal(torch.compile(first_row, backend="aot_eager")(x), first_row(x))
    with pytest.raises(RuntimeError, match="slice cannot be traced"):
        make_fx(first_row)(x)


def test_importing_everything_leaves_pythons_slice():
    names = {}
    exec("from nybble import *", names)
    assert "slice" not in names
