"""Makes a tiny random model, and inputs for it, from nothing but the name of a model type."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 160
MOST_WEIGHTS = 20_000_000
TOKENS = 8

# The first of these that has the model type gives its class.
TASKS = (
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "CTC",
    "IMAGE_CLASSIFICATION",
    "OBJECT_DETECTION",
)

# By a pattern for the name of a config's field. Widths are whole blocks in every format.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?|n_words": VOCABULARY,
    r"(.*_)?(hidden_size|hidden_dim|d_model|embed_dim|embedding_size|embedding_dim)|n_embd|dim|emb_dim|d_embed"
    r"|hidden_size_per_layer_input|projection_dim|output_dim|lru_width|(q|kv|o)_lora_rank|time_step_rank"
    r"|mamba_dt_rank": 64,
    r"(.*_)?(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|n_inner|d_inner|dff"
    r"|mlp_dim|dim_feedforward|feed_forward_size|mamba_d_ssm": 128,
    r"(.*_)?(attention_heads|key_value_heads|kv_heads|num_heads|n_heads?|key_heads|value_heads)": 2,
    r"(.*_)?head_(dim|size)|d_kv|d_head|kv_channels|dim_head": 32,
    r"qk_(rope|nope)_head_dim|rotary_dim|(mamba_d_|ssm_)?state(_size)?|(mamba_)?chunk_size": 16,
    r"(.*_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|moe_top_k": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
DEPTH = r"(.*_)?(num_hidden_layers|num_layers|n_layers?)|(num_)?(en|de)coder_layers|depth"


def rope(sections, **more):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, **more}


# Where the general rules give a config that its own model cannot run.
OWN_SIZES = {
    "bamba": {"mamba_n_heads": 4, "mamba_d_head": 32, "attn_layer_indices": [1]},
    "codegen": {"n_head": 4},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 32},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "gemma3n_text": {"intermediate_size": 128, "activation_sparsity_pattern": None},
    "glm4v_moe_text": {"rope_parameters": rope([2, 2, 4], partial_rotary_factor=0.5)},
    "glm4v_text": {"rope_parameters": rope([4, 4, 8])},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "pixtral": {"image_size": 64},
    "qwen2_5_vl_text": {"rope_parameters": rope([4, 4, 8])},
    "qwen2_vl_text": {"rope_parameters": rope([4, 4, 8])},
    "qwen4_moe_text": {"indexer_kv_heads": 1},
    "qwen4_text": {"indexer_kv_heads": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "zamba": {
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_hidden_size": 128,
    },
    "zaya": {"num_experts_per_tok": 1},
    "reformer": {"axial_pos_embds": False},
}


def model_types():
    return sorted(name for name in transformers.CONFIG_MAPPING.keys() if class_name(name))  # noqa: SIM118


def class_name(model_type):
    for mapping in (*(f"MODEL_FOR_{task}_MAPPING_NAMES" for task in TASKS), "MODEL_MAPPING_NAMES"):
        if names := getattr(modeling_auto, mapping).get(model_type):
            return names if isinstance(names, str) else names[0]
    return None


def one_of_each_kind(fields, depth):
    """The numbers of a few layers that show every kind that the config's lists name."""
    lists = [value for value in fields.values() if isinstance(value, list) and len(value) == depth]
    first = {}
    for layer in range(depth):
        first.setdefault(tuple(each[layer] for each in lists if isinstance(each[layer], str)), layer)
    return sorted({0, min(1, depth - 1), *first.values()})


