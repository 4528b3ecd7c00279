"""TRL's SFTTrainer: one epoch on a stock model, trained on the replies only."""

import json
import sys
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from benchmarks.peers.timing import QUIET_CPU, StepTimes


def main(model: str, data: str, out: str, options: dict[str, Any]) -> None:
    records = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(model),
        SFTConfig(out, num_train_epochs=1, max_length=512, completion_only_loss=True, **options, **QUIET_CPU),
        train_dataset=records,
        processing_class=AutoTokenizer.from_pretrained(model),
        callbacks=[times := StepTimes()],
    )
    trainer.train()
    tokens = sum(len(ids) for ids in trainer.train_dataset["input_ids"])
    print("\n" + json.dumps({"step_seconds": times.seconds, "epoch_tokens": tokens}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
