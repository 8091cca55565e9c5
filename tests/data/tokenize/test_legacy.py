"""Format-1 tokens can be rebuilt, and equal the current ones wherever they were correct."""

import pytest
from xxhash import xxh3_64_hexdigest

from finetune.config.schema import DataConfig
from finetune.data.load import load_data
from tests.data.chat.conversations import Writer, published, stand_in_tokenizer
from tests.data.support import jsonl, write

# The digests of what the version that wrote format 1 built from `Writer().usual()`.
RECORDED = {
    "deepseekv3": "80fe228ea26fb95c",
    "gemma4_v7": "c3816abf8b3065f8",
    "glm5_2": "beb6770fc03fda5c",
    "inkling": "b9d50dcc81cca812",
    "llama3_1": "1a0598f09cdbff9c",
    "nemotron_3_nano": "2591e6d000448468",
    "olmo3_instruct": "0656541ed2cd0db0",
    "qwen3": "243f5a977d92c5e0",
}


def digest(name, records, legacy):
    config = DataConfig(train=write("d.jsonl", jsonl(*records)), on_error="skip", max_length=2**15)
    data = load_data(config, stand_in_tokenizer(published(name)), legacy=legacy)
    return xxh3_64_hexdigest(data.train.stores[0])


@pytest.mark.parametrize("name", RECORDED)
def test_the_earlier_rules_give_the_earlier_tokens(name):
    assert digest(name, Writer().usual().values(), legacy=True) == RECORDED[name]


@pytest.mark.parametrize(
    "name",
    ["gemma3", "llama3_1", "mistral", "olmo3_instruct", "phi3", "qwen2_5", "qwen3", "qwen3_6"],
)
def test_conversations_that_were_right_have_the_tokens_that_they_had(name):
    writer = Writer()
    records = [writer.usual()[kind] for kind in ("exchange", "turns", "system")]
    if name in ("llama3_1", "olmo3_instruct", "qwen2_5", "qwen3"):
        records += (writer.usual()[kind] for kind in ("call", "last call"))
    for turns in (1, 2, 3) * 3:
        pairs = [(writer.user(messy=True), writer.answer(messy=True)) for _ in range(turns)]
        records.append({"messages": [message for pair in pairs for message in pair]})
    assert digest(name, records, legacy=False) == digest(name, records, legacy=True)
