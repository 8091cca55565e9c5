"""Load preference data as a run does."""

import copy

from finetune.config.schema import DataConfig
from finetune.data.load import load_data
from tests.data.support import chat, jsonl, marked, write


def load_file(tokenizer, source, objective="dpo", **config):
    return load_data(DataConfig(train=source, **config), copy.copy(tokenizer), objective=objective)


def load_records(tokenizer, *records, **settings):
    return load_file(tokenizer, write("p.jsonl", jsonl(*records)), **settings)


def shown(tokenizer, examples):
    """Return each example's text, with its trained spans in brackets and its label before it."""
    return ["-+"[e.desirable] + marked(tokenizer, *e[:2]) for e in examples]


def messages(*texts):
    return chat(*texts)["messages"]


def answer(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def pair(prompt="Q?", chosen=" good", rejected=" bad", **columns):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **columns}