def shrunk(fields, keep):
    """A config's dict with small sizes, except in the fields that the pattern `keep` matches."""
    result = dict(fields)
    for name, value in fields.items():
        if isinstance(value, dict):
            result[name] = shrunk(value, keep)
        elif type(value) is not int or not isinstance(name, str) or re.fullmatch(keep, name):
            continue
        elif re.fullmatch(DEPTH, name) and value > 2:
            layers = one_of_each_kind(fields, value)
            result[name] = len(layers)
            for key, each in fields.items():
                if (
                    isinstance(each, list)
                    and len(each) == value
                    and re.search("layer|type|pattern|size|limit", key)
                ):
                    result[key] = [each[layer] for layer in layers]
        elif re.search(r"token_(id|index)$|_index$", name) and value >= VOCABULARY:
            result[name] = VOCABULARY - 1 - value % 50
        else:
            sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)]
            result[name] = sizes[-1] if sizes and value > 0 else value
    if isinstance(fields.get("depths"), list):
        result["depths"] = [1] * len(fields["depths"])
    if "mrope_section" in fields and not keep:
        result["mrope_section"] = [4, 4, 8]
    for name in ("per_layer_config", "out_features", "out_indices", "stage_names"):  # They follow the depth.
        if isinstance(fields.get(name), list | dict) and ("num_hidden_layers" in fields):
            del result[name]
    if type(fields.get("image_size")) is type(fields.get("patch_size")) is int and not keep:
        result["image_size"] = min(fields["image_size"], 16 * fields["patch_size"])
    if "head_dim" in fields and fields["head_dim"] is None:
        result["head_dim"] = 32
    if fields.get("qk_rope_head_dim") and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        result["head_dim"] = result["qk_rope_head_dim"]
    for name in ("num_key_value_heads", "num_experts", "num_local_experts", "num_experts_per_tok"):
        if name in fields and fields[name] is None:
            result[name] = 2
    return result | OWN_SIZES.get(fields.get("model_type"), {})


def candidate_inputs(model):
    """Sets of arguments, of which a model may take one."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    ids = torch.randint(3, 30, (1, TOKENS), generator=generator)
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None) or 64
    sides = (side, side) if isinstance(side, int) else side
    image = torch.randn(1, getattr(vision, "num_channels", 3), *sides, generator=generator)
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
    sound = torch.randn(1, bins, 2 * getattr(config, "max_source_positions", 16), generator=generator)
    accepted = inspect.signature(model.forward).parameters
    decoder = {"decoder_input_ids": ids} if "decoder_input_ids" in accepted else {}
    for inputs in (
        text,
        text | {"pixel_values": image},
        {"pixel_values": image},
        {"pixel_values": image[:, None].expand(-1, getattr(config, "num_frames", 2), -1, -1, -1)},
        {"input_values": torch.randn(1, 2000, generator=generator)},
        {"input_features": sound},
        {"input_features": sound[..., :64].mT},
    ):
        if all(name in accepted for name in inputs.keys() - {"attention_mask"}):
            yield {name: value for name, value in inputs.items() if name in accepted} | decoder


def floats_in(value):
    if isinstance(value, torch.Tensor):
        return [value.float().flatten()] if value.is_floating_point() else []
    if isinstance(value, dict):
        value = list(value.values())
    return [each for part in value for each in floats_in(part)] if isinstance(value, list | tuple) else []


@torch.no_grad()
def outputs(model, inputs, dtype):
    """The model's first floating output, as a vector."""
    torch.manual_seed(0)  # Some models mask or sample at random even when evaluating.
    cast = {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}
    return floats_in(model(**cast))[0]


def build(model_type):
    """A float32 model and inputs that it runs on. Raises if there is none."""
    config_class, model_class = (
        transformers.CONFIG_MAPPING[model_type],
        getattr(transformers, class_name(model_type)),
    )
    fields, errors = config_class().to_dict(), []
    for keep in ("", r".*head_(dim|size)|rotary_dim", r"(?!.*(layers|depth|vocab|intermediate|token)).*"):
        try:
            config = config_class.from_dict(shrunk(fields, keep))
            with torch.device("meta"):
                weights = model_class._from_config(config).num_parameters()
            if weights > MOST_WEIGHTS:
                raise ValueError(f"it has {weights} weights")
            torch.manual_seed(0)
            model = model_class._from_config(config).float().eval()
        except Exception as error:
            errors.append(error)
            continue
        for inputs in candidate_inputs(model):
            try:
                outputs(model, inputs, torch.float32)
                return model, inputs
            except Exception as error:
                errors.append(error)
    raise errors[0] if errors else ValueError("it takes none of the usual inputs")
