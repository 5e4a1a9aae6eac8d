"""A stand-in for the Hugging Face hub on the loopback interface. It serves one model, and fails on demand."""

import contextlib
import fnmatch
import hashlib
import http.server
import json
import threading
import time
import urllib.parse
from unittest import mock

import huggingface_hub

NAME = "someone/tiny"


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.branches = {}, {}
        #: The method, the file and the bytes sent, of each request.
        self.requests = []
        #: From a pattern such as "GET *.safetensors" to what the next such requests meet: a status, a status
        #: with the hub's error code, "drop" or "hang". The last of them stays, unless it is None.
        self.faults = {}
        self.closed = threading.Event()

    def publish(self, folder, branch="main"):
        """Returns the commit."""
        paths = (path for path in folder.rglob("*") if path.is_file())
        commit = self.branches[branch] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return commit

    def weights_sent(self):
        return sum(sent for _, name, sent in self.requests if name.endswith(".safetensors"))

    def fault(self, request):
        for pattern, faults in self.faults.items():
            if fnmatch.fnmatch(request, pattern):
                return faults.pop(0) if len(faults) > 1 else faults[0]
        return None


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(self.path.partition("?")[0])
        listing = path.startswith(f"/api/models/{NAME}/tree/")
        if not (listing or path.startswith(f"/{NAME}/resolve/")):
            return self._answer("", 401, {"X-Error-Code": "RepoNotFound"})
        revision, name = path.split("/tree/" if listing else "/resolve/")[1].split("/", 1)
        match fault := hub.fault(f"{self.command} {name}"):
            case "hang":
                return hub.closed.wait(30)
            case int():
                return self._answer(name, fault, {"X-Error-Message": "Planted"})
            case status, code:
                return self._answer(name, status, {"X-Error-Code": code})
        if (files := hub.commits.get(commit := hub.branches.get(revision, revision))) is None:
            return self._answer(name, 404, {"X-Error-Code": "RevisionNotFound"})
        inside = [
            {"type": "file", "path": p, "size": 1, "oid": "0"} for p in files if p.startswith(f"{name}/")
        ]
        if (body := json.dumps(inside).encode() if listing and inside else files.get(name)) is None:
            return self._answer(name, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if span := self.headers["Range"]:
            first, last = span.removeprefix("bytes=").split("-")
            body = body[int(first) : int(last or len(body)) + 1]
        return self._answer(name, 206 if span else 200, headers, body, drop=fault == "drop")

    do_HEAD = do_GET

    def _answer(self, name, status, headers, body=b"", drop=False):
        sent = b"" if self.command == "HEAD" else body[: len(body) // 2] if drop else body
        self.server.requests.append((self.command, name, len(sent)))
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(sent)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(monkeypatch, cache):
    """This process's client asks the stand-in, with an empty cache and no token, and retries at once."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        address, constants = f"http://127.0.0.1:{hub.server_port}", huggingface_hub.constants
        template = f"{address}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for module in huggingface_hub.file_download, huggingface_hub.utils._http:
            monkeypatch.setattr(module, "time", mock.Mock(wraps=time, sleep=lambda seconds: None))
        monkeypatch.setattr("ringlet._models.hub.RETRY_AFTER", 0)
        try:
            yield hub
        finally:
            hub.closed.set()
            hub.shutdown()
