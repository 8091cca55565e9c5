"""Model-written conversations of every usual kind, and a stand-in tokenizer for any template."""

import random
import re
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

PUBLISHED = Path(find_spec("trl").submodule_search_locations[0], "chat_templates")
ARGUMENTS = {"type": "object", "properties": {"item": {"type": "string", "description": "a part"}}}
STOCK = {
    "name": "stock",
    "description": "Count a part.",
    "parameters": ARGUMENTS | {"required": []},
}
TOOLS = [{"type": "function", "function": STOCK}]
# Matches the markers that published tokenizers have as single tokens.
MARKER = re.compile(
    r"<[|\uff5c][^<>\s'\"{}~+]+>|<\w+\|>|<\w+_of_\w+>|</?(?:think|tool_call|assistant|s)>"
    r"|\[/?(?:INST|THINK|ARGS|[A-Z]+_[A-Z]+)\]"
)
ROLE_MARKERS = ("<|user|>", "<|assistant|>", "<|system|>")  # some templates assemble these


def published(name):
    return (PUBLISHED / f"{name}.jinja").read_text(encoding="utf-8")


def stand_in_tokenizer(template):
    """Return a byte-level tokenizer with the template's markers as special tokens."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*MARKER.findall(template), *ROLE_MARKERS}))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


class Writer:
    """Writes messages. Each text has a unique word, such as `ask12x`, for tests to find it by."""

    def __init__(self, seed=0):
        self.random, self._numbers = random.Random(seed), count()

    def text(self, kind, messy=False):
        word = f"{kind}{next(self._numbers)}x"
        if not messy:
            return word
        edges, fillers = ("", "", " ", "\n"), ("", " é {0} %s", "\n\nmore", ' "so" \\n')
        choose = self.random.choice
        return choose(edges) + word + choose(fillers) + choose(edges)

    def user(self, messy=False):
        return {"role": "user", "content": self.text("ask", messy)}

    def system(self):
        return {"role": "system", "content": self.text("rule")}

    def answer(self, reasoning=None, messy=False):
        """Return an assistant message. `reasoning` is "inline", or the key to put reasoning in."""
        message = {"role": "assistant", "content": self.text("say", messy)}
        if reasoning == "inline":
            message["content"] = f"<think>{self.text('why', messy)}</think>{message['content']}"
        elif reasoning:
            message[reasoning] = self.text("why", messy)
        return message

    def call(self, calls=1, text=False, reasoning=None):
        """Return a message that calls tools, followed by their results."""
        message = self.answer(reasoning) | ({} if text else {"content": ""})
        message["tool_calls"], results = [], []
        for _ in range(calls):
            call_id = f"c{next(self._numbers):08}"
            function = {"name": "stock", "arguments": {"item": self.text("arg")}}
            message["tool_calls"].append({"id": call_id, "type": "function", "function": function})
            result = {"role": "tool", "name": "stock", "tool_call_id": call_id}
            results.append(result | {"content": self.text("got")})
        return [message, *results]

    def usual(self):
        """Return one record of each usual kind, by the kind's name."""
        user, answer, field = self.user, self.answer, "reasoning_content"
        plain = {
            "exchange": [user(), answer()],
            "turns": [user(), answer(), user(), answer(), user(), answer()],
            "system": [self.system(), user(), answer(), user(), answer()],
            "reasoning": [user(), answer(field)],
            "reasoning turns": [user(), answer("thinking"), user(), answer("reasoning")],
            "inline": [user(), answer("inline")],
            "inline turns": [user(), answer("inline"), user(), answer("inline")],
        }
        with_tools = {
            "call": [user(), *self.call(), answer()],
            "last call": [user(), self.call()[0]],
            "parts": [user(), *self.call(text=True, reasoning=field), answer(field)],
            "calls": [user(), *self.call(calls=2), answer(), user(), answer()],
        }
        records = {name: {"messages": messages} for name, messages in plain.items()}
        return records | {name: {"messages": m, "tools": TOOLS} for name, m in with_tools.items()}

    def any(self):
        """Return a seeded random record."""
        chance, choose = self.random.random, self.random.choice
        forms = choose([[None], [None, "reasoning_content"], [None, "inline"], ["thinking"]])
        has_tools = chance() < 0.35
        messages = [self.system()] if chance() < 0.3 else []
        for _ in range(choose([1, 2, 3])):
            messages.append(self.user(messy=True))
            while has_tools and chance() < 0.5:
                form = choose(forms)
                messages += self.call(choose([1, 1, 2]), chance() < 0.2, form != "inline" and form)
            messages.append(self.answer(choose(forms), messy=True))
            if chance() < 0.15:
                messages[-1]["loss"] = False
        record = {"messages": messages} | ({"tools": TOOLS} if has_tools else {})
        if chance() < 0.3:
            record["chat_template_kwargs"] = {"enable_thinking": chance() < 0.5}
        return record
