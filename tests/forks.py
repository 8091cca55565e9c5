"""Start processes as forks of a server that has imported this module, which saves seconds each.

They are for tests of what a process computes. Tests of launchers, of signals, and of what is
imported when, start a new interpreter. Forks have no GPU, share a hash seed and skip `atexit`.
"""

import multiprocessing
import os
import runpy
import sys
from multiprocessing import forkserver, reduction
from multiprocessing.context import ForkServerContext, ForkServerProcess
from unittest.mock import patch

from finetune.utils.process import importing

with importing():
    import numpy as np
    import peft  # noqa: F401
    import torch

    import finetune.bench.trainers
    import finetune.training.job  # noqa: F401

SERVER_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # CUDA does not survive a fork.
    # glibc then keeps freed memory. FSDP would spend a third of its time on page faults.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}


class Fork(ForkServerProcess):
    """A process with the environment and the output streams of its parent, not of the server."""

    def __init__(self, *, environment=(), streams=(1, 2), **keys):
        super().__init__(**keys)
        self.environment, self.streams = os.environ | dict(environment), streams

    def start(self):
        multiprocessing.set_forkserver_preload([__name__])
        with patch.dict(os.environ, SERVER_ENVIRONMENT):
            forkserver.ensure_running()
        super().start()

    def __getstate__(self):
        return vars(self) | {"streams": list(map(reduction.DupFd, self.streams))}

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        for number, stream in enumerate(self.streams, 1):
            os.dup2(stream.detach(), number)
        torch.seed()  # Like new interpreters, forks must not agree on random numbers by chance.
        np.random.seed()
        super().run()

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()


class ForkContext(ForkServerContext):
    Process = Fork


def fork_python(arguments, environment, stdout, stderr):
    """Start what `python ARGUMENTS` would. The result has `poll`, `kill` and `wait`."""
    streams = stdout.fileno(), stderr.fileno()
    fork = Fork(target=_run_python, args=arguments, environment=environment, streams=streams)
    fork.start()
    return fork


def _run_python(*arguments):
    if arguments[0] == "-m":
        sys.argv = list(arguments[1:])
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = list(arguments)
        runpy.run_path(arguments[0], run_name="__main__")
