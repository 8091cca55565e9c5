"""A mock W&B server with enough of the API to log, resume and sync a run, and to run a sweep."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockWandb(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}  # each run's rows of history, by its id
        self.uploads = []
        self.created = {}  # each run's project, sweep and config, by its id
        self.exit_codes = {}
        self.summaries = {}  # each run's latest summary, in which a sweep looks its metric up
        self.sweep = {}  # the sweep's config
        self.commands = []  # A sweep's agent gets the next of these whenever it is idle.
        self.status = 200  # the HTTP status of every response
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def respond(self, path, request):
        if path.endswith("/file_stream"):
            if sent := request.get("files", {}).get("wandb-history.jsonl"):
                rows, start = self.runs[path.split("/")[-2]], sent["offset"]
                rows[start : start + len(sent["content"])] = map(json.loads, sent["content"])
            if sent := request.get("files", {}).get("wandb-summary.json"):
                self.summaries[path.split("/")[-2]] = json.loads(sent["content"][-1])
            if request.get("complete"):
                self.exit_codes[path.split("/")[-2]] = request.get("exitcode", 0)
            return {}
        query, variables = request.get("query", ""), request.get("variables") or {}
        project = {"name": variables.get("project") or "finetune", "entity": {"name": "team"}}
        if "SweepWithRuns" in query:
            sweep = {"config": json.dumps(self.sweep), "runs": {"edges": []}}
            return {"data": {"project": {"sweep": sweep}}}
        if "createAgent" in query:
            return {"data": {"createAgent": {"agent": {"id": "agent"}}}}
        if "agentHeartbeat" in query:
            idle = self.commands and not json.loads(variables["runState"])
            commands = json.dumps([self.commands.pop(0)] if idle else [])
            return {"data": {"agentHeartbeat": {"commands": commands}}}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            self.runs.setdefault(name, [])
            self.created.setdefault(name, variables)
            bucket = {"id": name, "name": name, "displayName": name, "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket | self._tail(name)}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/file"} for name in variables["files"]]
            return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}}
        if "RunResumeStatus" in query:
            name = variables["name"]
            known = {"id": name, "name": name} | self._tail(name) if name in self.runs else None
            return {"data": {"model": project | {"bucket": known}}}
        return {"data": {"viewer": {"id": "1", "entity": "team", "teams": {"edges": []}}}}

    def _tail(self, name):
        rows = self.runs[name]
        return {
            "historyLineCount": len(rows),
            "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
            "summaryMetrics": json.dumps(rows[-1] if rows else {}),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "eventsTail": "[]",
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        is_up = self.server.status == 200
        response = self.server.respond(self.path, json.loads(body)) if is_up else {}
        payload = json.dumps(response).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def do_PUT(self):
        self.server.uploads.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass
