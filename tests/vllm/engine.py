"""Starts vLLM in a forked process, so that a case pays for no imports and leaves nothing behind."""

import concurrent.futures
import gc
import multiprocessing
from typing import NamedTuple

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.config import KernelConfig
from vllm.plugins import load_general_plugins
from vllm.v1.executor import multiproc_executor
from vllm.v1.worker import cpu_worker  # noqa: F401

from checkpoints import PROMPT, decoded_model, log_probabilities
from nybble import PackedWeight

OPTIONS = {
    "quantization": "nybble",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 1 << 25,
    "gpu_memory_utilization": 0.05,
    "enable_prefix_caching": False,
    "compilation_config": {"custom_ops": ["none"]},
}
if hasattr(KernelConfig, "enable_jit_warmup"):  # Not in the oldest releases that the plug-in serves.
    OPTIONS["kernel_config"] = {"enable_jit_warmup": False}
ARCHITECTURES = (
    *("GPT2LMHeadModel", "GPTNeoXForCausalLM", "GptOssForCausalLM", "LlamaForCausalLM"),
    *("Qwen2MoeForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "TransformersForCausalLM"),
)

load_general_plugins()
multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
for name in ARCHITECTURES:  # Otherwise vLLM starts a new interpreter to look at each class.
    if name in ModelRegistry.models:
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


class Answer(NamedTuple):
    tokens: list
    log_probabilities: list


def answer(llm, **request):
    """Of the prompt, and of a few tokens that are then decoded one by one."""
    sampling = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, prompt_logprobs=0, logprobs=0)
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False, **request)
    tokens = [*PROMPT, *result.outputs[0].token_ids]
    entries = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return Answer(tokens, [entry[token].logprob for entry, token in zip(entries, tokens[1:], strict=True)])


def packed_layers(model):
    """The formats and addresses of each layer's packed weights."""
    methods = {name: getattr(layer, "quant_method", None) for name, layer in model.named_modules()}
    return {
        name: [(w.format, w._storage.data_ptr()) for w in method.weights if isinstance(w, PackedWeight)]
        for name, method in methods.items()
        if hasattr(method, "weights")
    }


def answer_and_layers(llm):
    return answer(llm), llm.apply_model(packed_layers)[0]


def _run(folder, use, options):
    if (OPTIONS | options)["enforce_eager"]:  # vLLM would still compile a few helpers, for a minute.
        torch.compiler.set_stance("force_eager")
    llm = LLM(str(folder), **OPTIONS | options)
    try:
        return use(llm)
    finally:
        llm.llm_engine.engine_core.shutdown()


def run(folder, use=answer_and_layers, **options):
    gc.freeze()  # vLLM collects garbage many times as it starts, and would walk all that is imported.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_run, folder, use, options).result()


def assert_matches(answer, model):
    expected = log_probabilities(model, answer.tokens)
    torch.testing.assert_close(torch.tensor(answer.log_probabilities), expected, rtol=0, atol=1e-3)


def check(folder, **options):
    """Compares vLLM with transformers on the decoded weights, and returns `packed_layers`."""
    got, layers = run(folder, **options)
    assert_matches(got, decoded_model(folder))
    return layers


def formats_in(layers):
    return {format for weights in layers.values() for format, _ in weights}
