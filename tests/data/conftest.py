import pytest

from tests.data.support import train_sentencepiece


@pytest.fixture(scope="session")
def sentencepiece():
    return train_sentencepiece()


@pytest.fixture(scope="session", params=["tokenizer", "sentencepiece"])
def any_tokenizer(request):
    return request.getfixturevalue(request.param)
