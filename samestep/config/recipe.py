"""The whole recipe."""

from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from samestep.config.campaign import Fork, GuardSettings, PhaseChange
from samestep.config.data import Data
from samestep.config.evaluation import Eval, Samples
from samestep.config.section import OneOrMore, Section, Whole
from samestep.config.services import Hub, Wandb
from samestep.config.training import Checkpoint, Loss, Model, Optim, Parallel, Schedule, Train, Tuning


class Recipe(Section):
    """An experiment. Build one with `load_recipe`."""

    run_dir: str = "runs/run"
    """The run's folder; `runs/` and the recipe's name if unset."""
    seed: Whole = 0
    """Decides the initial weights, the order of the rows, dropout and samples."""
    tokenizer: str | None = None
    """A Hub id, folder, SentencePiece `.model`, `tiktoken:NAME`, `bytes` or `chars`. If unset, the
    pretrained model's, else the one that the shards record, else `gpt2`."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run's folder."""
    phases: Annotated[list[PhaseChange], OneOrMore] = Field(default_factory=list)
    """Changes of the mix, `data.seq_len` or `train.batch_tokens` partway through the run, in order."""
    fork: Fork | None = None
    """Start as a checkpoint of another run."""
    model: Model = Model()
    data: Data = Data()
    train: Train = Train()
    objective: Loss = Loss()
    optim: Optim = Optim()
    schedule: Schedule = Schedule()
    tuning: Tuning = Tuning()
    parallel: Parallel = Parallel()
    eval: Eval = Eval()
    samples: Samples = Samples()
    checkpoint: Checkpoint = Checkpoint()
    guard: GuardSettings = GuardSettings()
    wandb: Wandb = Wandb()
    hub: Hub = Hub()

    @property
    def rows_per_step(self) -> int:
        return self.train.batch_tokens // self.data.seq_len

    @property
    def longest_seq_len(self) -> int:
        return max(phase.data.seq_len for phase in self.by_phase().values())

    def by_phase(self) -> dict[int, "Recipe"]:
        """From each phase's start, 0 for the first, to a recipe with its keys in place and no phases."""
        recipe = self.model_copy(update={"phases": []})
        found = {0: recipe}
        for phase in self.phases:
            data = recipe.data.model_copy(update=_given(phase.data))
            train = recipe.train.model_copy(update=_given(phase.train))
            found[phase.start] = recipe = recipe.model_copy(update={"data": data, "train": train})
        return found

    @field_validator("phases")
    @classmethod
    def _in_order(cls, phases: list[PhaseChange]) -> list[PhaseChange]:
        for before, after in pairwise(phase.start for phase in phases):
            if after <= before:
                raise ValueError(f"each should start later than the one before, but {after} follows {before}")
        return phases

    @model_validator(mode="after")
    def _whole_rows(self) -> Self:
        for start, phase in self.by_phase().items():
            tokens, seq_len = phase.train.batch_tokens, phase.data.seq_len
            if tokens % seq_len:
                where = f"in `phases`, from step {start} on, " if start else ""
                raise ValueError(
                    f"{where}train.batch_tokens ({tokens}) is not a multiple of data.seq_len ({seq_len}); "
                    f"try {max(1, round(tokens / seq_len)) * seq_len}"
                )
        return self


def _given(section: Section) -> dict[str, Any]:
    return {key: value for key, value in section if value is not None}
