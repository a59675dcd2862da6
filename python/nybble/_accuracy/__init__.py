"""Runs a model on text: to calibrate its weights, or to compare it with its original."""
