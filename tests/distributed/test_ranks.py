"""Two real ranks: on Gloo, and on NCCL where there is a GPU, which they then share."""

import json
import signal
from functools import partial
from pathlib import Path

import psutil
import pytest

from finetune.utils.watchdog import TIMEOUT_VARIABLE
from tests.processes import (
    BACKENDS,
    ENDLESS,
    ENTRYPOINT,
    TORCHRUN,
    assert_saved_its_last_step,
    free_port,
    has_exited,
    launch_ranks,
    running_command,
    training,
    two_ranks,
    wait_for,
)
from tests.support import (
    COMPILED_FP16,
    curves,
    load_adapted,
    load_stock,
    rows_of,
    save_model,
    series,
    stock_loss,
    tiny_model,
)

STRATEGIES = ("ddp", "fsdp")
LORA = ("lora.rank=4", "train.steps=6")


def on_nccl(*values):
    return pytest.param("nccl", *values, marks=pytest.mark.gpu)


# Rank 1 alone gets SIGTERM in step 3. Both ranks then run the same command again.
STOP_AND_RESUME = """
import os, signal, sys
import torch.distributed as dist
from finetune.cli import main
from finetune.training.loop import Trainer
train_step = Trainer.train_step
def signalled(trainer, step):
    if step == 3 and os.environ["RANK"] == "1":
        signal.raise_signal(signal.SIGTERM)
    return train_step(trainer, step)
Trainer.train_step = signalled
backend, _, *arguments = sys.argv[1:]
assert main(["train", *arguments]) == 143
assert (dist.get_backend(), dist.get_world_size()) == (backend, 2)
sys.exit(main(["train", *arguments]))
"""


@pytest.mark.parametrize(
    ("backend", "model", "strategy"),
    [
        *[("gloo", "gemma-lora", strategy) for strategy in STRATEGIES],
        *[on_nccl(m, s) for m in ("gemma-lora", "neox-lora", "neox") for s in STRATEGIES],
    ],
)
def test_two_ranks_stop_resume_and_match_one(cli, base, tokenizer, backend, model, strategy):
    """Gemma is saved in bf16, so its embedding scale is a bf16 buffer on the rank that loads it."""
    keys = ["checkpoint.every=2", *(LORA if model.endswith("lora") else ())]
    if model == "gemma-lora":
        sizes = {"head_dim": 32, "num_key_value_heads": 1, "hidden_size": 48, "sliding_window": 16}
        gemma = tiny_model("gemma3_text", **sizes).bfloat16()
        base["model.name"] = save_model(gemma, tokenizer, Path("gemma"))
    else:
        keys += [*COMPILED_FP16, "attention.backend=xformers"]
    command = training(base, *keys, f"distributed.strategy={strategy}")
    Path("ranks.py").write_text(STOP_AND_RESUME)
    with two_ranks(backend, "ranks.py", backend, *command):
        assert cli("train", *keys, "output=one")[0] == 0
    log, summary = Path("log").read_text(), json.loads(Path("run/run.json").read_text())["summary"]
    assert (log.count("Stopped by SIGTERM"), "after step 3" in log) == (1, True), log
    assert (summary["choices"]["processes"], summary["choices"]["strategy"]) == (2, strategy)
    if (backend, strategy) == ("nccl", "ddp"):
        assert "capture failed" not in log and "the passes take" in log, log
    assert summary["parity"]["checks"] >= 2 and not summary["parity"]["failed"], log
    tolerance = 1e-4 if model == "gemma-lora" else 0.005  # in fp32, and in half precision
    for key in ("train/loss", "eval/loss"):
        expected = pytest.approx(series(curves("one"), key), abs=tolerance)
        assert series(curves(), key) == expected
    load = partial(load_adapted, base["model.name"]) if "lora" in model else load_stock
    ours, theirs = (stock_loss(load(f"{name}/model"), rows_of([200])) for name in ("run", "one"))
    assert ours.item() == pytest.approx(theirs.item(), abs=4 * tolerance)


