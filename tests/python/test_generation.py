"""`generate` from graphs gives what the ordinary loop does. On the CPU, a recording stands in for a graph."""

import collections
import gc
import logging
import threading
import warnings
import weakref

import pytest
import torch

import nybble
from block_support import RecordedGraph, every_family, tiny_dense, tiny_packed, transformers
from nybble.integrations.transformers._generation import graphs, step
from support import assert_near, with_lora

NEW = 12


@pytest.fixture
def used(device, monkeypatch):
    """Counts the captures and the replays."""
    counts = collections.Counter()

    class Counted(RecordedGraph if device == "cpu" else graphs.CudaGraph):
        def capture(self, run):
            outputs = super().capture(run)
            counts["captures"] += 1
            return outputs

        def replay(self):
            counts["replays"] += 1
            super().replay()

    monkeypatch.setitem(graphs.BY_DEVICE_TYPE, device, Counted)
    return counts


@pytest.fixture
def model(device):
    return tiny_packed().to(device)


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setattr(step, "_LEAST_ROOM", 4)
    monkeypatch.setattr(step, "_ALIGNMENT", 2)


def prompt(device, padded=True):
    ids = torch.randint(1, 256, (2, 6), generator=torch.Generator().manual_seed(1))
    if padded:
        ids[0, :2] = 0
    return {"input_ids": ids.to(device), "attention_mask": (ids != 0).long().to(device)}


def generate(model, **options):
    torch.manual_seed(3)
    usual = {"max_new_tokens": NEW, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**prompt(model.device) | usual | options)


def ordinary(model, **options):
    return generate(model, disable_compile=True, **options)


def assert_same_cache(actual, expected):
    assert type(actual) is type(expected)
    for layer, other in zip(actual.layers, expected.layers, strict=True):
        assert (type(layer), layer.get_seq_length()) == (type(other), other.get_seq_length())
        assert_near(layer.keys, other.keys, 1e-4)
        assert_near(layer.values, other.values, 1e-4)


def assert_same(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_near(torch.stack(actual.logits), torch.stack(expected.logits), 1e-4)
    if expected.past_key_values is not None:
        assert_same_cache(actual.past_key_values, expected.past_key_values)


def at_token(count, action):
    """Options that make `generate` call `action` when it has `count` new tokens."""

    def process(ids, scores):
        if ids.shape[1] == 6 + count:
            action()
        return scores

    return {"logits_processor": [process]}


@every_family
def test_each_family_gives_the_same_while_its_cache_is_replaced(family, device, used, small_caches, caplog):
    caplog.set_level(logging.INFO, "nybble")
    model = tiny_packed(family).to(device)
    assert_same(generate(model, max_new_tokens=15), ordinary(model, max_new_tokens=15))
    assert used == {"captures": 3, "replays": 9}, caplog.text


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt_oss"])
def test_bfloat16_stays_as_near_to_float32_as_the_ordinary_loop(family, device, used):
    model = tiny_packed(family).to(device)
    exact = ordinary(model)
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [int(exact.sequences[row, len(ids)])]}
    errors = [
        (torch.stack(run(model.bfloat16(), **forced).logits) - torch.stack(exact.logits)).abs().median()
        for run in (generate, ordinary)
    ]
    assert errors[0] < 1.5 * errors[1]
    assert used["replays"] == NEW - 2


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.2},
        {"do_sample": True, "num_return_sequences": 2},
        {"guidance_scale": 2.0},
        {"prefill_chunk_size": 4},
        {"attention_mask": None, "pad_token_id": 255},
    ],
    ids=lambda options: list(options)[-1],
)
def test_options_keep_their_meaning(model, used, options):
    assert_same(generate(model, **options), ordinary(model, **options))
    assert used == {"captures": 1, "replays": NEW - 2}


def test_rows_stop_and_stream_as_before(model, used):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    tokens = ordinary(model).sequences
    options, streams = {"eos_token_id": [int(tokens[0, 9]), int(tokens[1, 14])]}, (Streamer(), Streamer())
    result = generate(model, streamer=streams[0], **options)
    assert_same(result, ordinary(model, streamer=streams[1], **options))
    assert streams[0] == streams[1]
    assert result.sequences.shape[1] < 6 + NEW
    assert result.sequences[0, -1] == 0
    assert used["replays"]


