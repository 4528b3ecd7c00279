"""Enough of the Hub's HTTP interface, on the loopback interface, for the real client to push a model."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_" + "write" * 7
READ_TOKEN = "hf_" + "reads" * 7
FIRST_COMMIT = "1" * 40


@dataclass
class Repo:
    private: bool
    branches: dict = field(default_factory=lambda: {"main": {}})


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.large_files = {}
        self.requests = []  # (method, path, body)
        self.commit_reached = threading.Event()
        self.commits_go_on = threading.Event()
        self.commits_go_on.set()
        self._faults = []

    def fail(self, word, status, times=1000):
        """Answer `status` to the next requests whose path holds `word`."""
        self._faults += [(word, status)] * times

    def recover(self):
        self._faults.clear()

    def download(self, repo_id, branch, folder):
        for name, content in self.repos[repo_id].branches[branch].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder

    def everything_received(self):
        files = [c for repo in self.repos.values() for b in repo.branches.values() for c in b.values()]
        return b"\n".join([*files, *(body for _, _, body in self.requests)])

    def handle_error(self, request, client_address):
        pass  # some tests end the client in the middle of a request

    def answer(self, method, path, token, body):
        self.requests.append((method, path, body))
        if fault := next((fault for fault in self._faults if fault[0] in path), None):
            self._faults.remove(fault)
            return fault[1], {"error": f"Trouble with {token}"}

        if path.startswith("/storage/"):  # as on the Hub, a signed address that needs no token
            self.large_files[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if token not in (TOKEN, READ_TOKEN):
            return 401, {"error": "Invalid credentials in Authorization header"}
        if token == READ_TOKEN and (method == "POST" or path.endswith("/write")):
            return 403, {"error": "You don't have the rights to write here"}

        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path == "/api/validate-yaml":
            return 200, {}
        if path.endswith("/info/lfs/objects/batch"):
            links = [
                {**item, "actions": {"upload": {"href": f"{self.url}/storage/{item['oid']}"}}}
                for item in json.loads(body)["objects"]
            ]
            return 200, {"transfer": "basic", "objects": links}

        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([^/]*)/?(.*)", path)
        if not found or found[1] not in self.repos:
            return 404, {"error": "Not found"}
        return self._in_repo(found[1], found[2], unquote(found[3]), body)

    def _create(self, request):
        repo_id = f"{request['organization'] or 'me'}/{request['name']}"
        status = 409 if repo_id in self.repos else 200
        private = bool(request.get("private")) or request.get("visibility") == "private"
        self.repos.setdefault(repo_id, Repo(private))
        return status, {"url": f"{self.url}/{repo_id}"}

    def _in_repo(self, repo_id, action, branch, body):
        repo = self.repos[repo_id]
        match action:
            case "" | "auth-check":
                return 200, {"id": repo_id, "private": repo.private}
            case "commits":
                commit = {"authors": [], "date": "2025-01-01T00:00:00.000Z", "title": "", "message": ""}
                return 200, [{"id": "2" * 40, **commit}, {"id": FIRST_COMMIT, **commit}]
            case "branch" if branch in repo.branches:
                return 409, {"error": "Reference already exists"}
            case "branch":
                from_first = json.loads(body).get("startingPoint") == FIRST_COMMIT
                repo.branches[branch] = {} if from_first else dict(repo.branches["main"])
                return 200, {}
            case "tree" if branch in repo.branches:
                return 200, [
                    {"type": "file", "path": n, "size": 1, "oid": "0"} for n in repo.branches[branch]
                ]
            case "preupload" if branch in repo.branches:
                names = [file["path"] for file in json.loads(body)["files"]]
                modes = {n: "lfs" if n.endswith((".safetensors", ".png")) else "regular" for n in names}
                return 200, {
                    "files": [{"path": n, "uploadMode": modes[n], "shouldIgnore": False} for n in names]
                }
            case "commit" if branch in repo.branches:
                self._commit(repo.branches[branch], body)
                return 200, {"commitUrl": f"{self.url}/{repo_id}/commit/{'2' * 40}", "commitOid": "2" * 40}
        return 404, {"error": "Not found"}

    def _commit(self, files, body):
        self.commit_reached.set()
        self.commits_go_on.wait(120)
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            match line["key"]:
                case "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile":
                    files[value["path"]] = self.large_files[value["oid"]]
                case "deletedFile":
                    del files[value["path"]]


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, answer = self.server.answer(self.command, urlsplit(self.path).path, token, body)

        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = respond

    def log_message(self, *arguments):
        pass
