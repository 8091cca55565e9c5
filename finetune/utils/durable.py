"""Atomic writes: a crash or a power cut leaves the old state or the new one, never a mixture."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from finetune.utils.errors import InputError, RunError

# A path has this suffix while it is being written or removed. No user's file has it, so such a
# path that a killed process has left behind is safe to delete.
PARTIAL_SUFFIX = ".finetune.partial"
OLD_PARTIAL_SUFFIX = ".partial"  # Checkpoint format 1 used this, as a user's file may.
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL_SUFFIX)


def unused_path(path: Path) -> Path:
    """Return `path`, or else the first of `path-2`, `path-3`, ... that does not exist."""
    names = (path.name if n == 1 else f"{path.name}-{n}" for n in count(1))
    return next(free for name in names if not os.path.lexists(free := path.with_name(name)))


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's entries, to the disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def commit(path: Path) -> None:
    """Sync the file or folder at `partial_path(path)`, and rename it to `path` atomically."""
    for written in (*partial_path(path).rglob("*"), partial_path(path)):
        sync(written)
    partial_path(path).replace(path)
    sync(path.parent)


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill and `commit` as `path`. It is removed if the body fails.

    The folder is locked, which distinguishes a live process's work from a killed one's leftover.
    """
    folder = partial_path(path)
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another command is writing {path}. Wait for it to end.") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        for leftover in folder.iterdir():
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        yield folder


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    """Write each file under its relative path. `commit` syncs them."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def replace_text(path: Path, text: str) -> None:
    with writing(path):
        try:
            partial_path(path).write_text(text, encoding="utf-8", errors="backslashreplace")
            commit(path)
        finally:
            partial_path(path).unlink(missing_ok=True)


def remove_folder(path: Path) -> None:
    """Rename a folder and then delete it, so that it is never found half deleted."""
    shutil.rmtree(path.rename(partial_path(path)))


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn an OSError in the body into a `RunError` that names `path`, as the OSError may not."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            raise RunError(f"cannot write {path}: the disk is full. Free some space.") from None
        raise RunError(f"cannot write {path}: {error.strerror or error}.") from None
