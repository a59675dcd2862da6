"""Peak memory and time of `nybble quantize` on Llama-3-8B-shaped models of 1 GB and 10 GB.

It needs the command on PATH, GNU time, and 14 GB free in the temporary folder.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

SHAPES = {
    "self_attn.q_proj": (4096, 4096),
    "self_attn.k_proj": (1024, 4096),
    "self_attn.v_proj": (1024, 4096),
    "self_attn.o_proj": (4096, 4096),
    "mlp.gate_proj": (14336, 4096),
    "mlp.up_proj": (14336, 4096),
    "mlp.down_proj": (4096, 14336),
}


def write_model(folder: Path, block: dict[str, torch.Tensor], layers: int) -> None:
    folder.mkdir()
    files = {}
    for layer in range(layers):
        tensors = {f"model.layers.{layer}.{name}.weight": weight for name, weight in block.items()}
        save_file(tensors, folder / f"{layer}.safetensors")
        files |= dict.fromkeys(tensors, f"{layer}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def measure(*arguments: str | Path) -> str:
    # A child of this process would count this process's memory as its own, so GNU time starts it.
    command = ["time", "--format=%M %e", "nybble", *arguments, "--json"]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    kibibytes, seconds = map(float, result.stderr.split())
    return f"{kibibytes * 1024 / 1e6:.0f} MB | {seconds:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 10])
    parser.add_argument(
        "--recipes",
        nargs="+",
        default=["nvfp4 --scale-rule absmax", "nf4 --double-quant --scale-rule absmax"],
    )
    arguments = parser.parse_args()
    block = {name: torch.randn(shape).bfloat16() for name, shape in SHAPES.items()}
    block_bytes = sum(weight.nbytes for weight in block.values())
    print(f"largest tensor: {max(weight.nbytes for weight in block.values()) / 1e6:.0f} MB\n")
    print("| Model | `--format` | Peak memory | Time |\n|--:|---|--:|--:|")
    for gigabytes in arguments.gigabytes:
        layers = round(gigabytes * 1e9 / block_bytes)
        with tempfile.TemporaryDirectory() as scratch:
            source, out = Path(scratch, "source"), Path(scratch, "out")
            write_model(source, block, layers)
            for recipe in arguments.recipes:
                result = measure(
                    "quantize", source, out, "--force", "--device", "cpu", "--format", *recipe.split()
                )
                print(f"| {layers * block_bytes / 1e9:.1f} GB | `{recipe}` | {result} |", flush=True)


if __name__ == "__main__":
    main()
