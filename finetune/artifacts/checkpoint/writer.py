"""Write checkpoints in a background thread while training goes on, and restore one."""

import logging
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from finetune.artifacts.checkpoint import tensors
from finetune.artifacts.checkpoint.space import DiskReservation, extra_bytes
from finetune.artifacts.checkpoint.store import Checkpoint, CheckpointStore, TrainState
from finetune.artifacts.checkpoint.tensors import KINDS, ModelState, Tensors, chunks
from finetune.optim.adamw import ensure_state, set_step_count
from finetune.utils import durable
from finetune.utils.device import GIB, all_finite
from finetune.utils.errors import RunError, first_line
from finetune.utils.host_memory import PinnedArena, free_host_bytes, local_world_size

log = logging.getLogger(__name__)

MAX_HOST_FRACTION = 0.6  # A machine's snapshots may take this much of its free memory.
SLOW_DISK_BYTES_PER_S = 200e6  # This speed is assumed until a write has been timed.


class HostSnapshot:
    """A copy of this rank's shard in pinned host memory, for the background thread to write."""

    def __init__(self, model_state: ModelState) -> None:
        self._device = device = model_state.strategy.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._max_bytes = MAX_HOST_FRACTION * free_host_bytes() / local_world_size()
        self._copies: dict[str, list[Tensor]] = {}
        self._arena = PinnedArena(device)
        self._copied = torch.cuda.Event(blocking=True) if self._stream else None
        # The next step only reads the weights until its update, so the copy overlaps with it.
        model_state.optimizer.register_step_pre_hook(lambda *_: self._delay_update())

    def __bool__(self) -> bool:
        return bool(self._copies)

    def allocate(self, shards: Mapping[str, Tensors]) -> None:
        """Allocate the copy. If the host lacks the memory, warn and leave the snapshot empty."""
        needed = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
        try:
            if needed > self._max_bytes:
                raise MemoryError(f"{self._max_bytes / GIB:.1f} GiB can be spared")
            sizes = {kind: list(map(len, chunks(shard))) for kind, shard in shards.items()}
            self._copies = {kind: self._arena.allocate(sizes[kind]) for kind in shards}
        except (MemoryError, OSError, RuntimeError) as error:
            self.release()
            log.warning(
                "checkpoint: the host has no room for a copy of %.1f GiB (%s), so training will "
                "wait for each save",
                needed / GIB,
                first_line(error),
            )

    def take(self, shards: Mapping[str, Tensors]) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.StreamContext(self._stream):
            for kind, shard in shards.items():
                for copy, chunk in zip(self._copies[kind], chunks(shard), strict=True):
                    copy.copy_(chunk, non_blocking=True)
        if self._copied:
            self._copied.record(self._stream)

    def chunks_of(self, kind: str) -> Iterator[Tensor]:
        self._wait_for_copy()
        yield from self._copies[kind]

    def release(self) -> None:
        self._wait_for_copy()
        self._arena.release()
        self._copies = {}

    def _wait_for_copy(self) -> None:
        if self._copied:
            # A new thread starts on GPU 0, and waiting there would open a CUDA context on it.
            with torch.cuda.device(self._device):
                self._copied.synchronize()

    def _delay_update(self) -> None:
        if self._copied:
            torch.cuda.current_stream(self._device).wait_event(self._copied)


def restore(checkpoint: Checkpoint, model_state: ModelState, skipped: Collection[str] = ()) -> None:
    """Load the weights, which were centred before they were saved, and the optimizer's state.

    `skipped` names the saved weights that are no longer trained.
    """
    history = checkpoint.state.history
    ensure_state(model_state.optimizer)
    if checkpoint.version == 1:
        # Format 1 has no trained token rows. They start as the base model's, with moments of zero.
        saved = {n: w for n, w in model_state.weights.items() if not n.endswith(".token_rows")}
        model_state = model_state._replace(weights=saved)
    with model_state.strategy.group.sharing_errors():
        tensors.load_shards(checkpoint.path, checkpoint.num_shards, model_state, skipped)
    set_step_count(model_state.optimizer, history.step - history.skipped_steps)


