"""A small model's tokens a second: through transformers' `generate`, dense and packed, and in llama.cpp."""

import copy
import ctypes
import functools
import importlib.util
import tempfile
from typing import Any

import torch
from torch import Tensor

import cpu_activations
import cpu_ggml
import nybble
from cpu_timing import Call, check, fastest, print_table

NEW_TOKENS = 64
# The formats of the layers, and of the embeddings that are also the head.
PACKED = [("nvfp4", None), ("nvfp4", "int8"), ("int8", "int8")]
LLAMA_CPP = [("BF16", "BF16"), ("Q4_0", "Q8_0"), ("Q8_0", "Q8_0")]


def write_gguf(path: str, model: Any, layer_type: str, embedding_type: str) -> None:
    """For a Llama with a tied head. It has no vocabulary, as only token numbers go in and out."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().float()
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates adjacent rows of a head, and transformers its two halves.
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType[
            "F32" if values.ndim == 1 else embedding_type if "embed" in name else layer_type
        ]
        writer.add_tensor(
            names.get_name(name, [".weight"]), gguf.quantize(values.numpy(), kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    def __init__(self, model: Any, layer_type: str, embedding_type: str) -> None:
        import llama_cpp

        self.api, self.vocabulary = llama_cpp, model.config.vocab_size
        llama_cpp.llama_log_set(ctypes.cast(cpu_ggml.DISCARD_LOG, llama_cpp.llama_log_callback), None)
        with tempfile.NamedTemporaryFile() as file:
            write_gguf(file.name, model, layer_type, embedding_type)
            loaded = llama_cpp.llama_model_load_from_file(
                file.name.encode(), llama_cpp.llama_model_default_params()
            )
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self.context = llama_cpp.llama_init_from_model(loaded, settings)

    def logits_after(self, tokens: list[int]) -> Tensor:
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if self.api.llama_decode(self.context, self.api.llama_batch_get_one(array, len(tokens))) != 0:
            raise SystemExit("llama.cpp could not decode")
        logits = self.api.llama_get_logits_ith(self.context, -1)
        whole = ctypes.cast(logits, ctypes.POINTER(ctypes.c_float * self.vocabulary)).contents
        return torch.frombuffer(whole, dtype=torch.float32)

    def generate(self, tokens: list[int]) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        for _ in range(NEW_TOKENS):
            tokens = [int(self.logits_after(tokens).numpy().argmax())]


@torch.no_grad()
def time_generation() -> None:
    dense, prompt = cpu_activations.load_model()
    wanted = dense(prompt).logits[0, -1].float()
    calls: dict[str, list[Call]] = {}

    def add(name: str, logits: Tensor, generate: Call) -> None:
        check(name, logits - logits.mean(), wanted - wanted.mean(), 0.5)
        calls[name] = [generate]

    models = {"transformers, bfloat16": dense}
    for format, embeddings in PACKED:
        name = f"nybble `{format}`" + (f", embeddings in `{embeddings}`" if embeddings else "")
        models[name] = nybble.quantize_model(copy.deepcopy(dense), format, embeddings=embeddings)
    for name, model in models.items():
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        add(
            name,
            model(prompt).logits[0, -1].float(),
            functools.partial(model.generate, prompt, do_sample=False, **lengths),
        )
    if importlib.util.find_spec("llama_cpp") and importlib.util.find_spec("gguf"):
        tokens = prompt[0].tolist()
        for types in LLAMA_CPP:
            peer = LlamaCpp(dense, *types)
            add(
                "llama.cpp `{}`, embeddings in `{}`".format(*types),
                peer.logits_after(tokens),
                functools.partial(peer.generate, tokens),
            )

    print_table(
        f"{cpu_activations.MODEL}: {NEW_TOKENS} new tokens after a prompt of {prompt.shape[1]}",
        ["", "Tokens a second"],
        ([name, f"{NEW_TOKENS / seconds:.0f}"] for name, seconds in fastest(calls, 1).items()),
    )
