"""HellaSwag's scoring time in samestep and in lm-eval: one convention, the same items and model, fp32.

Needs `pip install lm-eval`. Neither time includes loading the model or reading the file; both include
tokenizing.

    python benchmarks/hellaswag.py hellaswag_val.jsonl --limit 200
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from samestep.console import quiet_libraries
from samestep.evaluation.evaluate import default_batch_tokens
from samestep.evaluation.hellaswag import HellaSwag, read_items
from samestep.evaluation.hellaswag.items import Item
from samestep.evaluation.loading import Loaded, load

Timing = tuple[float, int, int]  # seconds, and the items right by acc and by acc_norm


def time_samestep(loaded: Loaded, items: Sequence[Item]) -> Timing:
    start = time.perf_counter()
    hellaswag = HellaSwag(items, loaded.tokenizer, "harness")
    scores = hellaswag.scores(loaded.scorer, default_batch_tokens(loaded)).as_dict()
    seconds = time.perf_counter() - start
    return seconds, round(scores["harness_acc"] * len(items)), round(scores["harness_acc_norm"] * len(items))


def time_lm_eval(model: str, items: Sequence[Item], device: str, batch_size: int) -> Timing:
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    class TimedLM(HFLM):
        seconds = 0.0

        def loglikelihood(self, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            answers = super().loglikelihood(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            return answers

    peer = TimedLM(pretrained=model, dtype="float32", device=device, batch_size=batch_size)
    with tempfile.TemporaryDirectory() as folder:
        write_task(Path(folder), Path(lm_eval.__file__).parent / "tasks/hellaswag/hellaswag.yaml", items)
        tasks = TaskManager(include_path=folder, include_defaults=False)
        report = lm_eval.simple_evaluate(
            peer, tasks=["hellaswag_file"], task_manager=tasks, bootstrap_iters=0
        )

    scores = report["results"]["hellaswag_file"]
    return peer.seconds, round(scores["acc,none"] * len(items)), round(scores["acc_norm,none"] * len(items))


def write_task(folder: Path, own_task: Path, items: Sequence[Item]) -> None:
    """lm-eval's own task, pointed at these items instead of the Hub's."""
    data = folder / "items.jsonl"
    records = [item.record.fields | {"endings": item.endings, "label": item.label} for item in items]
    data.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")

    task = {
        "include": str(own_task),
        "task": "hellaswag_file",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"validation": str(data)}},
        "training_split": None,
    }
    (folder / "hellaswag_file.yaml").write_text(json.dumps(task), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", nargs="?", help="a file of items; the Hub's validation set if left out")
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub id or a model folder")
    parser.add_argument("--limit", type=int, help="use only the first items")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-size", type=int, default=16, help="lm-eval's")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each, in turn; the median is shown")
    args = parser.parse_args()

    quiet_libraries()
    items = read_items(args.data, args.limit)
    loaded = load(args.model, tokenizer=None, device=args.device, precision="fp32")

    timings: dict[str, list[Timing]] = {"samestep": [], "lm-eval": []}
    for _ in range(args.repeats):
        timings["samestep"].append(time_samestep(loaded, items))
        timings["lm-eval"].append(time_lm_eval(args.model, items, args.device, args.batch_size))

    print(f"{args.model}, {len(items)} items, {args.device}, {torch.get_num_threads()} threads")
    print(f"{'':<10}{'seconds':>9}{'acc':>7}{'acc_norm':>10}")
    seconds = {name: statistics.median(run[0] for run in runs) for name, runs in timings.items()}
    for name, runs in timings.items():
        print(f"{name:<10}{seconds[name]:>9.1f}{runs[0][1]:>7}{runs[0][2]:>10}")
    print(f"samestep takes {seconds['samestep'] / seconds['lm-eval']:.2f} of lm-eval's time")


if __name__ == "__main__":
    main()
