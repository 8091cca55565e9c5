"""Run a command and print its report, as text or as JSON.

Each command validates its arguments and config before it imports torch, so a typo fails at once.
"""

import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from finetune.artifacts.ownership import require_separate_output
from finetune.cli.arguments import DISTRIBUTED_COMMANDS, OVERRIDE_COMMANDS, expand_paths, parse
from finetune.cli.eval_keys import require_known_overrides
from finetune.cli.train import train
from finetune.config import Config, apply_overrides, load_config
from finetune.utils.console import console_log, is_main_process
from finetune.utils.errors import InputError, ParityError, RunError
from finetune.utils.process import importing, request_expandable_segments
from finetune.utils.signals import report_to_entrypoint
from finetune.utils.text import printable, quote_short, to_json


class Outcome(NamedTuple):
    report: dict[str, Any]  # what --json prints
    render: Callable[[dict[str, Any]], str]  # formats the report as text
    exit_status: int = 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    report_to_entrypoint()
    try:
        args = parse(arguments)
    except SystemExit as parser_exit:
        report_to_entrypoint(int(parser_exit.code or 0))
        raise
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    args.stdout = sys.stdout  # console_log redirects sys.stdout, but `generate` streams to this
    with console_log():
        exit_status, text = _run(args)
    if text and is_main_process():
        print(text, flush=True)
    report_to_entrypoint(exit_status)
    return exit_status


def _run(args: Namespace) -> tuple[int, str]:
    """Return the command's exit status and its text for stdout. Errors are printed here."""
    name = args.command
    try:
        is_launched = os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1")
        if is_launched and name not in DISTRIBUTED_COMMANDS:
            raise InputError(f"{name} runs as one process. Start it as: finetune {name} ...")
        if name not in OVERRIDE_COMMANDS and args.overrides:
            raise InputError(
                f"{name} takes no config keys, and {quote_short(args.overrides[0])} is left "
                "over. Put text with spaces in quotes."
            )
        expand_paths(args)
        report, render, exit_status = _COMMANDS[name](args)
    except (RunError, OSError) as error:
        exit_status = getattr(error, "exit_status", RunError.exit_status)
        if is_main_process() or not getattr(error, "is_shared", False):
            print(("error: " if exit_status < 128 else "") + printable(str(error)))
        return exit_status, ""
    except KeyboardInterrupt as interruption:
        print("\ninterrupted")
        return (interruption.args or [128 + signal.SIGINT])[0], ""
    return exit_status, to_json(report) if args.json else render(report)


def _pass_or_fail(report: dict[str, Any], render: Callable[[dict[str, Any]], str]) -> Outcome:
    return Outcome(report, render, 0 if report["passed"] else ParityError.exit_status)


def _resolve(args: Namespace, config: Config) -> Config:
    """Resolve a `model.name` that is a run or an adapter. This imports torch."""
    with importing():
        from finetune.training.starting_point import resolve_start, resolve_start_on_all_ranks

    resolve = resolve_start_on_all_ranks if args.command in DISTRIBUTED_COMMANDS else resolve_start
    return resolve(config, args.base_model)


def _doctor(_: Namespace) -> Outcome:
    from finetune.cli.doctor import doctor, render

    report = doctor()
    return Outcome(report, render, 0 if report["ready"] else RunError.exit_status)


def _init(args: Namespace) -> Outcome:
    from finetune.cli.init_command import render, run_init

    return Outcome(run_init(args, partial(_resolve, args)), render)


def _sweep(args: Namespace) -> Outcome:
    from finetune.cli.sweep import exit_status_of, render, sweep

    report = sweep(args.config, args.grid, args.overrides, args.base_model)
    return Outcome(report, render, exit_status_of(report))


def _report(args: Namespace) -> Outcome:
    from finetune.cli.report import render, report

    return Outcome(report(args.runs, args.to), render)


def _eval(args: Namespace) -> Outcome:
    require_known_overrides(args.overrides, args.data is not None)
    request_expandable_segments()
    with importing():
        from finetune.cli.eval import evaluate, render

    return Outcome(evaluate(args), render)


def _train(args: Namespace) -> Outcome:
    summary = train(load_config(args.config, args.overrides), partial(_resolve, args))
    from finetune.artifacts.report.summary import render

    return Outcome(summary, render)


def _generate(args: Namespace) -> Outcome:
    prompt = args.prompt
    if prompt == "-":  # read stdin, and drop the final newline that `echo` or an editor adds
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
        prompt = prompt.replace("\r\n", "\n").removesuffix("\n")
    with importing():
        from finetune.cli.generate import Request, generate, generate_many, render_many

    if args.prompts:
        return Outcome(generate_many(Request.of(args), args.prompts), render_many)
    return Outcome(generate(Request.of(args), prompt, _streaming(args)), lambda _: "")


def _chat(args: Namespace) -> Outcome:
    with importing():
        from finetune.cli.chat import chat
        from finetune.cli.generate import Request

    return Outcome(chat(Request.of(args), _streaming(args)), lambda _: "")


def _streaming(args: Namespace) -> Callable[[str], Any]:
    """Return the function that shows an answer as it comes, which does nothing with `--json`."""
    return len if args.json else partial(print, end="", file=args.stdout, flush=True)


def _export(args: Namespace) -> Outcome:
    with importing():
        from finetune.cli.export import export, render

    names = "merge", "best", "dtype", "public", "base_model", "ollama"
    options = {name: getattr(args, name) for name in names}
    return Outcome(export(args.run, args.to, hub_name=args.push, **options), render)


def _data(args: Namespace) -> Outcome:
    config = load_config(args.config, args.overrides)
    with importing():
        from finetune.cli.data import preview, render

    return Outcome(preview(_resolve(args, config), args.dump), render)


def _plan(args: Namespace) -> Outcome:
    defaults = {"data.train": "unused"}  # The schema requires it, but a plan reads no data.
    if args.config is None:
        config = apply_overrides(defaults, args.overrides)
    else:
        config = load_config(args.config, args.overrides, defaults=defaults)
    with importing():
        from finetune.cli.plan import plan_report, render

    report = plan_report(_resolve(args, config), args.processes)
    return Outcome(report, render, 0 if report["fits"] else RunError.exit_status)


def _parity(args: Namespace) -> Outcome:
    config = load_config(args.config, args.overrides)
    expandable_segments = config.memory.preallocate and request_expandable_segments()
    with importing():
        from finetune.cli.parity import render, run_parity

    config = _resolve(args, config)
    return _pass_or_fail(run_parity(config, args.tokens, expandable_segments), render)


def _compare(args: Namespace) -> Outcome:
    config = load_config(args.config, args.overrides, default_output="runs/{}-compare")
    require_separate_output(config, written=())  # `compare` checks its own files.
    with importing():
        from finetune.cli.compare import compare, render

    return _pass_or_fail(compare(_resolve(args, config), args.stock_half), render)


def _bench(args: Namespace) -> Outcome:
    from finetune.bench.runner import run_benchmark
    from finetune.bench.tables import render

    return _pass_or_fail(run_benchmark(args), render)


_COMMANDS: dict[str, Callable[[Namespace], Outcome]] = {
    "doctor": _doctor,
    "init": _init,
    "train": _train,
    "sweep": _sweep,
    "eval": _eval,
    "report": _report,
    "generate": _generate,
    "chat": _chat,
    "export": _export,
    "data": _data,
    "plan": _plan,
    "parity": _parity,
    "compare": _compare,
    "bench": _bench,
}
