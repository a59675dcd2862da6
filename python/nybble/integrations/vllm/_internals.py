"""Every name of vLLM that the plug-in uses, beyond those that register it. A test checks that all are here.

vLLM promises none of them, so this is the file to read when a release breaks nybble.
"""

from vllm import envs
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.logger import init_logger
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

__all__ = [
    "Attention",
    "BaseKVCacheMethod",
    "DefaultModelLoader",
    "FusedMoEMethodBase",
    "GeluAndMul",
    "LinearBase",
    "LinearMethodBase",
    "MLAAttention",
    "ParallelLMHead",
    "RMSNorm",
    "RoutedExperts",
    "SiluAndMul",
    "UnquantizedEmbeddingMethod",
    "UnquantizedFusedMoEMethod",
    "UnquantizedLinearMethod",
    "envs",
    "get_current_vllm_config",
    "get_current_vllm_config_or_none",
    "get_tensor_model_parallel_world_size",
    "logger",
    "record_metadata_for_reloading",
]

logger = init_logger("vllm.nybble")  # vLLM prints only what is logged under its own name.

CHOSEN_FORWARD = "_forward_method"  # What a norm's `forward` calls on this platform.

# The first two are wrapped. `_prepare_weights` downloads a model, and returns its folder first.
LOADER_MEMBERS = (
    "get_all_weights",
    "load_weights",
    "_prepare_weights",
    "counter_before_loading_weights",
    "track_weights_loading",
)


def check_members() -> None:
    for name in LOADER_MEMBERS:
        getattr(DefaultModelLoader, name)
