"""A tokenizer's special tokens: those that it has, and those that the config adds.

Tokenize a text piece by piece, so that no token spans the border between two pieces.

A piece is tokenized behind the last few characters of the one before. If those keep the tokens
that they have alone, the pieces' tokens are the whole text's.
"""

import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from finetune.utils.errors import BadRecord
from finetune.utils.text import listing

log = logging.getLogger(__name__)


def add_special_tokens(
    tokenizer: PreTrainedTokenizerBase, tokens: list[str], for_template: Mapping[str, bool]
) -> list[int]:
    """Make each a single token. Returns the ids that the tokenizer did not have.

    `for_template` holds the tokens that the chat template needs, and whether each is special.
    """
    known = len(tokenizer)
    tokenizer.add_tokens([AddedToken(t, special=True, normalized=False) for t in tokens], True)
    if tokens:
        count = len(tokenizer) - known
        log.info("data.special_tokens: %s; %d of them are new", listing(tokens), count)
    if missing := [token for token in for_template if token not in tokenizer.get_added_vocab()]:
        tokenizer.add_tokens(
            [AddedToken(t, special=for_template[t], normalized=False) for t in missing]
        )
        log.info("data.chat_template: the tokenizer gains %s", listing(missing))
    return list(range(known, len(tokenizer)))


def leading_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens that inference puts before a plain prompt: a BOS, or none."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    return probe["input_ids"][: probe["special_tokens_mask"].index(0)]


def special_pattern(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return any_of([*added, *tokenizer.all_special_tokens])


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `texts`, and nothing if there are none."""
    longest_first = sorted(set(texts), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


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


_UNSEEN, _KEPT, _SUSPECT = 0, 1, 2


def composed(text: str) -> str:
    """Return `text` in Unicode's NFC, to which many tokenizers convert without losing anything."""
    return unicodedata.normalize("NFC", text)


class RoundTrip:
    """Encodes texts and decodes them again."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._added = any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        self._states = np.zeros(0x110000, np.uint8)  # by code point
        self._states[ord(BREAK)] = _KEPT

    def decode(self, ids: Sequence[int]) -> str:
        return composed(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def keeps(self, text: str) -> bool:
        """Spaces at the ends and beside added tokens do not count, as decoders add them."""
        parts = (part.strip() for part in self._added.split(text))
        return all(self.decode(self.encode(p)).strip() == composed(p) for p in parts if p)

    def lost_characters(self, texts: Sequence[str]) -> dict[int, str]:
        """Return, by its index, the first lost character of each text that loses one.

        Each distinct character is tried once, so this costs little beside tokenizing.
        """
        codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
        if ((states := self._states[codes]) == _KEPT).all():
            return {}
        self._try(np.unique(codes[states == _UNSEEN]).tolist())
        places = np.flatnonzero(self._states[codes] == _SUSPECT)
        owners = np.searchsorted(np.cumsum(list(map(len, texts))), places, side="right")
        suspects, firsts = np.unique(owners, return_index=True)
        return {
            index: chr(codes[place])
            for index, place in zip(suspects.tolist(), places[firsts], strict=True)
            if not self.keeps(texts[index].replace(BREAK, ""))
        }

    def _try(self, codes: list[int]) -> None:
        """Find the lost ones by halving. Between digits, an accent has no letter to join."""
        if self.keeps("0".join(["", *map(chr, codes), ""])):
            self._states[codes] = _KEPT
        elif len(codes) < 2:
            self._states[codes] = _SUSPECT
        else:
            self._try(codes[: len(codes) // 2])
            self._try(codes[len(codes) // 2 :])
