"""Other trainers' checkpoints, as stock Transformers models."""

from samestep.convert.importing import import_checkpoint

__all__ = ["import_checkpoint"]
