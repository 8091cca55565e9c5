"""Find the chat template that `data.chat_template` names, and give it `data.template_kwargs`."""

import json
import logging
import os
import re
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from finetune.config.document import MAX_BYTES
from finetune.config.schema import DataConfig
from finetune.data.chat.render import Renderer, TemplateSource
from finetune.data.io.sources import is_hub_name
from finetune.data.tokenizer import leading_special_ids
from finetune.utils.errors import InputError, first_line
from finetune.utils.files import read_text

log = logging.getLogger(__name__)

NAMED_TEMPLATES = ("auto", "plain")
_CHATML_TOKENS = {"<|im_start|>": True, "<|im_end|>": True}
_FILE_ENDING = re.compile(r"\.(jinja2?|j2|txt|json)$", re.IGNORECASE)
_CHOICES = "Give auto, plain, chatml, a file that holds a Jinja template, or a model that has one."


class ChosenTemplate(NamedTuple):
    source: TemplateSource
    name: str  # for the log
    tokens: Mapping[str, bool] = {}  # the tokens that it needs, each with whether it is special


def is_template_path(setting: str) -> bool:
    """Return True if `data.chat_template` names a file or folder, and not a template or a model."""
    if setting in NAMED_TEMPLATES or os.path.lexists(os.path.expanduser(setting)):  # noqa: PTH111
        return setting not in NAMED_TEMPLATES
    return setting != "chatml" and (not is_hub_name(setting) or bool(_FILE_ENDING.search(setting)))


def choose_template(tokenizer: PreTrainedTokenizerBase, config: DataConfig) -> ChosenTemplate:
    chosen = _find(tokenizer, config.chat_template)
    for name in config.template_kwargs:
        if name in tokenizer.special_tokens_map:
            raise InputError(f"data.template_kwargs: the tokenizer sets {name}. Remove it.")
        if not Renderer(tokenizer, chosen.source).reads(name):
            log.warning("data.template_kwargs: %s does not read %s", chosen.name, name)
    return chosen._replace(source=with_defaults(chosen.source, config.template_kwargs))


def with_defaults(source: TemplateSource, variables: Mapping[str, Any]) -> TemplateSource:
    """Write `variables` into the template as defaults, so that they go wherever it is saved."""
    if isinstance(source, dict):
        return {name: str(with_defaults(text, variables)) for name, text in source.items()}
    lines = (
        f"{{% if {name} is not defined %}}{{% set {name} = {_to_jinja(value)} %}}{{% endif %}}\n"
        for name, value in variables.items()
    )
    return "".join(lines) + source


def _to_jinja(value: Any) -> str:
    """Write a JSON value as a Jinja literal."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_to_jinja(k)}: {_to_jinja(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_to_jinja, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _find(tokenizer: PreTrainedTokenizerBase, setting: str) -> ChosenTemplate:
    if setting == "auto" and tokenizer.chat_template:
        return ChosenTemplate(tokenizer.chat_template, "the tokenizer's template")
    if setting in NAMED_TEMPLATES:
        return ChosenTemplate(_bundled("plain", tokenizer), "the plain template")
    if not is_template_path(setting):
        if setting == "chatml":
            return ChosenTemplate(_bundled("chatml", tokenizer), "ChatML", _CHATML_TOKENS)
        return _from_model(setting)
    path = os.path.expanduser(setting)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises for too long a name)
        return _from_model(path)
    try:
        return ChosenTemplate(read_text(Path(path), MAX_BYTES), f"the template in {setting}")
    except (InputError, ValueError) as error:
        raise InputError(f"data.chat_template: {str(error)[:300]} {_CHOICES}") from None


def _bundled(name: str, tokenizer: PreTrainedTokenizerBase) -> str:
    start = "{{- bos_token -}}\n" if leading_special_ids(tokenizer) and tokenizer.bos_token else ""
    return start + files("finetune.data.chat").joinpath(f"{name}.jinja").read_text(encoding="utf-8")


def _from_model(name: str) -> ChosenTemplate:
    """Take another model's chat template, along with the added tokens that it uses."""
    try:
        donor = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the Hub and tokenizers share no base class
        raise InputError(
            f"data.chat_template: cannot load the tokenizer of {name!r} ({first_line(error)}). "
            + _CHOICES
        ) from None
    if not donor.chat_template:
        raise InputError(f"data.chat_template: {name!r} has no chat template. {_CHOICES}")
    text = Renderer(donor, donor.chat_template).text
    added = donor.added_tokens_decoder.values()
    tokens = {t.content: t.special for t in added if t.content.strip() and t.content in text}
    return ChosenTemplate(donor.chat_template, f"the template of {name}", tokens)
