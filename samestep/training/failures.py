"""Failures that the user can do something about, as one message each."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from samestep.errors import TrainingError
from samestep.files import NO_ROOM


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise TrainingError(
            "out of memory. Lower train.micro_batch_size, set train.activation_checkpointing=true, or shard "
            "with ZeRO or FSDP; the step stays the same. `samestep plan` shows what takes the memory."
        ) from None
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise TrainingError(f"{error}. Make room, and the same command resumes the run.") from None
