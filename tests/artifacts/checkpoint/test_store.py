import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from finetune.utils import durable
from tests.support import checkpoints, curves, load_stock, series, snapshot, weights

KEYS = ("train.steps=6", "checkpoint.every=2", "parity.every=0")
NEWEST = Path("run/checkpoints/step-4")


def flip(name, position):
    content = bytearray((NEWEST / name).read_bytes())
    content[int(position * (len(content) - 1))] ^= 1
    (NEWEST / name).write_bytes(content)


def swap_with_older():
    shutil.rmtree(NEWEST)
    shutil.copytree(NEWEST.with_name("step-2"), NEWEST)


_unbroken = []


@pytest.fixture
def unbroken(cli):
    """The curves and the weights of a run that nothing stops, which is made only once."""
    if not _unbroken:
        assert cli("train", *KEYS, "output=unbroken")[0] == 0
        _unbroken.extend((curves("unbroken"), weights("unbroken")))
    return tuple(_unbroken)


@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        (lambda: flip("weights-0.safetensors", 0.5), "weights-0.safetensors fails its checksum"),
        (lambda: flip("second-moments-0.safetensors", 1), "second-moments-0.safetensors fails"),
        (lambda: flip("state.json", 0.9), "state.json fails its checksum"),
        (lambda: os.truncate(NEWEST / "first-moments-0.safetensors", 1000), "fails its checksum"),
        (lambda: (NEWEST / "metrics.jsonl").unlink(), "metrics.jsonl is missing"),
        (lambda: (NEWEST / "checkpoint.json").unlink(), "checkpoint.json is missing"),
        (lambda: os.truncate(NEWEST / "checkpoint.json", 0), "checkpoint.json cannot be read"),
        (lambda: (NEWEST / "checkpoint.json").write_text("[]"), "checkpoint.json cannot be read"),
        (lambda: torch.save({}, NEWEST / "weights-0.safetensors"), "fails its checksum"),
        (lambda: flip("tokenizer/tokenizer.json", 0.5), "tokenizer.json fails its checksum"),
        (swap_with_older, "it holds step 2"),
    ],
)
def test_a_damaged_checkpoint_is_skipped_and_kept(cli, stopped, unbroken, damage, finding):
    stopped(4, *KEYS)
    damage()
    status, _, err = cli("train", *KEYS)
    assert (status, checkpoints()) == (0, ["step-4", "step-4.damaged", "step-6"])
    assert "warning:" in err and finding in err and "after step 2" in err
    assert (curves(), weights()) == unbroken


def test_with_no_intact_checkpoint_the_run_starts_anew_and_loses_no_record(cli, stopped):
    stopped(4, *KEYS, "checkpoint.keep=1")
    flip("weights-0.safetensors", 0)
    status, _, err = cli("train", *KEYS)
    assert (status, "starting anew" in err) == (0, True)
    assert curves("run/attempt-1") == curves()[:5]


def test_a_newer_format_is_refused_and_not_taken_for_damage(cli, stopped):
    stopped(4, *KEYS)
    (NEWEST / "checkpoint.json").write_text('{"version": 3}')
    before = snapshot()
    status, _, err = cli("train", *KEYS)
    assert (status, snapshot(), "Upgrade finetune" in err) == (2, before, True)


def test_the_checkpoints_of_another_program_are_left_alone(cli):
    NEWEST.mkdir(parents=True)
    (NEWEST / "theirs.bin").write_text("theirs")
    before = snapshot()
    assert (cli("train")[0], snapshot()) == (2, before)


def test_a_checkpoint_is_plain_data_and_holds_the_exported_weights(cli):
    assert cli("train", "train.steps=4")[0] == 0
    suffixes = {path.suffix for path in NEWEST.rglob("*") if path.is_file()}
    assert suffixes == {".json", ".jsonl", ".safetensors"}
    stored, model = load_file(NEWEST / "weights-0.safetensors"), load_stock("run/model").cpu()
    torch.testing.assert_close(stored, dict(model.named_parameters()), rtol=0, atol=0)


def test_all_is_synced_before_it_is_renamed_and_renamed_before_the_old_is_removed(cli, monkeypatch):
    synced, named, replace, remove = set(), [], Path.replace, durable.remove_folder
    monkeypatch.setattr(durable, "sync", synced.add)

    def checked_replace(path, target):
        if path.name.endswith(durable.PARTIAL_SUFFIX) and "run" in path.parts:
            assert {path, *path.rglob("*")} <= synced
            synced.clear()
            named.append(target.name)
        return replace(path, target)

    def checked_remove(path):
        assert path.parent in synced
        named.append(f"not {path.name}")
        remove(path)

    monkeypatch.setattr(Path, "replace", checked_replace)
    monkeypatch.setattr(durable, "remove_folder", checked_remove)
    assert cli("train", *KEYS, "checkpoint.keep=1")[0] == 0
    folders = [name for name in named if "." not in name]
    assert folders == ["step-2", "step-4", "not step-2", "model", "step-6", "not step-4"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_of_each_format_resumes(cli, command, version):
    """The folder holds a run that was stopped after step 3, and the unbroken run's losses."""
    shutil.copytree(Path(__file__).with_name("format-1"), ".", dirs_exist_ok=True)
    if version == 2:  # the same run, so it shares the model and the data
        shutil.rmtree("run")
        shutil.copytree(Path(__file__).with_name("format-2"), "run")
        status, _, err = command("export", "run", "--to=out", "--base-model=model")
        assert status == 0, err
        stored = load_file("run/checkpoints/step-3/weights-0.safetensors")
        exported = dict(load_stock("out").cpu().named_parameters())
        torch.testing.assert_close(stored, exported, rtol=0, atol=0)
    status, _, err = cli("train", "--config", "config.yaml")
    assert (status, "after step 3" in err) == (0, True)
    expected = json.loads(Path("losses.json").read_text())
    assert series(curves(), "train/loss") == pytest.approx(expected, abs=1e-5)
