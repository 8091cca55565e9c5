"""Helpers around a Hugging Face tokenizer: special tokens, encoding in pieces, and round trips."""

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
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

# No token spans a BREAK, and it yields none itself, so one inside a special token's text keeps that
# as plain text. It is half of a surrogate pair, which no record may contain.
BREAK = "\udfff"
MAX_PART_CHARACTERS = 2**17  # tokenized at once, as that takes about 100 bytes a character
_WINDOW = 64  # characters within which neighbouring text may change a token
_CONTEXT = 16  # characters of context for a piece, unless a special token is within _WINDOW
_LIKELY_BOUNDARIES = (r"(?<=\w)(?= \w)", r"(?<=\S)(?=\s)", r"(?<=\w)(?=\W)", r"(?<=.)")
_UNSEEN, _KEPT, _SUSPECT = 0, 1, 2  # what is known of a character's round trip


def add_special_tokens(
    tokenizer: PreTrainedTokenizerBase, tokens: list[str], template_tokens: Mapping[str, bool]
) -> list[int]:
    """Add `tokens` and `template_tokens` to the tokenizer, and return the ids that are new.

    `template_tokens` maps each token that the chat template needs to whether it is special.
    """
    old_size = len(tokenizer)
    tokenizer.add_tokens([AddedToken(t, special=True, normalized=False) for t in tokens], True)
    if tokens:
        count = len(tokenizer) - old_size
        log.info("data.special_tokens: %s; %d of them are new", join_names(tokens), count)
    if missing := [token for token in template_tokens if token not in tokenizer.get_added_vocab()]:
        tokenizer.add_tokens(
            [AddedToken(t, special=template_tokens[t], normalized=False) for t in missing]
        )
        log.info("data.chat_template: the tokenizer gains %s", join_names(missing))
    return list(range(old_size, len(tokenizer)))


def leading_special_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the special tokens that the tokenizer puts before plain text: a BOS, or none."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    return probe["input_ids"][: probe["special_tokens_mask"].index(0)]


def special_pattern(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return any_of([*added, *tokenizer.all_special_tokens])


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `texts`, and nothing if there are none."""
    longest_first = sorted(set(texts), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def require_unicode(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise BadRecord("it holds half of a \\u surrogate pair. Mend or remove it.") from None


def to_nfc(text: str) -> str:
    """Return `text` in Unicode's NFC, to which many tokenizers convert without losing anything."""
    return unicodedata.normalize("NFC", text)


class Piece(NamedTuple):
    context: str  # the end of the preceding text, whose tokens are not returned
    text: str


class PieceEncoder:
    """Tokenizes a text piece by piece, so that no token straddles two pieces.

    Each piece is tokenized after the last few characters of the one before, its context. If the
    context keeps the tokens that it has alone, the pieces' tokens are those of the whole text.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._specials = special_pattern(tokenizer)
        # This call also clears any padding and truncation that the backend was saved with.
        first, second = tokenizer(["a", "b"], add_special_tokens=False)["input_ids"]
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # SentencePiece puts a space before a text, which must not get between two pieces.
        # An anchor is a dummy context that takes that space instead.
        adds_space = tokenizer.decode(first + second, clean_up_tokenization_spaces=False) != "ab"
        self._anchors = ("\n", "\x01", "0") if adds_space else ("",)
        self._context_ids = lru_cache(maxsize=4096)(lambda context: self._ids([context])[0])

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if self._backend:  # faster, as it skips the offsets that transformers asks for
            return [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def context(self, before: str) -> str:
        """Return as much of the end of `before` as the tokens of the following text depend on."""
        window = before[-_WINDOW:].rpartition(BREAK)[2]
        starts = [match.start() for match in self._specials.finditer(window)]
        return window[starts[-1] :] if starts else window[-_CONTEXT:]

    def continuation(self, text: str) -> Piece:
        """Return `text` as a piece that continues a prompt whose tokens are already fixed."""
        return Piece(self._anchors[0], text)

    def encode(self, pieces: Sequence[Piece]) -> list[list[int] | None]:
        """Return each piece's tokens, or None if its first token would merge with its context.

        Equal pieces share one list.
        """
        # The text between a template's turns is the same in every conversation.
        distinct = dict.fromkeys(pieces)
        short = [p for p in distinct if len(p.text) <= MAX_PART_CHARACTERS and BREAK not in p.text]
        batch = self._ids(list(map("".join, short))) if short else []
        strip = self._strip_context
        encoded = {p: strip(p.context, ids) for p, ids in zip(short, batch, strict=True)}
        return [encoded[p] if p in encoded else self._encode_across_breaks(p) for p in pieces]

    def _strip_context(self, context: str, ids: list[int]) -> list[int] | None:
        if not context:
            return ids
        prefix = self._context_ids(context)
        return ids[len(prefix) :] if ids[: len(prefix)] == prefix else None

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenize a piece for which `encode` returned None, forcing a token boundary before it."""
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
        """Return an index near the end of `text` that is a token boundary, whatever follows."""
        start, stop = max(len(text) - 4096, 1), max(len(text) - _WINDOW, 1)
        for pattern in _LIKELY_BOUNDARIES:
            cuts = [m.start() for m in re.compile(pattern, re.DOTALL).finditer(text, start, stop)]
            for cut in islice(reversed(cuts), _WINDOW):
                probe = Piece(self.context(text[:cut]), text[cut : cut + _WINDOW])
                if self.encode([probe])[0] is not None:
                    return cut
        return stop


class TextCodec:
    """Encodes and decodes with the stock tokenizer, and finds text that a round trip changes."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self.bos_ids = leading_special_ids(tokenizer)
        self._added = any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        self._states = np.zeros(0x110000, np.uint8)  # by code point
        self._states[ord(BREAK)] = _KEPT

    def decode(self, ids: Sequence[int]) -> str:
        return to_nfc(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def keeps(self, text: str) -> bool:
        """Return True if `text` survives a round trip, but for the spaces that decoders add."""
        parts = (part.strip() for part in self._added.split(text))
        return all(self.decode(self.encode(p)).strip() == to_nfc(p) for p in parts if p)

    def lost_characters(self, texts: Sequence[str]) -> dict[int, str]:
        """Map the index of each text that a round trip changes to its first suspect character.

        Each distinct character is tried only once, so this costs little beside tokenizing.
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
        """Mark each code point as kept or suspect, finding the suspects by bisection."""
        # Between digits, an accent has no letter to combine with.
        if self.keeps("0".join(["", *map(chr, codes), ""])):
            self._states[codes] = _KEPT
        elif len(codes) < 2:
            self._states[codes] = _SUSPECT
        else:
            self._classify(codes[: len(codes) // 2])
            self._classify(codes[len(codes) // 2 :])
