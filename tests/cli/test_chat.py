import io
import json
import os
import shutil
import threading
from datetime import date
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from finetune.cli.answerer import Answerer
from finetune.data.chat.prompt import encode_prompt, read_answer, render_conversation
from finetune.data.chat.render import Options
from finetune.data.chat.template import ChatTemplate
from finetune.evaluate.answers import Answer
from tests.data.chat.conversations import published, stand_in_tokenizer
from tests.data.support import chat, encode
from tests.support import DEVICE, load_stock, save_model, tiny_model

TEMPLATE = (
    "{{ strftime_now('%Y') }}{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
POSITIONS = 128


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    """A random chat model with few positions."""
    folder = tmp_path_factory.mktemp("chat")
    save_model(tiny_model("llama", max_position_embeddings=POSITIONS), tokenizer, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def talk(command, monkeypatch, model):
    """Chat with `content` as the file on standard input."""

    def run(content, *arguments, source=model):
        content = content if isinstance(content, bytes) else content.encode()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        return command("chat", source, "--precision", "fp32", "--max-new-tokens", 5, *arguments)

    return run


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that a model is given. Its answer is `ok`, and the prompt's index."""
    seen = []

    def stream(self, prompt, decoding, write):
        seen.append(self.tokenizer.decode(prompt))
        write(text := f"ok{len(seen)}")
        if seen[-1].endswith("stop me</s><s>assistant: "):
            raise KeyboardInterrupt
        return Answer(text, 3, True)

    monkeypatch.setattr(Answerer, "stream", stream)
    return seen


def turns(result):
    status, out, err = result
    assert status == 0, err
    return json.loads(out)["turns"]


def test_each_answer_is_the_stock_models_for_the_whole_history(talk, model):
    answered = turns(talk("Two ladders\nAnd a van\n", "--json", "--system", "Be brief."))
    stock, tokenizer = load_stock(model), AutoTokenizer.from_pretrained(model)
    messages = [{"role": "system", "content": "Be brief."}]
    for turn in answered:
        messages.append({"role": "user", "content": turn["prompt"]})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        new = stock.generate(torch.tensor([ids], device=DEVICE), max_new_tokens=5)[0, len(ids) :]
        assert (turn["answer"], turn["prompt_tokens"]) == (tokenizer.decode(new), len(ids))
        messages.append({"role": "assistant", "content": turn["answer"]})
    assert [turn["prompt"] for turn in answered] == ["Two ladders", "And a van"]


def test_a_seed_repeats_a_chat_and_no_turn_repeats_another(talk):
    def sample(seed):
        options = "--json", "--format", "raw", "--temperature", 2, "--seed", seed
        return [turn["answer"] for turn in turns(talk("Again\nAgain\n", *options))]

    first = sample(7)
    assert first == sample(7) != sample(70)
    assert first[0] != first[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_alike_however_it_was_saved(talk, prompts, encoding):
    lines = ["Send the café two red ladders.", " Then send one to the mill. "]
    content = f"{lines[0]}\r\n\r\n  \r\n{lines[1]}".encode(encoding)
    assert [turn["prompt"] for turn in turns(talk(content, "--json"))] == lines


def test_a_pipe_is_answered_line_by_line(command, model, monkeypatch, prompts):
    reader, writer = os.pipe()
    answered, stream = threading.Event(), Answerer.stream
    monkeypatch.setattr(Answerer, "stream", lambda *args: (stream(*args), answered.set())[0])

    def type_lines():
        os.write(writer, "\ufeffé\r\n".encode())
        if answered.wait(120):
            os.write(writer, b"two\n\xff\n")
        os.close(writer)

    threading.Thread(target=type_lines).start()
    with os.fdopen(reader) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        status, out, err = command("chat", model)
    assert (status, out) == (2, "ok1\nok2\n")
    assert "line 3 of standard input: not UTF-8" in err
    assert prompts[1].endswith("user: é</s><s>assistant: ok1</s><s>user: two</s><s>assistant: ")


def test_old_turns_make_room_with_a_warning(talk, prompts, tokenizer):
    result = talk("".join(f"line {i}\n" for i in range(8)), "--json", "--system", "Rule")
    dropped = [turn["dropped_turns"] for turn in turns(result)]
    assert dropped == sorted(dropped)
    assert 0 == dropped[1] < dropped[-1] < 7
    assert f"128 positions, so it no longer sees the first {dropped[-1]} turns" in result[2]
    for prompt, count in zip(prompts, dropped, strict=True):
        assert f"system: Rule</s><s>user: line {count}</s>" in prompt
        assert len(tokenizer.encode(prompt)) + 5 <= POSITIONS


def test_bad_input_is_refused(talk, prompts):
    for content, arguments, said in [
        ("\n \n", (), "has no message"),
        ("a\n" + "word " * 200, (), "line 2 of standard input: it has"),
        ("a\n", ("--system", "word " * 200), "--system: it has"),
        ("a\n", ("--base",), "--base: "),
        ("a\n", ("--format", "raw", "--system", "x"), "--system is for a chat"),
    ]:
        status, _, err = talk(content, *arguments)
        assert (status, said in err) == (2, True), err
    assert talk("stop me\n")[0] == 130


def test_on_a_terminal_a_stopped_or_refused_turn_costs_only_itself(
    command, model, monkeypatch, prompts
):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stdin", Terminal(f"one\nstop me\n{'word ' * 200}\n\ntwo\n"))
    status, out, err = command("chat", model)
    assert (status, out, err.count("is not in the history")) == (0, "ok1\nok2\nok3\n", 2)
    assert prompts[2].endswith("user: one</s><s>assistant: ok1</s><s>user: two</s><s>assistant: ")


def test_a_run_keeps_its_date_and_its_base_has_a_history_of_its_own(cli, talk, model, prompts):
    shutil.copytree(model, "base")
    keys = "model.name=base", "data.format=chat", "data.max_length=128"
    assert cli("train", *keys, "train.steps=1", "parity.every=0")[0] == 0
    stored = Path("run/model/finetune.json")
    stored.write_text(stored.read_text().replace(str(date.today()), "1999-01-01"))
    status, out, _ = talk("a\nb\n", "--base", source="run")
    assert (status, out) == (0, "[fine-tuned]\nok1\n[base]\nok2\n[fine-tuned]\nok3\n[base]\nok4\n")
    opening = "1999<s>user: a</s><s>assistant: {}</s><s>user: b</s><s>assistant: "
    assert prompts[2:] == [opening.format("ok1"), opening.format("ok2")]
    assert turns(talk("a\n", "--base", "--json", source="run"))[0]["base"]["answer"] == "ok6"


def test_bare_text_has_no_history(talk, tiny, prompts):
    status, _, err = talk("one\ntwo\n", source=tiny)
    assert (status, prompts, "without the history" in err) == (0, ["one", "two"], True)


@pytest.mark.parametrize("reasoning", [{}, {"reasoning": "I count them."}], ids=["plain", "why"])
@pytest.mark.parametrize("name", ["llama3", "qwen3", "gptoss", "deepseekv3", "glm5_3", "cohere2"])
def test_a_later_prompt_has_the_tokens_of_training(name, reasoning):
    tokenizer = stand_in_tokenizer(source := published(name))
    record = chat("How does <eos> end?", "With two.", "Sure?", "Yes.")
    record["messages"][1] |= reasoning
    [(ids, labels)], _ = encode(tokenizer, record, train_on="last_answer")
    trained_from = next(index for index, label in enumerate(labels) if label != -100)

    template, (first, answer, second, _) = ChatTemplate(tokenizer, source), record["messages"]
    generated, _ = template.answers.complete(
        [first, answer], template.prompt([first]), Options(), []
    )
    text = render_conversation(template, [first, read_answer(template, generated), second], "")
    assert encode_prompt(tokenizer, text, "chat", None, "") == ids[:trained_from]
