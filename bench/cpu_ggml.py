"""ggml's multiply, through the libraries that `pip install llama-cpp-python` builds for the machine."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor

F32 = 0
TYPES = {"q4_0": 2, "q4_K": 12, "iq4_nl": 20, "mxfp4": 39, "nvfp4": 40}
DISCARD_LOG = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)
# ggml configures AMX once for each thread, and faults after PyTorch has reset it. So it gets its own threads.
AMX_THREAD = ThreadPoolExecutor(1)


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# The result's type, then the arguments'.
SIGNATURES = {
    "init": (c_void_p, InitParams),
    "log_set": (None, c_void_p, c_void_p),
    "row_size": (c_size_t, c_int, c_int64),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


def installed_folder() -> Path | None:
    spec = importlib.util.find_spec("llama_cpp")
    return Path(spec.origin).parent / "lib" if spec and spec.origin else None


class Library:
    """Has `ggml_name` as `name`."""

    def __init__(self, folder: Path, threads: int) -> None:
        ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        for name, (result, *arguments) in SIGNATURES.items():
            setattr(self, name, ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", library)))
        self.log_set(DISCARD_LOG, None)
        self.backend = self.backend_cpu_init()
        self.backend_cpu_set_n_threads(self.backend, threads)

    def context(self) -> int:
        return self.init(InitParams(1 << 20, None, no_alloc=True))

    def buffer_types(self) -> list[int]:
        """In the order that llama.cpp tries them: those that repack a weight, then the plain one."""
        address = self.backend_reg_get_proc_address(
            self.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
        )
        extra = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(
            self.backend_get_device(self.backend)
        )
        return [*iter(iter(extra).__next__, None), self.backend_cpu_buffer_type()]

    def encode(self, rows: Tensor, type_name: str) -> Tensor:
        values = rows.float()
        codes = torch.empty(len(rows), self.row_size(TYPES[type_name], rows.shape[1]), dtype=torch.uint8)
        self.quantize_chunk(TYPES[type_name], values.data_ptr(), codes.data_ptr(), 0, *rows.shape, None)
        return codes


class Weight:
    def __init__(self, ggml: Library, type_name: str, codes: Tensor, cols: int) -> None:
        self.ggml, self.rows = ggml, len(codes)
        for buffer_type in ggml.buffer_types():
            context = ggml.context()
            self.tensor = ggml.new_tensor_2d(context, TYPES[type_name], cols, self.rows)
            buffer = ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
            product = ggml.mul_mat(context, self.tensor, ggml.new_tensor_2d(context, F32, cols, 512))
            if ggml.backend_supports_op(ggml.backend, product):
                break
            ggml.backend_buffer_free(buffer)
        self.layout = ggml.backend_buft_name(buffer_type).decode()
        ggml.backend_tensor_set(self.tensor, codes.data_ptr(), 0, codes.nbytes)


def prepare(weights: list[Weight], x: Tensor) -> tuple[list[Callable[[], object]], Tensor]:
    """A call for each copy of a weight, and the product that the first gives."""
    ggml, context, values = weights[0].ggml, weights[0].ggml.context(), x.float()
    activations = ggml.new_tensor_2d(context, F32, x.shape[1], len(x))
    products = [ggml.mul_mat(context, weight.tensor, activations) for weight in weights]
    ggml.backend_alloc_ctx_tensors_from_buft(context, ggml.backend_cpu_buffer_type())
    ggml.backend_tensor_set(activations, values.data_ptr(), 0, values.nbytes)

    def call_for(product: int) -> Callable[[], object]:
        graph = ggml.new_graph(ggml.context())
        ggml.build_forward_expand(graph, product)
        call = functools.partial(ggml.backend_graph_compute, ggml.backend, graph)
        return (lambda: AMX_THREAD.submit(call).result()) if weights[0].layout == "AMX" else call

    calls = [call_for(product) for product in products]
    calls[0]()
    y = torch.empty(len(x), weights[0].rows)
    ggml.backend_tensor_get(products[0], y.data_ptr(), 0, y.nbytes)
    return calls, y
