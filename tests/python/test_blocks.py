"""Joined multiplies give what a model's own code does, and part wherever something would notice."""

import copy
import functools
import pickle
import types

import pytest
import torch

import nybble
from block_support import Operations, every_family, tiny_dense, tiny_packed, transformers
from nybble.integrations.transformers._blocks import one_token, reading
from support import assert_near, dense_twin, logits, token_ids, with_lora

llama = transformers.models.llama.modeling_llama


def operations(model):
    with Operations() as seen:
        logits(model)
    return seen


def multiplies(model):
    return operations(model).count(("nybble::linear", "nybble::fused_linear"))


def with_twin(family="llama", device="cpu"):
    model = tiny_packed(family).to(device)
    return model, dense_twin(tiny_dense(family), model)


@every_family
def test_each_family_gives_the_logits_of_its_own_code(family, device):
    assert_near(*map(logits, with_twin(family, device)))


# In each layer: the multiplies, and how many of them take a norm and a residual.
PARTLY_JOINED = {
    "gemma": (4, 0, 2),
    "gemma3_text": (4, 0, 0),
    "olmo2": (4, 0, 0),
    "qwen2_moe": (4, 1, 1),
    "gpt_oss": (2, 1, 1),
}


@every_family
def test_each_family_is_joined(family):
    model = tiny_packed(family)
    assert operations(model).count("nybble::expert_block") == 2 * (family in ("qwen2_moe", "gpt_oss"))
    calls = [args for call, args, *_ in operations(model).calls if call.name() == "nybble::fused_linear"]
    norms, residuals = (sum(args[index] is not None for args in calls) for index in (-3, -4))
    assert (multiplies(model) / 2, norms / 2, residuals / 2) == PARTLY_JOINED.get(family, (4, 2, 2))


def test_a_loaded_model_is_joined_and_looks_as_before(tmp_path):
    model, twin = with_twin()
    model.save_pretrained(tmp_path)
    loaded = nybble.from_pretrained(tmp_path)
    assert multiplies(loaded) == 8
    for (name, module), (same, dense) in zip(loaded.named_modules(), twin.named_modules(), strict=True):
        assert (name, type(module).__name__) == (same, type(dense).__name__)
        assert isinstance(module, type(dense))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_joined_and_runs_its_own_layers(duplicate):
    model = tiny_packed("qwen3")
    other, expected = duplicate(model), logits(model)
    model.model.layers[0].mlp.up_proj.reset_parameters()
    assert torch.equal(logits(other), expected)
    assert multiplies(other) == 8


@pytest.mark.parametrize("family", ["qwen3", "phi3"])
def test_a_hook_on_any_module_sees_and_changes_what_it_did(family):
    def double(seen, module, args, output):
        seen.append(output[0] if isinstance(output, tuple) else output)
        return (output[0] * 2, *output[1:]) if isinstance(output, tuple) else output * 2

    models = with_twin(family)
    for name, _ in models[0].model.layers[0].named_modules():
        seen, results = ([], []), []
        for model, outputs in zip(models, seen, strict=True):
            module = model.model.layers[0].get_submodule(name)
            with module.register_forward_hook(functools.partial(double, outputs)):
                results.append(logits(model))
        assert_near(*results)
        assert_near(*map(torch.stack, seen))
    assert multiplies(models[0]) == 8


def test_hooks_on_every_module_run_in_the_same_order():
    def order(model):
        names, seen = {module: name for name, module in model.named_modules()}, []
        with torch.nn.modules.module.register_module_forward_pre_hook(lambda m, _: seen.append(names.get(m))):
            logits(model)
        return list(filter(None, seen))

    first, second = map(order, with_twin("qwen3"))
    assert first == second


def test_gradients_come_from_the_models_own_code_and_checkpointing_still_recomputes():
    models, calls = with_twin("qwen2"), []
    models[0].model.layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(None))
    for model in models:
        model.gradient_checkpointing_enable()
        model.train()(token_ids(), labels=token_ids()).loss.backward()
    for name, parameter in models[0].named_parameters():
        assert_near(parameter.grad, models[1].get_parameter(name).grad, 1e-4)
    assert len(calls) == 2
    with Operations() as seen:
        models[0](token_ids())
    assert not seen.count("nybble::fused_linear")


@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_both_kinds_of_checkpointing_give_the_same_gradients(family):
    gradients = []
    for is_reentrant in (False, True):
        model = tiny_packed(family).bfloat16().train()
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        model(token_ids(), labels=token_ids()).loss.backward()
        gradients.append(model.model.embed_tokens.weight.grad)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("how", ["hook", "instance", "class", "namesake"])
@pytest.mark.parametrize(("family", "path"), [("llama", "mlp"), ("qwen2_moe", "mlp.experts")])
def test_a_changed_activation_is_obeyed(family, path, how, monkeypatch):
    models = with_twin(family)
    before = logits(models[0])
    for model in models:
        owner = model.model.layers[0].get_submodule(path)
        kind = type(owner.act_fn)
        if how == "hook":
            owner.act_fn.register_forward_hook(lambda module, args, output: output.relu())
        elif how == "instance":
            owner.act_fn.forward = torch.relu
        elif how == "class":
            monkeypatch.setattr(kind, "forward", functools.wraps(kind.forward)(lambda self, x: x.relu()))
        else:
            owner.act_fn = type(kind.__name__, (kind,), {"forward": lambda self, x: x.relu()})()
    assert_near(*map(logits, models))
    assert not torch.allclose(logits(models[0]), before, atol=1e-3)


