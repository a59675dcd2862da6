"""Reads the code of transformers' modules, so that nothing is assumed from a class's name or release."""

import ast
import functools
import inspect
import textwrap
import types
from collections.abc import Callable, Collection
from typing import Any

TRANSFORMERS = ("transformers", "kernels")  # If the second is installed, it wraps some methods of the first.


def comes_from(function: Any, packages: Collection[str]) -> bool:
    """Whether `function` and all that it wraps were written in those packages.

    A patch may have copied the name and module of what it replaces, but it has globals of its own.
    """
    while isinstance(function, types.FunctionType):
        if function.__globals__.get("__name__", "").partition(".")[0] not in packages:
            return False
        if not hasattr(function, "__wrapped__"):
            return True
        function = function.__wrapped__
    return False


def functions_used(kind: Any) -> set[types.FunctionType]:
    """A class's `forward`, and the functions and methods that it names. Only models' files are followed."""
    found, waiting = set(), [kind.forward]
    while waiting:
        function = waiting.pop()
        function = function.func if isinstance(function, functools.partial) else function
        if not isinstance(function, types.FunctionType) or function in found:
            continue
        found.add(function)
        inner = inspect.unwrap(function)
        if getattr(inner, "__globals__", {}).get("__name__", "").startswith("transformers.models."):
            for name in inner.__code__.co_names:
                waiting += inner.__globals__.get(name), getattr(kind, name, None)
    return found


def _definition(function: Any) -> ast.FunctionDef | None:
    """Of a method of transformers that no decorator or patch makes more than its body."""
    if not comes_from(function, TRANSFORMERS) or inspect.unwrap(function).__closure__:
        return None
    try:
        lines, first = inspect.getsourcelines(function)
        definition = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1).body[0]
    except (OSError, SyntaxError):  # It was installed without its source, or a string defeats `dedent`.
        return None
    if not isinstance(definition, ast.FunctionDef) or len(definition.args.args) < 2:
        return None
    renames_only = all(ast.unparse(each).startswith("deprecate_kwarg(") for each in definition.decorator_list)
    return definition if renames_only else None


class _Evaluator(ast.NodeTransformer):
    """Follows a method without branches, putting each variable's expression in the variable's place."""

    def __init__(self, kind: type, definition: ast.FunctionDef, argument: ast.expr) -> None:
        _, first, *others = (each.arg for each in definition.args.args)
        self.kind, self.body, self.values = kind, definition.body, {first: argument}
        self.other_arguments = {"**kwargs", *(f"{name}={name}" for name in others)}

    def result(self) -> ast.expr | None:
        for statement in self.body:
            match statement:
                case ast.Expr(ast.Constant()):  # A docstring
                    pass
                case ast.Assign([ast.Name(name)], value):
                    self.values[name] = self.visit(value)
                case ast.Assign([ast.Tuple(names)], value) if all(type(each) is ast.Name for each in names):
                    value = self.visit(value)
                    for index, each in enumerate(names):
                        self.values[ast.unparse(each)] = ast.Subscript(value, ast.Constant(index))
                case ast.Return(value) if value is not None:
                    return self.visit(value)
                case _:
                    break
        return None

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.values.get(node.id, node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), name), [argument], []) if hasattr(self.kind, name):
                return _evaluate(self.kind, name, argument) or node
        rest = [each for each in node.keywords if ast.unparse(each) not in self.other_arguments]
        if len(node.keywords) - len(rest) == len(self.other_arguments):
            node.keywords = [*rest, ast.keyword(None, ast.Name("others"))]
        return node


def _evaluate(kind: type, method: str, argument: ast.expr) -> ast.expr | None:
    definition = _definition(getattr(kind, method))
    return _Evaluator(kind, definition, argument).result() if definition else None


def formula(kind: type) -> str | None:
    """What `forward` returns, as one expression of its first argument `x`. None if it has a branch or loop.

    `**others` stands where it passes on all its other arguments under their own names.
    """
    result = _evaluate(kind, "forward", ast.Name("x"))
    return ast.unparse(result) if result else None


