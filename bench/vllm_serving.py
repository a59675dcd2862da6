"""Tokens a second in vLLM, with nybble and with vLLM's own kernels, from checkpoints with random weights.

    python bench/vllm_serving.py llama-nvfp4      # Llama-3-8B's shape, against vLLM's NVFP4 and bfloat16
    python bench/vllm_serving.py llama-nvfp4-fp8  # nybble with FP8 activations, against bfloat16
    python bench/vllm_serving.py llama-int4       # the same in groups of 128, against Machete and Marlin
    python bench/vllm_serving.py qwen-nvfp4       # Qwen3-30B-A3B's shape, nybble alone

As many engines as the GPU holds start side by side, and are then timed one at a time. For nvfp4, nybble also
starts a second time, from vLLM's compile cache, and must choose the same tokens.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import torch

import vllm_models
from vllm_engine import CACHED_TOKENS, RATES, Engine

# For each case, its engines and the format of the checkpoint that each reads.
CASES = {
    "llama-nvfp4": {"nybble": "nvfp4", "vllm": "nvfp4", "bf16": "bf16", "again": "nvfp4"},
    "llama-nvfp4-fp8": {"nybble": "nvfp4", "bf16": "bf16"},
    "llama-int4": {"nybble": "int4", "machete": "int4", "marlin": "int4"},
    "qwen-nvfp4": {"nybble": "nvfp4", "again": "nvfp4"},
}


def checkpoint_of(case, variant):
    return f"{case.split('-')[0]}-{CASES[case][variant]}"


def make_engine(case, variant, args, scratch):
    owner = "nybble" if variant == "again" else variant
    cache = scratch / f"cache-{case}-{owner}"
    cache.mkdir(exist_ok=True)
    environment = {"VLLM_CACHE_ROOT": str(cache)}
    if variant == "marlin":
        environment["VLLM_DISABLED_KERNELS"] = "MacheteLinearKernel,HummingLinearKernel"
    options = {"quantization": "nybble" if owner == "nybble" else None} | args.options
    if owner == "nybble" and case.endswith("-fp8"):
        options["additional_config"] = {"nybble_activations": "fp8"}
    cached_tokens = CACHED_TOKENS // 4 if variant == "again" else CACHED_TOKENS
    log = (args.logs or scratch) / f"{case}-{variant}.log"
    return Engine(args.folder / checkpoint_of(case, variant), options, environment, cached_tokens, log)


def rounds(engines, gpu_bytes):
    """Lists of keys whose engines fit on the GPU together. nybble leads its case; a second start waits."""
    waiting = list(engines)
    while waiting:
        chosen, free = [], gpu_bytes
        for case, variant in waiting:
            needed = engines[case, variant].gpu_bytes
            leader = (case, "nybble")
            is_due = variant == "nybble" or leader not in waiting or (leader in chosen and variant != "again")
            if is_due and (needed <= free or not chosen):
                chosen.append((case, variant))
                free -= needed
        waiting = [key for key in waiting if key not in chosen]
        yield chosen


def finish_step(key, engine, deadline):
    if engine.finish_step(deadline):
        return True
    lines = engine.log.read_text(errors="replace").splitlines()[-20:]
    print(f"{' '.join(key)} failed or ran out of time. Its log ends:", *lines, sep="\n    ")
    return False


def run_round(engines, patience):
    for engine in engines.values():
        engine.begin_step()
    deadline = time.monotonic() + patience
    started = {key: engine for key, engine in engines.items() if finish_step(key, engine, deadline)}
    for (case, variant), engine in started.items():
        if variant != "again":
            engine.begin_step()
            if finish_step((case, variant), engine, time.monotonic() + patience):
                rates = (f"{rate:10.0f}" for rate in engine.result["rates"].values())
                print(f"{case} {variant:8}".ljust(26), *rates, end="  ")
                print(f"{engine.result['kernel']}, started in {engine.result['start_seconds']} s")
    for engine in started.values():
        engine.stop()


def compare(case, variant, ours, theirs):
    """Prints how nybble's result stands to another's. Returns whether all is well."""
    if "rates" not in ours or ("tokens" if variant == "again" else "rates") not in theirs:
        return False
    if variant == "again":
        is_same, is_cached = theirs["tokens"] == ours["tokens"], theirs["from_cache"]
        print(f"{case} started again in {theirs['start_seconds']} s", end="; ")
        print(f"from the cache: {is_cached}; same tokens: {is_same}")
        return is_same and is_cached
    ratios = (f"{ours['rates'][name] / rate:10.3f}" for name, rate in theirs["rates"].items())
    same = [a[0] == b[0] for a, b in zip(ours["tokens"], theirs["tokens"], strict=True)]
    is_alike = checkpoint_of(case, variant) == checkpoint_of(case, "nybble")
    note = f" {sum(same)} of {len(same)} first tokens are the same" if is_alike else ""
    print(f"{case} / {variant}".ljust(26), *ratios, note)
    return True


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--folder", type=Path, help="where checkpoints are kept, and found if they are there")
    parser.add_argument("--logs", type=Path, help="a folder for the engines' logs")
    parser.add_argument("--patience", type=float, default=900, help="seconds for a start, or for its timing")
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    parser.add_argument("--tiny", action="store_true", help="small models, to try the benchmark itself")
    return parser.parse_args()


def main():
    args = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    keys = [(case, variant) for case in args.cases for variant in CASES[case]]
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cleanup:
        args.folder = args.folder or Path(scratch)
        for key in keys:
            vllm_models.write(args.folder / checkpoint_of(*key), args.tiny)
        engines = {}
        for key in keys:
            engines[key] = make_engine(*key, args, Path(scratch))
            cleanup.callback(engines[key].stop)
        gpu_bytes = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0
        print("tokens a second".ljust(26), *(f"{name:>10}" for name in RATES))
        is_well = True
        for chosen in rounds(engines, 0.92 * gpu_bytes):
            run_round({key: engines[key] for key in chosen}, args.patience)
            for case, variant in chosen:
                if variant != "nybble":
                    is_well &= compare(
                        case, variant, engines[case, "nybble"].result, engines[case, variant].result
                    )
    return 0 if is_well else 1


if __name__ == "__main__":
    sys.exit(main())
