"""A hub on the loopback interface, which serves folders as repositories."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_granted"
GATE = "Access to this model is restricted. You must be authenticated to access it."
_API = re.compile(r"/api/models/(\w+/\w+)(?:/(revision|tree)/(\w+))?/?")
_FILE = re.compile(r"/(\w+/\w+)/resolve/(\w+)/(.+)")


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """`root/OWNER/NAME/REVISION` holds a revision's files. Repositories of `gated` need TOKEN."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # the method and path of each
        self.sent = {}  # bytes, by file
        self.throttled = set()  # the numbers of the requests that get a 429


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def refuse(self, status, code, message, **headers):
        self.reply(status, X_Error_Code=code, X_Error_Message=message, **headers)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        if len(self.server.requests) - 1 in self.server.throttled:
            return self.refuse(429, "", "Too many requests")
        if api := _API.fullmatch(path):
            name, revision = api[1], api[3] or "main"
        elif file := _FILE.fullmatch(path):
            name, revision = file[1], file[2]
        else:
            return self.reply(404)
        if not (self.server.root / name).is_dir():
            return self.refuse(401, "RepoNotFound", "Invalid username or password.")
        for folder in (self.server.root / name).iterdir():
            commit = _digest(folder.name.encode())
            if revision in (folder.name, commit):
                if api:
                    return self.describe(name, folder, commit, is_tree=api[2] == "tree")
                return self.send_file(name, folder, commit, file[3])
        return self.refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")

    do_HEAD = do_GET

    def describe(self, name, folder, commit, is_tree):
        sizes = {str(f.relative_to(folder)): f.stat().st_size for f in folder.rglob("*.*")}
        tree = [{"type": "file", "path": f, "size": n, "oid": "0"} for f, n in sizes.items()]
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in sizes]}
        self.reply(200, json.dumps(tree if is_tree else info).encode())

    def send_file(self, name, folder, commit, file):
        if name.startswith("gated/") and self.headers["authorization"] != f"Bearer {TOKEN}":
            return self.refuse(401, "GatedRepo", GATE)
        if not (folder / file).is_file():
            return self.refuse(404, "EntryNotFound", "Entry not found", X_Repo_Commit=commit)
        data = (folder / file).read_bytes()
        headers = {"ETag": f'"{_digest(data)}"', "X_Repo_Commit": commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["range"] or ""):
            data = data[int(span[1]) : int(span[2]) + 1]
        if self.command == "GET":
            self.server.sent[file] = self.server.sent.get(file, 0) + len(data)
        return self.reply(206 if span else 200, data, **headers)
