"""Scoring a finished model."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Literal, get_args

from samestep.checkpoint.run_folder import RunFolder
from samestep.config.evaluation import STREAMED, Convention
from samestep.data.reading import find_files, read_documents
from samestep.errors import InputError, prefixed
from samestep.evaluation.chat import ChatScores, chat_scores
from samestep.evaluation.harness.scoring import Harness, HarnessScores
from samestep.evaluation.hellaswag import HellaSwag, HellaSwagScores, read_items
from samestep.evaluation.text_loss import TextLoss, text_loss
from samestep.files import PathLike, user_path
from samestep.inference.loading import LoadedModel, Precision, load

Task = Literal["hellaswag", "loss", "harness", "chat"]

DEFAULT_SEQ_LEN = 1024
CPU_BATCH_TOKENS = 1024  # larger batches only add padding there
ACCELERATOR_BATCH_TOKENS = 8192


def evaluate(
    model: PathLike,
    task: Task = "hellaswag",
    *,
    data: PathLike | None = None,
    limit: int | None = None,
    convention: Convention = "both",
    field: str | None = None,
    seq_len: int | None = None,
    tasks: str | Sequence[str] = (),
    task_folder: PathLike | None = None,
    fewshot: int | None = None,
    batch_tokens: int | None = None,
    tokenizer: str | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    trust_remote_code: bool = False,
    against: PathLike | None = None,
    max_new_tokens: int | None = None,
) -> HellaSwagScores | TextLoss | HarnessScores | ChatScores:
    """Score a Hub model, a model folder or a run: `HellaSwagScores`, or a `TextLoss` for the task `loss`.

    `data` is a file, folder or glob, of which the first `limit` items or documents are used. HellaSwag's
    default is the Hub's validation set, scored by `convention`. The loss is of each record's `field`, in rows
    of `seq_len`: by default a run's own, else the model's context up to 1,024. `batch_tokens` changes only
    speed and memory. `precision="auto"` is bf16 on a GPU that has it, and fp32 elsewhere.
    `trust_remote_code` lets the model's own code run, and never a task's.

    With `tasks`, the task is `harness` and the result `HarnessScores`. They are lm-evaluation-harness's or
    from the YAML files in `task_folder`, in a list or between commas, each with `fewshot` examples.

    The task `chat` gives `ChatScores` for the conversations in `data`, with those of the model `against`
    beside them. A reply that has not ended after `max_new_tokens`, by default 256, did not stop.
    """
    for name, word, known in [
        ("task", task, get_args(Task)),
        ("convention", convention, get_args(Convention)),
    ]:
        if word not in known:
            raise InputError(f"{name}: {word!r} is none of {', '.join(known)}.")
    counts = {
        "limit": limit,
        "seq_len": seq_len,
        "batch_tokens": batch_tokens,
        "max_new_tokens": max_new_tokens,
    }
    for name, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"{name}: should be at least 1, not {count}.")
    path = None if data is None else os.fspath(data)
    load_any = partial(
        load, tokenizer=tokenizer, device=device, precision=precision, trust_remote_code=trust_remote_code
    )
    load_model = partial(load_any, model)

    if task == "chat":
        if path is None:
            raise InputError(
                "data: the task chat needs conversations. Name a file, folder or glob by --data."
            )
        if tasks or task_folder or fewshot is not None or field or seq_len or convention != "both":
            raise InputError(
                "the task chat takes no tasks, task_folder, fewshot, field, seq_len or convention."
            )
        models = [os.fspath(name) for name in (model, against) if name is not None]
        return chat_scores(load_any, models, path, limit, max_new_tokens or STREAMED.max_new_tokens)
    if against is not None or max_new_tokens:
        raise InputError(
            "against and max_new_tokens belong to the task chat. Add --task chat, or leave them out."
        )

    names = [name.strip() for name in (tasks.split(",") if isinstance(tasks, str) else tasks) if name.strip()]
    if names or task == "harness" or task_folder is not None or fewshot is not None:
        if not names:
            raise InputError("tasks: name the harness's tasks to score, as in --tasks arc_easy,piqa.")
        if task == "loss" or path or field or seq_len or convention != "both":
            raise InputError(
                "tasks: each has its own data. Leave out task, data, field, seq_len and convention."
            )
        if fewshot is not None and fewshot < 0:
            raise InputError(f"fewshot: should be at least 0, not {fewshot}.")
        loaded = load_model()
        with prefixed("tasks"):
            harness = Harness(
                names,
                loaded.tokenizer,
                folder=None if task_folder is None else os.fspath(task_folder),
                limit=limit,
                fewshot=fewshot,
                stop_ids=loaded.stop_ids,
                context=loaded.scorer.context,
            )
        return harness.scores(loaded.scorer, batch_tokens or default_batch_tokens(loaded))

    if task == "hellaswag":
        if field or seq_len:
            raise InputError("field and seq_len belong to the task loss. Leave them out for HellaSwag.")
        items = read_items(path, limit)
        loaded = load_model()
        hellaswag = HellaSwag(items, loaded.tokenizer, convention)
        return hellaswag.scores(loaded.scorer, batch_tokens or default_batch_tokens(loaded))

    if convention != "both":
        raise InputError("convention belongs to the task hellaswag. Leave it out for the loss.")
    if path is None:
        raise InputError("data: the task loss needs a text to score. Name a file, folder or glob by --data.")
    files = find_files(path)
    loaded = load_model()
    return text_loss(
        loaded.scorer,
        loaded.tokenizer,
        islice((document for file in files for document in read_documents(file, field)), limit),
        seq_len=_seq_len(seq_len, RunFolder(user_path(model)), loaded.scorer.context),
        batch_tokens=batch_tokens or default_batch_tokens(loaded),
    )


def default_batch_tokens(loaded: LoadedModel) -> int:
    return CPU_BATCH_TOKENS if loaded.model.device.type == "cpu" else ACCELERATOR_BATCH_TOKENS


def _seq_len(asked: int | None, run: RunFolder, context: int | None) -> int:
    if asked and context and asked > context:
        raise InputError(f"seq_len: {asked} is more than the model's context. Choose {context} or less.")
    if asked:
        return asked
    if run.record_file.is_file():
        return run.recipe().data.seq_len
    return min(context or DEFAULT_SEQ_LEN, DEFAULT_SEQ_LEN)
