"""The model card: how a model was trained, on what, and how well it does."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from samestep.checkpoint.run_folder import Line, RunFolder
from samestep.config import Recipe
from samestep.config.data import Source
from samestep.console import warn
from samestep.errors import first_line
from samestep.publishing.privacy import (
    is_hub_id,
    last_name,
    local_paths,
    public_line,
    public_name,
    public_recipe,
    without_folders,
    without_tokens,
)

CARD = "README.md"
CURVE = "loss.png"

_SCORES = ("val_loss", "val_perplexity", "val_bpb", "val_dpo_loss", "val_reward_", "hellaswag/", "tasks/")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def write_card(
    run: RunFolder,
    folder: Path,
    step: int | None = None,
    *,
    repo_id: str | None = None,
    revision: str = "main",
    has_code: bool = False,
) -> None:
    """Write the card and the curve of the run up to `step`, or up to its final model, into a model folder.

    `repo_id` and `revision` say where the model is going, for the card's title and example.
    """
    record, recipe = run.record(), run.recipe()
    paths = local_paths(recipe, run)
    if step is None and isinstance(record.get("model_step"), int):
        step = record["model_step"]
    lines = [public_line(line, paths) for line in run.metrics() if step is None or line["step"] <= step]
    if step is None:
        step = lines[-1]["step"] if lines else 0
    name = repo_id or recipe.hub.repo_id or last_name(str(run.path.absolute()))

    folder.mkdir(parents=True, exist_ok=True)
    paragraphs = [
        _front_matter(recipe, run),
        f"# {code(name)}",
        *_summary(recipe, run, step, lines),
        *_usage(name, revision, chat=recipe.data.kind != "text", has_code=has_code),
        *_scores(lines),
        *_curve(last_name(name), lines, folder / CURVE),
        *_samples(run, step),
        *_data(recipe, [without_folders(note, paths) for note in record.get("data_notes", [])]),
        "## Recipe",
        "Local files and folders are given by their last name only.",
        block(_yaml(public_recipe(recipe, run)), "yaml"),
        *_versions(record.get("versions", {})),
    ]
    (folder / CARD).write_text(without_tokens("\n\n".join(paragraphs)) + "\n", encoding="utf-8")


def _front_matter(recipe: Recipe, run: RunFolder) -> str:
    """The Hub links and checks these values, so nothing but a well-formed id goes in."""
    fields: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["samestep"],
    }
    if recipe.model.pretrained and is_hub_id(recipe.model.pretrained, run):
        fields["base_model"] = recipe.model.pretrained
    sources = [source for phase in recipe.by_phase().values() for source in phase.data.train]
    if datasets := {source.hub for source in sources if source.hub and is_hub_id(source.hub, run)}:
        fields["datasets"] = sorted(datasets)
    return f"---\n{_yaml(fields)}---"


def _summary(recipe: Recipe, run: RunFolder, step: int, lines: list[Line]) -> list[str]:
    record = run.record()
    if recipe.model.pretrained:
        base = code(public_name(recipe.model.pretrained, run))
        origin = f"Tuned from {base}, by the {code(recipe.tuning.method)} method,"
    else:
        origin = f"A {code(recipe.model.arch)} model, trained from scratch"

    planned = record.get("steps") or step
    rows = [["Steps", f"{step:,}" if step >= planned else f"{step:,} of {planned:,} planned"]]
    if lines:
        rows.append(["Tokens", f"{lines[-1].get('tokens', 0):,}"])
    if isinstance(record.get("parameters"), int):
        label = "Parameters, before merging the adapters" if recipe.tuning.method == "lora" else "Parameters"
        rows.append([label, f"{record['parameters']:,}"])
    rows.append(["Training context", f"{recipe.longest_seq_len:,} tokens"])
    return [f"{origin} with samestep.", table(["Size", "Count"], rows)]


def _usage(name: str, revision: str, *, chat: bool, has_code: bool) -> list[str]:
    at = "" if revision == "main" else f", revision={revision!r}"
    at += ", trust_remote_code=True" * has_code
    prompt = [{"role": "user", "content": "Hello!"}] if chat else "Once upon a time"
    example = [
        "from transformers import pipeline",
        "",
        f"generate = pipeline('text-generation', model={name!r}{at})",
        f"print(generate({prompt!r}, max_new_tokens=32))",
    ]
    return ["## Use", block("\n".join(example), "python")]


def _scores(lines: list[Line]) -> list[str]:
    """The newest value of each score, with its step: a checkpoint may lie between two evaluations."""
    newest = {
        key: (value, line["step"])
        for line in lines
        for key, value in line.items()
        if key == "loss" or key.startswith(_SCORES)
    }
    rows = [[code(key), _number(value), f"{step:,}"] for key, (value, step) in sorted(newest.items())]
    return ["## Scores", table(["Score", "Value", "At step"], rows)] if rows else []


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"


def _curve(name: str, lines: list[Line], out: Path) -> list[str]:
    from samestep.publishing.figure import render

    if not any("loss" in line for line in lines):
        return []
    try:
        out.write_bytes(render({name: lines}, "step", "png"))
    except Exception as error:  # a model without its picture is still worth having
        warn(f"the model card has no curve: {first_line(error)}")
        return []
    return ["## Curves", f"![Training curves]({out.name})"]


def _samples(run: RunFolder, step: int) -> list[str]:
    samples = [sample for sample in run.samples() if sample["step"] <= step]
    if not samples:
        return []

    newest = samples[-1]["step"]
    paragraphs = ["## Samples", f"Generated at step {newest:,}."]
    for sample in samples:
        if sample["step"] == newest:
            paragraphs += ["Prompt:", block(sample["prompt"]), "Reply:", block(sample["reply"])]
    return paragraphs


def _data(recipe: Recipe, notes: list[str]) -> list[str]:
    mixes = [(f"Training after step {phase.start:,}", phase.data.train or []) for phase in recipe.phases]
    rows = [
        [use, code(_source_name(source)), _weight(source, sources)]
        for use, sources in [("Training", recipe.data.train), *mixes, ("Validation", recipe.data.val)]
        for source in sources
    ]
    return [
        "## Data",
        table(["Use", "Source", "Weight"], rows),
        *([block("\n".join(notes))] if notes else []),
    ]


def _weight(source: Source, sources: list[Source]) -> str:
    return f"{source.weight or 1:g}" if any(other.weight for other in sources) else "all rows"


def _source_name(source: Source) -> str:
    if source.path is not None:
        return source.fetch or last_name(source.path)
    place = source.hub or ""
    return ", ".join(filter(None, [without_folders(place, []), source.name, source.split]))


def _versions(versions: dict[str, str]) -> list[str]:
    named = [code(f"{library} {version}") for library, version in versions.items()]
    return [f"Versions: {', '.join(named)}."] if named else []


def _yaml(tree: dict[str, Any]) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, width=100)


def code(text: str) -> str:
    """A code span, on one line. Code is the one place where no renderer reads a user's text as markup."""
    text = " ".join(_printable(text).split())
    ticks = _more_backticks_than(text, at_least=1)
    return f"{ticks} {text} {ticks}" if "`" in text or not text else f"{ticks}{text}{ticks}"


def block(text: str, language: str = "text") -> str:
    fence = _more_backticks_than(text, at_least=3)
    lines = _printable(text).removesuffix("\n")
    return f"{fence}{language}\n{lines}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    # A bar ends a cell even inside code, and renderers disagree on how to escape one after a backslash.
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "¦") for cell in line) + " |" for line in lines)


def _printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))


def _more_backticks_than(text: str, *, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
