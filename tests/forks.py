"""Start processes as forks of a server that has imported this module, which saves seconds each.

Forks have no GPU, share a hash seed, skip `atexit` and draw blank charts. Tests of the entry point,
of a launcher's command line, and of what is imported when, start a new interpreter.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import traceback
from importlib import import_module
from multiprocessing import forkserver, reduction
from multiprocessing.context import ForkServerContext, ForkServerProcess
from unittest.mock import patch

from finetune.utils.process import importing

# A run imports these only when it needs them, which every fork would otherwise do again.
LATE_IMPORTS = (
    "accelerate.commands.launch",
    "torch.distributed.run",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt_neox", "llama")),
)

with importing():
    import numpy as np
    import peft  # noqa: F401
    import torch
    from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

    import finetune.bench.trainers
    import finetune.cli
    import finetune.training.job

    for name in LATE_IMPORTS:
        import_module(name)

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
        _reseed()
        finetune.artifacts.report.charts._draw = lambda *_: "<svg></svg>"
        super().run()

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        if self.exitcode is None:
            raise subprocess.TimeoutExpired(self.name, timeout)
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


class ForkContext(ForkServerContext):
    Process = Fork


def fork_python(arguments, environment, stdout, stderr):
    """Start what `python ARGUMENTS` would, and return a process that is used like a `Popen`.

    If that is `accelerate launch` for several processes, or torchrun, its ranks are forks too.
    """
    streams = stdout.fileno(), stderr.fileno()
    fork = Fork(target=_run_python, args=arguments, environment=environment, streams=streams)
    fork.start()
    return fork


class _ForkedRank(subprocess.Popen):
    """A launcher's child, with a session of its own, that forks but starts no new interpreter."""

    def __init__(self, args, env, **_):
        self.environment = env
        super().__init__(args)

    def _execute_child(self, args, *_):
        self.pid, self._child_created = os.fork(), True
        if self.pid:
            return
        status = 1
        try:
            os.setsid()
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                signal.signal(number, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            multiprocessing.process._parent_process = None  # It is no worker of multiprocessing.
            os.environ.clear()
            os.environ.update(self.environment)
            _reseed()
            _run_python(*args[args.index("-u") + 1 :])
            status = 0
        except SystemExit as request:
            status = request.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)


def _reseed():
    """Like new interpreters, forks must not agree on random numbers by chance."""
    torch.seed()
    np.random.seed()


def _run_python(*arguments):
    subprocess_handler.Popen = _ForkedRank
    if arguments[0] == "-m":
        sys.argv = list(arguments[1:])
        sys.modules.pop(arguments[1], None)  # runpy warns of a module that is already imported.
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = list(arguments)
        runpy.run_path(arguments[0], run_name="__main__")
