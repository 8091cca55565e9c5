import copy

import pytest
from tokenizers.processors import TemplateProcessing

from tests.data.support import train_sentencepiece


@pytest.fixture(scope="session")
def sentencepiece():
    return train_sentencepiece()


@pytest.fixture(scope="session", params=["tokenizer", "sentencepiece"])
def any_tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def adds_bos_and_eos(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 0)]
    )
    return tokenizer
