"""Publishing a run on the Hugging Face Hub, while it trains or afterwards."""

import os
import tempfile
from pathlib import Path

from samestep.checkpoint.run_folder import open_run
from samestep.config.services import Hub
from samestep.console import warn
from samestep.errors import InputError
from samestep.publishing.connection import Connection, HubError
from samestep.publishing.repository import MAIN, is_public, open_repository, require_login
from samestep.publishing.upload import model_files, upload
from samestep.publishing.uploader import Uploader

__all__ = ["Uploader", "check_access", "push"]


def check_access(hub: Hub, *, dry_run: bool = False) -> None:
    """Refuse a repository that cannot be written, before any training is spent on it.

    The only sure check creates the repository. A dry run checks just its name, and that there is a login.
    """
    if hub.repo_id is None:
        return
    if dry_run:
        require_login(hub.repo_id)
        return

    try:
        _open(Connection(hub.repo_id, tries=1), hub.private)
    except HubError as error:
        if not error.answered:
            raise InputError(
                f"hub.repo_id: {error}. Check the network, or train with hub.repo_id=null and use "
                "`samestep push` afterwards."
            ) from None
        # A passing outage must not keep a preempted job from resuming.
        warn(f"hub.repo_id: {error}, so access to {hub.repo_id} is unchecked. Training goes on.")


def push(
    run: str | os.PathLike[str],
    repo_id: str | None = None,
    *,
    step: int | None = None,
    revision: str | None = None,
    private: bool | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> str:
    """Push a run's model to the Hub as a stock model with its card, and return its URL.

    Without `step`, the final model goes to main; of an unfinished run, the newest checkpoint does. With
    `step`, that checkpoint goes to its own branch, such as `step-00000100`. `revision` names another branch.
    `repo_id` defaults to the recipe's. A new repository is private unless `private` is False, or it is the
    recipe's and the recipe says so. `dtype` is fp32, bf16 or fp16, by default the recipe's `hub.dtype`.
    What is pushed this way is never deleted by `hub.keep`. A model's own code is pushed with it; to export
    a checkpoint of such a model, `trust_remote_code` must let that code run.

    Raises `InputError` if the Hub refuses, and `ConnectionError` if it fails; then the call can be repeated.
    """
    folder = open_run(run)
    planned = folder.recipe().hub
    repo_id = repo_id or planned.repo_id
    if not repo_id:
        raise InputError(f"the recipe of {folder.path} has no hub.repo_id. Name a repository, as OWNER/NAME.")
    if private is None:
        private = planned.private or repo_id != planned.repo_id
    if dtype is not None:
        from samestep.checkpoint.casting import require_dtype

        require_dtype(dtype)

    checkpoint = None
    if step is not None or folder.record().get("status") != "finished" or not folder.model.is_dir():
        from samestep.checkpoint.export import newest_checkpoint

        checkpoint = newest_checkpoint(folder, step)
    else:
        model_files(folder.model, folder)  # refuses a damaged model before a repository is made for it
    revision = revision or (checkpoint.name if checkpoint and step is not None else MAIN)

    hub = _open(Connection(repo_id), private)
    # The run's disk has room for a model, which the system's temporary folder may not.
    scratch = folder.path if os.access(folder.path, os.W_OK) else Path(tempfile.gettempdir())
    return upload(
        hub,
        folder,
        checkpoint,
        revision,
        scratch,
        dtype=dtype or planned.dtype,
        trust_remote_code=trust_remote_code,
    )


def _open(hub: Connection, private: bool) -> Connection:
    hub = open_repository(hub, private=private)
    if private and is_public(hub):
        warn(f"{hub.repo_id} already exists and is public, so everyone can read what is pushed to it.")
    return hub
