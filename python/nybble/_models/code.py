"""Reads modules' code, to learn whether a packed layer could stand in for a dense one."""

import ast
import copy
import functools
import inspect
import textwrap
import types
from typing import Any

import torch

# All that a plain multiply needs to name. A flag, a scale or a dropout would add to these.
_MULTIPLY_NAMES = {"weight", "bias", "T", "mT", "t", "transpose", "matmul", "super", "forward"}
_MULTIPLY_NAMES |= {"torch", "nn", "functional", "F", "linear"}

# What a packed weight has in common with a tensor.
_PACKED_ATTRIBUTES = {"device", "dtype", "shape"}
_PACKED_FUNCTIONS = {"linear", "isinstance", "hasattr", "getattr"}


def only_multiplies(layer: torch.nn.Linear) -> bool:
    """Whether an instance of a subclass does what `torch.nn.Linear` does, and nothing else."""
    state = {name for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    if state - {"weight", "bias"} or "weight" not in state or any(True for _ in layer.children()):
        return False
    if not all(_adds_nothing(kind) for kind in type(layer).__mro__ if kind not in torch.nn.Linear.__mro__):
        return False
    # The names allow constants, as in `2 * x @ weight.T`, so try it on numbers that multiply exactly.
    sample, values = copy.copy(layer), torch.arange(-7.0, 8.0, dtype=torch.float32, device="cpu")
    x, weight, bias = values.view(1, 5, 3), values[:12].view(4, 3), values[11:]
    vars(sample).update(weight=weight, bias=None if layer.bias is None else bias)
    try:
        return torch.equal(type(layer).forward(sample, x), torch.nn.functional.linear(x, weight, sample.bias))
    except (RuntimeError, TypeError):
        return False


def _adds_nothing(kind: type) -> bool:
    members = {name for name, value in vars(kind).items() if hasattr(value, "__get__")}
    if members - {"__init__", "__dict__", "__weakref__", "extra_repr", "reset_parameters", "forward"}:
        return False
    forward = vars(kind).get("forward")
    if forward is None:
        return True
    return (
        isinstance(forward, types.FunctionType)
        and len(inspect.signature(forward).parameters) == 2
        and set(forward.__code__.co_freevars) <= {"__class__"}
        and set(forward.__code__.co_names) <= _MULTIPLY_NAMES
    )


def only_looks_up(layer: torch.nn.Embedding) -> bool:
    """Whether an embedding leaves its weight's values to the `forward` of `torch.nn.Embedding`."""
    own = [kind for kind in type(layer).__mro__ if kind not in torch.nn.Embedding.__mro__]
    statements = [each for kind in own for each in _parse(vars(kind).get("forward"))]
    attributes = [node for each in statements for node in ast.walk(each) if isinstance(node, ast.Attribute)]
    described = [node.value for node in attributes if node.attr in _PACKED_ATTRIBUTES]
    reads_weight = any(node.attr == "weight" and node not in described for node in attributes)
    return layer.max_norm is None and not hasattr(layer, "bias") and not reads_weight


@functools.lru_cache(maxsize=1024)
def weights_read_by(kind: type) -> frozenset[str]:
    """The weights of its submodules, such as "proj.weight", whose values every `forward` of `kind` needs.

    An index that is computed shows as `*`, as in "layers.*.weight".

    A use in only one branch of an `if` does not count: most are for options that are off, such as Llama's
    `pretraining_tp`. If such a branch is taken, the packed weight raises an error that says so.
    """
    return frozenset(_Reader(kind).method("forward"))


class _Reader:
    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.seen: dict[types.FunctionType, set[str]] = {}
        self.owners: list[int] = []  # Of the methods being read: their classes' places in `kind.__mro__`.

    def method(self, name: str, first: int = 0) -> set[str]:
        """Of the method that the classes from `first` on give."""
        classes = list(enumerate(self.kind.__mro__))[first:]
        owner, function = next(((i, vars(c)[name]) for i, c in classes if name in vars(c)), (0, None))
        if not isinstance(function, types.FunctionType):
            return set()
        if function not in self.seen:
            self.seen[function] = set()  # It may call itself.
            self.owners.append(owner)
            self.seen[function] = self.reads(*_parse(function))
            self.owners.pop()
        return self.seen[function]

    def reads(self, *nodes: ast.AST) -> set[str]:
        return set().union(*(self._reads_of(node) for node in nodes))

    def _reads_of(self, node: ast.AST) -> set[str]:
        if name := _weight_name(node):
            return {name}
        match node:
            case ast.If(test, body, otherwise):
                return self.reads(test) | (self.reads(*body) & self.reads(*otherwise))
            case ast.IfExp(test, first, second):
                return self.reads(test) | (self.reads(first) & self.reads(second))
            case ast.Attribute(value, attribute) if attribute in _PACKED_ATTRIBUTES and _weight_name(value):
                return set()
            case ast.Call(ast.Name(called) | ast.Attribute(attr=called)) if called in _PACKED_FUNCTIONS:
                arguments = (*node.args, *(keyword.value for keyword in node.keywords))
                return self.reads(*(each for each in arguments if not _weight_name(each)))
            case ast.Call(ast.Attribute(ast.Name("self"), called)):
                return self.method(called) | self.reads(*node.args, *node.keywords)
            case ast.Call(ast.Attribute(ast.Call(ast.Name("super")), called)):
                return self.method(called, self.owners[-1] + 1) | self.reads(*node.args, *node.keywords)
        return self.reads(*ast.iter_child_nodes(node))


def _parse(function: Any) -> list[ast.stmt]:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError, TypeError):  # Code that was typed at a prompt has no source.
        return []


def _steps(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(value, step) | ast.Subscript(value, ast.Constant(step)):
            return [*_steps(value), str(step)]
        case ast.Subscript(value):
            return [*_steps(value), "*"]
    return [""]


def _weight_name(node: ast.AST) -> str:
    """For `self.a[0].weight`, "a.0.weight". For anything but a submodule's weight, empty."""
    root, *steps = _steps(node)
    is_weight = isinstance(node, ast.Attribute) and node.attr == "weight"
    return ".".join(steps) if is_weight and root == "self" and len(steps) > 1 else ""
