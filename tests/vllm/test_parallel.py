"""Several ranks, each a process on the CPU."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil
import pytest

import checkpoints
import engine

TENSOR = {"tensor_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}
PIPELINE = {"pipeline_parallel_size": 2}


@pytest.mark.parametrize(
    ("family", "options", "ranks"),
    [
        ("qwen3", "nf4 --block-size 256 --double-quant", TENSOR),  # Shards end inside blocks.
        ("qwen2_moe", "fp8 --dialect deepseek", TENSOR),
        ("qwen3_moe", "int4 --asymmetric --dialect gptq", TENSOR),
        ("qwen2_moe", "nvfp4", EXPERT),
        ("qwen3_moe", "nvfp4", PIPELINE),
        ("gpt_oss", "mxfp4", TENSOR),
        ("gpt_oss", "mxfp4", EXPERT),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_two_ranks(quantized, family, options, ranks):
    folder = quantized(family, options)
    got = engine.run(folder, engine.answer, **ranks)
    engine.assert_matches(got, checkpoints.decoded_model(folder))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(client, server):
    deadline = time.monotonic() + 900
    while time.monotonic() < deadline:
        assert server.poll() is None, "the server has ended"
        try:
            return client.models.list()
        except openai.APIConnectionError:
            time.sleep(0.5)
    pytest.fail("the server never answered")


def test_the_server_answers_the_openai_client(quantized, monkeypatch):
    folder, port = quantized("qwen3_moe", "nvfp4"), free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--quantization", "nybble", "-tp", 2]
    command += ["--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--enforce-eager"]
    command += ["--max-model-len", 64, "--max-num-seqs", 1, "--kv-cache-memory-bytes", 1 << 25]
    command += ["--gpu-memory-utilization", 0.05, "--compilation-config", '{"custom_ops": ["none"]}']
    checkpoints.add_tokenizer(folder)
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    server = psutil.Popen(list(map(str, command)), stdin=subprocess.DEVNULL)
    try:
        wait_for(client, server)
        (choice,) = client.completions.create(
            model=str(folder), prompt=checkpoints.PROMPT, max_tokens=3, temperature=0, echo=True, logprobs=0
        ).choices
        sockets = [each for p in (server, *server.children(recursive=True)) for each in p.net_connections()]
    finally:
        processes = [server, *server.children(recursive=True)] if server.poll() is None else []
        for process in processes:
            process.kill()
        server.wait()
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    got = engine.Answer([int(token) for token in choice.logprobs.tokens], choice.logprobs.token_logprobs[1:])
    assert got.tokens[:-3] == checkpoints.PROMPT
    engine.assert_matches(got, checkpoints.decoded_model(folder))
