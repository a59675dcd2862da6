"""Packed weights in whole models. Nothing here imports an integration."""
