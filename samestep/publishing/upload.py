"""One upload: a checkpoint or the final model, as a stock model with its card.

Run as a program, this is the process that uploads while training goes on. It reads a JSON line for each
upload, and answers each with a JSON line.
"""

import json
import os
import queue
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from samestep.config.hub import Hub
from samestep.errors import InputError, first_line
from samestep.publishing.card import write_card
from samestep.publishing.privacy import public_content
from samestep.publishing.repository import HubError, commit_model, is_model_file, open_repository
from samestep.runs.folder import RunFolder

T = TypeVar("T")
Files = dict[str, Path | bytes]

RETRY_SECONDS = 2
_WEIGHTS = re.compile(r"model.*\.safetensors")


def upload(hub: Hub, run: RunFolder, checkpoint: Path | None, revision: str, scratch: Path) -> str:
    """Push a checkpoint, or with None the final model. Returns its URL. `scratch` has room for an export."""
    with tempfile.TemporaryDirectory(prefix=".upload-", dir=scratch) as work:
        model, step = run.model, None
        if checkpoint:
            from samestep.runs.export import export_checkpoint

            model, step = Path(work, "model"), int(checkpoint.name.removeprefix("step-"))
            export_checkpoint(checkpoint, model)

        files = model_files(model, run)
        return tried_twice(lambda: _send(hub, run, files, step, revision, Path(work, "card")))


def tried_twice(call: Callable[[], T]) -> T:
    """The client repeats transfers itself, but none of the calls around them."""
    try:
        return call()
    except HubError:
        time.sleep(RETRY_SECONDS)
        return call()


def model_files(model: Path, run: RunFolder) -> Files:
    """What may be published of a model folder, by name."""
    found = {file.relative_to(model).as_posix(): file for file in sorted(model.rglob("*")) if file.is_file()}
    try:
        files = {name: public_content(file, run) for name, file in found.items() if is_model_file(name)}
    except ValueError:  # a settings file is no JSON
        files = {}
    if "config.json" not in files or not any(map(_WEIGHTS.fullmatch, files)):
        raise InputError(f"{model} holds no whole model. Push a checkpoint instead, with --step.")
    return files


def _send(hub: Hub, run: RunFolder, files: Files, step: int | None, revision: str, card: Path) -> str:
    repo_id = open_repository(hub)
    write_card(run, card, step, repo_id=repo_id, revision=revision)
    files = files | {file.name: file for file in card.iterdir()}
    return commit_model(repo_id, revision, files, "Final model" if step is None else f"Step {step}")


def _serve() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    requests: queue.Queue[str] = queue.Queue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)  # the trainer has ended, perhaps killed, and an upload must not outlive it

    threading.Thread(target=listen, daemon=True).start()
    while True:
        job = json.loads(requests.get())
        checkpoint = Path(job["checkpoint"]) if job["checkpoint"] else None
        try:
            run, scratch = RunFolder(Path(job["run"])), Path(job["scratch"])
            answer = {"url": upload(Hub(**job["hub"]), run, checkpoint, job["revision"], scratch)}
        except Exception as error:
            answer = {"error": first_line(error)}
        print("\n" + json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
