"""Loading the harness's tasks so that no file runs code, and judging answers. No other file uses the harness.

Its own tasks are part of the installed package, and may use its Python. A user's task files are data. They
are indexed apart, so that none can hand other data or settings to a task that has code.
"""

import logging
import math
import os
import random
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import yaml
from jinja2.sandbox import SandboxedEnvironment

from samestep.console import is_main_process
from samestep.errors import InputError, first_line, suggestion
from samestep.files import user_path

with mock.patch.dict(os.environ):  # it would turn the Hub's client up to all cores, for good
    from lm_eval import utils
    from lm_eval.api import metrics
    from lm_eval.api.registry import metric_registry
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.tasks import TaskManager

HARNESS_SEED = 1234
MAX_GEN_TOKENS = 256

_ELSEWHERE = "samestep runs no code from a file. Score the run's model/ with `lm_eval` itself"
_KEYS_THAT_RUN_CODE = ("class", "hf_evaluate", "unsafe_code", "use_prompt")
_GREEDY_SETTINGS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}


class HarnessTask:
    """One task's requests, each as the harness's arguments: a context and a continuation, or so on."""

    def __init__(self, name: str, task: Any, limit: int | None, fewshot: int | None) -> None:
        self.name, self._task = name, task
        if getattr(task, "UNSAFE_CODE", False):
            raise InputError(f"it runs the code that the model writes, and {_ELSEWHERE}.")
        if getattr(task, "MULTIMODAL", False):
            raise InputError("it has images or sound. Choose a task of text.")

        if fewshot is not None and task.get_config("num_fewshot") != 0:  # as in the harness, a task's 0 stays
            task.set_config("num_fewshot", fewshot)
        task.set_fewshot_seed(HARNESS_SEED)
        with mock.patch("lm_eval.api.task.tqdm", lambda docs, **_: docs):
            task.build_all_requests(limit=limit)

        self.requests: list[tuple[str, Any]] = [(one.request_type, one.args) for one in task.instances]
        # Of the harness's own measures of a choice, only one asks whether it is the greedy one.
        plain_choice = task.OUTPUT_TYPE == "multiple_choice" and task.get_config("process_results") is None
        self.needs_greedy = not plain_choice or "exact_match" in task.aggregation()

    def judge(self, answers: Sequence[Any]) -> dict[str, Any]:
        """As the harness's evaluator does, which would build the requests anew, and fork to resample."""
        task, found = self._task, defaultdict(list)
        for request, answer in zip(task.instances, answers, strict=True):
            request.resps = [answer] * request.repeats
        task.apply_filters()

        for _, group in groupby(task.instances, lambda request: request.doc_id):
            requests = sorted(group, key=lambda request: request.idx)
            for name in requests[0].filtered_resps:
                results = [request.filtered_resps[name] for request in requests]
                for metric, value in task.process_results(requests[0].doc, results).items():
                    found[metric, name].append(value)

        if not found:
            raise InputError(f"none of its metrics suits the output_type {task.OUTPUT_TYPE}.")
        scores: dict[str, Any] = {"sample_len": max(map(len, found.values()))}
        for (metric, name), values in found.items():
            aggregate = task.aggregation().get(metric, metrics.mean)
            try:
                scores[f"{metric},{name}"] = aggregate(values)
            except OverflowError:  # an untrained model's perplexity, on text with few spaces
                scores[f"{metric},{name}"] = math.inf
            if aggregate is metrics.mean and len(values) > 1:
                scores[f"{metric}_stderr,{name}"] = metrics.mean_stderr(values)
        return scores


def load_tasks(
    names: Sequence[str], folder: str | None, limit: int | None, fewshot: int | None
) -> tuple[list[HarnessTask], dict[str, Any]]:
    """The tasks that these names stand for, and the groups among them by name."""
    own = TaskManager(include_path=folder and _checked_folder(folder), include_defaults=False)
    tasks: dict[str, HarnessTask] = {}
    groups: dict[str, Any] = {}
    for name in names:
        index = own if name in own.all_tasks else _installed()
        if name not in index.all_tasks:  # or it would be tried as a path
            hint = (
                suggestion(name, [*own.all_tasks, *index.all_tasks]) or " `lm_eval ls tasks` lists its own."
            )
            raise InputError(f"{name}: neither the harness nor the folder of task files has it.{hint}")

        with guarded(name):
            loaded = index.load(name)
        groups |= loaded["groups"]
        for leaf, task in loaded["tasks"].items():
            with guarded(leaf):
                tasks[leaf] = HarnessTask(leaf, task, limit, fewshot)
    return list(tasks.values()), groups


