"""The parts of the `nybble` command that run a model. src/cli/pytorch.cpp makes the requests."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import sys
import types
from pathlib import Path
from typing import Any

import torch

from . import _native
from ._accuracy import evaluation, text
from ._accuracy.calibration import Calibration, calibrate_groups
from ._core.tensors import QuantizedTensor, parts_of
from ._models import hosts
from ._models.choice import choose_groups
from ._models.footprint import packed_weights
from ._models.recipe import Group, Recipe
from ._models.slots import Slot, find_slots

Request = types.SimpleNamespace


def _device(name: str) -> torch.device:
    """PyTorch calls AMD's GPUs "cuda" too, and Intel's "xpu"."""
    if name == "auto":
        gpus = (torch.device(each) for each, _ in _native.devices() if each != "cpu")
        return next((gpu for gpu in gpus if torch.get_device_module(gpu).is_available()), torch.device("cpu"))
    device = torch.device(name.replace("hip", "cuda").replace("sycl", "xpu"))
    if not torch.get_device_module(device).is_available():
        raise ValueError(
            f"this build of PyTorch cannot use {name}; install one that can, or use --device cpu"
        )
    return device


def _load(request: Request, folder: str, **options: Any) -> Any:
    from .integrations.transformers import from_pretrained

    return from_pretrained(folder, trust_remote_code=request.trust_remote_code, **options)


def _load_on_device(request: Request, folder: str, dtype: torch.dtype, **options: Any) -> Any:
    dtype = torch.float32 if request.device.type == "cpu" else dtype
    return _load(request, folder, device_map={"": request.device}, dtype=dtype, **options)


def _writer(request: Request, folder: str, model: Any) -> Any:
    """Writing needs all of a model on the device at once. In 8 bits it writes as well, in half the room."""
    from .integrations.transformers import NybbleConfig

    if packed_weights(model):
        return model
    return _load_on_device(request, folder, model.dtype, quantization_config=NybbleConfig("int8"))


def _evaluate(request: Request) -> dict[str, Any]:
    original = _load(request, request.original)
    if not text.can_write(original):
        raise ValueError(
            f"{type(original).__name__} does not predict the next token, so it cannot be evaluated"
        )
    if packed_weights(original):
        original.to(request.device)
    tokenizer = text.load_tokenizer(request.original, request.trust_remote_code)
    size = request.tokens or evaluation.TOKENS, evaluation.WINDOW
    if request.text:
        windows = text.read_windows(request.text, original, tokenizer, *size)
    model = _load_on_device(request, request.model, original.dtype)
    evaluation.check_alike(model, original)
    if not request.text:
        seed = request.seed ^ 1 << 31  # So that this is not the text that calibration saw.
        windows = text.write_windows(_writer(request, request.original, original), tokenizer, *size, seed)
    result: dict[str, Any] = {"device": str(request.device)}
    if request.layers:
        stored = functools.partial(_stored_names, original)
        result["layers"] = evaluation.costliest_layers(model, original, windows, request.layers, stored)
    return result | evaluation.compare(model, original, windows)


def _stored_names(model: Any, names: list[str]) -> list[str]:
    """The tensors that loading made into these parameters."""
    from .integrations.transformers._conversions import as_stored

    return list(as_stored(model, {name: model.get_parameter(name).to("meta") for name in names}))


def _name_in_files(name: str, model: Any, layers: dict[str, str]) -> str:
    """Checkpoints may lack the prefix of the base model, or have it where the model does not."""
    prefix = f"{model.base_model_prefix}."
    return next((each for each in (name, name.removeprefix(prefix), prefix + name) if each in layers), name)


def _groups(request: Request, model: Any, slots: dict[str, Slot], layers: dict[str, str]) -> list[Group]:
    """The model's parameters for the files' `layers`."""

    def formats_of(group: Group) -> set[str | None]:
        return {layers.get(_name_in_files(name, model, layers)) for name in _stored_names(model, group.names)}

    groups = []
    for format, options in request.options.items():
        recipe = Recipe(format, [], {}, None, None, options | {"block_size": tuple(options["block_size"])})
        every = choose_groups(model, slots, {}, hosts.describe(model), recipe)
        groups += [group for group in every if format in formats_of(group)]
    return groups


def _with_input_scale(weight: QuantizedTensor, largest_input: float) -> QuantizedTensor:
    """With its activations' global scale in place of its own, so that both are cut and renamed alike."""
    [scale] = _native.shared_scales([[largest_input]], weight.global_scale_divides)
    return dataclasses.replace(weight, global_scale=torch.tensor(scale, dtype=torch.float32))


def _calibrate(request: Request) -> dict[str, Any]:
    """Reads the formats of the layers from `request.file`, and writes their parts there."""
    from safetensors.torch import save_file

    from .integrations.transformers._conversions import as_stored

    layers = json.loads(Path(request.file).read_bytes())
    model = _load(request, request.model)
    # Integer formats give their scales the type of the weight that they round.
    dtype = getattr(torch, request.scale_dtype)
    slots = find_slots(model, hosts.describe(model))
    slots = {name: dataclasses.replace(slot, dtype=dtype) for name, slot in slots.items()}
    tokenizer = text.load_tokenizer(request.model, request.trust_remote_code)
    settings = Calibration(
        request.text, tokenizer=tokenizer, tokens=request.tokens, seed=request.seed, device=request.device
    )
    groups = _groups(request, model, slots, layers)
    results = calibrate_groups(model, slots, groups, settings, lambda: _writer(request, request.model, model))

    def stored(weights: dict[str, QuantizedTensor]) -> dict[str, QuantizedTensor]:
        named = {_name_in_files(name, model, layers): q for name, q in as_stored(model, weights).items()}
        return {name: q for name, q in named.items() if layers.get(name) == q.format}

    weights = stored({name: each.weight for name, each in results.items()})
    parts = {f"{name}.{key}": part for name, q in weights.items() for key, part in parts_of(q).items()}
    if request.activation_scales:
        scaled = {name: each for name, each in results.items() if each.weight.global_scale is not None}
        inputs = stored({name: _with_input_scale(**vars(each)) for name, each in scaled.items()})
        parts |= {
            f"{name}.input_scale": parts_of(q)["global_scale"].flatten()[0] for name, q in inputs.items()
        }
    for name in parts:  # safetensors refuses tensors that share memory, as the pieces of a stack do.
        parts[name] = parts[name].clone(memory_format=torch.contiguous_format)
    save_file(parts, request.file)
    return {}


def answer(question: str) -> str:
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        return json.dumps(
            {"error": "running a model needs more packages: pip install transformers accelerate"}
        )
    import transformers

    transformers.logging.disable_progress_bar()
    request = Request(**json.loads(question))
    if request.threads:
        torch.set_num_threads(request.threads)
    try:
        request.device = _device(request.device)
        with contextlib.redirect_stdout(sys.stderr):
            return json.dumps({"calibrate": _calibrate, "evaluate": _evaluate}[request.command](request))
    except torch.OutOfMemoryError:
        return json.dumps({"error": "the GPU's memory is full; give fewer --tokens, or use --device cpu"})
    except (OSError, ValueError) as error:
        return json.dumps({"error": " ".join(str(error).split())})
