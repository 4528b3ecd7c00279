"""An S3 server on loopback, behind a proxy that can slow, fail or cut its replies.

A test module imports both fixtures, `bucket` and `s3_server`. The environment then sends every S3 client to
the proxy with dummy keys, in the processes that the test starts too.
"""

import http.client
import logging
import os
import threading
import time
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

LOOPBACK = "127.0.0.1"
_ERRORS = {"fail": (500, "InternalError"), "deny": (403, "AccessDenied")}


@dataclass
class Fault:
    """What happens to the requests that `method` and `path`, a part of their URL, match."""

    kind: str
    """fail (500), deny (403), drop (no reply), cut (half the body that it announces), short (half the body,
    announced as whole), stall (no reply for `seconds`) or hold (wait until `released` is set)."""
    method: str = ""
    path: str = ""
    times: float = float("inf")
    seconds: float = 0

    def __post_init__(self):
        self.met, self.released = threading.Event(), threading.Event()


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__((LOOPBACK, 0), _Relay)
        self.upstream = upstream
        self.delay = 0.0  # seconds added to each request
        self.faults, self.requests = [], []
        self.busy = self.most_at_once = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def inject(self, kind, method="", path="", **settings):
        self.faults.append(fault := Fault(kind, method, path, **settings))
        return fault

    def mend(self):
        faults, self.faults = self.faults, []
        for fault in faults:
            fault.released.set()

    def handle_error(self, request, client_address):
        """Clients hang up when they time out or are killed."""

    def close(self):
        self.mend()
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, length = self.server, int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:  # S3 stores nothing of an upload that was cut
            raise ConnectionError

        with proxy.lock:
            proxy.requests.append((self.command, self.path))
            matching = (f for f in proxy.faults if f.method in ("", self.command) and f.path in self.path)
            if fault := next((fault for fault in matching if fault.times > 0), None):
                fault.times -= 1
            proxy.busy += 1
            proxy.most_at_once = max(proxy.most_at_once, proxy.busy)
        time.sleep(proxy.delay)
        with proxy.lock:
            proxy.busy -= 1

        kind = fault and fault.kind
        if fault:
            fault.met.set()
            fault.released.wait(None if kind == "hold" else fault.seconds)
        if kind in ("drop", "stall"):
            raise ConnectionError
        if kind in _ERRORS:
            status, code = _ERRORS[kind]
            content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            return self.reply(status, {"Content-Length": len(content)}, content)

        with closing(http.client.HTTPConnection(LOOPBACK, proxy.upstream)) as upstream:
            sent = {name: value for name, value in self.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, body, sent)
            reply = upstream.getresponse()
            headers, content = {name.title(): value for name, value in reply.getheaders()}, reply.read()

        if kind in ("cut", "short"):
            content, self.close_connection = content[: len(content) // 2], True
        if self.command != "HEAD" and kind != "cut":
            headers["Content-Length"] = len(content)
        return self.reply(reply.status, headers, content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            if name not in ("Connection", "Transfer-Encoding"):
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Bucket:
    """A new bucket. `client` reaches it past the proxy, to set a test up and to look at what it left."""

    def __init__(self, port):
        import s3fs

        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}"
        self.proxy = Proxy(port)
        self.client = s3fs.S3FileSystem(
            key="dummy", secret="dummy", endpoint_url=f"http://{LOOPBACK}:{port}", use_listings_cache=False
        )

    @property
    def environment(self):
        endpoint = f"http://{LOOPBACK}:{self.proxy.server_port}"
        return {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "FSSPEC_S3_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # botocore's own retries would add seconds to each fault
            "no_proxy": LOOPBACK,
        }

    def upload(self, local, name):
        """Copy a file or a folder, and return its URL."""
        local = Path(local)
        for path in [local] if local.is_file() else filter(Path.is_file, local.rglob("*")):
            self.client.pipe_file(
                Path(self.name, name, path.relative_to(local)).as_posix(), path.read_bytes()
            )
        return f"{self.url}/{name}"

    def keys(self, name):
        """The objects below a folder, by their names in it."""
        folder = f"{self.name}/{name}/"
        return sorted(path.removeprefix(folder) for path in self.client.find(folder))


@contextmanager
def serving():
    """Yields the port of moto's server, which runs on a thread of this process."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(LOOPBACK, 0, verbose=False)
    server.start()
    try:
        yield server.get_host_and_port()[1]
    finally:
        server.stop()


@contextmanager
def new_bucket(port):
    made = Bucket(port)
    with closing(made.proxy), pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in made.environment.items():
            patch.setenv(name, value)
        patch.setattr("fsspec.config.conf", {})
        made.client.mkdir(made.name)
        yield made


@pytest.fixture(scope="session")
def s3_server():
    with serving() as port:
        yield port


@pytest.fixture
def bucket(s3_server):
    with new_bucket(s3_server) as made:
        yield made
