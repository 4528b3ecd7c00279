"""A model repository on the Hub: making sure of it, and making a branch hold exactly one model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_session, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from samestep.config.hub import Hub
from samestep.errors import InputError, first_line
from samestep.publishing.privacy import without_tokens

MAIN = "main"
SILENCE_SECONDS = 300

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


class HubError(ConnectionError):
    """The Hub was not reached, or failed. `answered` tells which."""

    def __init__(self, message: str, *, answered: bool) -> None:
        super().__init__(message)
        self.answered = answered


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


def open_repository(hub: Hub, *, patience: float = SILENCE_SECONDS) -> str:
    """Create the repository if it is new, and check that it can be written. Returns OWNER/NAME."""
    repo_id = hub.repo_id or ""
    require_login(repo_id)
    with _connection(repo_id, patience) as api:
        created = api.create_repo(repo_id, private=hub.private, exist_ok=True)
        repo_id = repo_id if "/" in repo_id else created.repo_id
        # For a repository that exists, `create_repo` succeeds with a token that can only read it.
        with _if_served():
            api.auth_check(repo_id, write=True)
    return repo_id


def is_public(repo_id: str, *, patience: float = SILENCE_SECONDS) -> bool:
    with _connection(repo_id, patience) as api, _if_served():
        return api.model_info(repo_id).private is False
    return False


def commit_model(repo_id: str, revision: str, files: Mapping[str, Path | bytes], message: str) -> str:
    """Replace the model on a branch in one commit, keeping files such as a licence. Returns its URL."""
    with _connection(repo_id, SILENCE_SECONDS) as api:
        if revision != MAIN:
            _start_branch(api, repo_id, revision)

        present = []
        with _if_served():
            present = api.list_repo_files(repo_id, revision=revision)
        stale = [n for n in present if n not in files and is_model_file(n, _MODEL_FILES + _OTHER_WEIGHTS)]

        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name) for name in stale),
            *(CommitOperationAdd(name, content) for name, content in files.items()),
        ]
        api.create_commit(repo_id, operations, revision=revision, commit_message=message)
        return f"{api.endpoint}/{repo_id}/tree/{revision}"


def _start_branch(api: HfApi, repo_id: str, branch: str) -> None:
    """Begin at the first commit. Begun at main, a failed upload would leave main's model under this name."""
    first = None
    with _if_served():
        first = next((commit.commit_id for commit in reversed(api.list_repo_commits(repo_id))), None)
    api.create_branch(repo_id, branch=branch, revision=first, exist_ok=True)


@contextmanager
def _if_served() -> Iterator[None]:
    """An empty repository has nothing to list, and a self-hosted endpoint may serve only commits."""
    try:
        yield
    except HfHubHTTPError as error:
        if error.response.status_code not in (404, 405, 501):
            raise


@contextmanager
def _connection(repo_id: str, patience: float) -> Iterator[HfApi]:
    """A client whose refusals are `InputError`s, and whose failures, worth another try, are `HubError`s."""
    # Left alone, the client waits for ever on a connection that has gone silent.
    session = get_session()
    usual, session.timeout = session.timeout, patience
    try:
        yield HfApi()
    except Exception as error:
        raise _explained(error, repo_id) from error
    finally:
        session.timeout = usual


def _explained(error: BaseException, repo_id: str) -> Exception:
    if isinstance(error.__cause__, HfHubHTTPError):  # a large file's error comes wrapped
        error = error.__cause__
    if not isinstance(error, HfHubHTTPError):
        return HubError(f"no answer from the Hub ({without_tokens(first_line(error))})", answered=False)

    status = error.response.status_code
    said = without_tokens(
        f"{status} {first_line(Exception(error.server_message or error.response.reason_phrase))}"
    )
    if status >= 500 or status in (408, 409, 412, 429):
        return HubError(f"the Hub answered {said}", answered=True)

    advice = "Check the name"
    if status in (401, 403):
        advice = "Check the owner, and give a token that may write there to `hf auth login` or HF_TOKEN"
    return InputError(f"hub.repo_id: the Hub refuses to write to {repo_id} ({said}). {advice}.")
