"""The 8-bit optimizers beside PyTorch's, in float32. tests/cpp compares the back ends bit for bit."""

import copy
import io

import pytest
import torch

from nybble.optim import Adam8bit, AdamW8bit, Lion8bit
from support import FLOATS, tiny_llama, token_ids


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.99), "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            mean = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
            p.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * mean.lerp(p.grad, 0.1).sign())
            mean.lerp_(p.grad, 0.01)


PEERS = {Adam8bit: torch.optim.Adam, AdamW8bit: torch.optim.AdamW, Lion8bit: Lion}
every_kind = pytest.mark.parametrize("kind", PEERS)


def parameters(*shapes, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def train(optimizer, steps, first=0, gradient=lambda noise, step: noise + 0.3):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in range(first, first + steps):
        generator = torch.Generator().manual_seed(step)
        for p in params:
            p.grad = gradient(torch.randn(p.shape, generator=generator), step).to(p)
        optimizer.step()
    return torch.cat([p.detach().flatten().cpu() for p in params])


def error(found, wanted, start):
    return float((found - wanted).norm() / (wanted - start).norm())


def saved_and_read(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


@every_kind
def test_the_first_step_is_the_peers(kind, device):
    shapes = [(), (0,), (5,), (33, 100)]
    found, wanted = (
        train(each(parameters(*shapes, device=device), lr=0.01, weight_decay=0.1), 1)
        for each in (kind, PEERS[kind])
    )
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-6)


@every_kind
@pytest.mark.parametrize(("decades", "bound"), [(0, 0.03), (3, 0.12)])
def test_many_steps_stay_near_the_peers(kind, decades, bound):
    """Elements whose gradients are far below their block's largest are rounded more coarsely."""
    sizes = torch.logspace(0, -decades, 64)
    (start,) = parameters((64, 64))
    found, wanted = (
        train(each(parameters((64, 64)), lr=1e-3, weight_decay=0.0), 200, 0, lambda g, _: (g + 0.3) * sizes)
        for each in (kind, PEERS[kind])
    )
    assert error(found, wanted, start.detach().flatten()) < bound


def test_moments_decay_beside_a_neighbour_that_holds_the_scale():
    """Rounded to the nearest, both would stop decaying, and the quiet elements would drift for ever."""

    def gradient(noise, step):
        steady = torch.arange(1024) % 256 == 0
        return torch.where(steady, 1.0, 0.5 if step < 50 or step >= 1000 else 0.0)

    ours, peer = (
        each(parameters(1024), lr=1e-3, weight_decay=0.0) for each in (AdamW8bit, torch.optim.AdamW)
    )
    quiet, later, woken = (
        [train(each, steps, first, gradient)[1:256] for each in (ours, peer)]
        for first, steps in ((0, 200), (200, 800), (1000, 5))
    )
    torch.testing.assert_close(later[0], quiet[0], rtol=0, atol=1e-6)
    torch.testing.assert_close((woken[0] - later[0]).mean(), (woken[1] - later[1]).mean(), rtol=0.03, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_far_below_the_last_place_add_up(dtype, device):
    p = torch.full((16384,), 1.5, dtype=dtype, device=device, requires_grad=True)
    lr = torch.finfo(dtype).eps / 100
    found = train(
        AdamW8bit([p], lr=lr, weight_decay=0), 100, gradient=lambda noise, _: torch.ones_like(noise)
    )
    assert 1.5 - float(found.double().mean()) == pytest.approx(100 * lr, rel=0.03)


def test_the_seed_decides_the_rounding():
    runs = [train(AdamW8bit(parameters(999, dtype=torch.bfloat16), seed=seed), 3) for seed in (1, 1, -2)]
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])


@every_kind
def test_state_takes_a_byte_for_each_moment(kind):
    train(optimizer := kind(parameters((256, 256))), 1)
    (state,) = optimizer.state.values()
    assert sum(each.nbytes for each in state.values()) / 256**2 < (1.02 if kind is Lion8bit else 2.04)


