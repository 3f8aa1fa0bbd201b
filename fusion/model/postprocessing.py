"""From the network's output to final log depth: the steps that `predict`, `eval` and `export` share."""

import math

from torch import Tensor

from .network import FusionNetwork
from .refinement import MAX_DEPTH_RATIO, Refinement


def compute_log_far_depth(network: FusionNetwork, intrinsics: Tensor, log_depth_factor: Tensor) -> Tensor:
    """Return the far end of `network`'s range, (B,) in log metres.

    `intrinsics` and `log_depth_factor` are as for `postprocess_log_depth`.
    """
    return network.bins.prior[-1] + network.compute_focal_shift(intrinsics) + log_depth_factor


def postprocess_log_depth(
    network: FusionNetwork,
    log_depth: Tensor,
    intrinsics: Tensor,
    log_depth_factor: Tensor,
    refinement: Refinement | None,
    prior: Tensor | None,
) -> Tensor:
    """Rescale the network's depth to the true focal length, refine it with a prior, and clamp the refined depth.

    It has no data-dependent branch, so it can be traced for ONNX.

    Args:
        network: The network that produced `log_depth`.
        log_depth: (B, 1, H, W) in log metres.
        intrinsics: (B, 4): the fx, fy, cx, cy that the network was given, with the focal length clamped.
        log_depth_factor: (B,) or a scalar: the log of the true focal length over the clamped one.
        refinement: The module that fuses `prior`, or None to skip refinement.
        prior: (B, 1, H', W') values of the prior cue. Required with `refinement`.

    Returns:
        Log metres: (B, 1, H', W') with `refinement`, else (B, 1, H, W).
    """
    log_depth = log_depth + log_depth_factor.reshape(-1, 1, 1, 1)
    if refinement is None:
        return log_depth
    log_max_depth = compute_log_far_depth(network, intrinsics, log_depth_factor) + math.log(MAX_DEPTH_RATIO)
    return refinement(log_depth, prior).minimum(log_max_depth.reshape(-1, 1, 1, 1))
