"""Rectification, matching, masks and the diagnosis of misaligned pairs."""

import cv2
import numpy as np
import pytest

from thirdeye.common.errors import DataError
from thirdeye.common.geometry.stereo_rig import StereoRig
from thirdeye.pipeline.labels.stereo.alignment import diagnose_misalignment, diagnose_rectified_pair, match_features
from thirdeye.pipeline.labels.stereo.masks import find_sky
from thirdeye.pipeline.labels.stereo.matcher import compute_disparity
from thirdeye.pipeline.labels.stereo.rectification import Rectification

from .stereo_scenes import BASELINE, RECTIFIED_RIG, SIZE, make_raw_rig, render_pair

EVERY_PIXEL = np.ones(SIZE, bool)


def compute_depth(left, right, rig=RECTIFIED_RIG):
    rectification = Rectification(rig)
    images = rectification.rectify_image(left, 0), rectification.rectify_image(right, 1)
    return rectification.convert_to_depth(compute_disparity(*images, *rectification.valid_masks).value)


def diagnose(pairs, rig=RECTIFIED_RIG):
    diagnosis = diagnose_misalignment([match_features(*pair[:2]) for pair in pairs], Rectification(rig))
    return diagnosis and diagnosis.cause


@pytest.mark.parametrize(
    "rig",
    [
        RECTIFIED_RIG,
        make_raw_rig(),
        make_raw_rig(fisheye=True),
        make_raw_rig(translation=(0, -BASELINE, 0)),
        make_raw_rig(translation=(BASELINE, 0, 0.06)),
    ],
    ids=["rectified", "distorted", "fisheye", "vertical", "second camera on the left"],
)
def test_depth_is_on_the_left_cameras_pixels(rig):
    left, right, expected = render_pair(rig)
    depth = compute_depth(left, right, rig)
    errors = np.abs(depth / expected - 1)[depth > 0]
    assert (depth > 0).mean() > 0.55 and np.median(errors) < 0.015 and (errors < 0.05).mean() > 0.95
    assert diagnose([(left, right)], rig) is None


def test_rectified_points_share_a_row():
    points = np.random.default_rng(0).uniform((-1, -1, 3), (1, 1, 9), (50, 3))
    rectification = Rectification(rig := make_raw_rig())
    left = rectification.rectify_points(rig.left.project(points), 0)
    right = rectification.rectify_points(rig.right.project(points @ rig.rotation_matrix.T + rig.translation), 1)
    np.testing.assert_allclose(left[:, 1], right[:, 1], atol=0.01)
    assert (left[:, 0] > right[:, 0]).all()


def test_cameras_behind_each_other_are_rejected():
    with pytest.raises(DataError, match="side by side"):
        Rectification(make_raw_rig(translation=(0.01, 0, -0.3)))


@pytest.mark.parametrize(("shift", "is_labelled"), [(2, False), (8, True)])
def test_small_disparities_are_masked(shift, is_labelled):
    left, *_ = render_pair()
    disparity = compute_disparity(left, np.roll(left, -shift, 1), EVERY_PIXEL, EVERY_PIXEL).value[:, 30:-30]
    np.testing.assert_allclose(disparity, shift * is_labelled, atol=0.2)


def test_textureless_region_is_masked():
    left, *_ = render_pair()
    left[30:90, 50:110] = 90
    disparity = compute_disparity(left, np.roll(left, -8, 1), EVERY_PIXEL, EVERY_PIXEL).value
    assert not disparity[40:80, 60:100].any() and disparity[:15, 30:130].all()


def test_variance_grows_with_distance():
    disparity = compute_disparity(*render_pair()[:2], EVERY_PIXEL, EVERY_PIXEL)
    on_card, on_wall = (np.median(disparity.log_variance[box]) for box in (np.s_[60:85, 95:125], np.s_[5:30, 30:60]))
    assert on_wall - on_card == pytest.approx(2 * np.log(3.5 / 1.6), abs=0.4)


def test_sky_is_found_on_both_sides_of_a_wire():
    image, *_ = render_pair()
    image[:50], image[20, 60:] = 230, 40
    image[20:50, 60], image[80:110, 20:80] = 40, 230
    is_sky = find_sky(image)
    assert is_sky[:18].all() and is_sky[25:45, 70:].all() and not is_sky[53:].any()


@pytest.mark.parametrize("rig", [RECTIFIED_RIG, make_raw_rig()], ids=["rectified", "raw"])
def test_swapped_cameras_are_diagnosed(rig):
    left, right, _ = render_pair(rig)
    assert diagnose([(right, left)], rig) == "swapped"


def test_motion_between_exposures_is_diagnosed():
    pairs = [render_pair(seed=seed, motion=(0, rise, 0.1)) for seed, rise in enumerate([0.05, -0.04, 0])]
    assert diagnose(pairs) == "unsynchronised"


def test_wrong_rotation_is_diagnosed():
    rig = make_raw_rig()
    pairs = [render_pair(rig, seed) for seed in range(2)]
    assert diagnose(pairs, StereoRig(left=rig.left, right=rig.right, translation=rig.translation)) == "calibration"


def test_raw_calibration_of_rectified_pairs_is_diagnosed():
    assert diagnose([render_pair()], make_raw_rig()) == "rectified"


def test_copied_and_unrelated_images_are_diagnosed():
    first, second = (cv2.resize(render_pair(seed=seed)[0], None, fx=2, fy=2) for seed in range(2))
    assert diagnose([(first, first)]) == "identical" and diagnose([(first, second)]) == "unrelated"


def test_single_bad_pair_is_diagnosed():
    left, right, _ = render_pair()
    assert diagnose_rectified_pair(left, right) is None
    assert diagnose_rectified_pair(right, left).cause == "swapped"
    assert diagnose_rectified_pair(*render_pair(motion=(0, 0.06, 0))[:2]).cause == "unsynchronised"
