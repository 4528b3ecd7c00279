"""The whole recipe."""

from typing import Self

from pydantic import model_validator

from samestep.config.data import Data
from samestep.config.evaluation import Eval, Samples
from samestep.config.hub import Hub
from samestep.config.section import Section, Whole
from samestep.config.tracking import Wandb
from samestep.config.training import Checkpoint, Loss, Model, Optim, Parallel, Schedule, Train, Tuning


class Recipe(Section):
    """An experiment. Build one with `load_recipe`."""

    run_dir: str = "runs/run"
    """The run's folder; `checkpoint/` and the recipe's name if unset."""
    seed: Whole = 0
    """Decides the initial weights, the order of the rows, dropout and samples."""
    tokenizer: str | None = None
    """A Hub id, folder, SentencePiece `.model`, `tiktoken:NAME`, `bytes` or `chars`. If unset, the
    pretrained model's, else the one that the shards record, else `gpt2`."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run's folder."""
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
    wandb: Wandb = Wandb()
    hub: Hub = Hub()

    @property
    def rows_per_step(self) -> int:
        return self.train.batch_tokens // self.data.seq_len

    @model_validator(mode="after")
    def _whole_rows(self) -> Self:
        tokens, seq_len = self.train.batch_tokens, self.data.seq_len
        if tokens % seq_len:
            raise ValueError(
                f"train.batch_tokens ({tokens}) is not a multiple of data.seq_len ({seq_len}); "
                f"try {max(1, round(tokens / seq_len)) * seq_len}"
            )
        return self
