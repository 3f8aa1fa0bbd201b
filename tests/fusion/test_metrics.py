import math

import numpy as np
import pytest

from thirdeye.common.errors import DataError
from thirdeye.fusion.evaluation.alignment import align_depth
from thirdeye.fusion.evaluation.metrics import compute_boundary_f1, compute_depth_metrics, is_dense

ALL_VALID = np.ones((12, 12), bool)


def build_depth(near_region):
    """Return a 12x12 map at 4 m, with `near_region` at 2 m."""
    depth = np.full((12, 12), 4.0)
    depth[near_region] = 2
    return depth


SQUARE = build_depth(np.s_[3:7, 3:7])


def test_depth_metrics_match_manual_calculation():
    assert compute_depth_metrics(np.array([2, 5]), np.array([1, 4])) == pytest.approx(
        {
            "abs_rel": (1 + 1 / 4) / 2,
            "sq_rel": (1 + 1 / 4) / 2,
            "rmse": 1,
            "rmse_log": math.sqrt((math.log(2) ** 2 + math.log(1.25) ** 2) / 2),
            "log10": math.log10(2.5) / 2,
            "silog": 100 * math.log(1.6) / 2,
            "delta1": 0,  # the ratio must be strictly below 1.25
            "delta2": 0.5,
            "delta3": 0.5,
        }
    )


@pytest.mark.parametrize(("near_region", "expected"), [(np.s_[:0], 0), (np.s_[:, 6:], 0.25), (np.s_[3:7, 3:7], 1)])
def test_boundary_f1_averages_over_four_directions(near_region, expected):
    depth = build_depth(near_region)
    assert compute_boundary_f1(depth, depth, ALL_VALID) == pytest.approx(expected)


def test_boundary_f1_has_no_spatial_tolerance():
    # After a shift of one row, the top and bottom edges do not match, and each side matches in 3 of 4 pixels.
    assert compute_boundary_f1(np.roll(SQUARE, 1, 0), SQUARE, ALL_VALID) == pytest.approx(1.5 / 4)


def test_boundary_f1_weights_thresholds_by_ratio():
    predicted = np.where(SQUARE < 4, 4 / 1.1, 4)  # a ratio of 1.1 exceeds the lowest three of the ten thresholds
    assert compute_boundary_f1(predicted, SQUARE, ALL_VALID) == pytest.approx((3.15 + 0.2 / 3) / 11.5)


def test_boundary_f1_ignores_holes():
    target = SQUARE.copy()
    target[9, 9] = 0
    assert compute_boundary_f1(SQUARE, target, target > 0) == pytest.approx(1)


def test_is_dense_accepts_a_hole_and_rejects_scan_lines():
    mask_with_hole = ALL_VALID.copy()
    mask_with_hole[9, 9] = False
    assert is_dense(mask_with_hole)
    assert not is_dense(ALL_VALID & (np.arange(12) % 3 == 0)[:, None])


@pytest.mark.parametrize("seed", range(5))
def test_scale_shift_alignment_matches_polyfit(seed):
    predicted, target = np.random.default_rng(seed).uniform(1, 5, (2, 200))
    mask = np.arange(200) < 150
    expected = np.polyval(np.polyfit(predicted[mask], target[mask], 1), predicted)
    assert align_depth(predicted, target, mask, "scale-shift", "") == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_median_alignment_equalizes_medians(seed):
    predicted, target = np.random.default_rng(seed).uniform(1, 5, (2, 200))
    mask = np.arange(200) < 150
    assert np.median(align_depth(predicted, target, mask, "median", "")[mask]) == pytest.approx(np.median(target[mask]))


@pytest.mark.parametrize(("depth", "alignment"), [(0.0, "disparity"), (math.inf, "scale-shift"), (-1.0, "median")])
def test_alignment_error_names_the_frame(depth, alignment):
    with pytest.raises(DataError, match="frame-7"):
        align_depth(np.full(SQUARE.shape, depth), SQUARE, ALL_VALID, alignment, "frame-7")