def test_a_patch_of_nybbles_layer_is_obeyed(monkeypatch):
    model, own, calls = tiny_packed(), nybble.nn.Linear.forward, []
    monkeypatch.setattr(nybble.nn.Linear, "forward", lambda self, x: calls.append(self) or own(self, x))
    logits(model)
    assert len(calls) == 2 * 7


@pytest.mark.parametrize("kind", ["LlamaRMSNorm", "LlamaMLP", "LlamaAttention", "LlamaDecoderLayer"])
def test_a_patch_of_a_class_is_obeyed(kind, monkeypatch):
    models, own = with_twin(), getattr(llama, kind).forward
    before = logits(models[0])

    @functools.wraps(own)
    def patched(*args, **kwargs):
        output = own(*args, **kwargs)
        return (-output[0], None) if isinstance(output, tuple) else output.flip(-1)

    monkeypatch.setattr(getattr(llama, kind), "forward", patched)
    assert_near(*map(logits, models))
    assert not torch.allclose(logits(models[0]), before)
    assert reading.formula(getattr(llama, kind)) is None


@pytest.mark.parametrize("path", ["input_layernorm", "self_attn", "mlp"])
def test_a_patch_of_a_modules_own_type_is_obeyed(path, monkeypatch):
    model, calls = tiny_packed(), []
    kind = type(model.model.layers[0].get_submodule(path))
    own = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, *a, **k: calls.append(self) or own(self, *a, **k))
    logits(model)
    assert calls == [each for each in model.modules() if type(each) is kind]


def test_a_patch_of_a_method_that_forward_uses_is_obeyed(monkeypatch):
    norm, x = tiny_packed("gemma").model.norm, torch.ones(128)
    monkeypatch.setattr(transformers.models.gemma.modeling_gemma.GemmaRMSNorm, "_norm", lambda self, x: 0 * x)
    with torch.no_grad(), one_token.captured_step():
        assert not norm(x).any()


def test_code_that_does_more_is_not_taken_for_known_code():
    granite = tiny_dense("granite", residual_multiplier=0.3)
    model = nybble.quantize_model(copy.deepcopy(granite), "nvfp4")
    assert type(model.model.layers[0]) is type(granite.model.layers[0])
    assert_near(logits(model), logits(dense_twin(granite, model)))


@pytest.mark.parametrize("options", [{"skip": "gate_proj"}, {"skip": ["q_proj", "down_proj"]}])
def test_dense_layers_beside_packed_ones(options):
    model = nybble.quantize_model(tiny_dense(), "int4", **options)
    assert_near(logits(model), logits(dense_twin(tiny_dense(), model)))


def test_adapters_part_only_their_own_layers():
    model, twin = (with_lora(each, target_modules=["v_proj", "down_proj"]) for each in with_twin())
    assert_near(logits(model), logits(twin))
    assert multiplies(model) == 2 * (3 + 1 + 1 + 1)
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(tiny_packed()))


@torch.no_grad()
def test_recorded_outputs_are_the_same_and_leave_the_model_joined():
    models = with_twin()
    states = [model(token_ids(), output_hidden_states=True).hidden_states for model in models]
    assert_near(*map(torch.stack, states))
    assert torch.equal(logits(models[0]), logits(tiny_packed()))
    for model in models:
        model.set_attn_implementation("eager")
    assert_near(*(torch.stack(model(token_ids(), output_attentions=True).attentions) for model in models))


def test_dropout_before_an_addition_is_kept():
    results = []
    for model in with_twin("phi3"):
        model.model.layers[0].resid_attn_dropout.train().p = 0.5
        torch.manual_seed(0)
        results.append(logits(model))
    assert_near(*results)


@torch.no_grad()
def test_types_are_those_of_the_models_own_code():
    def state_types():
        states = (model.model(token_ids(), output_hidden_states=True).hidden_states for model in models)
        return [[state.dtype for state in each] for each in states]

    models = with_twin()
    with torch.autocast("cpu"):
        first, second = state_types()
    assert first == second
    for model in models:
        model.bfloat16().model.norm.float()
    first, second = state_types()
    assert first == second == [torch.bfloat16] * 2 + [torch.float32]


@pytest.mark.parametrize("family", ["qwen3", "gemma", "phi3"])
@torch.no_grad()
def test_a_step_compiles_whole_and_stays_joined(family, device):
    (model, twin), ids, graphs = with_twin(family, device), token_ids(device), []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
        return graph

    cache = transformers.StaticCache(model.config, max_cache_len=16)
    model(ids[:, :-2], past_key_values=cache)
    torch.compiler.reset()
    step = torch.compile(model, backend=backend, fullgraph=True)
    steps = [step(token.clone(), past_key_values=cache).logits for token in ids[:, -2:].T[..., None]]
    assert_near(torch.cat(steps, 1), logits(twin)[:, -2:])
    (targets,) = graphs
    assert sum("nybble" in target for target in targets) == 8


@pytest.mark.parametrize("shares_heads", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_tokens_attention_is_that_of_transformers(device, dtype, shares_heads, monkeypatch):
    q, k, v = (torch.randn(2, *shape, 64, device=device).to(dtype) for shape in [(6, 1), (2, 99), (2, 99)])
    mask = torch.rand(2, 1, 1, 99, device=device) < 0.7
    function, module = one_token.sdpa_attention_forward, types.SimpleNamespace(num_key_value_groups=3)
    monkeypatch.setattr(one_token, "_kernel_shares_heads", lambda *_: shares_heads)
    actual, _ = one_token.attend(function, module, q, k, v, mask, scaling=0.2)
    expected, _ = function(module, q.float(), k.float(), v.float(), mask, scaling=0.2)
    assert_near(actual.float(), expected, max(1e-5, 2 * torch.finfo(dtype).eps))
