"""A score over several seeds: its mean and interval, and whether it differs from another by more than the noise."""

import math
import statistics
from collections.abc import Sequence

CONFIDENCE = 0.95


def half_width(values: Sequence[float]) -> float | None:
    """Half the width of Student's confidence interval around the mean. One value has none."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2)) * statistics.stdev(values) / math.sqrt(len(values))


def with_interval(values: Sequence[float], digits: str = ".4f") -> str:
    width = half_width(values)
    return f"{statistics.fmean(values):{digits}}" + ("" if width is None else f" ± {width:{digits}}")


def p_value(one: Sequence[float], other: Sequence[float]) -> float | None:
    """The p-value of Welch's test. A single value borrows the other side's variance, and two give None."""
    if not (variances := [statistics.variance(values) for values in (one, other) if len(values) > 1]):
        return None
    from scipy.special import stdtr

    first, second = variances[0] / len(one), variances[-1] / len(other)
    difference = abs(statistics.fmean(one) - statistics.fmean(other))
    if not first + second:
        return float(not difference)
    freedom: float = len(one) + len(other) - 2
    if len(variances) == 2:
        freedom = (first + second) ** 2 / (first**2 / (len(one) - 1) + second**2 / (len(other) - 1))
    return float(2 * stdtr(freedom, -difference / math.sqrt(first + second)))


def is_noise(p: float | None) -> bool | None:
    return None if p is None else p > 1 - CONFIDENCE


def verdict(p: float | None) -> str:
    """In words, whether a score that trails the best does so by more than the noise."""
    if p is None:
        return "unknown: one seed each"
    return f"{'within the noise' if is_noise(p) else 'worse'} (p = {p:.2g})"
