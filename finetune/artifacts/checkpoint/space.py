"""Check the disk space before step 1, and reserve it for the next checkpoint."""

import ctypes
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO

from finetune.artifacts.checkpoint.store import CheckpointStore
from finetune.config.schema import CheckpointConfig
from finetune.memory.allocator import MIB
from finetune.utils.device import GIB
from finetune.utils.durable import DISK_FULL, PARTIAL_SUFFIX
from finetune.utils.errors import RunError

EXTRA_BYTES = 16 * MIB  # for a checkpoint's metrics, a model's card and the report


def extra_bytes(store: CheckpointStore) -> int:
    """Return the space that a checkpoint or a model needs beside its tensors."""
    return EXTRA_BYTES + sum(map(len, store.companions.values()))


def require_space(
    store: CheckpointStore,
    config: CheckpointConfig,
    state_bytes: int,
    model_bytes: int,
    steps: range,
) -> None:
    """Raise unless the disk suffices for the remaining `steps`. The sizes count only tensors."""
    checkpoint, model = state_bytes + extra_bytes(store), model_bytes + extra_bytes(store)
    needed = model
    if config.keep and steps:
        kept = config.keep + config.keep_best
        on_disk, saves = len(store.steps()), kept + 1
        if config.every != "auto" and not config.keep_best:
            saves = 1 + sum(step % (config.every or steps.stop) == 0 for step in steps[:-1])
        # A checkpoint is complete before an old one is removed. The model can wait until then.
        added_at_peak = min(saves, kept + 1 - on_disk)
        added_at_end = min(saves, kept - on_disk)
        needed = max(added_at_peak * checkpoint, added_at_end * checkpoint + model)
    run = store.folder.parent
    leftovers = [*store.leftovers(), *run.glob(f"model{PARTIAL_SUFFIX}")]
    abandoned = [file for folder in leftovers for file in folder.rglob("*") if file.is_file()]
    free = shutil.disk_usage(run).free + sum(file.stat().st_size for file in abandoned)
    if needed > free:
        raise RunError(
            f"output: the disk of {run} has {_size(free)} free, and the run needs "
            f"{_size(needed)}: a checkpoint takes {_size(checkpoint)}, and the model "
            f"{_size(model)}. Free some space, choose another output, or lower checkpoint.keep."
        )


def _size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / MIB:.0f} MiB"


class DiskReservation:
    """Keeps other programs from filling the space that the next checkpoint needs.

    Its file has no name, so the space is free again however the process ends.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self._folder, self._size = folder, size
        self._file: IO[bytes] | None = None

    def hold(self) -> None:
        """Reserve the space, if the file system can. Raise only if the disk is full."""
        if self._file or sys.platform != "linux":
            return
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        # Where the file system cannot reserve, os.posix_fallocate would write the whole file.
        allocate = ctypes.CDLL(None, use_errno=True).fallocate
        if allocate(self._file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(self._size)):
            code = ctypes.get_errno()
            self.release()
            if code in DISK_FULL:
                raise OSError(code, os.strerror(code))

    def release(self) -> None:
        if self._file:
            self._file.truncate(0)  # Some file systems free a closed file's space only later.
            self._file.close()
            self._file = None
