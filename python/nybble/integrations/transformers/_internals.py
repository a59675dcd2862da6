"""Every private name of transformers that nybble uses. A test checks that they exist, and are all here.

A release of transformers may change any of them, so this is the file to read when one breaks nybble.
"""

from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import remove_tied_weights_from_state_dict

__all__ = ["core_model_loading", "get_model_conversion_mapping", "remove_tied_weights_from_state_dict"]

# Members of a loaded model.
MODEL_MEMBERS = (
    "_hf_peft_config_loaded",
    "_keep_in_fp32_modules",
    "_keep_in_fp32_modules_strict",
    "_keys_to_ignore_on_save",
    "_load_pretrained_model",
    "_weight_conversions",
)

# Marks a module or a parameter that must not be drawn at random after loading.
PARAMETER_MEMBERS = ("_is_hf_initialized",)

# Of an auto class: the class for each kind of config.
AUTO_CLASS_MEMBERS = ("_model_mapping",)
