"""Times inputs that are less tidy than bench/gpu.py's, each beside the ordinary input that it should match.

    python bench/gpu_cliffs.py [--parts float32 weights] [--formats nvfp4 nf4] [--m 1 256] [--shapes NxK]

The method is bench/gpu.py's, but that the two sides of a ratio take turns. Every output is checked before it
is timed. A cell is the geometric mean over the shapes. It gets a star if it misses its table's aim, and
"wrong" or "failed" if it has no time.
"""

import argparse
import copy
import functools
import itertools
import math
import statistics
import sys
import time

import torch

import nybble
from gpu import SHAPES, check_close, quantized, random_tensor, random_weight
from gpu_timing import DEVICE, GraphTimer, copies_needed, in_rotation

# N x K of q, k and v joined, of o, of gate and up joined, and of down. Mistral 7B has Llama's.
MODELS = {
    "Llama 3 8B": SHAPES[:4],
    "Qwen2.5 7B": ["4608x3584", "3584x3584", "37888x3584", "3584x18944"],
    "Gemma 3 12B": ["8192x3840", "3840x4096", "30720x3840", "3840x15360"],
    "Mistral Small 24B": ["6144x5120", "5120x4096", "65536x5120", "5120x32768"],
}
QUANTIZED_INPUTS = ["nvfp4", "mxfp4", "mxfp8", "fp8", "int8", "fp8+128", "int4", "nf4"]


