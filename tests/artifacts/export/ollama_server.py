"""A real Ollama server on loopback, with a home and a model store of its own."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx


class Ollama:
    def __init__(self, client, environment):
        self._client, self._environment = client, environment

    def create(self, name, folder):
        command = ["ollama", "create", name, "-f", folder / "Modelfile"]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def post(self, endpoint, model, max_new_tokens=1, **request):
        options = {"num_predict": max_new_tokens, "num_thread": 1}
        body = {"model": model, "stream": False, "options": options, **request}
        return self._client.post(f"/api/{endpoint}", json=body).json()

    def prompt(self, model, messages):
        """Return the text that the model's template gives, or else Ollama's error."""
        reply = self.post("chat", model, messages=messages, _debug_render_only=True)
        return reply.get("error") or reply["_debug_info"]["rendered_template"]


@contextmanager
def serve(home, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), **variables}
    environment |= {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    environment["OLLAMA_MODELS"] = str(home / "models")
    with (
        (home / "server.log").open("w") as log,
        subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log) as server,
        httpx.Client(base_url=f"http://{address}", timeout=600, trust_env=False) as client,
    ):
        try:
            while not _is_up(client):
                assert server.poll() is None, (home / "server.log").read_text()
                time.sleep(0.1)
            yield Ollama(client, environment)
        finally:
            server.terminate()


def _is_up(client):
    try:
        return client.get("/").is_success
    except httpx.ConnectError:
        return False
