"""The declared jobs, and which of them a change can affect."""

import subprocess
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

AXES = ("compiler", "toolkit", "architecture", "cpu", "job")


@dataclass
class Job:
    name: str
    steps: list[str]
    compiler: str
    toolkit: str = "none"
    architectures: list[str] = field(default_factory=list)
    cpu: str = "x86-64"
    setup: list[str] = field(default_factory=list)
    unaffected_by: list[str] = field(default_factory=list)

    def values_on(self, axis: str) -> list[str]:
        if axis == "architecture":
            return self.architectures or ["none"]
        return [self.name if axis == "job" else getattr(self, axis)]

    def matches(self, pattern: str) -> bool:
        return any(fnmatchcase(value, pattern) for axis in AXES for value in self.values_on(axis))

    def is_affected_by(self, paths: Iterable[str]) -> bool:
        return any(not any(fnmatchcase(path, pattern) for pattern in self.unaffected_by) for path in paths)


def read_jobs(path: Path) -> list[Job]:
    try:
        declared = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        jobs = [Job(name, **fields) for name, fields in declared["jobs"].items()]
        for job in jobs:
            job.unaffected_by = [
                pattern for group in job.unaffected_by for pattern in declared["paths"][group]
            ]
    except KeyError as error:
        raise ValueError(f"{path} has no {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    return jobs


def select(jobs: list[Job], patterns: list[str]) -> list[Job]:
    for pattern in patterns:
        if not any(job.matches(pattern) for job in jobs):
            raise ValueError(
                f"no job matches {pattern!r}; the jobs are {', '.join(job.name for job in jobs)}"
            )
    return [job for job in jobs if not patterns or any(map(job.matches, patterns))]


def changed_paths(root: Path, base: str) -> list[str]:
    """Since the history left `base`, committed or not. A file that moved counts in both places."""

    def git(*arguments: str) -> list[str]:
        done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise ValueError(f"cannot compare with {base!r}: {done.stderr.strip()}")
        return done.stdout.split("\0")[:-1]

    changed = git("diff", "-z", "--name-only", "--no-renames", "--merge-base", "--end-of-options", base, "--")
    return changed + git("ls-files", "-z", "--others", "--exclude-standard")
