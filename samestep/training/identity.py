"""What may change when a run resumes, and what would make it another run."""

import json
import math
from collections.abc import Iterable
from typing import Any

from samestep.config import Recipe, load_recipe
from samestep.console import warn
from samestep.data.chat.sources import fingerprint_as_released
from samestep.data.phases import Phases
from samestep.data.tokenizers import Tokenizer
from samestep.errors import InputError
from samestep.model.spec import ModelSpec
from samestep.objectives.base import Objective
from samestep.optim.rules import UpdateRule

# Besides these, the tokenizer, the data and a pretrained model must have the same content.
FIXED = (
    "seed",
    "train.batch_tokens",
    "data.kind",
    "data.seq_len",
    "data.shuffle",
    "data.isolate_documents",
    "optim.name",
    "tuning",
    "model.init",
    "model.add_tokens",
)
FREE = ("tuning.frozen_precision", "optim.implementation", "objective.teacher", "tuning.adapter")
NOTICED = ("objective", "optim", "schedule")

_CONTEXT = "max_position_embeddings"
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


def identity_of(spec: ModelSpec, phases: Phases, teacher: ModelSpec | None = None) -> dict[str, Any]:
    """The contents that a run is made of, wherever their files lie."""
    base, recipe, corpus = spec.pretrained, spec.recipe, phases.corpus
    config = json.loads(spec.config.to_json_string(use_diff=False))
    return {
        "tokenizer": corpus.tokenizer.fingerprint,
        "data": corpus.fingerprint,
        "phases": [[phase.start, phase.fingerprint] for phase in phases if phase.start],
        **({"chat_rules": _CHAT_RULES} if recipe.data.kind == "chat" else {}),
        "base_model": base
        and {"name": base.place, "revision": recipe.model.revision, "fingerprint": base.fingerprint},
        **({"adapter": spec.adapter.fingerprint} if spec.adapter else {}),
        **({"teacher": teacher.pretrained.fingerprint} if teacher and teacher.pretrained else {}),
        "model_config": {key: value for key, value in config.items() if key not in _NOT_THE_MODEL},
    }


def code_of(
    objective: Objective | None, rule: UpdateRule, evals: Iterable[str], spec: ModelSpec
) -> dict[str, Any]:
    """The classes of the caller's code, and those of their settings that are plain values."""
    code: dict[str, Any] = {"evals": sorted(evals) or None, "model": spec.code_fingerprint}
    if objective is not None:
        code |= {"objective": type(objective).__name__, **_plain("objective", vars(objective))}
    if rule.own:
        code |= {"optimizer": rule.name, **_plain("optimizer", rule.settings)}
    return {key: value for key, value in code.items() if value is not None}


def changes_since(
    before: dict[str, Any], now: dict[str, Any], recipe: Recipe, tokenizer: Tokenizer
) -> list[str]:
    """Notices of what has changed since `before`, a run's record or a checkpoint's state. May refuse."""
    old, new = _flat(load_recipe(before["recipe"])), _flat(recipe)
    changed = [key for key in new if old.get(key) != new[key] and key not in FREE]
    old_code, code = before.get("code") or {}, now["code"]
    _require_same_code(old_code, code, recipe)
    if key := _first_under(changed, FIXED):
        raise _another_run(recipe, _told(key, old, new))

    was, identity = before["identity"], now["identity"]
    # The rows may differ only because the first release made others of the very same records.
    is_corrected = "chat_rules" not in was and "chat_rules" in identity and was["data"] != identity["data"]
    is_corrected = is_corrected and was["data"] == fingerprint_as_released(recipe, tokenizer)
    known = was | ({"data": identity["data"]} if is_corrected else {})
    if difference := _other_content(known, identity, _first_under(changed, _ROW_KEYS)):
        raise _another_run(recipe, difference)
    _require_same_phases(was, identity, before.get("progress", {}).get("step", before["steps"]), recipe)
    if is_corrected and "progress" in before:  # a checkpoint, so something will be trained
        warn(_CORRECTED)

    notices = [_told(key, old, new) for key in changed if _first_under([key], NOTICED)]
    notices += [_told(key, old_code, code) for key in old_code | code if old_code.get(key) != code.get(key)]
    if before["steps"] != now["steps"]:
        notices.append(f"train.steps: {before['steps']} before, {now['steps']} now; the schedule follows")
    return notices


def require_same_fork(before: dict[str, Any], recipe: Recipe) -> None:
    """Or a fork that was given the folder of another run would go on with that one."""
    if recipe.fork and before["recipe"].get("fork") != recipe.fork.model_dump():
        raise InputError(
            f"fork: {recipe.run_dir} holds a run that did not begin as this fork. Choose a new run_dir or, "
            "to resume that run, set fork=null."
        )


