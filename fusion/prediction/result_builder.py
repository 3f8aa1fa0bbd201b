"""From the network's outputs to a `Prediction`: lens distortion, sparse depth and the camera."""

from functools import cached_property

import cv2
import numpy as np
import torch

from ...common.geometry.cropping import crop_calibration
from ...common.geometry.undistortion import get_undistortion
from ..model.refinement import MAX_DEPTH_RATIO
from ..runs.depth_statistics import load_depth_statistics
from ..runs.input_geometry import InputGeometry
from ..runs.run import Run
from ..sparse_depth.fuser import FusedDepth, SparseDepthFuser
from ..sparse_depth.guides import DepthEstimate
from ..sparse_depth.network import SparseDepthNetwork
from .end_to_end import EndToEndNetwork
from .estimator import DepthEstimator, FrameTensors
from .preprocessing import PreparedImage
from .result import Prediction
from .temporal import TemporalFilter

# The range of a 16-bit PNG is limited to these multiples of the training depths, to keep near depth precise.
PNG16_MEDIAN_MULTIPLE, PNG16_FAR_MULTIPLE = 30, 2


class PredictionBuilder:
    """Builds the predictions of one model.

    Args:
        run: The trained run.
        end_to_end: Its network and refinement.
        device: The device of `end_to_end`.
    """

    def __init__(self, run: Run, end_to_end: EndToEndNetwork, device: torch.device) -> None:
        record = run.read_record()
        self.network, self.refinement, self.device = end_to_end.network, end_to_end.refinement, device
        self.is_metric = bool(record.metric_sources)
        self.cue_declarations = [version.cue for version in record.cues.values()]
        self.estimator = DepthEstimator(run, self.network, self.refinement)
        self.depth_statistics = load_depth_statistics(run)

    @torch.inference_mode()
    def build_prediction(
        self, image: PreparedImage, tensors: FrameTensors, temporal_filter: TemporalFilter | None = None
    ) -> Prediction:
        """Return the prediction for `image` from its `tensors`, smoothed by `temporal_filter` if that is set."""
        geometry, photo, inputs = image.geometry, image.photo, tensors.inputs
        smooth = temporal_filter.smooth_depth if temporal_filter else None
        log_depth, relative_error, sky_mask = self.estimator.compute_maps(tensors, geometry.depth_factor, smooth)
        cues = {key: value[0].cpu() for key, value in inputs.items() if key not in ("image", "intrinsics")}
        png16_max_depth, points = self.compute_png16_max_depth(geometry), image.sparse_points
        if points is not None:
            estimate = DepthEstimate.from_arrays(log_depth, relative_error, sky_mask, inputs)
            log_depth, relative_error, sky_mask = self._fuse_points(image, estimate, points)
            png16_max_depth = max(png16_max_depth, float(points[:, 2].max()))
        elif undistortion := get_undistortion(geometry.calibration, log_depth.shape):
            log_depth = np.where(undistortion.covered, undistortion.distort_map(log_depth), np.float32("nan"))
            relative_error = undistortion.distort_map(cv2.resize(relative_error, log_depth.shape[::-1]))
            sky_mask = undistortion.covered & (undistortion.distort_map(sky_mask.astype(np.float32)) > 0.5)

        top, left, _, _ = photo.content_box
        height, width = photo.rgb.shape[:2]
        return Prediction(
            rgb=photo.rgb,
            calibration=crop_calibration(geometry.calibration, (-top, -left, height, width)),
            focal_source=image.focal_source,
            metric=self.is_metric or points is not None,
            opaque_mask=photo.opaque_mask,
            content_box=photo.content_box,
            log_depth=log_depth,
            relative_error=relative_error,
            coarse_sky=sky_mask,
            cues=cues,
            cue_declarations=list(self.cue_declarations),
            png16_max_depth=png16_max_depth,
            sparse_points=None if points is None else points[:, :3],
        )

    @cached_property
    def sparse_depth_network(self) -> SparseDepthNetwork:
        """The weights that fuse measurements, which are loaded on first use."""
        return SparseDepthNetwork.load().to(self.device)

    def _fuse_points(self, image: PreparedImage, estimate: DepthEstimate, points: np.ndarray) -> FusedDepth[np.ndarray]:
        top, left, height, width = image.photo.content_box
        fuser = SparseDepthFuser(
            self.sparse_depth_network, (height, width), estimate.size, image.geometry.calibration, self.is_metric
        )
        return fuser.fuse(estimate, points - np.array([left, top, 0, 0], np.float32))

    def compute_png16_max_depth(self, geometry: InputGeometry) -> float:
        """Return the depth in metres that a 16-bit PNG must be able to represent for an image with `geometry`."""
        intrinsics = torch.tensor([geometry.network_intrinsics], device=self.device)
        far_depth = self.estimator.compute_far_depth(intrinsics, geometry.depth_factor)
        max_depth = far_depth * (MAX_DEPTH_RATIO if self.refinement else 1)
        if statistics := self.depth_statistics:
            focal_ratio = geometry.network_intrinsics.mean_focal / statistics.focal
            scale = geometry.depth_factor * (focal_ratio if self.network.settings.camera else 1)
            training_limit = min(PNG16_MEDIAN_MULTIPLE * statistics.median, PNG16_FAR_MULTIPLE * statistics.far)
            return min(max_depth, scale * training_limit)
        bin_edges = self.network.bins.prior
        median_depth = far_depth * float((bin_edges[len(bin_edges) // 2] - bin_edges[-1]).exp())
        return min(max_depth, PNG16_MEDIAN_MULTIPLE * median_depth)
