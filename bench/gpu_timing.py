"""How a GPU operation is timed: in one CUDA graph, on data that never comes from the L2 cache."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence

import torch

DEVICE = "cuda"
ROTATED_BYTES = 300 << 20
REPLAYS = 7

Call = Callable[[], object]


def copies_needed(nbytes: int) -> int:
    """Of data of which each call reads `nbytes`."""
    return max(2, math.ceil(ROTATED_BYTES / nbytes))


def in_rotation(calls: Sequence[Call], at_least: int) -> list[Call]:
    """Whole rounds, so that the time to start a graph is spread over many calls."""
    return list(calls) * math.ceil(at_least / len(calls))


def medians_in_turn(*runs: Call) -> list[float]:
    """In microseconds. The runs take turns, since a card's clock sinks as it warms.

    Nothing waits between them, so the host stays ahead of the device.
    """
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS * len(runs) + 1)]
    for event, run in zip(events, itertools.cycle(runs)):
        run()
        event.record()
    torch.cuda.synchronize()
    times = [1000 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return [statistics.median(times[(index - 1) % len(runs) :: len(runs)]) for index in range(len(runs))]


def median_microseconds(run: Call) -> float:
    return medians_in_turn(run)[0]


class GraphTimer:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._previous: torch.cuda.CUDAGraph | None = None  # Keeps one memory pool alive for all graphs.

    def microseconds_per_call(self, calls: Sequence[Call]) -> float:
        return median_microseconds(self._capture(calls).replay) / len(calls)

    def ratio(self, calls: Sequence[Call], others: Sequence[Call]) -> float:
        """The time for each of the calls, over that for each of the others."""
        first, second = medians_in_turn(self._capture(calls).replay, self._capture(others).replay)
        return first / len(calls) / (second / len(others))

    def _capture(self, calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # Not `torch.cuda.graph`, which empties the allocator's cache and takes longer than the measurement.
        with torch.cuda.stream(self._stream):
            calls[0]()
            torch.cuda.synchronize()
            graph.capture_begin(pool=None if self._previous is None else self._previous.pool())
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
        self._previous = graph
        return graph
