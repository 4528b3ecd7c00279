"""One upload: a checkpoint or the final model, as a stock model with its card.

Run as a program, this is the process that uploads while training goes on. It reads a JSON line for each
upload, and answers each with a JSON line.
"""

import json
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from samestep.checkpoint.run_folder import RunFolder
from samestep.config.services import Hub
from samestep.errors import InputError, first_line
from samestep.publishing.card import write_card
from samestep.publishing.connection import Connection, HubError
from samestep.publishing.privacy import public_content
from samestep.publishing.repository import commit_model, is_model_file, open_repository, prune, signature

Files = dict[str, Path | bytes]

_WEIGHTS = re.compile(r"model.*\.safetensors")


def upload(
    hub: Connection,
    run: RunFolder,
    checkpoint: Path | None,
    revision: str,
    scratch: Path,
    *,
    dtype: str,
    description: str = "",
    trust_remote_code: bool = False,
) -> str:
    """Push a checkpoint, or with None the final model. Returns its URL. `scratch` has room for an export."""
    with tempfile.TemporaryDirectory(prefix=".upload-", dir=scratch) as work:
        model, card, step = Path(work, "model"), Path(work, "card"), None
        if checkpoint:
            from samestep.checkpoint.export import export_checkpoint

            step = _step_of(checkpoint)
            export_checkpoint(checkpoint, model, dtype=dtype, trust_remote_code=trust_remote_code)
        elif dtype != "fp32":
            from samestep.checkpoint.casting import cast_model

            cast_model(run.model, model, dtype)
        else:
            model = run.model

        write_card(run, card, step, repo_id=hub.repo_id, revision=revision, has_code=_has_code(model))
        if not description:  # the client makes no commit of the same files, and `hub.keep` goes by commits
            with (card / "README.md").open("a", encoding="utf-8") as file:
                file.write("\n<!-- Pushed with `samestep push`. -->\n")
        files = model_files(model, run) | {file.name: file for file in card.iterdir()}
        title = "Final model" if step is None else f"Step {step}"
        return commit_model(hub, revision, files, title, description)


def model_files(model: Path, run: RunFolder) -> Files:
    """What may be published of a model folder, by name."""
    found = {file.relative_to(model).as_posix(): file for file in sorted(model.rglob("*")) if file.is_file()}
    try:
        files = {name: public_content(file, run) for name, file in found.items() if is_model_file(name)}
    except ValueError:  # a settings file is no JSON
        files = {}
    if _has_code(model):
        files |= {file.name: file for file in model.glob("*.py")}
    if "config.json" not in files or not any(map(_WEIGHTS.fullmatch, files)):
        raise InputError(f"{model} holds no whole model. Push a checkpoint instead, with --step.")
    return files


def _has_code(model: Path) -> bool:
    return any(b'"auto_map"' in settings.read_bytes() for settings in model.glob("*config.json"))


def _answer(job: dict[str, Any]) -> dict[str, str]:
    settings, run = Hub(**job["hub"]), RunFolder(Path(job["run"]))
    checkpoint = Path(job["checkpoint"]) if job["checkpoint"] else None
    run_id = run.record()["run_id"]

    hub = open_repository(Connection(job["hub"]["repo_id"]), private=settings.private)
    url = upload(
        hub,
        run,
        checkpoint,
        job["revision"],
        Path(job["scratch"]),
        dtype=settings.dtype,
        description=signature(run_id),
        trust_remote_code=job.get("trust_remote_code", False),
    )
    step = _step_of(checkpoint) if checkpoint else run.record()["steps"]
    return {"url": url, "warning": _keep_newest(hub, run_id, settings.keep, step) if settings.keep else ""}


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _keep_newest(hub: Connection, run_id: str, keep: int, step: int) -> str:
    """Returns a warning, if more is left on the Hub than was asked."""
    try:
        shared = prune(hub, run_id, keep, step)
    except (HubError, InputError) as error:
        return f"hub.keep: older checkpoints stay in {hub.repo_id} until the next push: {error}"
    if shared:
        return f"hub.keep: branches that hold others' commits too are not deleted, such as {shared[0]}."
    return ""


def _reply(request: str) -> None:
    try:
        answer = _answer(json.loads(request))
    except Exception as error:
        answer = {"error": first_line(error)}
    print("\n" + json.dumps(answer), flush=True)


if __name__ == "__main__":
    worker = ThreadPoolExecutor(1)
    for line in sys.stdin:
        worker.submit(_reply, line)
    os._exit(0)  # the trainer has ended, perhaps killed, and an upload must not outlive it
