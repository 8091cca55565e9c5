"""Load a stored model, or its base, so that it answers prompts as it was trained to."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from finetune.artifacts.export.load import load_base, load_named_base
from finetune.artifacts.export.provenance import Provenance
from finetune.data.chat.prompt import PromptFormat, encode_prompt
from finetune.data.tokenizer import Piece, PieceEncoder
from finetune.distributed import join_group
from finetune.evaluate.answers import Answer, Decoding, Detokenizer
from finetune.evaluate.generator import Generator
from finetune.evaluate.sampling import TokenSampler
from finetune.evaluate.standalone import standalone_generator
from finetune.memory.allocator import release
from finetune.models.hf_compat import hub_commit
from finetune.models.load import load_tokenizer, max_positions
from finetune.models.published import published_format
from finetune.models.storage import dequantize, quantize
from finetune.models.vocabulary import end_tokens
from finetune.training.stored import find_stored, open_stored, path_of, require_base
from finetune.utils.errors import InputError, RunError, first_line

log = logging.getLogger(__name__)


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
        self._in_nf4, self._group = in_nf4, join_group()
        self._generator: Generator | None = None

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
        if not prompts:
            return []
        with _explaining_out_of_memory():
            generator, start = self._ready(prompts), time.perf_counter()
            with tqdm(desc="generate", total=len(prompts), unit=" answers", disable=None) as bar:
                tokens = generator.generate(prompts, decoding, self.stop_ids, on_batch=bar.update)
        assert tokens is not None
        count, seconds = sum(map(len, tokens)), time.perf_counter() - start
        log.info(f"generation: {len(tokens):,} answers of {count:,} tokens in {seconds:.1f} s")
        return [
            Detokenizer(self.tokenizer, prompt, self.stop_ids).finish(ids)
            for prompt, ids in zip(prompts, tokens, strict=True)
        ]

    def stream(
        self, prompt: Sequence[int], decoding: Decoding, write: Callable[[str], Any]
    ) -> Answer:
        """Answer one prompt, and pass the text to `write` as it comes."""
        text = Detokenizer(self.tokenizer, prompt, self.stop_ids, write)

        def show(sampler: TokenSampler, _: Any) -> bool:
            text.stream(sampler.tokens[0])
            return False

        with _explaining_out_of_memory():
            tokens = self._ready([prompt]).generate([prompt], decoding, self.stop_ids, show)
        assert tokens is not None
        return text.finish(tokens[0])

    def close(self) -> None:
        """Free the model's memory."""
        self._model = self._generator = None
        release()

    def _ready(self, prompts: Sequence[Sequence[int]]) -> Generator:
        if not self._generator:
            _read_deferred(self._model, self._group.device, self._in_nf4)
            self._generator = standalone_generator(
                self._model, self._group, self.precision, prompts
            )
        return self._generator


class StoredAnswerer(Answerer):
    """Opens a run, a checkpoint, a model or an adapter. `base_model` is a moved base's path."""

    def __init__(self, source: Path, base_model: str | None, precision: str) -> None:
        self.stored = find_stored(source)
        self.path = path_of(self.stored)
        # Weights that were saved in half precision stay so, unless every token would upcast them.
        may_be_half = precision != "fp32" and join_group().device.type == "cuda"
        self._dtype = None if may_be_half else torch.float32
        model, tokenizer, provenance = open_stored(self.stored, base_model, self._dtype)
        self.provenance: Provenance | None = provenance
        self._moved_base = base_model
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

    def open_base(self) -> Answerer:
        """Load the base model, which also stops at this one's stop tokens. `close` frees room."""
        name, revision = require_base(self.stored, moved := self._moved_base)
        if self.provenance:
            model = load_base(self.provenance.base, moved)
        else:
            model = load_named_base(name, moved, revision, self._dtype)
        tokenizer = load_tokenizer(moved or name, hub_commit(model))
        return Answerer(model, tokenizer, self.precision, self._stop_tokens)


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
