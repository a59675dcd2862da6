"""Every private name of transformers, and of accelerate beneath it, that nybble uses.

A release may change any of them, so this is the file to read when one breaks nybble. A test checks that they
exist, and are all here.
"""

from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

__all__ = [
    "core_model_loading",
    "get_model_conversion_mapping",
    "load_offloaded_parameter",
    "remove_tied_weights_from_state_dict",
]

# Members of a loaded model.
MODEL_MEMBERS = (
    "_can_compile_fullgraph",
    "_hf_peft_config_loaded",
    "_keep_in_fp32_modules",
    "_keep_in_fp32_modules_strict",
    "_keys_to_ignore_on_save",
    "_load_pretrained_model",
    "_sample",
    "_tied_weights_keys",
    "_weight_conversions",
)

# Of a config: the name of its attention function.
CONFIG_MEMBERS = ("_attn_implementation",)

# Of an attention module, if `kernels` is installed: the functions that a kernel from the Hub may replace.
KERNELS_MEMBERS = ("_kernel_funcs",)

# Marks a module or a parameter that must not be drawn at random after loading.
PARAMETER_MEMBERS = ("_is_hf_initialized",)

# Of an auto class: the class for each kind of config.
AUTO_CLASS_MEMBERS = ("_model_mapping",)

# The steps of loading that a quantizer overrides.
QUANTIZER_MEMBERS = ("_process_model_after_weight_loading", "_process_model_before_weight_loading")

# Of a module of experts. Only those that set `has_post_expert_norm` have the second.
EXPERTS_MEMBERS = ("_apply_gate", "_apply_post_expert_norm")

# Of a module that accelerate has placed: its hook, and the `forward` that the hook wraps.
HOOKED_MODULE_MEMBERS = ("_hf_hook", "_old_forward")

# In the `adapter_kwargs` of `from_pretrained`: the folder of an adapter to apply.
ADAPTER_OPTIONS = ("_adapter_model_path",)
