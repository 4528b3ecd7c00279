"""Show the keys that differ between runs, beside each one's last and best metrics, tokens and time."""

import argparse
import json
import shutil
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.evaluation.compare import Comparison, Point

MAX_CELL = 48
ABSENT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, finished or not")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with whole values")


def run(args: argparse.Namespace) -> None:
    from samestep.evaluation.compare import compare

    found = compare(args.runs)
    print(json.dumps(found.as_dict()) if args.json else _table(list(_rows(found))))


def _rows(found: "Comparison") -> Iterator[list[str]]:
    runs, gap = found.runs, [""] * (1 + len(found.runs))
    yield ["", *(run.name for run in runs)]
    yield ["status", *(run.status for run in runs)]
    yield ["step", *(f"{run.step:,} of {run.steps:,}" for run in runs)]
    yield ["tokens", *(f"{run.tokens:,}" for run in runs)]
    yield ["train_time", *(str(timedelta(seconds=round(run.train_time))) for run in runs)]

    if found.differences:
        yield gap
    for key, values in found.differences.items():
        yield [key, *map(_setting, values)]

    if names := dict.fromkeys(name for run in runs for name in run.metrics):
        yield gap
    for name in names:
        metrics = [run.metrics.get(name) for run in runs]
        yield [name, *(_point(metric.last if metric else None) for metric in metrics)]
        for which in ["best"] if any(metric and metric.best for metric in metrics) else ["min", "max"]:
            yield [f"  {which}", *(_point(getattr(metric, which, None)) for metric in metrics)]


def _setting(value: Any) -> str:
    """Cut in the middle, since paths and templates may differ at either end."""
    plain = isinstance(value, str) and value.isprintable()
    text = ABSENT if value is None else value if plain else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_CELL else f"{text[: MAX_CELL // 3]}...{text[-MAX_CELL // 2 :]}"


def _point(point: "Point | None") -> str:
    if point is None:
        return ABSENT
    return f"{'not finite' if point.value is None else format(point.value, '#.5g')} @{point.step}"


def _table(rows: list[list[str]]) -> str:
    """A column for each run. Those that the terminal has no room for go below, in tables of their own."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    room, pages = shutil.get_terminal_size((160, 0)).columns, [[0, 1]]
    for column in range(2, len(widths)):
        if sum(widths[other] for other in [*pages[-1], column]) > room:
            pages.append([0])
        pages[-1].append(column)

    return "\n\n".join(
        "\n".join("".join(row[column].ljust(widths[column]) for column in page).rstrip() for row in rows)
        for page in pages
    )
