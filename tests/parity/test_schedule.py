from hypothesis import given
from hypothesis import strategies as st

from finetune.parity.schedule import Schedule


def checked_steps(every, steps, check_s):
    """Each step takes a second."""
    schedule, checked = Schedule(every, steps), []
    for step in range(1, steps + 1):
        if schedule.is_due(step, step - 1):
            schedule.checked(step, step - 1, check_s)
            checked.append(step)
    return checked


@given(st.floats(0.01, 8), st.integers(0, 3000))
def test_auto_takes_under_two_percent_of_any_run_of_a_hundred_checks_time(check_s, extra):
    steps = max(round(100 * check_s) + 1, 2) + extra
    checked = checked_steps("auto", steps, check_s)
    assert (checked[0], checked[-1]) == (1, steps)
    assert len(checked) * check_s / (steps + len(checked) * check_s) < 0.02


def test_auto_checks_every_hundred_steps_where_that_is_cheap():
    assert checked_steps("auto", 420, 0.5) == [1, 101, 201, 301, 420]
    assert checked_steps("auto", 1000, 3) == [1, 301, 601, 1000]


def test_a_number_is_obeyed_whatever_it_costs():
    assert checked_steps(4, 10, 1000) == [1, 4, 8, 10]
    assert checked_steps(0, 10, 1) == []
