"""The plug-in behind `vllm serve MODEL --quantization nybble`. vLLM finds it through an entry point.

vLLM's models know how to rename, fuse and shard unquantized weights, and nybble knows how to read every
dialect. The plug-in joins the two without repeating either:

1. `_loader` reads the checkpoint, and gives the model a stand-in for each quantized weight.
2. Each layer's `weight` is a stand-in too, which notes what the model copies into it (`_stand_ins`).
3. `_assembly` makes the same cuts and joins in the quantized weights, and `_methods` packs and multiplies.
"""

NAME = "nybble"


def register() -> None:
    """Makes the name known to vLLM. All else is imported, and takes effect, when a model asks for it."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from ._config import Config

    register_quantization_config(NAME)(Config)
