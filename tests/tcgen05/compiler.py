"""What the scripts in this folder share. Each takes the path of nvcc and a target, such as sm_100a."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NVCC, TARGET = sys.argv[1:]
SKIPPED = 77

PREAMBLE = """#include <nybble/device/tcgen05.hpp>
using namespace nybble::experimental::tcgen05;
using enum Type;
"""


def nvcc(source, name, *flags):
    """Compiles `source` as a file called `name`. The output, if asked for, is the result's stdout."""
    if not shutil.which(NVCC) or f"'{TARGET}'" not in subprocess.check_output([NVCC, "--help"], text=True):
        print(f"skipped: no nvcc that knows {TARGET}")
        sys.exit(SKIPPED)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(source)
        command = [NVCC, "-std=c++20", f"-I{ROOT / 'include'}", *flags, name]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def build(source, name, *flags):
    result = nvcc(source, name, "-Werror=all-warnings", *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout
