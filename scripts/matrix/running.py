"""Runs one job from an empty build folder, and records what it cost."""

import os
import re
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from jobs import Job


@dataclass
class Result:
    job: str
    failed_step: str | None
    seconds: float
    cache_hits: int
    cache_misses: int
    source_seconds: dict[str, float]
    kernels: int


def run(job: Job, root: Path, output: Path) -> Result:
    build = output / job.name
    shutil.rmtree(build, ignore_errors=True)
    build.mkdir(parents=True)
    cache_log = build / "ccache.log"
    cache_log.touch()
    environment = os.environ | {
        "BUILD": str(build),
        "CXX": job.compiler,
        "TARGETS": ";".join(name.removeprefix("sm_") for name in job.architectures if name.startswith("sm_")),
        "HIP_TARGETS": ";".join(name for name in job.architectures if name.startswith("gfx")),
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache",
        # With relative paths, jobs and checkouts share what they compile alike.
        "CCACHE_BASEDIR": str(root),
        "CCACHE_NOHASHDIR": "1",
        "CCACHE_STATSLOG": str(cache_log),
        # Jobs share the cores, so a thread that spins holds up the one that it waits for.
        "OMP_WAIT_POLICY": "passive",
    }
    if job.toolkit.startswith("cuda-"):
        environment["CUDACXX"] = str(root / f".{job.toolkit}/bin/nvcc")

    start = time.monotonic()
    with (output / f"{job.name}.log").open("w") as log:

        def fails(step: str) -> bool:
            print(f"$ {step}", file=log, flush=True)
            command = ["bash", "-euo", "pipefail", "-c", step]
            done = subprocess.run(
                command, cwd=root, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            return done.returncode != 0

        failed_step = next(filter(fails, job.steps), None)
    seconds = time.monotonic() - start

    outcomes = cache_log.read_text().splitlines()
    hits = outcomes.count("direct_cache_hit") + outcomes.count("preprocessed_cache_hit")
    return Result(
        job.name,
        failed_step,
        seconds,
        hits,
        outcomes.count("cache_miss"),
        _source_seconds(build),
        _kernels(build),
    )


def _source_seconds(build: Path) -> dict[str, float]:
    """By object file. Ninja logs its start, its end, a time stamp and its path."""
    times = {}
    for log in build.glob(".ninja_log"):
        for start, end, path in re.findall(
            r"^(\d+)\t(\d+)\t\d+\t([^/\t][^\t]*)\.o\t", log.read_text(), re.MULTILINE
        ):
            times[re.sub(r"CMakeFiles/([^/]+)\.dir/", r"[\1]/", path)] = (int(end) - int(start)) / 1000
    return times


def _kernels(build: Path) -> int:
    """Every GPU kernel is an instance of one template, however many targets it is compiled for."""
    names = set()
    for library in build.glob("libnybble_internal.a"):
        symbols = subprocess.run(["nm", library], capture_output=True, text=True).stdout
        names.update(re.findall(r" (_ZN6nybble\w+?5entryI\w+)$", symbols, re.MULTILINE))
    return len(names)
