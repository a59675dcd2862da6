"""Times transformers' blocks of experts, with their routers, in nybble's formats and in bfloat16.

    python bench/gpu_blocks.py [--models qwen3-30b-a3b gpt-oss-20b] [--tokens 1 16 256 4096]

One CUDA graph runs the blocks of several layers, each with its own weights and inputs, so that no weight
comes from the L2 cache. All are random, which makes the routers even. "router" is the router alone.
"""

import argparse
import copy
import functools

import torch
import transformers
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import nybble
from gpu_timing import DEVICE, GraphTimer, in_rotation

LAYERS = 8
QWEN = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
GPT_OSS = {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4}
# The block, its config and its format.
MODELS = {
    "qwen3-30b-a3b": (
        Qwen3MoeSparseMoeBlock,
        transformers.Qwen3MoeConfig(**QWEN, norm_topk_prob=True),
        "nvfp4",
    ),
    "gpt-oss-20b": (GptOssMLP, transformers.GptOssConfig(**GPT_OSS), "mxfp4"),
}


def random_block(kind, config):
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        block = kind(config).bfloat16()
    for parameter in block.to_empty(device=DEVICE).parameters():
        parameter.normal_(0, 0.02)
    return block


def router_of(block):
    router = block.gate if hasattr(block, "gate") else block.router
    return lambda x: router(x[0])


def output_of(block, x):
    y = block(x)
    return (y[0] if isinstance(y, tuple) else y).float()


def measure(name, token_counts, timer):
    kind, config, format = MODELS[name]
    dense = [random_block(kind, config) for _ in range(LAYERS)]
    packed = [nybble.quantize_model(copy.deepcopy(block), format) for block in dense]
    print(f"{name + ': us':24}", *(f"{title:>9}" for title in ("bf16", format, "router", "speed-up")))
    for tokens in token_counts:
        inputs = torch.randn(LAYERS, 1, tokens, config.hidden_size, dtype=torch.bfloat16, device=DEVICE)
        wanted = output_of(dense[0], inputs[0])
        error = float((output_of(packed[0], inputs[0]) - wanted).norm() / wanted.norm())
        if not error < 0.3:  # Three 4-bit weights in a row give about 0.2.
            raise ValueError(f"wrong output: it is off by {error:.3g}")
        times = []
        for blocks in (dense, packed, map(router_of, packed)):
            calls = [functools.partial(block, x) for block, x in zip(blocks, inputs, strict=True)]
            times.append(timer.microseconds_per_call(in_rotation(calls, 8 if tokens > 256 else 32)))
        print(
            f"{tokens:6} tokens".ljust(24), *(f"{time:9.1f}" for time in times), f"{times[0] / times[1]:9.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 256, 4096])
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    print(
        torch.cuda.get_device_name(),
        f"PyTorch {torch.__version__}",
        f"transformers {transformers.__version__}",
        sep=", ",
    )
    timer = GraphTimer()
    for name in args.models:
        measure(name, args.tokens, timer)


if __name__ == "__main__":
    main()
