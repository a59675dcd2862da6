"""Captures CUDA graphs, at moments when that disturbs no other thread.

While any thread captures, one that draws random numbers on that GPU, or waits for the whole of it, fails.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...._core.captured import without_noting
from ...._models.footprint import packed_weights

_capturing = threading.RLock()
_calls: list[None] = []  # An entry for each call of `generate` that is under way.


@contextlib.contextmanager
def generating() -> Iterator[None]:
    """Around every call of `generate`, of any model. It waits for a capture to end."""
    with _capturing:
        _calls.append(None)
    try:
        yield
    finally:
        _calls.pop()


def _another_thread_uses_torch() -> bool:
    """Goes by the code that each is in. One that waits for work is in `threading` or the like."""
    frames = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    modules = [frame.f_globals.get("__name__", "") for frame in frames if "torch" in frame.f_globals]
    # The compiler's threads wait in its own code.
    return any(not name.startswith("torch._inductor.") for name in modules)


@contextlib.contextmanager
def turn_to_capture() -> Iterator[bool]:
    """Gives whether this thread may capture now."""
    with _capturing:
        yield len(_calls) == 1 and not _another_thread_uses_torch()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class CudaGraph:
    def __init__(self, device: torch.device) -> None:
        self._device, self._graph = device, torch.cuda.CUDAGraph()

    @contextlib.contextmanager
    def stream(self) -> Iterator[None]:
        """Where to run a step once, so that libraries set themselves up for it, and then to capture it."""
        own, side = torch.cuda.current_stream(self._device), _side_stream(self._device)
        side.wait_stream(own)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(side):
                yield
        finally:
            own.wait_stream(side)

    def capture(self, step: Callable[[], Any]) -> Any:
        torch.cuda.empty_cache()  # Nothing else gives back the memory of earlier graphs.
        with without_noting():
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                return step()
            finally:
                self._end_capture()

    def _end_capture(self) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:  # torch now refuses to draw random numbers, until some capture has ended well.
            spare = torch.cuda.CUDAGraph()
            spare.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            spare.capture_end()
            raise

    def replay(self) -> None:
        self._graph.replay()


BY_DEVICE_TYPE = {"cuda": CudaGraph}


def can_capture(model: Any) -> bool:
    return model.device.type in BY_DEVICE_TYPE and bool(packed_weights(model))
