"""What may change when a run resumes, and what would make it another run."""

import json
from typing import Any

from samestep.config import Recipe, load_recipe
from samestep.console import warn
from samestep.data.corpus import fingerprint_as_released
from samestep.errors import InputError
from samestep.training.job import Job

# Besides these, the tokenizer, the data and a pretrained model must have the same content.
FIXED = (
    "seed",
    "train.batch_tokens",
    "data.kind",
    "data.seq_len",
    "data.shuffle",
    "optim.name",
    "tuning",
    "model.init",
)
FREE = ("tuning.frozen_precision", "optim.implementation")
NOTICED = ("optim", "schedule")

_NOT_THE_MODEL = ("transformers_version", "_name_or_path", "dtype", "use_cache")
# Keys that change the training rows, to name the cause when those differ.
_ROW_KEYS = ("data.val_fraction", "data.chat", "data.val")
# The rules by which chat records become rows. A run of the first release names none.
_CHAT_RULES = 2
_CORRECTED = (
    "the release that began this run made wrong rows of some of its records. The data is unchanged, and "
    "the run goes on with the corrected rows, so in this epoch it may repeat some examples and miss others. "
    "`samestep inspect` shows them; a new run_dir trains on them from the start."
)


def identity_of(job: Job) -> dict[str, Any]:
    """The contents that a run is made of, wherever their files lie."""
    base, model = job.spec.pretrained, job.recipe.model
    config = json.loads(job.spec.config.to_json_string(use_diff=False))
    return {
        "tokenizer": job.corpus.tokenizer.fingerprint,
        "data": job.corpus.fingerprint,
        **({"chat_rules": _CHAT_RULES} if job.recipe.data.kind == "chat" else {}),
        "base_model": base
        and {"name": base.place, "revision": model.revision, "fingerprint": base.fingerprint},
        "model_config": {key: value for key, value in config.items() if key not in _NOT_THE_MODEL},
    }


def changes_since(before: dict[str, Any], job: Job, identity: dict[str, Any]) -> list[str]:
    """Notices of what has changed since `before`, a run's record or a checkpoint's state. May refuse."""
    old, new = _flat(load_recipe(before["recipe"])), _flat(job.recipe)
    changed = [key for key in new if old.get(key) != new[key] and key not in FREE]

    def told(key: str) -> str:
        return f"{key}: {json.dumps(old.get(key))} before, {json.dumps(new[key])} now"

    if key := _first_under(changed, FIXED):
        raise _another_run(job, told(key))
    is_corrected = _rows_were_corrected(before["identity"], identity, job)
    known = before["identity"] | ({"data": identity["data"]} if is_corrected else {})
    if difference := _other_content(known, identity, _first_under(changed, _ROW_KEYS)):
        raise _another_run(job, difference)
    if is_corrected and "progress" in before:  # a checkpoint, so something will be trained
        warn(_CORRECTED)

    notices = [told(key) for key in changed if _first_under([key], NOTICED)]
    if before["steps"] != job.steps:
        notices.append(f"train.steps: {before['steps']} before, {job.steps} now; the schedule follows")
    return notices


def _rows_were_corrected(old: dict[str, Any], new: dict[str, Any], job: Job) -> bool:
    """Whether the rows differ only because the first release made others of the very same records."""
    if "chat_rules" in old or "chat_rules" not in new or old["data"] == new["data"]:
        return False
    return old["data"] == fingerprint_as_released(job.recipe, job.corpus.tokenizer)


def _other_content(old: dict[str, Any], new: dict[str, Any], row_key: str | None) -> str | None:
    if (old["base_model"] or {}).get("fingerprint") != (new["base_model"] or {}).get("fingerprint"):
        began = old["base_model"]["name"] if old["base_model"] else "scratch"
        return f"model.pretrained: these are not the weights that the run began from ({began})"

    old_config, new_config = old["model_config"], new["model_config"]
    if old_config["model_type"] != new_config["model_type"]:
        return f"model.arch: {old_config['model_type']} before, {new_config['model_type']} now"
    if old["tokenizer"] != new["tokenizer"]:
        return "tokenizer: its vocabulary or rules differ (with chars, the text's alphabet does)"
    if old["data"] != new["data"]:
        cause = f", and {row_key} has changed" if row_key else ""
        return f"data.train: the content or the mix of the training rows differs{cause}"

    for key, value in new_config.items():
        if old_config.get(key, value) != value:  # another Transformers may know more keys, or fewer
            return f"model.config.{key}: {json.dumps(old_config[key])} before, {json.dumps(value)} now"
    return None


def _another_run(job: Job, difference: str) -> InputError:
    return InputError(
        f"{difference}. That is another run than the one in {job.recipe.run_dir}. Undo the change to resume "
        "it, or choose a new run_dir."
    )


def _first_under(keys: list[str], sections: tuple[str, ...]) -> str | None:
    return next((key for key in keys for section in sections if f"{key}.".startswith(f"{section}.")), None)


def _flat(recipe: Recipe) -> dict[str, Any]:
    def walk(prefix: str, tree: dict[str, Any]) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for key, value in tree.items():
            flat |= walk(f"{prefix}{key}.", value) if isinstance(value, dict) else {prefix + key: value}
        return flat

    return walk("", recipe.model_dump(mode="json"))
