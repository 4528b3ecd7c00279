"""Calls to the Hub: which failures may pass, how long they are waited out, and what the user is told."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

from huggingface_hub import HfApi, get_session
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import hf_raise_for_status, parse_ratelimit_headers

from samestep.console import say
from samestep.errors import InputError, first_line
from samestep.publishing.privacy import without_tokens

T = TypeVar("T")

TRIES = 8  # with 1, 2, 4 and so on to 64 seconds between them
ASKED_SECONDS = 600  # the most that the Hub may ask one call to wait, in all: two of its rate limit's windows
SILENCE_SECONDS = 30

_UNSERVED = (404, 405, 501)


class HubError(ConnectionError):
    """The Hub was not reached, or failed. `answered` tells which, and `passing` whether to try again."""

    def __init__(self, message: str, *, answered: bool, passing: bool = True) -> None:
        super().__init__(message)
        self.answered, self.passing = answered, passing


@dataclass(frozen=True)
class Connection:
    """To one repository. Its refusals are `InputError`s, and its failures `HubError`s."""

    repo_id: str
    tries: int = TRIES

    def call(self, request: Callable[[HfApi], T], *, silence: float | None = None) -> T:
        """The client backs off on transfers and listings, and this on the rest. `request` may run again."""
        watch = _Watch(silence or SILENCE_SECONDS)
        failures: Counter[str] = Counter()  # of each of its requests
        while True:
            try:
                with watch.attached():
                    return request(HfApi())
            except Exception as error:
                failure = _explained(error, self.repo_id)
                failures[watch.path] += 1
                tried = failures[watch.path]
                if not (isinstance(failure, HubError) and failure.passing) or tried >= self.tries:
                    raise failure from error

            seconds = max(2 ** (tried - 1), watch.asked)
            say(f"Trying again in {seconds} s: {failure}.")
            time.sleep(seconds)

    def call_if_served(self, request: Callable[[HfApi], T]) -> T | None:
        def served(api: HfApi) -> T | None:
            with if_served():
                return request(api)
            return None

        return self.call(served)


@contextmanager
def if_served() -> Iterator[None]:
    """An empty repository has nothing to list, and a self-hosted endpoint may serve only commits."""
    try:
        yield
    except HfHubHTTPError as error:
        if error.response.status_code not in _UNSERVED:
            raise


class _Watch:
    """Sees each request of a call. Left alone, the client waits out any silence, and any Retry-After."""

    def __init__(self, silence: float) -> None:
        self._silence = silence
        self._asked_in_all = 0
        self.path = ""  # of the last request
        self.asked = 0  # seconds, by the last answer that failed

    @contextmanager
    def attached(self) -> Iterator[None]:
        session, self.asked = get_session(), 0
        usual = session.event_hooks
        session.event_hooks = {
            "request": [*usual["request"], self._request],
            "response": [*usual["response"], self._response],
        }
        try:
            yield
        finally:
            session.event_hooks = usual

    def _request(self, request: Any) -> None:
        self.path = request.url.path
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), self._silence)

    def _response(self, response: Any) -> None:
        if response.status_code != 429 and response.status_code < 500:
            return
        response.read()
        if asked := _seconds_asked(response):
            response.headers["Retry-After"] = str(asked)  # the client cannot read a date there
        self.asked = asked
        self._asked_in_all += asked

        if self._asked_in_all > ASKED_SECONDS:
            said = f"the Hub answered {response.status_code}, and asks to wait {asked:,} s"
            raise HubError(said, answered=True, passing=False)
        if response.request.url.path.endswith("/validate-yaml"):  # the client would read any page as JSON
            hf_raise_for_status(response)


def _seconds_asked(response: Any) -> int:
    after = response.headers.get("Retry-After", "").strip()
    seconds = int(after) if after.isdecimal() else 0
    if date := parsedate_tz(after):
        seconds = math.ceil(mktime_tz(date) - time.time())

    limit = parse_ratelimit_headers(response.headers)  # how the Hub itself says it
    return max(seconds, limit.reset_in_seconds if limit and not limit.remaining else 0)


def _explained(error: BaseException, repo_id: str) -> Exception:
    if isinstance(error, RuntimeError) and error.__cause__:  # a large file's error comes wrapped
        error = error.__cause__
    if isinstance(error, HubError):
        return error
    if not isinstance(error, HfHubHTTPError):
        said = f"no answer from the Hub ({without_tokens(first_line(error))})"
        hopeless = isinstance(error, OfflineModeIsEnabled | FileNotFoundError) or type(error) is ValueError
        return HubError(said, answered=False, passing=not hopeless)

    status = error.response.status_code
    said = without_tokens(
        f"{status} {first_line(Exception(error.server_message or error.response.reason_phrase))}"
    )
    if status >= 500 or status in (408, 409, 412, 429):
        return HubError(f"the Hub answered {said}", answered=True, passing=status not in _UNSERVED)

    advice = "Check the name"
    if "storage limit" in said.lower():
        advice = "Free some storage there, and push less, with hub.keep, hub.every or hub.dtype"
    elif status in (401, 403):
        advice = "Check the owner, and give a token that may write there to `hf auth login` or HF_TOKEN"
    return InputError(f"hub.repo_id: the Hub refuses to write to {repo_id} ({said}). {advice}.")
