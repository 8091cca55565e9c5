"""Reasoning in each of its usual forms, and the exact tokens that it becomes."""

import pytest

from finetune.utils.errors import InputError
from tests.data.chat.conversations import published, stand_in_tokenizer
from tests.data.support import chat, encode, findings, trained_text

DEEPSEEK_EOS = "<\uff5cend\u2581of\u2581sentence\uff5c>"


def answered(**fields):
    record = chat("q", "so")
    record["messages"][1] |= fields
    return record


def trained(name, record, **config):
    """Return each example's trained text under a published template, and the findings."""
    tokenizer = stand_in_tokenizer(published(name))
    examples, stats = encode(tokenizer, record, **config)
    assert stats["check"] == {"records": 1, "failed": 0, "faults": []}
    return [trained_text(tokenizer, labels) for _, labels in examples], findings(stats)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\nwhy\n</think>\n\nso<|im_end|>"),
        ("gemma4", "<|channel>thought\nwhy\n<channel|>so<turn|>"),
        ("olmo3_think", "why</think>so<eos>"),
        ("deepseekv3_v2", f"<think>why</think>so{DEEPSEEK_EOS}"),
        ("mistral_large_4", "[THINK]why[/THINK]so<eos>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>why<|end|><|start|>assistant"
            "<|channel|>final<|message|>so<|return|>",
        ),
        (
            "inkling",
            "<|content_thinking|>why<|end_message|><|message_model|>"
            "<|content_text|>so<|end_message|><|content_model_end_sampling|>",
        ),
    ],
)
def test_reasoning_takes_the_templates_form(name, expected):
    assert trained(name, answered(reasoning_content="why")) == ([expected], {})


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "why"},
        {"Thinking": "why"},
        {"thought": "why", "reasoning_content": None},
        {"reasoning": "why", "reasoning_content": "why"},
        {"content": "<think>why</think>so"},
        {"content": [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "so"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "why"}]}, "so"]},
        {"content": [{"type": "reasoning", "text": "why"}, "so"]},
    ],
)
def test_every_usual_spelling_is_read(fields):
    expected = ["<think>\nwhy\n</think>\n\nso<|im_end|>"]
    assert trained("qwen3", answered(**fields)) == (expected, {})


def test_reasoning_may_have_a_column():
    record = {"question": "q", "chain": "why", "response": "so"}
    texts, counts = trained("qwen3", record, columns={"reasoning": "chain"})
    assert (texts, counts) == (["<think>\nwhy\n</think>\n\nso<|im_end|>"], {})
    with pytest.raises(InputError, match=r"d.jsonl:1: no column 'chian'"):
        trained("qwen3", record, columns={"reasoning": "chian"})


def test_a_template_may_take_reasoning_only_as_a_part(tokenizer):
    template = (
        "{% for m in messages %}<s>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}"
        "{{ '[T]' + p.thinking + '[/T]' if p.type == 'thinking' else p.text }}"
        "{% endfor %}{% endif %}</s>{% endfor %}{{ '<s>' if add_generation_prompt }}"
    )
    tokenizer = stand_in_tokenizer(template)
    [(_, labels)], _ = encode(tokenizer, answered(reasoning="why"))
    assert trained_text(tokenizer, labels) == "[T]why[/T]so</s>"


def test_reasoning_that_the_template_strips_is_put_back():
    texts, _ = trained("deepseekv3_v2", answered(content="<think>why</think>so"))
    assert texts == [f"<think>why</think>so{DEEPSEEK_EOS}"]


def test_each_turn_is_trained_with_its_own_reasoning():
    texts, _ = trained("qwen3", chat("q", "<think>one</think>a", "r", "<think>two</think>b"))
    assert texts == [
        "<think>\none\n</think>\n\na<|im_end|>",
        "<think>\ntwo\n</think>\n\nb<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("name", "stop"),
    [("nemotron_3_nano", "<|im_end|>"), ("olmo3_think", "<eos>"), ("deepseekv3", DEEPSEEK_EOS)],
)
def test_a_block_that_the_prompt_opens_is_closed_before_the_answer(name, stop):
    assert trained(name, chat("q", "so")) == ([f"</think>so{stop}"], {})


