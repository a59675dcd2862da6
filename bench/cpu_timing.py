"""What the CPU's benchmarks share: timing, checking and tables."""

import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from nybble import _testing

Call = Callable[[], object]
Key = TypeVar("Key")

MOST_TURN_SECONDS = 0.02


def fastest(rows: dict[Key, list[Call]], seconds: float) -> dict[Key, float]:
    """Spends about `seconds` on each row, and gives it at least three calls."""
    rotations = {name: itertools.cycle(calls) for name, calls in rows.items()}
    times: dict[Key, list[float]] = {name: [] for name in rows}
    while waiting := [name for name in rows if len(times[name]) < 3 or sum(times[name]) < seconds]:
        for name in waiting:
            end = time.perf_counter() + min(MOST_TURN_SECONDS, seconds / 8)
            while (start := time.perf_counter()) < end:
                next(rotations[name])()
                times[name].append(time.perf_counter() - start)
    return {name: min(found) for name, found in times.items()}


def check(name: str, found: Tensor, wanted: Tensor, tolerance: float) -> None:
    error = float((found.float() - wanted).abs().max() / wanted.abs().max())
    if not error <= tolerance:
        raise SystemExit(f"{name}: wrong output: an element is off by {error:.3g} of the largest")


def each_kernel(names: list[str]) -> Iterable[str]:
    """Runs the body of a loop under each instruction set."""
    for name in names:
        with _testing.overrides(kernel=name):
            yield name


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f}"


def print_table(title: str, header: list[str], rows: Iterable[list[Any]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
