"""Define the commands and their options, and parse a command line."""

import argparse
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from finetune.bench.options import add_bench_arguments
from finetune.config.schema import METRICS
from finetune.utils.files import expand_model_name, expand_path
from finetune.utils.text import printable, redact

COMMANDS = {
    "doctor": "say what works on this machine, and how to fix what does not",
    "init": "write a commented config for a model and a file of examples",
    "train": "fine-tune a model",
    "sweep": "train every combination of some settings, and name the best",
    "eval": "score a model's answers to held-out examples",
    "report": "overlay several runs on one page",
    "generate": "answer a prompt with a trained model",
    "chat": "talk to a trained model",
    "export": "write a run's result or a checkpoint as a model",
    "data": "show what would be trained on, without loading weights",
    "plan": "say what fits in memory, without a GPU or weights",
    "parity": "check the fast path against the stock model in fp32",
    "compare": "train the stock model and the fast path, and compare them",
    "bench": "measure speed and memory beside the peers",
}
DISTRIBUTED_COMMANDS = ("train", "parity")  # the commands that can run on several ranks
_CONFIG_COMMANDS = ("train", "sweep", "data", "plan", "parity", "compare")
OVERRIDE_COMMANDS = (*_CONFIG_COMMANDS, "init", "eval", "bench")  # These take KEY=VALUE.
_DASHED_OVERRIDE = re.compile(r"--\w[\w.]*=")

