"""Which layers are quantized, and that the command, quantize_model and NybbleConfig agree on them."""

import copy

import pytest
import torch

import command_support
import nybble
from support import TINY, assert_near, assert_same_weight, logits, tiny_experts, tiny_llama

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
install = pytest.importorskip("nybble.integrations.transformers").install


def packed(model):
    return set(nybble.footprint(model).packed)


def three_ways(original, folder, format, skip=()):
    original.save_pretrained(folder / "dense")
    flags = [word for pattern in skip for word in ("--skip", pattern)]
    command_support.quantize(folder / "dense", folder / "packed", format, *flags)
    return [
        nybble.from_pretrained(folder / "packed"),
        nybble.from_pretrained(folder / "dense", quantization_config=nybble.NybbleConfig(format, skip=skip)),
        nybble.quantize_model(original, format, skip=skip),
    ]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "nf4", "fp4", "fp8", "int4", "int8"])
@pytest.mark.parametrize("build", [tiny_llama, lambda: tiny_experts("mixtral")], ids=["dense", "experts"])
def test_every_route_gives_the_same_values(build, format, tmp_path):
    first, *others = three_ways(build().bfloat16(), tmp_path, format)
    for model in others:
        assert packed(model) == packed(first)
        for path in packed(first):
            values = (nybble.dequantize(m.get_submodule(path).weight, torch.float32) for m in (model, first))
            assert torch.equal(*values), path


def test_a_scale_rule_that_is_given_is_used():
    original = tiny_llama()
    model = nybble.quantize_model(copy.deepcopy(original), "nf4", scale_rule="absmax")
    expected = nybble.quantize(original.model.layers[0].mlp.up_proj.weight, "nf4")
    assert_same_weight(model.model.layers[0].mlp.up_proj.weight, expected)


