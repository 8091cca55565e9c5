"""Read the memory limits of this process's control groups, as Docker and Slurm set them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

PROC = Path("/proc/self")


class _Files(NamedTuple):
    limit: str
    usage: str
    stat_prefix: str  # of the entries of memory.stat that count the groups below too


_V1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_V2 = _Files("memory.max", "memory.current", "")


def free_bytes() -> int | None:
    """Return the room under the tightest limit, or None if no limit is found.

    Slurm puts the limit on the job's group, and the process in a group some levels below it.
    """
    rooms = []
    for folder, files in _memory_groups():
        with suppress(OSError, ValueError):  # no limit is a missing file, or the word "max"
            rooms.append(int((folder / files.limit).read_text()) - _used_bytes(folder, files))
    return max(min(rooms), 0) if rooms else None


def _used_bytes(folder: Path, files: _Files) -> int:
    """Return what all processes of a group use, less the page cache, which the kernel can evict."""
    try:
        stat = dict(line.split() for line in _lines(folder / "memory.stat"))
        cache = sum(int(stat[f"{files.stat_prefix}{age}_file"]) for age in ("active", "inactive"))
        return max(int((folder / files.usage).read_text()) - cache, 0)
    except (OSError, ValueError, KeyError):
        return psutil.Process().memory_info().rss


def _memory_groups() -> Iterator[tuple[Path, _Files]]:
    """Yield the folder of this process's group, and those of its ancestors that are mounted."""
    paths = {}
    for line in _lines(PROC / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths[_V1 if controllers else _V2] = Path(path)
    for line in _lines(PROC / "mountinfo"):
        fields = line.split(" ")
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        is_v1 = kind == "cgroup" and "memory" in options
        files = _V1 if is_v1 else _V2
        if (is_v1 or kind == "cgroup2") and (own := paths.get(files)):
            # A container may have only its own part of the hierarchy mounted.
            inside = own.relative_to(root) if own.is_relative_to(root) else Path()
            yield from ((mount / folder, files) for folder in (inside, *inside.parents))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").split("\n")[:-1]
    except OSError:
        return []
