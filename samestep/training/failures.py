"""Failures that the user can do something about, as one message each."""

from collections.abc import Iterator
from contextlib import contextmanager

from samestep.console import counted
from samestep.errors import TrainingError
from samestep.files import NO_ROOM
from samestep.model.device_memory import is_out_of_memory
from samestep.parallel.layout import Layout


@contextmanager
def explaining(layout: Layout | None = None) -> Iterator[None]:
    """`layout` is the one that is taking steps, once there is one."""
    try:
        yield
    except TrainingError:
        raise
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(_out_of_memory(layout.batching.rows if layout else None)) from None
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise TrainingError(f"{error}. Make room, and the same command resumes the run.") from None


def _out_of_memory(rows: int | None) -> str:
    when = f"with {counted(rows, 'row')} at a time" if rows else "before the first step"
    smaller = f"train.micro_batch_size={(rows + 1) // 2} or " if rows and rows > 1 else ""
    return (
        f"out of memory {when}. Set {smaller}train.activation_checkpointing=true, or shard with ZeRO or FSDP "
        "over more devices; the step stays the same. `samestep plan` shows what takes the memory."
    )
