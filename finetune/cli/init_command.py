"""Read the arguments of `finetune init`, which needs no torch, and then write the config."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from finetune.config import Config, apply_overrides
from finetune.utils.errors import InputError
from finetune.utils.process import importing


def run_init(args: Namespace, resolve: Callable[[Config], Config]) -> dict[str, Any]:
    for option in ("model", "data"):
        if getattr(args, option) is None:
            raise InputError(f"init needs --{option}, or --from with another trainer's config.")
    defaults = {"model.name": args.model, "data.train": args.data, "output": f"runs/{args.to.stem}"}
    config = apply_overrides(defaults, args.overrides)
    with importing():
        from finetune.cli.init import init

    config = resolve(config)
    # `init` writes the keys of its overrides, and does not choose other values for them.
    fixed = ("model.adapter", "model.quantization", "lora.rank") if config.model.adapter else ()
    return init(config, [*args.overrides, *fixed], args.to)


def render(report: dict[str, Any]) -> str:
    from finetune.cli import init

    return init.render(report)
