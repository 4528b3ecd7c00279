"""Other trainers' checkpoints, as stock Transformers models."""

from samestep.publishing.importing.convert import import_checkpoint

__all__ = ["import_checkpoint"]
