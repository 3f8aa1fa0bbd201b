"""The paper's experimental conditions and findings, and significance tests of those findings on new results."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..statistics import SIGNIFICANCE_LEVEL, apply_bonferroni_correction, run_paired_t_test
from .metrics import Metrics

STANDARD = "standard"
IDENTICAL = "standard, identical viewing"
SWAPPED = "standard, swapped viewing"
MONOCULAR = "monocular"
SEGMENTATION_ONLY = "segmentation-only"
NO_LATERAL = "no-lateral"
IDENTICAL_TRAINED = "identical-trained, identical viewing"
IDENTICAL_TRAINED_STEREO = "identical-trained, standard viewing"


class Condition(NamedTuple):
    """One experimental condition.

    Attributes:
        variant: The trained network, a key of `VARIANTS`.
        viewing: The test-time assignment of cameras to eyes, a key of `VIEWINGS`.
        paper_metrics: The values that the paper reports, by metric.
    """

    variant: str
    viewing: str
    paper_metrics: dict[str, float]


CONDITIONS = {
    STANDARD: Condition(
        "standard",
        "standard",
        {"rmse": 0.053, "bias": 0.016, "accuracy": 0.988, "hit_rate": 0.79, "false_alarm_rate": 0.003, "d_prime": 4.44},
    ),
    IDENTICAL: Condition("standard", "identical", {"rmse": 0.072, "d_prime": 4.49}),
    SWAPPED: Condition("standard", "swapped", {"rmse": 0.110, "d_prime": 2.98}),
    MONOCULAR: Condition("monocular", "standard", {"d_prime": 3.34}),
    SEGMENTATION_ONLY: Condition("segmentation-only", "standard", {"d_prime": 4.25}),
    NO_LATERAL: Condition("no-lateral", "standard", {"rmse": 0.078}),
    IDENTICAL_TRAINED: Condition("identical-trained", "identical", {"rmse": 0.059, "d_prime": 4.22}),
    IDENTICAL_TRAINED_STEREO: Condition("identical-trained", "standard", {"rmse": 0.063, "d_prime": 4.14}),
}
# The differences that the paper reports as significant: metric -> pairs of (better condition, worse condition).
PAPER_ORDERINGS = {
    "rmse": [
        (STANDARD, IDENTICAL),
        (STANDARD, SWAPPED),
        (IDENTICAL, SWAPPED),
        (STANDARD, IDENTICAL_TRAINED),
        (STANDARD, IDENTICAL_TRAINED_STEREO),
        (IDENTICAL_TRAINED, IDENTICAL_TRAINED_STEREO),
        (STANDARD, NO_LATERAL),
    ],
    "d_prime": [
        (STANDARD, SWAPPED),
        (IDENTICAL, STANDARD),
        (IDENTICAL, MONOCULAR),
        (STANDARD, IDENTICAL_TRAINED),
        (STANDARD, IDENTICAL_TRAINED_STEREO),
        (IDENTICAL_TRAINED, MONOCULAR),
        (SEGMENTATION_ONLY, MONOCULAR),
        (STANDARD, SEGMENTATION_ONLY),
    ],
}


@dataclass
class StudyResult:
    """The result of `thirdeye binocular study`, and the content of study.json.

    Attributes:
        settings: The experiment's settings.
        parameters: The parameter count of the standard variant.
        epochs: The number of trained epochs, by variant.
        pairs: The number of test pairs.
        conditions: The mean metrics by condition, with the paper's values under "paper".
        orderings: One row per significance test.
        report: The path of the HTML report.
    """

    settings: dict[str, object]
    parameters: int
    epochs: dict[str, int]
    pairs: int
    conditions: dict[str, dict[str, object]]
    orderings: list[dict[str, str | float]]
    report: str


def evaluate_orderings(metrics_by_condition: dict[str, Metrics]) -> list[dict[str, str | float]]:
    """Run a paired t-test for each of `PAPER_ORDERINGS`.

    As in the paper, samples are paired by image for RMSE and by class for d'. The Bonferroni correction is applied
    within each metric.

    Args:
        metrics_by_condition: The metrics of every condition in `CONDITIONS`.

    Returns:
        One row per ordering, with the test statistics and a "verdict" of "holds", "reversed" or "unclear".
    """
    rows: list[dict[str, str | float]] = []
    for metric, orderings in PAPER_ORDERINGS.items():
        tests = []
        for ordering in orderings:
            samples = np.stack([getattr(metrics_by_condition[condition], metric) for condition in ordering])
            is_finite = np.isfinite(samples).all(0)
            tests.append(run_paired_t_test(*samples[:, is_finite]))
        p_values = apply_bonferroni_correction([test.p for test in tests])
        is_lower_better = metric == "rmse"
        for (better, worse), test, p_value in zip(orderings, tests, p_values, strict=True):
            if p_value >= SIGNIFICANCE_LEVEL:
                verdict = "unclear"
            else:
                verdict = "holds" if (test.difference < 0) == is_lower_better else "reversed"
            statistics = test._asdict() | {"p": p_value}
            rows.append({"measure": metric, "better": better, "worse": worse, **statistics, "verdict": verdict})
    return rows
