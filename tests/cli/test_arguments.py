import shutil
from pathlib import Path

import pytest

from finetune.cli.arguments import parse


def test_a_sweep_agent_s_options_are_overrides_in_their_order():
    words = ["--train.lr=1", "--config=c", "train.lr=2", "--eval.prompts=a b", "--output=o"]
    args = parse(["train", *words, "--json"])
    assert (args.config, args.json) == ("c", True)
    assert args.overrides == ["train.lr=1", "train.lr=2", "eval.prompts=a b", "output=o"]


def test_a_command_without_keys_refuses_them_and_shows_escapes_as_text(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(["export", "run", "--train.lr=\x1b[2J"])
    assert r"unknown option --train.lr=\x1b[2J" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "train --config=~nosuchuser/c.yaml",
        "data --config=neox --dump=~nosuchuser/d",
        "init --model=m --data=d --to=~nosuchuser/c.yaml",
        "export run --to=~nosuchuser/out",
        "export run --to=out --base-model=~nosuchuser",
        "generate ~nosuchuser/run --prompt=a",
    ],
)
def test_the_home_of_an_unknown_user_is_bad_input(command, line):
    status, _, err = command(*line.split())
    assert (status, "no such user" in err, list(Path().iterdir())) == (2, True, [])


def test_terminal_escapes_in_names_are_shown_as_text(cli, command, orders):
    name = "a\x1b[2J\x07"
    shutil.copy(orders, f"{name}.jsonl")
    keys = f"data.train={name}.jsonl", f"output={name}", "parity.every=0"
    for status, out, err in (cli("train", *keys), command("export", name, f"--to={name}-out")):
        assert (status, r"a\x1b[2J\x07" in out, name in out + err) == (0, True, False)
    assert "\x1b" not in Path(name, "report.html").read_text()


def test_only_a_plan_needs_no_data(command, tiny):
    Path("c.yaml").write_text(f"model:\n  name: {tiny}\n")
    from_file, from_key = command("plan", "--config=c.yaml"), command("plan", f"model.name={tiny}")
    assert from_file[:2] == from_key[:2] and from_file[0] == 0
    status, _, err = command("plan")
    assert (status, "model.name is required" in err) == (2, True)
    for name in ("train", "data", "parity", "compare"):
        status, _, err = command(name, "--config=c.yaml")
        assert (status, "c.yaml: data.train is required" in err) == (2, True)
