"""Have a stock model answer a prompt."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.models.load import max_positions

CONTEXT_TOKENS = 8  # decoded with an answer, which alone might lose its first space


class Answer(NamedTuple):
    text: str  # without the end token
    tokens: int
    finished: bool  # it reached an end token


@torch.no_grad()
def answer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[int],
    device: torch.device,
    max_new_tokens: int,
    ends: set[int],
    temperature: float = 0.0,
    write: Callable[[str], Any] = len,
    stops: Callable[[bool], bool] = bool,
) -> Answer:
    """`write` gets the text piece by piece. After each token, `stops` is told whether that was
    one of `ends`, and decides.
    """
    context = prompt[-CONTEXT_TOKENS:]
    start, written = len(tokenizer.decode(context, clean_up_tokenization_spaces=False)), 0

    def text_of(new: list[int]) -> str:
        kept = context + [token for token in new if token not in ends]
        return tokenizer.decode(kept, clean_up_tokenization_spaces=False)[start:]

    def after_token(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
        nonlocal written
        new = sequences[0, len(prompt) :].tolist()
        whole = text_of(new).rstrip("\ufffd")  # a character may take several tokens
        write(whole[written:])
        written = max(written, len(whole))
        return torch.tensor([stops(new[-1] in ends)], device=sequences.device)

    room = (max_positions(model.config) or len(prompt) + max_new_tokens) - len(prompt)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    # The model's own settings would fill in for any that are left out, such as a penalty.
    own = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=min(max_new_tokens, room), **sampling)
    try:
        ids = torch.tensor([prompt], device=device)
        sequences = model.eval().generate(
            ids, attention_mask=torch.ones_like(ids), stopping_criteria=[after_token]
        )
    finally:
        model.generation_config = own
    new = sequences[0, len(prompt) :].tolist()
    write(text_of(new)[written:])
    return Answer(text_of(new), len(new), new[-1] in ends)
