"""`finetune generate`: a trained model's answer, with the prompt laid out as in training.

It computes in fp32 as the reference does, however the weights are stored.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from finetune.artifacts.export.load import load_base, load_named_base, named_base
from finetune.artifacts.export.save import TrainedModel
from finetune.data.chat.prompt import PromptFormat, encode_prompt, render_prompt
from finetune.distributed import join_group
from finetune.memory.allocator import available_bytes, release
from finetune.models.generation import answer
from finetune.models.load import load_tokenizer, max_positions
from finetune.models.storage import quantize, streamed
from finetune.models.vocabulary import end_tokens
from finetune.training.stored import find_stored, open_stored, path_of
from finetune.utils.device import device_name
from finetune.utils.errors import InputError, RunError, first_line
from finetune.utils.text import printable

log = logging.getLogger(__name__)

WEIGHTS_SHARE = 0.8  # of a GPU's free memory


@dataclass(frozen=True)
class Request:
    prompt: str
    system: str | None
    form: PromptFormat | None  # None for that of training
    max_new_tokens: int
    temperature: float
    seed: int


def generate(
    source: Path,
    request: Request,
    with_base: bool,
    write: Callable[[str], Any],
    base_model: str | None = None,
) -> dict[str, Any]:
    """`write` gets the text as it comes. `base_model` is where the base model is now."""
    device, stored = join_group().device, find_stored(source)
    result = open_stored(stored, base_model)
    model, tokenizer, provenance = result
    base = provenance.base.name if provenance else named_base(path_of(stored)) or base_model
    if with_base and not base:
        raise InputError(f"--base: {source} does not say what it was trained from. Leave it out.")
    form, text = _choose_format(result, request), request.prompt
    if form == "chat":
        asker, date = (
            "--system" if request.system else "--prompt",
            provenance and provenance.template_date,
        )
        text = render_prompt(tokenizer, text, request.system, asker, date or None)
    ends = tokenizer.convert_ids_to_tokens([*end_tokens(model), tokenizer.eos_token_id])

    def ask(title: str, model: PreTrainedModel, own: PreTrainedTokenizerBase) -> dict[str, Any]:
        ids = encode_prompt(own, text, form, max_positions(model.config), "--prompt")
        stops = {*end_tokens(model), *(i for t, i in own.get_vocab().items() if t in ends)}
        _place(model, device)
        write(f"[{title}]\n" if with_base else "")
        torch.manual_seed(request.seed)
        with streamed(model, device):
            given = answer(
                *(model, own, ids, device, request.max_new_tokens, stops, request.temperature),
                write=lambda piece: write(printable(piece)),
            )
        write("\n")
        if not given.finished:
            log.info("the answer was cut off after %d tokens; see --max-new-tokens", given.tokens)
        return {"answer": given.text, "tokens": given.tokens, "finished": given.finished}

    try:
        if provenance and provenance.kind == "adapter" and provenance.was_quantized:
            quantize(model, device, keep_originals=False)
        report = {"source": str(path_of(stored)), "prompt": request.prompt, "format": form}
        report |= ask("fine-tuned", model, tokenizer)
        if not (with_base and base):
            return report
        del result, model
        release()
        untrained = (
            load_base(provenance.base, base_model)
            if provenance
            else load_named_base(base, base_model)
        )
        return report | {"base": ask("base", untrained, load_tokenizer(base_model or base))}
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"{first_line(error)}\nFree the GPU, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        ) from None


def _choose_format(result: TrainedModel, request: Request) -> PromptFormat:
    form: PromptFormat = "chat" if result.tokenizer.chat_template else "raw"
    why = f"as the tokenizer has {'a' if form == 'chat' else 'no'} template"
    if request.form == "chat" and form == "raw":
        raise InputError("--format: this tokenizer has no chat template. Use raw.")
    if request.form:
        form, why = request.form, "as --format asks"
    elif result.provenance:
        form, why = result.provenance.prompt_format, "as in training"
    if form == "raw" and request.system is not None:
        raise InputError(
            "--system is for a chat, and this prompt is bare text. Put it in --prompt."
        )
    log.info("prompt: %s, %s", "in the chat template" if form == "chat" else "bare text", why)
    return form


def _place(model: PreTrainedModel, device: torch.device) -> None:
    size = sum(weight.nbytes for weight in model.parameters())
    if device.type == "cpu" or size <= WEIGHTS_SHARE * available_bytes(device):
        model.to(device)
    else:
        first = next(model.parameters())  # `generate` sends its inputs to where this is
        first.data = first.data.to(device)
        log.warning("%s has no room for the model, and gets a block at a time", device_name(device))
