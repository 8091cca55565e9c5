"""`auto` times the backends once for each GPU and shape. Later starts only check the winner."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec

import torch

from finetune.data.batch import Row
from finetune.ops.attention import BACKENDS, Problem
from finetune.ops.attention.autotune import Selection, select_backend
from finetune.utils.device import device_name
from finetune.utils.errors import InputError
from finetune.utils.places import cache_folder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def select_fastest(
    problem: Problem,
    rows: Sequence[Row],
    refusals: Mapping[str, str],
    windows: Sequence[int | None],
) -> Selection:
    """As `select_backend` for `auto`."""
    machine = device_name(problem.device), torch.__version__, bool(find_spec("xformers"))
    key = repr((FORMAT_VERSION, machine, list(BACKENDS), problem, sorted(refusals), windows))
    path = cache_folder() / "attention" / hashlib.sha256(key.encode()).hexdigest()[:40]
    with suppress(OSError, InputError):  # none is known, or it no longer works
        if (name := path.read_text("ascii", "replace")) in BACKENDS:
            log.info("attention: %s was the fastest on this shape. Delete %s to retime", name, path)
            found = select_backend(name, problem, rows, refusals, windows)
            return found._replace(reason="the fastest at an earlier start, and still right")
    chosen = select_backend("auto", problem, rows, refusals, windows)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(chosen.name)
    return chosen