class CheckpointWriter:
    """Queues disk work for one background thread. All ranks must queue the same jobs in order."""

    def __init__(self, store: CheckpointStore, keep: int, model_state: ModelState) -> None:
        ensure_state(model_state.optimizer)
        size = tensors.state_bytes(model_state) + extra_bytes(store)
        self.store = store
        self.write_s = 0.0  # how long the last checkpoint took to write
        self._slow_write_s = size / SLOW_DISK_BYTES_PER_S
        self._keep = keep
        self._model_state = model_state
        self._group = model_state.strategy.group.with_new_process_group()
        self._snapshot = HostSnapshot(model_state)
        self._reservation = DiskReservation(store.folder.parent, size)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._last_job: Future[None] | None = None
        self.failure: RunError | None = None  # the error of the first job that failed

    @property
    def busy(self) -> bool:
        return bool(self._last_job and not self._last_job.done())

    @property
    def estimated_save_s(self) -> float:
        """Estimate how long a save would take, including the wait for one that is under way."""
        return (self.write_s or self._slow_write_s) * (2 if self.busy else 1)

    def allocate_snapshot(self) -> None:
        shards = self._local_shards()
        self._submit(lambda: self._snapshot.allocate(shards))

    def save(self, state: TrainState) -> None:
        """Start a save. Without a snapshot it reads the live tensors, so then it blocks."""
        self.wait()
        shards = self._local_shards()
        self._require_finite(shards, state.history.step)
        history = state.history
        history = replace(history, records=list(history.records), samples=list(history.samples))
        state = replace(state, loss_scale=replace(state.loss_scale), history=history)
        if self._snapshot:
            self._snapshot.take(shards)
        self._submit(lambda: self._write(state, shards))
        if not self._snapshot:
            self.wait()

    def prune(self, losses: Mapping[int, float], pinned: int | None = None) -> None:
        rules = self._keep, losses, pinned
        self._submit(lambda: self._group.on_main(lambda: self.store.prune(*rules)))

    def reserve_disk(self) -> None:
        def hold() -> None:
            with durable.writing(f"another checkpoint in {self.store.folder}"):
                self._reservation.hold()

        self._submit(lambda: self._group.on_main(hold))

    def wait(self) -> None:
        if self._last_job:
            self._last_job.result()

    def close(self) -> None:
        """Finish the queued jobs, and free the snapshot and the reserved disk space."""
        self._thread.shutdown()
        self._snapshot.release()
        self._reservation.release()

    def _local_shards(self) -> dict[str, Tensors]:
        return {kind: tensors.local_shard(self._model_state, kind) for kind in KINDS}

    def _require_finite(self, shards: Mapping[str, Tensors], step: int) -> None:
        finite = all_finite(tensor for shard in shards.values() for tensor in shard.values())
        if self._model_state.strategy.group.all_reduce_max(not finite):
            raise RunError(
                f"step {step}: the run has diverged, and its weights are not finite. "
                "Lower train.lr."
            ).shared()

    def _submit(self, job: Callable[[], Any]) -> None:
        previous = self._last_job

        def run() -> None:
            if previous:
                previous.result()  # This re-raises an unexpected error of the job before.
            try:
                job()
            except (RunError, OSError) as error:
                self.failure = self.failure or RunError(str(error)).shared()

        self._last_job = self._thread.submit(run)

    def _write(self, state: TrainState, shards: Mapping[str, Tensors]) -> None:
        group, snapshot, start = self._group, self._snapshot, time.perf_counter()
        path = self.store.path(state.history.step)
        folder = durable.partial_path(path)

        def write(kind: str) -> tuple[str, str]:
            body = snapshot.chunks_of(kind) if snapshot else tensors.host_chunks(shards[kind])
            file = folder / tensors.file_name(kind, group.rank)
            digest = tensors.write_shard(file, shards[kind], body)
            durable.sync(file)
            return file.name, digest

        try:
            with group.sharing_errors(), durable.writing(path):
                self._reservation.release()
                folder.mkdir(parents=True, exist_ok=True)
            pool = ThreadPoolExecutor(len(KINDS))
            with group.sharing_errors(), durable.writing(path), pool:
                written = list(pool.map(write, KINDS))
            digests = dict(pair for pairs in group.all_gather(written) for pair in pairs)
            with group.sharing_errors(), durable.writing(path):
                if group.is_main:
                    self.store.commit(state, group.world_size, digests)
        finally:
            if group.is_main:
                shutil.rmtree(folder, ignore_errors=True)
        self.write_s = time.perf_counter() - start
        log.info("step %d: checkpoint written in %.1f s", state.history.step, self.write_s)
