"""Two gloo processes on loopback against the unsharded result. They start once and run every check."""

import copy
import datetime
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import nybble
from nybble.distributed import ColumnParallelLinear, RowParallelLinear
from support import RECIPES, assert_near, exact, random_weight, tiny_llama, token_ids, with_lora

RANKS = 2


def assert_same_step(sharded, whole, x):
    results = [layers(x) for layers in (sharded, whole)]
    assert_near(*results)
    assert_near(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in results), 1e-4)


def column_then_row(rank):
    for recipe in RECIPES.values():
        up, down = (
            (random_weight(*shape, **recipe), torch.randn(shape[0])) for shape in ((192, 128), (64, 192))
        )
        sharded = torch.nn.Sequential(ColumnParallelLinear(*up), torch.nn.Tanh(), RowParallelLinear(*down))
        whole = torch.nn.Sequential(
            nybble.nn.Linear.from_weight(*up), torch.nn.Tanh(), nybble.nn.Linear.from_weight(*down)
        )
        assert torch.equal(exact(sharded[0].weight), exact(up[0]).chunk(RANKS, 0)[rank])
        assert torch.equal(exact(sharded[2].weight), exact(down[0]).chunk(RANKS, 1)[rank])
        x = (torch.randn(2, 3, 128) / 16).requires_grad_()
        assert_same_step(sharded, whole, x)
        for layers in (sharded, whole):
            layers(x).sin().sum().backward()
        assert_near(sharded[0].bias.grad, whole[0].bias.grad.chunk(RANKS)[rank], 1e-4)
        assert_near(sharded[2].bias.grad, whole[2].bias.grad, 1e-4)


def whole_inputs_and_outputs(rank):
    layer, x = nybble.nn.Linear(128, 64), torch.randn(3, 128, requires_grad=True)
    for sharded in (
        ColumnParallelLinear(layer.weight, layer.bias, gather_output=True),
        RowParallelLinear(layer.weight, layer.bias, split_input=True),
    ):
        assert_same_step(sharded, layer, x)
        assert_same_step(torch.compile(sharded, fullgraph=True, backend="aot_eager"), layer, x)
    with pytest.raises(ValueError, match="2 equal pieces"):
        ColumnParallelLinear(random_weight(63, 128))


def assert_data_parallel(rank, wrap):
    whole = with_lora(nybble.quantize_model(tiny_llama(), "nvfp4"))
    model, ids = wrap(copy.deepcopy(whole)), token_ids()
    expected, loss = (
        whole(ids, labels=ids).loss,
        model(ids[rank : rank + 1], labels=ids[rank : rank + 1]).loss,
    )
    expected.backward()
    loss.backward()
    mean = loss.detach() / RANKS
    dist.all_reduce(mean)
    assert_near(mean, expected)
    pairs = [
        pair for pair in zip(model.parameters(), whole.parameters(), strict=True) if pair[1].requires_grad
    ]
    assert len(pairs) == 28
    for ours, theirs in pairs:
        assert_near(
            ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad, theirs.grad, 1e-4
        )


def lora_under_ddp(rank):
    assert_data_parallel(rank, torch.nn.parallel.DistributedDataParallel)


def lora_under_fsdp2(rank):
    def shard(model):
        mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
        for module in (*model.get_base_model().model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    assert_data_parallel(rank, shard)


def optimizer_under_ddp(rank):
    """Gradients that are views of a bucket are not aligned, and replicas must round alike."""
    layers = torch.nn.Sequential(torch.nn.Linear(33, 7), torch.nn.Linear(7, 99)).bfloat16()
    model = torch.nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=True)
    optimizer, start = nybble.optim.AdamW8bit(model.parameters()), layers[0].weight.clone()
    torch.manual_seed(rank)
    for _ in range(3):
        model(torch.randn(4, 33).bfloat16()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    both = [None] * RANKS
    dist.all_gather_object(both, layers.state_dict())
    torch.testing.assert_close(*both, rtol=0, atol=0)
    assert not torch.equal(layers[0].weight, start)


def optimizer_under_fsdp2(rank):
    """The shards are uneven, one is empty, and none is whole blocks."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    layers, x = torch.nn.Sequential(torch.nn.Linear(50, 31), torch.nn.Linear(31, 1)), torch.randn(4, 50)
    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))

    def start():
        model = fully_shard(copy.deepcopy(layers), mesh=mesh)
        return model, nybble.optim.AdamW8bit(model.parameters())

    def train(model, optimizer, steps):
        for _ in range(steps):
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model(x).detach()

    first, plain = start(), copy.deepcopy(layers)
    assert_near(train(*first, 1), train(plain, torch.optim.AdamW(plain.parameters()), 1))
    folder = Path(sys.argv[2], "sharded")
    checkpoint.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    gathered = StateDictOptions(full_state_dict=True)
    whole = copy.deepcopy(get_state_dict(*first, options=gathered))
    wanted = train(*first, 2)

    read = dict(zip("mo", get_state_dict(*start()), strict=True))
    checkpoint.load(read, checkpoint_id=folder)
    for (weights, state), options in ((read.values(), None), (copy.deepcopy(whole), gathered)):
        set_state_dict(
            *(resumed := start()), model_state_dict=weights, optim_state_dict=state, options=options
        )
        assert torch.equal(train(*resumed, 2), wanted)
    with pytest.raises(ValueError, match="other shards"):
        nybble.optim.AdamW8bit(plain.parameters()).load_state_dict(whole[1])


CHECKS = [
    column_then_row,
    whole_inputs_and_outputs,
    lora_under_ddp,
    lora_under_fsdp2,
    optimizer_under_ddp,
    optimizer_under_fsdp2,
]


def run_checks(rank, folder):
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(minutes=2)
    )
    for check in CHECKS:
        torch.manual_seed(0)
        try:
            check(rank)
            outcome = "passed"
        except Exception:
            outcome = traceback.format_exc()
        (folder / f"{check.__name__}.{rank}").write_text(outcome)
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    pytest.importorskip("peft")
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), folder], env=environment)
        for rank in range(RANKS)
    ]
    assert [rank.wait() for rank in ranks] == [0] * RANKS
    return folder


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(outcomes, check):
    for rank in range(RANKS):
        outcome = (outcomes / f"{check.__name__}.{rank}").read_text()
        assert outcome == "passed", outcome


if __name__ == "__main__":
    run_checks(int(sys.argv[1]), Path(sys.argv[2]))
