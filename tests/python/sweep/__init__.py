"""Takes every model type of transformers, as a tiny random model, along each of nybble's routes."""