def test_embeddings_as_the_prompt_in_inference_mode(model, used):
    with torch.inference_mode():
        options = {"input_ids": None, "inputs_embeds": model.model.embed_tokens.weight[1:13].view(2, 6, -1)}
        assert_same(generate(model, **options), ordinary(model, **options))
    assert used["replays"] == NEW - 2


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_callers_cache_is_filled_and_can_be_continued(family, device, used):
    model, results = tiny_packed(family).to(device), []
    for run in (generate, ordinary):
        cache = transformers.DynamicCache()  # Without the config, it keeps what has left the window.
        ids = run(model, past_key_values=cache).sequences
        mask = torch.cat([prompt(device)["attention_mask"], torch.ones_like(ids[:, 6:])], 1)
        results.append(run(model, input_ids=ids, attention_mask=mask, past_key_values=cache))
        assert results[-1].past_key_values is cache
        assert all(layer.keys.untyped_storage().nbytes() == layer.keys.nbytes for layer in cache.layers)
    assert_same(*results)
    assert used["captures"] == 2


def test_packed_embeddings_and_head(device, used):
    model = nybble.quantize_model(tiny_dense("gemma").to(device), "int4", embeddings="int8")
    assert_same(generate(model), ordinary(model))
    assert used["replays"] == NEW - 2


def test_a_window_that_only_the_cache_knows_of(model, used):
    model.config.sliding_window = 8
    assert_same(generate(model), ordinary(model))
    assert used["replays"]


def test_memory_follows_the_tokens_made_and_not_the_limit(model, used):
    cache, sizes = transformers.DynamicCache(), []

    def stop(ids, scores):
        keys = cache.layers[0].keys
        sizes.append(keys.untyped_storage().nbytes() // keys[:, :, 0].nbytes)
        return ids.new_full([2], len(sizes) == 4, dtype=torch.bool)

    generate(model, max_new_tokens=10**9, past_key_values=cache, stopping_criteria=[stop])
    assert 256 < max(sizes) <= 6 + 256 + 128


def test_nothing_outlives_the_call(device, used):
    model = tiny_packed().to(device)
    generate(model)
    layer = weakref.ref(model.model.layers[0].mlp)
    gc.disable()
    try:
        del model
        assert layer() is None
    finally:
        gc.enable()


def test_an_interruption_leaves_the_cache_whole(model, used):
    def interrupt():
        raise KeyboardInterrupt

    caches = transformers.DynamicCache(), transformers.DynamicCache()
    for run, cache in zip((generate, ordinary), caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            run(model, past_key_values=cache, **at_token(5, interrupt))
    assert_same_cache(*caches)
    generate(model)
    assert used["captures"] == 2


def other_weights(model):
    """In a layout that cannot be written over the model's."""
    other = nybble.quantize_model(tiny_dense(initializer_range=0.2), "mxfp4")
    with warnings.catch_warnings(action="error"):
        model.load_state_dict(other.state_dict())


CHANGES = {
    "load": other_weights,
    "edit": lambda model: model.model.norm.weight.data.mul_(2),
    "swap": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data * 2),
    "hook": lambda model: model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *call: call[2] * 2),
    "attribute": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 1.0),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_holds_from_the_next_token_on(change, device, used):
    first, second = (tiny_packed().to(device) for _ in range(2))
    result = generate(first, **at_token(5, lambda: change(first)))
    assert_same(result, ordinary(second, **at_token(5, lambda: change(second))))
    assert used["replays"]
    assert_same(generate(first), ordinary(second))


def test_a_cache_may_be_edited_between_tokens(model, used):
    def run(loop):
        cache = transformers.DynamicCache()
        swap_rows = at_token(5, lambda: cache.reorder_cache(torch.tensor([1, 0])))
        return loop(model, past_key_values=cache, **swap_rows)

    assert_same(run(generate), run(ordinary))


def test_adapters_are_replayed_and_can_be_switched_off(device, used):
    first, second = (with_lora(tiny_packed().to(device)).eval() for _ in range(2))
    result = generate(first, **at_token(5, first.base_model.disable_adapter_layers))
    assert_same(result, ordinary(second, **at_token(5, second.base_model.disable_adapter_layers)))
    assert used == {"captures": 1, "replays": 5}


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"use_cache": False},
        {"output_hidden_states": True},
        {"max_new_tokens": 3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_options_take_the_ordinary_loop(model, used, options):
    result, expected = generate(model, **options), ordinary(model, **options)
    assert_same(result, expected)
    assert len(result.hidden_states or ()) == len(expected.hidden_states or ())
    assert not used
    generate(model)
    assert used["replays"]


@pytest.mark.parametrize("how", ["hook", "global hook", "instance", "class"])
def test_other_code_in_the_model_runs_for_every_token(model, used, how, monkeypatch, request):
    calls, mlp = [], model.model.layers[1].mlp
    kind = transformers.models.llama.modeling_llama.LlamaMLP
    own = kind.forward

    def note(module, *_):
        calls.extend([None] * (module is mlp))

    if how == "hook":
        mlp.register_forward_pre_hook(note)
    elif how == "global hook":
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(note).remove)
    elif how == "instance":
        mlp.forward = lambda x: note(mlp) or own(mlp, x)
    else:
        monkeypatch.setattr(kind, "forward", lambda self, x: note(self) or own(self, x))
    generate(model)
    assert len(calls) == NEW
    assert not used


def test_a_patched_function_of_the_models_file_is_obeyed(model, used, monkeypatch):
    llama = transformers.models.llama.modeling_llama
    own = llama.apply_rotary_pos_emb
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda *args: [x.clamp(-1, 1) for x in own(*args)])
    assert_same(generate(model), ordinary(model))
    assert not used


@pytest.mark.parametrize("has_full_layer", [False, True])
def test_attention_in_chunks(device, used, has_full_layer):
    layers = {"no_rope_layers": [1, int(not has_full_layer)], "moe_layers": [], "intermediate_size_mlp": 64}
    dense = tiny_dense("llama4_text", attention_chunk_size=5, floor_scale=4, **layers)
    model = nybble.quantize_model(dense, "nvfp4", scale_rule="absmax").to(device)
    assert_same(generate(model), ordinary(model))
    assert bool(used) == has_full_layer


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_step_that_reads_a_value_is_not_captured(device, used, mode, caplog):
    caplog.set_level(logging.INFO, "nybble")
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = nybble.quantize_model(tiny_dense(rope_parameters=rope, max_position_embeddings=10), "nvfp4")
    with mode():
        assert_same(generate(model.to(device)), ordinary(model))
    assert not used
    assert "needs the host" in caplog.text


def test_a_model_that_has_passed_may_come_to_read_a_value(model, used):
    generate(model)
    model.model.rotary_emb.rope_type = "dynamic"
    assert_same(generate(model), ordinary(model))
    assert used["captures"] == 1


def test_a_dense_model_is_left_alone(model, device, used):
    generate(tiny_dense().to(device))
    assert not used


def test_a_lack_of_memory_for_the_graph_is_no_error(model, used, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(graphs.BY_DEVICE_TYPE[model.device.type], "capture", fail)
    assert_same(generate(model), ordinary(model))


def test_a_thread_captures_while_the_main_one_waits(model, used):
    results = []
    thread = threading.Thread(target=lambda: results.append(generate(model, max_new_tokens=30)))
    thread.start()
    thread.join()
    assert_same(results[0], ordinary(model, max_new_tokens=30))
    assert used["replays"]


def test_nothing_is_captured_while_another_thread_uses_torch(model, device, used):
    done = threading.Lock()

    def draw():
        while not done.acquire(timeout=0.001):
            torch.rand(4, device=device)

    with done:
        (thread := threading.Thread(target=draw)).start()
        result = generate(model)
    thread.join()
    assert_same(result, ordinary(model))
    assert not used


def test_a_call_that_starts_during_another_takes_the_ordinary_loop(model, used):
    results = []
    thread = threading.Thread(target=lambda: results.append(generate(model)))
    results.append(generate(model, **at_token(5, lambda: (thread.start(), thread.join()))))
    assert used == {"captures": 1, "replays": NEW - 2}
    assert_same(*results)


def test_calls_leave_no_memory_behind(cuda):
    model, held = tiny_packed().to(cuda).bfloat16(), []
    for _ in range(4):
        generate(model)
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[3] == held[2]


def test_a_capture_that_is_spoiled_leaves_the_gpu_usable(cuda, monkeypatch):
    model, capture = tiny_packed().to(cuda), graphs.CudaGraph.capture
    expected = ordinary(model, do_sample=True)
    with monkeypatch.context() as patch:
        patch.setattr(
            graphs.CudaGraph, "capture", lambda self, run: capture(self, lambda: run().logits.sum().item())
        )
        assert_same(generate(model, do_sample=True), expected)
    assert_same(generate(model, do_sample=True), expected)
