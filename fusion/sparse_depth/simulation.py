"""Simulated sensors and simulated errors of a run, on which the fusion weights are fitted."""

import math
from typing import NamedTuple

import numpy as np
import torch

from .cached_frames import CachedFrame
from .guides import DepthEstimate
from .patterns import Pattern

OUTLIER_LOG_RANGE = 0.2, 1.6  # of the absolute log ratio between a gross outlier and the true depth


class LabelledFrame(NamedTuple):
    """A `frame` with its ground truth, `target`, and the depth that a `sensor` samples: maps of its box."""

    frame: CachedFrame
    target: np.ndarray
    sensor: np.ndarray


def _draw_log_uniform(generator: np.random.Generator, low: float, high: float) -> float:
    return math.exp(generator.uniform(math.log(low), math.log(high)))


def add_sensor_errors(
    depth: np.ndarray, generator: np.random.Generator, noise: float = 0, outlier_fraction: float = 0
) -> np.ndarray:
    """Return `depth`, (N,), with relative Gaussian `noise` and `outlier_fraction` gross outliers from `generator`."""
    log_errors = generator.normal(0, noise, len(depth))
    outliers = generator.uniform(*OUTLIER_LOG_RANGE, len(depth)) * generator.choice([-1, 1], len(depth))
    return depth * np.exp(np.where(generator.random(len(depth)) < outlier_fraction, outliers, log_errors))


def _draw_region(size: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    """Return the bool mask of a rectangle, which often touches a corner."""
    slices = []
    for length in size:
        extent = round(length * generator.uniform(0.15, 0.6))
        start = round((length - extent) * np.clip(generator.uniform(-0.7, 1.7), 0, 1))
        slices.append(slice(start, start + extent))
    mask = np.zeros(size, bool)
    mask[*slices] = True
    return mask


def _draw_pixels(example: LabelledFrame, generator: np.random.Generator, is_dense: bool) -> np.ndarray:
    valid_mask = example.sensor > 0
    if generator.random() < 0.15:
        region_mask = _draw_region(valid_mask.shape, generator)
        valid_mask &= ~region_mask if is_dense and generator.random() < 0.7 else region_mask
    has_scan = example.sensor is not example.target
    if generator.random() < (0.15 if is_dense else 0.55 if has_scan else 0.15):
        pattern = Pattern("lines", int(generator.choice([12, 16, 32] if is_dense else [1, 1, 2, 4, 4, 8, 8])))
    elif is_dense:
        pattern = Pattern("random", 30_000 if has_scan else round(_draw_log_uniform(generator, 2000, 25_000)))
    else:
        count_range = (1, 30) if generator.random() < 0.35 else (30, 1500)
        pattern = Pattern("random", round(_draw_log_uniform(generator, *count_range)))
    return pattern.select_pixels(valid_mask, example.frame.calibration, generator)


def draw_points(example: LabelledFrame, generator: np.random.Generator, is_dense: bool) -> np.ndarray:
    """Return (N, 4) points of a random sensor in `example`, with N >= 1, and in the thousands if `is_dense`."""
    while not (mask := _draw_pixels(example, generator, is_dense)).any():
        continue
    rows, columns = np.nonzero(mask)
    is_clean = generator.random() < 0.7
    noise = 0 if is_clean or generator.random() < 0.3 else _draw_log_uniform(generator, 0.005, 0.04)
    outlier_fraction = 0 if is_clean or generator.random() < 0.4 else generator.uniform(0.02, 0.12)
    stated_noise = 0.0
    if noise and generator.random() < 0.3:
        noise = stated_noise = _draw_log_uniform(generator, 0.01, 0.3)
    depth = add_sensor_errors(example.sensor[mask], generator, noise, outlier_fraction)
    return np.stack([columns, rows, depth, stated_noise * depth], 1, dtype=np.float32)


def perturb_estimate(estimate: DepthEstimate, generator: np.random.Generator) -> DepthEstimate:
    """Return `estimate`, or at random one like that of another run or an unfamiliar scene, drawn from `generator`."""
    if generator.random() < 0.1:
        estimate = estimate._replace(context=None)
    if generator.random() < 0.8:
        return estimate
    log_depth = estimate.log_depth
    rows = torch.linspace(-1, 1, log_depth.shape[2], device=log_depth.device)[:, None]
    scale, depth_range, tilt = generator.normal(0, [0.5, 0.15, 0.06]).tolist()
    log_depth = log_depth + scale + depth_range * (log_depth - log_depth.median()) + tilt * rows
    return estimate._replace(log_depth=log_depth, relative_error=estimate.relative_error + generator.uniform(0, 0.25))
