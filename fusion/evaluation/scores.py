"""The results of an evaluation: per-frame metrics, their means and their confidence intervals."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...pipeline.cache import FrameRecord
from .cost import Cost
from .metrics import BOUNDARY_F1, METRIC_LABELS, compute_boundary_f1, is_dense
from .protocols import EvaluationProtocol

DEPTH_BINS_PER_OCTAVE = 2  # of the report's error-by-distance chart
BOOTSTRAP_RESAMPLE_COUNT = 1000
BOOTSTRAP_BATCH_SIZE = 50  # bounds memory on large splits


class FrameScore(NamedTuple):
    """The metrics of one frame.

    Attributes:
        row: The frame's record in the cache.
        pixel_count: The number of scored pixels.
        metrics: Each metric's value, by key.
    """

    row: FrameRecord
    pixel_count: int
    metrics: dict[str, float]


@dataclass
class Score:
    """A model's metrics under one evaluation protocol.

    Metrics are keyed as in `--json`, such as "abs_rel", "rmse" and "delta1". `means` holds the headline values.

    Attributes:
        protocol: The evaluation protocol, with its `name` and `alignment`.
        split_frames: The size of the complete split: as published if the protocol states it, else as cached.
        frames: For each scored frame, a named tuple of its `row`, `pixel_count` and `metrics`.
        ids_without_ground_truth: The ids of the frames that were excluded for having no valid ground truth.
        unlisted_ids: The ids of the frames that were excluded for not being on the protocol's published list.
        bin_pixel_counts: The number of scored pixels in each depth bin. A pixel's bin is floor(2 log2(true depth)).
        bin_error_sums: The sum of absolute relative errors in each depth bin.
        baseline: The mean metrics of the training frames' mean depth map, or None unless `baseline` was requested.
        prior: The mean metrics of the cached depth prior alone, or None if there is no prior.
        aligned: The model's mean metrics after alignment in inverse depth, for comparison with an inverse `prior`.
            None if the prior needs no additional alignment.
    """

    protocol: EvaluationProtocol
    split_frames: int
    frames: list[FrameScore] = field(default_factory=list)
    ids_without_ground_truth: list[str] = field(default_factory=list)
    unlisted_ids: list[str] = field(default_factory=list)
    bin_pixel_counts: Counter[int] = field(default_factory=Counter)
    bin_error_sums: dict[int, float] = field(default_factory=dict)
    baseline: dict[str, float] | None = None
    prior: dict[str, float] | None = None
    aligned: dict[str, float] | None = None

    @property
    def sparse_depth(self) -> dict[str, Any] | None:
        """None unless the run was given measured points.

        Then it holds their "pattern", the mean number of "points" per frame, and the mean metrics on the same pixels
        "without_points" and after a "scale_shift_fit" to the points.
        """
        return None

    @property
    def reference_means(self) -> dict[str, dict[str, float]]:
        """Those of `baseline`, `prior` and `aligned` that are set, keyed by their row labels in a table."""
        prior_label = "prior alone, aligned in inverse depth" if self.aligned else "prior alone"
        means_by_label = {
            "mean depth map": self.baseline,
            prior_label: self.prior,
            "this model, aligned in inverse depth": self.aligned,
        }
        return {label: means for label, means in means_by_label.items() if means}

    def get_metric_values(self, key: str) -> list[float]:
        """Return the value of the metric `key` for each frame that has it."""
        return [frame.metrics[key] for frame in self.frames if key in frame.metrics]

    def _get_reported_values(self) -> dict[str, list[float]]:
        """Return the values of each metric that more than half of the frames have."""
        values_by_key = {key: self.get_metric_values(key) for key in METRIC_LABELS}
        return {key: values for key, values in values_by_key.items() if 2 * len(values) > len(self.frames)}

    @property
    def means(self) -> dict[str, float]:
        """The mean of each metric over frames, by key.

        "boundary_f1" is included if most frames have dense ground truth, and is the mean over those frames.
        """
        return {key: math.fsum(values) / len(values) for key, values in self._get_reported_values().items()}

    @cached_property
    def intervals(self) -> dict[str, list[float]]:
        """The 95% percentile bootstrap interval of each mean, as [low, high]. Empty for a single frame."""
        if len(self.frames) < 2:
            return {}
        from scipy.stats import bootstrap  # imported lazily: the import is slow, and many callers read only `means`

        generator, intervals = np.random.default_rng(0), {}
        for key, values in self._get_reported_values().items():
            low, high = bootstrap(
                (np.array(values),),
                np.mean,
                n_resamples=BOOTSTRAP_RESAMPLE_COUNT,
                batch=BOOTSTRAP_BATCH_SIZE,
                method="percentile",
                rng=generator,
            ).confidence_interval
            intervals[key] = [float(low), float(high)]
        return intervals

    @property
    def exclusions(self) -> dict[str, list[str]]:
        """The ids of the frames that were not scored, by reason."""
        ids_by_reason = {
            "not being on Eigen's test list": self.unlisted_ids,
            self.protocol.missing_truth_reason: self.ids_without_ground_truth,
        }
        return {reason: frame_ids for reason, frame_ids in ids_by_reason.items() if frame_ids}

    @property
    def coverage(self) -> str:
        """The protocol's name and the frame counts, such as "eigen-697, 4 of 697 frames"."""
        counts = [f"{len(frame_ids):,} more excluded, {reason}" for reason, frame_ids in self.exclusions.items()]
        suffix = f" ({'; '.join(counts)})" if counts else ""
        return f"{self.protocol.name}, {len(self.frames):,} of {self.split_frames:,} frames{suffix}"

    def add_frame(self, row: FrameRecord, predicted: np.ndarray, target: np.ndarray) -> None:
        """Score one frame, or record its exclusion if it has no valid ground truth.

        Args:
            row: The frame's record.
            predicted: (H, W) predicted depth in metres.
            target: (H, W) ground-truth depth in metres.

        Raises:
            DataError: If `predicted` cannot be aligned.
        """
        mask = self.protocol.compute_valid_mask(target)
        if not mask.any():
            self.ids_without_ground_truth.append(row.id)
            return
        predicted = self.protocol.align_and_clamp(predicted, target, mask, row.id)
        boundary_metrics = {BOUNDARY_F1: compute_boundary_f1(predicted, target, mask)} if is_dense(mask) else {}
        predicted, target = predicted[mask], target[mask]
        metrics = self.protocol.compute_metrics(predicted, target) | boundary_metrics
        self.frames.append(FrameScore(row, len(target), metrics))
        self._accumulate_depth_bins(predicted, target)

    def _accumulate_depth_bins(self, predicted: np.ndarray, target: np.ndarray) -> None:
        bin_indices = np.floor(DEPTH_BINS_PER_OCTAVE * np.log2(target)).astype(int)
        first_bin = int(bin_indices.min())
        pixel_counts = np.bincount(bin_indices - first_bin).tolist()
        error_sums = np.bincount(bin_indices - first_bin, np.abs(predicted - target) / target).tolist()
        for index, (pixel_count, error_sum) in enumerate(zip(pixel_counts, error_sums, strict=True), first_bin):
            self.bin_pixel_counts[index] += pixel_count
            self.bin_error_sums[index] = self.bin_error_sums.get(index, 0) + error_sum


