"""Times nybble on a GPU beside cuBLAS, a read floor and whichever peers are installed.

Activations are bfloat16 and data is random. Every output is checked before it is timed. One CUDA graph
holds a run of calls that rotate over at least 300 MiB of copies of the weight (four calls from M = 4096).
The time is the median of 7 replays, divided by the calls. "serial" turns overlapped launches off.

After each row's times and their geometric mean come its speed-ups: over cuBLAS, over the best 4-bit peer of
each shape, and over Humming on the same format, as a mean and at its least.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import nybble
from gpu_contenders import (
    Batch,
    Bitsandbytes,
    Contender,
    Cublas,
    CublasGemm,
    Humming,
    Nybble,
    NybbleGemm,
    ReadFloor,
    TorchInt4,
)
from gpu_report import PEERS, Result, plot_sweep, print_tables
from gpu_timing import DEVICE, Call, GraphTimer, copies_needed, in_rotation, median_microseconds

# N x K of Llama 3 8B's four linear layers, and of 70B's two largest.
SHAPES = ["4096x4096", "6144x4096", "4096x14336", "28672x4096", "8192x28672", "57344x8192"]
# Format, experts that a token visits, and E x N x K: gpt-oss-20b, then Qwen3-30B-A3B.
EXPERTS = [
    ("mxfp4", 4, "32x5760x2880"),
    ("mxfp4", 4, "32x2880x2880"),
    ("nvfp4", 8, "128x1536x2048"),
    ("nvfp4", 8, "128x2048x768"),
]
# Tiles hold multiples of 8 tokens, so time steps up just after one.
SWEEP_EDGES = [*range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32)]
SWEEP = sorted({1, 2, 4, 512, *SWEEP_EDGES, *(m + 1 for m in SWEEP_EDGES)})
BASELINES = ("cublas", "floor", "serial")


def quantized(dense: Tensor, name: str, **options: Any) -> nybble.QuantizedTensor:
    """`name` is a format, then any of "+zero" (zero points), "+order" (act-order) and "+32" (block size)."""
    format, *variants = name.split("+")
    for variant in variants:
        if variant == "zero":
            options["symmetric"] = False
        elif variant == "order":
            groups = torch.randperm(dense.shape[-1], device=dense.device) // options.setdefault(
                "block_size", 128
            )
            options["group_index"] = groups.int()
        else:
            options["block_size"] = int(variant)
    return nybble.quantize(dense, format, **options)


def random_tensor(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def random_weight(shape: str) -> Tensor:
    return random_tensor(*map(int, shape.split("x"))).mul_(0.02)


def routed_batch(tokens: int, active: int, experts: int, k: int) -> Batch:
    """Each token visits `active` experts, chosen uniformly."""
    chosen = torch.rand(tokens, experts, device=DEVICE).topk(active).indices
    counts = chosen.flatten().bincount(minlength=experts)
    return Batch(random_tensor(tokens * active, k), counts.cumsum(0).int())


def expected_product(batch: Batch, weight: Tensor) -> Tensor:
    if batch.offsets is None:
        return batch.x @ weight.T
    groups = batch.x.tensor_split(batch.offsets[:-1].tolist())
    return torch.cat([x @ w.T for x, w in zip(groups, weight, strict=True)])


def share_read(batch: Batch) -> float:
    """Of the weight: an expert without rows is never read."""
    return 1 if batch.offsets is None else len(set(batch.offsets.tolist()) - {0}) / len(batch.offsets)


def check_close(found: Tensor, wanted: Tensor, tolerance: float) -> None:
    error = float((found - wanted).abs().max() / wanted.abs().max())
    if not error <= tolerance:
        raise ValueError(f"wrong output: an element is off by {error:.3g} of the largest")


@dataclasses.dataclass
class Entry:
    """One contender on one shape."""

    name: str
    format: str
    shape: str
    contender: Contender
    batches: dict[int, Batch]


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.timer = GraphTimer()
        self.results: list[Result] = []
        self.failures: dict[str, str] = {}

    @contextlib.contextmanager
    def surviving(self, who: str, where: str) -> Iterator[None]:
        """Reports each contender's first failure, and goes on unless the device itself is lost."""
        try:
            yield
        except Exception as error:
            if who not in self.failures:
                self.failures[who] = f"{where}: {type(error).__name__}: {error}"
                print(f"FAILED {who}, {self.failures[who][:600]}", file=sys.stderr)
            torch.cuda.synchronize()

    def rivals(self, default: tuple[str, ...]) -> set[str]:
        chosen = set(default if self.options.against is None else self.options.against)
        for package in chosen & {"humming", "bitsandbytes"}:
            if importlib.util.find_spec(package) is None:
                print(f"{package} is not installed", file=sys.stderr)
                chosen.remove(package)
        return chosen

    def entries(
        self, shape: str, formats: list[str], rivals: set[str], batches: dict[int, Batch]
    ) -> list[Entry]:
        dense = random_weight(shape)
        entries = []

        def add(
            name: str, format: str, make: Callable[..., Contender], *args: object, **kwargs: object
        ) -> None:
            with self.surviving(f"{name} {format}", shape):
                entries.append(Entry(name, format, shape, make(*args, **kwargs), batches))

        if "cublas" in rivals:
            add("cublas", "bf16", Cublas, dense)
        if "floor" in rivals:
            add("floor", "nvfp4", ReadFloor, dense, overlap=True)
            add("floor serial", "nvfp4", ReadFloor, dense, overlap=False)
        for format in formats:
            weights, _, activations = format.partition("/")
            q = quantized(dense, weights)
            w = nybble.pack(q)
            for kernel, split_k in itertools.product(self.options.kernels, self.options.splits):
                name = " ".join(filter(None, ["nybble", kernel, split_k and f"/{split_k}"]))
                add(name, format, Nybble, w, activations or None, kernel=kernel, split_k=split_k)
            if "serial" in rivals:
                add("nybble serial", format, Nybble, w, activations or None, serial_launches=True)
            if "humming" in rivals and Humming.takes(q, activations or None):
                add("humming", format, Humming, q, activations or None)
        if "bitsandbytes" in rivals:
            add("bitsandbytes", "nf4", Bitsandbytes, dense)
        if "int4" in rivals:
            add("int4", "torch", TorchInt4, dense)
        return entries

    def compile_in_parallel(self, entries: list[Entry]) -> None:
        calls: list[Call] = []
        for entry in entries:
            if entry.contender.compiles_on_first_call:
                for m, batch in entry.batches.items():
                    with self.surviving(f"{entry.name} {entry.format}", f"{entry.shape}, M = {m}"):
                        calls += [
                            functools.partial(way, entry.contender.weight)
                            for way in entry.contender.bind(batch)
                        ]
        # A call that fails here fails again, and is reported, when it is checked.
        with ThreadPoolExecutor(os.cpu_count(), initializer=torch.cuda.synchronize) as pool:
            for call in calls:
                pool.submit(call)

    def time_entry(self, part: str, entry: Entry) -> None:
        contender = entry.contender
        decoded = contender.decoded()
        weights = [contender.weight]
        tolerance = 0.05 if "/" in entry.format else 0.02  # E4M3 activations alone are off by 2.6%.
        for m, batch in entry.batches.items():
            context = f"{entry.name} {entry.format}", f"{entry.shape}, M = {m}"
            nbytes = math.ceil(contender.nbytes * share_read(batch))
            count = 4 if m >= 4096 else copies_needed(nbytes)
            ways, times = [], []
            with self.surviving(*context):
                ways = contender.bind(batch)
            for multiply in ways:
                with self.surviving(*context):
                    weights += [contender.clone_weight() for _ in range(count - len(weights))]
                    if decoded is not None:
                        check_close(multiply(weights[-1]), expected_product(batch, decoded), tolerance)
                    calls = [functools.partial(multiply, weight) for weight in weights[:count]]
                    times.append(self.timer.microseconds_per_call(in_rotation(calls, 4 if m >= 4096 else 12)))
            if times:
                self.results.append(
                    Result(part, entry.name, entry.format, entry.shape, m, min(times), nbytes)
                )

    def time_entries(self, part: str, entries: list[Entry]) -> None:
        self.compile_in_parallel(entries)
        for entry in entries:
            self.time_entry(part, entry)

    def time_dense(self, part: str, shapes: list[str], token_counts: list[int], rivals: set[str]) -> None:
        entries = []
        for shape in self.options.shapes or shapes:
            x = random_tensor(max(token_counts), int(shape.split("x")[1]))
            entries += self.entries(
                shape, self.options.formats, rivals, {m: Batch(x[:m]) for m in token_counts}
            )
        self.time_entries(part, entries)

    def linear(self) -> None:
        self.time_dense(
            "linear", SHAPES, self.options.m or [1, 16, 64, 256, 4096], self.rivals(BASELINES + PEERS)
        )

    def sweep(self) -> None:
        self.time_dense("sweep", SHAPES[:4], self.options.m or SWEEP, self.rivals(()) | {"cublas"})

    def experts(self) -> None:
        rivals = self.rivals(("serial", "humming")) & {"serial", "humming"}
        entries = []
        for format, active, shape in EXPERTS:
            experts, _, k = map(int, shape.split("x"))
            batches = {m: routed_batch(m, active, experts, k) for m in self.options.m or [1, 16, 256, 4096]}
            entries += self.entries(shape, [format], rivals, batches)
        self.time_entries("experts", entries)

    def gemm(self) -> None:
        """float16 x fp8 beside cuBLAS on float16. A layout names each matrix's axes, adjacent one last."""
        for shape, layout in itertools.product(
            self.options.shapes or SHAPES[:4], ("mk_kn", "mk_nk", "km_kn", "km_nk")
        ):
            dense = random_weight(shape).half().mul_(50)
            x = random_tensor(max(self.options.m or [4096]), dense.shape[1]).half()
            counts = self.options.m or ([1, 4, 16, 4096] if shape == SHAPES[0] else [1, 4, 16])
            batches = {m: Batch(x[:m] if layout.startswith("mk") else x[:m].T.contiguous().T) for m in counts}
            b = dense.T if layout.endswith("nk") else dense.T.contiguous()
            self.time_entry("gemm", Entry("cublas", layout, shape, CublasGemm(b), batches))
            for split_k in self.options.splits:
                contender = NybbleGemm(b.to(torch.float8_e4m3fn), split_k)
                name = f"nybble /{split_k}" if split_k else "nybble"
                self.time_entry("gemm", Entry(name, layout, shape, contender, batches))

    def bandwidth(self) -> None:
        with_bitsandbytes = "bitsandbytes" in self.rivals(("bitsandbytes",))
        for shape in self.options.shapes or SHAPES[3:]:
            first = random_weight(shape)
            dense = [first.clone() for _ in range(copies_needed(first.nbytes // 4))]
            copies = [functools.partial(a.copy_, b) for a, b in itertools.pairwise([*dense, dense[0]])]
            self.time_traffic("copy", "bf16", shape, 2 * first.nbytes, copies)
            for format in self.options.formats:
                with self.surviving(f"nybble {format} conversions", shape):
                    self.time_conversions(format, shape, dense)
            if with_bitsandbytes:
                with self.surviving("bitsandbytes conversions", shape):
                    self.time_bitsandbytes_conversions(shape, dense)

    def time_traffic(self, name: str, format: str, shape: str, nbytes: int, calls: list[Call]) -> None:
        microseconds = self.timer.microseconds_per_call(in_rotation(calls, 8))
        self.results.append(Result("bandwidth", name, format, shape, 0, microseconds, nbytes))

    def time_conversions(self, format: str, shape: str, dense: list[Tensor]) -> None:
        """nvfp4 is given its global scale."""
        results = [quantized(x, format) for x in dense]
        nbytes = dense[0].nbytes + results[0].nbytes
        calls: list[Call] = [
            functools.partial(quantized, x, format, global_scale=q.global_scale, out=q)
            for x, q in zip(dense, results, strict=True)
        ]
        packed = [nybble.pack(q) for q in results]
        for form in (calls[0](), packed[0]):
            check_close(nybble.dequantize(form), dense[0], 0.26)  # mxfp4 may clip a value by a quarter.
        self.time_traffic("quantize", format, shape, nbytes, calls)
        outs = [torch.empty_like(x) for x in dense]
        for name, forms in (("dequantize", results), ("dequantize packed", packed)):
            calls = [
                functools.partial(nybble.dequantize, w, out=out) for w, out in zip(forms, outs, strict=True)
            ]
            self.time_traffic(name, format, shape, nbytes, calls)

    def time_bitsandbytes_conversions(self, shape: str, dense: list[Tensor]) -> None:
        from bitsandbytes.functional import dequantize_4bit

        peers = [Bitsandbytes(x) for x in dense]
        check_close(peers[0].decoded(), dense[0], 0.26)
        nbytes = dense[0].nbytes + peers[0].nbytes
        # Its quantizer ignores the stream, so no graph can hold it. It is slow enough to hide its launch.
        microseconds = median_microseconds(lambda: [Bitsandbytes(x) for x in dense]) / len(dense)
        self.results.append(Result("bandwidth", "bnb quantize", "nf4", shape, 0, microseconds, nbytes))
        calls: list[Call] = [functools.partial(dequantize_4bit, *peer.weight) for peer in peers]
        self.time_traffic("bnb dequantize", "nf4", shape, nbytes, calls)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--parts",
        nargs="+",
        choices=["linear", "bandwidth", "experts", "sweep", "gemm"],
        default=["linear", "bandwidth"],
    )
    add(
        "--formats",
        nargs="+",
        default=["nvfp4", "mxfp4", "nf4", "fp8", "int4"],
        help="with variants, as in int4+zero, int4+order or int4+32, or rounded activations, as in "
        "nvfp4/fp8. Experts have their models' own",
    )
    add("--m", nargs="+", type=int, help="token counts")
    add("--shapes", nargs="+", metavar="NxK")
    add("--against", nargs="*", choices=BASELINES + PEERS, help="default: all, but only cuBLAS in the sweep")
    add("--kernels", nargs="+", default=[""], help="force each of these; '' is automatic selection")
    add("--splits", nargs="+", type=int, default=[0], help="force each split of K; 0 is automatic")
    add("--json", type=Path, help="write every result here")
    add("--load", type=Path, help="report an earlier run's JSON instead of measuring")
    add("--plot", type=Path, help="draw the sweep here, with matplotlib")
    return parser.parse_args()


def measure(options: argparse.Namespace) -> dict:
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    torch.set_grad_enabled(False)
    benchmark = Benchmark(options)
    for part in options.parts:
        torch.manual_seed(0)
        start = time.monotonic()
        try:
            getattr(benchmark, part)()
        except Exception as error:  # What was measured before is still worth reporting.
            benchmark.failures[f"nybble's {part} benchmark"] = f"{type(error).__name__}: {error}"
        print(f"{part}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    return {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "failures": benchmark.failures,
        "results": [dataclasses.asdict(result) for result in benchmark.results],
    }


def main() -> int:
    options = parse_arguments()
    run = json.loads(options.load.read_text()) if options.load else measure(options)
    if options.json:
        options.json.write_text(json.dumps(run))
    results = [Result(**fields) for fields in run["results"]]
    print(f"{run['device']}, PyTorch {run['torch']}")
    print_tables(results)
    for who, reason in run["failures"].items():
        print(f"FAILED {who}, {reason[:200]}")
    if options.plot:
        plot_sweep(results, run["device"], options.plot)
    return any(who.startswith("nybble") for who in run["failures"])


if __name__ == "__main__":
    sys.exit(main())
