"""Check that KTO's good and bad examples weigh about the same."""

from finetune.config.schema import Config
from finetune.data.examples import Examples

# The KTO paper advises that the good examples weigh this many times as much as the bad ones.
MIN_RATIO, MAX_RATIO = 1, 4 / 3
TOLERANCE = 1.5  # the factor by which the ratio may leave that range without a warning


def describe_imbalance(examples: Examples, config: Config) -> str | None:
    """Return a warning if the objective is KTO and the weighted labels are one-sided."""
    if config.train.objective != "kto":
        return None
    good = int(examples.desirable.sum())
    bad = len(examples) - good
    if not good or not bad:
        label, missing = ("good", "bad") if good else ("bad", "good")
        return (
            f"data.train: every training example is labelled {label}, and KTO learns from the "
            f"contrast. Add {missing} answers" + (", or set train.objective=sft" if good else "")
        )
    weights = config.preference
    ratio = weights.desirable_weight * good / (weights.undesirable_weight * bad)
    if MIN_RATIO / TOLERANCE <= ratio <= MAX_RATIO * TOLERANCE:
        return None
    target = (MIN_RATIO + MAX_RATIO) / 2
    if ratio < target:
        key, value = "desirable_weight", weights.desirable_weight * target / ratio
    else:
        key, value = "undesirable_weight", weights.undesirable_weight * ratio / target
    rounded = float(f"{value:.2g}")
    return (
        f"data.train: {good:,} good and {bad:,} bad examples weigh {ratio:.3g} to 1, where the KTO "
        f"paper advises 1 to 1.33. Set preference.{key}={rounded:g}"
    )
