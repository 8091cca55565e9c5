"""Find the text that a tokenizer drops or changes."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from finetune.data.splice import BREAK
from finetune.data.tokenizer import any_of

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
