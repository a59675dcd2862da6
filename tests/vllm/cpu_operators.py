"""A vLLM plug-in for the tests: the compiled CPU operators that the CUDA wheel lacks, written in PyTorch.

vLLM publishes no wheel for the CPU on PyPI. None of these operators touches a quantized weight.
"""

import functools

import torch


def write_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    used = slots >= 0
    page_size = key_cache.shape[2]
    pages, places = slots[used] // page_size, slots[used] % page_size
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[pages, :, places] = new[: len(slots)][used]


def attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    assert options["causal"]
    assert not options["softcap"]
    assert options["alibi_slopes"] is None
    window, sinks = options["sliding_window"], options["s_aux"]
    if isinstance(window, tuple):  # Older releases count the earlier tokens, without the token itself.
        window = window[0] + 1
    bounds, page_size = query_start_loc.tolist(), key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(bounds[request], bounds[request + 1])
        positions = torch.arange(length)
        pages = block_table[request, positions // page_size].long()
        keys, values = (
            cache[pages, :, positions % page_size].repeat_interleave(query.shape[1] // cache.shape[1], 1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[rows].float(), keys.float()) * options["scale"]
        age = positions[length - scores.shape[1] :, None] - positions
        scores.masked_fill_((age < 0) | (age >= (window if window and window > 0 else length)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, scores.shape[1], 1)], -1)
        output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values.float())


def choose_experts(weights, experts, _, logits, renormalize=False, *__, **___):
    best = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    experts.copy_(best.indices)


def copy_weight(weight, out, _):
    out.copy_(weight)


def run_experts(out, x, w13, w2, w13_bias, w2_bias, weights, experts, weights_on_input, activation, _):
    assert (w13_bias, w2_bias, weights_on_input, activation) == (None, None, False, "silu")
    gate, up = torch.einsum("tk,tenk->ten", x, w13[experts]).chunk(2, -1)
    out.copy_(torch.einsum("ten,tekn,te->tk", torch.nn.functional.silu(gate) * up, w2[experts], weights))


@functools.cache
def register():
    from vllm import _cpu_ops, _custom_ops

    library = torch.library.Library("_C", "FRAGMENT")
    for schema, function in {
        "init_cpu_memory_env(int[] nodes) -> ()": lambda _: None,
        # Only the warm-up calls it, as the tests decode greedily.
        "cpu_topk_topp_exact(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()": lambda *_: None,
        "prepack_moe_weight(Tensor weight, Tensor(a!) out, str isa) -> ()": copy_weight,
        "cpu_fused_moe(Tensor(a!) out, Tensor x, Tensor w13, Tensor w2, Tensor? b13, Tensor? b2, "
        "Tensor weights, Tensor experts, bool on_input, str activation, str isa) -> ()": run_experts,
    }.items():
        library.impl(library.define(schema), function, "CompositeExplicitAutograd")
    _custom_ops.topk_softmax = choose_experts
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attention
    return library  # The cache keeps it, and so the operators, alive.
