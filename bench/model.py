"""Well-known models' shapes with random weights in transformers: nybble beside bf16 and bitsandbytes.

memory     device memory of the loaded model, against the bytes of its checkpoint
eager      a decoding step with a static cache, and the host time of one `linear`
lora       a training step of LoRA on every linear layer: time and peak memory
compiled   a decoding step under torch.compile(mode="reduce-overhead", fullgraph=True)
generate   whole calls of `generate` with its defaults, and with the ordinary loop
static     the same with cache_implementation="static", which compiles

Each part stands alone: choose with --parts. Compiling takes most of the time.
"""

import argparse
import gc
import importlib.util
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

import nybble

PROMPT_TOKENS = 128
NEW_TOKENS = 128
CACHE_TOKENS = 512
STEPS = 30
Step = Callable[[], Any]

SIZES = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")
WIDTHS = ("vocab_size", "hidden_size", "intermediate_size", "head_dim")
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "llama-3-8b": ("llama", (32, 32, 8), (128256, 4096, 14336, 128), {}),
    "qwen3-8b": ("qwen3", (36, 32, 8), (151936, 4096, 12288, 128), {}),
    "qwen3-30b-a3b": ("qwen3_moe", (48, 32, 4), (151936, 2048, 6144, 128), EXPERTS),
    "gemma-3-12b": ("gemma3_text", (48, 16, 8), (262208, 3840, 15360, 256), {"sliding_window": 1024}),
}


