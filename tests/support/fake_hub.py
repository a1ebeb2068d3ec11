"""A stand-in for the Hugging Face Hub, which serves local folders as the commits of models and data sets."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlparse


class Hub(ThreadingHTTPServer):
    listed = None  # a commit that it names as the newest, and does not have

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.commits, self.refs = f"http://127.0.0.1:{self.server_port}", {}, {}

    def push(self, name, folder, branch="main"):
        files = {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[commit], self.refs[name, branch], self.refs[name, commit] = files, commit, commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        asked = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()).get("paths")
        pattern = r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, unquote(urlparse(self.path).path))
        name, action, revision, path = match.groups() if match else [None] * 4
        if not (commit := self.server.refs.get((name, revision or "main"))):
            return self.send({}, 404, X_Error_Code="RepoNotFound")
        files = self.server.commits[commit]
        entries = [dict(type="file", path=p, size=len(b), oid=hashlib.sha1(b).hexdigest()) for p, b in files.items()]
        entries += [dict(type="directory", path=p, oid="0") for p in {str(Path(p).parent) for p in files} - {"."}]
        if action == "resolve" and path not in files:
            return self.send({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if action == "resolve":
            return self.send(files[path], X_Repo_Commit=commit)
        if action == "tree":
            deep = "recursive=true" in self.path.lower()
            within = [entry for entry in entries if entry["path"].startswith(path and path + "/")]
            return self.send([entry for entry in within if deep or Path(entry["path"]).parent == Path(path)])
        if action == "paths-info":
            return self.send([entry for entry in entries if entry["path"] in asked])
        sha = self.server.listed if self.server.listed and revision != commit else commit
        self.send(dict(id=name, sha=sha, siblings=[{"rfilename": path} for path in files]))

    do_HEAD = do_POST = do_GET


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()
