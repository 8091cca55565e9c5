import math
from itertools import product

import numpy as np
import pytest

from finetune.evaluate.statistics import compare_scores, format_score, summarize_scores


def paired(improved, worsened, same):
    return [0] * improved + [1] * (worsened + same), [1] * improved + [0] * worsened + [1] * same


def holds(result, value):
    return result["interval"]["low"] <= value <= result["interval"]["high"]


@pytest.mark.parametrize(("right", "count"), [(0, 60), (81, 263), (20, 20)])
def test_wilsons_bounds_are_where_the_score_test_just_rejects(right, count):
    summary = summarize_scores([1] * right + [0] * (count - right))
    assert (summary["score"], summary["examples"]) == (right / count, count)
    bounds = [bound for bound in summary["interval"].values() if bound != right / count]
    distances = [abs(right / count - p) / math.sqrt(p * (1 - p) / count) for p in bounds]
    assert distances == pytest.approx([1.96] * (2 if 0 < right < count else 1), abs=1e-3)


@pytest.mark.parametrize(
    ("draw", "mean"),
    [
        (lambda rng: rng.choice([0, 0.75, 1], 20, p=[0.05, 0.2, 0.75]), 0.9),
        (lambda rng: rng.normal(-40, 9, 12), -40),
    ],
)
def test_other_intervals_hold_the_true_mean_and_are_not_much_too_wide(draw, mean):
    rng = np.random.default_rng(0)
    summaries = [summarize_scores(draw(rng).tolist()) for _ in range(1000)]
    assert (
        np.mean([holds(summary, mean) for summary in summaries]) >= 0.935
    )  # 1,000 draws err by 0.007
    widths = [s["interval"]["high"] - s["interval"]["low"] for s in summaries]
    assert np.mean(widths) < 1.5 * 2 * 1.96 * np.std([s["score"] for s in summaries])


def test_a_failure_never_raises_a_score():
    assert summarize_scores([1, None]) == summarize_scores([1, 0]) | {"failed": 1}
    assert summarize_scores([-1, -5, None])["score"] == pytest.approx(-11 / 3)
    result = compare_scores([-1, None, None], [None, None, -5])
    assert (result["improved"], result["worsened"]) == (0, 1)


@pytest.mark.parametrize(
    ("counts", "p_value", "outcome"),
    [
        ((5, 0, 95), 2 / 32, "noise"),
        ((6, 0, 94), 2 / 64, "better"),
        ((2, 10, 50), 2 * (1 + 12 + 66) / 4096, "worse"),
        ((700, 700, 0), 1, "noise"),
        ((0, 0, 60), 1, "noise"),
    ],
)
def test_right_and_wrong_get_the_exact_mcnemar_test(counts, p_value, outcome):
    result = compare_scores(*paired(*counts))
    assert (result["p_value"], result["outcome"]) == (pytest.approx(p_value), outcome)
    assert (result["improved"], result["worsened"]) == counts[:2]
    assert result["difference"] == pytest.approx((counts[0] - counts[1]) / sum(counts))
    assert holds(result, 0) == ("noise" in result["text"]) == (outcome == "noise")


def test_other_scores_get_the_permutation_test():
    changes = [0.5, 0.25, -0.125, 1, 0.75, 0.5, 0.25]
    sums = [abs(np.dot(signs, changes)) for signs in product((1, -1), repeat=7)]
    expected = np.mean(np.array(sums) >= sum(changes))
    assert compare_scores([0] * 7, changes)["p_value"] == expected


@pytest.mark.parametrize("count", [40, 600])
def test_pairing_finds_a_small_gain_and_seldom_a_false_one(count):
    rng = np.random.default_rng(0)
    before = rng.uniform(0, 100, count)

    def outcome(gain):
        after = before + rng.normal(gain, 1, count)
        return compare_scores(before.tolist(), after.tolist())["outcome"]

    assert outcome(1) == "better"
    assert [outcome(0) for _ in range(60)].count("noise") >= 53


def test_a_users_score_keeps_its_scale():
    assert format_score(0.3125, "json") == "31.2%"
    assert [format_score(v, "m.py:f") for v in (0.5, -12.5, 2e-5)] == ["0.500", "-12.500", "2e-05"]
