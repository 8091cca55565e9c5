import pytest

from finetune.utils.process import ALLOCATOR_VARIABLES, request_expandable_segments


@pytest.mark.parametrize("variable", ALLOCATOR_VARIABLES)
def test_the_users_allocator_setting_wins(variable, monkeypatch):
    environment = {variable: "max_split_size_mb:64"}
    monkeypatch.setattr("os.environ", environment)
    assert not request_expandable_segments()
    assert environment == {variable: "max_split_size_mb:64"}
    environment.clear()
    assert request_expandable_segments()
    assert list(environment.values()) == ["expandable_segments:True"]
