import errno
import os
import resource
import shutil
import threading
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import modeling_utils

from finetune.artifacts.checkpoint import space, tensors, writer
from finetune.artifacts.checkpoint.store import CheckpointStore
from finetune.artifacts.checkpoint.tensors import ModelState
from finetune.artifacts.checkpoint.writer import HostSnapshot
from finetune.artifacts.history import MetricsFile
from finetune.config.schema import CheckpointConfig
from finetune.utils.errors import RunError
from tests import support
from tests.support import assert_as_unbroken, checkpoints, curves

KEYS = ("train.steps=6", "checkpoint.every=2", "parity.every=0")


def full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def set_free_bytes(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(free))


@pytest.mark.parametrize("device", ["any", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_training_goes_on_while_the_weights_of_the_saved_step_are_written(
    cli, during, monkeypatch, device
):
    moved_on, expected, write = threading.Event(), {}, tensors.write_shard

    def late(*arguments):
        assert moved_on.wait(60)
        return write(*arguments)

    monkeypatch.setattr(tensors, "write_shard", late)
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 2**12)
    monkeypatch.setattr("finetune.utils.host_memory.BLOCK_BYTES", 2**14)
    during(4, lambda t: expected.update({n: w.cpu().clone() for n, w in t.runner.weights.items()}))
    during(5, lambda _: moved_on.set())
    assert cli("train", *KEYS, "checkpoint.every=3")[0] == 0
    stored = load_file("run/checkpoints/step-3/weights-0.safetensors")
    torch.testing.assert_close(stored, expected, rtol=0, atol=0)


def test_a_host_without_memory_for_a_snapshot_saves_all_the_same(cli, stopped, monkeypatch):
    monkeypatch.setattr(writer, "free_host_bytes", lambda: 1000)
    assert "training will wait for each save" in stopped(3, *KEYS)
    shutil.rmtree("run/checkpoints/step-3")
    assert_as_unbroken(cli, *KEYS)


def test_too_little_space_is_found_before_step_1(cli, monkeypatch):
    set_free_bytes(monkeypatch, 40 * 2**20)
    status, _, err = cli("train", *KEYS)
    assert (status, support.snapshot()) == (1, {})
    assert "has 40 MiB free, and the run needs 53 MiB" in err
    assert cli("train", *KEYS, "checkpoint.keep=1")[0] == 0


@pytest.mark.parametrize(
    ("settings", "on_disk", "steps", "gigabytes"),
    [
        ({}, 0, range(1, 10), 36),
        ({"keep": 1}, 0, range(1, 10), 24),
        ({"keep": 0}, 0, range(1, 10), 4),
        ({"every": 0}, 0, range(1, 10), 16),
        ({"every": 5}, 0, range(1, 11), 28),
        ({"every": 5}, 2, range(11, 99), 12),
        ({"keep": 3}, 3, range(11, 99), 12),
        ({}, 2, range(11, 11), 4),
    ],
)
def test_the_space_needed_is_that_of_the_peak(monkeypatch, settings, on_disk, steps, gigabytes):
    store, config = CheckpointStore(Path("checkpoints")), CheckpointConfig(**settings)
    for step in range(on_disk):
        store.path(step + 1).mkdir(parents=True)
    set_free_bytes(monkeypatch, (gigabytes + 0.1) * 1e9)
    space.require_space(store, config, 12 * 10**9, 4 * 10**9, steps)
    set_free_bytes(monkeypatch, gigabytes * 1e9)
    with pytest.raises(RunError, match="Free some space"):
        space.require_space(store, config, 12 * 10**9, 4 * 10**9, steps)


def test_a_disk_that_fills_in_a_save_keeps_the_checkpoint_before(cli, during, monkeypatch):
    with monkeypatch.context() as patch:
        during(3, lambda trainer: trainer.checkpoint_manager._writer.wait())
        during(4, lambda _: patch.setattr(tensors, "write_shard", full))
        status, _, err = cli("train", *KEYS, "checkpoint.keep=1")
    assert (status, checkpoints()) == (1, ["step-2"])
    assert "the disk is full. Free some space. Run it again to resume after step 2" in err
    assert_as_unbroken(cli, *KEYS)


def test_a_disk_that_fills_between_saves_loses_no_step(cli, during, monkeypatch):
    with monkeypatch.context() as patch:
        during(3, lambda _: patch.setattr(MetricsFile, "_write", full))
        status, _, err = cli("train", *KEYS)
    assert (status, checkpoints()) == (1, ["step-2", "step-3"])
    assert "metrics.jsonl: the disk is full" in err
    assert_as_unbroken(cli, *KEYS)


def test_a_run_stops_while_it_can_still_save_once_no_space_can_be_reserved(
    cli, during, monkeypatch
):
    with monkeypatch.context() as patch:
        during(3, lambda _: patch.setattr(space.DiskReservation, "hold", full))
        during(4, lambda trainer: trainer.checkpoint_manager._writer.wait())
        status, _, err = cli("train", *KEYS)
    assert (status, "the disk is full" in err) == (1, True)
    assert checkpoints()[-1] == f"step-{curves()[-1]['step']}"
    assert_as_unbroken(cli, *KEYS)


def test_an_export_that_fails_leaves_no_model_and_is_done_by_the_next_start(
    cli, during, monkeypatch
):
    limits, save_file = resource.getrlimit(resource.RLIMIT_FSIZE), modeling_utils.safe_save_file

    def limited(*arguments, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        try:
            save_file(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        during(6, lambda trainer: trainer.checkpoint_manager._writer.wait())
        patch.setattr(modeling_utils, "safe_save_file", limited)
        status, _, err = cli("train", *KEYS)
    assert checkpoints() == ["step-4", "step-6"]
    assert (status, list(Path("run").glob("model*"))) == (1, [])
    assert "model: File too large" in err
    assert_as_unbroken(cli, *KEYS)


def test_what_a_kill_left_behind_counts_as_free(monkeypatch):
    """The kill came during a write, or between a write and the removal of the oldest."""
    store, config, steps = CheckpointStore(Path("checkpoints")), CheckpointConfig(), range(4, 99)
    for name in ("step-1", "step-2", "step-3.partial"):
        (store.folder / name).mkdir(parents=True)
    Path("checkpoints/step-3.partial/weights-0.safetensors").write_bytes(bytes(2**20))
    set_free_bytes(monkeypatch, 12 * 10**6 + space.EXTRA_BYTES - 2**20)
    space.require_space(store, config, 12 * 10**6, 4 * 10**6, steps)
    set_free_bytes(monkeypatch, 12 * 10**6 + space.EXTRA_BYTES - 2**20 - 1)
    with pytest.raises(RunError, match="Free some space"):
        space.require_space(store, config, 12 * 10**6, 4 * 10**6, steps)
    Path("checkpoints/step-3.partial").rename("checkpoints/step-3")
    set_free_bytes(monkeypatch, 0)
    space.require_space(store, config, 12 * 10**6, 4 * 10**6, steps)


def test_the_disk_never_holds_more_checkpoints_than_were_planned(cli, stopped, monkeypatch):
    on_disk, commit = [], CheckpointStore.commit
    monkeypatch.setattr(
        CheckpointStore, "commit", lambda *a: (commit(*a), on_disk.append(len(checkpoints())))
    )
    keys = (*KEYS, "checkpoint.every=1", "checkpoint.keep=1")
    stopped(3, *keys)
    assert (cli("train", *keys)[0], on_disk) == (0, [1, 2, 2, 2, 2, 2])


def test_the_copy_is_awaited_on_the_ranks_own_gpu(monkeypatch):
    """CUDA is mocked, as the fault would need a second GPU to show."""
    current, awaited_on = [torch.device("cuda", 0)], []

    @contextmanager
    def device(chosen):
        current.append(chosen)
        yield
        current.pop()

    event = SimpleNamespace(synchronize=lambda: awaited_on.append(current[-1]))
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: object())
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    rank_device, optimizer = torch.device("cuda", 3), SimpleNamespace(register_step_pre_hook=bool)
    snapshot = HostSnapshot(ModelState({}, optimizer, SimpleNamespace(device=rank_device)))
    snapshot.allocate({"weights": {}})
    list(snapshot.chunks_of("weights"))
    snapshot.release()
    assert awaited_on == [rank_device, rank_device]
