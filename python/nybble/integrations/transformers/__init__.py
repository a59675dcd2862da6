"""Loading and saving transformers' models. Pickles of such a model name the classes here."""

from ._loading import AsStoredConfig, NybbleConfig, Quantizer, from_pretrained

__all__ = ["AsStoredConfig", "NybbleConfig", "Quantizer", "from_pretrained"]