def test_the_next_roles_marker_ends_an_answer():
    texts, _ = trained("glm5_2", chat("q", "a", "r", "b"))
    assert texts == ["</think>a<|user|></think>b<eos>"]


def test_a_template_without_a_place_counts_the_reasoning_and_offers_to_inline_it(caplog):
    record = answered(reasoning_content="why")
    assert trained("llama3", record) == (["so<|eot_id|>"], {("no_place_for_reasoning", ""): 1})
    assert "1 answer trained without the reasoning" in caplog.text
    assert "data.reasoning=inline" in caplog.text
    inline = ["<think>\nwhy\n</think>\n\nso<|eot_id|>"]
    assert trained("llama3", record, reasoning="inline") == (inline, {})
    assert trained("qwen3_thinking_2507", record, reasoning="drop")[0] == [
        "\n</think>\n\nso<|im_end|>"
    ]


@pytest.mark.parametrize(
    ("name", "switch", "expected"),
    [
        ("qwen3_5_nothink", "enable_thinking", "why\n</think>\n\nso<|im_end|>"),
        ("deepseekv3_v5", "thinking", f"why</think>so{DEEPSEEK_EOS}"),
        ("laguna_v3", "enable_thinking", "why</think>so</assistant>"),
    ],
)
def test_a_prompt_that_turns_thinking_off_names_its_switch(name, switch, expected, caplog):
    record = answered(reasoning_content="why")
    [text], counts = trained(name, record)
    assert "why" not in text and counts == {("thinking_is_off", switch): 1}
    assert f"data.template_kwargs.{switch}=true" in caplog.text
    assert trained(name, record, template_kwargs={switch: True}) == ([expected], {})
    _, counts = trained(name, answered(content="<think>why</think>so"))
    assert counts == {("reasoning_after_closed_block", switch): 1}


def test_an_answer_that_only_reasons_is_never_trained_as_an_empty_one():
    record = chat("q", "", "r", "so")
    record["messages"][1]["reasoning"] = "why"
    assert trained("llama3", record) == (["so<|eot_id|>"], {("no_place_for_reasoning", ""): 1})
    assert trained("qwen2", record, reasoning="drop") == (["so<|im_end|>"], {})
    assert trained("qwen3", record)[0][0] == "<think>\nwhy\n</think>\n\n<|im_end|>"


def test_an_empty_block_in_the_text_is_not_written_twice():
    record = answered(content="<think></think>so")
    assert trained("qwen3_5_nothink", record) == (["so<|im_end|>"], {})
    assert trained("deepseekv3_v5", record) == ([f"so{DEEPSEEK_EOS}"], {})


@pytest.mark.parametrize(
    ("opener", "content", "closer"),
    [
        ("<|begin_of_thought|>", "m.content", "<|end_of_thought|>"),
        ("<plan>\n", "m.content.split('</plan>')[-1]", "</plan>"),
        ("[REASON]", "m.content", "[/REASON]"),
        ("<|think|>", "m.content.split('<|done_thinking|>')[-1]", "<|done_thinking|>"),
        ("<|think|>\n", "('<|think|><|say|>' if m.role == 'assistant') ~ m.content", "<|say|>"),
    ],
)
def test_a_block_may_have_any_tags(opener, content, closer):
    tokenizer = stand_in_tokenizer(
        f"{{% for m in messages %}}<|turn|>{{{{ {content} }}}}<|stop|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|turn|>{opener}{{% endif %}}"
    )
    records = answered(), answered(thinking="why"), answered(content=f"{opener}why{closer}so")
    examples, stats = encode(tokenizer, *records)
    texts = [trained_text(tokenizer, labels) for _, labels in examples]
    assert texts == [f"{why}{closer}so<|stop|>" for why in ("", "why", "why")]
    assert stats["notes"] == []
