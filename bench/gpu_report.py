"""Tables and a plot of the GPU benchmark's results."""

import dataclasses
import statistics
from collections import defaultdict
from pathlib import Path

PEERS = ("humming", "bitsandbytes", "int4")


@dataclasses.dataclass
class Result:
    part: str
    name: str  # The library, then any variant.
    format: str
    shape: str
    m: int  # Tokens; 0 for an operation that has none.
    microseconds: float
    nbytes: int  # Read and written by one call, not counting a multiply's activations.


Times = dict[str, float]  # By shape.


def _rows_by_m(results: list[Result], part: str) -> dict[int, dict[tuple[str, str], Times]]:
    rows: dict[int, dict[tuple[str, str], Times]] = defaultdict(lambda: defaultdict(dict))
    for result in results:
        if result.part == part:
            rows[result.m][result.name, result.format][result.shape] = result.microseconds
    return dict(sorted(rows.items()))


def _speedups(times: Times, rivals: list[Times]) -> list[float]:
    """Over the fastest rival of each shape."""
    best = {shape: [rival[shape] for rival in rivals if shape in rival] for shape in times}
    return [min(best[shape]) / time for shape, time in times.items() if best[shape]]


def _geomean(values: list[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None


def _line(label: str, cells: list[float | None], widths: list[int]) -> str:
    texts = ("" if cell is None else f"{cell:.{2 if cell < 10 else 1}f}" for cell in cells)
    return (f"{label:<26}" + "".join(map(str.rjust, texts, widths))).rstrip()


def _header(label: str, titles: list[str]) -> list[int]:
    widths = [max(len(title), 6) + 1 for title in titles]
    print(f"\n{label:<26}" + "".join(map(str.rjust, titles, widths)))
    return widths


def _shapes(results: list[Result], part: str) -> list[str]:
    return list(dict.fromkeys(result.shape for result in results if result.part == part))


def print_multiplies(results: list[Result], part: str) -> None:
    """Microseconds, then geometric mean speed-ups over cuBLAS, the best 4-bit peer of each shape and Humming
    on the same format, and the least speed-up over Humming."""
    shapes = _shapes(results, part)
    for m, rows in _rows_by_m(results, part).items():
        widths = _header(f"{part}, M = {m}: us", [*shapes, "mean", "cublas", "peer", "humm.", "least"])
        four_bit = [times for (name, format), times in rows.items() if name in PEERS and format != "fp8"]
        for (name, format), times in rows.items():
            cublas = [rows.get(("cublas", format if part == "gemm" else "bf16"), {})]
            cells = [
                *map(times.get, shapes),
                _geomean(list(times.values())),
                _geomean(_speedups(times, cublas)),
            ]
            if name.startswith("nybble"):
                humming = _speedups(times, [rows.get(("humming", format), {})])
                cells += [_geomean(_speedups(times, four_bit)), _geomean(humming), min(humming, default=None)]
            print(_line(f"{name} {format}", cells, widths))


def print_bandwidth(results: list[Result]) -> None:
    rows: dict[str, Times] = defaultdict(dict)
    for result in results:
        if result.part == "bandwidth":
            rows[f"{result.name} {result.format}"][result.shape] = result.nbytes / result.microseconds / 1e6
    if rows:
        shapes = _shapes(results, "bandwidth")
        widths = _header("TB/s, read and written", shapes)
        for label, speeds in rows.items():
            print(_line(label, [speeds.get(shape) for shape in shapes], widths))


def sweep_speedups(results: list[Result]) -> dict[str, dict[int, float]]:
    """Over cuBLAS, by contender and M."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for m, rows in _rows_by_m(results, "sweep").items():
        for (name, format), times in rows.items():
            if name != "cublas" and (
                speedup := _geomean(_speedups(times, [rows.get(("cublas", "bf16"), {})]))
            ):
                curves[f"{name} {format}"][m] = speedup
    return curves


def print_sweep(results: list[Result]) -> None:
    """Speed-ups, and each place where more tokens took over 10% less time than fewer."""
    for label, curve in sweep_speedups(results).items():
        print(f"\n{label} over cuBLAS, by M:", " ".join(f"{m}:{value:.2f}" for m, value in curve.items()))
    slowest: dict[tuple[str, str, str], Result] = {}
    for result in sorted(results, key=lambda result: result.m):
        if result.part != "sweep" or not result.name.startswith("nybble"):
            continue
        key = result.name, result.format, result.shape
        earlier = slowest.setdefault(key, result)
        inverted = earlier.microseconds > 1.1 * result.microseconds
        if inverted:
            times = (f"M = {one.m} takes {one.microseconds:.1f} us" for one in (earlier, result))
            print(*key, " but ".join(times))
        if inverted or result.microseconds > earlier.microseconds:
            slowest[key] = result


def print_tables(results: list[Result]) -> None:
    print_multiplies(results, "linear")
    print_multiplies(results, "experts")
    print_multiplies(results, "gemm")
    print_bandwidth(results)
    print_sweep(results)


def plot_sweep(results: list[Result], device: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for label, curve in sweep_speedups(results).items():
        axes.plot(list(curve), list(curve.values()), "-" if label.startswith("nybble") else "--", label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set_title(f"{device}, geometric mean of {', '.join(_shapes(results, 'sweep'))}", fontsize=9)
    axes.set(xlabel="Tokens (M)", ylabel="Speed-up over cuBLAS bf16", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
