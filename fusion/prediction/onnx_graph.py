"""`DepthModel`'s processing of images of one size, as a module that can be traced for ONNX."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...common.errors import ConfigurationError
from ...common.geometry.images import Size, resize_intrinsics, select_interpolation
from ...common.geometry.undistortion import get_undistortion
from ...specialists.core.cues import LAYOUT
from ..model.postprocessing import compute_log_far_depth, postprocess_log_depth
from ..onnx_export.decompositions import resample_separably
from ..runs.input_geometry import InputGeometry, select_input_geometry
from ..sparse_depth.fuser import SparseDepthFuser
from ..sparse_depth.guides import DepthEstimate
from .depth_model import DepthModel
from .onnx_sky import find_sky_statically
from .preprocessing import compute_detail_intrinsics, compute_detail_size


def _create_sampling_grid(remap_table: np.ndarray) -> Tensor:
    """Convert an OpenCV table, (H, W, 2) in pixels, to a `grid_sample` grid, (1, H, W, 2) in [-1, 1]."""
    max_coordinates = np.array([remap_table.shape[1], remap_table.shape[0]]) - 1
    return torch.from_numpy(2 * remap_table / max_coordinates - 1).float()[None]


def _remap(maps: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(maps, grid, padding_mode="border", align_corners=True)


class _Resize(nn.Module):
    """The equivalent of `resize_photo` for a photo of `size`, with the grid that maps back onto the distorted image."""

    def __init__(self, size: Size, geometry: InputGeometry, new_size: Size) -> None:
        super().__init__()
        interpolation = select_interpolation(size, new_size)
        # ONNX has no equivalent of OpenCV's area interpolation. Resizing an identity matrix yields its weights.
        self.vertical_matrix, self.horizontal_matrix = (
            torch.from_numpy(cv2.resize(np.eye(side, dtype=np.float32), (side, new_side), interpolation=interpolation))
            for side, new_side in zip(size, new_size, strict=True)
        )
        self.undistortion = get_undistortion(geometry.calibration, new_size)
        if self.undistortion:
            self.to_pinhole = nn.Buffer(_create_sampling_grid(self.undistortion.to_pinhole))
            self.to_lens = nn.Buffer(_create_sampling_grid(self.undistortion.to_lens))
            self.nan_mask = nn.Buffer(torch.where(torch.from_numpy(self.undistortion.covered), 0, torch.nan))

    def forward(self, rgb: Tensor) -> Tensor:
        rgb = resample_separably(rgb, self.vertical_matrix, self.horizontal_matrix) / 255
        return _remap(rgb, self.to_pinhole) if self.undistortion else rgb


def _resize_bilinear(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps, tuple(size), mode="bilinear")


class _FixedCamera(nn.Module):
    """Returns the network's and the prior's intrinsics, (1, 4) each, and the log depth factor."""

    def __init__(self, geometry: InputGeometry, detail_size: Size) -> None:
        super().__init__()
        self.network_intrinsics = nn.Buffer(torch.tensor([geometry.network_intrinsics]))
        self.detail_intrinsics = nn.Buffer(torch.tensor([compute_detail_intrinsics(geometry, detail_size)]))
        self.log_depth_factor = nn.Buffer(torch.tensor(math.log(geometry.depth_factor)))

    def forward(self, intrinsics: None) -> tuple[Tensor, Tensor, Tensor]:
        return self.network_intrinsics, self.detail_intrinsics, self.log_depth_factor


class _AnyCamera(nn.Module):
    """Like `_FixedCamera`, from intrinsics in pixels of the image, as `select_input_geometry` computes them."""

    def __init__(self, model: DepthModel, size: Size, detail_size: Size) -> None:
        super().__init__()
        # Extreme focal lengths are clamped to the limits of the training range.
        min_geometry, max_geometry = (select_input_geometry(model.record.cameras, size, focal) for focal in (1e-3, 1e9))
        if min_geometry.depth_factor == max_geometry.depth_factor:
            raise ConfigurationError(
                f"{model.run.directory} was trained with an assumed focal length, so intrinsics would not change its "
                "depth. Omit `any_camera`, or extract with a focal length and train again."
            )
        self.log_focal_range = [
            float(np.log(geometry.network_intrinsics[:2]).mean()) for geometry in (min_geometry, max_geometry)
        ]

        def resize_constant_intrinsics(value: float) -> Tensor:
            new_sizes = min_geometry.size, detail_size
            return torch.tensor([resize_intrinsics((value,) * 4, (0, 0, *size), new_size) for new_size in new_sizes])

        # `resize_intrinsics` is affine in each component, so its results for 0 and 1 determine it.
        offsets = resize_constant_intrinsics(0)
        self.scales, self.offsets = nn.Buffer(resize_constant_intrinsics(1) - offsets), nn.Buffer(offsets)

    def forward(self, intrinsics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        resized_intrinsics, detail_intrinsics = (intrinsics * self.scales + self.offsets).split(1)
        focals, principal_point = resized_intrinsics[:, :2], resized_intrinsics[:, 2:]
        log_focal = focals.log().mean()
        log_depth_factor = log_focal - log_focal.clamp(*self.log_focal_range)
        network_intrinsics = torch.cat([focals / log_depth_factor.exp(), principal_point], 1)
        return network_intrinsics, detail_intrinsics, log_depth_factor


class DepthGraph(nn.Module):
    """The traceable equivalent of `model` for images of `size`.

    Args:
        model: The loaded model.
        size: The input images' (height, width).
        geometry: Their input geometry.
        any_camera: Whether the intrinsics are an input, instead of those in `geometry`.
    """

    def __init__(self, model: DepthModel, size: Size, geometry: InputGeometry, any_camera: bool) -> None:
        super().__init__()
        self.end_to_end, self.builder = model.end_to_end, model.prediction_builder
        self.size, self.calibration = size, geometry.calibration
        detail_size = compute_detail_size(size, geometry)
        self.camera = _AnyCamera(model, size, detail_size) if any_camera else _FixedCamera(geometry, detail_size)
        self.network_resize = _Resize(size, geometry, geometry.size)
        self.depth_resize = _Resize(size, geometry, detail_size) if self.end_to_end.refinement else self.network_resize

    def forward(
        self, image: Tensor, intrinsics: Tensor | None = None, sparse_depth: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Predict one image.

        Args:
            image: (1, H, W, 3) uint8 RGB.
            intrinsics: (1, 4) fx, fy, cx, cy in pixels of `image`, with `any_camera`.
            sparse_depth: (1, N, 3) u and v in pixels of `image`, and metres. A row with a depth of 0 is padding.

        Returns:
            "depth" and "uncertainty" in metres and the bool mask "sky", each (1, H, W), as in `Prediction`.
        """
        # TensorRT supports no operator on uint8 except the cast.
        estimate = self._estimate_depth(image.float().permute(0, 3, 1, 2), intrinsics)
        if sparse_depth is None:
            log_depth, relative_error, sky = self._distort_estimate(estimate)
        else:
            fuser = SparseDepthFuser(
                self.builder.sparse_depth_network, self.size, estimate.size, self.calibration, self.builder.is_metric
            )
            fused = fuser(estimate, F.pad(sparse_depth[0], (0, 1)))
            log_depth, relative_error, sky = (values[None, None].float() for values in fused)
        depth = _resize_bilinear(log_depth.exp(), self.size)[:, 0]
        return {
            "depth": depth,
            "uncertainty": _resize_bilinear(relative_error, self.size)[:, 0] * depth,
            "sky": _resize_bilinear(sky, self.size)[:, 0] >= 0.5,
        }

    def _estimate_depth(self, rgb: Tensor, intrinsics: Tensor | None) -> DepthEstimate:
        """Return the run's maps of the undistorted image, for `rgb`, (1, 3, H, W) in [0, 255]."""
        network, refinement = self.end_to_end.network, self.end_to_end.refinement
        network_intrinsics, detail_intrinsics, log_depth_factor = self.camera(intrinsics)
        priors = [self.end_to_end.compute_prior(self.depth_resize(rgb), detail_intrinsics)] if refinement else []
        inputs = self.end_to_end.compute_inputs(self.network_resize(rgb), network_intrinsics, priors)
        prior, output = priors[0].value if priors else None, network(inputs)
        log_depth = postprocess_log_depth(
            network, output.log_depth, network_intrinsics, log_depth_factor, refinement, prior
        )
        relative_error = self.builder.estimator.compute_relative_error(output.log_error, inputs)
        sky = find_sky_statically(
            log_depth.exp(),
            compute_log_far_depth(network, network_intrinsics, log_depth_factor).exp(),
            inputs[LAYOUT.name] if self.builder.estimator.has_layout else None,
            prior if refinement and refinement.kind == "metres" else None,
        )
        return DepthEstimate(log_depth, relative_error, sky, inputs["image"], inputs.get("context"))

    def _distort_estimate(self, estimate: DepthEstimate) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log depth, relative error and sky mask of `estimate`, aligned with the distorted image."""
        log_depth, relative_error, sky, *_ = estimate
        resize = self.depth_resize
        if not resize.undistortion:
            return log_depth, relative_error, sky
        return (
            _remap(log_depth, resize.to_lens) + resize.nan_mask,
            _remap(_resize_bilinear(relative_error, estimate.size), resize.to_lens),
            ((_remap(sky, resize.to_lens) > 0.5) & resize.nan_mask.isfinite()).float(),
        )
