"""One vLLM in a process of its own, and how vllm_serving.py times it."""

import importlib
import json
import multiprocessing.connection
import os
import random
import statistics
import sys
import tempfile
import time

BATCHES = (1, 16, 64, 256)
RATES = [*(f"batch {batch}" for batch in BATCHES), "prefill"]
PROMPT_TOKENS, PREFILL_TOKENS, PREFILL_PROMPTS = 128, 2048, 8
TOKENS_IN_A_STEP = 8192
WINDOWS, STEPS_IN_A_WINDOW = 3, 32
# Enough that no request ends while later ones are admitted, or while the windows are timed.
NEW_TOKENS = WINDOWS * STEPS_IN_A_WINDOW + 15
CACHED_TOKENS = max(BATCHES) * (PROMPT_TOKENS + NEW_TOKENS + 8)
WORKING_BYTES = 4 * 10**9  # Room for activations, graphs and the CUDA context.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # These two compile for minutes, and no variant spends its time in them.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": PREFILL_TOKENS + 16,
    "max_num_seqs": max(BATCHES),
    "max_num_batched_tokens": TOKENS_IN_A_STEP,
    "gpu_memory_utilization": 0.05,  # Only a check that this much is free, as the cache's size is given.
    "enable_prefix_caching": False,
    "compilation_config": {
        "cudagraph_capture_sizes": list(BATCHES),
        # Otherwise Inductor times its own kernels at each start, and sums in the order of whichever wins.
        "inductor_compile_config": {"deterministic": True, "benchmark_combo_kernel": False},
    },
    "kernel_config": {"enable_flashinfer_autotune": False},
}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def start(folder, options):
    from vllm import LLM, ModelRegistry
    from vllm.v1.executor import uniproc_executor

    if not hasattr(uniproc_executor, "get_file_store_init_method"):  # A TCP store listens on every interface.
        store = f"file://{tempfile.mkdtemp(dir=os.environ['VLLM_CACHE_ROOT'])}/store"
        uniproc_executor.UniProcExecutor._distributed_args = lambda _: (store, 0, 0)
    # Given the class, vLLM starts no interpreter to look at it.
    (architecture,) = read_config(folder)["architectures"]
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    return LLM(str(folder), **OPTIONS | options)


def prompts(count, length, seed):
    generator = random.Random(seed)
    return [{"prompt_token_ids": generator.choices(range(3, 1000), k=length)} for _ in range(count)]


def greedy(tokens, **more):
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **more)


def decoding_rate(llm, batch):
    from vllm.sampling_params import RequestOutputKind

    engine, sampling = llm.llm_engine, greedy(NEW_TOKENS, output_kind=RequestOutputKind.DELTA)
    for index, prompt in enumerate(prompts(batch, PROMPT_TOKENS, batch)):
        engine.add_request(f"{batch}/{index}", prompt, sampling)
    full_steps = 0
    while full_steps < 4:
        if not engine.has_unfinished_requests():
            raise RuntimeError(f"{batch} requests never ran together")
        full_steps += len(engine.step()) == batch
    rates = []
    for _ in range(WINDOWS):
        begin, tokens = time.perf_counter(), 0
        for _ in range(STEPS_IN_A_WINDOW):
            tokens += sum(len(each.outputs[0].token_ids) for each in engine.step())
        rates.append(tokens / (time.perf_counter() - begin))
        print(f"batch {batch}: {tokens} tokens, {rates[-1]:.0f} a second")
    while engine.has_unfinished_requests():
        engine.step()
    return statistics.median(rates)


def prefill_rate(llm):
    rates = []
    for seed in range(WINDOWS + 1):
        requests = prompts(PREFILL_PROMPTS, PREFILL_TOKENS, seed)
        begin = time.perf_counter()
        llm.generate(requests, greedy(1), use_tqdm=False)
        rates.append(PREFILL_PROMPTS * PREFILL_TOKENS / (time.perf_counter() - begin))
        print(f"prefill: {rates[-1]:.0f} a second")
    return statistics.median(rates[1:])


def kernel_of(model):
    layer = model.model.layers[0].self_attn.o_proj
    scheme = getattr(layer, "scheme", layer.quant_method)
    return type(getattr(scheme, "kernel", scheme)).__name__


def describe(llm):
    """It takes one prompt at a time, so that the batches, and with them the tokens, repeat."""
    from vllm.compilation.counter import compilation_counter

    answers = [llm.generate(each, greedy(16), use_tqdm=False)[0] for each in prompts(8, 12, 0)]
    return {
        "tokens": [list(answer.outputs[0].token_ids) for answer in answers],
        "from_cache": compilation_counter.num_aot_artifacts_loaded > 0,
        "kernel": llm.apply_model(kernel_of)[0],
    }


def serve(folder, options, environment, log, pipe):
    with open(log, "w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    os.environ.update(ENVIRONMENT | environment)
    for module in ("vllm.entrypoints.llm", "vllm.v1.worker.gpu_worker"):  # While it waits for its turn.
        importlib.import_module(module)
    pipe.recv()
    begin = time.perf_counter()
    llm = start(folder, options)
    pipe.send({"start_seconds": round(time.perf_counter() - begin)} | describe(llm))
    pipe.recv()
    rates = [*(decoding_rate(llm, batch) for batch in BATCHES), prefill_rate(llm)]
    pipe.send({"rates": dict(zip(RATES, rates, strict=True))})
    pipe.recv()


class Engine:
    """It takes two steps: it starts, and is timed. Before the first it holds no memory on the GPU."""

    def __init__(self, folder, options, environment, cached_tokens, log):
        config = read_config(folder)
        token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
        options = {"kv_cache_memory_bytes": token_bytes * cached_tokens} | options
        weight_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        self.gpu_bytes = weight_bytes + options["kv_cache_memory_bytes"] + WORKING_BYTES
        self.log, self.result = log, {}
        self.pipe, theirs = multiprocessing.Pipe()
        arguments = (folder, options, environment, log, theirs)
        self.process = multiprocessing.get_context("spawn").Process(target=serve, args=arguments)
        self.process.start()
        self.theirs = theirs  # Held open, so that `begin_step` cannot fail.

    def begin_step(self):
        self.pipe.send(None)

    def finish_step(self, deadline):
        """Whether the step ended well, and in time."""
        ends = [self.pipe, self.process.sentinel]
        if self.pipe in multiprocessing.connection.wait(ends, max(deadline - time.monotonic(), 0)):
            self.result |= self.pipe.recv()
            return True
        self.stop()
        return False

    def stop(self):
        self.process.kill()  # Frees the GPU sooner than vLLM's own shutdown does.
        self.process.join()
