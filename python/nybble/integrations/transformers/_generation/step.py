"""One decoding step as a graph, which serves until its cache is full."""

import contextlib
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache

from .._blocks.one_token import captured_step
from . import graphs
from .cache import FixedCache, length_of
from .safety import NumbersMadeOnDevice, Unfit, Watch, attention_of, inspection

_MASK = "attention_mask"
_LEAST_ROOM = 256  # Tokens. Each new graph takes the time of some dozens.
_ALIGNMENT = 128  # Of a cache's length. It suits the attention kernels, and lets them reuse their plans.


def _room(length: int, steps: int) -> int:
    """How many tokens to add to a cache. Attention reads them all, and `steps` is only an upper bound."""
    room = min(steps, max(_LEAST_ROOM, length // 4))
    return room + -(length + room) % _ALIGNMENT


def _outline(inputs: dict[str, Any]) -> dict[str, Any]:
    """What must stay the same from step to step."""
    outline: dict[str, Any] = {}
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.ndim >= 2 and (name == _MASK or value.shape[-1] == 1):
            outline[name] = value.shape[:-1], value.dtype, value.device
        elif isinstance(value, Cache):
            outline[name] = id(value)
        elif isinstance(value, int | float | str | None):
            outline[name] = value
        else:
            raise Unfit(f"its step takes `{name}`")
    return outline


class Step:
    """Its methods take the arguments of the model. If one raises Unfit, the step is still to be taken."""

    def __init__(self, model: Any, inputs: dict[str, Any], steps: int) -> None:
        self._model, self._outline = model, _outline(inputs)
        self._cache_name = next((name for name, value in inputs.items() if isinstance(value, Cache)), "")
        self._length = length_of(inputs.get(self._cache_name), model.device)
        self._end = self._length + _room(self._length, steps)
        self._graph = graphs.BY_DEVICE_TYPE[model.device.type](model.device)
        self._watch = Watch(model)
        self._cache: Any = None

    def has_room(self) -> bool:
        return self._cache.length < self._end

    def capture(self, inputs: dict[str, Any]) -> Any:
        """Takes the step without a graph, which shows whether one can hold it, and then captures it."""
        try:
            self._allocate(inputs)
            self._load(inputs)
            with self._graph.stream(), inspection(self._model) as on_device_only:
                with on_device_only:
                    outputs = self._forward()
                self._check()
                self._outputs = self._graph.capture(self._forward)
        except Unfit:
            raise
        except Exception as error:  # If the cause is not the graph, the ordinary step will raise it again.
            raise Unfit(f"{type(error).__name__}: {error}") from None
        self._cache.advance()
        return outputs

    def replay(self, inputs: dict[str, Any]) -> Any:
        """The next replay overwrites the result."""
        if _outline(inputs) != self._outline:
            raise Unfit("the arguments of its step changed")
        self._load(inputs)
        self._graph.replay()
        self._check()  # While the device is busy. A stale graph has only written to the cache's spare room.
        self._cache.advance()
        return self._outputs

    def close(self) -> None:
        if self._cache is not None:
            self._cache.release()

    def _allocate(self, inputs: dict[str, Any]) -> None:
        self._cache = FixedCache(inputs[self._cache_name], self._end - self._length, self._model.device)
        self._copied = [name for name, value in inputs.items() if isinstance(value, Tensor) and name != _MASK]
        self._inputs = inputs | {name: inputs[name].clone() for name in self._copied}
        self._inputs[self._cache_name] = self._cache
        self._inputs[_MASK] = inputs["input_ids"].new_ones(len(inputs["input_ids"]), self._end)

    def _load(self, inputs: dict[str, Any]) -> None:
        for name in self._copied:
            self._inputs[name].copy_(inputs[name])
        length, mask = self._cache.length, self._inputs[_MASK]
        self._cache.counts.set_length(length)
        if inputs.get(_MASK) is not None:
            if inputs[_MASK].shape != (len(mask), length + 1):
                raise Unfit("its attention mask does not have an entry for each token")
            mask[:, : length + 1] = inputs[_MASK]
        # A config may give the cache a window that the model's masks know nothing of.
        if first := self._cache.first_visible():
            if getattr(self._model.config.get_text_config(decoder=True), "attention_chunk_size", None):
                raise Unfit("all of its layers attend in chunks")  # They start where the mask's zeros end.
            mask[:, :first].zero_()

    def _forward(self) -> Any:
        self._cache.begin_step()
        is_eager = attention_of(self._model) == "eager"
        with captured_step(), NumbersMadeOnDevice() if is_eager else contextlib.nullcontext():
            outputs = self._model(**self._inputs)
        # The loop keeps no result but these, and copies the logits.
        if others := outputs.keys() - {"logits", "rope_deltas", self._cache_name}:
            raise Unfit(f"its step returns {min(others)}")
        outputs[self._cache_name] = self._cache.growing
        return outputs

    def _check(self) -> None:
        self._watch.check()
        self._cache.check()
