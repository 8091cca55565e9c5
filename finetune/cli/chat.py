"""`finetune chat`: a conversation with a trained model, a message a line of standard input."""

import io
import logging
import sys
from collections.abc import Callable, Generator
from contextlib import closing, redirect_stdout, suppress
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count
from typing import Any, cast

from finetune.cli.answerer import Answerer, StoredAnswerer
from finetune.cli.generate import Request, describe_answer
from finetune.data.chat.probes import USER
from finetune.data.chat.prompt import encode_prompt, read_answer, render_conversation
from finetune.data.chat.template import ChatTemplate
from finetune.data.formats.messages import Message
from finetune.evaluate.answers import Answer, Decoding
from finetune.utils.errors import InputError
from finetune.utils.files import GUESSES, find_encoding, find_undecoded
from finetune.utils.text import printable, quote_short

log = logging.getLogger(__name__)

PROMPT_SIGN = "> "


@dataclass
class Conversation:
    """One model's side of a chat. Without a `template`, each message is answered alone."""

    name: str
    model: Answerer
    template: ChatTemplate | None
    opening: list[Message]  # the system message, if there is one
    inline_reasoning: bool
    history: list[Message] = field(default_factory=list)  # The user and the model take turns.
    dropped_turns: int = 0  # the oldest turns of the history, which no longer fit into a prompt

    def prompt(self, text: str, max_new_tokens: int, where: str) -> tuple[list[int], int]:
        """Tokenize the prompt for the user's `text`, and count the old turns that it leaves out.

        Turns are left out until the answer has room: `max_new_tokens`, or half of the positions.
        """
        if not self.template:
            return self.model.encode(text, "raw", where), 0
        positions = self.model.max_positions
        for dropped in count(self.dropped_turns):
            history = self.history[2 * dropped :]
            messages = [*self.opening, *history, {"role": "user", "content": text}]
            rendered = render_conversation(self.template, messages, where)
            if not history or not positions:
                break
            ids = encode_prompt(self.model.tokenizer, rendered, "chat", None, where)
            if len(ids) + min(max_new_tokens, positions // 2) <= positions:
                break
        return self.model.encode(rendered, "chat", where), dropped

    def remember(self, text: str, answer: Answer, dropped_turns: int) -> None:
        if self.template:
            reply = read_answer(self.template, answer.text, self.inline_reasoning)
            self.history += {"role": "user", "content": text}, reply
            self.dropped_turns = dropped_turns


def chat(request: Request, write: Callable[[str], Any]) -> dict[str, Any]:
    """Stream an answer to `write` for each line of standard input, and return a report.

    On a terminal, a refused message or a Ctrl-C during an answer costs only that turn.
    """
    if sys.stdin is None:
        raise InputError("chat reads standard input, which is closed. Give it a message a line.")
    model = StoredAnswerer(request.source, request.base_model, request.precision)
    conversations = _open_conversations(model, request)
    if is_terminal := sys.stdin.isatty():
        log.info("Ctrl-C stops an answer, and Ctrl-D ends the chat")
    turns: list[dict[str, Any]] = []
    with closing(_typed_lines() if is_terminal else _piped_lines()) as lines:
        for where, text in lines:
            if not text.strip():
                continue
            # With one seed for all turns, a repeated message would get a repeated answer.
            decoding = request.decoding._replace(seed=request.decoding.seed + len(turns))
            try:
                turns.append(_take_turn(conversations, text, where, decoding, write))
            except (InputError, KeyboardInterrupt) as error:
                if not is_terminal:
                    raise
                if isinstance(error, KeyboardInterrupt):
                    write("\n")
                log.warning("%s This turn is not in the history.", str(error) or "stopped.")
    for conversation in conversations:
        conversation.model.close()
    if not turns and not is_terminal:
        raise InputError("standard input has no message. Give one on each line.")
    prompt_format = "chat" if conversations[0].template else "raw"
    return {"source": str(model.path), "format": prompt_format, "turns": turns}


def _open_conversations(model: StoredAnswerer, request: Request) -> list[Conversation]:
    """Return the trained model's conversation and, with `--base`, that of its base."""
    provenance, system, template = model.provenance, request.system, None
    opening = []
    if model.choose_format(request.format, system is not None) == "chat":
        date = provenance.template_date if provenance else None
        template = ChatTemplate(model.tokenizer, model.tokenizer.chat_template, date)
        if system is None and provenance and (system := provenance.system_prompt):
            log.info("system prompt: %s, as in training; see --system", quote_short(system))
        if system is not None:
            opening = [{"role": "system", "content": system}]
            rendered = render_conversation(template, [*opening, USER], "--system")
            model.encode(rendered, "chat", "--system")
    else:
        log.warning("bare text has no turns, so each message is answered without the history")
    inline = bool(provenance and provenance.settings.get("data.reasoning") == "inline")
    models: dict[str, Answerer] = {"fine-tuned": model}
    if request.with_base:
        models["base"] = model.open_base()
    return [Conversation(name, each, template, opening, inline) for name, each in models.items()]


def _take_turn(
    conversations: list[Conversation],
    text: str,
    where: str,
    decoding: Decoding,
    write: Callable[[str], Any],
) -> dict[str, Any]:
    """Have each model answer `text`. The histories change only once all have answered."""
    prompts = [each.prompt(text, decoding.max_new_tokens, where) for each in conversations]
    answers = []
    for conversation, (ids, dropped) in zip(conversations, prompts, strict=True):
        model = conversation.model
        if dropped > conversation.dropped_turns:
            log.warning(
                "the conversation has outgrown the %s model's %s positions, so it no longer sees "
                "the first %s",
                conversation.name,
                f"{model.max_positions:,}",
                f"{dropped:,} turns" if dropped > 1 else "turn",
            )
        write(f"[{conversation.name}]\n" if len(conversations) > 1 else "")
        answers.append(answer := model.stream(ids, decoding, lambda piece: write(printable(piece))))
        write("\n")
        if not answer.finished:
            is_at_limit = answer.tokens >= decoding.max_new_tokens
            reason = "see --max-new-tokens" if is_at_limit else "the model has no more positions"
            log.info("the answer was cut off after %d tokens; %s", answer.tokens, reason)
    reports = []
    for conversation, (ids, dropped), answer in zip(conversations, prompts, answers, strict=True):
        conversation.remember(text, answer, dropped)
        sizes = {"prompt_tokens": len(ids), "dropped_turns": dropped}
        reports.append(describe_answer(answer) | sizes)
    return {"prompt": text} | reports[0] | ({"base": reports[1]} if reports[1:] else {})


def _typed_lines() -> Generator[tuple[str, str], None, None]:
    """Yield each line that is typed, after a name for it in errors, until Ctrl-D."""
    # `input` edits lines, and takes ones of over 4,095 bytes, only with readline and the real
    # standard output. If that is redirected, the prompt sign goes to standard error.
    with suppress(ImportError):
        import_module("readline")
    screen = sys.__stdout__ if sys.__stdout__ and sys.__stdout__.isatty() else sys.stderr
    while True:
        try:
            with redirect_stdout(screen):
                line = input(PROMPT_SIGN)
        except EOFError:
            print(file=screen)
            return
        except UnicodeDecodeError:
            log.warning("that line is not %s text. Type it again.", sys.stdin.encoding)
            continue
        yield "the message", line


def _piped_lines() -> Generator[tuple[str, str], None, None]:
    """Yield each line of a file or a pipe as soon as it has come, after its place."""
    stream = cast(io.BufferedReader, sys.stdin.buffer)
    if stream.seekable():
        start, encoding = stream.tell(), find_encoding(stream)
        stream.seek(start)
    else:  # A pipe's first bytes may end inside a character, so no encoding is guessed from them.
        encoding = find_encoding(io.BytesIO(stream.peek()[:4]), "utf-8")
    if guess := GUESSES.get(encoding):
        log.warning("standard input is not UTF-8, so it is read as %s", guess)
    reader = io.TextIOWrapper(stream, encoding, "surrogateescape")
    try:
        for number, line in enumerate(reader, 1):
            where = f"line {number} of standard input"
            if find_undecoded(line) >= 0:
                raise InputError(f"{where}: not UTF-8 text. Give UTF-8.")
            yield where, line.removesuffix("\n")
    except UnicodeError:
        raise InputError(f"standard input: broken {encoding} text. Give UTF-8.") from None
    finally:
        reader.detach()  # or it would close standard input
