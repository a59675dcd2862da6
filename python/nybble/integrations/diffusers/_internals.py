"""Every private name of diffusers that nybble uses.

A release may change any of them, so this is the file to read when one breaks nybble. A test checks that they
exist, and are all here.
"""

# Members of a model.
MODEL_MEMBERS = (
    "_fix_state_dict_keys_on_load",
    "_internal_dict",
    "_keep_in_fp32_modules",
    "_load_pretrained_model",
)

# The steps that a quantizer overrides.
QUANTIZER_MEMBERS = (
    "_dequantize",
    "_process_model_after_weight_loading",
    "_process_model_before_weight_loading",
)

# Of `hooks.group_offloading`: where every way to offload groups ends.
GROUP_OFFLOADING_MEMBERS = ("_apply_group_offloading",)

# Of `loaders.single_file_model`: the last step that sees a single file's own names.
SINGLE_FILE_MEMBERS = ("_should_convert_state_dict_to_diffusers",)

# Of Flux's loader of adapters: the steps that compare an adapter's shapes with each layer's weight.
FLUX_LORA_MEMBERS = ("_maybe_expand_lora_state_dict", "_maybe_expand_transformer_param_shape_or_error_")
