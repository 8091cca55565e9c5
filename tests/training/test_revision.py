"""A run keeps the commit of its Hub model, after the branch has moved and without a network."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save

from finetune.artifacts.checkpoint.store import checksum
from tests.data.io.mock_hub import commit_of, serve

# The commands share one new interpreter, since the Hub's address is read on import.
COMMANDS = """
import contextlib, io, json, sys
from finetune.artifacts.report import charts
from finetune.cli import main
charts._draw = lambda *_: "<svg></svg>"
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        with contextlib.redirect_stderr(io.StringIO()) as err:
            status = main([*json.loads(line), "--json"])
    print(json.dumps([status, out.getvalue(), err.getvalue()]), flush=True)
"""


class Hub:
    """The model shop/model on a mock Hub, and a process that runs commands against it."""

    def __init__(self, tiny, monkeypatch, stack):
        first = {path.name: path.read_bytes() for path in tiny.iterdir()}
        weights = {name: 0.5 * w for name, w in load(first["model.safetensors"]).items()}
        config = json.loads(first["config.json"]) | {"max_position_embeddings": 999}
        tokenizer = json.loads(first["tokenizer.json"])
        tokenizer["model"]["merges"] = []
        self.first, self.commits = commit_of(first), [first]
        self.second = first | {
            "model.safetensors": save(weights, {"format": "pt"}),
            "config.json": json.dumps(config).encode(),
            "tokenizer.json": json.dumps(tokenizer).encode(),
        }
        self.repositories = {"shop/model": self.commits}
        self.online = stack.enter_context(ExitStack())
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_HOME", str(Path("hf").absolute()))
        monkeypatch.setenv("HF_ENDPOINT", self.online.enter_context(serve(self.repositories)))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", COMMANDS], **pipes)
        )

    def run(self, *arguments, status=0):
        """Return a command's report, or its log if it is to fail."""
        print(json.dumps(list(map(str, arguments))), file=self.process.stdin, flush=True)
        actual, out, err = json.loads(self.process.stdout.readline())
        assert actual == status, err
        return err if status else json.loads(out)

    def train(self, *keys, status=0):
        return self.run("train", "--config=c.json", *keys, status=status)


@pytest.fixture
def hub(base, tiny, monkeypatch):
    keys = {"model.name": "shop/model", "train.steps": 1, "parity.every": 0, "lora.rank": 2}
    Path("c.json").write_text(json.dumps(base | keys, default=str))
    with ExitStack() as stack:
        yield Hub(tiny, monkeypatch, stack)


def read(path):
    return json.loads(Path(path).read_text())


def commit_in(folder):
    return read(f"{folder}/finetune.json")["base"]["revision"]


def first_loss(run):
    return read(f"{run}/model/finetune.json")["eval_loss"]["0"]


def test_a_run_keeps_the_commit_of_its_model(hub, tiny):
    def answer(source, *options):
        return hub.run("generate", source, "--prompt=Note:", "--max-new-tokens=3", *options)

    def merged(source, to):
        hub.run("export", source, "--merge", "--to", to)
        return load(Path(to, "model.safetensors").read_bytes())

    def scored():
        hub.run("eval", "run", "--metric=exact", "--max-new-tokens=3", "--answers=answers.jsonl")
        return Path("answers.jsonl").read_text()

    hub.train()
    assert commit_in("run/model") == read("run/model/adapter_config.json")["revision"] == hub.first
    before, weights, answers = answer("run", "--base"), merged("run", "before"), scored()

    # A run of an earlier version has no commit, and gains one when it resumes.
    shutil.copytree("run", "old")
    for path in map(Path, ("old/run.json", "old/checkpoints/step-1/state.json")):
        del (record := read(path))["identity"]["pins"]["models"]
        record.get("origin", {"base": {}})["base"].pop("revision", None)
        path.write_text(json.dumps(record))
    shutil.rmtree("old/model")
    manifest = read(sealed := path.with_name("checkpoint.json"))
    manifest["xxh3_128"]["state.json"] = checksum(path)
    sealed.write_text(json.dumps(manifest))
    assert answer("old")["answer"] == before["answer"]
    assert hub.train("output=old", "train.steps=2")["resumes"]
    assert commit_in("old/model") == hub.first

    # The branch moves, and the cache is empty, as on another machine.
    hub.commits.append(hub.second)
    shutil.rmtree("hf")
    hub.train("output=new")
    assert commit_in("new/model") == commit_of(hub.second)
    assert first_loss("new") != first_loss("run")
    torch.testing.assert_close(merged("run/checkpoints/step-1", "after"), weights, rtol=0, atol=0)
    assert answer("run", "--base") == before
    assert scored() == answers
    assert hub.train("train.steps=2")["resumes"]
    log = hub.train("train.steps=3", "model.revision=v2", status=2)
    assert 'model.revision was null and is now "v2"; the model has changed' in log

    # A tag, on both ways of loading weights, and an adapter that is trained further.
    hub.train("output=tag", "model.revision=v1", "lora.rank=0")
    assert (commit_in("tag/model"), first_loss("tag")) == (hub.first, first_loss("run"))
    hub.train("output=nf4", "model.revision=v1", "model.quantization=nf4")
    digests = [read(f"{run}/run.json")["identity"]["weights"] for run in ("nf4", "run", "new")]
    assert digests[0] == digests[1] != digests[2]
    hub.train("output=further", "model.name=run")
    assert commit_in("further/model") == hub.first
    hub.train("output=moved", "model.name=run", "--base-model", tiny)
    assert commit_in("moved/model") is None

    # An adapter of another trainer has only its config to name the revision.
    shutil.copytree("run/model", "foreign")
    for name in ("finetune.json", "tokenizer.json", "tokenizer_config.json"):
        Path("foreign", name).unlink()
    config = read("foreign/adapter_config.json") | {"revision": "v1"}
    Path("foreign/adapter_config.json").write_text(json.dumps(config))
    assert answer("foreign")["answer"] == answer("run")["answer"]
    assert answer("foreign", "--base")["base"] == before["base"]
    hub.train("output=adopted", "model.name=foreign")
    assert commit_in("adopted/model") == hub.first

    assert "at revision 'v9'" in hub.train("output=none", "model.revision=v9", status=2)
    hub.repositories["shop/adapter"] = {"adapter_config.json": json.dumps(config).encode()}
    log = hub.train("output=none", "model.name=shop/adapter", "model.revision=v1", status=2)
    assert "hf download shop/adapter --revision v1" in log

    hub.online.close()
    assert hub.train("train.steps=3")["resumes"]
    assert answer("run")["tokens"]
    assert scored()
    assert merged("run", "offline").keys() == weights.keys()
    assert commit_in("offline") == hub.first
