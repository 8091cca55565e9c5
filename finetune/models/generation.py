"""Generate a streamed answer to a prompt with the HF model's `generate`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.models.load import max_positions

CONTEXT_TOKENS = 8  # prompt tokens decoded with the answer, so that it keeps a leading space


class Answer(NamedTuple):
    text: str  # without the EOS token
    tokens: int
    finished: bool  # False if the answer was cut off before an EOS token


@torch.no_grad()
def answer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[int],
    device: torch.device,
    max_new_tokens: int,
    eos_ids: set[int],
    temperature: float = 0.0,
    write: Callable[[str], Any] = len,
    stops: Callable[[bool], bool] = bool,
) -> Answer:
    """Generate an answer, greedily at temperature 0, and pass its text to `write` as it comes.

    After each token, `stops` is told whether it is in `eos_ids`, and returns True to stop.
    """
    context = prompt[-CONTEXT_TOKENS:]
    start, written = len(tokenizer.decode(context, clean_up_tokenization_spaces=False)), 0

    def text_of(new_ids: list[int]) -> str:
        kept = context + [token for token in new_ids if token not in eos_ids]
        return tokenizer.decode(kept, clean_up_tokenization_spaces=False)[start:]

    def after_token(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
        nonlocal written
        new_ids = sequences[0, len(prompt) :].tolist()
        text = text_of(new_ids).rstrip("\ufffd")  # a character may take several tokens
        write(text[written:])
        written = max(written, len(text))
        return torch.tensor([stops(new_ids[-1] in eos_ids)], device=sequences.device)

    if context_length := max_positions(model.config):
        max_new_tokens = min(max_new_tokens, context_length - len(prompt))
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    # `generate` fills unset options, such as a repetition penalty, from the model's own config.
    saved_config = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=max_new_tokens, **sampling)
    try:
        ids = torch.tensor([prompt], device=device)
        sequences = model.eval().generate(
            ids, attention_mask=torch.ones_like(ids), stopping_criteria=[after_token]
        )
    finally:
        model.generation_config = saved_config
    new_ids = sequences[0, len(prompt) :].tolist()
    write(text_of(new_ids)[written:])
    return Answer(text_of(new_ids), len(new_ids), new_ids[-1] in eos_ids)