class _Opener(ast.NodeTransformer):
    """Edits the `forward` of an attention module as `open_attention` describes."""

    def __init__(self, projections: tuple[str, ...]) -> None:
        self.calls = [f"self.{name}(hidden_states)" for name in projections]
        self.replaced: list[str] = []
        self.reads_input = False

    def _projected(self, call: str, as_slice: bool) -> ast.expr:
        self.replaced.append(call)
        given = f"projected[{self.calls.index(call)}]" + ("" if as_slice else ".contiguous()")
        return ast.parse(f"{given} if projected else {call}", mode="eval").body

    def visit_Name(self, node: ast.Name) -> ast.expr:
        self.reads_input |= node.id == "hidden_states"
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        asks_for_shape = ast.unparse(node) in ("hidden_states.shape", "hidden_states.size")
        return node if asks_for_shape else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case _ if ast.unparse(node) in self.calls:
                return ast.copy_location(self._projected(ast.unparse(node), as_slice=False), node)
            case ast.Call(ast.Attribute(inner, "view") as view, [ast.Name("hidden_shape")]) if (
                ast.unparse(inner) in self.calls
            ):  # This view only cuts the last axis into heads, so it takes a slice as it is.
                view.value = ast.copy_location(self._projected(ast.unparse(inner), as_slice=True), inner)
                return node
            case ast.Call(ast.Name("apply_rotary_pos_emb"), [_, _, _, _], []):
                node.func, node.args = ast.Name("rotate", ast.Load()), [node.func, *node.args]
            case ast.Call(ast.Name("attention_interface"), [_, _, _, _, _]):
                node.func, node.args = ast.Name("attend", ast.Load()), [node.func, *node.args]
        return self.generic_visit(node)


def _drop_output_projection(body: list[ast.stmt]) -> bool:
    match body[-2:]:
        case [
            ast.Assign([ast.Name(name)], ast.Call(function, [argument], [])) as assignment,
            ast.Return(ast.Tuple([ast.Name(returned), ast.Name(other)])),
        ] if ast.unparse(function) == "self.o_proj" and name == returned != other:
            assignment.value = argument
            return True
    return False


def open_attention(
    kind: Any, projections: tuple[str, ...], rotate: Callable[..., Any], attend: Callable[..., Any]
) -> Callable[..., Any] | None:
    """The `forward` of an attention module, with the multiplies at both ends left to its caller.

    Everything between them stays the model's own code: norms, caches, windows and all. The result

    - takes the results of `projections` as `projected`, and then only looks at the shape of its input.
      If `projected` is empty, it calls those layers as ever;
    - returns what it would have passed to `o_proj`;
    - calls `rotate` and `attend` in place of the rotary embedding and the attention function, with that
      function as their first argument.

    None if the code does anything else with its input, or with the result of `o_proj`.
    """
    definition = _definition(kind.forward)
    if definition is None or definition.args.args[1].arg != "hidden_states":
        return None
    original = inspect.unwrap(kind.forward)
    has_one_exit = sum(isinstance(node, ast.Return) for node in ast.walk(definition)) == 1
    has_room = {"projected", "rotate", "attend"}.isdisjoint(
        original.__code__.co_names + original.__code__.co_varnames
    )
    if not (has_one_exit and has_room and _drop_output_projection(definition.body)):
        return None
    opener = _Opener(projections)
    branches = [ast.unparse(node) for node in ast.walk(definition) if isinstance(node, ast.If | ast.IfExp)]
    may_omit_one = any(call in branch for call in opener.calls for branch in branches)
    opener.visit(definition)
    if may_omit_one or opener.reads_input or sorted(opener.replaced) != sorted(opener.calls):
        return None
    definition.args.kwonlyargs.append(ast.arg("projected"))
    definition.args.kw_defaults.append(None)
    # The new function keeps the module's own globals, and gets the two helpers from an enclosing function.
    source: Any = ast.parse("def enclose(rotate, attend): return forward")
    source.body[0].body.insert(0, definition)
    scope: dict[str, Any] = {}
    code = compile(ast.fix_missing_locations(source), original.__code__.co_filename, "exec")
    exec(code, original.__globals__, scope)
    return scope["enclose"](rotate, attend)
