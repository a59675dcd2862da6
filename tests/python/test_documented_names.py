"""Every name that the manual shows, or that a release's showed, exists and takes the same arguments."""

import functools
import inspect
import re
from pathlib import Path

import pytest

import nybble

pytest.importorskip("peft")

ROOT = Path(__file__).parents[2]
OPTIONS = "block_size, scale_rule, global_scale, global_scale_divides, double_quant, scale_layout, out"

# This list only grows.
RELEASED = f"""
quantize(x, format, *, {OPTIONS})
silu_mul_quantize(gate, up, format, *, {OPTIONS})
dequantize(q, dtype, *, out)
pack(q)
unpack(w)
linear(x, w, bias, *, out, out_dtype)
grouped_linear(x, w, offsets, bias, *, out, out_dtype)
gemm(a, b, *, scale_a, scale_b, split_k, out, out_dtype)
load(path)
QuantizedTensor(*, format, shape, codes, scales, global_scale, global_scale_divides, block_size, scale_layout)
QuantizedTensor(*, nested_scales, nested_offset, code_book)
QuantizedTensor.to(self, device)
PackedWeight.to(self, device)
nn.Linear(in_features, out_features, bias, device, dtype, *, format)
nn.Linear.from_weight(weight, bias, *, dtype)
nn.GroupedLinear(num_experts, in_features, out_features, bias, device, dtype, *, format)
nn.GroupedLinear.from_weight(weight, bias, *, dtype)
from_pretrained(name_or_folder, *, model_class)
NybbleConfig(format, *, skip)
quantize_model(model, format, *, skip)
footprint(model)
merge_lora(model, *, requantize)
distributed.ColumnParallelLinear(weight, bias, *, group, gather_output, device)
distributed.RowParallelLinear(weight, bias, *, group, split_input, device)
compat.bitsandbytes.quantize_4bit(A, absmax, out, blocksize, compress_statistics, quant_type, quant_storage)
compat.bitsandbytes.dequantize_4bit(A, quant_state, absmax, out, blocksize, quant_type)
compat.bitsandbytes.quantize_blockwise(A, code, absmax, out, blocksize, nested)
compat.bitsandbytes.dequantize_blockwise(A, quant_state, absmax, code, out, blocksize, nested)
compat.bitsandbytes.matmul_4bit(A, B, quant_state, out, bias)
compat.bitsandbytes.QuantState.as_dict(self, packed)
compat.bitsandbytes.Linear4bit(input_features, output_features, bias, compute_dtype, compress_statistics)
compat.bitsandbytes.Linear4bit(*, quant_type, quant_storage, device)
compat.fbgemm.scaled_fp4_quant(input, input_global_scale)
compat.fbgemm.f4f4bf16(XQ, WQ, x_scale, w_scale, global_scale, use_mx)
""".strip().splitlines()

# The tables of the Python page give a signature as a row's first cell.
SIGNATURES = re.findall(r"^\| `([\w.]+\([\w, *.]*\))`", (ROOT / "docs/python.md").read_text(), re.MULTILINE)

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
NAMES = {
    name for page in PAGES for name in re.findall(r"(?<![\w./])nybble\.(\w+(?:\.\w+)*)", page.read_text())
}
# A C++ header, a library's file, and an entry of a checkpoint's metadata.
NOT_PYTHON = {"hpp", "so", "transposed"}


def find(name):
    return functools.reduce(getattr, name.split("."), nybble)


@pytest.mark.parametrize("name", sorted(NAMES - NOT_PYTHON))
def test_a_name_in_the_manual_exists(name):
    assert find(name) is not None


@pytest.mark.parametrize("signature", sorted({*RELEASED, *SIGNATURES}))
def test_a_signature_holds(signature):
    name, arguments = signature.removesuffix(")").split("(")
    positional, keywords = (re.findall(r"\w+", part) for part in arguments.partition("*")[::2])
    parameters = inspect.signature(find(name)).parameters
    assert list(parameters)[: len(positional)] == positional
    assert all(parameters[each].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD for each in positional)
    assert set(keywords) <= parameters.keys()


def test_the_python_pages_first_examples_run():
    """Those before LoRA, which needs a model."""
    page = (ROOT / "docs/python.md").read_text().partition("## LoRA")[0]
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["left"].shape == (512, 512)
    assert names["other"](names["x"]).equal(names["y"])
