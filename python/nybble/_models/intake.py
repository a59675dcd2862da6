"""Packs a model's weights one at a time, as a library's loader reads them."""

import os
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .._core.checkpoints import trim_heap
from .._core.ops import dequantize
from .._core.stored import StoredWeight, as_table, store
from .._core.tensors import QuantizedTensor, unpack
from .._core.tied import TiedWeight
from .activations import permit_rounding
from .choice import choose_groups, reached_by_skip
from .hosts import Facts
from .offload import running_device
from .outlines import Outlines
from .quantize import check_experts, install, quantize_group
from .recipe import Group, Recipe
from .slots import find_slots
from .tables import find_tables, is_tied_to_head

LEAVE_DENSE = (
    "quantize with `--skip` on these layers, or decode the model with `nybble convert --to bfloat16`"
)


class Intake:
    """Of one model on the meta device.

    `plan` is the recipe by which to quantize it. For a quantized checkpoint, it is the patterns to decode.
    Until `finish`, the new layers show the loader outlines in place of their weights.
    """

    def __init__(self, model: torch.nn.Module, facts: Facts | None, plan: Recipe | list[str]) -> None:
        self.model = model
        self.expected = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor)}
        layers, self.tables = find_slots(model, facts), find_tables(model, facts)
        self.slots = layers | {name: table[name] for name, table in self.tables.items()}
        self.groups: list[Group] = []
        self._skipped: set[str] = set()
        if isinstance(plan, Recipe):
            self.groups = choose_groups(model, layers, self.tables, facts, plan)
        elif plan:
            self._skipped = reached_by_skip(model, self.slots, self.tables, facts, plan)
        self.group_of = {name: group for group in self.groups for name in group.names}
        self.device_map: dict[str, Any] = {}
        self.offload_folder: str | os.PathLike[str] | None = None
        self.installed: dict[str, list[Any]] = {}  # By name, the modules that hold the weight.
        self._waiting: dict[str, Tensor] = {}  # For the rest of their fused group.
        self._outlines = Outlines()

    def keeps_packed(self, name: str) -> bool:
        """Of a weight that arrives quantized. Any other is `decoded`."""
        return name in self.slots and name not in self._skipped

    def place_of(self, name: str) -> Any:
        """A device, "disk", or None if there is no device map."""
        steps = name.split(".")
        prefixes = (".".join(steps[:length]) for length in range(len(steps), -1, -1))
        return next((self.device_map[each] for each in prefixes if each in self.device_map), None)

    def _is_offloaded(self, name: str) -> bool:
        """Whatever a device map puts on the CPU runs on its GPU, if it has one."""
        has_gpu = running_device(self.device_map) != "cpu"
        return str(self.place_of(name)) == "disk" or (str(self.place_of(name)) == "cpu" and has_gpu)

    def _moved(self, name: str, value: Any) -> Any:
        place = self.place_of(name)
        return value if place is None else value.to("cpu" if place == "disk" else place)

    def take_dense(self, name: str, value: Tensor) -> None:
        """`name` is one of `group_of`. It is quantized once its whole group has come."""
        self._waiting[name] = self.slots[name].orient(self._moved(name, value))
        if all(member in self._waiting for member in self.group_of[name].names):
            self._quantize(self.group_of[name])

    def _quantize(self, group: Group) -> None:
        trim_heap()  # Of whatever the dense weights were put together from.
        dense = {name: self._waiting.pop(name) for name in group.names if name in self._waiting}
        for name, weight in quantize_group(dense, group.format, group.options).items() if dense else ():
            self.take_quantized(name, weight)

    def take_quantized(self, name: str, weight: QuantizedTensor) -> None:
        """`name` is one of `slots`. The layer copies `weight`."""
        trim_heap()
        weight = self._moved(name, weight)
        if self._is_offloaded(name):
            folder = self.offload_folder if self.place_of(name) == "disk" else None
            weight = store(as_table(weight) if name in self.tables else weight, folder)
        table = self.tables.get(name, {})
        is_in_one_place = len({str(self.place_of(each)) for each in table}) == 1
        is_shared = is_tied_to_head(table) and is_in_one_place and not self._is_offloaded(name)
        self._install(name, TiedWeight.of(weight) if is_shared else weight)

    def _install(self, name: str, weight: QuantizedTensor | TiedWeight) -> None:
        self.installed[name] = install(self.model, name, self.slots[name], weight)
        self._outlines.show(self.installed[name][-1])
        trim_heap()

    def decoded(self, name: str, weight: QuantizedTensor) -> Tensor:
        """As the parameter `name` holds it."""
        if name in self._skipped:
            return self.slots[name].orient(dequantize(weight, self.slots[name].dtype)).contiguous()
        kind, expected = type(self.model.get_submodule(name.rpartition(".")[0])).__name__, self.expected[name]
        is_stack = len(weight.shape) == 3
        if is_stack and weight.shape[1] == weight.shape[2]:  # Nothing says whether it is held transposed.
            raise ValueError(f"{name} is quantized, but nybble cannot run {kind}; {LEAVE_DENSE}")
        warnings.warn(f"{name} is dequantized: nybble cannot run its module packed", stacklevel=1)
        dense = dequantize(weight, expected.dtype)
        is_transposed = dense.mT.shape == expected.shape if is_stack else kind == "Conv1D"
        return dense.mT.contiguous() if is_transposed else dense

    def complete(self, missing: Collection[str]) -> None:
        """After the checkpoint's last tensor. A table's `missing` names take the weight that they share."""
        for group in self.groups:  # Those of which the checkpoint lacked a member.
            self._quantize(group)
        ties = getattr(self.model, "all_tied_weights_keys", {})
        for name in sorted(self.tables.keys() & missing):
            sources = [each for each in self.tables[name] if each in self.installed]
            if name in ties and ties[name] not in missing:  # Another name that the checkpoint has may differ.
                sources = [each for each in sources if each == ties[name] or each in missing]
            if sources:
                self._tie(name, sources)
        check_experts(self.model, self.installed)

    def _tie(self, name: str, sources: list[str]) -> None:
        weights = {source: self._outlines.weight_of(self.installed[source][-1]) for source in sources}
        runs_stored = self._is_offloaded(name) or self.slots[name].looks_up_rows
        for source, weight in weights.items():
            can_share = isinstance(weight, TiedWeight) or (runs_stored and isinstance(weight, StoredWeight))
            if can_share and self.place_of(source) == self.place_of(name):
                self._install(name, weight)
                return
        self.take_quantized(name, unpack(weights[sources[0]]))

    def finish(self, activations: str | None) -> None:
        self._outlines.restore()
        permit_rounding(self.model, self.installed.keys() - self.tables.keys(), activations)
