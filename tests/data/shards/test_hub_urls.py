"""hf:// sources, with the Hub's own client against a stand-in on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants

import samestep
from samestep.data.corpus import open_corpus

SHARDS = Path(__file__).parents[2] / "fixtures" / "shards-v1"
FIRST, SECOND = "a" * 40, "b" * 40


class Repository(BaseHTTPRequestHandler):
    """The data set org/web. `server.commits` holds the files of each commit, and the last is `main`."""

    def do_GET(self):
        path, commits = unquote(urlsplit(self.path).path), self.server.commits
        self.server.asked.append(path)
        if re.fullmatch(r"/api/datasets/org/web(/revision/\w+)?", path):
            return self.reply(200, json.dumps({"id": "org/web", "sha": list(commits)[-1]}).encode())
        if found := re.fullmatch(r"/api/datasets/org/web/tree/(\w+)/?(.*)", path):
            entries = self.entries(commits[found[1]], found[2], "recursive=true" in self.path.lower())
            return self.reply(200, json.dumps(entries).encode()) if entries else self.lacks("EntryNotFound")
        if found := re.fullmatch(r"/datasets/org/web/resolve/(\w+)/(.*)", path):
            content = commits[found[1]][found[2]]
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.reply(206, content[int(span[1]) : int(span[2]) + 1])
            return self.reply(200, content)
        return self.lacks("RepoNotFound")

    def entries(self, files, folder, recursive):
        folders = {str(parent) for name in files for parent in Path(name).parents[:-1]}
        return [
            {
                "type": "file" if name in files else "directory",
                "path": name,
                "size": len(files.get(name, b"")),
                "oid": hashlib.sha1(files.get(name, b"")).hexdigest(),
            }
            for name in sorted({*files, *folders})
            if Path(folder) in (Path(name).parents if recursive else [Path(name).parent])
        ]

    def lacks(self, code):
        self.reply(404, b"{}", code)

    def reply(self, status, content, code=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Repository) as server:
        files = filter(Path.is_file, SHARDS.rglob("*"))
        server.commits = {FIRST: {f"v1/{path.relative_to(SHARDS)}": path.read_bytes() for path in files}}
        server.asked = []

        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path))

        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def corpus(train):
    recipe = {"data": {"train": train, "seq_len": 8}, "train": {"batch_tokens": 8}}
    return open_corpus(samestep.load_recipe(recipe))


@pytest.mark.parametrize(
    ("revision", "part"), [("", ""), ("@main", "/train_*.npy"), ("", "/train_000001.npy")]
)
def test_a_run_reads_the_commit_that_it_began_with(revision, part, hub):
    found, local = corpus(f"hf://datasets/org/web{revision}/v1{part}"), corpus(f"{SHARDS}{part}")
    hub.commits[SECOND] = {name: bytes(len(content)) for name, content in hub.commits[FIRST].items()}
    hub.asked.clear()

    assert found.fingerprint == local.fingerprint
    assert np.array_equal(*(one.train.read(np.arange(50)).targets for one in (found, local)))
    assert hub.asked and not [path for path in hub.asked if path.startswith("/api/")]


@pytest.mark.parametrize("url", ["hf://datasets/org/other/v1", "hf://datasets/org/web/v2"])
def test_a_wrong_name_is_refused(url, hub):
    with pytest.raises(samestep.InputError, match=f"^data.train: {url} names no object"):
        corpus(url)
