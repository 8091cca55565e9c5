"""A mock Hub on a local port, with just the endpoints that downloading data or a model needs."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "a" * 40


def _entries(files):
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."}
    return [
        *({"type": "directory", "path": name, "oid": COMMIT} for name in sorted(folders)),
        *({"type": "file", "path": n, "size": len(c), "oid": COMMIT} for n, c in files.items()),
    ]


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


def _response(repositories, url, form):
    """Return an error code, the body, and the commit that the requested revision resolves to."""
    prefix = "(/api/datasets|/api/models|/datasets|)"
    match = re.fullmatch(prefix + r"/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", url.path)
    if not match or match[2] not in repositories:
        return "RepoNotFound", b"", COMMIT
    history = repositories[match[2]]
    history = history if isinstance(history, list) else [history]
    revisions = {commit_of(files): files for files in history} | {"main": history[-1]}
    revisions |= {f"v{number}": files for number, files in enumerate(history, 1)}
    if not (files := revisions.get(match[4] or "main")):
        return "RevisionNotFound", b"", COMMIT
    return *_content(match[2], files, match[3], unquote(match[5] or ""), url, form), commit_of(
        files
    )


def _content(name, files, action, path, url, form):
    if action == "resolve":
        return (None, files[path]) if path in files else ("EntryNotFound", b"")
    if action == "paths-info":
        body = [entry for entry in _entries(files) if entry["path"] in form["paths"]]
    elif action == "tree":
        deep = "recursive=true" in url.query.lower()
        start = f"{path}/" if path else ""
        body = [
            entry
            for entry in _entries(files)
            if entry["path"].startswith(start) and (deep or "/" not in entry["path"][len(start) :])
        ]
    else:
        body = {"id": name, "sha": commit_of(files), "siblings": [{"rfilename": n} for n in files]}
    return None, json.dumps(body).encode()


@contextmanager
def serve(repositories):
    """Yield the address. A repository is a dict of path to content, or one such dict per commit.

    The commits are tagged v1, v2 and so on.
    """

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            error, body, commit = _response(repositories, urlsplit(self.path), form)
            self.send_response(404 if error else 200)
            self.send_header("X-Error-Code", error or "")
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest()[:40])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
