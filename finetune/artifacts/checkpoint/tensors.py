"""The weights and moments of a checkpoint, as safetensors files.

Each process writes some rows of every tensor. The parts, in the order of their numbers, make the
whole, so any number of processes can read what any other number wrote.
"""

import json
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from finetune.distributed import ParallelStrategy, local
from finetune.utils.errors import InputError

# Each kind of file, and its key in AdamW's state.
KINDS = {"weights": None, "first-moments": "exp_avg", "second-moments": "exp_avg_sq"}
PIECE_BYTES = 2**25
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int8: "I8", torch.uint8: "U8"}

Tensors = Mapping[str, Tensor]


class ModelState(NamedTuple):
    """The live tensors that a checkpoint saves and restores."""

    weights: Tensors  # the trained ones, by parameter name
    optimizer: torch.optim.Optimizer
    strategy: ParallelStrategy


def file_name(kind: str, part: int) -> str:
    return f"{kind}-{part}.safetensors"


def own_part(model_state: ModelState, kind: str) -> dict[str, Tensor]:
    """The rows that this process saves. They share the memory of the live tensors.

    The widest dtypes come first, which keeps every tensor aligned in its file.
    """
    return {
        name: held
        if model_state.strategy.sharded
        else held[slice(*_own_rows(len(held), model_state))]
        for name, held, _ in sorted(_held(model_state, kind), key=lambda found: -found[1].itemsize)
    }


def state_bytes(model_state: ModelState) -> int:
    """Of all processes' parts."""
    return sum(
        rows * math.prod(held.shape[1:]) * held.itemsize
        for kind in KINDS
        for _, held, rows in _held(model_state, kind)
    )


def read_weights(folder: Path, parts: int) -> dict[str, Tensor]:
    """The trained weights, whole and on the host."""
    files = [load_file(folder / file_name("weights", part)) for part in range(parts)]
    return {name: torch.cat([file[name] for file in files]) for name in files[0]}


def pieces(tensors: Tensors) -> Iterator[Tensor]:
    """The bytes of a file's body, on the tensors' device."""
    for tensor in tensors.values():
        if tensor.numel():
            yield from tensor.view(-1).view(torch.uint8).split(PIECE_BYTES)


def through_host(tensors: Tensors) -> Iterator[Tensor]:
    """As `pieces`, but on the host. Each is overwritten by the next."""
    buffer = None
    for piece in pieces(tensors):
        if piece.is_cuda and buffer is None:
            with torch.cuda.device(piece.device):
                buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True)
        yield buffer[: len(piece)].copy_(piece) if buffer is not None and piece.is_cuda else piece


def write_part(path: Path, tensors: Tensors, body: Iterable[Tensor]) -> str:
    """Stream the file, and return its digest. `tensors` gives the names and shapes of `body`.

    The library's writer needs all tensors on the host at once, and hides why a write failed.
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
        for piece in body:
            content = piece.numpy().data
            digest.update(content)
            file.write(content)
    return digest.hexdigest()


def read_parts(
    folder: Path, parts: int, model_state: ModelState, fresh: Container[str] = ()
) -> None:
    """Fill in what this process holds of the weights and moments, but for the `fresh` weights."""
    for kind in KINDS:
        with ExitStack() as stack:
            paths = [folder / file_name(kind, part) for part in range(parts)]
            files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
            live = [
                found
                for found in _held(model_state, kind)
                if found[0].partition(":")[0] not in fresh
            ]
            if odd := sorted({name for name, _, _ in live} ^ set(files[0].keys())):
                raise _misfit(folder, odd[0])
            for name, held, rows in live:
                stored = [file.get_tensor(name) for file in files]  # mapped, not read
                if (sum(map(len, stored)), *stored[0].shape[1:]) != (rows, *held.shape[1:]):
                    raise _misfit(folder, name)
                skipped = _own_rows(rows, model_state)[0] if model_state.strategy.sharded else 0
                for part in stored:
                    wanted = part[skipped : skipped + len(held)]
                    held[: len(wanted)].copy_(wanted)
                    held, skipped = held[len(wanted) :], max(skipped - len(part), 0)


def _held(model_state: ModelState, kind: str) -> Iterator[tuple[str, Tensor, int]]:
    """Each tensor's name, what this process holds of it, and the rows of the whole."""
    for name, weight in model_state.weights.items():
        state, rows = model_state.optimizer.state[weight], len(weight) if weight.ndim else 1
        yield name, torch.atleast_1d(local(state[key] if (key := KINDS[kind]) else weight)), rows
        if (scales := state.get(f"{key}_scales")) is not None:
            yield f"{name}:scales", scales, rows


def _own_rows(rows: int, model_state: ModelState) -> tuple[int, int]:
    """As FSDP splits them."""
    each = math.ceil(rows / model_state.strategy.group.world_size)
    return model_state.strategy.group.rank * each, (model_state.strategy.group.rank + 1) * each


def _misfit(folder: Path, name: str) -> InputError:
    return InputError(
        f"output: {folder} and this model differ in {name}. Use the version of transformers that "
        "wrote it, or pass output=ANOTHER_FOLDER."
    )
