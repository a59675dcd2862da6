"""What the tests of the `nybble` command share."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import nybble

IS_WINDOWS = sys.platform == "win32"


def not_on_windows(lacking):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {lacking}")


def command():
    beside_python = shutil.which("nybble", path=Path(sys.executable).parent)
    found = os.environ.get("NYBBLE_COMMAND") or beside_python or shutil.which("nybble")
    if not found:
        pytest.skip("the nybble command is not installed, and NYBBLE_COMMAND is not set")
    return found


def run(*arguments, status=0, **options):
    result = subprocess.run(
        [command(), *map(str, arguments)], capture_output=True, encoding="utf-8", **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def report(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout)


def quantize(source, destination, format="nvfp4", *options):
    return report("quantize", source, destination, "--format", format, "--device", "cpu", *options)


def assert_refused(arguments, *words, status=1, **options):
    message = run(*arguments, status=status, **options).stderr
    for word in words:
        assert word in message


def weight(*shape, scale=0.05):
    return (torch.randn(*shape) * scale).bfloat16()


def block(prefix="model.layers.0."):
    """The tensors of a small decoder block. Their ranges differ, as they must to test a shared scale."""
    names = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    return {f"{prefix}{name}.weight": weight(64, 128, scale=0.02 * (i + 1)) for i, name in enumerate(names)}


def peak_memory(*arguments):
    """The command's largest resident size in bytes. Its own accounting would start from this process's."""
    if IS_WINDOWS:
        pytest.skip("Windows has no /proc")
    with subprocess.Popen([command(), *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        peak = 0
        while process.poll() is None:
            with open(f"/proc/{process.pid}/status") as status:
                peak = max(
                    [peak] + [int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM")]
                )
            time.sleep(0.005)
    assert process.returncode == 0
    return peak


@contextlib.contextmanager
def paused(process):
    if IS_WINDOWS:
        ctypes.windll.ntdll.NtSuspendProcess(ctypes.c_void_p(process._handle))
    else:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        if IS_WINDOWS:
            ctypes.windll.ntdll.NtResumeProcess(ctypes.c_void_p(process._handle))
        else:
            process.send_signal(signal.SIGCONT)


def wait_for_weights(process, destination):
    """Until the command has begun to write them, in its hidden folder."""
    while process.poll() is None and not list(
        destination.parent.glob(f".{destination.name}*/*/*.safetensors")
    ):
        time.sleep(0.001)


def link(path, target):
    """Windows lets only some users make a symbolic link, and Wine only pretends to."""
    with contextlib.suppress(*[OSError] if IS_WINDOWS else []):
        path.symlink_to(target)
    if not path.is_symlink():
        pytest.skip("symbolic links cannot be made here")


def write_model(folder, tensors, config=None, *, shards=1):
    """With several shards, neighbouring tensors go to different ones."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def arguments(source, destination, *more):
    return ["quantize", source, destination, "--format", "nf4", "--device", "cpu", *more]


def write_layers(folder, names, shape=(1, 64)):
    size = shape[0] * shape[1] * 2
    fields = {"dtype": "BF16", "shape": shape}
    header = {name: fields | {"data_offsets": [i * size, (i + 1) * size]} for i, name in enumerate(names)}
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(safetensors_bytes(header, bytes(size * len(names))))
    return folder


def write_zeros(folder, layers, rows):
    """A large model in a sparse file, which costs no time to write."""
    size = rows * 4096 * 2
    fields = {"dtype": "BF16", "shape": [rows, 4096]}
    header = {f"{i}.weight": fields | {"data_offsets": [i * size, (i + 1) * size]} for i in range(layers)}
    folder.mkdir()
    with open(folder / "model.safetensors", "wb") as file:
        # In Wine, `truncate` would write every byte.
        file.seek(file.write(safetensors_bytes(header, b"")) + layers * size - 1)
        file.write(b"\0")
    return folder


def safetensors_bytes(header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def stored(folder):
    """The tensors as the files hold them, read by the safetensors library."""
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_bytes())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def quantized_layers(folder):
    return {name: q for name, q in nybble.load(folder).items() if isinstance(q, nybble.QuantizedTensor)}


def relative_error(values, original):
    return ((values.double() - original.double()).norm() / original.double().norm()).item()


def add_files(folder, files):
    """`files` maps names to text or to values for JSON. In a plain list, each name is its own JSON."""
    for name, value in files.items() if isinstance(files, dict) else ((n, json.dumps(n)) for n in files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes((value if isinstance(value, str) else json.dumps(value)).encode())


def file_names(folder):
    return {path.as_posix() for path in contents(folder)}
