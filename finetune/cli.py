"""The command line. Heavy imports wait until the arguments and the config are known to be good."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from finetune.bench.options import add_bench_arguments
from finetune.config import load_config
from finetune.console import console_log
from finetune.errors import RunError
from finetune.memory.settings import request_expandable_segments
from finetune.metrics import to_json
from finetune.text import printable

# What a command found, and how to show it to a person.
Report = tuple[dict[str, Any], Callable[[dict[str, Any]], str]]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parse(arguments)
    try:
        with console_log(), redirect_stdout(sys.stderr):  # standard output is for the report
            report, render = args.command(args)
    except RunError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return error.exit_status
    except OSError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return RunError.exit_status
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    print(to_json(report) if args.json else render(report))
    return 0


def _train(args: argparse.Namespace) -> Report:
    config = load_config(args.config, args.overrides)
    requested = config.memory.preallocate and request_expandable_segments()
    from finetune.job import run_job
    from finetune.summary import render

    return run_job(config, requested), render


def _data(args: argparse.Namespace) -> Report:
    config = load_config(args.config, args.overrides)
    from finetune.data.preview import preview, render
    from finetune.model.load import load_architecture, load_tokenizer

    load_architecture(config.model.name)
    return preview(config, load_tokenizer(config.model.name), args.dump), render


def _bench(args: argparse.Namespace) -> Report:
    from finetune.bench.race import race, render

    return race(args), render


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("finetune", description="Fine-tune a language model.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[..., Report], about: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        sub.set_defaults(command=command)
        sub.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as in train.lr=2e-5")
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        return sub

    train = add("train", _train, "fine-tune a model")
    data = add("data", _data, "show what would be trained on, without loading weights")
    for sub in (train, data):
        sub.add_argument("--config", required=True, help="a path, or a name under configs/")
    data.add_argument("--dump", type=Path, metavar="FILE", help="write input_ids and labels")
    add_bench_arguments(add("bench", _bench, "measure speed and memory beside transformers"))

    # argparse takes only the first run of positionals, and overrides may follow any option.
    args, rest = parser.parse_known_args(arguments)
    if options := [argument for argument in rest if argument.startswith("-")]:
        parser.error(f"unknown option {options[0]}. Config keys are set as KEY=VALUE.")
    args.overrides += rest
    return args
