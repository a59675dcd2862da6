"""The FP8 and FP4 dialects that nybble reads but does not write. Each layer is laid out here, by hand."""

import json

import pytest
import torch
from safetensors.torch import save_file

import nybble
from command_support import config_of, report, run, stored, write_model
from integer_support import interleaved, under, words, write_layer
from support import assert_near, logits, tiny_llama
from test_layer_faults import E4M3, assert_nothing_takes, codes, marker

E8M0 = torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def spread(scales, rows, cols, shape):
    return torch.kron(scales.float(), torch.ones(rows, cols))[: shape[0], : shape[1]]


def exponents(*shape):
    return torch.randint(118, 123, shape, dtype=torch.uint8)


def nibbles(rows, cols, high_first=False):
    """The bytes, and the values of their codes."""
    fields = torch.randint(16, (rows, cols), dtype=torch.uint8)
    low, high = fields[:, int(high_first) :: 2], fields[:, 1 - high_first :: 2]
    return low | high << 4, E2M1[fields.long()]


def swizzled(scales):
    rows, cols = scales.shape
    result = torch.zeros(-(-rows // 128) * 128, -(-cols // 4) * 4, dtype=torch.uint8)
    r, c = torch.arange(rows)[:, None], torch.arange(cols)
    tile = r // 128 * (result.shape[1] // 4) + c // 4
    result.view(-1)[tile * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4] = scales.view(torch.uint8)
    return result.view(scales.dtype)


def quark(weight, inputs=None, **changes):
    exported = {"weight_format": "real_quantized", "pack_method": "reorder"}
    kind = {"weight": weight, "input_tensors": inputs, "bias": None}
    return {"quant_method": "quark", "global_quant_config": kind, "export": exported} | changes


def in_groups(dtype, size, **more):
    return {"dtype": dtype, "qscheme": "per_group", "ch_axis": -1, "group_size": size} | more


FP8_TENSOR = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
V4 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}

# Each returns a layer's tensors, its values and the quantization config.


def minimax(n, k):
    q, s = codes(n, k), exponents(n, k // 32)
    config = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "activation_scheme": "dynamic"}
    return {"weight": q, "weight_scale_inv": s}, q.float() * spread(s.view(E8M0), 1, 32, (n, k)), config


def fbgemm(n, k):
    q, s = codes(n, k), torch.rand(n, 1) / 20
    parts = {"weight": q, "weight_scale": s, "input_scale_ub": torch.tensor([1200.0])}
    return parts, q.float() * s, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}


