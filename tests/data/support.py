"""Write data files, and load them as a run does."""

import copy
import json
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from finetune.config.schema import DataConfig
from finetune.data.load import load_data
from finetune.utils.files import cache_folder
from tests.support import SAMPLE

WORDS = "Please send four red ladders to the mill on Monday. "


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def load(tokenizer, source, **config):
    """Load `source` with a copy of the tokenizer, which loading may change."""
    copied = copy.deepcopy(tokenizer) if config.get("special_tokens") else copy.copy(tokenizer)
    return load_data(DataConfig(train=source, **config), copied)


def encode(tokenizer, *records, **config):
    """Return each example's (input_ids, labels), and the source's statistics."""
    data = load(tokenizer, write("d.jsonl", jsonl(*records)), **config)
    return [(e.input_ids.tolist(), e.labels.tolist()) for e in data.train], data.sources[0]


def findings(stats):
    return {
        (finding["kind"], finding["subject"]): finding["count"] for finding in stats["findings"]
    }


def trained_text(tokenizer, labels):
    return tokenizer.decode([label for label in labels if label != -100])


def marked(tokenizer, ids, labels):
    """Return the example's text, with its trained spans in brackets."""
    runs = groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100)
    texts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
    return "".join(f"[{text}]" if trained else text for trained, text in texts)


def show(tokenizer, source, **config):
    return [marked(tokenizer, *example[:2]) for example in load(tokenizer, source, **config).train]


def chat(*texts, **columns):
    """Return a record in which user and assistant take turns."""
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": messages, **columns}


def train_sentencepiece():
    """Train a tokenizer like Llama 2's: it prepends a space and a BOS, and merges across words."""
    pieces = Tokenizer(models.BPE(byte_fallback=True))
    pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    texts = [line for text in SAMPLE.read_text().splitlines() for line in text.split("\\n")]
    raw_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    specials = ["</s>", "<s>", *raw_bytes]
    trainer = trainers.BpeTrainer(vocab_size=512, special_tokens=specials, show_progress=False)
    pieces.train_from_iterator(texts, trainer)
    state = json.loads(pieces.to_str())
    del state["added_tokens"][2:]
    pieces = Tokenizer.from_str(json.dumps(state))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    pieces.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    pieces.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>", bos_token="<s>")


def cache_files():
    return list((cache_folder() / "tokens").glob("*.tokens"))