def test_every_route_keeps_a_skipped_layers_group_dense(tmp_path):
    for model in three_ways(tiny_experts("mixtral"), tmp_path, "nvfp4", ["k_proj", "layers.1"]):
        experts = {f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
        assert packed(model) == {"model.layers.0.self_attn.o_proj", *experts}


def test_every_route_keeps_rows_that_are_not_whole_blocks_dense(tmp_path):
    for model in three_ways(tiny_llama(intermediate_size=96), tmp_path, "nf4"):
        assert {path.rpartition(".")[2] for path in packed(model) if "mlp" in path} == {
            "gate_proj",
            "up_proj",
        }
        model.save_pretrained(tmp_path / "again")
        assert torch.equal(logits(nybble.from_pretrained(tmp_path / "again")), logits(model))


def test_a_module_that_goes_into_no_checkpoint_may_have_any_shape():
    assert packed(nybble.quantize_model(torch.nn.Sequential(torch.nn.Linear(10, 7)), "nf4")) == {"0"}


@pytest.mark.parametrize(
    ("fused", "apart"),
    [
        ("q_proj k_proj v_proj g_proj", "o_proj"),
        ("q_proj k_proj v_proj b_proj f_a_proj g_a_proj", "f_b_proj"),
        ("q_proj k_proj v_proj index_q_proj index_k_proj", "o_proj"),
        ("to_q to_k to_v", "to_out"),
        ("wq_a wkv", "wq_b"),
        ("q_a_proj kv_a_proj_with_mqa", "kv_b_proj"),
        ("c_fc_0 c_fc_1", "c_proj"),
        ("w1 w2", "c_proj"),
        ("w1 w3", "w2"),
    ],
)
def test_layers_that_engines_fuse_share_a_scale_and_are_skipped_together(fused, apart, tmp_path):
    names = [*fused.split(), apart]
    block = torch.nn.ModuleDict({name: torch.nn.Linear(64, 64, bias=False) for name in names})
    for index, layer in enumerate(block.values()):
        layer.weight.data[0, 0] = 2.0**index
    model = torch.nn.ModuleDict({"block": block})
    safetensors.save_file(model.state_dict(), tmp_path / "one.safetensors")
    command_support.quantize(tmp_path / "one.safetensors", tmp_path / "all", "nvfp4")
    written, quantized = nybble.load(tmp_path / "all"), nybble.quantize_model(copy.deepcopy(model), "nvfp4")
    for name in names:
        largest = 2.0 ** (len(names) - (1 if name == apart else 2))
        assert written[f"block.{name}.weight"].global_scale == 6 * 448 / largest
        assert nybble.unpack(quantized.block[name].weight).global_scale == 6 * 448 / largest
    command_support.quantize(tmp_path / "one.safetensors", tmp_path / "some", "nvfp4", "--skip", names[0])
    some = nybble.load(tmp_path / "some")
    assert [name for name in some if not torch.is_tensor(some[name])] == [f"block.{apart}.weight"]
    assert packed(nybble.quantize_model(model, "nvfp4", skip=names[0])) == {f"block.{apart}"}


class Inherits(torch.nn.Linear):
    def __init__(self, *shape):
        super().__init__(*shape)
        self.role = "column"


class Multiplies(torch.nn.Linear):
    def forward(self, x):
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias


class Doubles(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class DropsOut(torch.nn.Linear):
    def forward(self, x):
        return super().forward(torch.nn.functional.dropout(x, 0.5, self.training))


class LosesItsBias(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class HasAnotherUse(torch.nn.Linear):
    def decode(self, y):
        return y @ self.weight


def test_only_subclasses_that_just_multiply_are_packed():
    kinds = (Inherits, Multiplies, Doubles, DropsOut, LosesItsBias, HasAnotherUse)
    model, x = torch.nn.Sequential(*(kind(64, 64) for kind in kinds)).eval(), torch.randn(3, 64)
    expected = model(x)
    assert packed(nybble.quantize_model(model, "fp8")) == {"0", "1"}
    assert model[0].role == "column"
    assert_near(model(x), expected, 0.1)


class ReadsWeights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slices = 1
        for name in ("called", "in_linear", "typed", "optional", "multiplied", "in_helper"):
            self.add_module(name, torch.nn.Linear(64, 64))

    def helper(self, x):
        return x @ self.in_helper.weight.t()

    def forward(self, x):
        x = torch.nn.functional.linear(self.called(x), self.in_linear.weight)
        x = self.typed(x.to(self.typed.weight.dtype))
        if self.slices > 1:
            return x @ self.optional.weight.chunk(self.slices)[0].T
        return self.helper(self.optional(x) @ self.multiplied.weight)


def test_weights_that_a_modules_code_reads_stay_dense():
    model, x = torch.nn.Sequential(ReadsWeights()), torch.randn(3, 64)
    expected = model(x)
    assert packed(nybble.quantize_model(model, "fp8")) == {"0.called", "0.in_linear", "0.typed", "0.optional"}
    assert_near(model(x), expected, 0.1)


class ExtendsReadsWeights(ReadsWeights):
    def __init__(self):
        super().__init__()
        self.first, self.last = (
            torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(2)) for _ in range(2)
        )

    def forward(self, x):
        return self.first[1](super().forward(x) @ self.first[0].weight) @ self.last[-1].weight


def test_so_do_those_that_it_reads_in_a_parent_class_or_by_an_index():
    model, x = ExtendsReadsWeights(), torch.randn(3, 64)
    expected = model(x)
    assert packed(nybble.quantize_model(model, "fp8")) == {
        "called",
        "in_linear",
        "typed",
        "optional",
        "first.1",
    }
    assert_near(model(x), expected, 0.15)


def test_a_weight_that_the_code_reads_is_decoded_if_it_arrives_quantized(tmp_path):
    model = transformers.MambaForCausalLM(transformers.MambaConfig(**TINY, time_step_rank=64)).eval()
    mixer = model.backbone.layers[0].mixer
    weight = nybble.quantize(mixer.dt_proj.weight, "fp8")
    mixer.dt_proj.weight.data = nybble.dequantize(weight, torch.float32)
    expected = logits(model)
    install()
    mixer.dt_proj = nybble.nn.Linear.from_weight(weight, mixer.dt_proj.bias)
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="dt_proj.weight is dequantized"):
        assert_near(logits(nybble.from_pretrained(tmp_path)), expected)
