import pytest

from finetune.memory.plan import Footprint, Plan, candidate_plans
from finetune.memory.settings import VARIABLES, request_expandable_segments
from tests.support import make_config

GIB = 2**30
PYTHIA_1_4B = Footprint(18 * 1_414_647_808, 24, 2048, 2048, True)


def plans(gib, rows=32, **keys):
    config = make_config({"model.name": "m", "data.train": "d"} | keys)
    return candidate_plans(config, rows, PYTHIA_1_4B, gib and gib * GIB)


@pytest.mark.parametrize(
    ("gib", "best"),
    [(78, Plan(8, False)), (40, Plan(3, False)), (28, Plan(2, True)), (16, Plan(1, True))],
)
def test_less_memory_means_fewer_rows_and_then_checkpointing(gib, best):
    assert plans(gib)[0] == best


@pytest.mark.parametrize(("width", "rows"), [(128, 32), (1024, 16), (2048, 8), (4096, 8)])
def test_a_narrow_model_takes_more_rows_at_once(width, rows):
    config = make_config({"model.name": "m", "data.train": "d"})
    footprint = Footprint(18 * 10**7, 6, width, 2048, True)
    assert candidate_plans(config, 64, footprint, 78 * GIB)[0] == Plan(rows, False)


def test_a_step_is_split_evenly():
    assert [plan.micro_batch_size for plan in plans(78, 10) if not plan.checkpointing] == [5, 2, 1]


def test_what_the_user_named_is_never_changed():
    assert plans(16, **{"train.micro_batch_size": 16, "memory.checkpointing": False}) == [
        Plan(16, False)
    ]
    assert plans(None, **{"train.micro_batch_size": 3}) == [Plan(3, False)]


@pytest.mark.parametrize("variable", VARIABLES)
def test_the_users_allocator_setting_wins(variable, monkeypatch):
    environment = {variable: "max_split_size_mb:64"}
    monkeypatch.setattr("os.environ", environment)
    assert not request_expandable_segments()
    assert environment == {variable: "max_split_size_mb:64"}
    environment.clear()
    assert request_expandable_segments()
    assert list(environment.values()) == ["expandable_segments:True"]
