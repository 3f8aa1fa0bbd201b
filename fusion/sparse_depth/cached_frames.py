"""A run's output for cached frames, prepared for fusion with measurements at the ground truth's resolution."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Box, resize_intrinsics, scale_box
from ...pipeline.cache import FrameRecord
from ..data.loader import iterate_eval_batches
from ..evaluation.predictors import RunPredictor
from ..prediction.estimator import DepthEstimator, FrameTensors
from ..runs.input_geometry import compute_network_camera
from ..runs.run import Run
from .fuser import SparseDepthFuser
from .guides import DepthEstimate
from .network import SparseDepthNetwork


class CachedFrame(NamedTuple):
    """One frame of a cache.

    Attributes:
        row: Its record.
        estimate: The run's output.
        box: The region of the ground truth that the cached image covers.
        calibration: The camera, in pixels of `box`.
        fuser: The fusion for points in pixels of `box`.
    """

    row: FrameRecord
    estimate: DepthEstimate
    box: Box
    calibration: Calibration
    fuser: SparseDepthFuser

    def crop_map(self, values: np.ndarray) -> np.ndarray:
        """Return a view of `box` in `values`, a map of the ground truth's size."""
        top, left, height, width = self.box
        return values[top : top + height, left : left + width]


def iterate_cached_frames(
    run: Run, predictor: RunPredictor, rows: Sequence[FrameRecord], network: SparseDepthNetwork
) -> Iterator[CachedFrame]:
    """Yield each of `rows` with the output of `predictor`, which was loaded from `run`, for fusion by `network`."""
    estimator = DepthEstimator(run, predictor.network, predictor.network.refinement)
    is_metric, cache_size = bool(run.read_record().metric_sources), predictor.reader.size
    batches = iterate_eval_batches(predictor.reader, rows, predictor.device, 1, predictor.noise)
    for row, batch in zip(rows, batches, strict=True):
        intrinsics, depth_factor = compute_network_camera(row, cache_size, predictor.cameras)
        with torch.no_grad():
            batch["intrinsics"] = batch["intrinsics"].new_tensor([intrinsics])
            output = predictor.network(batch)
            tensors = FrameTensors(batch, batch.get("prior"), output.log_depth, output.log_error[0])
            estimate = DepthEstimate.from_arrays(*estimator.compute_maps(tensors, depth_factor), batch)
        box = scale_box(row.box, row.source_size, row.truth_size)
        if distorted_calibration := row.distorted_calibration:
            calibration = distorted_calibration.resize_to(box[2:])
        else:
            box_intrinsics = resize_intrinsics(row.intrinsics, (0, 0, *cache_size), box[2:])
            calibration = Calibration(intrinsics=box_intrinsics, size=box[2:])
        fuser = SparseDepthFuser(network, box[2:], estimate.size, distorted_calibration, is_metric)
        yield CachedFrame(row, estimate, box, calibration, fuser)
