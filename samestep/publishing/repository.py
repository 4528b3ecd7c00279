"""A model repository on the Hub: making sure of it, one model on each branch, and `hub.keep`."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    GitCommitInfo,
    HfApi,
    RepoFile,
    get_token,
)
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from samestep.errors import InputError
from samestep.publishing.connection import Connection, if_served

MAIN = "main"
TRANSFER_SILENCE_SECONDS = 300

# Only these leave the machine, so whatever else lies in a model folder stays there.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json"),
    *(
        "model.safetensors",
        "model-*.safetensors",
        "model.safetensors.index.json",
        "adapter_model.safetensors",
    ),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken", "*.jinja"),
)
# Other programs' weights, which a loader might prefer to the new ones.
_OTHER_WEIGHTS = ("pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin")
_MODEL_FOLDERS = (".", "adapter", "additional_chat_templates")


def is_model_file(name: str, patterns: tuple[str, ...] = _MODEL_FILES) -> bool:
    """Whether a path, relative to a model folder, is part of a stock model."""
    path = PurePosixPath(name)
    return str(path.parent) in _MODEL_FOLDERS and path.name[0] != "." and any(map(path.match, patterns))


def require_login(repo_id: str) -> None:
    """What can be checked without the network."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError:
        raise InputError(
            f"hub.repo_id: {repo_id!r} is no repository id. Write it as OWNER/NAME, in letters, digits, "
            "'-', '_' and '.'."
        ) from None
    if not get_token():
        raise InputError(
            f"hub.repo_id: pushing to {repo_id} needs a login. Run `hf auth login`, or set HF_TOKEN."
        )


def open_repository(hub: Connection, *, private: bool) -> Connection:
    """Create the repository if it is new, and check that it can be written. The result names its owner."""
    require_login(hub.repo_id)
    created = hub.call(lambda api: api.create_repo(hub.repo_id, private=private, exist_ok=True))
    if "/" not in hub.repo_id:
        hub = replace(hub, repo_id=created.repo_id)

    # For a repository that exists, `create_repo` succeeds with a token that can only read it.
    hub.call_if_served(lambda api: api.auth_check(hub.repo_id, write=True))
    return hub


def is_public(hub: Connection) -> bool:
    return hub.call_if_served(lambda api: api.model_info(hub.repo_id).private) is False


def commit_model(
    hub: Connection, revision: str, files: Mapping[str, Path | bytes], title: str, description: str = ""
) -> str:
    """Replace the model on a branch in one commit, keeping files such as a licence. Returns its URL."""
    if revision != MAIN:
        hub.call(lambda api: _start_branch(api, hub.repo_id, revision))
    # These remember what has been transferred, so a second try sends only the rest.
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]

    def commit(api: HfApi) -> str:
        present = []
        with if_served():
            present = api.list_repo_files(hub.repo_id, revision=revision)
        stale = [n for n in present if n not in files and is_model_file(n, _MODEL_FILES + _OTHER_WEIGHTS)]

        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *map(CommitOperationDelete, stale),
            *additions,
        ]
        api.create_commit(
            hub.repo_id, operations, revision=revision, commit_message=title, commit_description=description
        )
        return f"{api.endpoint}/{hub.repo_id}/tree/{revision}"

    return hub.call(commit, silence=TRANSFER_SILENCE_SECONDS)


def _start_branch(api: HfApi, repo_id: str, branch: str) -> None:
    """Begin at the first commit. Begun at main, a failed upload would leave main's model under this name."""
    first = None
    with if_served():
        first = next((commit.commit_id for commit in reversed(api.list_repo_commits(repo_id))), None)
    api.create_branch(repo_id, branch=branch, revision=first, exist_ok=True)


def signature(run_id: str) -> str:
    """Describes each commit that a run makes while it trains, so that it knows them wherever it resumes."""
    return f"Pushed by samestep run {run_id}."


def prune(hub: Connection, run_id: str, keep: int, step: float = math.inf) -> list[str]:
    """Delete all but the run's `keep` newest branches. Returns the older ones that others have a part in.

    Those beyond `step` stay. They are from before the run went back, and must not displace its new ones.
    """
    refs = hub.call(lambda api: api.list_repo_refs(hub.repo_id, include_pull_requests=True))
    every_ref = [*refs.branches, *refs.tags, *refs.converts, *(refs.pull_requests or [])]
    histories = {ref.ref: _history(hub, ref.target_commit) for ref in every_ref}

    # Each branch begins at the repository's first commit, which is nobody's.
    steps = [ref for ref in refs.branches if re.fullmatch(r"step-\d+", ref.name)]
    signed = {ref.name: [signature(run_id) in c.message for c in histories[ref.ref][:-1]] for ref in steps}
    numbers = {ref.name: int(ref.name.removeprefix("step-")) for ref in steps}
    pushed = [ref for ref in steps if any(signed[ref.name]) and numbers[ref.name] <= step]
    older = sorted(pushed, key=lambda ref: numbers[ref.name])[:-keep]

    if doomed := [ref for ref in older if all(signed[ref.name])]:
        going = {commit.commit_id for ref in doomed for commit in histories.pop(ref.ref)}
        staying = {commit.commit_id for history in histories.values() for commit in history}
        # Files first: after a stop between the two, the branches still show the next call what is left.
        unused = _large_files(hub, going) - _large_files(hub, staying)
        hub.call(lambda api: _delete_large_files(api, hub.repo_id, unused))
        for ref in doomed:
            _delete_branch(hub, ref.name)
    return [ref.name for ref in older if ref not in doomed]


def _history(hub: Connection, commit: str) -> list[GitCommitInfo]:
    return hub.call(lambda api: api.list_repo_commits(hub.repo_id, revision=commit))


def _large_files(hub: Connection, commits: Iterable[str]) -> set[str]:
    """By SHA-256, under which the Hub stores a file once for the whole repository."""

    def of(commit: str) -> set[str]:
        tree = hub.call(lambda api: list(api.list_repo_tree(hub.repo_id, revision=commit, recursive=True)))
        return {entry.lfs.sha256 for entry in tree if isinstance(entry, RepoFile) and entry.lfs}

    return {file for commit in commits for file in of(commit)}


def _delete_large_files(api: HfApi, repo_id: str, hashes: set[str]) -> None:
    """Deleting a branch takes away only the pointers to them. No commit that stays needs rewriting."""
    files = [file for file in api.list_lfs_files(repo_id) if file.file_oid in hashes]
    api.permanently_delete_lfs_files(repo_id, files, rewrite_history=False)


def _delete_branch(hub: Connection, branch: str) -> None:
    # A try whose answer was lost may have done it.
    hub.call_if_served(lambda api: api.delete_branch(hub.repo_id, branch=branch))
