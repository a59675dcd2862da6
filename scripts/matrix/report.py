"""The results as tables, for a terminal or as Markdown."""

from collections import defaultdict

from jobs import AXES, Job
from running import Result

Table = list[list[str]]
SLOWEST_SOURCES = 10


def _minutes(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def _summary(name: str, results: list[Result]) -> list[str]:
    passed = sum(result.failed_step is None for result in results)
    times = [result.seconds for result in results]
    hits = sum(result.cache_hits for result in results)
    compiles = hits + sum(result.cache_misses for result in results)
    return [
        name,
        f"{passed}/{len(results)} ({passed / len(results):.0%})",
        *map(_minutes, (sum(times), sum(times) / len(times), max(times))),
        f"{hits / compiles:.0%}" if compiles else "-",
    ]


def _by_axis(axis: str, groups: dict[str, list[Result]]) -> Table:
    def failures_then_time(name: str) -> tuple[bool, float]:
        return any(r.failed_step for r in groups[name]), sum(r.seconds for r in groups[name])

    rows = [_summary(name, groups[name]) for name in sorted(groups, key=failures_then_time, reverse=True)]
    return [[axis, "passed", "total", "mean", "longest", "cache hits"], *rows]


def tables(jobs: list[Job], results: list[Result]) -> list[Table]:
    failures = [[r.job, " ".join(r.failed_step.split())] for r in results if r.failed_step]
    found = [[["failed", "at this step"], *failures], _by_axis("", {"all": results})]
    by_name = {job.name: job for job in jobs}
    for axis in AXES:
        groups = defaultdict(list)
        for result in results:
            for value in by_name[result.job].values_on(axis):
                groups[value].append(result)
        found.append(_by_axis(axis, groups))

    sources = [(seconds, path, r.job) for r in results for path, seconds in r.source_seconds.items()]
    slowest = sorted(sources, reverse=True)[:SLOWEST_SOURCES]
    found.append([["slowest source", "job", "time"], *([path, job, _minutes(s)] for s, path, job in slowest)])
    found.append([["job", "GPU kernels"], *([r.job, str(r.kernels)] for r in results if r.kernels)])
    return [table for table in found if len(table) > 1]


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def as_markdown(table: Table) -> str:
    def escaped(cell: str) -> str:
        return "".join(f"\\{character}" if character in "\\`*_[]<>|$&~" else character for character in cell)

    rows = [list(map(escaped, row)) for row in table]
    rows.insert(1, ["---"] * len(table[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
