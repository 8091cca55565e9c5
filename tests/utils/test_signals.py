import signal
import subprocess
import time
from pathlib import Path

import pytest

from finetune.training import job
from finetune.utils.signals import DUPLICATE_WINDOW_S
from tests.processes import (
    ENDLESS,
    ONE,
    PYTHON,
    TIMEOUT_S,
    assert_saved_its_last_step,
    has_exited,
    launch_ranks,
    running_command,
    training,
    wait_for,
)
from tests.support import checkpoints, read_page, snapshot

# A step that never ends, and in which Python runs no signal handler.
STUCK = """
import os, signal, sys, time
from finetune.cli import main
from finetune.training.loop import Trainer
step = Trainer.train_step
def stuck(trainer, number):
    if number == 3:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        open(f"stuck-{os.getpid()}", "w").close()
        time.sleep(1000)
    return step(trainer, number)
Trainer.train_step = stuck
sys.exit(main(["train", *sys.argv[2:]]))
"""


@pytest.fixture
def hangup():
    """Yield a setter of SIGHUP's handler, which tests inherit from whatever runs them."""
    before = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_at_the_end_of_the_step(cli, during, hangup, number):
    hangup(signal.SIG_DFL)
    before = signal.getsignal(number)
    during(2, lambda _: signal.raise_signal(number))
    status, out, err = cli("train")
    assert (status, out, checkpoints()) == (128 + number, "", ["step-2"])
    assert (
        "resume after step 2" in err and "resume after step 2" in read_page("run/report.html").text
    )
    assert not Path("run/model").exists()
    assert signal.getsignal(number) == before


def test_under_nohup_a_closed_terminal_stops_nothing(cli, during, hangup):
    hangup(signal.SIG_IGN)
    during(2, lambda _: signal.raise_signal(signal.SIGHUP))
    assert cli("train")[0] == 0


def test_a_signal_before_training_exits_and_leaves_nothing(cli, monkeypatch):
    monkeypatch.setattr(job, "prepare", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    assert (cli("train")[0], snapshot()) == (143, {})


def test_a_launcher_that_dies_leaves_no_trainer_behind(base):
    with running_command([*ONE, *training(base, ENDLESS)]) as (launcher, [trainer]):
        launcher.terminate()
        wait_for(lambda: has_exited(trainer))
    assert "the launcher has gone" in Path("log").read_text()
    assert_saved_its_last_step()


def test_ctrl_c_saves_although_it_has_ended_the_reader_of_the_log(base):
    command = [*PYTHON, *training(base, ENDLESS)]
    with running_command(command, stderr=subprocess.PIPE) as (process, _):
        process.stderr.close()
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_S) == 130
    assert_saved_its_last_step()


@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_ctrl_c_exits_at_once_and_a_duplicate_of_the_first_does_not(base, processes):
    Path("stuck.py").write_text(STUCK)
    launcher = PYTHON if processes == 1 else launch_ranks()
    command = [*launcher, "stuck.py", *training(base, ENDLESS)]

    def are_stuck():  # A signal that came before the stuck step would stop the run in good order.
        return len(list(Path().glob("stuck-*"))) == processes

    with running_command(command, until=are_stuck, forked=processes > 1) as (process, trainers):
        for trainer in trainers:
            trainer.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGINT)
        wait_for(lambda: "stopping after this step" in Path("log").read_text())
        time.sleep(2 * DUPLICATE_WINDOW_S)
        assert not any(map(has_exited, trainers))
        process.send_signal(signal.SIGINT)
        wait_for(lambda: all(map(has_exited, trainers)))
    assert "exiting at once" in Path("log").read_text()


def test_a_signal_to_one_process_stops_all_at_the_same_step(base):
    command = [*launch_ranks(), *training(base, ENDLESS, "distributed.strategy=fsdp")]
    with running_command(command, forked=True) as (launcher, trainers):
        _, second = sorted(trainers, key=lambda trainer: (trainer.create_time(), trainer.pid))
        second.terminate()
        launcher.wait(TIMEOUT_S)
    assert Path("log").read_text().count("Stopped by SIGTERM") == 1
    assert_saved_its_last_step()