def build(args: argparse.Namespace, format: str = "bf16") -> Any:
    family, sizes, widths, others = MODELS[args.model]
    fields = dict(zip(SIZES + WIDTHS, (*sizes, *(width // args.shrink for width in widths)), strict=True))
    fields["num_hidden_layers"] = args.layers or fields["num_hidden_layers"]
    config = transformers.AutoConfig.for_model(family, **fields, **others, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(args.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    return model if format == "bf16" else nybble.quantize_model(model, format, scale_rule="absmax")


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def allocated() -> int:
    gc.collect()
    return torch.cuda.memory_allocated()


def seconds_per_step(step: Step, count: int) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return (time.perf_counter() - start) / count


def race(steps: dict[str, Step], count: int, rounds: int) -> dict[str, float]:
    """The median time of each. They take turns, so that a drift in the host's speed touches all alike."""
    for step in steps.values():
        seconds_per_step(step, 2)
    times = [{name: seconds_per_step(step, count) for name, step in steps.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in steps}


def report(label: str, seconds: dict[str, float], unit: str = "ms") -> None:
    """The first entry is the baseline."""
    (base_name, base), *others = seconds.items()
    scale = {"ms": 1e3, "us": 1e6}[unit]
    cells = [f"{name} {value * scale:.2f} {unit} ({base / value:.2f}x)" for name, value in others]
    print(f"{label:20} {base_name} {base * scale:.2f} {unit}", *cells, sep="   ", flush=True)


def random_prompt(model: Any, batch: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS), generator=generator).to(
        model.device
    )


def decoder(model: Any, batch: int, compiled: bool = False) -> Step:
    """Reads a prompt. Each call of the result then decodes one more token, and returns its logits."""
    cache = transformers.StaticCache(model.config, max_cache_len=CACHE_TOKENS)
    prompt = random_prompt(model, batch)
    token = prompt[:, -1:].contiguous()

    def forward(ids: torch.Tensor) -> Any:
        return model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits

    run = torch.compile(forward, mode="reduce-overhead", fullgraph=True) if compiled else forward

    @torch.no_grad()
    def step() -> Any:
        logits = run(token)
        token.copy_(logits.argmax(-1))
        return logits

    with torch.no_grad():
        forward(prompt)
    return step


def memory(args: argparse.Namespace) -> None:
    before = allocated()
    model = build(args, args.format)
    used, footprint = allocated() - before, nybble.footprint(model)
    stored = sum(tensor.nbytes for tensor in model.state_dict().values())
    used = used or footprint.nbytes  # torch counts only a GPU's memory.
    sizes = f"checkpoint {stored / 2**30:.3f} GiB   loaded {used / 2**30:.3f} GiB"
    print(f"{'memory':20} {sizes} ({used / stored:.3f}x)")


def eager(args: argparse.Namespace) -> None:
    models = {format: build(args, format) for format in ("bf16", args.format)}
    for batch in args.batches:
        steps = {name: decoder(model, batch) for name, model in models.items()}
        report(f"eager, batch {batch}", race(steps, STEPS // 5, rounds=5))
    # So small that the device keeps up, and only the host's time shows.
    x, weight = (torch.randn(rows, 256, dtype=torch.bfloat16, device=args.device) for rows in (1, 128))
    packed = nybble.pack(nybble.quantize(weight, args.format))
    calls = {
        "F.linear": lambda: torch.nn.functional.linear(x, weight),
        args.format: lambda: nybble.linear(x, packed),
    }
    report("one small call", race(calls, 1000, rounds=5), "us")


def to_bitsandbytes(model: Any) -> Any:
    import bitsandbytes as bnb

    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            sizes = (layer.in_features, layer.out_features)
            new = bnb.nn.Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4", device="meta")
            new.weight = bnb.nn.Params4bit(layer.weight.data, False, quant_type="nf4", module=new).to(
                model.device
            )
            model.model.set_submodule(name, new)
    model.is_loaded_in_4bit = True
    return model


def trainer(model: Any, tokens: int) -> Step:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(1))
    ids = ids.to(model.device)

    def step() -> Any:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def lora(args: argparse.Namespace) -> None:
    recipes: dict[str, Callable[[Any], Any]] = {
        "nf4-nested": lambda model: nybble.quantize_model(model, "nf4", double_quant=True),
        args.format: lambda model: nybble.quantize_model(model, args.format),
    }
    if importlib.util.find_spec("bitsandbytes"):
        recipes = {"bitsandbytes": to_bitsandbytes} | recipes
    else:
        print("bitsandbytes is not installed")
    steps = {}
    # cuBLAS allocates a workspace on each thread's first product, which is no contender's own memory.
    warm = torch.ones(64, 64, device=args.device, requires_grad=True)
    (warm @ warm).sum().backward()
    for name, quantize in recipes.items():
        before = allocated()
        step = steps[name] = trainer(quantize(build(args)), args.tokens)
        line = f"{'lora, first loss':20} {name} {float(step()):.3f}"
        if args.device != "cpu":
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            step()
            line += f"   peak memory {(torch.cuda.max_memory_allocated() - before) / 2**30:.3f} GiB"
        print(line, flush=True)
    report(f"lora, {args.tokens} tokens", race(steps, 2, rounds=3))


def compile_and_time(args: argparse.Namespace, format: str, batch: int, ready: Any, turn: Any) -> float:
    try:
        with turn:  # Until it is quantized, every model takes the memory of the bf16 one.
            model = build(args, format)
            gc.collect()
            torch.cuda.empty_cache()
        step = decoder(model, batch, compiled=True)
        actual, expected = step().float(), decoder(model, batch)().float()
        if not (error := float((actual - expected).norm() / expected.norm())) < 0.25:
            raise RuntimeError(f"{format}, batch {batch}: compiled logits are {error:.0%} off the eager ones")
        seconds_per_step(step, 4)
        if args.device != "cpu" and torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
            print(f"{format}, batch {batch}: torch.compile made no CUDA graph, so its time is no guide")
    finally:
        ready.wait()
    with turn:
        return race({format: step}, STEPS, rounds=3)[format]


def compiled(args: argparse.Namespace) -> None:
    """Compiling takes most of the time, so each case has a process. They are timed one by one afterwards."""
    cases = [(format, batch) for batch in args.batches for format in ("bf16", args.format)]
    os.environ.setdefault(
        "TORCHINDUCTOR_COMPILE_THREADS", str(max(1, len(os.sched_getaffinity(0)) // len(cases)))
    )
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        ready, turn = manager.Barrier(len(cases)), manager.Lock()
        times = {case: pool.submit(compile_and_time, args, *case, ready, turn) for case in cases}
        for batch in args.batches:
            report(
                f"compiled, batch {batch}",
                {name: times[name, batch].result() for name in ("bf16", args.format)},
            )


def time_calls(label: str, model: Any, batch: int, calls: int, **options: Any) -> None:
    """A call's time includes reading the prompt, and capturing its graph."""
    prompt = random_prompt(model, batch)
    options |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": NEW_TOKENS, "do_sample": False}
    first, *later = (seconds_per_step(lambda: model.generate(prompt, **options), 1) for _ in range(1 + calls))
    usual = statistics.median(later)
    speed = f"{batch * NEW_TOKENS / usual:.0f} tokens a second"
    print(f"{f'{label}, batch {batch}':20} {speed}   first call {first - usual:+.1f} s", flush=True)


def generate(args: argparse.Namespace) -> None:
    model = build(args, args.format)
    for batch in args.batches:
        time_calls("generate", model, batch, calls=3)
    time_calls("no graph", model, args.batches[0], calls=1, disable_compile=True)


def static(args: argparse.Namespace) -> None:
    time_calls("static", build(args, args.format), args.batches[0], calls=3, cache_implementation="static")


PARTS = {part.__name__: part for part in (memory, eager, lora, compiled, generate, static)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--tokens", type=int, default=1024, help="in a training step")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--shrink", type=int, default=1, help="divides the model's widths, for a quick trial")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    args = parser.parse_args()
    name = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    model = args.model + (f" with {args.layers} layers" if args.layers else "")
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}, {model}")
    for part in args.parts:
        start = time.perf_counter()
        PARTS[part](args)
        gc.collect()
        torch.cuda.empty_cache()
        print(f"({part} took {time.perf_counter() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
