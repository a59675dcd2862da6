"""Times nybble on the CPU beside PyTorch, a read floor and whichever peers are installed.

Every output is checked before it is timed. A multiply rotates over enough copies of its weight to miss the
caches. The rows of a table take turns, a few calls at a time, and each reports its fastest call, so that a
noisy neighbour spoils no ratio.
"""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import cpu_ggml
import nybble
from nybble import _testing

Call = Callable[[], object]

# The weight repeats this many random rows, since some peers take minutes to encode a whole one.
DISTINCT_ROWS = 250
TURN_SECONDS = 0.02

# What may follow a format's name, as in int4+zeros+g32: the options of `quantize`, given K.
VARIANTS: dict[str, Callable[[int], dict[str, Any]]] = {
    "zeros": lambda cols: {"symmetric": False},
    "g32": lambda cols: {"block_size": 32},
    "act-order": lambda cols: {"group_index": (torch.randperm(cols) // 128).int()},
}


@dataclasses.dataclass
class Multiplier:
    name: str
    nbytes: int
    # From activations to a call for each copy of the weight, and their product.
    prepare: Callable[[Tensor], tuple[list[Call], Tensor]]
    distinct: Tensor  # The rows that it multiplies by, as nearly as they are known.
    tolerance: float = 0.01


def fastest(rows: dict[str, list[Call]], seconds: float) -> dict[str, float]:
    """Spends about `seconds` on each row, and gives it at least two calls."""
    rotations = {name: itertools.cycle(calls) for name, calls in rows.items()}
    times: dict[str, list[float]] = {name: [] for name in rows}
    while waiting := [name for name in rows if len(times[name]) < 2 or sum(times[name]) < seconds]:
        for name in waiting:
            turn = time.perf_counter()
            while (start := time.perf_counter()) < turn + TURN_SECONDS:
                next(rotations[name])()
                times[name].append(time.perf_counter() - start)
    return {name: min(found) for name, found in times.items()}


def check(name: str, found: Tensor, wanted: Tensor, tolerance: float) -> None:
    error = float((found.float() - wanted).abs().max() / wanted.abs().max())
    if not error <= tolerance:
        raise SystemExit(f"{name}: wrong output: an element is off by {error:.3g} of the largest")


def repeated(distinct: Tensor, count: int) -> Tensor:
    return distinct[torch.arange(count) % len(distinct)]


def quantizer(name: str, cols: int) -> Callable[..., nybble.QuantizedTensor]:
    format, *variants = name.split("+")
    options = {key: value for variant in variants for key, value in VARIANTS[variant](cols).items()}
    return functools.partial(nybble.quantize, format=format, **options)


def with_settings(call: Call, kernel: str = "", threads: int = 0) -> Any:
    before = torch.get_num_threads()
    if threads:
        torch.set_num_threads(threads)
    with _testing.overrides(kernel=kernel):
        result = call()
    if threads:
        torch.set_num_threads(before)
    return result


def calls_over(
    multiply: Callable[[Tensor, Any], Tensor], weights: list[Any], x: Tensor
) -> tuple[list[Call], Tensor]:
    return [functools.partial(multiply, x, w) for w in weights], multiply(x, weights[0])


def multipliers(args: argparse.Namespace, distinct: Tensor, dense: Tensor) -> Iterator[Multiplier]:
    def copies(make: Callable[[], Any], nbytes: int) -> list[Any]:
        return [make() for _ in range(math.ceil((args.rotate << 20) / nbytes))]

    for dtype in args.dense:
        w = dense.to(getattr(torch, dtype))
        weights = copies(w.clone, w.nbytes)

        def prepare(x: Tensor, weights: list[Tensor] = weights) -> tuple[list[Call], Tensor]:
            return calls_over(torch.nn.functional.linear, weights, x.to(weights[0].dtype))

        yield Multiplier(f"torch {dtype}", w.nbytes, prepare, distinct)

    for format in args.formats:
        q = quantizer(format, dense.shape[1])(dense)
        w = nybble.pack(q)
        weights = copies(functools.partial(nybble.pack, q), w.nbytes)
        exact = nybble.dequantize(w)[:DISTINCT_ROWS].clone()
        yield Multiplier(
            f"nybble {format}", w.nbytes, functools.partial(calls_over, nybble.linear, weights), exact
        )
        if format != args.formats[0]:
            continue
        variants = {kernel: {"kernel": kernel} for kernel in args.kernels} | {"1 thread": {"threads": 1}}
        for name, settings in variants.items():

            def multiply(x: Tensor, w: nybble.PackedWeight, settings: dict[str, Any] = settings) -> Tensor:
                return with_settings(lambda: nybble.linear(x, w), **settings)

            yield Multiplier(
                f"nybble {format}, {name}", w.nbytes, functools.partial(calls_over, multiply, weights), exact
            )

    if args.ggml:
        ggml = cpu_ggml.Library(args.ggml, torch.get_num_threads())
        for name in args.ggml_types:
            codes = repeated(ggml.encode(distinct, name), len(dense))
            weights = copies(
                functools.partial(cpu_ggml.Weight, ggml, name, codes, dense.shape[1]), codes.nbytes
            )
            prepare = functools.partial(cpu_ggml.prepare, weights)
            yield Multiplier(
                f"ggml {name} ({weights[0].layout})", codes.nbytes, prepare, distinct, tolerance=0.2
            )


def activations(kind: str, rows: int, cols: int) -> Tensor:
    """Gated ones, as a down projection gets, spread over more binades, which AVX2's fixed point pays for."""
    x = torch.randn(rows, cols)
    return (x * torch.nn.functional.silu(torch.randn_like(x)) if kind == "gated" else x).bfloat16()


def time_multiplies(args: argparse.Namespace, distinct: Tensor, dense: Tensor) -> None:
    rows = list(multipliers(args, distinct, dense))
    pieces = torch.ones(math.ceil(args.rotate / 32), 8 << 20)
    times = {}
    for m in args.tokens:
        x = activations(args.activations, m, dense.shape[1])
        calls = {"read": [piece.sum for piece in pieces]} if m == 1 else {}
        for row in rows:
            try:
                calls[row.name], y = row.prepare(x)
            except ValueError as error:
                if "declines" not in str(error):
                    raise
                print(f"{row.name}, M = {m}: {error}")
                continue
            check(row.name, y.T, repeated(row.distinct.float() @ x.float().T, len(dense)), row.tolerance)
        times[m] = fastest(calls, args.seconds)

    print(f"\nlinear, {args.shape}: milliseconds, and the speed-up over torch's faster type")
    print(f"{'':34}" + "".join(f"{f'M = {m}':>18}" for m in times))
    for row in rows:
        line = f"{row.name:34}"
        for found in times.values():
            baseline = min(found[f"torch {dtype}"] for dtype in args.dense)
            seconds = found.get(row.name)
            line += f"{seconds * 1e3:11.2f} {baseline / seconds:5.2f}x" if seconds else f"{'declined':>18}"
        print(line)
    if 1 in times:
        rates = {row.name: row.nbytes / times[1][row.name] for row in rows if row.name in times[1]}
        floor = max(pieces[0].nbytes / times[1]["read"], *rates.values())
        print(f"\nM = 1, beside the fastest read of this run, {floor / 1e9:.1f} GB/s")
        for name, rate in rates.items():
            print(f"{name:34}{rate / 1e9:6.1f} GB/s {rate / floor:5.0%}")


def bitsandbytes_nf4(dense: Tensor) -> Tensor:
    from bitsandbytes.functional import quantize_4bit

    return quantize_4bit(dense, blocksize=64, quant_type="nf4")[0]


def compressed_tensors_nvfp4(dense: Tensor) -> Tensor:
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization import preset_name_to_scheme, quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme("NVFP4A16", []).weights
    blocks = dense.unflatten(1, (-1, 16))
    least, most = blocks.amin(-1), blocks.amax(-1)
    global_scale = generate_gparam(least.min(), most.max())
    scales, zeros = calculate_qparams(least, most, scheme, global_scale)
    return pack_fp4_to_uint8(quantize(dense, scales, zeros, scheme, global_scale=global_scale))


ENCODING_PEERS = {
    "nf4": ("bitsandbytes", bitsandbytes_nf4),
    "nvfp4": ("compressed_tensors", compressed_tensors_nvfp4),
}


def time_conversions(args: argparse.Namespace, dense: Tensor) -> None:
    print(f"\n{args.shape} bfloat16: millions of weights a second")
    for format in args.formats:
        quantize = quantizer(format, dense.shape[1])
        q = quantize(dense)
        out = nybble.dequantize(q)
        calls: dict[str, Call] = {"dequantize": functools.partial(nybble.dequantize, q, out=out)}
        for rule in ["absmax"] if format == "fp8" else ["absmax", "search"]:
            calls[rule] = functools.partial(quantize, dense, scale_rule=rule)
            sample = dense[:DISTINCT_ROWS]
            check(format, nybble.dequantize(quantize(sample, scale_rule=rule)), sample.float(), 0.25)
        peer, encode = ENCODING_PEERS.get(format, (None, None))
        if peer and importlib.util.find_spec(peer):
            calls[peer] = functools.partial(encode, dense)
            # Peers round at different steps, so a few codes may differ.
            if (encode(dense).flatten() != q.codes.flatten()).float().mean() > 0.1:
                raise SystemExit(f"{peer}: its codes are not nybble's")
        times = fastest({name: [call] for name, call in calls.items()}, args.seconds)
        line = ", ".join(f"{name} {dense.numel() / seconds / 1e6:.0f}" for name, seconds in times.items())
        print(
            f"{format:16}{line}"
            + (f" ({times[peer] / times['absmax']:.1f}x slower)" if peer in times else "")
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=["linear", "convert"], default=["linear", "convert"])
    add("--shape", default="14336x4096", help="N x K")
    add("--tokens", nargs="+", type=int, default=[1, 8, 64, 512], help="values of M")
    add("--activations", choices=["normal", "gated"], default="normal")
    add(
        "--formats",
        nargs="+",
        default=["nvfp4", "mxfp4", "nf4", "fp8", "int4", "int4+zeros", "int8"],
        help=f"each may end in +{', +'.join(VARIANTS)}",
    )
    add("--kernels", nargs="*", default=[], choices=_testing.kernels("cpu"), help="also force these")
    add("--dense", nargs="+", default=["bfloat16", "float32"], help="torch's types")
    add("--ggml", type=Path, default=cpu_ggml.installed_folder(), help="the folder of libggml-cpu.so")
    add("--ggml-types", nargs="+", choices=cpu_ggml.TYPES, default=list(cpu_ggml.TYPES))
    add("--threads", type=int, default=torch.get_num_threads())
    add("--rotate", type=int, default=320, help="MiB of copies of each weight")
    add("--seconds", type=float, default=0.5, help="to spend on each figure")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    rows, cols = map(int, args.shape.split("x"))
    distinct = torch.randn(DISTINCT_ROWS, cols).mul(0.02).bfloat16()
    dense = repeated(distinct, rows)
    print(f"{args.threads} threads, kernels {', '.join(_testing.kernels('cpu'))}, torch {torch.__version__}")
    if "linear" in args.parts:
        time_multiplies(args, distinct, dense)
    if "convert" in args.parts:
        time_conversions(args, dense)


if __name__ == "__main__":
    main()
