"""Sparse depth fusion on a scene that is known exactly: a box in front of a wall."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from thirdeye.common.geometry.calibration import Calibration
from thirdeye.common.geometry.undistortion import get_undistortion
from thirdeye.fusion.sparse_depth import gaussian_process, neighbors
from thirdeye.fusion.sparse_depth.fuser import SparseDepthFuser
from thirdeye.fusion.sparse_depth.guides import DepthEstimate
from thirdeye.fusion.sparse_depth.network import SparseDepthNetwork, upsample_jointly
from thirdeye.fusion.sparse_depth.points import SparseDepth, convert_to_points

SIZE = 72, 96
ROWS, COLUMNS = np.indices(SIZE)
BOX_MASK = (abs(ROWS - 40) < 18) & (abs(COLUMNS - 40) < 20)
TRUE_DEPTH = np.where(BOX_MASK, 2, 4 + COLUMNS / 96).astype(np.float32)
PREDICTED_DEPTH = TRUE_DEPTH * np.where(BOX_MASK, 1.15, 0.92).astype(np.float32)
NO_SKY = np.zeros(SIZE, bool)


@pytest.fixture(scope="module")
def network():
    return SparseDepthNetwork.load()


def build_estimate(depth=PREDICTED_DEPTH, sky_mask=NO_SKY):
    image = torch.from_numpy(np.where(BOX_MASK, 0.8, 0.3)).float().expand(1, 3, -1, -1)
    return DepthEstimate.from_arrays(np.log(depth), np.full(SIZE, 0.1, np.float32), sky_mask, {"image": image})


@pytest.fixture
def fuse(network):
    def fuse_map(measured, depth=PREDICTED_DEPTH, sky_mask=NO_SKY, **options):
        fuser = SparseDepthFuser(network, SIZE, SIZE, **options)
        return fuser.fuse(build_estimate(depth, sky_mask), convert_to_points(measured, SIZE))

    return fuse_map


def sample_depth(count, mask=~NO_SKY, depth=TRUE_DEPTH):
    measured = np.zeros(SIZE, np.float32)
    indices = np.random.default_rng(count).permutation(np.flatnonzero(mask))[:count]
    measured.flat[indices] = depth.flat[indices]
    return measured


def compute_errors(log_depth):
    return np.abs(log_depth - np.log(TRUE_DEPTH))


def test_error_falls_with_point_count(fuse):
    errors = [compute_errors(fuse(sample_depth(count)).log_depth).mean() for count in (10, 100)]
    assert errors[1] < 0.01 and errors[1] < errors[0] < compute_errors(np.log(PREDICTED_DEPTH)).mean() / 2


def test_points_correct_only_their_surface(fuse):
    """The box and the wall need opposite corrections, and most points are on the box."""
    log_depth = fuse(sample_depth(60, BOX_MASK) + sample_depth(12, ~BOX_MASK)).log_depth
    errors = compute_errors(log_depth)
    assert errors[BOX_MASK].max() < 0.03
    assert errors[25:55, 60:63].mean() < 0.03  # the wall beside the box's right edge


@pytest.mark.parametrize("count", [40, 400])
def test_outliers_are_ignored(fuse, count):
    measured = sample_depth(count)
    measured.flat[np.flatnonzero(measured)[::20]] *= np.resize([3, 0.4], count // 20)
    errors = compute_errors(fuse(measured).log_depth)
    assert errors.mean() < 0.02 and np.percentile(errors, 99) < 0.1


def test_noise_is_averaged(fuse):
    noise = np.random.default_rng(0).normal(1, 0.02, SIZE).astype(np.float32)
    assert compute_errors(fuse(sample_depth(400) * noise).log_depth).mean() < 0.014  # a point's is 0.016


def test_large_std_leaves_prediction(fuse):
    measured = 2 * sample_depth(50)
    log_depth = fuse(SparseDepth(measured, std=1000)).log_depth
    assert log_depth == pytest.approx(np.log(PREDICTED_DEPTH), abs=0.01)


def test_uncertainty_shrinks_near_points(fuse):
    error = fuse(sample_depth(30, COLUMNS > 75)).relative_error
    assert 2 * error[:, 80:].mean() < error[:, :16].mean()


@pytest.mark.parametrize("factor", [0.001, 0.3, 4])
def test_wrong_scale_is_corrected(fuse, factor):
    assert compute_errors(fuse(sample_depth(50), factor * PREDICTED_DEPTH).log_depth).mean() < 0.03


def test_one_point_scales_relative_depth(fuse):
    log_depth = fuse(sample_depth(1), TRUE_DEPTH / 1.5, is_metric=False).log_depth
    assert compute_errors(log_depth).max() < 0.01


def test_sky_keeps_its_depth(fuse):
    sky_mask = ROWS < 15
    measured = sample_depth(100, ~sky_mask)
    measured[2, 50] = 3  # a wire
    fused = fuse(measured, np.where(sky_mask, np.float32(800), PREDICTED_DEPTH), sky_mask)
    assert np.exp(fused.log_depth[:12, :44]) == pytest.approx(800, rel=1e-3)
    assert fused.sky[:15, :44].all() and not fused.sky[15:].any()
    assert compute_errors(fused.log_depth)[18:].mean() < 0.01


def test_dense_map_keeps_measurements_and_fills_holes(fuse, monkeypatch):
    monkeypatch.setattr("thirdeye.fusion.sparse_depth.fuser.MAX_POINT_COUNT", 1000)
    measured, sky_mask = TRUE_DEPTH.copy(), ROWS < 5
    measured[30:50, 50:70], measured[:, 85], measured[10, 10] = np.nan, 1, 30  # a hole, a pole and an outlier
    fused = fuse(measured, sky_mask=sky_mask)
    depth, kept_mask = np.exp(fused.log_depth), measured < 30
    kept_mask[[0, -1], 85] = False  # each end of the pole has only one neighbor on it
    assert depth[kept_mask] == pytest.approx(measured[kept_mask], rel=1e-4)
    assert depth[~(measured < 30)] == pytest.approx(TRUE_DEPTH[~(measured < 30)], rel=0.05)
    assert not fused.sky[1:, 85].any()


def test_dense_noise_is_reported(fuse):
    noise = np.random.default_rng(0).normal(1, 0.02, SIZE).astype(np.float32)
    fused = fuse(TRUE_DEPTH * noise)
    error = compute_errors(fused.log_depth).mean()
    assert error < 0.016 and 0.5 < fused.relative_error.mean() / error < 2


def test_point_order_does_not_matter(fuse):
    points = convert_to_points(sample_depth(600), SIZE)[:, :3]
    assert fuse(points[::-1]).log_depth == pytest.approx(fuse(points).log_depth, abs=2e-3)


def test_duplicate_points_are_accepted(fuse):
    log_depth = fuse(np.tile([40, 40, 2.0], (600, 1))).log_depth
    assert np.isfinite(log_depth).all() and compute_errors(log_depth)[40, 40] < 0.05


def test_padding_is_ignored(network):
    fuser, points = SparseDepthFuser(network, SIZE, SIZE), torch.from_numpy(convert_to_points(sample_depth(5), SIZE))
    padding = torch.tensor([[0, 0, 0, 0], [5, 5, torch.nan, 0], [torch.nan, 5, 1, 0], [-3, 5, 1, 0], [5, 5, -1, 0]])
    padded = fuser(build_estimate(), torch.cat([padding, points]))
    torch.testing.assert_close(padded.log_depth, fuser(build_estimate(), points).log_depth, atol=1e-4, rtol=0)
    empty = fuser(build_estimate(), padding)
    assert empty.log_depth.exp().numpy() == pytest.approx(PREDICTED_DEPTH, rel=1e-5)
    assert empty.relative_error.numpy() == pytest.approx(0.1)


def test_traceable_path_matches(fuse, monkeypatch):
    expected = fuse(measured := sample_depth(600))
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    actual = fuse(measured)
    assert actual.log_depth == pytest.approx(expected.log_depth, abs=1e-3)
    assert actual.relative_error == pytest.approx(expected.relative_error, rel=0.05)


def test_iteration_inverts_ill_conditioned_matrix():
    matrix = torch.ones(128, 128) + gaussian_process.JITTER * torch.eye(128)
    actual = gaussian_process.invert_by_iteration(matrix)
    torch.testing.assert_close(actual, torch.linalg.inv(matrix.double()).float(), atol=5, rtol=0)  # of 992


def test_neighbors_are_nearest_points():
    pixels = torch.rand(50, 2, generator=torch.Generator().manual_seed(0)) * 20
    centers = [(x + 1.5, y + 1.5) for y in range(0, 18, 4) for x in range(0, 21, 4)]
    expected = cdist(centers, pixels).argsort(1)[:, : neighbors.NEIGHBOR_COUNT]
    assert np.array_equal(neighbors.find_neighbors(pixels, (18, 21)).indices.T, expected)


@pytest.mark.parametrize("size", [(8, 12), (9, 7), (1, 1)])
def test_cells_round_trip(size):
    maps = torch.arange(2.0 * size[0] * size[1]).reshape(2, *size)
    assert torch.equal(neighbors.merge_cells(neighbors.split_into_cells(maps), size), maps)


def test_upsampling_stops_at_depth_edge():
    log_depth = torch.tensor([[0.0] * 3 + [1.0] * 5])
    values = upsample_jointly(torch.tensor([[[10.0, 20.0]]]), torch.tensor([[0.0, 1.0]]), log_depth)
    assert values[0, 0].tolist() == pytest.approx([10] * 3 + [20] * 5, abs=0.1)


def test_points_are_in_distorted_pixels(fuse):
    """The prediction is exact in the pinhole image, so exact points must leave its distorted version unchanged."""
    calibration = Calibration(intrinsics=(75, 75, 50, 33), distortion=(-0.18, 0, 0, 0), size=SIZE)
    pinhole_depth = np.exp(ROWS / 30 + COLUMNS / 50).astype(np.float32)
    expected = get_undistortion(calibration, SIZE).distort_map(np.log(pinhole_depth))
    assert np.abs(expected - np.log(pinhole_depth)).max() > 0.1
    fused = fuse(sample_depth(5, depth=np.exp(expected)), pinhole_depth, calibration=calibration)
    assert np.nanpercentile(np.abs(fused.log_depth - expected), 95) < 0.01