def require_own_repository(parent: dict[str, Any], recipe: Recipe) -> None:
    if recipe.hub.repo_id and recipe.hub.repo_id == load_recipe(parent["recipe"]).hub.repo_id:
        raise InputError(
            f"hub.repo_id: the fork would overwrite its parent's {recipe.hub.repo_id}. Name another."
        )


def validates_alike(before: dict[str, Any], now: dict[str, Any]) -> bool:
    if "validation_fingerprint" in before:
        return before["validation_fingerprint"] == now["validation_fingerprint"]
    old, new = (load_recipe(record["recipe"]) for record in (before, now))  # 0.1.0 stored none
    return (old.eval.tokens, old.data.val) == (new.eval.tokens, new.data.val)


def _require_same_code(old: dict[str, Any], new: dict[str, Any], recipe: Recipe) -> None:
    if missing := [key for key in ("objective", "optimizer") if key in old and key not in new]:
        what = " and ".join(f"the {key} {old[key]}" for key in missing)
        raise InputError(
            f"{recipe.run_dir} was started from Python with {what}. To resume it, give `samestep.Trainer` "
            f"the same {' and '.join(f'`{key}=`' for key in missing)}."
        )
    for key in ("objective", "optimizer"):
        if old.get(key) != new.get(key):
            raise _another_run(recipe, f"{key}: {old.get(key, 'the built-in one')} before, {new[key]} now")
    if old.get("model") != new.get("model"):
        raise _another_run(
            recipe,
            "model.pretrained: its own code (--trust-remote-code) is not what the run began with",
        )


def _require_same_phases(old: dict[str, Any], new: dict[str, Any], step: int, recipe: Recipe) -> None:
    was, now = ({start: rows for start, rows in one.get("phases", []) if start < step} for one in (old, new))
    if changed := [start for start in sorted(was | now) if was.get(start) != now.get(start)]:
        raise _another_run(
            recipe,
            f"phases: the rows from step {changed[0]} on differ, and the run is at step {step}. Only a phase "
            "that has not begun may change",
        )


def _told(key: str, old: dict[str, Any], new: dict[str, Any]) -> str:
    return f"{key}: {json.dumps(old.get(key))} before, {json.dumps(new.get(key))} now"


def _plain(section: str, values: dict[str, Any]) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(is_plain, value))
        return type(value) in (bool, int) or (type(value) is float and math.isfinite(value))

    kept = {key: value for key, value in values.items() if is_plain(value) and not key.startswith("_")}
    return json.loads(json.dumps({f"{section}.{key}": value for key, value in kept.items()}))


def _other_content(old: dict[str, Any], new: dict[str, Any], row_key: str | None) -> str | None:
    if (old["base_model"] or {}).get("fingerprint") != (new["base_model"] or {}).get("fingerprint"):
        began = old["base_model"]["name"] if old["base_model"] else "scratch"
        return f"model.pretrained: these are not the weights that the run began from ({began})"

    if old.get("adapter") != new.get("adapter"):
        return "tuning.adapter: this is not the adapter that the run began from"
    if old.get("teacher", new.get("teacher")) != new.get("teacher", old.get("teacher")):
        return "objective.teacher: these are not the weights that the run has learnt from"

    old_config, new_config = old["model_config"], new["model_config"]
    if old_config["model_type"] != new_config["model_type"]:
        return f"model.arch: {old_config['model_type']} before, {new_config['model_type']} now"
    if old["tokenizer"] != new["tokenizer"]:
        return "tokenizer: its vocabulary or rules differ (with chars, the text's alphabet does)"
    if old["data"] != new["data"]:
        cause = f", and {row_key} has changed" if row_key else ""
        return f"data.train: the content or the mix of the training rows differs{cause}"

    # Plain rotary positions do not depend on their limit, so a later phase may raise it.
    if (new_config.get("rope_parameters") or {}).get("rope_type") == "default":
        old_config = old_config | {_CONTEXT: max(old_config.get(_CONTEXT, 0), new_config.get(_CONTEXT, 0))}
    for key, value in new_config.items():
        if old_config.get(key, value) != value:  # another Transformers may know more keys, or fewer
            return f"model.config.{key}: {json.dumps(old_config[key])} before, {json.dumps(value)} now"
    return None


def _another_run(recipe: Recipe, difference: str) -> InputError:
    if recipe.fork:
        return InputError(
            f"{difference}. A fork goes on with the model and the rows of {recipe.fork.run}, and keeps "
            "them. Undo the change; `phases` can change the data from the fork's step on."
        )
    return InputError(
        f"{difference}. That is another run than the one in {recipe.run_dir}. Undo the change to resume "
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
