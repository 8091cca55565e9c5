import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from finetune.config.schema import DataConfig
from finetune.data.load import load_data
from finetune.utils.errors import InputError
from tests.data.support import chat, encode, jsonl, show, trained_text, write
from tests.support import PYTHIA


def template(turn, prompt, start=""):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return start + loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


HEADED = template("<s>{{ m.role }}\n{{ m.content }}</s>{{ '\n' }}", "<s>assistant\n")
TRIMMING = HEADED.replace("m.content", "m.content | trim")
SPACED = template("{{ m.role }}: {{ m.content }}</s>", "assistant: ", "<s>")
# Only the last message keeps its reasoning.
FORGETFUL = HEADED.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
# The first message moves in front of the last question.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "<s>{{ messages[0].content if loop.revindex < 3 }}{{ m.content }}:"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    "{{ messages[0].content if messages[0].role == 'user' }}"
)
WORDS = st.sampled_from([" ", "\n", "  ", "send", " red", "s", "é", ":", "{0}", "<think>", "12"])
TEXTS = st.lists(WORDS, min_size=1, max_size=5).map("".join).filter(str.strip)


def with_template(tokenizer, source):
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = source
    return tokenizer


def shown(tokenizer, source, record, **config):
    return show(with_template(tokenizer, source), write("d.jsonl", jsonl(record)), **config)


def assert_turns_are_as_at_inference(tokenizer, texts, trimmed=False):
    """Assert that each answer is trained once, with its EOS, after its prompt's exact tokens."""
    record = chat(*texts)
    tokenizer = copy.copy(tokenizer)
    examples = load_data(DataConfig(train=write("d.jsonl", jsonl(record))), tokenizer).train
    spans = []
    for ids, labels in ((e.input_ids.tolist(), e.labels.tolist()) for e in examples):
        trained = [False, *(label != -100 for label in labels), False]
        edges = [index for index in range(len(ids) + 1) if trained[index] != trained[index + 1]]
        spans += [(ids[:start], ids[:end]) for start, end in zip(*[iter(edges)] * 2, strict=True)]
    assert len(spans) == len(texts) // 2
    for turn, (prompt, answered) in enumerate(sorted(spans, key=lambda pair: len(pair[0]))):
        before, answer = record["messages"][: 2 * turn + 1], texts[2 * turn + 1]
        assert prompt == tokenizer.apply_chat_template(before, add_generation_prompt=True).input_ids
        whole = tokenizer.decode(prompt) + (answer.strip() if trimmed else answer)
        assert tokenizer.decode(answered) == whole + tokenizer.eos_token


@pytest.mark.parametrize("source", [None, HEADED, TRIMMING, SPACED], ids=range(4))
@given(texts=st.lists(TEXTS, min_size=2, max_size=6))
def test_every_prompt_is_what_inference_will_see(any_tokenizer, source, texts):
    tokenizer = with_template(any_tokenizer, source)
    assert_turns_are_as_at_inference(tokenizer, texts, trimmed=source == TRIMMING)


