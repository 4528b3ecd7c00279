"""Other trainers' checkpoints, as stock Transformers models."""
