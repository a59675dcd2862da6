"""Quantizes a model with llm-compressor's GPTQ, at its defaults, for accuracy.py.

Arguments: FORMAT MODEL INPUTS_FILE RESULT_FILE. The inputs are the model's keyword arguments, with a row for
each window. The result has each weight's values, under the model's name.
"""

import sys

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

PRESETS = {"nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16", "int4": "W4A16"}


def replace_conv1d(model: torch.nn.Module) -> set[str]:
    """GPT-2's layers become the plain ones that llm-compressor looks for. Returns their paths."""
    layers = {path: module for path, module in model.named_modules() if isinstance(module, Conv1D)}
    for path, old in layers.items():
        new = torch.nn.Linear(old.nx, old.nf)
        new.weight.data, new.bias = old.weight.data.T.contiguous(), old.bias
        model.set_submodule(path, new)
    return set(layers)


def main() -> None:
    format, name, inputs_file, result = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    transposed = replace_conv1d(model)
    scheme = preset_name_to_scheme(PRESETS[format], ["Linear"])
    if format == "int4":
        scheme.weights.group_size = 64
    samples = torch.utils.data.StackDataset(**torch.load(inputs_file))
    oneshot(
        model=model,
        dataset=torch.utils.data.DataLoader(samples, batch_size=8),
        recipe=GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"]),
    )
    weights = {
        f"{path}.weight": (module.weight.T if path in transposed else module.weight).contiguous()
        for path, module in model.named_modules()
        if hasattr(module, "quantization_scheme")
    }
    save_file(weights, result)


if __name__ == "__main__":
    main()
