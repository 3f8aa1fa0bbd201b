import math

import numpy as np
import pytest
from scipy import stats

from thirdeye.fusion.evaluation.protocols import EvaluationProtocol
from thirdeye.fusion.evaluation.scores import FrameScore, Score
from thirdeye.fusion.studies.statistics import apply_bonferroni_correction, apply_holm_correction, run_paired_t_test


def build_score(abs_rel_values):
    frames = [FrameScore(None, 1, {"abs_rel": value}) for value in abs_rel_values]
    return Score(EvaluationProtocol("", "", None, "", ""), len(frames), frames)


def test_paired_t_test_matches_manual_calculation():
    # The differences 1, 2, 3 have mean 2 and standard deviation 1. At 2 degrees of freedom, p = 1 - t / sqrt(2 + t²).
    result = run_paired_t_test(np.array([2.0, 6, 5]), np.array([1.0, 4, 2]))
    expected = {"difference": 2, "t": math.sqrt(12), "n": 3, "p": 1 - math.sqrt(12 / 14), "cohens_d": 2}
    assert result._asdict() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_paired_t_test_matches_scipy(seed):
    sample, reference = np.random.default_rng(seed).uniform(1, 5, (2, 200))
    result = run_paired_t_test(sample, reference)
    assert (result.t, result.p) == pytest.approx(tuple(stats.ttest_rel(sample, reference)))


def test_differences_without_variance_are_not_significant():
    assert run_paired_t_test(np.ones(3), np.ones(3)).p == 1
    assert run_paired_t_test(np.ones(1), np.zeros(1)).p == 1


def test_holm_correction_matches_manual_calculation():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_bonferroni_correction_matches_manual_calculation():
    assert apply_bonferroni_correction([0.04, 0.6]) == [0.08, 1]


@pytest.mark.parametrize("seed", range(5))
def test_bootstrap_interval_approximates_t_interval(seed):
    values = np.random.default_rng(seed).uniform(1, 5, 200)
    expected = stats.t.interval(0.95, 199, values.mean(), stats.sem(values))
    assert build_score(values).intervals["abs_rel"] == pytest.approx(expected, abs=0.03)


@pytest.mark.filterwarnings("error")
def test_constant_metric_has_zero_width_interval():
    assert build_score([0.5] * 3).intervals == {"abs_rel": [0.5, 0.5]}


def test_single_frame_has_no_interval():
    assert build_score([0.5]).intervals == {}
