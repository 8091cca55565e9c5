"""A mock Hub on a local port, with the endpoints that an upload needs."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_" + "w" * 34


class Hub:
    def __init__(self):
        self.private, self.files, self.large, self.address = {}, {}, {}, ""
        self.is_down = False

    def answer(self, path, body):
        name = "/".join(path.removeprefix("/api/models").split("/")[1:3]).removesuffix(".git")
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            self.private.setdefault(
                name, request.get("private") or request["visibility"] == "private"
            )
            return {"url": f"{self.address}/{name}"}
        if "/preupload/" in path:
            modes = {True: "lfs", False: "regular"}
            paths = [file["path"] for file in json.loads(body)["files"]]
            files = [{"path": p, "uploadMode": modes[p.endswith("safetensors")]} for p in paths]
            return {"files": [way | {"shouldIgnore": False} for way in files]}
        if path.endswith("/batch"):
            return {"objects": [o | self._upload(o["oid"]) for o in json.loads(body)["objects"]]}
        if path.startswith("/large/"):
            self.large[path.rpartition("/")[2]] = body
        if "/commit/" in path:
            for _, file in (json.loads(line).values() for line in body.splitlines()[1:]):
                content = (
                    self.large[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                )
                self.files[file["path"]] = content
            return {"commitUrl": f"{self.address}/{name}/commit/1", "commitOid": "1"}
        return {"id": name, "private": self.private.get(name)}

    def _upload(self, oid):
        return {"actions": {"upload": {"href": f"{self.address}/large/{oid}"}}}


@contextmanager
def serve():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            allowed = (
                self.headers.get("Authorization") == f"Bearer {TOKEN}" or self.command == "PUT"
            )
            status = 400 if hub.is_down else 200 if allowed else 401
            reply = json.dumps(hub.answer(self.path, body) if status == 200 else {}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
