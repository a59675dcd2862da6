"""Times what fine-tuning adds to inference, by the wall clock: python bench/training.py [--parts ...]

optimizer  A step of AdamW, on many small float32 tensors as in LoRA, and on a few large bfloat16 ones
"""

import argparse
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


PARTS = {"optimizer": optimizer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes, for a quick trial")
    args = parser.parse_args()
    for part in args.parts:
        PARTS[part](args)


if __name__ == "__main__":
    main()