def with_dead_rows(dense, format):
    dense[5] = 0
    dense[len(dense) // 2] *= 1e-12
    return quantized(dense, format)


def with_uneven_rows(dense, format):
    exponents = torch.randint(-40, 1, (len(dense), 1), device=DEVICE)
    return quantized(dense * torch.exp2(exponents).to(dense.dtype), format)


def with_dead_block(dense, format):
    dense[5, 128:256] *= 1e-12
    return quantized(dense, format)


def with_nan_block(dense, format):
    dense[5, 200] = math.nan
    return quantized(dense, format)


def with_more_columns(count):
    return lambda dense, format: quantized(torch.cat([dense, dense[:, :count]], 1), format)


def with_blocks(cols):
    return lambda dense, format: quantized(dense, f"{format}+{cols}")


# What is odd, the formats to try, and how to make such a weight.
ODD_WEIGHTS = [
    ("dead rows", ["nvfp4", "mxfp4", "nf4", "fp8", "int4"], with_dead_rows),
    ("rows 2^40 apart", ["mxfp4", "mxfp8", "nf4", "fp8"], with_uneven_rows),
    ("a dead block", ["mxfp4"], with_dead_block),
    ("a NaN block", ["nvfp4", "mxfp4", "nf4", "fp8", "int4"], with_nan_block),
    ("K = 64n + 32", ["nf4"], with_more_columns(32)),
    ("K = 64n + 16", ["nf4"], with_more_columns(16)),
    ("blocks of 32", ["fp8", "nf4"], with_blocks(32)),
    ("blocks of 128", ["fp8"], with_blocks(128)),
]


class Table:
    """Prints each row as soon as it is measured."""

    failures = 0

    def __init__(self, title, columns, least=0.0, most=math.inf):
        self.columns, self.least = columns, least
        self.most = most if callable(most) else lambda _: most
        print(f"\n{title}\n{'':40}", *(f"{column:>9}" for column in columns))

    def row(self, name, figure_of):
        print(f"{name:40}", *(f"{self.cell(figure_of, column):>9}" for column in self.columns), flush=True)

    def cell(self, figure_of, column):
        try:
            figure = figure_of(column)
        except Exception as error:
            Table.failures += 1
            print(f"{type(error).__name__}: {error}"[:300], file=sys.stderr)
            return "wrong " if "wrong output" in str(error) else "failed "
        return f"{figure:.2f}{' ' if self.least <= figure <= self.most(column) else '*'}"


class Weight:
    """Enough copies of a weight, dense or quantized, to keep it out of the L2 cache."""

    def __init__(self, weight):
        is_dense = isinstance(weight, torch.Tensor)
        self.multiply = torch.nn.functional.linear if is_dense else nybble.linear
        first = weight if is_dense else nybble.pack(weight)
        self.copies = [first, *(copy.deepcopy(first) for _ in range(copies_needed(first.nbytes) - 1))]
        self.first_rows = (weight if is_dense else nybble.dequantize(weight, torch.bfloat16))[:256].float()
        self.cols = weight.shape[-1]

    def check(self, x):
        values = x.float() if isinstance(x, torch.Tensor) else nybble.dequantize(x, torch.float32)
        found, wanted = self.multiply(x, self.copies[-1])[:, :256].float(), values @ self.first_rows.T
        check_close(found.nan_to_num(1), wanted.nan_to_num(1), 0.02)

    def calls(self, m, convert=lambda x: x):
        x = convert(random_tensor(m, self.cols))
        self.check(x)
        calls = [functools.partial(self.multiply, x, w) for w in self.copies[: 4 if m > 1024 else None]]
        return in_rotation(calls, 4 if m > 1024 else 12)


class Benchmark:
    def __init__(self, options):
        self.options = options
        self.timer = GraphTimer()

    def chosen(self, formats):
        return [format for format in formats if format in (self.options.formats or formats)]

    def weights_of(self, shapes, format, make=quantized):
        return [Weight(make(random_weight(shape), format)) for shape in self.options.shapes or shapes]

    def compare(self, table, name, ordinary, weights, convert):
        def ratio(m):
            pairs = zip(weights, ordinary, strict=True)
            return statistics.geometric_mean(
                self.timer.ratio(w.calls(m, convert), o.calls(m)) for w, o in pairs
            )

        table.row(name, ratio)

    def float32(self):
        table = Table(
            "float32 activations: time over bfloat16's, by M. The aim is 1.5 up to 16, and 3.5 above",
            self.options.m or [1, 4, 8, 16, 64, 256, 2048],
            most=lambda m: 1.5 if m <= 16 else 3.5,
        )
        for format in self.options.formats or ["nvfp4", "mxfp4", "fp8", "nf4", "int4"]:
            weights = self.weights_of(SHAPES[2:4], format)
            self.compare(table, format, weights, weights, lambda x: x.float() * 1.001)

    def quantized(self):
        title = "A quantized x: time over bfloat16's, by M. The aim is 1.15"
        table = Table(title, self.options.m or [256, 2048], most=1.15)
        for format in self.options.formats or ["nvfp4", "fp8"]:
            weights = self.weights_of(SHAPES[2:4], format)
            for name in QUANTIZED_INPUTS:
                convert = functools.partial(quantized, name=name)
                self.compare(table, f"{name} x {format}", weights, weights, convert)

    def weights(self):
        title = "Odd weights: time over an ordinary weight's with bfloat16, by M. The aim is 1.3"
        table = Table(title, self.options.m or [1, 16, 256, 2048], most=1.3)
        ordinary = functools.cache(lambda format: self.weights_of(SHAPES[3:4], format))
        for name, formats, make in ODD_WEIGHTS:
            for format in self.chosen(formats):
                weights = self.weights_of(SHAPES[3:4], format, make)
                for dtype in ("bfloat16", "float16"):
                    convert = functools.partial(torch.Tensor.to, dtype=getattr(torch, dtype))
                    self.compare(table, f"{format}, {name}, {dtype}", ordinary(format), weights, convert)

    def batches(self):
        for format in self.options.formats or ["nvfp4"]:
            title = (
                f"{format}: speed-up over cuBLAS, by M. The aim is 0.93 in each cell, and 1.02 in the mean"
            )
            table = Table(title, self.options.m or [129, 192, 256, 384, 512, 700, 1024], least=0.93)
            found = []

            def speed_up(dense, packed, m, found=found):
                found.append(self.timer.ratio(dense.calls(m), packed.calls(m)))
                return found[-1]

            for model, shapes in ({"": self.options.shapes} if self.options.shapes else MODELS).items():
                for shape in shapes:
                    dense = random_weight(shape)
                    figure_of = functools.partial(speed_up, Weight(dense), Weight(quantized(dense, format)))
                    table.row(f"{model} {shape}", figure_of)
            print(f"Geometric mean {statistics.geometric_mean(found):.3f}, least {min(found):.2f}")

    def nf4(self):
        title = "nf4: time over nvfp4's, by M. The aim is 1.15"
        table = Table(title, self.options.m or [1, 16, 32, 64, 128, 256, 4096], most=1.15)
        ordinary = self.weights_of(SHAPES, "nvfp4")
        self.compare(table, "nf4", ordinary, self.weights_of(SHAPES, "nf4"), lambda x: x)

    def conversions(self):
        table = Table("TB/s read and written. The aim is 2.5", self.options.shapes or SHAPES[3:5], least=2.5)

        def rate(format, operation, shape):
            dense = [random_weight(shape) for _ in range(2)]
            stored = [quantized(x, format) for x in dense]
            if operation == "quantize":
                pairs = zip(dense, stored, strict=True)
                calls = [functools.partial(quantized, x, format, out=q) for x, q in pairs]
                check_close(nybble.dequantize(calls[0]()), dense[0], 0.07)
            else:
                calls = [functools.partial(nybble.dequantize, nybble.pack(q), out=dense[0]) for q in stored]
                check_close(calls[0](), nybble.dequantize(stored[0]), 0)
            microseconds = self.timer.microseconds_per_call(in_rotation(calls, 8))
            return (dense[0].nbytes + stored[0].nbytes) / microseconds / 1e6

        for format in self.chosen(["fp8", "fp8+128"]):
            table.row(f"quantize {format}", functools.partial(rate, format, "quantize"))
        for format in self.options.formats or ["nvfp4", "mxfp4", "mxfp8", "nf4", "fp8", "int4", "int8"]:
            table.row(f"dequantize packed {format}", functools.partial(rate, format, "dequantize"))

    def gemm_speed_up(self, m, shapes, layout):
        """A layout names each matrix's axes, adjacent one last."""
        ratios = []
        for shape in shapes:
            dense = random_weight(shape).half().mul_(50)
            a = random_tensor(m, dense.shape[1]).half()
            a = a if layout.startswith("mk") else a.T.contiguous().T
            narrow = (dense.T if layout.endswith("nk") else dense.T.contiguous()).to(torch.float8_e4m3fn)
            check_close(nybble.gemm(a, narrow), a @ narrow.half(), 0.01)
            sides = []
            for multiply, b in ((torch.mm, narrow.half()), (nybble.gemm, narrow)):
                count = 4 if m > 1024 else copies_needed(b.nbytes)
                sides.append([functools.partial(multiply, a, b.clone()) for _ in range(count)])
            ratios.append(self.timer.ratio(*sides))
        return statistics.geometric_mean(ratios)

    def gemm(self):
        for m in self.options.m or [64, 4096]:
            aim, shapes = (1.2, SHAPES[:4]) if m <= 64 else (0.9, SHAPES[:1])
            title = f"gemm, float16 x fp8: speed-up over cuBLAS in float16, by layout. The aim is {aim}"
            layouts = [f"{a}_{b}" for a, b in itertools.product(("mk", "km"), ("kn", "nk"))]
            figure_of = functools.partial(self.gemm_speed_up, m, self.options.shapes or shapes)
            Table(title, layouts, least=aim).row(f"M = {m}", figure_of)


def main():
    parts = ["float32", "quantized", "weights", "batches", "nf4", "conversions", "gemm"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--formats", nargs="+", help="of the weights")
    parser.add_argument("--m", nargs="+", type=int, help="token counts")
    parser.add_argument("--shapes", nargs="+", metavar="NxK")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    benchmark = Benchmark(options)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for part in options.parts:
        torch.manual_seed(0)
        start = time.monotonic()
        getattr(benchmark, part)()
        print(f"{part}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    return Table.failures > 0


if __name__ == "__main__":
    sys.exit(main())