def rolling_windows(ids: list[int], first: int, length: int) -> Iterator[tuple[list[int], list[int]]]:
    """Contexts and endings that predict each of `ids` once, after the token `first`."""
    return map(utils.make_disjoint_window, utils.get_rolling_token_windows(ids, first, length, 1))


def generation_limits(settings: dict[str, Any]) -> tuple[list[str], int]:
    """The texts that end a reply, and its most tokens."""
    settings = normalize_gen_kwargs(settings, MAX_GEN_TOKENS)
    if other := ["do_sample"] * bool(settings["do_sample"]) + sorted(settings.keys() - _GREEDY_SETTINGS):
        raise InputError(f"it generates with {other[0]}, and samestep's replies to tasks are greedy.")
    return [text for text in settings["until"] if text], settings["max_gen_toks"]


@contextmanager
def guarded(name: str) -> Iterator[None]:
    """Where a task's templates and functions run. Their faults are refusals, under the task's name."""
    with ExitStack() as undo:
        undo.enter_context(mock.patch.object(utils, "env", _SANDBOX))
        undo.enter_context(redirect_stdout(sys.stderr))
        # `evaluate` fetches each metric as a script, and runs it.
        undo.callback(_restore_module, "evaluate", sys.modules.get("evaluate"))
        sys.modules["evaluate"] = None  # type: ignore[assignment]

        # Some tasks shuffle their choices.
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(0)
        np.random.seed(HARNESS_SEED)

        if not is_main_process():
            logger = logging.getLogger("lm_eval")
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        try:
            yield
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        except Exception as error:
            if isinstance(error, ImportError) and error.name == "evaluate":
                raise InputError(f"{name}: its metric is a script from the Hub, and {_ELSEWHERE}.") from None
            raise InputError(f"{name}: {type(error).__name__}: {first_line(error).rstrip('.')}.") from None


def _restore_module(name: str, module: Any) -> None:
    del sys.modules[name]
    if module:
        sys.modules[name] = module


_SANDBOX = SandboxedEnvironment(undefined=utils.env.undefined, keep_trailing_newline=True)
_SANDBOX.filters |= utils.env.filters
_SANDBOX.from_string = cache(_SANDBOX.from_string)  # type: ignore[method-assign, assignment]


@cache
def _installed() -> Any:
    """This reads thousands of files, so only a name that is not the user's own asks for it."""
    return TaskManager()


def _checked_folder(name: str) -> Path:
    folder = user_path(name)
    if not (files := sorted(folder.glob("**/*.yaml"))):
        raise InputError(f"{folder}: is no folder with .yaml files. Name the folder of the task files.")
    for file in files:
        _check_file(file.resolve())
    return folder


def _check_file(file: Path, including: Collection[Path] = ()) -> None:
    """The harness would skip a file that it cannot read in silence, and import what one names."""
    try:
        tree = yaml.safe_load(file.read_bytes())
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        where = f"{file}, line {error.problem_mark.line + 1}" if error.problem_mark else file
        if "constructor for the tag" in str(error.problem):
            raise InputError(f"{where}: a tag such as !function runs Python, and {_ELSEWHERE}.") from None
        raise InputError(f"{where}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid YAML in UTF-8: {first_line(error)}.") from None
    if not isinstance(tree, dict) or file in including:
        raise InputError(f"{file}: should be a mapping of a task's keys, that does not include itself.")

    _check_settings(tree, file)
    includes = tree.get("include", [])
    for other in includes if isinstance(includes, list) else [includes]:
        _check_file((file.parent / str(other)).resolve(), [*including, file])


def _check_settings(tree: dict[Any, Any], file: Path) -> None:
    """Of a task, or of a group and the tasks that it defines."""
    pending, seen = [tree], set()
    while pending:
        settings = pending.pop()
        if not isinstance(settings, dict) or id(settings) in seen:  # YAML's aliases can make a cycle
            continue
        seen.add(id(settings))

        if key := next((key for key in _KEYS_THAT_RUN_CODE if settings.get(key)), None):
            raise InputError(f"{file}: `{key}` runs code, and {_ELSEWHERE}.")
        if settings.get("dataset_path") == "pandas":
            raise InputError(f"{file}: `dataset_path: pandas` reads pickles, which run code. Use Parquet.")
        if "metric" in settings and (metric := str(settings["metric"])) not in metric_registry:
            raise InputError(
                f"{file}: the harness has no metric {metric}.{suggestion(metric, metric_registry)}"
            )
        for key in ("task", "metric_list"):
            pending += settings[key] if isinstance(settings.get(key), list) else []
