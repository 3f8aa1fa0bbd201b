"""From the fusion network's outputs to final depth, calibrated error and sky mask, before lens distortion."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...pipeline.cache import Batch
from ...specialists.core.cues import LAYOUT
from ..model.network import FusionNetwork
from ..model.postprocessing import compute_log_far_depth, postprocess_log_depth
from ..model.refinement import Refinement
from ..runs.out_of_distribution import OutOfDistributionEstimator
from ..runs.run import Run
from .masks import find_sky


class FrameTensors(NamedTuple):
    """The network's inputs and outputs for one image.

    Attributes:
        inputs: The image, intrinsics and cues, with a batch size of 1.
        prior: (1, 1, H', W'), the prior's output for the detail image. None if the model has no refinement.
        log_depth: (1, 1, H, W) log metres, before post-processing.
        log_error: (1, h, w), the log of the predicted relative error, before calibration.
    """

    inputs: Batch
    prior: Tensor | None
    log_depth: Tensor
    log_error: Tensor


class DepthEstimator:
    """Post-processes the outputs of a run's network. It needs no specialist.

    Args:
        run: The trained run.
        network: Its fusion network.
        refinement: The module that fuses a prior, if there is one.
    """

    def __init__(self, run: Run, network: FusionNetwork, refinement: Refinement | None) -> None:
        self.network, self.refinement = network, refinement
        self.has_layout = any(version.cue == LAYOUT for version in run.read_record().cues.values())
        self.novelty = OutOfDistributionEstimator.load(run, network.log_focal.device)

    def compute_maps(
        self, tensors: FrameTensors, depth_factor: float, smooth: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return log metres, (H, W), the relative error, (h, w), and the bool sky mask, (H, W).

        Args:
            tensors: The network's inputs and outputs for one image.
            depth_factor: The true focal length over the one that the network was given.
            smooth: A temporal filter of log depth, if any.
        """
        intrinsics = tensors.inputs["intrinsics"]
        log_depth_factor = intrinsics.new_tensor(math.log(depth_factor))
        final_log_depth = postprocess_log_depth(
            self.network, tensors.log_depth, intrinsics, log_depth_factor, self.refinement, tensors.prior
        )
        log_depth = final_log_depth[0, 0].cpu().numpy()
        if smooth:
            log_depth = smooth(log_depth)
        layout = tensors.inputs[LAYOUT.name][0].cpu().numpy() if self.has_layout else None
        prior_depth = None
        if tensors.prior is not None and self.refinement and self.refinement.kind == "metres":
            prior_depth = tensors.prior[0, 0].cpu().numpy()
        sky_mask = find_sky(np.exp(log_depth), self.compute_far_depth(intrinsics, depth_factor), layout, prior_depth)
        return log_depth, self.compute_relative_error(tensors.log_error[0], tensors.inputs).cpu().numpy(), sky_mask

    def compute_far_depth(self, intrinsics: Tensor, depth_factor: float) -> float:
        """Return the maximum depth in metres, before refinement, for `intrinsics`, (1, 4), and `depth_factor`."""
        log_depth_factor = intrinsics.new_tensor(math.log(depth_factor))
        return float(compute_log_far_depth(self.network, intrinsics, log_depth_factor).exp())

    def compute_relative_error(self, log_error: Tensor, inputs: Batch) -> Tensor:
        """Return one image's `log_error` as a calibrated fraction of depth, plus the novelty of its `inputs`."""
        error = log_error.exp() * self.network.calibration_factor
        return error + self.novelty.estimate_error(inputs["context"]) if self.novelty else error
