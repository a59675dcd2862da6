"""Finds a model's files as transformers does, in a folder or on the Hub."""

import codecs
import contextlib
import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch

from ... import _native
from ..._core.checkpoints import copy_mapped, trim_heap
from ...nn import _pop_weight

_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
_STATE_ENTRIES = (".weight.settings", ".weight.codes", ".weight.scales")  # Every packed layer has these.
# Where GPTQ, AWQ and auto-round repeat their config, or kept it before config.json had a place for it.
MODELOPT_CONFIG = "hf_quant_config.json"
QWEIGHT_CONFIGS = ("quantize_config.json", "quant_config.json", "quantization_config.json")


def weight_file_names(variant: str | None, stem: str = "model") -> tuple[str, str]:
    """Of a model in one file, and of the index of one in shards."""
    infix = f".{variant}" if variant else ""
    return f"{stem}{infix}.safetensors", f"{stem}.safetensors.index{infix}.json"


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        fields = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"from_pretrained: {path} is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"from_pretrained: {path} does not hold a JSON object")
    return fields


def _shards(index: Path) -> set[str]:
    """Only plain names. `load` refuses an index that has anything else."""
    files = read_json(index).get("weight_map")
    names = files.values() if isinstance(files, dict) else ()
    return {name for name in names if isinstance(name, str) and Path(name).name == name}


def weight_files(weights: Path) -> list[Path]:
    """The safetensors files that an index lists, or else the file itself."""
    return [weights.parent / name for name in _shards(weights)] if weights.suffix == ".json" else [weights]


def _open_unmapped(path: str | Path) -> Any:
    """If a mapped file shrinks, touching its lost pages ends the process."""
    return safetensors.safe_open(path, "pt", backend="pread")


class _Unread:
    """A slice of safetensors'. Asked for everything, that needs twice the memory, or fails if empty."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name, self._slice = file, name, file.get_slice(name)
        self.get_dtype, self.get_shape = self._slice.get_dtype, self._slice.get_shape
        self.shape = self.get_shape()

    def __getitem__(self, index: Any) -> torch.Tensor:
        trim_heap()  # Of the tensors that were read before.
        return self._file.get_tensor(self._name) if index is ... else self._slice[index]


def unmapped_tensors(paths: list[str] | None) -> dict[str, Any] | None:
    """Each is read when transformers indexes it. None unless the files are safetensors."""
    if not paths or not all(str(path).endswith(".safetensors") for path in paths):
        return None
    return {name: _Unread(file, name) for file in map(_open_unmapped, paths) for name in file.keys()}  # noqa: SIM118


def holds_codes(name: str, unmapped: Any) -> bool:
    if not all(unmapped.get_shape()):
        return False
    is_bytes = "weight" in name and unmapped.get_dtype().startswith(("U8", "I8", "F8"))
    return is_bytes or name.endswith((".qweight", ".weight_packed"))


def detach_from_files(model: torch.nn.Module, release: Callable[[], None] = lambda: None) -> None:
    """A tensor that needed no cast and no move may still be a view of its file, and would change with it."""
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type == "cpu":
            tensor.data = copy_mapped(tensor.data, release)


def is_qweight_config(path: Path) -> bool:
    """Other files have the same names."""
    try:
        return bool(read_json(path).keys() & {"bits", "w_bit"})
    except ValueError:
        return False


def declared_quantization(folder: Path) -> dict[str, Any] | None:
    """The `quantization_config` in config.json. Empty if only an older file declares one; else None."""
    config = read_json(folder / "config.json")
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and part.get("quantization_config"):
            return part["quantization_config"]
    in_older_file = any(is_qweight_config(folder / name) for name in QWEIGHT_CONFIGS)
    return {} if in_older_file or (folder / MODELOPT_CONFIG).is_file() else None


def has_codes(folder: Path) -> bool:
    """Whether the weights are quantized, whatever the configs say."""
    single, index = (folder / name for name in weight_file_names(None))
    try:
        tensors = unmapped_tensors([str(path) for path in weight_files(single if single.exists() else index)])
    except (OSError, safetensors.SafetensorError):  # The loader says what is wrong.
        return False
    return any(holds_codes(name, tensor) for name, tensor in (tensors or {}).items())


@dataclasses.dataclass
class Source:
    """A folder, or a model on the Hub. `hub` holds the options for downloading."""

    name: str
    subfolder: str
    hub: dict[str, Any]

    def fetch(self, *patterns: str) -> Path:
        """A folder that has whichever of the model's files match."""
        folder = Path(self.name)
        if not folder.is_dir():
            if folder.exists() or folder.is_absolute() or self.name.startswith("."):
                raise FileNotFoundError(f"from_pretrained: {self.name} is not a folder")
            if self.hub.get("proxies"):
                raise ValueError(
                    "from_pretrained: the Hub's client ignores `proxies`; set HTTPS_PROXY instead"
                )
            wanted = [os.path.join(self.subfolder, pattern) for pattern in patterns]
            folder = Path(huggingface_hub.snapshot_download(self.name, allow_patterns=wanted, **self.hub))
        return folder / self.subfolder

    def base_of_adapter(self, folder: Path) -> "Source | None":
        """The model that an adapter in `folder` names. None unless the adapter lies there alone."""
        adapter = read_json(folder / "adapter_config.json")
        if not adapter or (folder / "config.json").exists():
            return None
        if not (base := adapter.get("base_model_name_or_path")):
            raise ValueError(f"from_pretrained: {self.name} is an adapter that does not name its model")
        # The revision and the subfolder are the adapter's.
        return Source(base, "", {name: value for name, value in self.hub.items() if name != "revision"})

    def find_weights(self, folder: Path, variant: str | None) -> Path | None:
        """The safetensors file or index to load, with its shards downloaded. `folder` has the JSON files."""
        named = read_json(folder / "config.json").get("transformers_weights")
        if named is not None and (not isinstance(named, str) or Path(named).name != named):
            raise ValueError(f"from_pretrained: `transformers_weights` is {named!r}; give a file's name")
        for name in [named] if named else weight_file_names(variant):
            if name.endswith(".json"):
                if (folder / name).is_file():
                    return self.fetch(name, *_shards(folder / name)) / name
            elif name.endswith(".safetensors") and (path := self.fetch(name) / name).is_file():
                return path
        if not (named or variant) and declared_quantization(folder) is not None:
            self.fetch("*.safetensors")  # AutoGPTQ named the file after its settings.
        others = [path for path in folder.glob("*.safetensors") if not path.name.startswith("adapter_")]
        has_other_format = any(folder.glob("pytorch_model*"))
        return others[0] if len(others) == 1 and not (named or variant or has_other_format) else None