DIFFERENT_MODELS = """
import os, torch
from torch import nn
from finetune.distributed import join_group
from finetune.distributed.strategy import DDPStrategy, FSDPStrategy
from finetune.utils.errors import RunError
faults = {
    "weight (torch.float32, shape [3, 2])": lambda m: setattr(m.weight, "data", torch.ones(3, 2)),
    "weight weight (torch.bfloat16": lambda m: m.bfloat16(),
    "frozen weight bias": lambda m: m.bias.requires_grad_(False),
    "buffer scale (torch.float64": lambda m: setattr(m, "scale", m.scale.double()),
    "buffer scale (torch.float32, shape [1])": lambda m: setattr(m, "scale", torch.ones(1)),
    "has the buffer extra": lambda m: m.register_buffer("extra", torch.ones(1)),
    "has nothing where": lambda m: delattr(m, "scale"),
}
group = join_group()
for strategy in (DDPStrategy(group), FSDPStrategy(group)):
    for message, fault in faults.items():
        model = nn.Linear(2, 2)
        model.register_buffer("scale", torch.ones(()))
        if group.rank:
            fault(model)
        try:
            strategy.place(model)
        except RunError as error:
            assert error.is_shared and message in str(error), error
            os.write(1, b"refused")
"""


@pytest.mark.parametrize("backend", ["gloo", on_nccl()])
def test_ranks_that_disagree_stop_with_a_message(backend):
    Path("ranks.py").write_text(DIFFERENT_MODELS)
    with two_ranks(backend, "ranks.py"):
        pass
    assert Path("log").read_text().count("refused") == 2 * len(STRATEGIES) * 7


# Each rank enters a collective on a different process group, so neither ever completes.
DEADLOCK = """
import os, sys
from pathlib import Path
rank = os.environ["RANK"]
os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"host{rank}")
import torch, torch.distributed as dist
from finetune.cli import main
from finetune.distributed import ParallelStrategy, join_group
from finetune.training.loop import Trainer
def deadlock(*_):
    groups, value = [dist.new_group(), dist.new_group()], torch.ones(1, device=join_group().device)
    for group in groups:
        dist.all_reduce(value, group=group)
        value.item()
    Path(f"stuck-{rank}").write_text(dist.get_backend())
    dist.all_reduce(value, group=groups[int(rank)])
    value.item()
phase, _, *arguments = sys.argv[1:]
if phase == "set-up":
    ParallelStrategy._broadcast = deadlock
else:
    Trainer.train_step = deadlock
sys.exit(main(["train", *arguments]))
"""


@pytest.mark.parametrize(
    ("backend", "phase", "signum"),
    [
        ("gloo", "training", signal.SIGKILL),
        ("gloo", "set-up", signal.SIGTERM),
        on_nccl("training", signal.SIGKILL),
        on_nccl("set-up", signal.SIGTERM),
    ],
)
def test_ranks_that_are_stuck_in_a_collective_end_with_their_launcher(
    base, monkeypatch, backend, phase, signum
):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "2")
    Path("deadlock.py").write_text(DEADLOCK)
    launcher = [*TORCHRUN, "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*launcher, "deadlock.py", phase, *training(base)]

    def are_stuck():
        return [path.read_text() for path in Path().glob("stuck-*")] == [backend] * 2

    options = {"device": BACKENDS[backend], "until": are_stuck, "forked": backend == "gloo"}
    with running_command(command, **options) as (process, _):
        ranks = psutil.Process(process.pid).children()
        process.send_signal(signum)
        wait_for(lambda: all(map(has_exited, ranks)))
    assert (len(ranks), "has been stuck for 2 s" in Path("log").read_text()) == (2, True)


# Rank 0 takes longer to write its shard than the watchdog's timeout for a stuck rank.
SLOW_DISK = """
import os, sys, time
from finetune.artifacts.checkpoint import tensors
from finetune.cli import main
write = tensors.write_shard
def slowly(*arguments):
    time.sleep(6 if os.environ["RANK"] == "0" else 0)
    return write(*arguments)
tensors.write_shard = slowly
sys.exit(main(["train", *sys.argv[2:]]))
"""


def test_a_slow_save_is_finished_after_the_entry_point_is_killed(base, monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "4")
    Path("slow.py").write_text(SLOW_DISK)
    command = [*ENTRYPOINT, *launch_ranks(), "slow.py", *training(base, ENDLESS)]
    with running_command(command) as (process, trainers):
        process.kill()
        wait_for(lambda: all(map(has_exited, trainers)))
    assert "the launcher has gone" in Path("log").read_text()
    assert_saved_its_last_step()
