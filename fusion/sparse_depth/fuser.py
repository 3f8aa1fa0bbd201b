"""Sparse depth fusion for one camera: the steps that `predict`, `eval` and `export` share."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Size
from ...common.geometry.undistortion import get_undistortion
from .dense import restore_measurements, thin_points
from .gaussian_process import Measurements
from .guides import (
    LOG_DEPTH,
    LOG_ERROR,
    REFERENCE_ERROR,
    SKY,
    DepthEstimate,
    Guides,
    build_guides,
    resize_maps,
    sample_maps,
)
from .network import SparseDepthNetwork, normalize_points

MAX_COARSE_POINT_COUNT = 2048  # up to this count, the points resolve no more detail than the network does
MAX_FINE_PIXEL_COUNT = 2**19  # of the result for more points, which bounds the time
MAX_POINT_COUNT = 2**15  # more points are thinned to one per cell
MIN_DENSE_FRACTION = 1 / 8  # of the image's pixels. Above it, each pixel's own measurement is restored
MAX_SKY_CORRECTION = math.log(2)  # a sky pixel that measurements move nearer by more than this is a surface


class FusedDepth[T: (np.ndarray, Tensor)](NamedTuple):
    """The result of fusion: (h, w) maps that are aligned with the distorted image.

    Attributes:
        log_depth: Log metres. NaN where a wide lens exceeds the undistorted image's field of view.
        relative_error: The expected absolute error as a fraction of depth.
        sky: Bool, the sky mask without the pixels where a surface was measured.
    """

    log_depth: T
    relative_error: T
    sky: T


def get_max_exported_point_count(image_size: Size) -> int:
    """Return the largest point count for which `SparseDepthFuser.forward` equals `fuse` on images of `image_size`."""
    return min(MAX_POINT_COUNT, int(MIN_DENSE_FRACTION * math.prod(image_size)))


class SparseDepthFuser(nn.Module):
    """Fuses measurements with a run's depth, for the images of one camera.

    Args:
        network: The fusion weights, from `SparseDepthNetwork.load`.
        image_size: The (height, width) of the images, in whose pixels the points are.
        depth_size: The (height, width) of the run's log depth.
        calibration: The camera, if it may have lens distortion.
        is_metric: Whether the run's depth is in metres.
    """

    lens_grid: Tensor | None
    covered: Tensor | None

    def __init__(
        self,
        network: SparseDepthNetwork,
        image_size: Size,
        depth_size: Size,
        calibration: Calibration | None = None,
        is_metric: bool = True,
    ) -> None:
        super().__init__()
        self.network, self.image_size, self.depth_size, self.is_metric = network, image_size, depth_size, is_metric
        lens_grid = covered = None
        if undistortion := get_undistortion(calibration, depth_size):
            device = network.attention.transfer_bias.device
            table = (2 * undistortion.to_lens + 1) / np.array(depth_size[::-1], np.float32) - 1
            lens_grid = torch.from_numpy(table).permute(2, 0, 1)[None].clamp(-1, 1).to(device)
            covered = torch.from_numpy(undistortion.covered)[None, None].float().to(device)
        self.register_buffer("lens_grid", lens_grid)
        self.register_buffer("covered", covered)

    def select_size(self, point_count: int) -> Size:
        """Return the resolution at which `point_count` points are fused."""
        height, width = self.image_size
        scale = min(math.sqrt(MAX_FINE_PIXEL_COUNT / (height * width)), 1)
        fine_size = round(height * scale), round(width * scale)
        if point_count <= MAX_COARSE_POINT_COUNT or math.prod(fine_size) <= math.prod(self.depth_size):
            return self.depth_size
        return fine_size

    def prepare_inputs(self, estimate: DepthEstimate, points: Tensor) -> tuple[Guides, Measurements]:
        """Return the inputs of `network` for `estimate` and `points`, which are as for `forward`."""
        measurements = normalize_points(points, self.image_size)
        if self.covered is not None:
            is_covered = sample_maps(self.covered[0], measurements.positions)[:, 0] > 0.5
            measurements = measurements._replace(valid=measurements.valid * is_covered)
        return build_guides(estimate, self.image_size[1] / self.image_size[0], self.lens_grid), measurements

    def forward(self, estimate: DepthEstimate, points: Tensor, size: Size | None = None) -> FusedDepth[Tensor]:
        """Fuse a fixed number of points. It can be traced for ONNX.

        Args:
            estimate: The run's output for one image.
            points: (N, 4) u, v, metres and standard deviation in metres, with N >= 1. A row is padding if its depth is
                0 or it is outside the image.
            size: The resolution of the result. By default, `select_size(N)`.

        Returns:
            The fused maps. If all rows are padding, they are those of `estimate`.
        """
        size = size or self.select_size(len(points))
        guides, measurements = self.prepare_inputs(estimate, points)
        log_depth, log_error = self.network(guides, measurements, size, self.is_metric)
        unfused = resize_maps(guides.maps[None, : SKY + 1], size)[0]
        sky_mask = unfused[SKY] > 0.5
        sky_shift = (log_depth - unfused[LOG_DEPTH]) * sky_mask
        reference_shift = 0.0 if self.is_metric else sky_shift.sum() / sky_mask.float().sum().clamp(min=1.0)
        sky_mask = sky_mask & (sky_shift > reference_shift - MAX_SKY_CORRECTION)
        is_unfused = sky_mask | (measurements.valid.sum() < 1)
        relative_error = torch.where(is_unfused, REFERENCE_ERROR * unfused[LOG_ERROR].exp(), log_error.exp())
        if self.covered is not None:
            is_covered = resize_maps(self.covered, size)[0, 0] > 0.999
            log_depth, sky_mask = torch.where(is_covered, log_depth, math.nan), sky_mask & is_covered
        return FusedDepth(log_depth, relative_error, sky_mask)

    @torch.inference_mode()
    def fuse(self, estimate: DepthEstimate, points: np.ndarray) -> FusedDepth[np.ndarray]:
        """Fuse `estimate` with any number of `points`, (N, 4) float32 as for `forward`, with N >= 1 and no padding."""
        size, selected_points = self.select_size(len(points)), torch.from_numpy(points)
        if len(points) > MAX_POINT_COUNT:
            selected_points = thin_points(selected_points, self.image_size, size)
        fused = self(estimate, selected_points.to(estimate.log_depth.device), size)
        log_depth, relative_error, sky_mask = (values.contiguous().cpu().numpy() for values in fused)
        if len(points) > MIN_DENSE_FRACTION * math.prod(self.image_size):
            fused_log_depth = cv2.resize(log_depth, self.image_size[::-1])
            log_depth, relative_error = restore_measurements(log_depth, relative_error, points, self.image_size)
            sky_mask = cv2.resize(sky_mask.astype(np.float32), self.image_size[::-1]) > 0.5
            sky_mask &= log_depth > fused_log_depth - MAX_SKY_CORRECTION
        return FusedDepth(log_depth, relative_error, sky_mask)
