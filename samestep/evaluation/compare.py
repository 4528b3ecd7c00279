"""What sets runs apart, and how well each did. Only `run.json` and `metrics.jsonl` are read."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from samestep.checkpoint.run_folder import RunFolder, open_runs, read_lines
from samestep.errors import prefixed
from samestep.files import PathLike

_TOTALS = ("step", "tokens", "train_time", "eval_time")
_NO_SCORE = re.compile(
    r"epoch|lr|grad_norm|loss_scale|tokens_per_s(_per_device)?|mfu|peak_memory_gib|data_wait_time"
    r"|hellaswag/items|.*_stderr(,.*)?"
)
_LOWER_IS_BETTER = re.compile(r"(^|[/_])(loss|perplexity|bpb|bits_per_byte)($|[/_,])")
_HIGHER_IS_BETTER = re.compile(r"(^|[/_])(acc|accuracy|exact_match|f1)($|[/_,])")
_FACTS = ("layout", "processes", "precision", "parameters", "data_fingerprint", "validation_fingerprint")


@dataclass(frozen=True)
class Point:
    value: float | None  # None where it was not finite
    step: int


@dataclass(frozen=True)
class Metric:
    """`best` is `min` or `max` where the name says which way is better, as `loss` and `acc` do."""

    last: Point
    best: Point | None
    min: Point | None
    max: Point | None


@dataclass(frozen=True)
class RunSummary:
    name: str
    run_dir: str
    status: str
    steps: int  # planned
    step: int = 0
    tokens: int = 0
    train_time: float = 0.0  # seconds
    eval_time: float = 0.0
    metrics: dict[str, Metric] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    runs: list[RunSummary]
    differences: dict[str, list[Any]]  # a dotted key's value in each run; None where it has none

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def compare(runs: PathLike | Sequence[PathLike]) -> Comparison:
    """The keys that differ between runs, finished or not, and each one's metrics, tokens and time.

    Beside the recipe's keys, those under `code.` are the caller's own objective and optimizer, and those
    under `run.` are the layout, the size of the model, and the fingerprints of the data.
    """
    folders = open_runs(runs)
    settings = [dict(_settings(run)) for run in folders.values()]
    keys = dict.fromkeys(key for own in settings for key in own)
    values = {key: [own.get(key) for own in settings] for key in keys}
    return Comparison(
        [_summary(name, run) for name, run in folders.items()],
        {key: each for key, each in values.items() if any(value != each[0] for value in each)},
    )


def _settings(run: RunFolder) -> Iterator[tuple[str, Any]]:
    record = run.record()
    with prefixed(f"the recipe of {run.path}"):
        recipe = run.recipe()  # so a key that an older version lacked has its default

    tree = recipe.model_dump(mode="json", exclude={"run_dir"})
    tree |= {"code": record.get("code"), "run": {key: record.get(key) for key in _FACTS}}
    for key, value in tree.items():
        yield from _flattened(key, value)


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(f"{key}.{name}", inner)
    else:
        yield key, value


def _summary(name: str, run: RunFolder) -> RunSummary:
    totals: dict[str, Any] = {}
    series: dict[str, list[Point]] = {}
    for line in read_lines(run.metrics_file):
        for key, value in line.items():
            finite = type(value) in (int, float) and math.isfinite(value)
            if key in _TOTALS:
                totals |= {key: value} if finite else {}
            elif (value is None or type(value) in (int, float)) and not _NO_SCORE.fullmatch(key):
                series.setdefault(key, []).append(Point(value if finite else None, line["step"]))

    record, metrics = run.record(), {key: _metric(key, points) for key, points in series.items()}
    return RunSummary(name, str(run.path), record["status"], record["steps"], **totals, metrics=metrics)


def _metric(name: str, points: list[Point]) -> Metric:
    finite = [point for point in points if point.value is not None]
    least, most = (pick(finite, key=lambda point: point.value or 0, default=None) for pick in (min, max))

    # A source's name follows the measure, and a task's comes before it.
    measure = name.partition("/")[0] if name.startswith("val_") else name.rpartition("/")[2]
    best = least if _LOWER_IS_BETTER.search(measure) else most if _HIGHER_IS_BETTER.search(measure) else None
    return Metric(points[-1], best, least, most)
