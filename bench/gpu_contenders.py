"""The multiplies that are timed, behind one interface. A peer's package is imported when it is first used."""

import copy
import ctypes
import dataclasses
import functools
import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import nybble
from nybble import _testing


@dataclasses.dataclass
class Batch:
    x: Tensor
    offsets: Tensor | None = None  # The cumulative ends of the experts' rows.


Multiply = Callable[[Any], Tensor | None]


class Contender:
    """A weight, in the form that one library wants.

    Attributes:
        weight: What `bind`'s result takes.
        nbytes: Of the weight.
    """

    weight: Any
    nbytes: int
    compiles_on_first_call = False

    def bind(self, batch: Batch) -> list[Multiply]:
        """Ways to multiply `batch`, of which the fastest counts. None if the library is not meant for it."""
        raise NotImplementedError

    def decoded(self) -> Tensor | None:
        """The 16-bit matrix that the weight stands for, to check outputs with."""
        raise NotImplementedError

    def clone_weight(self) -> Any:
        return copy.deepcopy(self.weight)


class Cublas(Contender):
    def __init__(self, dense: Tensor) -> None:
        self.weight, self.nbytes = dense, dense.nbytes

    def bind(self, batch: Batch) -> list[Multiply]:
        return [functools.partial(torch.nn.functional.linear, batch.x)]

    def decoded(self) -> Tensor:
        return self.weight


class Nybble(Contender):
    def __init__(self, weight: nybble.PackedWeight, activations: str | None = None, **overrides: Any) -> None:
        self.activations = activations
        self.weight, self.nbytes, self.overrides = weight, weight.nbytes, overrides

    def bind(self, batch: Batch) -> list[Multiply]:
        def multiply(w: nybble.PackedWeight) -> Tensor:
            with _testing.overrides(**self.overrides):
                if batch.offsets is None:
                    return nybble.linear(batch.x, w, activations=self.activations)
                return nybble.grouped_linear(batch.x, w, batch.offsets, activations=self.activations)

        return [multiply]

    def decoded(self) -> Tensor:
        return nybble.dequantize(self.weight, torch.bfloat16)


class CublasGemm(Contender):
    """`b` is a plain [K, N] matrix, whose layout copies keep."""

    def __init__(self, b: Tensor) -> None:
        self.weight, self.nbytes = b, b.nbytes

    def bind(self, batch: Batch) -> list[Multiply]:
        return [functools.partial(torch.mm, batch.x)]

    def decoded(self) -> Tensor:
        return self.weight.half().T


class NybbleGemm(CublasGemm):
    def __init__(self, b: Tensor, split_k: int) -> None:
        super().__init__(b)
        self.split_k = split_k

    def bind(self, batch: Batch) -> list[Multiply]:
        return [functools.partial(nybble.gemm, batch.x, split_k=self.split_k)]


@functools.cache
def read_floor() -> Callable[..., int]:
    source = Path(__file__).with_name("gpu_floor.cu")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/floor.so"
        subprocess.run(
            ["nvcc", "-arch=native", "-shared", "-Xcompiler=-fPIC", source, "-o", library], check=True
        )
        function = ctypes.CDLL(library).read_floor
    function.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int, ctypes.c_void_p]
    return function


class ReadFloor(Contender):
    """Reads as many bytes as an nvfp4 weight has."""

    def __init__(self, dense: Tensor, overlap: bool) -> None:
        self.nbytes = dense.numel() * 9 // 16
        self.weight = torch.randint(256, (self.nbytes,), dtype=torch.uint8, device=dense.device)
        self.overlap = overlap and torch.cuda.get_device_capability() >= (9, 0)
        self.launch = read_floor()

    def bind(self, batch: Batch) -> list[Multiply]:
        def read(blocks: int, data: Tensor) -> None:
            stream = torch.cuda.current_stream().cuda_stream
            if status := self.launch(data.data_ptr(), data.nbytes, blocks, self.overlap, stream):
                raise RuntimeError(f"CUDA error {status}")

        multiprocessors = torch.cuda.get_device_properties().multi_processor_count
        return [functools.partial(read, multiprocessors * each) for each in (1, 2, 4) if len(batch.x) <= 16]

    def decoded(self) -> None:
        return None