AddArgument = Callable[..., object]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(redact(message)))


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser("finetune", description="Fine-tune a language model.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    subs = {}
    for name, summary in COMMANDS.items():
        sub = subs[name] = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        sub.set_defaults(overrides=[])
        if name in _CONFIG_COMMANDS:
            sub.add_argument(
                "--config", required=name != "plan", help="a path, or a shipped config's name"
            )
        if name in (*_CONFIG_COMMANDS, "init"):
            _add_base_model(sub.add_argument)
        if name == "eval":  # Positionals are filled in order, so this precedes the overrides.
            _add_run(sub.add_argument)
        if name in OVERRIDE_COMMANDS:
            sub.add_argument(
                "overrides", nargs="*", metavar="KEY=VALUE", help="as in train.lr=2e-5"
            )
        sub.add_argument("--json", action="store_true", help="print one JSON object")
    subs["data"].add_argument("--dump", metavar="FILE", help="write input_ids and labels")
    _add_integer(subs["plan"].add_argument, "--processes", 1, "GPUs")
    _add_integer(subs["parity"].add_argument, "--tokens", 8192, "trained tokens")
    subs["compare"].add_argument(
        "--stock-half", action="store_true", help="also train the stock model in half precision"
    )
    _add_init(subs["init"].add_argument)
    subs["sweep"].add_argument(
        "--grid", action="append", required=True, metavar="KEY=A,B", help="a key and its values"
    )
    subs["report"].add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    subs["report"].add_argument("--to", required=True, metavar="FILE", help="the page to write")
    _add_eval(subs["eval"].add_argument)
    add_prompt = subs["generate"].add_mutually_exclusive_group(required=True).add_argument
    add_prompt("--prompt", metavar="TEXT", help="- reads it from standard input")
    add_prompt("--prompts", metavar="FILE", help="a prompt on each line, as JSON")
    _add_generate(subs["generate"].add_argument)
    _add_generate(subs["chat"].add_argument)
    _add_export(subs["export"].add_argument)
    add_bench_arguments(subs["bench"])

    # argparse takes only the first run of positionals, and overrides may follow any option.
    argv = list(sys.argv[1:] if arguments is None else arguments)
    args, rest = parser.parse_known_args(argv)
    # A W&B sweep agent passes --KEY=VALUE. Parsing again keeps the overrides in their order.
    keys = set(filter(_DASHED_OVERRIDE.match, [*args.overrides, *rest]))
    if keys and args.command in OVERRIDE_COMMANDS:
        args, rest = parser.parse_known_args([word[2:] if word in keys else word for word in argv])
    if options := [argument for argument in rest if argument.startswith("-")]:
        hint = " Config keys are set as KEY=VALUE." if args.command in OVERRIDE_COMMANDS else ""
        subs[args.command].error(f"unknown option {options[0]}.{hint}")
    args.overrides = [*args.overrides, *rest]
    return args


def expand_paths(args: argparse.Namespace) -> None:
    """Replace the path arguments with `Path`s, with `~` expanded. A bad one is an InputError."""
    options = {name: f"--{name}" for name in ("to", "dump", "answers", "prompts")}
    if "runs" in args:
        args.runs = [expand_path(text, "RUN") for text in args.runs]
    for name, option in (options | {"run": "RUN", "foreign_config": "--from"}).items():
        if (text := getattr(args, name, None)) is not None:
            path = expand_path(text, option)
            setattr(args, name, path.absolute() if "run" in args else path)
    if (getattr(args, "config", None) or "").startswith("~"):
        args.config = str(expand_path(args.config, "--config"))
    if getattr(args, "base_model", None):
        args.base_model = expand_model_name(args.base_model, "--base-model")


def _add_init(add: AddArgument) -> None:
    add("--model", metavar="NAME", help="a Hub name, a folder, a run or an adapter")
    add("--data", metavar="FILE", help="a file, folder, glob or Hub data set")
    add(
        "--from",
        dest="foreign_config",
        metavar="FILE",
        help="an axolotl, LLaMA-Factory or TRL config to translate",
    )
    add("--to", default="finetune.yaml", metavar="FILE", help="(finetune.yaml)")


def _add_run(add: AddArgument) -> None:
    add("run", metavar="RUN", help="a run, a checkpoint, a model or an adapter")


def _add_eval(add: AddArgument) -> None:
    add("--data", metavar="SOURCE", help="the examples (the run's held-out ones)")
    add("--metric", metavar="M", help=f"{', '.join(METRICS)} or FILE.py:function")
    add("--base", action="store_true", help="score the base model too, and compare")
    add("--answers", metavar="FILE", help="write a line of JSON for each example")
    _add_base_model(add)
    _add_integer(add, "--max-examples", None, "score a seeded sample of this many")
    _add_integer(add, "--max-new-tokens", None, "the length limit of an answer")
    _add_precision(add)


def _add_precision(add: AddArgument) -> None:
    choices = "auto", "fp32", "bf16", "fp16"
    add("--precision", choices=choices, default="auto", help="(half, where that agrees with fp32)")


def _add_generate(add: AddArgument) -> None:
    _add_run(add)
    add("--system", metavar="TEXT", help="a chat's system message")
    add("--base", action="store_true", help="show the base model's answer too")
    _add_base_model(add)
    add("--format", choices=("chat", "raw"), help="of the prompt (as in training)")
    _add_integer(add, "--max-new-tokens", 256, "")
    add("--temperature", type=_temperature, default=0.0, metavar="T", help="(0: the top token)")
    _add_integer(add, "--seed", 0, "with a temperature", minimum=0)
    _add_precision(add)


def _add_export(add: AddArgument) -> None:
    add("run", metavar="RUN", help="a run's folder, or a checkpoint's")
    add("--to", metavar="DIR", help="a new folder")
    add("--merge", action="store_true", help="merge a LoRA adapter, in fp32")
    add("--best", action="store_true", help="take the step with the best held-out result")
    add("--ollama", action="store_true", help="merge any adapter, and add a Modelfile")
    add("--dtype", choices=("fp32", "bf16", "fp16"), help="of the weights (as trained)")
    _add_base_model(add)
    add("--push", metavar="OWNER/NAME", help="upload it to the Hub, as a private model")
    add("--public", action="store_true", help="upload it as a public one")


def _add_base_model(add: AddArgument) -> None:
    add("--base-model", metavar="PATH", help="where the base model is now, if it has moved")


def _add_integer(
    add: AddArgument, flag: str, default: int | None, summary: str, minimum: int = 1
) -> None:
    def read(text: str) -> int:
        if not (text.isdecimal() and len(text) < 19 and int(text) >= minimum):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {minimum} up")
        return int(text)

    summary = summary if default is None else f"{summary} ({default})".lstrip()
    add(flag, type=read, default=default, metavar="N", help=summary)


def _temperature(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (value == 0 or 0.01 <= value <= 100):
        raise argparse.ArgumentTypeError(f"{text!r} is not 0, or a number from 0.01 to 100")
    return value
