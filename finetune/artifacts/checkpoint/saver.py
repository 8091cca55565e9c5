"""Write checkpoints, in a thread beside training, and restore one."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from finetune.artifacts.checkpoint import tensors
from finetune.artifacts.checkpoint.space import DiskReservation, extra_bytes
from finetune.artifacts.checkpoint.store import Checkpoint, CheckpointStore, TrainState
from finetune.artifacts.checkpoint.tensors import KINDS, ModelState, Tensors, pieces
from finetune.optim.adamw import ensure_state, set_step_count
from finetune.utils import durable
from finetune.utils.device import GIB, all_finite
from finetune.utils.errors import RunError, first_line
from finetune.utils.host_memory import PinnedArena, free_host_bytes, local_world_size

log = logging.getLogger(__name__)


MAX_OF_HOST = 0.6


class HostSnapshot:
    def __init__(self, model_state: ModelState) -> None:
        self._device = model_state.strategy.device
        self._stream = (
            torch.cuda.Stream(model_state.strategy.device)
            if model_state.strategy.device.type == "cuda"
            else None
        )
        self._room = MAX_OF_HOST * free_host_bytes() / local_world_size()
        self._copies: dict[str, list[Tensor]] = {}
        self._arena = PinnedArena(model_state.strategy.device)
        self._copied = torch.cuda.Event(blocking=True) if self._stream else None
        # The next step only reads the weights until its update, so the copy runs beside it.
        model_state.optimizer.register_step_pre_hook(lambda *_: self._hold_update())

    def __bool__(self) -> bool:
        return bool(self._copies)

    def allocate(self, parts: Mapping[str, Tensors]) -> None:
        """Where the host lacks the memory, the snapshot stays empty."""
        needed = sum(tensor.nbytes for part in parts.values() for tensor in part.values())
        try:
            if needed > self._room:
                raise MemoryError(f"{self._room / GIB:.1f} GiB can be spared")
            sizes = {kind: list(map(len, pieces(part))) for kind, part in parts.items()}
            self._copies = {kind: self._arena.allocate(sizes[kind]) for kind in parts}
        except (MemoryError, OSError, RuntimeError) as error:
            self.release()
            log.warning(
                "checkpoint: the host has no room for a copy of %.1f GiB (%s), so training will "
                "wait for each save",
                needed / GIB,
                first_line(error),
            )

    def take(self, parts: Mapping[str, Tensors]) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.StreamContext(self._stream):
            for kind, part in parts.items():
                for copy, piece in zip(self._copies[kind], pieces(part), strict=True):
                    copy.copy_(piece, non_blocking=True)
        if self._copied:
            self._copied.record(self._stream)

    def body(self, kind: str) -> Iterator[Tensor]:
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

    def _hold_update(self) -> None:
        if self._copied:
            torch.cuda.current_stream(self._device).wait_event(self._copied)


SLOW_DISK_BYTES_PER_S = 200e6


def restore(checkpoint: Checkpoint, model_state: ModelState) -> None:
    """The weights are the centred ones, so centring is restored with them."""
    history = checkpoint.state.history
    ensure_state(model_state.optimizer)
    # Format 1 has no token rows. They start as the base model's, with moments of zero.
    fresh = {
        name
        for name in model_state.weights
        if checkpoint.version == 1 and name.endswith(".token_rows")
    }
    with model_state.strategy.group.sharing_errors():
        tensors.read_parts(checkpoint.path, checkpoint.parts, model_state, fresh)
    set_step_count(model_state.optimizer, history.step - history.skipped_steps)


class CheckpointWriter:
    """Its jobs run one after the other, and in the same order in every process."""

    def __init__(self, store: CheckpointStore, keep: int, model_state: ModelState) -> None:
        ensure_state(model_state.optimizer)
        size = tensors.state_bytes(model_state) + extra_bytes(store)
        self.store = store
        self.write_s = 0.0  # of the last checkpoint
        self._slow_write_s = size / SLOW_DISK_BYTES_PER_S
        self._keep = keep
        self._model_state = model_state
        self._group = model_state.strategy.group.with_new_process_group()
        self._snapshot = HostSnapshot(model_state)
        self._reserve = DiskReservation(store.folder.parent, size)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._last_job: Future[None] | None = None
        self.failure: RunError | None = None  # of the first job that failed

    @property
    def busy(self) -> bool:
        return bool(self._last_job and not self._last_job.done())

    @property
    def seconds_to_save(self) -> float:
        """An estimate. A write that is under way has to end first."""
        return (self.write_s or self._slow_write_s) * (2 if self.busy else 1)

    def allocate_snapshot(self) -> None:
        parts = self._parts()
        self._submit(lambda: self._snapshot.allocate(parts))

    def save(self, state: TrainState) -> None:
        """Returns as soon as training can go on."""
        self.wait()
        parts = self._parts()
        self._require_finite(parts, state.history.step)
        history = state.history
        history = replace(history, records=list(history.records), samples=list(history.samples))
        state = replace(state, loss_scale=replace(state.loss_scale), history=history)
        if self._snapshot:
            self._snapshot.take(parts)
        self._submit(lambda: self._write(state, parts))
        if not self._snapshot:
            self.wait()

    def prune(self, losses: Mapping[int, float], pinned: int | None = None) -> None:
        rules = self._keep, losses, pinned
        self._submit(lambda: self._group.on_main(lambda: self.store.prune(*rules)))

    def reserve(self) -> None:
        def hold() -> None:
            with durable.writing(f"another checkpoint in {self.store.folder}"):
                self._reserve.hold()

        self._submit(lambda: self._group.on_main(hold))

    def wait(self) -> None:
        if self._last_job:
            self._last_job.result()

    def close(self) -> None:
        self._thread.shutdown()
        self._snapshot.release()
        self._reserve.release()

    def _parts(self) -> dict[str, dict[str, torch.Tensor]]:
        return {kind: tensors.own_part(self._model_state, kind) for kind in KINDS}

    def _require_finite(self, parts: Mapping[str, Tensors], step: int) -> None:
        finite = all_finite(tensor for part in parts.values() for tensor in part.values())
        if self._model_state.strategy.group.all_reduce_max(not finite):
            raise RunError(
                f"step {step}: the run has diverged, and its weights are not finite. "
                "Lower train.lr."
            ).shared()

    def _submit(self, job: Callable[[], Any]) -> None:
        earlier = self._last_job

        def run() -> None:
            if earlier:
                earlier.result()  # passes on a fault that is no RunError
            try:
                job()
            except (RunError, OSError) as error:
                self.failure = self.failure or RunError(str(error)).shared()

        self._last_job = self._thread.submit(run)

    def _write(self, state: TrainState, parts: Mapping[str, Tensors]) -> None:
        group, start = self._group, time.perf_counter()
        path = self.store.path(state.history.step)
        folder = durable.partial_path(path)

        def write(kind: str) -> tuple[str, str]:
            body = (
                self._snapshot.body(kind) if self._snapshot else tensors.through_host(parts[kind])
            )
            file = folder / tensors.file_name(kind, group.rank)
            digest = tensors.write_part(file, parts[kind], body)
            durable.sync(file)
            return file.name, digest

        try:
            with group.sharing_errors(), durable.writing(path):
                self._reserve.release()
                folder.mkdir(parents=True, exist_ok=True)
            with (
                group.sharing_errors(),
                durable.writing(path),
                ThreadPoolExecutor(len(KINDS)) as pool,
            ):
                own = list(pool.map(write, KINDS))
            digests = dict(pair for pairs in group.all_gather(own) for pair in pairs)
            with group.sharing_errors(), durable.writing(path):
                if group.is_main:
                    self.store.seal(state, group.world_size, digests)
        finally:
            if group.is_main:
                shutil.rmtree(folder, ignore_errors=True)
        self.write_s = time.perf_counter() - start
        log.info("step %d: checkpoint written in %.1f s", state.history.step, self.write_s)
