"""One upload: a checkpoint or the final model, as a stock model with its card.

Run as a program, this is the process that uploads while training goes on. It reads a JSON line for each
upload, and answers each with a JSON line.
"""

import json
import os
import queue
import sys
import tempfile
import threading
import time
from pathlib import Path

from samestep.config.hub import Hub
from samestep.errors import InputError, first_line
from samestep.publishing.card import write_card
from samestep.publishing.privacy import public_content
from samestep.publishing.repository import HubError, commit_model, is_model_file, open_repository
from samestep.runs.folder import RunFolder

RETRY_SECONDS = 2


def upload(hub: Hub, run: RunFolder, checkpoint: Path | None, revision: str, scratch: Path) -> str:
    """Push a checkpoint, or with None the final model. Returns its URL. `scratch` has room for an export."""
    with tempfile.TemporaryDirectory(prefix=".upload-", dir=scratch) as work:
        model, step = run.model, None
        if checkpoint:
            from samestep.runs.export import export_checkpoint

            model, step = Path(work, "model"), step_of(checkpoint)
            export_checkpoint(checkpoint, model)

        try:
            return _send(hub, run, model, step, revision, Path(work, "card"))
        except HubError:
            # The client repeats transfers itself, but none of the calls around them.
            time.sleep(RETRY_SECONDS)
            return _send(hub, run, model, step, revision, Path(work, "card"))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _send(hub: Hub, run: RunFolder, model: Path, step: int | None, revision: str, card: Path) -> str:
    found = {file.relative_to(model).as_posix(): file for file in sorted(model.rglob("*")) if file.is_file()}
    files = {name: public_content(file, run) for name, file in found.items() if is_model_file(name)}
    if "config.json" not in files or not any(name.endswith(".safetensors") for name in files):
        raise InputError(f"{model} holds no whole model. Push a checkpoint instead, with --step.")

    repo_id = open_repository(hub)
    write_card(run, card, step, repo_id=repo_id, revision=revision)
    files |= {file.name: file for file in card.iterdir()}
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
