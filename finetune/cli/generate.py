"""`finetune generate`: answer a prompt, which is formatted as the prompts were in training.

Generation runs in fp32, like the parity reference, whatever dtype the weights are stored in.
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
from finetune.models.published import published_format
from finetune.models.storage import dequantize, quantize
from finetune.models.upcast import streamed
from finetune.models.vocabulary import end_tokens
from finetune.training.stored import find_stored, open_stored, path_of
from finetune.utils.device import device_name
from finetune.utils.errors import InputError, RunError, first_line
from finetune.utils.text import printable

log = logging.getLogger(__name__)

MAX_WEIGHTS_FRACTION = 0.8  # of free GPU memory; larger models are streamed from the host


@dataclass(frozen=True)
class Request:
    prompt: str
    system: str | None
    format: PromptFormat | None  # None means the format that was used in training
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
    """Stream the answer to `write` and return a report. `base_model` is a moved base's new path."""
    device, stored = join_group().device, find_stored(source)
    model, tokenizer, provenance = trained = open_stored(stored, base_model)
    base = provenance.base.name if provenance else named_base(path_of(stored)) or base_model
    if with_base and not base:
        raise InputError(f"--base: {source} does not say what it was trained from. Leave it out.")
    prompt_format, text = _choose_format(trained, request), request.prompt
    if prompt_format == "chat":
        option = "--system" if request.system else "--prompt"
        date = provenance.template_date if provenance else None
        text = render_prompt(tokenizer, text, request.system, option, date)
    eos_tokens = tokenizer.convert_ids_to_tokens([*end_tokens(model), tokenizer.eos_token_id])

    def ask(tag: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
        ids = encode_prompt(tokenizer, text, prompt_format, max_positions(model.config), "--prompt")
        vocab = tokenizer.get_vocab()  # the base model's may differ, so tokens are matched by text
        stop_ids = {*end_tokens(model), *(vocab[token] for token in eos_tokens if token in vocab)}
        _move_to_device(model, device)
        write(f"[{tag}]\n" if with_base else "")
        torch.manual_seed(request.seed)
        with streamed(model, device):
            output = answer(
                *(model, tokenizer, ids, device, request.max_new_tokens, stop_ids),
                request.temperature,
                write=lambda piece: write(printable(piece)),
            )
        write("\n")
        if not output.finished:
            log.info("the answer was cut off after %d tokens; see --max-new-tokens", output.tokens)
        return {"answer": output.text, "tokens": output.tokens, "finished": output.finished}

    try:
        is_adapter = provenance and provenance.kind == "adapter"
        _read_deferred(model, device, bool(provenance and is_adapter and provenance.trained_in_nf4))
        report = {"source": str(path_of(stored)), "prompt": request.prompt, "format": prompt_format}
        report |= ask("fine-tuned", model, tokenizer)
        if not (with_base and base):
            return report
        del trained, model
        release()
        if provenance:
            model = load_base(provenance.base, base_model)
        else:
            model = load_named_base(base, base_model)
        _read_deferred(model, device, in_nf4=False)
        return report | {"base": ask("base", model, load_tokenizer(base_model or base))}
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"{first_line(error)}\nFree the GPU, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        ) from None


def _read_deferred(model: PreTrainedModel, device: torch.device, in_nf4: bool) -> None:
    if in_nf4 or published_format(model.config) != "none":
        quantize(model, device, keep_originals=False)
    else:
        dequantize(model)


def _choose_format(trained: TrainedModel, request: Request) -> PromptFormat:
    prompt_format: PromptFormat = "chat" if trained.tokenizer.chat_template else "raw"
    reason = f"as the tokenizer has {'a' if prompt_format == 'chat' else 'no'} template"
    if request.format == "chat" and prompt_format == "raw":
        raise InputError("--format: this tokenizer has no chat template. Use raw.")
    if request.format:
        prompt_format, reason = request.format, "as --format asks"
    elif trained.provenance:
        prompt_format, reason = trained.provenance.prompt_format, "as in training"
    if prompt_format == "raw" and request.system is not None:
        raise InputError(
            "--system is for a chat, and this prompt is bare text. Put it in --prompt."
        )
    layout = "in the chat template" if prompt_format == "chat" else "bare text"
    log.info("prompt: %s, %s", layout, reason)
    return prompt_format


def _move_to_device(model: PreTrainedModel, device: torch.device) -> None:
    size = sum(weight.nbytes for weight in model.parameters())
    if device.type == "cpu" or size <= MAX_WEIGHTS_FRACTION * available_bytes(device):
        model.to(device)
    else:
        first = next(model.parameters())  # transformers' generate() puts its inputs on this device
        first.data = first.data.to(device)
        log.warning("%s has no room for the model, and gets a block at a time", device_name(device))