class Humming(Contender):
    """With its own heuristics, on nybble's codes and scales. Experts try both of its layouts."""

    compiles_on_first_call = True

    @staticmethod
    def takes(q: nybble.QuantizedTensor, activations: str | None) -> bool:
        if q.format in ("nvfp4", "int8"):
            return (q.format, activations) in (("nvfp4", None), ("int8", "int8"))
        return q.format in ("mxfp4", "fp8", "int4") and q.group_index is None

    def __init__(self, q: nybble.QuantizedTensor, activations: str | None) -> None:
        from humming.layer import HummingLayer

        *experts, n, k = q.shape
        tensors = {"weight": q.codes.view(torch.int32), "weight_scale": q.scales}
        config: dict[str, Any] = {"dtype": "float4e2m1"}
        if q.format == "nvfp4":
            config |= {"group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
            tensors["weight_scale_2"] = q.global_scale.expand(experts or [1])
        elif q.format == "mxfp4":
            config |= {"group_size": 32, "scale_dtype": "float8e8m0"}
            tensors["weight_scale"] = q.scales.view(torch.float8_e8m0fnu)
        elif q.format == "int4":
            config = {"dtype": "uint4", "group_size": k // q.scales.shape[-1]}
            if q.zero_points is not None:  # It wants eight rows' in a word.
                pairs = q.zero_points[..., 0::2, :] | q.zero_points[..., 1::2, :] << 4
                tensors["zero_point"] = pairs.mT.contiguous().view(torch.int32).mT
                config["has_zero_point"] = True
        elif q.format == "int8":
            config = {"dtype": "uint8"}
            tensors["weight"] = (q.codes.view(torch.uint8) ^ 128).view(torch.int32)
        else:
            config = {"dtype": "float8e4m3"}
        layer = HummingLayer(
            shape_n=n,
            shape_k=k,
            weight_config=config,
            input_config={"dtype": {"fp8": "float8e4m3", "int8": "int8"}[activations]} if activations else {},
            num_experts=experts[0] if experts else None,
            pad_n_to_multiple=256,  # As vLLM pads.
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
        )
        for name, tensor in tensors.items():
            setattr(layer, name, torch.nn.Parameter(tensor.contiguous().clone(), requires_grad=False))
        layer.transform()
        self.q, self.layer, self.nbytes = q, layer, q.nbytes
        self.weight = {name: parameter.data for name, parameter in layer.named_parameters()}

    def bind(self, batch: Batch) -> list[Multiply]:
        layouts = ["dense"] if batch.offsets is None else ["grouped_contiguous", "indexed"]
        return [self._bind(batch, layout) for layout in layouts]

    def _bind(self, batch: Batch, layout: str) -> Multiply:
        from humming.forward import humming_forward
        from humming.testing.data import generate_moe_tensors
        from humming.tune import get_heuristics_config

        config = self.layer.humming_config
        # Given the row count, it compiles one kernel instead of one for every range of counts.
        tuning = get_heuristics_config(config, shape_m=len(batch.x), gemm_type=layout)
        options = {"compute_config": json.dumps({"gemm_type": layout}), "tuning_config": json.dumps(tuning)}
        if batch.offsets is not None:
            rows = torch.arange(len(batch.x), device=batch.x.device)
            experts = torch.bucketize(rows, batch.offsets.long(), right=True).int()[:, None]
            routing = generate_moe_tensors(experts, len(batch.offsets), layout, tuning["block_shape"][0])
            names = ("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded")
            options |= dict(zip(names, routing[1:], strict=True))
        return lambda weight: humming_forward(config, batch.x, locks=self.layer.locks, **weight, **options)

    def decoded(self) -> Tensor:
        return nybble.dequantize(self.q, torch.bfloat16)

    def clone_weight(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.weight.items()}


class Bitsandbytes(Contender):
    def __init__(self, dense: Tensor) -> None:
        import bitsandbytes

        self.library = bitsandbytes
        self.weight = codes, state = bitsandbytes.functional.quantize_4bit(
            dense, blocksize=64, quant_type="nf4"
        )
        self.nbytes = codes.nbytes + state.absmax.nbytes

    def bind(self, batch: Batch) -> list[Multiply]:
        return [lambda weight: self.library.matmul_4bit(batch.x, *weight)]

    def decoded(self) -> Tensor:
        return self.library.functional.dequantize_4bit(*self.weight)

    def clone_weight(self) -> tuple[Tensor, Any]:
        codes, state = self.weight
        state = copy.copy(state)
        state.absmax = state.absmax.clone()
        return codes.clone(), state


class TorchInt4(Contender):
    """`_weight_int4pack_mm`, a kernel for small batches: value = (code - 8) * scale + zero."""

    GROUP = 64

    def __init__(self, dense: Tensor) -> None:
        n, k = dense.shape
        groups = dense.view(n, -1, self.GROUP)
        self.scales = groups.abs().amax(-1, keepdim=True) / 7
        self.codes = (groups / self.scales + 8).round().clamp(0, 15).to(torch.uint8).view(n, k)
        packed = torch._convert_weight_to_int4pack(self.codes[:, ::2] << 4 | self.codes[:, 1::2], 8)
        scales_and_zeros = torch.cat([self.scales, torch.zeros_like(self.scales)], -1).transpose(0, 1)
        self.weight = packed, scales_and_zeros.contiguous()
        self.nbytes = packed.nbytes + scales_and_zeros.nbytes

    def bind(self, batch: Batch) -> list[Multiply]:
        if len(batch.x) > 16:
            return []
        return [lambda weight: torch._weight_int4pack_mm(batch.x, weight[0], self.GROUP, weight[1])]

    def decoded(self) -> Tensor:
        return ((self.codes.view(len(self.codes), -1, self.GROUP).bfloat16() - 8) * self.scales).flatten(1)
