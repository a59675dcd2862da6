"""Times what fine-tuning adds to inference, by the wall clock: python bench/training.py [--parts ...]

optimizer  A step of AdamW, on many small float32 tensors as in LoRA, and on a few large bfloat16 ones
experts    Forward and backward through one block of Qwen3-30B-A3B's experts with its router, on 4096 tokens
"""

import argparse
import copy
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import nybble

Call = Callable[[], object]


def milliseconds(call: Call, args: argparse.Namespace, calls: int = 5, rounds: int = 5) -> float:
    """The median round. The host's time counts, as it does in a training loop."""
    times = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if args.device != "cpu":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return 1000 * statistics.median(times[1:])


def report(case: str, contender: str, time: float) -> None:
    print(f"{case:44} {contender:32} {time:8.3f} ms", flush=True)


def optimizer(args: argparse.Namespace) -> None:
    kinds: dict[str, Any] = {
        "PyTorch's fused AdamW": functools.partial(torch.optim.AdamW, fused=True),
        "nybble's AdamW8bit": nybble.optim.AdamW8bit,
        "nybble's Lion8bit": nybble.optim.Lion8bit,
    }
    if importlib.util.find_spec("bitsandbytes"):
        kinds["bitsandbytes' AdamW8bit"] = importlib.import_module("bitsandbytes").optim.AdamW8bit
    for count, rows, dtype in ((448, 16, torch.float32), (16, 14336, torch.bfloat16)):
        shape = (-(-rows // args.shrink), 4096 // args.shrink)
        params = [torch.randn(shape, dtype=dtype, device=args.device).requires_grad_() for _ in range(count)]
        for param in params:
            param.grad = torch.randn_like(param)
        for name, kind in kinds.items():
            report(f"{count} of {list(shape)}, {dtype}", name, milliseconds(kind(params).step, args))


def experts(args: argparse.Namespace) -> None:
    """The experts are frozen in every contender, so none computes their own gradient."""
    import peft
    import transformers

    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        num_hidden_layers=1,
        hidden_size=2048 // args.shrink,
        moe_intermediate_size=768 // args.shrink,
        num_experts=128 // args.shrink,
        num_experts_per_tok=8,
    )
    with torch.device(args.device):
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(
            False
        )
        x = torch.randn(1, 4096 // args.shrink, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    models = {"bfloat16": dense} | {
        format: nybble.quantize_model(copy.deepcopy(dense), format) for format in args.formats
    }

    def step(block: Any) -> torch.Tensor:
        return torch.autograd.grad(block(x), [x, *(p for p in block.parameters() if p.requires_grad)], x)[0]

    for case in ("experts", "experts with LoRA of rank 16"):
        wanted = step(dense.model.layers[0].mlp).float()
        for name, model in models.items():
            block = model.model.layers[0].mlp
            if "LoRA" in case:
                targets = ["experts.gate_up_proj", "experts.down_proj"]
                peft.get_peft_model(
                    model, peft.LoraConfig(r=16, target_modules=[], target_parameters=targets)
                )
            error = float((step(block) - wanted).norm() / wanted.norm())
            if not error < 0.5:  # Quantizing three matrices in turn accounts for about 0.25.
                raise RuntimeError(f"{name}: the gradient is {error:.0%} off the dense block's")
            report(case, name, milliseconds(functools.partial(step, block), args))
            if args.profile:
                with torch.profiler.profile() as profile:
                    milliseconds(functools.partial(step, block), args, calls=1, rounds=1)
                print(profile.key_averages().table("self_device_time_total", 24, max_name_column_width=90))


PARTS = {"optimizer": optimizer, "experts": experts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes, for a quick trial")
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "nf4"])
    parser.add_argument("--profile", action="store_true", help="lists the kernels of two steps of experts")
    args = parser.parse_args()
    for part in args.parts:
        PARTS[part](args)


if __name__ == "__main__":
    main()
