"""HellaSwag's scoring time in samestep and in lm-eval: one convention, the same items and model, fp32.

Needs `pip install "lm-eval[hf]"`. Neither time includes loading the model or reading the file; both include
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
from samestep.evaluation.hellaswag import HellaSwag, Item, read_items
from samestep.inference.loading import LoadedModel, load

MODEL = "openai-community/gpt2"

Timing = tuple[float, int, int]  # seconds, and the items right by acc and by acc_norm


def time_samestep(loaded: LoadedModel, items: Sequence[Item]) -> Timing:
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
    records = [{**item.record.fields, "endings": item.endings, "label": item.label} for item in items]
    data.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")

    task = {
        "include": str(own_task),
        "task": "hellaswag_file",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"validation": str(data)}},
        "training_split": None,
    }
    (folder / "hellaswag_file.yaml").write_text(json.dumps(task), encoding="utf-8")


def measure(
    data: str | None = None,
    *,
    model: str = MODEL,
    limit: int | None = None,
    device: str = "cpu",
    batch_size: int = 16,
    repeats: int = 1,
) -> dict[str, Any]:
    """Each program's median seconds and its counts, and samestep's share of lm-eval's time."""
    items = read_items(data, limit)
    loaded = load(model, tokenizer=None, device=device, precision="fp32")

    timings: dict[str, list[Timing]] = {"samestep": [], "lm_eval": []}
    for _ in range(repeats):
        timings["samestep"].append(time_samestep(loaded, items))
        timings["lm_eval"].append(time_lm_eval(model, items, device, batch_size))

    report: dict[str, Any] = {"model": model, "items": len(items), "device": device}
    report["threads"] = torch.get_num_threads()
    for name, runs in timings.items():
        seconds, acc, acc_norm = zip(*runs, strict=True)
        report[name] = {"seconds": statistics.median(seconds), "acc": acc[0], "acc_norm": acc_norm[0]}
    return report | {"time_ratio": report["samestep"]["seconds"] / report["lm_eval"]["seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", nargs="?", help="a file of items; the Hub's validation set if left out")
    parser.add_argument("--model", default=MODEL, help="a Hub id or a model folder")
    parser.add_argument("--limit", type=int, help="use only the first items")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-size", type=int, default=16, help="lm-eval's")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each, in turn; the median is shown")
    args = parser.parse_args()

    quiet_libraries()
    print(json.dumps(measure(**vars(args)), indent=2))


if __name__ == "__main__":
    main()
