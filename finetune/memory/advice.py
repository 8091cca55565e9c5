"""When nothing fits: the memory that a run needs, and the settings that would fit."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from finetune.config import with_values
from finetune.memory.allocator import GIB
from finetune.memory.planner import RESERVED, SHORTEST_CHECK, Planner
from finetune.utils.text import table

SUGGESTED_RANK = 16
LORA = {"lora.rank": SUGGESTED_RANK}
QLORA = LORA | {"model.quantization": "nf4"}
BF16, EIGHT_BIT = {"train.weight_dtype": "bf16"}, {"train.optimizer_state": "8bit"}
OFFLOAD = {"memory.offload": "all"}
# Those that change the result least come first.
SAVERS: tuple[tuple[dict[str, Any], str], ...] = (
    ({}, "the same result"),
    ({"distributed.strategy": "fsdp"}, "the same result"),
    ({"memory.offload": "optimizer"}, "the same result, slower"),
    (OFFLOAD, "the same result, slower"),
    (EIGHT_BIT, "rounds the optimizer's state"),
    (BF16, "rounds the weights"),
    (BF16 | EIGHT_BIT, "rounds the weights and the optimizer's state"),
    (BF16 | OFFLOAD, "rounds the weights, slower"),
    (LORA, "trains adapters only"),
    (QLORA, "trains adapters on 4-bit weights"),
    (QLORA | OFFLOAD, "trains adapters on 4-bit weights, slower"),
)


class Suggestion(NamedTuple):
    settings: dict[str, Any]
    needed_gib: float
    effect: str


def needed_gib(planner: Planner) -> float:
    """The least limit under which the planner would start, rounded up."""
    roomless = replace(planner, hardware=planner.hardware._replace(room=1))
    peak = planner.footprint.estimate(planner.smallest, roomless.checked_length).peak
    return math.ceil(100 * RESERVED * peak / GIB) / 100


def suggestions(planner: Planner) -> list[Suggestion]:
    """None of them contains another."""
    found: list[Suggestion] = []
    for settings, effect, changed in _variants(planner):
        is_new = not any(earlier.settings.items() <= settings.items() for earlier in found)
        if is_new and changed.fits:
            found.append(Suggestion(settings, needed_gib(changed), effect))
    return found


def _variants(planner: Planner) -> Iterator[tuple[dict[str, Any], str, Planner]]:
    config = planner.config
    current = {
        f"{section}.{key}": value
        for section in ("model", "train", "lora", "memory", "distributed")
        for key, value in vars(getattr(config, section)).items()
    }
    unpinned = dict.fromkeys(("train.micro_batch_size", "memory.checkpointing"), "auto")
    for saver, effect in SAVERS:
        wanted = unpinned | saver | ({"lora.rank": config.lora.rank} if config.lora.rank else {})
        settings = {key: value for key, value in wanted.items() if current[key] != value}
        changed = replace(planner, config=with_values(config, settings))
        if _can_run(changed):
            yield settings, effect, changed
    length = planner.shape.length // 2
    while length >= SHORTEST_CHECK:
        settings = {"data.max_length": length}
        longest = min(length, planner.shape.longest_example)
        shape = replace(planner.shape, length=length, longest_example=longest)
        if (shorter := replace(planner, shape=shape)).fits:
            yield settings, "cuts longer examples", shorter
            return
        length //= 2


def _can_run(planner: Planner) -> bool:
    config, hardware = planner.config, planner.hardware
    if planner.refusal or (planner.strategy[0] == "fsdp" and not planner.anatomy.blocks):
        return False
    if config.lora.rank and not planner.anatomy.linears:
        return False
    return hardware.precision != "fp16" or config.train.weight_dtype != "bf16"


def list_suggestions(found: Sequence[Mapping[str, Any]]) -> str:
    """Each is a `Suggestion` as a dict."""
    lines = [
        (
            " ".join(f"{key}={value}" for key, value in one["settings"].items()),
            f"{one['needed_gib']:.2f} GiB",
            one["effect"],
        )
        for one in found
    ]
    return f"These settings would fit:\n{table(lines)}" if lines else "No setting would fit."


def explain(planner: Planner, room: str) -> str:
    """`room` says what limits the memory."""
    cure = list_suggestions([one._asdict() for one in suggestions(planner)])
    return f"this run needs at least {needed_gib(planner):.2f} GiB, and {room}. {cure}"
