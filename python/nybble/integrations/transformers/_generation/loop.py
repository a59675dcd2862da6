"""Stands in for the model in transformers' sampling loop, and decides how each step runs.

The loop itself is untouched, so sampling, stopping and streaming are too. A graph lives no longer than one
call of `generate`, and the loop's own cache is up to date after every step. Any step may therefore be an
ordinary one.
"""

import logging
from collections.abc import Callable
from typing import Any

from . import graphs
from .safety import Unfit, check_model
from .step import Step

_FEWEST_STEPS = 4  # Making a graph takes about as long as this many ordinary steps.


class _Replaying:
    """The model, except for calls. The loop reads the prompt through a method, so each call is one token."""

    def __init__(self, model: Any, steps: int) -> None:
        self._wrapped, self._steps_left = model, steps
        self._step: Step | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def __call__(self, **inputs: Any) -> Any:
        try:
            outputs = self._from_graph(inputs)
        except Unfit as reason:
            logging.getLogger("nybble").info("generate runs without a CUDA graph: %s", reason)
            outputs, self._steps_left = None, 0
        self._steps_left -= 1
        if outputs is not None:
            return outputs
        self.drop_graph()
        return self._wrapped(**inputs)

    def _from_graph(self, inputs: dict[str, Any]) -> Any:
        if self._step is not None and self._step.has_room():
            return self._step.replay(inputs)
        self._step = None
        if self._steps_left < _FEWEST_STEPS:
            return None
        with graphs.turn_to_capture() as is_alone:
            if not is_alone:
                return None
            check_model(self._wrapped)
            self._step = Step(self._wrapped, inputs, self._steps_left)
            return self._step.capture(inputs)

    def drop_graph(self) -> None:
        if self._step is not None:
            self._step.close()
        self._step = None


def sample(original: Callable[..., Any], model: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps transformers' loop for greedy search and sampling."""
    config = kwargs.get("generation_config")
    with graphs.generating():
        if config is None or config.disable_compile or not graphs.can_capture(model):
            return original(model, input_ids, *args, **kwargs)
        replaying = _Replaying(model, config.max_length - input_ids.shape[1] - 1)
        try:
            return original(replaying, input_ids, *args, **kwargs)
        finally:
            replaying.drop_graph()
