"""The quantization config. vLLM imports this for every model, so it needs only vLLM's oldest names."""

import importlib
from typing import Any

import torch
import vllm
from packaging.version import Version
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from . import NAME

OLDEST_VLLM = "0.26"
NEWEST_TESTED_VLLM = "0.36"


def check_vllm() -> None:
    found = f"nybble cannot serve with vLLM {vllm.__version__}"
    remedy = f"install a release from {OLDEST_VLLM} to {NEWEST_TESTED_VLLM}"
    if Version(vllm.__version__).release < Version(OLDEST_VLLM).release:
        raise RuntimeError(f"{found}, which is too old; {remedy}")
    try:
        importlib.import_module("._internals", __package__).check_members()
    except (ImportError, AttributeError) as error:
        raise RuntimeError(f"{found}: {error}; {remedy}") from error


class Config(QuantizationConfig):  # type: ignore[misc]
    """Holds nothing: what a layer becomes follows from the weights that reach it."""

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # nybble itself names a GPU for which it has no kernels.

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Config":
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: Any = None) -> None:
        check_vllm()
        # A model that saw the dialect's name, as gpt-oss does, would expect that dialect's tensors.
        for config in (hf_config, getattr(hf_config, "text_config", None)):
            if getattr(config, "quantization_config", None) is not None:
                config.quantization_config = {"quant_method": NAME}  # type: ignore[union-attr]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from . import _loader, _methods

        # vLLM tells a config nothing else in the process that loads the weights.
        _loader.install()
        return _methods.method_for(self, layer, prefix)
