"""A Hub that serves folders. It is a transport for httpx, or a server on loopback for `HF_ENDPOINT`."""

import collections
import contextlib
import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

COMMITS = {"main": "c" * 40, "v2": "d" * 40}


class CutOff(httpx.SyncByteStream):
    def __iter__(self):
        raise httpx.RemoteProtocolError("peer closed connection without sending complete message body")


class Hub:
    def __init__(self, folders):
        self.folders = folders  # by repository
        self.fault = None  # "down", "gated", "cut", or a status and a part of the paths that get it
        self.first_answers = ()  # the statuses that each address gives before it works
        self.weight_bytes = 0
        self.downloads = set()  # whole files, as (revision, name)
        self.requests = collections.Counter()  # by file
        self.waits = []
        self._visits = collections.Counter()

    @property
    def folder(self):
        return self.folders["org/model"]

    @folder.setter
    def folder(self, folder):
        self.folders["org/model"] = folder

    def __call__(self, request):
        path = request.url.path
        if self.fault == "down":
            raise httpx.ConnectError("connection refused")
        repository = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        name = None if path.startswith("/api/") else path.split("/", 5)[5]
        if name:
            self.requests[name] += 1
        self._visits[path] += 1
        if self._visits[path] <= len(self.first_answers):
            return httpx.Response(self.first_answers[self._visits[path] - 1])
        if isinstance(self.fault, tuple) and self.fault[1] in path:
            return httpx.Response(self.fault[0])
        if repository not in self.folders:
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if "nope" in path:
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        revision = "v2" if re.search(f"/(v2|{COMMITS['v2']})(/|$)", path) else "main"
        folder = self.folders[repository]
        files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
        if "/tree/" in path:
            entries = [{"type": "file", "path": own, "size": p.stat().st_size, "oid": "0"} for own, p in files.items()]
            return httpx.Response(200, json=entries)
        if name is None:
            return httpx.Response(200, json={"id": repository, "sha": COMMITS[revision], "siblings": []})
        if self.fault == "gated":
            return httpx.Response(403, headers={"X-Error-Code": "GatedRepo"})
        if name not in files:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.send(request, revision, name, files[name])

    def send(self, request, revision, name, path):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        with path.open("rb") as file:
            file.seek(int(span[1]) if span else 0)
            data = file.read(int(span[2]) + 1 - int(span[1]) if span else -1)
        headers = {"X-Repo-Commit": COMMITS[revision], "ETag": hashlib.sha1(data).hexdigest()}
        headers["Content-Length"] = str(len(data))
        if request.method == "HEAD":
            return httpx.Response(200, headers=headers)
        if not span and self.fault == "cut" and path.suffix == ".safetensors":
            return httpx.Response(200, headers=headers, stream=CutOff())
        if not span:
            self.downloads.add((revision, name))
        self.weight_bytes += len(data) * (path.suffix == ".safetensors")
        return httpx.Response(206 if span else 200, headers=headers, content=data)

    @contextlib.contextmanager
    def on_loopback(self):
        """Gives its address."""
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                response = hub(httpx.Request(self.command, f"http://127.0.0.1{self.path}", headers=dict(self.headers)))
                self.send_response(response.status_code)
                for name, value in response.headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else response.content)

            do_GET = do_HEAD = answer

            def log_message(self, *ignored):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()