def read_state_dict(weights: Path) -> dict[str, Any] | None:
    """The tensors of a model that transformers saved unaware of its packed layers, or None for any other.

    Such files hold no dialect, but the entries of the layers' state dicts.
    """
    try:
        files = [_open_unmapped(path) for path in weight_files(weights)]
    except (OSError, safetensors.SafetensorError):  # `load` says what is wrong.
        return None
    file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118
    layers = {name.rpartition(".")[0] for name in file_of if name.endswith(_STATE_ENTRIES)}
    if not layers:
        return None
    state = {name: file.get_tensor(name) for name, file in file_of.items()}
    packed: dict[str, Any] = {name: _pop_weight(name, state) for name in sorted(layers)}
    for name in state:
        if holds_codes(name, file_of[name].get_slice(name)):
            raise ValueError(
                f"from_pretrained: {weights} has {min(layers)} as a state dict holds it, but {name} in a "
                "dialect; save the model again"
            )
    for name, weight in packed.items():
        _native.check_values(name, weight)
        state[name.removesuffix(".weight") if len(weight.shape) == 3 else name] = weight
    return state


def _has_mark(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(codecs.BOM_UTF8)


@contextlib.contextmanager
def usual_layout(folder: Path, weights: Path | None) -> Iterator[Path]:
    """`folder`, or links to its files, in the form that both transformers and `load` read.

    `load` looks for the weights under their usual names. transformers takes no byte-order mark, and needs an
    index to have `metadata`.
    """
    single, index = weight_file_names(None)
    is_sharded = weights is not None and weights.suffix == ".json"
    usual = index if is_sharded else single
    rewritten = any(_has_mark(folder / name) for name in (*_CONFIGS, index))
    rewritten |= is_sharded and "metadata" not in read_json(folder / index)
    is_hidden = is_sharded and (folder / single).exists()
    if not rewritten and (weights is None or (weights.name == usual and not is_hidden)):
        yield folder
        return
    files = {path.name: path for path in folder.iterdir() if path.name not in (single, index)}
    if weights is not None:
        files[usual] = weights
    with tempfile.TemporaryDirectory(prefix="nybble_") as links:
        for name, path in files.items():
            if name in (*_CONFIGS, index):
                fields = {k: v for k, v in read_json(path).items() if k != "transformers_weights"}
                Path(links, name).write_text(
                    json.dumps({"metadata": {}} | fields if name == index else fields)
                )
            else:
                Path(links, name).symlink_to(path.absolute())
        yield Path(links)
