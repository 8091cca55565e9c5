"""How this version trains differently from the one that wrote a format-1 run."""

import logging
from typing import NamedTuple

from transformers import PreTrainedConfig

from finetune.config import Config, with_values
from finetune.data.load import LoadedData, load_data
from finetune.data.packing.corpus import build_corpus
from finetune.data.packing.sampler import Sampler
from finetune.data.pins import Pins
from finetune.models.load import load_tokenizer
from finetune.training.identity import Identity
from finetune.training.inputs import Inputs, can_pack
from finetune.utils.errors import InputError

log = logging.getLogger(__name__)

# The keys that format 1 lacks, with the values that make them do nothing.
_LATER_KEYS: dict[str, object] = {
    "data.template_kwargs": {},
    "data.reasoning": "auto",
    "data.columns.reasoning": None,
}


class Correction(NamedTuple):
    explanation: str
    earlier_steps: int  # the length that the config gave with the earlier tokens


def is_format_1(identity: Identity) -> bool:
    return "pins" not in identity


def find_correction(inputs: Inputs, then: Identity) -> Correction | None:
    """Explain why a format-1 run's tokens differ from today's, unless its data has changed."""
    if not is_format_1(then) or then["rows"] == inputs.corpus.digest:
        return None
    log.info("resume: the tokens differ, so they are built again as the run's version built them")
    config = with_values(inputs.config, _LATER_KEYS)
    try:
        data, digest, steps = _as_then(config, inputs.architecture, inputs.data.pins)
    except InputError:
        return None  # that version would have refused this data
    if digest != then["rows"] and not may_differ_by_date(data, then):
        return None
    if digest != then["rows"]:
        return Correction("its chat template saw a date that the run did not store", steps)
    before, now = data.train.count_trained_tokens(), inputs.data.train.count_trained_tokens()
    return Correction(
        f"this version corrects how its data becomes tokens, and gives {len(inputs.data.train):,} "
        f"examples with {now:,} trained tokens where the run had {len(data.train):,} with "
        f"{before:,} (`finetune data` shows them)",
        steps,
    )


def may_differ_by_date(data: LoadedData, then: Identity) -> bool:
    """Return True if the template prints the date, and each source has as many examples as then."""
    counts = [[source["examples"] for source in found] for found in (data.sources, then["sources"])]
    return data.pins.template_date is not None and counts[0] == counts[1]


def _as_then(
    config: Config, architecture: PreTrainedConfig, pins: Pins
) -> tuple[LoadedData, str, int]:
    tokenizer = load_tokenizer(config.model.name, repair=False)
    data = load_data(config.data, tokenizer, pins, legacy=True)
    packed = with_values(config, {"data.packing": can_pack(config, architecture)})
    corpus = build_corpus(data.train, data.eval, packed)
    return data, corpus.digest, Sampler(corpus.train, config.train).steps