@dataclass
class Evaluation:
    """The result of `thirdeye.evaluate`.

    Attributes:
        subject: The scored run, or the directory of predictions.
        cache: The path or URL of the cache.
        split: The scored split.
        fingerprints: The fingerprint of each input cue, by cue name. Empty for a directory of predictions.
        noise: The cues that were replaced with noise.
        scores: One `Score` for each protocol, and with `sparse_depth` for each pattern.
            `scores[0].means` holds the headline metrics.
        out: The directory that holds scores.csv and report.html.
        notes: Caveats that affect the interpretation of the scores, such as excluded frames or dataset transfer.
        cost: For each component, a named tuple of `parameters`, `flops`, `peak_bytes` and `seconds`. Empty unless
            `cost` was requested.
        swaps: For each swapped cue, a dictionary of "trained_specialist", "current_specialist", "calibration_frames"
            and "note". Empty unless `current_cues` selected another specialist.
        mirror: Whether each prediction is the mean of those for the image and for its mirror image.
        predictions: The directory of the saved predictions, or None unless `save_predictions` was requested.
    """

    subject: str
    cache: str
    split: str
    fingerprints: dict[str, str]
    noise: list[str]
    scores: list[Score]
    out: Path
    notes: list[str]
    cost: dict[str, Cost]
    swaps: dict[str, dict[str, Any]] = field(default_factory=dict)
    mirror: bool = False
    predictions: Path | None = None
