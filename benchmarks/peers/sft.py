"""TRL's SFTTrainer: one epoch on a stock model, trained on the replies only."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer
from trl import SFTConfig, SFTTrainer

from benchmarks.peers.timing import QUIET_CPU, StepTimes


class WithStockLoss(SFTTrainer):
    """TRL's own loss is a Triton kernel. What stands in for it on a CPU is slower than the model's own."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return Trainer.compute_loss(self, model, inputs | {"use_cache": False}, *args, **kwargs)


def main(model: str, data: str, out: str, options: dict[str, Any]) -> None:
    kind = WithStockLoss if options.pop("stock_loss", False) else SFTTrainer
    lora = options.pop("lora", None)
    records = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    trainer = kind(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        SFTConfig(out, num_train_epochs=1, max_length=512, completion_only_loss=True, **options, **QUIET_CPU),
        train_dataset=records,
        processing_class=AutoTokenizer.from_pretrained(model),
        peft_config=lora and LoraConfig(task_type="CAUSAL_LM", **lora),
        callbacks=[times := StepTimes()],
    )
    trainer.train()
    tokens = sum(len(ids) for ids in trainer.train_dataset["input_ids"])
    print("\n" + json.dumps({"step_seconds": times.seconds, "epoch_tokens": tokens}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
