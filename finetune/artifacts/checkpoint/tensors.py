"""Read and write a checkpoint's weights and AdamW moments as safetensors files.

Each rank writes a shard, which has some rows of every tensor. The shards concatenate along
dimension 0, so a checkpoint can be read at any world size.
"""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from finetune.distributed import Group, ParallelStrategy, local
from finetune.utils.errors import InputError

# This maps each kind of file to its key in AdamW's state.
KINDS = {"weights": None, "first-moments": "exp_avg", "second-moments": "exp_avg_sq"}
CHUNK_BYTES = 2**25
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int8: "I8", torch.uint8: "U8"}

Tensors = Mapping[str, Tensor]


class ModelState(NamedTuple):
    """The live tensors that a checkpoint saves and restores."""

    weights: Tensors  # the trained ones, by parameter name
    optimizer: torch.optim.Optimizer
    strategy: ParallelStrategy


def file_name(kind: str, rank: int) -> str:
    return f"{kind}-{rank}.safetensors"


def local_shard(model_state: ModelState, kind: str) -> dict[str, Tensor]:
    """Return the rows that this rank saves, as views of the live tensors.

    The widest dtypes come first, which keeps every tensor aligned in its file.
    """
    strategy = model_state.strategy
    live = sorted(_live_tensors(model_state, kind), key=lambda entry: -entry[1].itemsize)
    return {
        name: tensor if strategy.sharded else tensor[_rank_rows(len(tensor), strategy.group)]
        for name, tensor, _ in live
    }


def state_bytes(model_state: ModelState) -> int:
    """Return the size of a checkpoint's tensors, summed over all ranks."""
    return sum(
        rows * math.prod(tensor.shape[1:]) * tensor.itemsize
        for kind in KINDS
        for _, tensor, rows in _live_tensors(model_state, kind)
    )


def read_weights(folder: Path, num_shards: int) -> dict[str, Tensor]:
    """Load the trained weights on the CPU, unsharded."""
    files = [load_file(folder / file_name("weights", rank)) for rank in range(num_shards)]
    return {name: torch.cat([file[name] for file in files]) for name in files[0]}


def saved_dtypes(folder: Path) -> dict[str, str]:
    """Return each trained weight's dtype as safetensors names it, such as "F32"."""
    with safe_open(folder / file_name("weights", 0), "pt") as file:
        return {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118


def chunks(tensors: Tensors) -> Iterator[Tensor]:
    """Yield the tensors' bytes as `[<= CHUNK_BYTES]` uint8 views, on their own device."""
    for tensor in tensors.values():
        if tensor.numel():
            yield from tensor.view(-1).view(torch.uint8).split(CHUNK_BYTES)


def host_chunks(tensors: Tensors) -> Iterator[Tensor]:
    """Yield `chunks` on the host. Chunks from a GPU share a buffer, so each overwrites the last."""
    buffer = None
    for chunk in chunks(tensors):
        if chunk.is_cuda and buffer is None:
            with torch.cuda.device(chunk.device):
                buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)
        yield buffer[: len(chunk)].copy_(chunk) if buffer is not None and chunk.is_cuda else chunk


def write_shard(path: Path, tensors: Tensors, body: Iterable[Tensor]) -> str:
    """Stream `body` to a file and return its checksum. `tensors` gives the names and shapes.

    The safetensors writer needs all tensors on the host at once, and hides why a write failed.
    """
    entries, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    digest = xxhash.xxh3_128(header)
    with path.open("wb") as file:
        file.write(header)
        for chunk in body:
            content = chunk.numpy().data
            digest.update(content)
            file.write(content)
    return digest.hexdigest()


def load_shards(
    folder: Path, num_shards: int, model_state: ModelState, skipped: Collection[str] = ()
) -> None:
    """Copy this rank's rows into the live weights and moments, which lack the `skipped` weights."""
    strategy = model_state.strategy
    for kind in KINDS:
        with ExitStack() as stack:
            paths = [folder / file_name(kind, rank) for rank in range(num_shards)]
            files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
            live = list(_live_tensors(model_state, kind))
            saved = {n for n in set(files[0].keys()) if n.removesuffix(":scales") not in skipped}
            if unmatched := {name for name, _, _ in live} ^ saved:
                raise _mismatch_error(folder, min(unmatched))
            for name, target, rows in live:
                shards = [file.get_tensor(name) for file in files]  # memory-mapped, not read
                if (sum(map(len, shards)), *shards[0].shape[1:]) != (rows, *target.shape[1:]):
                    raise _mismatch_error(folder, name)
                offset = _rank_rows(rows, strategy.group).start if strategy.sharded else 0
                for shard in shards:
                    source = shard[offset : offset + len(target)]
                    target[: len(source)].copy_(source)
                    target, offset = target[len(source) :], max(offset - len(shard), 0)


def _live_tensors(model_state: ModelState, kind: str) -> Iterator[tuple[str, Tensor, int]]:
    """Yield each tensor's name, its local data, and the number of rows that it has unsharded."""
    for name, weight in model_state.weights.items():
        state, rows = model_state.optimizer.state[weight], len(weight) if weight.ndim else 1
        yield name, torch.atleast_1d(local(state[key] if (key := KINDS[kind]) else weight)), rows
        if (scales := state.get(f"{key}_scales")) is not None:  # 8-bit moments have scales.
            yield f"{name}:scales", scales, rows


def _rank_rows(rows: int, group: Group) -> slice:
    """Return this rank's range of `rows`, as FSDP splits them."""
    per_rank = math.ceil(rows / group.world_size)
    return slice(group.rank * per_rank, (group.rank + 1) * per_rank)


def _mismatch_error(folder: Path, name: str) -> InputError:
    return InputError(
        f"output: {folder} and this model differ in {name}. Use the version of transformers that "
        "wrote it, or pass output=ANOTHER_FOLDER."
    )
