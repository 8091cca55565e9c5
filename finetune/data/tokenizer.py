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
    tokenizer: PreTrainedTokenizerBase, tokens: list[str], template_tokens: Mapping[str, bool]
) -> list[int]:
    """Make each a single token. Returns the ids that the tokenizer did not have.

    `for_template` holds the tokens that the chat template needs, and whether each is special.
    """
    old_size = len(tokenizer)
    tokenizer.add_tokens([AddedToken(t, special=True, normalized=False) for t in tokens], True)
    if tokens:
        count = len(tokenizer) - old_size
        log.info("data.special_tokens: %s; %d of them are new", listing(tokens), count)
    if missing := [token for token in template_tokens if token not in tokenizer.get_added_vocab()]:
        tokenizer.add_tokens(
            [AddedToken(t, special=template_tokens[t], normalized=False) for t in missing]
        )
        log.info("data.chat_template: the tokenizer gains %s", listing(missing))
    return list(range(old_size, len(tokenizer)))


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
MAX_PART_CHARACTERS = 2**17
_WINDOW = 64
_CONTEXT = 16
_LIKELY_BOUNDARIES = (r"(?<=\w)(?= \w)", r"(?<=\S)(?=\s)", r"(?<=\w)(?=\W)", r"(?<=.)")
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


class PieceEncoder:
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
        window = before[-_WINDOW:].rpartition(BREAK)[2]
        starts = [match.start() for match in self._specials.finditer(window)]
        return window[starts[-1] :] if starts else window[-_CONTEXT:]

    def continuation(self, text: str) -> Piece:
        """`text` as the continuation of a prompt whose tokens are already fixed."""
        return Piece(self._anchors[0], text)

    def encode(self, pieces: Sequence[Piece]) -> list[list[int] | None]:
        """Each piece's tokens, or None if one of them would take in some of the context.

        Equal pieces share one list.
        """
        # The text between a template's turns is the same in every conversation.
        distinct = dict.fromkeys(pieces)
        short = [p for p in distinct if len(p.text) <= MAX_PART_CHARACTERS and BREAK not in p.text]
        batch = self._ids(list(map("".join, short))) if short else []
        encoded = {
            p: self._strip_context(p.context, ids) for p, ids in zip(short, batch, strict=True)
        }
        return [encoded[p] if p in encoded else self._encode_across_breaks(p) for p in pieces]

    def _strip_context(self, context: str, ids: list[int]) -> list[int] | None:
        if not context:
            return ids
        prefix = self._context_ids(context)
        return ids[len(prefix) :] if ids[: len(prefix)] == prefix else None

    def encode_continuation(self, text: str) -> list[int]:
        """For a piece that `encode` gave None for."""
        for anchor in (*self._anchors, ""):
            if (ids := self.encode([Piece(anchor, text)])[0]) is not None:
                return ids
        raise AssertionError("an empty context cannot change")

    def _encode_across_breaks(self, piece: Piece) -> list[int] | None:
        first, *others = piece.text.split(BREAK)
        if (ids := self._encode_long(piece._replace(text=first))) is None:
            return None
        return ids + [token for text in others for token in self.encode_continuation(text)]

    def _encode_long(self, piece: Piece) -> list[int] | None:
        context, text = piece
        ids: list[int] = []
        start = 0
        while start < len(text):
            part = text[start : start + MAX_PART_CHARACTERS]
            if start + len(part) < len(text):
                part = part[: self.last_token_boundary(part)]
            if (more := self.encode([Piece(context, part)])[0]) is None and not start:
                return None
            ids += self.encode_continuation(part) if more is None else more
            context, start = self.context(part), start + len(part)
        return ids

    def last_token_boundary(self, text: str) -> int:
        """A place near the end of `text` that is between two tokens, whatever follows the end."""
        start, stop = max(len(text) - 4096, 1), max(len(text) - _WINDOW, 1)
        for pattern in _LIKELY_BOUNDARIES:
            cuts = [m.start() for m in re.compile(pattern, re.DOTALL).finditer(text, start, stop)]
            for cut in islice(reversed(cuts), _WINDOW):
                probe = Piece(self.context(text[:cut]), text[cut : cut + _WINDOW])
                if self.encode([probe])[0] is not None:
                    return cut
        return stop


_UNSEEN, _KEPT, _SUSPECT = 0, 1, 2


def to_nfc(text: str) -> str:
    """Return `text` in Unicode's NFC, to which many tokenizers convert without losing anything."""
    return unicodedata.normalize("NFC", text)


class TextCodec:
    """Encodes texts and decodes them again."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._added = any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        self._states = np.zeros(0x110000, np.uint8)  # by code point
        self._states[ord(BREAK)] = _KEPT

    def decode(self, ids: Sequence[int]) -> str:
        return to_nfc(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def keeps(self, text: str) -> bool:
        """Spaces at the ends and beside added tokens do not count, as decoders add them."""
        parts = (part.strip() for part in self._added.split(text))
        return all(self.decode(self.encode(p)).strip() == to_nfc(p) for p in parts if p)

    def lost_characters(self, texts: Sequence[str]) -> dict[int, str]:
        """Return, by its index, the first lost character of each text that loses one.

        Each distinct character is tried once, so this costs little beside tokenizing.
        """
        codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
        if ((states := self._states[codes]) == _KEPT).all():
            return {}
        self._classify(np.unique(codes[states == _UNSEEN]).tolist())
        offsets = np.flatnonzero(self._states[codes] == _SUSPECT)
        text_indices = np.searchsorted(np.cumsum(list(map(len, texts))), offsets, side="right")
        suspects, firsts = np.unique(text_indices, return_index=True)
        return {
            index: chr(codes[offset])
            for index, offset in zip(suspects.tolist(), offsets[firsts], strict=True)
            if not self.keeps(texts[index].replace(BREAK, ""))
        }

    def _classify(self, codes: list[int]) -> None:
        """Find the lost ones by halving. Between digits, an accent has no letter to join."""
        if self.keeps("0".join(["", *map(chr, codes), ""])):
            self._states[codes] = _KEPT
        elif len(codes) < 2:
            self._states[codes] = _SUSPECT
        else:
            self._classify(codes[: len(codes) // 2])
            self._classify(codes[len(codes) // 2 :])
