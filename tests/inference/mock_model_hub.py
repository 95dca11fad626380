"""The part of the Hugging Face hub that takes a model's upload, on loopback. Weights go through Git LFS."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_testing"
LARGE = (".safetensors", ".onnx")


def _described(file, content):
    lfs = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 130}
    return {"rfilename": file, **({"lfs": lfs} if file.endswith(LARGE) else {})}


class ModelHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # Each has `private` and `files`.
        self.large_files = {}
        self.requests = []  # The body of each.
        self.refuses_commits = False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def create(self, request):
        name = f"{request.get('organization') or 'me'}/{request['name']}"
        if name in self.repositories:
            return 409, {"error": "You already created this model repo", "url": f"{self.url}/{name}"}
        is_private = request.get("private", request.get("visibility") == "private")
        self.repositories[name] = {"private": is_private, "files": {}}
        return 200, {"url": f"{self.url}/{name}"}

    def commit(self, name, lines):
        if self.refuses_commits:
            return 400, {"error": "Storage limit reached"}
        files = self.repositories[name]["files"]
        for line in lines:
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}

    def answer(self, path, body):
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path in ("/api/validate-yaml", "/api/whoami-v2"):
            return 200, {"name": "me"}
        if path.endswith("/info/lfs/objects/batch"):
            wanted = json.loads(body)["objects"]
            links = [{**own, "actions": {"upload": {"href": f"{self.url}/large/{own['oid']}"}}} for own in wanted]
            return 200, {"transfer": "basic", "objects": links}
        if wanted := re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.*)", path):
            return 200, self.repositories[wanted[1]]["files"][wanted[2]]
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(\w+)/main)?", path).groups()
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(LARGE) else "regular" for path in paths}
            return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}
        if action == "commit":
            return self.commit(name, map(json.loads, body.splitlines()))
        if (own := self.repositories.get(name)) is None:
            return 404, {"error": "Repository not found"}
        files = [_described(file, content) for file, content in own["files"].items()]
        return 200, {"id": name, "sha": "0" * 40, "private": own["private"], "siblings": files}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.partition("?")[0]
        self.server.requests.append(body)
        if path.startswith("/large/"):
            self.server.large_files[path.removeprefix("/large/")] = body
            status, answer = 200, {}
        elif self.headers.get("Authorization") != f"Bearer {TOKEN}":
            status, answer = 401, {"error": "Invalid username or password."}
        else:
            status, answer = self.server.answer(path, body)
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET
