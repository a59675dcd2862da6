"""Makes and multiplies 4- and 8-bit weights at memory speed."""

import importlib
from typing import TYPE_CHECKING, Any

# First, so that the extension finds PyTorch's OpenMP loaded. The system may have none.
import torch as _torch  # noqa: F401

from . import _migration, _native, nn
from ._accuracy.calibration import Calibration
from ._core.blocks import expert_block
from ._core.checkpoints import load
from ._core.ops import dequantize, gemm, grouped_linear, linear, quantize, silu_mul_quantize, unpack
from ._core.slicing import concatenate, select, stack
from ._core.slicing import slice as slice
from ._core.tensors import PackedWeight, QuantizedTensor, pack
from ._lora import merge_lora
from ._models.footprint import Footprint, footprint
from ._quantize_model import pack_like_state_dict as pack_like_state_dict  # Pickles of a model name it.
from ._quantize_model import quantize_model
from .integrations._hosts import enable

__version__ = _native.version()

_migration.install()

# Without the names that `__getattr__` serves, so that `import *` needs no other package, and without `slice`,
# which would hide Python's own.
__all__ = [
    "Calibration",
    "Footprint",
    "PackedWeight",
    "QuantizedTensor",
    "concatenate",
    "dequantize",
    "enable",
    "expert_block",
    "footprint",
    "gemm",
    "grouped_linear",
    "linear",
    "load",
    "merge_lora",
    "nn",
    "pack",
    "quantize",
    "quantize_model",
    "select",
    "silu_mul_quantize",
    "stack",
    "unpack",
]

if TYPE_CHECKING:
    from . import compat as compat
    from . import distributed as distributed
    from . import integrations as integrations
    from . import optim as optim
    from .integrations.transformers import NybbleConfig as NybbleConfig
    from .integrations.transformers import from_pretrained as from_pretrained
else:

    def __getattr__(name: str) -> Any:
        """Imports on first use what is slow to import or needs another package."""
        if name in ("NybbleConfig", "from_pretrained"):
            return getattr(importlib.import_module(".integrations.transformers", __name__), name)
        if name in ("compat", "distributed", "integrations", "optim"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
