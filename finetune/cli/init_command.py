"""Read the arguments of `finetune init`, which needs no torch, and then write the config."""

import logging
import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from finetune.config import Config, apply_overrides
from finetune.config.foreign.ledger import Facts
from finetune.config.foreign.translate import Request, given_values, read_foreign
from finetune.utils.errors import InputError
from finetune.utils.files import shipped_folder
from finetune.utils.process import importing

log = logging.getLogger(__name__)

# A starting adapter sets these keys.
ADAPTER_KEYS = ("model.adapter", "model.quantization", "lora.rank")


def run_init(args: Namespace, resolve: Callable[[Config], Config]) -> dict[str, Any]:
    options = {"model.name": args.model, "data.train": args.data and _or_sample(args.data)}
    options = {key: value for key, value in options.items() if value is not None}
    if args.foreign_config:
        return _translate(args, options, resolve)
    for option in ("model", "data"):
        if getattr(args, option) is None:
            raise InputError(f"init needs --{option}, or --from with another trainer's config.")
    config = apply_overrides(options | {"output": f"runs/{args.to.stem}"}, args.overrides)
    _require_new(args.to)
    with importing():
        from finetune.cli.init import init

    config = resolve(config)
    # `init` writes the user's keys, and does not choose other values for them.
    fixed = ADAPTER_KEYS if config.model.adapter else ()
    return init(config, {*given_values({}, args.overrides), *fixed}, args.to)


def _or_sample(data: str) -> str:
    """Find the sample data, such as data/orders.jsonl, from any working directory."""
    samples = {f"data/{path.name}": path for path in shipped_folder().glob("data/*.jsonl")}
    if data not in samples or os.path.lexists(data):
        return data
    log.info("--data: there is no %s here, so this is the package's sample of that name", data)
    return str(samples[data])


def _translate(
    args: Namespace, options: dict[str, Any], resolve: Callable[[Config], Config]
) -> dict[str, Any]:
    request = Request(read_foreign(args.foreign_config), options, args.overrides, args.to)
    translation, _ = request.translate(Facts())  # This refuses what it can before torch loads.
    _require_new(args.to)
    if translation.template_text is not None:
        _require_new(translation.template_path)
    with importing():
        from finetune.cli.init_from import init_from

    return init_from(request, resolve)


def _require_new(target: Path) -> None:
    if target.exists() or target.is_symlink():
        raise InputError(f"--to: {target} exists already. Give another name.")
    if not target.parent.is_dir():
        raise InputError(f"--to: there is no folder {target.parent}. Make it, or give another.")


def render(report: dict[str, Any]) -> str:
    from finetune.cli import init, init_from

    return (init_from if "trainer" in report else init).render(report)
