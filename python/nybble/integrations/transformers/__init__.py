"""Loading and saving transformers' models. Pickles of such a model name the classes here."""

from ._blocks import blank_block as blank_block
from ._config import AsStoredConfig, NybbleConfig
from ._loading import from_pretrained
from ._patches import install
from ._quantizer import Quantizer

__all__ = ["AsStoredConfig", "NybbleConfig", "Quantizer", "from_pretrained", "install"]
