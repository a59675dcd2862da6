"""Writes integer layers in each dialect, without nybble, so that its readers have something to be held to."""

import dataclasses

import torch

from command_support import write_model

GPTQMODEL = {"quantizer": ["gptqmodel:2.0.0"]}


def words(fields, bits):
    """Packs the last axis into int32, from the lowest bits up."""
    stream = (fields[..., None] >> torch.arange(bits) & 1).flatten(-2)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % 32))
    return (stream.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1).to(torch.int32)


def interleaved(fields):
    return fields.unflatten(-1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(-2)


@dataclasses.dataclass
class Integers:
    """A random layer. Its `codes` [N, K] and `zeros` [N, G] are unsigned, and half its scales negative."""

    rows: int = 24
    cols: int = 256
    bits: int = 4
    group: int = 64  # -1 is a row.
    sym: bool = True
    act_order: bool = False
    dtype: torch.dtype = torch.float16

    def __post_init__(self):
        self.middle = 1 << self.bits - 1
        self.g_idx = torch.arange(self.cols) // (self.cols if self.group < 0 else self.group)
        shape = self.rows, int(self.g_idx[-1]) + 1
        if self.act_order:
            self.g_idx = self.g_idx[torch.randperm(self.cols)]
        self.codes = torch.randint(2 * self.middle, (self.rows, self.cols))
        self.zeros = torch.full(shape, self.middle) if self.sym else torch.randint(2 * self.middle, shape)
        if not self.sym:  # Under GPTQ v1, a borrow runs through these.
            self.zeros[:4, 0] = torch.tensor([0, 1, 0, 2 * self.middle - 1])
        self.scales = (torch.randn(shape) * 0.05 / self.middle).to(self.dtype)

    def values(self):
        return (self.codes - self.zeros[:, self.g_idx]) * self.scales.float()[:, self.g_idx]

    def gptq(self, version=1):
        ones = words(torch.ones(32, dtype=torch.int64), self.bits)[0]
        return {
            "qweight": words(self.codes, self.bits).T,
            "qzeros": words(self.zeros.T, self.bits) - (ones if version == 1 else 0),
            "scales": self.scales.T,
            "g_idx": self.g_idx.int(),
        }

    def awq(self):
        return {
            "qweight": words(interleaved(self.codes.T), self.bits),
            "qzeros": words(interleaved(self.zeros.T), self.bits),
            "scales": self.scales.T,
        }

    def compressed(self, packed=True):
        if packed:
            parts = {
                "weight_packed": words(self.codes, self.bits),
                "weight_shape": torch.tensor(self.codes.shape),
            }
            zeros = words(self.zeros.T, self.bits).T
        else:
            parts = {"weight": (self.codes - self.middle).to(torch.int8)}
            zeros = (self.zeros - self.middle).to(torch.int8)
        parts["weight_scale"] = self.scales
        parts |= {} if self.sym else {"weight_zero_point": zeros}
        return parts | ({"weight_g_idx": self.g_idx.int()} if self.act_order else {})

    def gptq_config(self, **changes):
        config = {"bits": self.bits, "group_size": self.group, "sym": self.sym, "desc_act": self.act_order}
        return config | {"quant_method": "gptq", "meta": GPTQMODEL} | changes

    def awq_config(self, **changes):
        config = {"bits": self.bits, "group_size": self.group, "zero_point": not self.sym, "version": "gemm"}
        return config | {"quant_method": "awq"} | changes

    def config_group(self, inputs=None, **changes):
        weights = {"type": "int", "num_bits": self.bits, "symmetric": self.sym}
        weights |= (
            {"strategy": "channel"} if self.group < 0 else {"strategy": "group", "group_size": self.group}
        )
        weights["actorder"] = "group" if self.act_order else None
        return {"targets": ["Linear"], "weights": weights | changes, "input_activations": inputs}

    def compressed_config(self, inputs=None, **changes):
        groups = {"group_0": self.config_group(inputs, **changes)}
        return {"quant_method": "compressed-tensors", "config_groups": groups}

    def stored(self, dialect):
        """The tensors and the quantization config."""
        if dialect == "awq":
            return self.awq(), self.awq_config()
        if dialect in ("gptq", "gptq_v2"):
            return self.gptq(1 if dialect == "gptq" else 2), self.gptq_config(checkpoint_format=dialect)
        return self.compressed(dialect == "pack-quantized"), self.compressed_config() | {"format": dialect}


def under(module, parts):
    return {f"{module}.{name}": part.contiguous().clone() for name, part in parts.items()}


def write_layer(folder, parts, config):
    """A model whose one layer is `a`."""
    return write_model(folder, under("a", parts), {"quantization_config": config})
