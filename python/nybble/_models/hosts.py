"""The libraries that models come from. Each integration registers its own, so nothing here imports one."""

import dataclasses
from collections.abc import Collection
from typing import Protocol

import torch

from .recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Facts:
    """What a library knows about one of its models.

    Attributes:
        model_type: Such as "llama".
        config: The text of its config.json.
        dense: The names of the parameters that the library needs dense.
        embedding: The name of the token embeddings' weight, if there is one.
        head: Likewise of the output head's.
    """

    model_type: str
    config: str
    dense: Collection[str]
    embedding: str = ""
    head: str = ""


class Host(Protocol):
    def describe(self, model: torch.nn.Module) -> Facts | None:
        """None if the model is not this library's."""

    def adopt(self, model: torch.nn.Module, recipe: Recipe) -> None:
        """Told of every model that `quantize_model` has changed, and of the arguments."""


_hosts: list[Host] = []


def register(host: Host) -> None:
    _hosts.append(host)


def describe(model: torch.nn.Module) -> Facts | None:
    return next(filter(None, (host.describe(model) for host in _hosts)), None)


def announce(model: torch.nn.Module, recipe: Recipe) -> None:
    for host in _hosts:
        host.adopt(model, recipe)
