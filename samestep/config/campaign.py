"""The sections of a long run: its phases, where it forks from, and its guard."""

from typing import Annotated, Any, Literal

from pydantic import field_validator

from samestep.config.data import Source
from samestep.config.section import Count, OneOrMore, Positive, Section, Whole


class PhaseData(Section):
    """What a phase changes in `data`."""

    train: Annotated[list[Source], OneOrMore] | None = None
    """The new mix, whole. A source that was read before goes on where it was."""
    seq_len: Count | None = None
    """Tokens in a row."""

    @field_validator("train")
    @classmethod
    def _some(cls, sources: list[Source] | None) -> list[Source] | None:
        if sources == []:
            raise ValueError("should name a source, or be left out to keep the mix")
        return sources


class PhaseTrain(Section):
    """What a phase changes in `train`."""

    batch_tokens: Count | None = None
    """Tokens in an optimizer step."""


class PhaseChange(Section):
    """A change of the rows partway through a run. What it leaves unset stays as in the phase before."""

    start: Whole
    """The steps that come before it: its keys hold from update `start + 1` on."""
    data: PhaseData = PhaseData()
    train: PhaseTrain = PhaseTrain()

    @field_validator("start")
    @classmethod
    def _after_the_first(cls, start: int) -> int:
        if not start:
            raise ValueError("should be 1 or more (the recipe's own `data` and `train` are the first phase)")
        return start


class Fork(Section):
    """A new run that starts as another's checkpoint: its weights, optimizer, step and position."""

    run: str
    """The folder of the run to fork from, which is left untouched."""
    step: Whole | None = None
    """The step of the checkpoint; the newest if unset."""


class GuardSettings(Section):
    """What to do about loss spikes and frozen processes."""

    spikes: Literal["warn", "skip", "rollback", "off"] = "warn"
    """`warn` names the step of a spike, and `skip` leaves out its update. If the loss stays high, `rollback`
    also goes back to the last healthy checkpoint, and passes over the rows that led there."""
    hang_minutes: Positive | None = 20
    """End the run, with every process's stack, after this long without progress. Never, if null."""
    max_rollbacks: Count = 3
    """Give up after this many rollbacks."""

    @field_validator("spikes", mode="before")
    @classmethod
    def _off(cls, value: Any) -> Any:
        return "off" if value is False else value  # as other YAML readers and writers spell a bare `off`
