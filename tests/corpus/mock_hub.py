"""The part of the Hugging Face hub that serves one data set, on loopback."""

import gzip
import hashlib
import json
import re
import socket
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub
import pytest

RATE_LIMIT = (429, {"RateLimit": '"resolvers";r=0;t=55'})


def packed(texts):
    """Returns a file like one of C4's."""
    rows = ({"text": text, "timestamp": "2019-04-25T12:57:54Z", "url": "u"} for text in texts)
    return gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode(), mtime=0)


def card(**patterns):
    files = [{"split": split, "path": pattern} for split, pattern in patterns.items()]
    return f"---\nconfigs: {json.dumps([{'config_name': 'en', 'data_files': files}])}\n---\n".encode()


def point_clients_at(server, monkeypatch, tmp_path):
    """Gives the hub's clients this server and an empty cache, and fails the test if another host is looked up."""
    constants = huggingface_hub.constants
    # The clients read HF_ENDPOINT when they are imported, so what they made of it is replaced.
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
    resolve_path = "{repo_id}/resolve/{revision}"
    monkeypatch.setattr(datasets.config, "HUB_DATASETS_URL", f"{server.url}/datasets/{resolve_path}/{{path}}")
    for module in (constants, huggingface_hub.file_download):
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", f"{server.url}/{resolve_path}/{{filename}}", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"{host} was looked up.")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)


class Hub(ThreadingHTTPServer):
    """`fault` is asked about each request. It may return a status with headers, "cut" or "garble"."""

    name = "allenai/c4"
    page_size = 1000

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.listed_sizes = {}
        self.requests = []
        self.served = Counter()  # How often each data file was sent to its end.
        self.fault = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def commit(self, files):
        self.head = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.head] = files
        return self.head

    def entry(self, path, data):
        if data is None:
            return {"type": "directory", "path": path, "oid": "0" * 40, "size": 0}
        size = self.listed_sizes.get(path, len(data))
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": size, "pointerSize": 130}
        return {"type": "file", "path": path, "oid": "0" * 40, "size": size, "lfs": lfs}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, headers=(), body=b"", sent=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent])

    def handle_any(self):
        hub, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((self.command, path))
        fault = hub.fault(self.command, path)
        if isinstance(fault, tuple):
            return self.answer(*fault)
        match = re.fullmatch(rf"(?:/api)?/datasets/{hub.name}(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        if not match:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        action, revision, name = match.groups()
        commit = hub.head if revision in (None, "main") else revision
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        folders = {name[: slash.start()]: None for name in files for slash in re.finditer("/", name)}
        entries = dict(sorted((folders | files).items()))
        if action == "paths-info":
            asked = parse_qs(body.decode())["paths"]
            return self.answer(200, body=[hub.entry(name, entries[name]) for name in asked if name in entries])
        if action == "tree" and (not name or name in folders):
            return self.list_folder(entries, f"{name}/".lstrip("/"), url)
        if action == "resolve" and name in files:
            return self.send_file(name, files[name], commit, fault)
        if action in (None, "revision"):
            return self.answer(200, body={"id": hub.name, "sha": commit})
        return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    do_GET = do_HEAD = do_POST = handle_any

    def list_folder(self, entries, prefix, url):
        hub, query = self.server, parse_qs(url.query)
        recursive = query["recursive"][0].lower() == "true"
        names = [name for name in entries if name.startswith(prefix) and (recursive or "/" not in name[len(prefix) :])]
        start = int(query.get("cursor", [0])[0])
        stop = start + hub.page_size
        link = f'<{hub.url}{url.path}?recursive={recursive}&cursor={stop}>; rel="next"'
        page = [hub.entry(name, entries[name]) for name in names[start:stop]]
        self.answer(200, {"Link": link} if stop < len(names) else {}, page)

    def send_file(self, name, data, commit, fault):
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": commit}
        status = 200
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
            status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{len(data)}"
            data = data[start:stop]
        if self.command == "GET" and not fault and name != "README.md":
            self.server.served[name] += 1
        self.answer(
            status, headers, data[::-1] if fault == "garble" else data, len(data) // 2 if fault == "cut" else None
        )