def v4_fp8(n, k):
    q, s = codes(n, k), exponents(-(-n // 128), -(-k // 128)).view(E8M0)
    return {"weight": q, "scale": s}, q.float() * spread(s, 128, 128, (n, k)), V4


def v4_fp4(n, k, dtype=torch.int8):
    (q, values), s = nibbles(n, k), exponents(n, k // 32).view(E8M0)
    return {"weight": q.view(dtype), "scale": s}, values * spread(s, 1, 32, (n, k)), V4


def quark_fp8(n, k):
    q, s = codes(n, k), torch.tensor(0.03).bfloat16()
    parts = {"weight": q, "weight_scale": s, "input_scale": s}
    return parts, q.float() * s.float(), quark(FP8_TENSOR, FP8_TENSOR)


def quark_fp8_rows(n, k):
    q, s = codes(n, k), torch.rand(n) / 20
    config = quark({"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0})
    return {"weight": q, "weight_scale": s}, q.float() * s[:, None], config


def quark_fp8_blocks(n, k):
    q, s = codes(n, k), torch.rand(n // 32, k // 32) / 20
    config = quark({"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [32, 32]})
    return {"weight": q, "weight_scale": s}, q.float() * spread(s, 32, 32, (n, k)), config


def quark_mxfp4(n, k):
    (q, values), s = nibbles(n, k), exponents(n, k // 32)
    config = quark(in_groups("fp4", 32, scale_format="e8m0"))
    return {"weight": q, "weight_scale": s}, values * spread(s.view(E8M0), 1, 32, (n, k)), config


def quark_nvfp4(n, k):
    (q, values), s, g = nibbles(n, k), codes(n, k // 16).float().abs().to(E4M3), torch.tensor(1 / 64)
    stages = [in_groups("fp4", 16, is_dynamic=True), FP8_TENSOR | {"is_scale_quant": True}]
    parts = {"weight": q, "weight_scale": s, "weight_scale_2": g.bfloat16(), "input_scale_2": g}
    return parts, values * spread(s, 1, 16, (n, k)) * g, quark(stages, stages)


def quark_int8(n, k):
    q, s, z = torch.randint(-128, 128, (n, k), dtype=torch.int8), torch.tensor(0.001), torch.tensor(3).char()
    config = quark({"dtype": "int8", "qscheme": "per_tensor", "symmetric": False})
    return {"weight": q, "weight_scale": s, "weight_zero_point": z}, (q.float() - 3) * s, config


def quark_int4(n, k, signed=True):
    q, s = torch.randint(16, (k, n)) - 8 * signed, torch.rand(k // 32, n).bfloat16() / 100
    z = torch.randint(1 if signed else 16, s.shape)
    packed = {name: words(interleaved(x & 15), 4) for name, x in (("weight", q), ("weight_zero_point", z))}
    values = (q - z.repeat_interleave(32, 0)) * s.float().repeat_interleave(32, 0)
    config = quark(in_groups("int4" if signed else "uint4", 32, symmetric=signed))
    return packed | {"weight_scale": s}, values.T, config


def comfy_nvfp4(n, k):
    (q, values), s = nibbles(n, k, high_first=True), codes(n, k // 16).float().abs().to(E4M3)
    parts = {"weight": q, "weight_scale": swizzled(s), "weight_scale_2": torch.tensor(1 / 64)}
    return parts | {"comfy_quant": marker(format="nvfp4")}, values * spread(s, 1, 16, (n, k)) / 64, None


def comfy_mxfp8(n, k):
    q, s = codes(n, k), exponents(n, k // 32)
    parts = {"weight": q, "weight_scale": swizzled(s), "comfy_quant": marker(format="mxfp8", group_size=32)}
    return parts, q.float() * spread(s.view(E8M0), 1, 32, (n, k)), None


def comfy_int8(n, k):
    q, s = torch.randint(-127, 128, (n, k), dtype=torch.int8), torch.rand(n, 1) / 1000
    return {"weight": q, "weight_scale": s, "comfy_quant": marker(format="int8_tensorwise")}, q * s, None


LAYOUTS = {
    "mxfp8": minimax,
    "fbgemm_fp8": fbgemm,
    "deepseek fp8": v4_fp8,
    "deepseek mxfp4": v4_fp4,
    "deepseek mxfp4 in its own type": lambda n, k: v4_fp4(n, k, torch.float4_e2m1fn_x2),
    "quark fp8": quark_fp8,
    "quark fp8 rows": quark_fp8_rows,
    "quark fp8 blocks": quark_fp8_blocks,
    "quark mxfp4": quark_mxfp4,
    "quark nvfp4": quark_nvfp4,
    "quark int8": quark_int8,
    "quark int4": quark_int4,
    "quark uint4": lambda n, k: quark_int4(n, k, signed=False),
    "comfyui nvfp4": comfy_nvfp4,
    "comfyui mxfp8": comfy_mxfp8,
    "comfyui int8": comfy_int8,
}


def decoded(path, name="a.weight", **options):
    return nybble.dequantize(nybble.load(path, **options)[name], torch.float32)


@pytest.mark.parametrize("shape", [(256, 256), (160, 96)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layer_is_read_and_converted_exactly(tmp_path, layout, shape):
    parts, values, config = LAYOUTS[layout](*shape)
    folder = write_layer(tmp_path / "model", parts, config)
    assert torch.equal(decoded(folder), values)
    assert torch.equal(decoded(folder, mmap=True), values)
    assert nybble.load(folder).keys() <= {"a.weight", "a.input_scale"}
    assert report("inspect", folder)["layers"][0]["dialect"] == layout.split()[0]
    run("convert", folder, tmp_path / "other", "--to", "compressed-tensors")
    assert torch.equal(decoded(tmp_path / "other"), values)
    run("convert", folder, tmp_path / "dense", "--to", "bfloat16")
    assert stored(tmp_path / "dense").keys() == {"a.weight"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scales_that_are_absent_or_misshapen_are_refused(tmp_path, layout):
    parts, _, config = LAYOUTS[layout](256, 256)
    name = next(name for name in ("weight_scale", "weight_scale_inv", "scale") if name in parts)
    scales = parts.pop(name)
    assert_nothing_takes(write_layer(tmp_path / "absent", parts, config), "a.weight")
    parts[name] = torch.ones(3, 5 * scales.element_size(), dtype=torch.uint8).view(scales.dtype)
    assert_nothing_takes(write_layer(tmp_path / "misshapen", parts, config), f"a.{name}")


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if not name.startswith("comfyui")])
def test_a_model_runs_packed(tmp_path, layout):
    original = tiny_llama()
    original.save_pretrained(tmp_path / "source")
    tensors = stored(tmp_path / "source")
    for name, weight in original.named_parameters():
        if "_proj" in name:
            parts, values, config = LAYOUTS[layout](*weight.shape)
            weight.data = values
            tensors |= under(name.removesuffix(".weight"), parts)
    fields = config_of(tmp_path / "source") | {"quantization_config": config}
    model = nybble.from_pretrained(write_model(tmp_path / "model", tensors, fields))
    assert len(nybble.footprint(model).packed) == 14
    assert_near(logits(model), logits(original))


@pytest.mark.parametrize("width", [32, 64])
def test_fbgemms_experts_are_transposed(tmp_path, width):
    q, s = codes(3, 32, width), torch.rand(3, width)
    scales = {"gate_up_proj": s[:, None], "down_proj": s[..., None]}
    parts = {"experts." + name + end: x for name in scales for end, x in (("", q), ("_scale", scales[name]))}
    folder = write_layer(tmp_path / "model", parts, {"quant_method": "fbgemm_fp8"})
    run("convert", folder, tmp_path / "other", "--to", "compressed-tensors")
    for name in scales:
        for each in (folder, tmp_path / "other"):
            assert torch.equal(decoded(each, f"a.experts.{name}"), q.float().mT * s[..., None])
    q.view(torch.uint8)[2, 5, 7] = 0x7F
    assert_nothing_takes(write_layer(tmp_path / "nan", parts, {"quant_method": "fbgemm_fp8"}), "NaN")


def test_v4_gives_the_logits_of_transformers_own_decoding(tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "q_lora_rank": 64, "o_lora_rank": 32}
    heads = {
        "num_attention_heads": 4,
        "head_dim": 64,
        "index_n_heads": 2,
        "index_head_dim": 64,
        "o_groups": 2,
    }
    counts = {"vocab_size": 256, "num_hidden_layers": 2, "n_routed_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model("deepseek_v4", **sizes, **heads, **counts)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    tensors = stored(tmp_path / "source")
    for name, weight in list(tensors.items()):
        module = name.removesuffix(".weight")
        if module.endswith(("w1", "w2", "w3", "wq_a", "wq_b", "wo_b", "attn.wkv")):
            tensors |= under(module, (v4_fp4 if ".experts." in name else v4_fp8)(*weight.shape)[0])
    fields = config_of(tmp_path / "source") | {"quantization_config": V4 | {"dequantize": True}}
    folder = write_model(tmp_path / "model", tensors, fields)
    ours = nybble.from_pretrained(folder, dtype=torch.float32)
    assert len(nybble.footprint(ours).packed) == 18
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert not nybble.footprint(theirs).packed
    assert_near(logits(ours), logits(theirs))


def test_a_shard_of_v4_needs_no_config(tmp_path):
    for layout in (v4_fp8, v4_fp4):
        parts, values, _ = layout(256, 256)
        save_file(under("a", parts), tmp_path / "shard.safetensors")
        assert torch.equal(decoded(tmp_path / "shard.safetensors"), values)


@pytest.mark.parametrize(
    ("config", "word"),
    [
        (quark(in_groups("fp6_e3m2", 32)), "fp6_e3m2"),
        (quark(in_groups("fp4", 16, scale_format="e5m3")), "e5m3"),
        (quark(FP8_TENSOR | {"qscheme": "per_channel", "ch_axis": 1}), "ch_axis 1"),
        (quark([FP8_TENSOR, {"dtype": "int4", "qscheme": "per_channel"}]), "second stage"),
        (quark(FP8_TENSOR, layer_quant_config={"*a": {"weight": {"dtype": "mx"}}}), '"mx"'),
        (quark(FP8_TENSOR, layer_quant_config={"*a": {"bias": FP8_TENSOR}}), "biases"),
        (quark(FP8_TENSOR, export={"weight_format": "fake_quantized"}), "fake_quantized"),
        (quark(FP8_TENSOR, algo_config=[{"name": "rotation", "r4": True}]), "rotation"),
        (quark(in_groups("int4", 32), export={"pack_method": "order"}), "pack_method"),
        (
            quark(in_groups("int4", 32), layer_quant_config={"a": {"weight": in_groups("uint4", 32)}}),
            "at once",
        ),
    ],
)
def test_quarks_other_schemes_are_refused_by_name(tmp_path, config, word):
    assert_nothing_takes(write_layer(tmp_path / "model", quark_fp8(32, 32)[0], config), word)


@pytest.mark.parametrize("layout", [comfy_nvfp4, comfy_mxfp8])
def test_comfyuis_markers_may_be_in_the_header(tmp_path, layout):
    parts, values, _ = layout(128, 128)
    fields = json.loads(bytes(parts.pop("comfy_quant")))
    markers = {"_quantization_metadata": json.dumps({"layers": {"a": fields}})}
    file = tmp_path / "flux.safetensors"
    save_file(under("model.diffusion_model.a", parts), file, markers)
    assert torch.equal(decoded(file, "model.diffusion_model.a.weight"), values)

    modelopt = {"quantization_config": '{"quant_method": "modelopt"}'}
    for header in (modelopt, modelopt | markers):
        save_file(under("a", parts), file, header)
        assert_nothing_takes(file, "swizzled")
