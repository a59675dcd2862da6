"""Loading and saving transformers' models. Pickles of such a model name the classes here."""

from ._loading import from_pretrained
from ._quantizer import AsStoredConfig, NybbleConfig, Quantizer, install

__all__ = ["AsStoredConfig", "NybbleConfig", "Quantizer", "from_pretrained", "install"]
