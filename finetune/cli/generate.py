"""`finetune generate`: answer prompts, which are formatted as the prompts were in training."""

import json
import logging
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.cli.answerer import Answerer, StoredAnswerer
from finetune.data.chat.prompt import PromptFormat, render_prompt
from finetune.evaluate.answers import Answer, Decoding
from finetune.training.stored import require_base
from finetune.utils.errors import InputError
from finetune.utils.files import read_text
from finetune.utils.text import printable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The options that `generate` and `chat` share."""

    source: Path
    system: str | None
    format: PromptFormat | None  # None means the format that was used in training
    decoding: Decoding
    precision: str
    with_base: bool
    base_model: str | None  # a moved base's new path

    @classmethod
    def of(cls, args: Namespace) -> "Request":
        decoding = Decoding(args.max_new_tokens, args.temperature, args.seed)
        options = args.precision, args.base, args.base_model
        return cls(args.run, args.system, args.format, decoding, *options)


def generate(request: Request, prompt: str, write: Callable[[str], Any]) -> dict[str, Any]:
    """Stream the answer to `write`, and return a report."""
    model, prompt_format, texts = _open(request, {"--prompt": prompt})

    def ask(tag: str, model: Answerer) -> dict[str, Any]:
        ids = model.encode(texts["--prompt"], prompt_format, "--prompt")
        write(f"[{tag}]\n" if request.with_base else "")
        answer = model.stream(ids, request.decoding, lambda piece: write(printable(piece)))
        write("\n")
        if not answer.finished:
            log.info("the answer was cut off after %d tokens; see --max-new-tokens", answer.tokens)
        model.close()
        return describe_answer(answer)

    report = {"source": str(model.path), "prompt": prompt, "format": prompt_format}
    report |= ask("fine-tuned", model)
    return report | ({"base": ask("base", model.open_base())} if request.with_base else {})


def generate_many(request: Request, path: Path) -> dict[str, Any]:
    """Answer each prompt of a JSON Lines file, in batches and with one load of the model."""
    prompts = _read_prompts(path)
    model, prompt_format, texts = _open(request, prompts)

    def ask(model: Answerer) -> list[dict[str, Any]]:
        ids = [model.encode(text, prompt_format, where) for where, text in texts.items()]
        answers = model.answers(ids, request.decoding)
        if cut := sum(not answer.finished for answer in answers):
            log.info("%d of %d answers were cut off; see --max-new-tokens", cut, len(answers))
        model.close()
        return list(map(describe_answer, answers))

    pairs = zip(prompts.values(), ask(model), strict=True)
    answers = [{"prompt": prompt} | answer for prompt, answer in pairs]
    if request.with_base:
        for answer, base in zip(answers, ask(model.open_base()), strict=True):
            answer["base"] = base
    return {"source": str(model.path), "format": prompt_format, "answers": answers}


def render_many(report: dict[str, Any]) -> str:
    return "\n".join(printable(json.dumps(a, ensure_ascii=False)) for a in report["answers"])


def describe_answer(answer: Answer) -> dict[str, Any]:
    return {"answer": answer.text, "tokens": answer.tokens, "finished": answer.finished}


def _open(
    request: Request, prompts: Mapping[str, str]
) -> tuple[StoredAnswerer, PromptFormat, dict[str, str]]:
    """Load the model, and render the prompts, whose keys say where each one came from."""
    model = StoredAnswerer(request.source, request.base_model, request.precision)
    if request.with_base:
        require_base(model.stored, request.base_model)
    prompt_format = model.choose_format(request.format, request.system is not None)
    texts, system = dict(prompts), request.system
    date = model.provenance.template_date if model.provenance else None
    for where, prompt in prompts.items() if prompt_format == "chat" else ():
        option = "--system" if system and where == "--prompt" else where
        texts[where] = render_prompt(model.tokenizer, prompt, system, option, date)
    return model, prompt_format, texts


def _read_prompts(path: Path) -> dict[str, str]:
    prompts = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            value = None
        prompt = value.get("prompt") if isinstance(value, dict) else value
        if not isinstance(prompt, str):
            raise InputError(
                f'{path}:{number}: this is no prompt. Give a JSON string, or {{"prompt": "..."}}.'
            )
        prompts[f"{path}:{number}"] = prompt
    if not prompts:
        raise InputError(f"{path} has no prompts. Give one on each line.")
    return prompts
