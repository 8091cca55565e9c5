"""Run a command so that its trainers get signals, time to save, and their own exit status.

    python -m finetune.entrypoint train --config neox.yaml
    python -m finetune.entrypoint accelerate launch train.py --config neox.yaml

This is the Docker image's entry point. `accelerate launch` does not forward SIGTERM to one process,
kills several after 30 seconds, and turns every failure into status 1. So each trainer registers its
pid and exit status here, and is signalled directly.
"""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from finetune.cli.arguments import COMMANDS, DISTRIBUTED_COMMANDS
from finetune.utils import signals
from finetune.utils.errors import InputError
from finetune.utils.gpus import count_visible_gpus

VOLUME_VARIABLE = "FINETUNE_VOLUME"
SCRIPT = "train.py"  # a checkout has it, but an installed package does not
# The launcher warns of each of these that is left out.
QUIET_DEFAULTS = ("--num_machines=1", "--mixed_precision=no", "--dynamo_backend=no")
NOT_FOUND = 127


def expand(command: Sequence[str]) -> list[str]:
    """Return the command line to run, with a launcher if the command can use several GPUs."""
    module = ["-m", "finetune"]
    if command[0] in DISTRIBUTED_COMMANDS and (count := count_visible_gpus()) > 1:
        launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", f"--num_processes={count}"]
        return [sys.executable, *launcher, *QUIET_DEFAULTS, *module, *command]
    if command[0] in (*COMMANDS, "-h", "--help"):
        return [sys.executable, *module, *command]
    is_launcher = Path(command[0]).name.startswith(("accelerate", "python", "torchrun"))
    if is_launcher and SCRIPT in command and not Path(SCRIPT).exists():
        place = command.index(SCRIPT)
        return [*command[:place], *module, "train", *command[place + 1 :]]
    return list(command)


def supervise(command: Sequence[str], folder: Path) -> int:
    """Forward signals until the command and its trainers have ended, and return the exit status."""
    received: list[int] = []
    for kind in signals.stop_signals():
        signal.signal(kind, lambda number, _: received.append(number))
    environment = os.environ | {signals.ENTRYPOINT_VARIABLE: str(folder)}
    environment[signals.ENTRYPOINT_PID_VARIABLE] = str(os.getpid())
    restored = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores them, and a child would too
    child = os.posix_spawnp(command[0], list(command), environment, setsigdef=restored)
    status, forwarded = None, dict[int, int]()
    while (trainers := _running_trainers(folder)) or status is None:
        # The launcher is signalled only if no trainer was, or it would kill them while they save.
        for pid in trainers or ([] if forwarded.keys() - {child} else [child]):
            for number in received[forwarded.get(pid, 0) :]:
                forwarded[pid] = forwarded.get(pid, 0) + 1
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        time.sleep(signals.POLL_S)
        status = _reap_children().get(child, status)
    # Once one trainer fails, a signal stops the others, so the lowest status is the cause.
    reported = [int(text) for file in folder.iterdir() if (text := file.read_text())]
    return status and min(filter(None, reported), default=status)


def _running_trainers(folder: Path) -> list[int]:
    running = []
    for file in folder.iterdir():
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(file.name))
            if not file.read_text() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process.pid)
    return running


def _reap_children() -> dict[int, int]:
    """Return each ended child's exit status by pid. As process 1, this reaps orphans too."""
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            statuses[ended[0]] = code if code >= 0 else 128 - code
    return statuses


def main(command: Sequence[str]) -> int:
    if not command:
        print("error: give a command, such as: train --config neox.yaml", file=sys.stderr)
        return InputError.exit_status
    if (volume := os.environ.get(VOLUME_VARIABLE)) and not os.access(volume, os.W_OK):
        print(
            f"error: user {os.getuid()} cannot write to {volume}. Mount a folder that exists and "
            'is yours, and pass --user "$(id -u):$(id -g)" to docker run.',
            file=sys.stderr,
        )
        return InputError.exit_status
    with tempfile.TemporaryDirectory(prefix="finetune-") as folder:
        try:
            return supervise(expand(command), Path(folder))
        except (FileNotFoundError, PermissionError) as error:
            print(f"error: cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr)
            return NOT_FOUND


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
