import wandb

from finetune.tracking import resolve_mode
from tests.support import read_metrics, read_wandb


def test_with_no_key_every_metric_is_in_an_offline_run(cli):
    assert cli("train", "wandb.mode=auto")[0] == 0
    records = read_wandb("run")
    history = [record["history"]["item"] for record in records if "history" in record]
    logged = [{k: v for k, v in row.items() if not k.startswith("_")} for row in history]
    assert logged == read_metrics()
    assert {"parity/grad_cosine", "eval/accuracy", "perf/tokens_per_s"} <= logged[-1].keys()


def test_auto_goes_online_with_a_key_unless_the_environment_says_not_to(monkeypatch):
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: not prompt)
    assert resolve_mode("auto") == "online"
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert resolve_mode("auto") == "offline"


def test_an_outage_does_not_end_the_run(cli, monkeypatch):
    init = wandb.init

    def unreachable(**options):
        if options["mode"] == "online":
            raise wandb.errors.CommError("timed out")
        return init(**options)

    def broken(*_, **__):
        raise BrokenPipeError("the service has gone")

    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(wandb, "init", unreachable)
    monkeypatch.setattr(wandb.Run, "log", broken)
    status, _, err = cli("train", "wandb.mode=auto")
    assert (status, len(read_metrics())) == (0, 4)
    assert "cannot go online" in err and "logging has stopped" in err