@every_kind
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 1e30])
def test_a_wild_gradient_spoils_only_its_own_element(kind, bad, device):
    if kind is Lion8bit and bad == 1e30:
        bad = -float("inf")  # Lion squares nothing, so 1e30 is merely large.

    def run(value):
        def gradient(noise, step):
            noise[7] = value if step == 1 else 0
            return noise

        return train(kind(parameters(300, device=device)), 4, gradient=gradient)

    others = torch.arange(300) != 7
    assert torch.equal(run(bad)[others], run(0)[others])


@every_kind
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_mask_of_minus_infinity_stays_as_it_is(kind, dtype, device):
    mask = torch.full((9,), -torch.inf, dtype=dtype, device=device, requires_grad=True)
    assert train(kind([mask]), 2, gradient=lambda noise, _: 0 * noise).isneginf().all()


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_dict_resumes_exactly(kind, dtype, device):
    whole = kind(parameters((3, 500), 7, device=device, dtype=dtype), lr=0.01, weight_decay=0.1, seed=5)
    train(whole, 3)
    resumed = kind(copy.deepcopy(whole.param_groups[0]["params"]))
    resumed.load_state_dict(saved_and_read(whole))
    cloned = copy.deepcopy(whole)
    wanted = train(whole, 3, 3)
    assert torch.equal(train(resumed, 3, 3), wanted)
    assert torch.equal(train(cloned, 3, 3), wanted)


@every_kind
@pytest.mark.parametrize("library", ["torch", "bitsandbytes"])
def test_another_librarys_state_dict_loads(kind, library):
    peer = PEERS[kind] if library == "torch" else getattr(pytest.importorskip(library).optim, kind.__name__)
    theirs = peer(params := parameters((50, 101), 300), lr=1e-3, weight_decay=0.0)
    start = train(theirs, 30)
    ours = kind(copy.deepcopy(params), lr=1.0)
    ours.load_state_dict(saved_and_read(theirs))
    assert error(train(ours, 3, 30), train(theirs, 3, 30), start) < (0.15 if kind is Lion8bit else 0.03)


def test_a_state_dict_that_does_not_fit_changes_nothing():
    train(ours := AdamW8bit(parameters(300)), 1)
    before = saved_and_read(ours)
    for message, other in {
        "1 moments": torch.optim.AdamW(parameters(300)),
        r"has shape \[300, 1\]": Lion8bit(parameters(300)),
        r"has shape \[301\]": torch.optim.AdamW(parameters(301)),
        r"have \[2\] parameters": AdamW8bit(parameters(300, 300)),
        "amsgrad": torch.optim.AdamW(parameters(300), amsgrad=True),
        "use Adam8bit": Adam8bit(parameters(300), weight_decay=0.1),
        "another kind of optimizer": torch.optim.SGD(parameters(300)),
    }.items():
        train(other, 1)
        saved = other.state_dict()
        if message == "1 moments":
            del saved["state"][0]["exp_avg_sq"]
        with pytest.raises(ValueError, match=message):
            ours.load_state_dict(saved)
    torch.testing.assert_close(saved_and_read(ours)["state"], before["state"], rtol=0, atol=0)


def test_lion_refuses_another_optimizer_with_one_moment():
    train(other := pytest.importorskip("bitsandbytes").optim.RMSprop8bit(parameters(300)), 1)
    with pytest.raises(ValueError, match="another kind of optimizer"):
        Lion8bit(parameters(300)).load_state_dict(other.state_dict())


@pytest.mark.parametrize("saved_lr", [0.5, torch.tensor(0.5)])
def test_a_learning_rate_in_a_tensor_stays_there_on_resuming(saved_lr, device):
    optimizer = AdamW8bit(parameters(3, device=device), lr=torch.tensor(1.0, device=device))
    optimizer.load_state_dict(saved_and_read(AdamW8bit(parameters(3), lr=saved_lr)))
    torch.testing.assert_close(optimizer.param_groups[0]["lr"], torch.tensor(0.5, device=device))


