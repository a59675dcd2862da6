"""How far each scale rule moves a model's predictions, beside bitsandbytes and compressed-tensors.

Prints the last table of docs/accuracy.md. It needs the `nybble` command on PATH, transformers and both peers.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import bitsandbytes.functional as bnb
import torch
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import nybble

Weights = dict[str, torch.Tensor]  # [out, in], by parameter name

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
MX_RULES = ["floor", "ceil", "even", "rceil", "search"]
RULES = {
    "nvfp4": ["absmax", "search"],
    "mxfp4": MX_RULES,
    "nf4": ["absmax", "search"],
    "nf4 --double-quant": ["absmax", "search"],
    "fp4": ["absmax", "search"],
    "int4 --group-size 64": ["absmax", "search"],  # SmolLM2's rows are no multiple of 128.
    "int4 --group-size 64 --asymmetric": ["absmax", "search"],
    "mxfp8": MX_RULES,
    "fp8": ["absmax"],
    "int8": ["absmax", "search"],
}
PRESETS = {
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
    "int4 --group-size 64": "W4A16",
    "int4 --group-size 64 --asymmetric": "W4A16_ASYM",
    "mxfp8": "MXFP8A16",
    "fp8": "FP8_DYNAMIC",
    "int8": "W8A8",
}


def by_nybble(folder: str, recipe: str, rule: str, original: Weights) -> Weights:
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--format", *recipe.split(), "--scale-rule", rule]
        subprocess.run(
            ["nybble", "quantize", folder, f"{scratch}/out", *flags], check=True, stdout=subprocess.PIPE
        )
        stored = nybble.load(f"{scratch}/out")
        return {n: nybble.dequantize(stored[n.removeprefix("transformer.")], torch.float32) for n in original}


def by_bitsandbytes(recipe: str, original: Weights) -> Weights:
    def round_trip(weight: torch.Tensor) -> torch.Tensor:
        format, *flags = recipe.split()
        codes, state = bnb.quantize_4bit(weight.float(), quant_type=format, compress_statistics=bool(flags))
        return bnb.dequantize_4bit(codes, state)

    return {name: round_trip(weight) for name, weight in original.items()}


def by_compressed_tensors(recipe: str, original: Weights) -> Weights:
    """With min-max scales in the weights' own type, and one global scale for layers that engines fuse."""
    args = preset_name_to_scheme(PRESETS[recipe], ["Linear"]).weights
    if group_size := re.search(r"--group-size (\d+)", recipe):
        args = args.model_copy(update={"group_size": int(group_size[1])})

    def group(name: str) -> str:
        return re.sub(r"\.([qkv]|gate|up)_proj", ".fused", name)

    def round_trip(name: str, weight: torch.Tensor) -> torch.Tensor:
        global_scale = None
        if recipe == "nvfp4":
            largest = max(w.abs().max() for other, w in original.items() if group(other) == group(name))
            global_scale = generate_gparam(-largest, largest)
        blocks = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
        scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), args, global_scale)
        return fake_quantize(weight, scales, zeros, args, global_scale=global_scale).float()

    return {name: round_trip(name, weight) for name, weight in original.items()}


def contenders(folder: str, recipes: list[str]) -> Iterator[tuple[str, str, Callable[[Weights], Weights]]]:
    for recipe in recipes:
        for rule in RULES[recipe]:
            yield recipe, rule, partial(by_nybble, folder, recipe, rule)
        if recipe in PRESETS:
            yield recipe, "compressed-tensors", partial(by_compressed_tensors, recipe)
        else:
            yield recipe, "bitsandbytes", partial(by_bitsandbytes, recipe)


def sample_text(folder: str, text: str, windows: int, length: int) -> torch.Tensor:
    """Windows of tokens, spread evenly over the text."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids)
    return tokens.unfold(0, length, (len(tokens) - length) // windows)[:windows]


@torch.inference_mode()
def study(name: str, arguments: argparse.Namespace) -> None:
    folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto").eval()
    stored_dtype = model.dtype
    model.float()
    live = {
        f"{path}.weight": module.weight.T if isinstance(module, Conv1D) else module.weight
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.lm_head
    }
    original = {key: weight.to(stored_dtype).contiguous().clone() for key, weight in live.items()}
    signal = sum(weight.float().square().sum() for weight in original.values())
    # The Python language reference is English prose that comes with every Python.
    text = arguments.text.read_text() if arguments.text else " ".join(" ".join(topics.values()).split())
    windows = sample_text(folder, text, arguments.windows, arguments.length)
    reference = [model(window[None]).logits[0].log_softmax(-1) for window in windows]

    print(f"\n{name}\n\n| Format | Rule or peer | Weight error, % | KL, millinats |\n|---|---|--:|--:|")
    for recipe, rule, quantize in contenders(folder, arguments.formats):
        error = 0.0
        for key, weight in quantize(original).items():
            live[key].copy_(weight)
            error += (weight - original[key]).square().sum()
        divergences = 1000 * torch.stack(
            [
                (wanted.exp() * (wanted - model(window[None]).logits[0].log_softmax(-1))).sum(-1).mean()
                for window, wanted in zip(windows, reference, strict=True)
            ]
        )
        kl = f"{divergences.mean():.1f} ± {divergences.std() / len(windows) ** 0.5:.1f}"
        print(f"| {recipe} | {rule} | {100 * (error / signal) ** 0.5:.2f} | {kl} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--formats", nargs="+", default=list(RULES), choices=RULES)
    parser.add_argument("--text", type=Path, help="a text file [the Python language reference]")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=64, help="tokens in a window")
    arguments = parser.parse_args()
    for name in arguments.models:
        study(name, arguments)


if __name__ == "__main__":
    main()
