"""The runner of the build matrix, on jobs of its own and on the declared ones."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

JOBS = r"""
[paths]
prose = ["*.md"]
gpu = ["gpu/*"]

[jobs.host]
compiler = "g++"
unaffected_by = ["prose", "gpu"]
steps = [
  'printf "%s\n" direct_cache_hit preprocessed_cache_hit cache_miss cache_miss >$CCACHE_STATSLOG',
  'printf "# ninja log v5\n0\t61000\t1\tCMakeFiles/core.dir/slow.cpp.o\t1\n" >$BUILD/.ninja_log',
  'test ! -e $BUILD/stale && touch $BUILD/stale',
]

[jobs.device]
compiler = "g++"
toolkit = "cuda-13.0"
architectures = ["sm_80", "sm_90a", "gfx90a"]
unaffected_by = ["prose"]
steps = ['echo "$TARGETS $HIP_TARGETS"', "false | true", "echo unreachable"]
"""


def matrix(root, *arguments):
    command = [sys.executable, ROOT / "scripts/matrix", "--root", root, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def listed(root, *arguments):
    return json.loads(matrix(root, "--list", *arguments).stdout)


def git(root, *arguments):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments], cwd=root, check=True)


def checkout(root, declared):
    (root / "gpu").mkdir()
    for name, text in {"matrix.toml": declared, "host.cpp": "int x;", ".gitignore": "build"}.items():
        (root / name).write_text(text)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "base"]):
        git(root, *command)
    return root


@pytest.fixture
def root(tmp_path):
    return checkout(tmp_path, JOBS)


def test_a_failure_stops_its_job_alone_and_comes_first(root):
    done = matrix(root, "--markdown")
    assert done.returncode == 1
    assert done.stdout.splitlines()[2] == r"| device | false \| true |"
    assert "| g++ | 1/2 (50%) |" in done.stdout
    assert done.stdout.index("| cuda-13.0 | 0/1") < done.stdout.index("| none | 1/1")
    log = (root / "build/matrix/device.log").read_text()
    assert "80;90a gfx90a\n" in log
    assert "unreachable" not in log


def test_each_run_starts_clean_and_reports_its_costs(root):
    for done in (matrix(root, "host"), matrix(root, "host"), matrix(root, "host", "--report")):
        assert done.returncode == 0
        rows = [line.split() for line in done.stdout.splitlines()]
        assert rows[1][:2] + rows[1][-1:] == ["all", "1/1", "50%"]
        assert ["[core]/slow.cpp", "host", "1:01"] in rows


def test_each_kernel_counts_once(tmp_path):
    kernels = ("3gpu5entryIiEEvT_", "3gpu5entryIiEEvT_.cold", "7hip_gpuL5entryIiEEvT_", "3gpu6launchIiEEvT_")
    (tmp_path / "kernels.s").write_text("".join(f"_ZN6nybble{name}:\n" for name in kernels))
    steps = ["as kernels.s -o $BUILD/a.o", "ar q $BUILD/libnybble_internal.a $BUILD/a.o $BUILD/a.o"]
    done = matrix(checkout(tmp_path, f"[jobs.one]\ncompiler = 'g++'\nsteps = {steps}"))
    assert done.stdout.splitlines()[-1].split() == ["one", "2"]


def test_a_job_without_a_result_has_failed(root):
    done = matrix(root, "--report")
    assert done.returncode == 1
    assert "it left no result" in done.stdout


def test_any_axis_selects(root):
    assert listed(root, "g++") == listed(root) == ["host", "device"]
    assert listed(root, "sm_9*") == listed(root, "cuda-13.0") == ["device"]


def test_only_affected_jobs_run(root):
    (root / "a note.md").touch()
    assert listed(root, "--base", "HEAD") == []
    (root / "gpu/new.cu").touch()
    assert listed(root, "--base", "HEAD") == ["device"]
    git(root, "mv", "host.cpp", "gpu")
    git(root, "commit", "-qm", "move")
    assert listed(root, "--base", "HEAD~") == ["host", "device"]


@pytest.mark.parametrize(
    ("arguments", "declared", "cause"),
    [
        (["sm_75"], JOBS, "no job matches 'sm_75'"),
        (["--base", "nowhere"], JOBS, "cannot compare with 'nowhere'"),
        ([], JOBS.replace("prose = ", "docs = "), "has no 'prose'"),
        ([], JOBS.replace("toolkit", "toolchain"), "'toolchain'"),
    ],
    ids=["pattern", "base", "group", "key"],
)
def test_mistakes_are_named(tmp_path, arguments, declared, cause):
    done = matrix(checkout(tmp_path, declared), *arguments)
    assert done.returncode == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("path", "affected"),
    [
        ("docs/python.md", set()),
        ("python/nybble/nn.py", {"wheel", "wheel-aarch64", "macos", "sdist", "sycl", "windows"}),
        ("tests/python/test_command_windows.py", {"windows"}),
        ("src/gpu/platform/hip/runtime.cpp", {"hip", "wheel"}),
        ("src/gpu/platform/sycl/runtime.cpp", {"sycl"}),
        ("src/formats/elements.hpp", None),
        ("anything/new", None),
    ],
)
def test_the_declared_jobs_follow_their_sources(tmp_path, path, affected):
    root = checkout(tmp_path, (ROOT / "matrix.toml").read_text())
    (root / path).parent.mkdir(parents=True)
    (root / path).touch()
    assert set(listed(root, "--base", "HEAD")) == (set(listed(root)) if affected is None else affected)
