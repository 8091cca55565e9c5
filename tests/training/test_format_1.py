"""Runs of format 1 whose tokens or trained weights this version corrects.

The fixture has a base model that never learned its template's markers, and two LoRA runs on it:
`plain`, stopped after step 2 of 4, and `reasoning`, finished, whose template strips reasoning.
"""

import datetime
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from finetune.artifacts.checkpoint.store import checksum
from finetune.training.resume import stored_pins
from tests.support import ROOT, curves, make_config, snapshot

ALLOW = "checkpoint.allow_changes=true"


@pytest.fixture(autouse=True)
def released_runs():
    shutil.copytree(ROOT / "tests/artifacts/checkpoint/format-1-corrected", ".", dirs_exist_ok=True)
    for path in Path().glob("*/checkpoints/*/state.json"):  # as if they had been made here
        path.write_text(path.read_text().replace("/example", str(Path.cwd())))
        manifest = json.loads(path.with_name("checkpoint.json").read_text())
        manifest["xxh3_128"]["state.json"] = checksum(path)
        path.with_name("checkpoint.json").write_text(json.dumps(manifest))


def test_rows_that_were_left_frozen_are_explained_and_then_trained(command):
    before, earlier = snapshot("plain"), curves("plain")
    status, _, err = command("train", "--config=plain.yaml")
    assert (status, snapshot("plain")) == (2, before)
    assert "also trains the rows of <|im_start|>, <|im_end|>" in err and ALLOW in err
    assert "becomes tokens" not in err
    status, out, err = command("train", "--config=plain.yaml", ALLOW)
    assert status == 0 and "also trains the rows" in out, err
    assert curves("plain")[:3] == earlier
    adapter = load_file("plain/model/adapter_model.safetensors")
    [rows] = (rows for name, rows in adapter.items() if "trainable_tokens" in name)
    assert rows.any(1).tolist() == [True, True]  # the base model's are zero


def test_a_finished_run_stays_as_it_is_and_can_be_extended(command):
    before = snapshot("reasoning")
    status, _, err = command("train", "--config=reasoning.yaml")
    assert (status, snapshot("reasoning")) == (0, before)
    assert "this version corrects how its data becomes tokens" in err
    status, _, err = command("train", "--config=reasoning.yaml", "train.steps=6")
    assert status == 2 and "corrects how its data becomes tokens" in err and ALLOW in err
    assert command("train", "--config=reasoning.yaml", "train.steps=6", ALLOW)[0] == 0
    assert command("train", "--config=reasoning.yaml", "train.steps=7")[0] == 0


@pytest.mark.parametrize("step", ["plain/checkpoints/step-2", "reasoning/checkpoints/step-4"])
def test_their_checkpoints_export_as_they_were_trained(command, step):
    status, _, err = command("export", step, "--to=out")
    assert status == 0, err
    stored = load_file(f"{step}/weights-0.safetensors")
    exported = load_file("out/adapter_model.safetensors")
    pairs = zip(sorted(stored.items()), sorted(exported.items()), strict=True)
    assert all(torch.equal(ours, theirs) for (_, ours), (_, theirs) in pairs)


def test_a_change_of_the_users_is_not_taken_for_a_correction(command):
    Path("reasoning.jsonl").write_text(Path("reasoning.jsonl").read_text().replace("Add", "Sum"))
    status, _, err = command("train", "--config=reasoning.yaml", "train.steps=6", ALLOW)
    assert status == 2 and "the data has changed" in err
    status, _, err = command("export", "reasoning/checkpoints/step-4", "--to=out")
    assert status == 2 and "has changed since the run" in err


def test_the_templates_date_is_that_of_the_runs_config_file(base):
    day = datetime.datetime(2026, 3, 4, 12)
    os.utime("plain/config.yaml", (day.timestamp(), day.timestamp()))
    assert stored_pins(make_config(base | {"output": "plain"})).template_date == day.date()
