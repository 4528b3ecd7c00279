"""Score a model on HellaSwag, lm-evaluation-harness's tasks, any text, or conversations."""

import argparse
import json
import math
from collections.abc import Iterator, Mapping

from samestep.cli._arguments import add_model, keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--task",
        default="hellaswag",
        choices=["hellaswag", "loss", "harness", "chat"],
        help="default: hellaswag, or harness with --tasks",
    )
    parser.add_argument(
        "--data", metavar="FILE", help="a file, folder or glob; HellaSwag's default is the Hub"
    )
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N items or documents")
    parser.add_argument(
        "--batch-tokens", type=int, metavar="N", help="tokens run at once; lower it to save memory"
    )
    parser.add_argument("--json", action="store_true", help="print the scores as one JSON object")

    parser.add_argument_group("hellaswag").add_argument(
        "--convention",
        default="both",
        choices=["both", "nanogpt", "harness"],
        help="score as build-nanogpt does, as lm-evaluation-harness does, or both ways (the default)",
    )
    loss = parser.add_argument_group("loss")
    loss.add_argument("--field", metavar="NAME", help="the field of each record that holds the text")
    loss.add_argument(
        "--seq-len",
        type=int,
        metavar="N",
        help="tokens in a row (default: a run's own, else the model's context up to 1024)",
    )
    chat = parser.add_argument_group("chat")
    chat.add_argument("--against", metavar="MODEL", help="another model to show beside it, such as its base")
    chat.add_argument(
        "--max-new-tokens", type=int, metavar="N", help="a longer reply did not stop (default: 256)"
    )
    harness = parser.add_argument_group("harness")
    harness.add_argument("--tasks", default=(), metavar="A,B", help="lm-evaluation-harness's tasks or groups")
    harness.add_argument("--task-folder", metavar="FOLDER", help="of YAML task files of your own")
    harness.add_argument(
        "--fewshot", type=int, metavar="N", help="solved examples (default: each task's own)"
    )


def run(args: argparse.Namespace) -> None:
    from samestep.evaluation.evaluate import evaluate

    scores = evaluate(**keywords(args)).as_dict()
    if args.json:  # which has no NaN
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in scores.items()}))
    else:
        by_task = {"hellaswag": _hellaswag_lines, "loss": _loss_lines, "chat": _chat_lines}
        lines = _task_lines if args.tasks else by_task[args.task]
        print(*lines(scores), sep="\n")


def _task_lines(scores: Mapping[str, float]) -> Iterator[str]:
    shown = [name for name in scores if not name.partition(",")[0].endswith("_stderr")]
    for name in shown:
        metric, comma, rest = name.partition(",")
        error = scores.get(f"{metric}_stderr{comma}{rest}")
        yield f"{name:<{max(map(len, shown))}}  {scores[name]:.4f}" + (
            "" if error is None else f" ± {error:.4f}"
        )


def _hellaswag_lines(scores: Mapping[str, float]) -> Iterator[str]:
    items = scores["items"]
    yield f"HellaSwag, {items:,} items, with standard errors"
    for prefix, convention in [("", "build-nanogpt"), ("harness_", "lm-evaluation-harness")]:
        for name in (f"{prefix}acc", f"{prefix}acc_norm"):
            if name in scores:
                share, error = scores[name], scores[f"{name}_stderr"]
                right = round(share * items)
                yield f"  {convention:<22} {name:<17} {share:.4f} ± {error:.4f}  ({right:,} right)"


def _chat_lines(scores: Mapping[str, float]) -> Iterator[str]:
    compared = "against_loss" in scores
    yield f"{scores['conversations']:,} conversations, {scores['tokens']:,} tokens of replies"
    yield f"{'':<14}{'model':>9}" + f"{'against':>9}{'change':>9}" * compared
    for name in ("loss", "exact_match", "stop_rate"):
        own, other = scores[name], scores.get(f"against_{name}", 0)
        yield f"  {name:<12}{own:>9.4f}" + f"{other:>9.4f}{own - other:>+9.4f}" * compared


def _loss_lines(scores: Mapping[str, float]) -> Iterator[str]:
    yield ", ".join(f"{name} {scores[name]:,}" for name in ("documents", "bytes", "tokens", "seq_len"))
    for name in ("loss", "perplexity", "bits_per_byte"):
        yield f"  {name:<14} {scores[name]:.4f}"
