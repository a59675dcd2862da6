"""Times nybble on the CPU beside PyTorch, a read floor and whichever peers are installed.

Every output is checked before it is timed. The rows of a table take turns, a few calls at a time, and each
reports its fastest call, so that a noisy neighbour spoils no ratio.

  linear         milliseconds, rotating over enough copies of a weight to miss the caches
  distributions  bfloat16 activations beside the same values in float32
  gemm           beside PyTorch's float32 on operands that are already converted
  convert        quantize and dequantize
  generate       a small model's tokens a second
"""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import cpu_activations
import cpu_generate
import cpu_ggml
import nybble
from cpu_timing import Call, check, each_kernel, fastest, milliseconds, print_table
from nybble import _testing

# The weight repeats this many random rows, since some peers take minutes to encode a whole one.
DISTINCT_ROWS = 250
PARTS = ["linear", "distributions", "gemm", "convert", "generate"]
GEMM_TYPES = [("float16", "float8_e4m3fn"), ("bfloat16", "bfloat16"), ("float32", "float32")]

# What may follow a format's name, as in int4+zeros+g32: the options of `quantize`, given K.
VARIANTS: dict[str, Callable[[int], dict[str, Any]]] = {
    "zeros": lambda cols: {"symmetric": False},
    "g32": lambda cols: {"block_size": 32},
    "nested": lambda cols: {"double_quant": True},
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
    turns: Iterator[int] = dataclasses.field(default_factory=itertools.count)


def call_next(calls: list[Call], turns: Iterator[int]) -> None:
    calls[next(turns) % len(calls)]()


def repeated(distinct: Tensor, count: int) -> Tensor:
    return distinct[torch.arange(count) % len(distinct)]


def quantizer(name: str, cols: int) -> Callable[..., nybble.QuantizedTensor]:
    format, *variants = name.split("+")
    options = {key: value for variant in variants for key, value in VARIANTS[variant](cols).items()}
    return functools.partial(nybble.quantize, format=format, **options)


def calls_over(
    multiply: Callable[[Tensor, Any], Tensor], weights: list[Any], x: Tensor
) -> tuple[list[Call], Tensor]:
    return [functools.partial(multiply, x, w) for w in weights], multiply(x, weights[0])


def copies(args: argparse.Namespace, make: Callable[[], Any], nbytes: int) -> list[Any]:
    return [make() for _ in range(math.ceil((args.rotate << 20) / nbytes))]


def multipliers(args: argparse.Namespace, distinct: Tensor, dense: Tensor) -> Iterator[Multiplier]:
    for dtype in args.dense:
        w = dense.to(getattr(torch, dtype))
        weights = copies(args, w.clone, w.nbytes)

        def prepare(x: Tensor, weights: list[Tensor] = weights) -> tuple[list[Call], Tensor]:
            return calls_over(torch.nn.functional.linear, weights, x.to(weights[0].dtype))

        yield Multiplier(f"PyTorch {dtype}", w.nbytes, prepare, distinct)

    for format in args.formats:
        q = quantizer(format, dense.shape[1])(dense)
        w = nybble.pack(q)
        weights = copies(args, functools.partial(nybble.pack, q), w.nbytes)
        exact = nybble.dequantize(w)[:DISTINCT_ROWS].clone()
        yield Multiplier(
            f"nybble `{format}`", w.nbytes, functools.partial(calls_over, nybble.linear, weights), exact
        )

    if args.ggml:
        ggml = cpu_ggml.Library(args.ggml, torch.get_num_threads())
        for name in args.ggml_types:
            codes = repeated(ggml.encode(distinct, name), len(dense))
            make = functools.partial(cpu_ggml.Weight, ggml, name, codes, dense.shape[1])
            weights = copies(args, make, codes.nbytes)
            prepare = functools.partial(cpu_ggml.prepare, weights)
            yield Multiplier(
                f"ggml `{name}` ({weights[0].layout})", codes.nbytes, prepare, distinct, tolerance=0.2
            )


def time_multiplies(args: argparse.Namespace, distinct: Tensor, dense: Tensor) -> None:
    rows = list(multipliers(args, distinct, dense))
    pieces = torch.ones(math.ceil(args.rotate / 32), 8 << 20)
    cols = dense.shape[1]

    def race(*inputs: Tensor) -> dict[tuple[str, int], float]:
        calls = {("read", 0): [piece.sum for piece in pieces]} if len(inputs[0]) == 1 else {}
        for row, (index, x) in itertools.product(rows, enumerate(inputs)):
            prepared, y = row.prepare(x)
            check(row.name, y.T, repeated(row.distinct.float() @ x.float().T, len(dense)), row.tolerance)
            # Two rows over the same copies must not find each other's in the cache.
            calls[row.name, index] = [functools.partial(call_next, prepared, row.turns)]
        return fastest(calls, args.seconds)

    for kernel in each_kernel(args.kernels):
        alone = race(cpu_activations.recorded(1, cols), cpu_activations.normal(1, cols))
        many = [race(cpu_activations.recorded(m, cols)) for m in args.tokens]
        rates = {(row.name, i): row.nbytes / alone[row.name, i] for row in rows for i in (0, 1)}
        floor = max(pieces[0].nbytes / alone["read", 0], *rates.values())
        print_table(
            f"linear, {args.shape}, {kernel}: milliseconds with recorded activations, and at M = 1 the"
            f" share of the fastest read, {floor / 1e9:.1f} GB/s",
            ["", "M = 1", *map(str, args.tokens), "Share", "With normal activations"],
            (
                [
                    row.name,
                    *(milliseconds(times[row.name, 0]) for times in [alone, *many]),
                    *(f"{rates[row.name, i] / floor:.0%}" for i in (0, 1)),
                ]
                for row in rows
            ),
        )
        # The peers choose their own instructions.
        rows = [row for row in rows if row.name.startswith("nybble")]


def slowdowns(w: nybble.PackedWeight, tokens: int, seconds: float) -> dict[str, float]:
    """The time of each distribution in bfloat16, over that in float32."""
    pairs = {}
    for name, make in cpu_activations.DISTRIBUTIONS.items():
        x = make(tokens, w.shape[1])
        narrow, wide = (functools.partial(nybble.linear, each, w) for each in (x, x.float()))
        check(name, narrow(), wide(), 0.02)
        pairs[name] = {"narrow": [narrow], "wide": [wide]}
    ratios = {}
    for name, pair in pairs.items():
        times = fastest(pair, seconds)
        # The worst of many ratios would be mostly noise, so a high one gets more calls on both sides.
        if times["narrow"] > 1.05 * times["wide"]:
            times = {side: min(times[side], again) for side, again in fastest(pair, 8 * seconds).items()}
        ratios[name] = times["narrow"] / times["wide"]
    return ratios


def time_distributions(args: argparse.Namespace, distinct: Tensor) -> None:
    dense = repeated(distinct, 1024)
    formats, counts = ["nvfp4", "mxfp4", "nf4", "int4", "int4+zeros", "fp8", "int8"], [1, 2, 8, 64]
    weights = {format: nybble.pack(quantizer(format, dense.shape[1])(dense)) for format in formats}
    columns = []
    for _ in each_kernel(args.kernels):
        cells = {(f, m): slowdowns(weights[f], m, args.seconds / 50) for f in formats for m in counts}
        column = {}
        for name in cpu_activations.DISTRIBUTIONS:
            (least, *_), *_, (most, format, m) = sorted((cell[name], *case) for case, cell in cells.items())
            column[name] = f"{least:.2f} to {most:.2f} ({format}, M = {m})"
        columns.append(column)
    print_table(
        f"bfloat16's time over float32's, {len(dense)} rows, for {', '.join(formats)} at M in {counts}",
        ["Activations", *args.kernels],
        ([name, *(column[name] for column in columns)] for name in cpu_activations.DISTRIBUTIONS),
    )


def time_gemm(args: argparse.Namespace, distinct: Tensor, kernel: str) -> None:
    depth = distinct.shape[1]
    weight = repeated(distinct, depth) * 50
    counts = [1, *args.tokens]
    table = []
    for (a_type, b_type), transposed in itertools.product(GEMM_TYPES, [True, False]):
        b = weight.to(getattr(torch, b_type))
        b = b.T if transposed else b.T.contiguous()
        own, converted = (copies(args, each.clone, each.nbytes) for each in (b, b.float()))
        row = [f"{a_type} x {b_type}, `b` {'transposed' if transposed else 'by rows'}"]
        for m in counts:
            a = torch.randn(m, depth).to(getattr(torch, a_type))
            ours, found = calls_over(nybble.gemm, own, a)
            theirs, wanted = calls_over(torch.matmul, converted, a.float())
            check(row[0], found, wanted, 0.01)
            times = fastest({"ours": ours, "theirs": theirs}, args.seconds)
            row.append(f"{times['theirs'] / times['ours']:.2f}")
        table.append(row)
    print_table(
        f"gemm, N = K = {depth}, {kernel}: speed-up over PyTorch's float32",
        ["", *(f"M = {m}" for m in counts)],
        table,
    )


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
    table = []
    for format in args.formats:
        quantize = quantizer(format, dense.shape[1])
        q = quantize(dense)
        out = nybble.dequantize(q)
        calls: dict[str, Call] = {"dequantize": functools.partial(nybble.dequantize, q, out=out)}
        for rule in ["absmax"] if format == "fp8" else ["absmax", "search"]:
            calls[rule] = functools.partial(quantize, dense, scale_rule=rule)
        sample = dense[:DISTINCT_ROWS]
        plain = nybble.dequantize(quantize(sample))
        check(format, plain, sample.float(), 0.25)
        if "search" in calls:
            # A search may clip the largest values, but only to lessen the whole error.
            searched = nybble.dequantize(quantize(sample, scale_rule="search"))
            if not (searched.float() - sample).norm() <= 1.01 * (plain.float() - sample).norm():
                raise SystemExit(f"{format}: the rule search has more error than absmax")
        peer, encode = ENCODING_PEERS.get(format, (None, None))
        if peer and importlib.util.find_spec(peer):
            calls[peer] = functools.partial(encode, dense)
            # Peers round at different steps, so a few codes may differ.
            if (encode(dense).flatten() != q.codes.flatten()).float().mean() > 0.1:
                raise SystemExit(f"{peer}: its codes are not nybble's")
        times = fastest({name: [call] for name, call in calls.items()}, args.seconds)
        rates = {name: f"{dense.numel() / seconds / 1e6:.0f}" for name, seconds in times.items()}
        by_peer = f"{rates[peer]} ({peer})" if peer in rates else ""
        table.append([f"`{format}`", rates["absmax"], rates.get("search", ""), rates["dequantize"], by_peer])
    print_table(
        f"{len(dense)}x{dense.shape[1]} bfloat16: millions of weights a second",
        ["", "`absmax`", "`search`", "`dequantize`", "A peer's `absmax`"],
        table,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--shape", default="14336x4096", help="N x K")
    add("--tokens", nargs="+", type=int, default=[8, 64, 512], help="values of M, beside 1")
    add(
        "--formats",
        nargs="+",
        default=["nvfp4", "mxfp4", "nf4", "nf4+nested", "fp4", "int4", "int4+zeros", "fp8", "mxfp8", "int8"],
        help=f"each may end in +{', +'.join(VARIANTS)}",
    )
    kernels = _testing.kernels("cpu")
    add("--kernels", nargs="+", default=kernels[:1], choices=kernels, help="instruction sets")
    add("--dense", nargs="+", default=["bfloat16", "float32"], help="torch's types")
    add("--ggml", type=Path, default=cpu_ggml.installed_folder(), help="the folder of libggml-cpu.so")
    add("--ggml-types", nargs="+", choices=cpu_ggml.TYPES, default=["q4_0", "q4_K", "nvfp4"])
    add("--threads", type=int, default=torch.get_num_threads())
    add("--rotate", type=int, default=320, help="MiB of copies of each weight")
    add("--seconds", type=float, default=0.4, help="to spend on each figure")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    rows, cols = map(int, args.shape.split("x"))
    distinct = torch.randn(DISTINCT_ROWS, cols).mul(0.02).bfloat16()
    dense = repeated(distinct, rows)
    print(f"{args.threads} threads, kernels {', '.join(kernels)}, torch {torch.__version__}")
    if "linear" in args.parts:
        time_multiplies(args, distinct, dense)
    if "distributions" in args.parts:
        time_distributions(args, distinct)
    if "gemm" in args.parts:
        for kernel in each_kernel(args.kernels):
            time_gemm(args, distinct, kernel)
    if "convert" in args.parts:
        time_conversions(args, repeated(distinct, cols))
    if "generate" in args.parts:
        cpu_generate.time_generation()


if __name__ == "__main__":
    main()
