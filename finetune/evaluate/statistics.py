"""Mean scores with 95% intervals, and a paired test of two models. This imports no torch.

A score of None is an example on which the user's function failed. Such functions mostly fail on
malformed answers, so leaving these out would reward a model for them. Each counts as 0 instead, or
as the lowest score if any is negative.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune.config.schema import METRICS
from finetune.evaluate.scored import ScoredAnswer

ALPHA = 0.05
Z = NormalDist().inv_cdf(1 - ALPHA / 2)
SIGN_FLIPS = 2**14  # the permutation test enumerates this many at most, or else draws them
MAX_FLIPPED = 500  # With more differences than this, the test uses the normal approximation.

Scores = Sequence[float | None]
Values = NDArray[np.float64]


def summarize_scores(scores: Scores) -> dict[str, Any]:
    """Return the mean `score`, its `interval`, and the counts of `examples` and `failed` ones.

    The interval is Wilson's for scores of 0 and 1. For others it is Student's, with one extra
    observation at each end of the scale, which keeps it honest for few or skewed scores.
    """
    [values] = count_failures_as_worst(scores)
    mean = float(values.mean())
    if _is_binary(values):
        low, high = _wilson_interval(mean, len(values))
    elif _is_share(values):
        low, high = np.clip(_padded_interval(values, 0, 1), 0, 1)
    else:
        low, high = _padded_interval(values, values.min(), values.max())
    return {
        "score": mean,
        "interval": {"low": min(float(low), mean), "high": max(float(high), mean)},
        "examples": len(values),
        "failed": sum(score is None for score in scores),
    }


def summarize_answers(answers: Sequence[ScoredAnswer]) -> dict[str, Any]:
    """Summarize the answers' scores, and count the answers that never stopped."""
    unfinished = sum(not answer["finished"] for answer in answers)
    return summarize_scores([answer["score"] for answer in answers]) | {"unfinished": unfinished}


def compare_scores(before: Scores, after: Scores) -> dict[str, Any]:
    """Say whether `after` is `better` or `worse` on the same examples, or differs by `noise`.

    The two-sided test flips the signs of the differences, which for scores of 0 and 1 is the exact
    McNemar test. The interval of the mean difference reaches across 0 only if that is noise.
    """
    if len(before) != len(after):
        raise ValueError(f"{len(before)} scores cannot be paired with {len(after)}")
    old, new = count_failures_as_worst(before, after)
    differences = np.where(np.isclose(new, old, rtol=1e-12, atol=0), 0, new - old)
    difference, p_value = float(differences.mean()), _sign_flip_p_value(differences)
    outcome = "noise" if p_value >= ALPHA else "better" if difference > 0 else "worse"
    are_shares = _is_share(old) and _is_share(new)
    largest = float(np.abs(differences).max()) or float(are_shares)
    low, high = _padded_interval(differences, -largest, largest)
    if are_shares:
        low, high = max(low, -1.0), min(high, 1.0)
    if outcome != "noise":  # The test is exact, while the padded interval errs on the wide side.
        low, high = (max(low, 0.0), high) if difference > 0 else (low, min(high, 0.0))
    covered = [difference, 0.0] if outcome == "noise" else [difference]
    improved, worsened = int((differences > 0).sum()), int((differences < 0).sum())
    return {
        "outcome": outcome,
        "difference": difference,
        "interval": {"low": min(low, *covered), "high": max(high, *covered)},
        "p_value": p_value,
        "improved": improved,
        "worsened": worsened,
        "text": _verdict(outcome, improved, worsened, len(differences), p_value),
    }


def format_score(value: float, metric: str) -> str:
    """Show a built-in metric's score as a percentage, and a user's on its own scale."""
    if metric in METRICS:
        return f"{value:.1%}"
    return f"{value:.3f}" if 0.01 <= abs(value) < 1000 or not value else f"{value:.4g}"


def count_failures_as_worst(*score_lists: Scores) -> list[Values]:
    """Return each list as an array, with one stand-in for the None scores of all of them."""
    if not all(score_lists):
        raise ValueError("there are no scores")
    worst = min([0.0, *(score for scores in score_lists for score in scores if score is not None)])
    return [np.array([worst if s is None else s for s in scores], float) for scores in score_lists]


def _is_binary(values: Values) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _is_share(values: Values) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _wilson_interval(share: float, count: int) -> tuple[float, float]:
    centre = (share * count + Z**2 / 2) / (count + Z**2)
    margin = Z * math.sqrt(share * (1 - share) * count + Z**2 / 4) / (count + Z**2)
    return centre - margin if share > 0 else 0.0, centre + margin if share < 1 else 1.0


def _padded_interval(values: Values, lowest: float, highest: float) -> tuple[float, float]:
    """Return Student's interval for the mean of `values` and the two extra observations."""
    padded = np.append(values, [lowest, highest])
    margin = _t_quantile(len(padded) - 1) * padded.std(ddof=1) / math.sqrt(len(padded))
    return float(padded.mean() - margin), float(padded.mean() + margin)


def _t_quantile(degrees: int) -> float:
    """Approximate Student's critical value by its Cornish-Fisher series, within 1% from 2 up."""
    terms = (
        Z,
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
        (79 * Z**9 + 776 * Z**7 + 1482 * Z**5 - 1920 * Z**3 - 945 * Z) / 92160,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))


def _sign_flip_p_value(differences: Values) -> float:
    """Return how often random signs would give these differences a sum at least as far from 0."""
    changed = differences[differences != 0]
    if not (count := len(changed)):
        return 1.0
    changed = changed / np.abs(changed).max()
    if np.allclose(np.abs(changed), 1):
        return _binomial_p_value(int((changed > 0).sum()), count)
    observed = abs(changed.sum()) - 1e-9
    if count > MAX_FLIPPED:
        return min(1.0, math.erfc(observed / math.sqrt(2 * (changed**2).sum())))
    if is_exact := 2**count <= SIGN_FLIPS:
        flips = np.arange(2**count)[:, None] >> np.arange(count) & 1
    else:
        flips = np.random.default_rng(0).integers(2, size=(SIGN_FLIPS, count), dtype=np.int8)
    extreme = int((np.abs(changed.sum() - 2 * (flips @ changed)) >= observed).sum())
    return extreme / len(flips) if is_exact else (extreme + 1) / (len(flips) + 1)


def _binomial_p_value(heads: int, tosses: int) -> float:
    ways, tail = 1, 0
    for count in range(min(heads, tosses - heads) + 1):
        tail += ways
        ways = ways * (tosses - count) // (count + 1)
    return min(1.0, 2 * tail / 2**tosses)


def format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def _verdict(outcome: str, improved: int, worsened: int, examples: int, p_value: float) -> str:
    if not improved and not worsened:
        return "No example's score changed, so there is no difference beyond noise."
    chance = format_p_value(p_value)
    counts = f"of {examples:,} examples, {improved:,} improved and {worsened:,} got worse"
    if outcome == "noise":
        return f"The difference may be noise: {counts} ({chance})."
    return f"The model got {outcome}, by more than chance explains: {counts} ({chance})."
