"""Tokenize a text piece by piece, so that no token spans the border between two pieces.

A piece is tokenized behind the last few characters of the one before. If those keep the tokens
that they have alone, the pieces' tokens are the whole text's.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from finetune.data.tokenizer import special_pattern
from finetune.utils.errors import BadRecord

# The tokenizer needs about 100 bytes of memory a character, so longer texts go in parts.
LONGEST_PART = 2**17
WINDOW = 64
CONTEXT = 16
_BORDERS = (r"(?<=\w)(?= \w)", r"(?<=\S)(?=\s)", r"(?<=\w)(?=\W)", r"(?<=.)")
# No token spans this character, and it gives none itself. Put inside a special token's text, it
# keeps that as plain text. It is half of a surrogate pair, which no record may hold.
BREAK = "\udfff"


def require_unicode(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise BadRecord("it holds half of a \\u surrogate pair. Mend or remove it.") from None


class Piece(NamedTuple):
    context: str  # what comes before, and is not wanted
    text: str


class Splicer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._specials = special_pattern(tokenizer)
        # This call also clears any padding and truncation that the backend was saved with.
        first, second = tokenizer(["a", "b"], add_special_tokens=False)["input_ids"]
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # SentencePiece puts a space before a text, which must not get between two pieces.
        adds_space = tokenizer.decode(first + second, clean_up_tokenization_spaces=False) != "ab"
        self._anchors = ("\n", "\x01", "0") if adds_space else ("",)
        self._context_ids = lru_cache(maxsize=4096)(lambda context: self._ids([context])[0])

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if self._backend:  # without the offsets that the wrapper asks for
            return [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def context(self, before: str) -> str:
        """As much of `before` as the tokens of what follows depend on."""
        window = before[-WINDOW:].rpartition(BREAK)[2]
        starts = [match.start() for match in self._specials.finditer(window)]
        return window[starts[-1] :] if starts else window[-CONTEXT:]

    def apart(self, text: str) -> Piece:
        """`text` as the continuation of a prompt whose tokens are already fixed."""
        return Piece(self._anchors[0], text)

    def encode(self, pieces: Sequence[Piece]) -> list[list[int] | None]:
        """Each piece's tokens, or None if one of them would take in some of the context.

        Equal pieces share one list.
        """
        # The text between a template's turns is the same in every conversation.
        distinct = dict.fromkeys(pieces)
        short = [p for p in distinct if len(p.text) <= LONGEST_PART and BREAK not in p.text]
        batch = self._ids(list(map("".join, short))) if short else []
        found = {p: self._behind(p.context, ids) for p, ids in zip(short, batch, strict=True)}
        return [found[p] if p in found else self._encode_in_parts(p) for p in pieces]

    def _behind(self, context: str, ids: list[int]) -> list[int] | None:
        if not context:
            return ids
        known = self._context_ids(context)
        return ids[len(known) :] if ids[: len(known)] == known else None

    def encode_apart(self, text: str) -> list[int]:
        """For a piece that `encode` gave None for."""
        for anchor in (*self._anchors, ""):
            if (ids := self.encode([Piece(anchor, text)])[0]) is not None:
                return ids
        raise AssertionError("an empty context cannot change")

    def _encode_in_parts(self, piece: Piece) -> list[int] | None:
        first, *others = piece.text.split(BREAK)
        if (ids := self._encode_long(piece._replace(text=first))) is None:
            return None
        return ids + [token for text in others for token in self.encode_apart(text)]

    def _encode_long(self, piece: Piece) -> list[int] | None:
        context, text = piece
        ids: list[int] = []
        start = 0
        while start < len(text):
            part = text[start : start + LONGEST_PART]
            if start + len(part) < len(text):
                part = part[: self.last_border(part)]
            if (more := self.encode([Piece(context, part)])[0]) is None and not start:
                return None
            ids += self.encode_apart(part) if more is None else more
            context, start = self.context(part), start + len(part)
        return ids

    def last_border(self, text: str) -> int:
        """A place near the end of `text` that is between two tokens, whatever follows the end."""
        start, stop = max(len(text) - 4096, 1), max(len(text) - WINDOW, 1)
        for border in _BORDERS:
            places = [m.start() for m in re.compile(border, re.DOTALL).finditer(text, start, stop)]
            for place in islice(reversed(places), WINDOW):
                probe = Piece(self.context(text[:place]), text[place : place + WINDOW])
                if self.encode([probe])[0] is not None:
                    return place
        return stop
