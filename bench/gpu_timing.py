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


def median_microseconds(run: Call) -> float:
    """Nothing waits between the runs, so the host stays ahead of the device."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))


class GraphTimer:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._previous: torch.cuda.CUDAGraph | None = None  # Keeps one memory pool alive for all graphs.

    def microseconds_per_call(self, calls: Sequence[Call]) -> float:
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
        return median_microseconds(graph.replay) / len(calls)
