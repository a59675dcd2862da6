import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import _native
from ._state import TENSORS, State, is_bitsandbytes, loaded_state, local, new_state

_Group = dict[str, Any]


class _Optimizer8bit(torch.optim.Optimizer):
    _RULE: ClassVar[_native.UpdateRule]

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        # As in torch.optim, a state dict says which kind of weight decay it had.
        is_decoupled = _native.UpdateRule.ADAM != self._RULE
        super().__init__(params, defaults | {"decoupled_weight_decay": is_decoupled})

    def add_param_group(self, param_group: _Group) -> None:
        self._check_options(self.defaults | param_group)
        super().add_param_group(param_group)
        if len(set(param_group["params"])) != len(param_group["params"]):
            self.param_groups.pop()
            raise ValueError("`params` holds a parameter twice; list each once")

    def _check_options(self, group: _Group) -> None:
        for name in ("lr", "eps", "weight_decay"):
            if not group.get(name, 0) >= 0:
                raise ValueError(f"`{name}` is {group[name]}; give a number that is not negative")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"`betas` is {group['betas']}; give two numbers from 0 up to, but below, 1")
        for name in ("amsgrad", "maximize"):
            if group.get(name):
                raise ValueError(f"`{name}` is set, which {type(self).__name__} lacks; use torch.optim")
        is_decoupled = group["decoupled_weight_decay"]
        if group["weight_decay"] and is_decoupled != self.defaults["decoupled_weight_decay"]:
            remedy = "AdamW8bit" if is_decoupled else "Adam8bit"
            raise ValueError(
                f"the weight decay is not of the kind that {type(self).__name__} has; use {remedy}"
            )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, on the current stream. It never waits for a GPU."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        first = 0
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group, first)
                first += len(group["params"])
        return loss

    @functools.cached_property
    def _stepper(self) -> _native.Stepper:
        return _native.Stepper(self._RULE)  # Copies and pickles of an optimizer leave it out.

    def _step_group(self, group: _Group, first: int) -> None:
        entries: list[tuple[Any, ...]] = []
        for number, param in enumerate(group["params"], first):
            if (grad := param.grad) is None:
                continue
            if grad.is_sparse:
                raise ValueError(
                    f"parameter {number} has a sparse gradient; make its layer with sparse=False"
                )
            state = self.state[param] or self._start(param)
            if "shard" not in state:
                entries.append((number, param, grad, state["codes"], state["scales"], state["step"]))
                continue
            if grad.placements != param.placements:
                grad = grad.redistribute(placements=param.placements)
            entries.append((number, *map(local, (param, grad, *(state[key] for key in TENSORS)))))
        lr = group["lr"]
        lr = lr if isinstance(lr, Tensor) and not lr.is_cpu else float(lr)
        beta1, beta2, eps, decay = map(float, (*group["betas"], group.get("eps", 0), group["weight_decay"]))
        self._stepper.step(entries, lr, beta1, beta2, eps, decay, group["seed"] % 2**64)
        torch.autograd.graph.increment_version([entry[1] for entry in entries])

    def _start(self, param: Tensor) -> State:
        has_graphs = param.is_cuda or param.is_xpu
        if has_graphs and torch.get_device_module(param.device).is_current_stream_capturing():
            raise RuntimeError("every replay would reset the optimizer's state; take a step before capturing")
        self.state[param] = new_state(param, _native.moment_count(self._RULE))
        return self.state[param]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state exactly, and rounds that of bitsandbytes or `torch.optim` to its codes."""
        states: dict[Tensor, State] = {}

        # torch would cast the codes and scales to each parameter's type, so they pass it by.
        def take_states(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._read_groups(saved)
            for own, group in zip(self.param_groups, groups, strict=True):
                for param, key in zip(own["params"], group["params"], strict=True):
                    if state := saved["state"].get(key):
                        moments = _native.moment_count(self._RULE)
                        states[param] = loaded_state(f"state[{key!r}]", state, param, moments)
            return {"state": {}, "param_groups": groups}

        with (
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _read_groups(self, saved: dict[str, Any]) -> list[_Group]:
        theirs, ours = (
            [len(group["params"]) for group in each] for each in (saved["param_groups"], self.param_groups)
        )
        if theirs != ours:
            raise ValueError(
                f"the state dict's groups have {theirs} parameters, but the optimizer's have {ours}"
            )
        always_decoupled = any(map(is_bitsandbytes, saved["state"].values()))
        groups = []
        for own, given in zip(self.param_groups, saved["param_groups"], strict=True):
            # bitsandbytes' RMSprop differs from its Lion only in having an `eps`.
            if "betas" not in given or (given.get("eps") and "eps" not in self.defaults):
                raise ValueError(
                    f"the state dict is of another kind of optimizer than {type(self).__name__}; "
                    "load it into its own kind"
                )
            group = own | given | ({"decoupled_weight_decay": True} if always_decoupled else {})
            self._check_options(group)
            if isinstance(own["lr"], Tensor):  # Only there does a scheduler reach a captured step.
                group["lr"] = torch.full_like(own["lr"], float(group["lr"]))
            groups.append(group | {"decoupled_weight_decay": self.defaults["decoupled_weight_decay"]})
        return groups


class Adam8bit(_Optimizer8bit):
    """`torch.optim.Adam`, whose weight decay adds to the gradient, with 2.03 bytes of state an element.

    Args:
        lr: A number, or a tensor on the GPU, which a captured graph reads at every replay.
        seed: Of the stochastic rounding of the state and of 16-bit parameters. Give every rank the same.
    """

    __module__ = "nybble.optim"  # Pickles name the class where it will stay.
    _RULE = _native.UpdateRule.ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, seed=seed)


class AdamW8bit(_Optimizer8bit):
    """`torch.optim.AdamW`, whose weight decay shrinks the parameter. See `Adam8bit` for the rest."""

    __module__ = "nybble.optim"  # Pickles name the class where it will stay.
    _RULE = _native.UpdateRule.ADAMW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, seed=seed)


class Lion8bit(_Optimizer8bit):
    """Lion, which moves each element by `lr`, with 1.02 bytes of state an element. See `Adam8bit`."""

    __module__ = "nybble.optim"  # Pickles name the class where it will stay.
    _RULE = _native.UpdateRule.LION

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, weight_decay=weight_decay, seed=seed)