def test_any_strides_give_the_same_step(device):
    (plain,) = parameters((30, 50), device=device)
    turned = plain.detach().T.contiguous().T.requires_grad_()
    optimizers = [AdamW8bit([p]) for p in (plain, turned)]
    for _ in range(2):
        turned.grad = torch.randn(3001, device=device)[1:].view(30, 100)[:, ::2]
        plain.grad = turned.grad.contiguous()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(plain, turned)


def test_tensors_may_move_between_steps(device):
    def run(moves):
        train(optimizer := AdamW8bit(params := parameters(300, device=device)), 2)
        old = [
            params[0].data,
            *optimizer.state[params[0]].values(),
        ]  # Held, so that no address is used again.
        for tensor in (params[0], *old[1:]) if moves else ():
            old.append(tensor.data)
            tensor.data = tensor.data.clone()
        return train(optimizer, 2, 2), optimizer.state_dict()["state"]

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_groups_schedulers_and_missing_gradients():
    def run(kind):
        params = parameters(40, 40, 40)
        optimizer = kind([{"params": params[:2]}, {"params": params[2:], "betas": (0.5, 0.6), "lr": 0.1}])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(3):
            optimizer.zero_grad()
            optimizer.step(lambda step=step: sum(p.sum() for p in params[2 - step :]).backward())
            scheduler.step()
        return torch.cat(params).detach()

    torch.testing.assert_close(run(AdamW8bit), run(torch.optim.AdamW), rtol=0, atol=1e-5)


def test_autograd_notices_a_step_between_forward_and_backward():
    (p,) = parameters(4)
    loss = p.square().sum()
    train(AdamW8bit([p]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_errors():
    for options in ({"lr": -1}, {"betas": (0.9, 1)}, {"eps": float("nan")}, {"weight_decay": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            AdamW8bit(parameters(1), **options)
    with pytest.raises(ValueError, match="use AdamW8bit"):
        Adam8bit([{"params": parameters(1), "weight_decay": 0.1, "decoupled_weight_decay": True}])
    with pytest.raises(ValueError, match="is float64"):
        train(AdamW8bit(parameters(1, dtype=torch.float64)), 1)
    (table := torch.nn.Embedding(3, 3, sparse=True))(torch.tensor(1)).sum().backward()
    with pytest.raises(ValueError, match="sparse"):
        AdamW8bit(table.parameters()).step()
    train(optimizer := AdamW8bit(params := parameters(10)), 1)
    params[0].data = torch.zeros(1000)
    with pytest.raises(ValueError, match="`codes` of parameter 0"):
        train(optimizer, 1)


def test_trainer_resumes_exactly(tmp_path):
    transformers = pytest.importorskip("transformers")

    def run(**resume):
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
        )
        trainer = transformers.Trainer(
            tiny_llama(),
            arguments,
            train_dataset=[{"input_ids": ids, "labels": ids} for ids in token_ids()],
            optimizer_cls_and_kwargs=(AdamW8bit, {"lr": 1e-3}),
        )
        trainer.train(**resume)
        return trainer.model.state_dict()

    torch.testing.assert_close(run(), run(resume_from_checkpoint=tmp_path / "checkpoint-2"), rtol=0, atol=0)


@every_kind
def test_a_gpu_gives_the_cpus_bits(kind, cuda):
    shapes = [(300, 700), *[(n,) for n in range(1, 200)]]
    runs = (train(kind(parameters(*shapes, device=each, dtype=torch.bfloat16)), 3) for each in ("cpu", cuda))
    assert torch.equal(*runs)


def test_a_graph_holds_the_step_and_follows_a_scheduler(cuda):
    def run(captures):
        (p,) = parameters(5000, device=cuda)
        optimizer = AdamW8bit([p], lr=torch.tensor(0.01, device=cuda))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        train(optimizer, 1)
        if captures:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        for _ in range(3):
            scheduler.step()
            p.grad.mul_(-0.7)
            graph.replay() if captures else optimizer.step()
        return p

    assert torch.equal(run(True), run(False))
