"""Runs the build matrix that matrix.toml declares, or any part of it, and reports on it."""

import argparse
import dataclasses
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import report
from jobs import Job, changed_paths, read_jobs, select
from running import Result, run

LOG_LINES_SHOWN = 40


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/matrix", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="values on any axis, such as wheel, 'clang*' or sm_90a [every job]")
    add("--base", help="leave out the jobs that no change since this commit can affect")
    add("--list", action="store_true", help="print the names of the jobs as JSON, and run nothing")
    add("--report", action="store_true", help="report on the results of earlier runs, and run nothing")
    add("--markdown", action="store_true", help="print the report as Markdown")
    add("--at-once", type=int, default=2, choices=range(1, 17), metavar="N", help="jobs to run together [2]")
    add("--root", type=Path, default=Path(__file__).parents[2], help="the checkout [this one]")
    return parser.parse_args()


def run_jobs(jobs: list[Job], root: Path, output: Path, at_once: int) -> None:
    for job in jobs:
        (output / f"{job.name}.json").unlink(missing_ok=True)
    # Installing comes first and alone, as package managers do not share.
    if purposes := dict.fromkeys(purpose for job in jobs for purpose in job.setup):
        subprocess.run([root / "scripts/setup", "build", "ccache", *purposes], check=True, stdout=sys.stderr)

    def run_and_record(job: Job) -> None:
        result = run(job, root, output)
        (output / f"{job.name}.json").write_text(json.dumps(dataclasses.asdict(result)))
        log = output / f"{job.name}.log"
        lines = log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:] if result.failed_step else []
        verdict = f"FAILED; see {log}" if result.failed_step else "passed"
        print("\n".join([*lines, f"{job.name}: {verdict}"]), file=sys.stderr)

    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(run_and_record, jobs))


def recorded(job: Job, output: Path) -> Result:
    path = output / f"{job.name}.json"
    if not path.exists():
        return Result(job.name, "it left no result", 0, 0, 0, {}, 0)
    return Result(**json.loads(path.read_text()))


def main() -> int:
    arguments = parse_arguments()
    root = arguments.root.resolve()
    output = root / "build/matrix"
    jobs = select(read_jobs(root / "matrix.toml"), arguments.patterns)
    if arguments.base:
        paths = changed_paths(root, arguments.base)
        jobs = [job for job in jobs if job.is_affected_by(paths)]
    if arguments.list:
        print(json.dumps([job.name for job in jobs]))
        return 0
    if not jobs:
        print("The changes affect no job.")
        return 0
    if not arguments.report:
        run_jobs(jobs, root, output, arguments.at_once)
    results = [recorded(job, output) for job in jobs]
    show = report.as_markdown if arguments.markdown else report.as_text
    print("\n\n".join(map(show, report.tables(jobs, results))))
    return int(any(result.failed_step for result in results))


try:
    sys.exit(main())
except (ValueError, OSError, subprocess.CalledProcessError) as error:
    sys.exit(f"matrix: {error}")