@pytest.mark.parametrize("name", [PYTHIA, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_tokenizers_see_their_prompts_too(name):
    tokenizer = AutoTokenizer.from_pretrained(name, clean_up_tokenization_spaces=False)
    for answer in ("Four.", " Four", "\nFour\n", "\n\n    return 4", "4️⃣ 四"):
        assert_turns_are_as_at_inference(tokenizer, ["Two and two?  ", answer] * 3)


def test_a_conversation_is_the_templates_own_tokens(any_tokenizer):
    tokenizer, record = with_template(any_tokenizer, HEADED), chat("send", "red", "two", "more")
    [(ids, labels)], _ = encode(tokenizer, record)
    assert ids == tokenizer.apply_chat_template(record["messages"]).input_ids
    assert trained_text(tokenizer, labels) == "red</s>more</s>"


def test_the_plain_template_has_one_bos_if_the_tokenizer_gives_one(tokenizer, sentencepiece):
    for tested, count in ((tokenizer, 0), (sentencepiece, 1)):
        [(ids, _)], _ = encode(tested, chat("q", "a", "r", "b"))
        assert (ids.count(1), ids[0] == 1) == (count, count)


def test_an_answer_that_a_later_turn_rewrites_is_trained_as_it_was_generated(tokenizer):
    assert shown(tokenizer, FORGETFUL, chat("a", "hm|a", "a", "so|b")) == [
        "<s>user\na</s>\n<s>assistant\n[hm|a</s>]",
        "<s>user\na</s>\n<s>assistant\na</s>\n<s>user\na</s>\n<s>assistant\n[so|b</s>]\n",
    ]


def test_a_turn_whose_prompt_is_rewritten_gets_an_example_of_its_own(tokenizer):
    record = chat("q", "a", "r", "b", system="S")
    assert shown(tokenizer, MOVING, record) == ["<s>Sq:[a</s>]", "<s>q:a</s><s>Sr:[b</s>]"]
    assert encode(with_template(tokenizer, MOVING), record)[1]["turns_apart"] == 1


@pytest.mark.parametrize("answer", ["(hm) a", "hm) a"])
def test_a_prompt_that_opens_the_answer_is_kept_as_it_is(tokenizer, answer):
    source = template("<s>{{ m.content.split(')')[-1] }}</s>", "<s>(")
    assert shown(tokenizer, source, chat("q", answer)) == ["<s>q</s><s>([hm) a</s>]"]


def test_a_template_without_an_end_token_still_teaches_to_stop(tokenizer):
    source = template("{{ m.role }}\n{{ m.content }}\n", "assistant\n")
    assert shown(tokenizer, source, chat("q", "a", "r", "b")) == [
        "user\nq\nassistant\n[a</s>]",
        "user\nq\nassistant\na\nuser\nr\nassistant\n[b</s>]",
    ]


def test_an_end_token_that_only_the_last_turn_has_never_takes_in_a_question(tokenizer):
    source = template("{{ m.content }}:", "") + "{{ '</s>' if not add_generation_prompt }}"
    assert shown(tokenizer, source, chat("q", "a", "r", "b")) == ["q:[a:</s>]", "q:a:r:[b:</s>]"]


def test_an_end_token_in_removed_reasoning_never_takes_in_a_question(tokenizer):
    first, second = shown(tokenizer, FORGETFUL, chat("q", "</s>|a", "r", "b"))
    assert first.endswith("assistant\n[</s>|a</s>]")
    assert second.endswith("assistant\na</s>\n<s>user\nr</s>\n<s>assistant\n[b</s>]\n")


def test_a_tool_call_may_end_with_a_token_of_its_own(tokenizer):
    turn = (
        "{{ m.content }}{{ m.tool_calls[0].function.name + '<wait>' if m.tool_calls else '</s>' }}"
    )
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["<wait>"], special_tokens=True)
    record = chat("q", "", "r", "b")
    record["messages"][1]["tool_calls"] = [{"name": "f"}]
    assert shown(tokenizer, template(turn, ""), record) == ["q</s>[f<wait>]r</s>[b</s>]"]


def test_what_a_template_would_leave_out_is_refused(tokenizer):
    record = chat("q", "")
    record["messages"][1]["tool_calls"] = [{"name": "f"}]
    with pytest.raises(InputError, match=r"d.jsonl:1: .*no place for tool calls.*=plain"):
        shown(tokenizer, HEADED, record)
    assert "### Call:" in shown(tokenizer, HEADED, record, chat_template="plain")[0]
    no_system = HEADED.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(InputError, match="no place for system messages"):
        shown(tokenizer, no_system, chat("q", "a", system="s"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('too long') if messages[2] }}" + HEADED, "d.jsonl:1: .*too long"),
        ("{% for %}", "data.chat_template: .*Expected an expression"),
        ("{{ messages.__class__.__mro__ }}", "data.chat_template: .*unsafe"),
        ("hello", "data.chat_template: the template leaves answers out"),
    ],
)
def test_a_template_that_fails_is_named(tokenizer, source, message):
    with pytest.raises(InputError, match=message):
        encode(tokenizer, chat("q", "a", "r", "b"), chat_template=write("t.jinja", source))


def test_a_named_template_must_be_used(tokenizer):
    with pytest.raises(InputError, match=r"data.chat_template: no source is a chat"):
        encode(tokenizer, {"prompt": "q", "completion": "a"}, chat_template="plain")
    with pytest.raises(InputError, match=r"data.template_kwargs: no source is a chat"):
        encode(tokenizer, {"prompt": "q", "completion": "a"}, template_kwargs={"a": 1})
    with pytest.raises(InputError, match=r"data.chat_template: vicuna: cannot read it.*chatml"):
        encode(tokenizer, chat("q", "a"), chat_template="vicuna")


def test_a_prompt_that_depends_on_a_message_is_never_taken_from_another_conversation(tokenizer):
    source = (
        HEADED + "{{ '(brief)' if add_generation_prompt and '/brief' in messages[-1].content }}"
    )
    records = write("d.jsonl", jsonl(chat("q", "a"), chat("q /brief", "a")))
    plain, brief = show(with_template(tokenizer, source), records)
    assert plain == "<s>user\nq</s>\n<s>assistant\n[a</s>]\n"
    assert brief == "<s>user\nq /brief</s>\n<s>assistant\n(brief)[a</s>]"


def test_a_system_message_or_a_call_that_a_template_drops_only_in_some_places_is_refused(tokenizer):
    record = chat("q", "a", "r", "b")
    record["messages"].insert(2, {"role": "system", "content": "s"})
    first_only = HEADED.replace("m.content", "m.content if m.role != 'system' or loop.first")
    with pytest.raises(InputError, match="no place for a later system message"):
        shown(tokenizer, first_only, record)
    record = chat("q", "")
    record["messages"][1]["tool_calls"] = [{"name": "f"}, {"name": "g"}]
    one_call = HEADED.replace("m.content", "m.tool_calls[0] if m.tool_calls else m.content")
    with pytest.raises(InputError, match="no place for several tool calls in one message"):
        shown(tokenizer, one_call, record)
