"""Load a stored model, or its base, so that it answers prompts as it was trained to."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from finetune.artifacts.export.load import load_base, load_named_base, named_base
from finetune.artifacts.export.provenance import Provenance
from finetune.data.chat.prompt import PromptFormat, encode_prompt
from finetune.data.tokenizer import Piece, PieceEncoder
from finetune.distributed import join_group
from finetune.evaluate.answers import Answer, Decoding
from finetune.memory.allocator import available_bytes, release
from finetune.models.generation import answer
from finetune.models.load import load_tokenizer, max_positions
from finetune.models.published import published_format
from finetune.models.storage import dequantize, quantize
from finetune.models.upcast import streamed
from finetune.models.vocabulary import end_tokens
from finetune.training.stored import find_stored, open_stored, path_of
from finetune.utils.device import device_name
from finetune.utils.errors import InputError, RunError, first_line

log = logging.getLogger(__name__)

MAX_WEIGHTS_FRACTION = 0.8  # of free GPU memory; larger models are streamed from the host


class Answerer:
    """Answers prompts that `encode` has tokenized. The model goes to the device at the first one.

    `precision` is `auto`, `fp32`, `bf16` or `fp16`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        precision: str,
        stop_tokens: Collection[str] = (),
        in_nf4: bool = False,
    ) -> None:
        self.tokenizer, self.max_positions = tokenizer, max_positions(model.config)
        vocab = tokenizer.get_vocab()  # Another model's may differ, so tokens are matched by text.
        self.stop_ids = {*end_tokens(model), *(vocab[t] for t in stop_tokens if t in vocab)}
        self.precision = precision
        self._model: Any = model
        self._in_nf4, self._device, self._is_ready = in_nf4, join_group().device, False

    def encode(self, text: str, prompt_format: PromptFormat, option: str) -> list[int]:
        """Tokenize bare text or a rendered chat prompt. Errors name `option`."""
        return encode_prompt(self.tokenizer, text, prompt_format, self.max_positions, option)

    def translate(
        self, prompts: Sequence[Sequence[int]], tokenizer: PreTrainedTokenizerBase
    ) -> list[list[int]]:
        """Convert prompts from `tokenizer`, which may have more tokens, to this model's own."""
        own = self.tokenizer.get_vocab()
        foreign = {i for token, i in tokenizer.get_vocab().items() if own.get(token) != i}

        def retokenized(ids: Sequence[int]) -> list[int]:
            text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            return PieceEncoder(self.tokenizer).encode([Piece("", text)])[0] or []

        return [list(ids) if foreign.isdisjoint(ids) else retokenized(ids) for ids in prompts]

    def answers(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> list[Answer]:
        """Answer all prompts, in batches."""
        return [self.stream(prompt, decoding, len) for prompt in prompts]

    def stream(
        self, prompt: Sequence[int], decoding: Decoding, write: Callable[[str], Any]
    ) -> Answer:
        """Answer one prompt, and pass the text to `write` as it comes."""
        with _explaining_out_of_memory():
            if not self._is_ready:
                _read_deferred(self._model, self._device, self._in_nf4)
                _move_to_device(self._model, self._device)
                self._is_ready = True
            torch.manual_seed(decoding.seed)
            with streamed(self._model, self._device):
                return Answer(
                    *answer(
                        *(self._model, self.tokenizer, list(prompt), self._device),
                        *(decoding.max_new_tokens, self.stop_ids, decoding.temperature, write),
                    )
                )

    def close(self) -> None:
        """Free the model's memory."""
        self._model = None
        release()


class StoredAnswerer(Answerer):
    """Opens a run, a checkpoint, a model or an adapter. `base_model` is a moved base's path."""

    def __init__(self, source: Path, base_model: str | None, precision: str) -> None:
        self.stored = find_stored(source)
        self.path = path_of(self.stored)
        model, tokenizer, provenance = open_stored(self.stored, base_model)
        self.provenance: Provenance | None = provenance
        self._source, self._moved_base = source, base_model
        self._base = provenance.base.name if provenance else named_base(self.path) or base_model
        self._stop_tokens = tokenizer.convert_ids_to_tokens(
            [*end_tokens(model), tokenizer.eos_token_id]
        )
        in_nf4 = bool(provenance and provenance.kind == "adapter" and provenance.trained_in_nf4)
        super().__init__(model, tokenizer, precision, self._stop_tokens, in_nf4)

    def choose_format(self, requested: PromptFormat | None, has_system: bool) -> PromptFormat:
        """Return and log the prompt format: that of `--format`, or else that of training."""
        prompt_format: PromptFormat = "chat" if self.tokenizer.chat_template else "raw"
        reason = f"as the tokenizer has {'a' if prompt_format == 'chat' else 'no'} template"
        if requested == "chat" and prompt_format == "raw":
            raise InputError("--format: this tokenizer has no chat template. Use raw.")
        if requested:
            prompt_format, reason = requested, "as --format asks"
        elif self.provenance:
            prompt_format, reason = self.provenance.prompt_format, "as in training"
        if prompt_format == "raw" and has_system:
            raise InputError(
                "--system is for a chat, and this prompt is bare text. Put it in --prompt."
            )
        layout = "in the chat template" if prompt_format == "chat" else "bare text"
        log.info("prompt: %s, %s", layout, reason)
        return prompt_format

    def require_base(self) -> str:
        """Return the base model's name, or refuse `--base` if the model does not record it."""
        if not self._base:
            raise InputError(
                f"--base: {self._source} does not say what it was trained from. Leave it out."
            )
        return self._base

    def open_base(self) -> Answerer:
        """Load the base model, which also stops at this one's stop tokens. `close` frees room."""
        name, moved = self.require_base(), self._moved_base
        if self.provenance:
            model = load_base(self.provenance.base, moved)
        else:
            model = load_named_base(name, moved)
        return Answerer(model, load_tokenizer(moved or name), self.precision, self._stop_tokens)


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"{first_line(error)}\nFree the GPU, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        ) from None


def _read_deferred(model: PreTrainedModel, device: torch.device, in_nf4: bool) -> None:
    if in_nf4 or published_format(model.config) != "none":
        quantize(model, device, keep_originals=False)
    else:
        dequantize(model)


def _move_to_device(model: PreTrainedModel, device: torch.device) -> None:
    size = sum(weight.nbytes for weight in model.parameters())
    if device.type == "cpu" or size <= MAX_WEIGHTS_FRACTION * available_bytes(device):
        model.to(device)
    else:
        first = next(model.parameters())  # transformers' generate() puts its inputs on this device
        first.data = first.data.to(device)
        log.warning("%s has no room for the model, and gets a block at a time", device_name(device))
