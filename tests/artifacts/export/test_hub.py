import json
import shlex
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.artifacts.export.mock_hub import TOKEN, serve


@pytest.fixture
def hub(monkeypatch, cli):
    assert cli("train", "train.steps=1")[0] == 0
    with serve() as mock:
        settings = {"ENDPOINT": mock.address, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_TOKEN_PATH": "absent"}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield mock


def test_an_export_is_uploaded_whole_and_private(hub, command):
    status, out, err = command("export", "run", "--to=out", "--dtype=bf16", "--push=a/b", "--json")
    assert (status, json.loads(out)["url"]) == (0, f"{hub.address}/a/b"), err
    assert hub.private == {"a/b": True}
    assert hub.files == {path.name: path.read_bytes() for path in Path("out").iterdir()}
    assert {"README.md", "model.safetensors"} <= hub.files.keys()


def test_nothing_becomes_public_unasked(hub, command):
    hub.private["a/b"] = False
    status, _, err = command("export", "run", "--push=a/b")
    assert (status, "exists and is public" in err, hub.files) == (2, True, {})
    assert command("export", "run", "--push=a/c", "--public")[0] == 0
    assert hub.private["a/c"] is False and hub.files


def test_a_failed_upload_keeps_the_export_and_says_how_to_retry(hub, command, monkeypatch):
    hub.is_down = True
    status, _, err = command("export", "run", "--to=my out", "--push=a/b")
    assert (status, Path("my out/model.safetensors").exists()) == (1, True)
    hub.is_down = False
    assert command(*shlex.split(err.rpartition("Try again: finetune")[2]))[0] == 0
    assert "model.safetensors" in hub.files

    monkeypatch.setenv("HF_TOKEN", wrong := "hf_" + "x" * 34)
    status, _, err = command("export", "run", "--push=a/b")
    assert (status, "may write there" in err, wrong in err) == (2, True, False)
    assert "no name on the Hub" in command("export", "run", "--to=out", "--push=a/b/c")[2]
    monkeypatch.delenv("HF_TOKEN")
    status, _, err = command("export", "run", "--to=out", "--push=a/b")
    assert (status, "there is no token" in err, Path("out").exists()) == (2, True, False)
