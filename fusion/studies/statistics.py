"""Paired t-tests, and corrections for multiple comparisons."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import ttest_rel

SIGNIFICANCE_LEVEL = 0.05


class PairedTestResult(NamedTuple):
    """The result of a paired t-test. The field names are `--json` keys.

    Attributes:
        difference: The mean of the sample minus the reference.
        t: The t statistic.
        n: The number of pairs.
        p: The two-tailed p-value.
        cohens_d: `difference` in standard deviations of the paired differences.
    """

    difference: float
    t: float
    n: int
    p: float
    cohens_d: float


def run_paired_t_test(sample: np.ndarray, reference: np.ndarray) -> PairedTestResult:
    """Test `sample` against `reference`, both (N,). Differences with zero variance give t = 0 and p = 1."""
    differences, pair_count = sample - reference, len(sample)
    mean_difference = float(differences.mean())
    if pair_count < 2 or not differences.std():
        return PairedTestResult(mean_difference, t=0.0, n=pair_count, p=1.0, cohens_d=0.0)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # raised for nearly constant differences
        t_statistic, p_value = map(float, ttest_rel(sample, reference))
    return PairedTestResult(mean_difference, t_statistic, pair_count, p_value, t_statistic / math.sqrt(pair_count))


def apply_bonferroni_correction(p_values: Sequence[float]) -> list[float]:
    """Return the Bonferroni-adjusted `p_values`."""
    return [min(p_value * len(p_values), 1) for p_value in p_values]


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return the Holm-adjusted `p_values`, which control the family-wise error rate with more power than Bonferroni."""
    order = np.argsort(p_values)
    multipliers = np.arange(len(p_values), 0, -1)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * multipliers).clip(max=1)
    return adjusted[order.argsort()].tolist()
