"""Detect a wrong default depth unit by comparing recorded depth with a starting model's predictions."""

import math
import statistics
from collections.abc import Iterable

import cv2
import numpy as np
import torch

from ...common.errors import DataError, ThirdEyeError, summarize_exception
from ...common.progress import log
from ...common.sampling import sample_evenly
from ...pipeline.cache import Cache
from ...pipeline.extraction.dataset_loading import DatasetSurvey, survey_dataset
from ...pipeline.extraction.depth_samples import DEPTH_SAMPLE_COUNT
from ..data.training_set import TrainingSet
from ..evaluation.predictors import RunPredictor
from ..model.network import FusionNetwork
from ..runs.run import Run

MAX_DEPTH_RATIO = 2.5
# Units per metre: centimetres, KITTI, millimetres, RealSense L515, TUM, RealSense D405.
COMMON_DEPTH_SCALES = (100, 256, 1000, 4000, 5000, 10_000)


def compute_depth_ratio(depth_pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """Return the median over frames of each frame's median ratio of predicted to recorded depth.

    Args:
        depth_pairs: Each frame's predicted and recorded depth, (H, W) metres over the same view at any two sizes.

    Returns:
        The ratio, or 1 if no pixel has both depths.
    """
    ratios = []
    for predicted, recorded in depth_pairs:
        predicted = cv2.resize(predicted, recorded.shape[::-1], interpolation=cv2.INTER_NEAREST)
        if (valid := (recorded > 0) & np.isfinite(recorded) & (predicted > 0)).any():
            pixel_ratios: np.ndarray = predicted[valid] / recorded[valid]
            ratios.append(float(np.median(pixel_ratios)))
    return statistics.median(ratios) if ratios else 1.0


def suggest_depth_scale(units_per_metre: float, depth_ratio: float) -> float:
    """Return the likely unit of depth that is `depth_ratio` times too near when read with `units_per_metre`."""
    estimate = max(units_per_metre / depth_ratio, 1)  # a scale below 1 would be read as metres per unit
    log_errors = {scale: abs(math.log(scale / estimate)) for scale in COMMON_DEPTH_SCALES}
    if log_errors[1000] < math.log(MAX_DEPTH_RATIO):  # by far the most common unit
        return 1000
    nearest = min(log_errors, key=log_errors.__getitem__)
    return nearest if log_errors[nearest] < math.log(2) else float(f"{estimate:.1g}")


def _is_plausible(depth_ratio: float) -> bool:
    return 1 / MAX_DEPTH_RATIO <= depth_ratio <= MAX_DEPTH_RATIO


def _describe_ratio(depth_ratio: float, run: Run) -> str:
    factor, direction = (depth_ratio, "nearer") if depth_ratio > 1 else (1 / depth_ratio, "farther")
    return f"{factor:.1f} times {direction} than {run.name} predicts on training frames"


def check_recording_depth_unit(recording: object, dataset: DatasetSurvey, run: Run, device: torch.device) -> None:
    """Check the depth unit before extraction, by running `run` with its specialists on a few training frames.

    Args:
        recording: The recording's path, for the message.
        dataset: The recording's survey, which has depth samples only if its unit is a layout's default.
        run: The starting model.
        device: The torch device.

    Raises:
        DataError: If the recorded and predicted depth differ by a factor of more than MAX_DEPTH_RATIO.
    """
    if not (dataset.depth_unit and dataset.depth_samples and run.read_record().metric_sources):
        return
    from ..prediction.depth_model import DepthModel  # imported lazily: `train` loads no specialist

    model, depth_pairs = DepthModel(run, device, keep_bars=True), []
    for sample in dataset.depth_samples:
        model.calibration = sample.calibration
        depth_pairs.append((model(sample.image), sample.depth))
    if not _is_plausible(ratio := compute_depth_ratio(depth_pairs)):
        unit = dataset.depth_unit
        raise DataError(
            f"The depth of {recording}, read with {unit.units_per_metre:g} units per metre ({unit.origin}), is "
            f"{_describe_ratio(ratio, run)}. State the unit: probably "
            f"`depth_scale={suggest_depth_scale(unit.units_per_metre, ratio):g}`, or "
            f"`depth_scale={unit.units_per_metre:g}` if the default is right."
        )


def check_cache_depth_unit(cache: Cache, training_set: TrainingSet, network: FusionNetwork, run: Run) -> None:
    """Check the depth unit of an extracted recording, from its cached cues.

    Args:
        cache: The cache to train on.
        training_set: Its training frames.
        network: The network on the CPU, with the weights, depth range and reference camera of `run`.
        run: The starting model.

    Raises:
        DataError: If the unit is a layout's default, and the depths differ by a factor of more than MAX_DEPTH_RATIO.
    """
    manifest, record = cache.manifest, run.read_record()
    is_metric_recording = manifest.dataset.name == "recording" and manifest.dataset.metric
    has_sensor_labels = manifest.dataset.labels == "sensor"
    if not (is_metric_recording and has_sensor_labels) or manifest.options.depth_scale or not record.metric_sources:
        return
    rows = sample_evenly(training_set.train, DEPTH_SAMPLE_COUNT)
    predictor = RunPredictor(network.eval(), training_set.reader, record.cameras, torch.device("cpu"))
    recorded_depths = (cache.read_ground_truth("depth", row)[0] for row in rows)
    if _is_plausible(ratio := compute_depth_ratio(zip(predictor(rows), recorded_depths, strict=True))):
        return
    problem = f"The depth in {cache.store} is {_describe_ratio(ratio, run)}"
    try:  # the cache does not store where its unit came from
        unit = survey_dataset(manifest.dataset.name, None, cache.store.location).depth_unit
    except ThirdEyeError as error:
        log.warning(f"{problem}, and its unit cannot be checked against the recording: {summarize_exception(error)}.")
        return
    if unit and unit.is_layout_default:
        raise DataError(
            f"{problem}. It was read with {unit.units_per_metre:g} units per metre ({unit.origin}). State the unit: "
            f"probably `{cache.format_extract_command()} --depth-scale "
            f"{suggest_depth_scale(unit.units_per_metre, ratio):g}`, or the same with {unit.units_per_metre:g} if the "
            "default is right."
        )
