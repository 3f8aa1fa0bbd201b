"""`eval --sparse-depth`: scores of a run that is given measurements, beside the run alone and an affine fit."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from ...common.errors import CacheError, ConfigurationError
from ...common.geometry.images import uncrop_depth
from ...common.progress import create_progress_bar
from ...pipeline.cache import MIN_DEPTH, FrameRecord
from ...specialists.core.cues import Cue
from ..evaluation.alignment import align_depth
from ..evaluation.benchmark import Benchmark
from ..evaluation.predictors import Predictor, RunPredictor, resample_to_ground_truth
from ..evaluation.protocols import EvaluationProtocol
from ..evaluation.scores import Score
from ..runs.run import Run
from .cached_frames import CachedFrame, iterate_cached_frames
from .network import SparseDepthNetwork
from .patterns import LIDAR, Pattern
from .points import convert_to_points

REFERENCE_LABELS = {"without_points": "without points", "scale_shift_fit": "scale and shift fit"}


@dataclass
class SparseDepthScore(Score):
    """A `Score` of a run that was given measurements.

    Attributes:
        pattern: The pattern of the measurements, such as "random:500".
        point_counts: The number of measurements of each scored frame.
        reference_metrics: The per-frame metrics on the same pixels, for each key of REFERENCE_LABELS.
    """

    pattern: str = ""
    point_counts: list[int] = field(default_factory=list)
    reference_metrics: dict[str, list[dict[str, float]]] = field(default_factory=dict)

    def _compute_reference_means(self) -> dict[str, dict[str, float]]:
        return {
            name: {key: fmean(metrics[key] for metrics in frames) for key in frames[0]}
            for name, frames in self.reference_metrics.items()
        }

    @property
    def reference_means(self) -> dict[str, dict[str, float]]:
        """The mean metrics of the run alone, and of its scale and shift fitted to the measurements, by row label."""
        return {REFERENCE_LABELS[name]: means for name, means in self._compute_reference_means().items()}

    @property
    def sparse_depth(self) -> dict[str, Any]:
        """The pattern, the mean number of points per frame, and the mean metrics of both references."""
        return {"pattern": self.pattern, "points": fmean(self.point_counts), **self._compute_reference_means()}

    @property
    def coverage(self) -> str:
        """The protocol's name, the frame counts and the measurements."""
        scored_pixels = "" if self.pattern == LIDAR else ", which are not scored"
        return f"{super().coverage}, given {self.pattern}: {fmean(self.point_counts):,.0f} per frame{scored_pixels}"


def _compute_completion_metrics(
    protocol: EvaluationProtocol, predicted: np.ndarray, target: np.ndarray
) -> dict[str, float]:
    """Return the metrics of `protocol`, and the completion benchmark's MAE in metres and iMAE and iRMSE in 1/km."""
    inverse_error = 1000 * np.abs(1 / predicted - 1 / target)
    return protocol.compute_metrics(predicted, target) | {
        "irmse": float(np.sqrt(np.mean(np.square(inverse_error)))),
        "mae": float(np.mean(np.abs(predicted - target))),
        "imae": float(np.mean(inverse_error)),
    }


def _fit_scale_and_shift(predicted: np.ndarray, measured: np.ndarray, frame_id: str) -> np.ndarray:
    """Return `predicted` after a least-squares fit to the positive values of `measured`."""
    if not (mask := measured > 0).any():
        return predicted
    return align_depth(predicted, measured, mask, "scale-shift" if np.ptp(predicted[mask]) else "median", frame_id)


class SparseDepthPredictor(Predictor):
    """A run that is given measurements from each frame's ground truth or lidar scan.

    As a `Predictor`, it uses the first pattern and protocol.

    Args:
        run: The run.
        predictor: Its predictor without measurements.
        benchmark: The frames and protocols.
        patterns: The patterns to score.

    Raises:
        ConfigurationError: The ground truth is not metric.
        CacheError: The pattern "lidar" lacks a frame's scan, or ground truth other than the scan.
    """

    def __init__(self, run: Run, predictor: RunPredictor, benchmark: Benchmark, patterns: Sequence[Pattern]) -> None:
        self.run, self.predictor, self.benchmark, self.cache = run, predictor, benchmark, benchmark.cache
        self.fingerprints, self.swaps = predictor.fingerprints, predictor.swaps
        if not self.cache.manifest.dataset.metric:
            raise ConfigurationError(f"`sparse_depth` requires metric ground truth, which {self.cache.store} lacks.")
        self.network = SparseDepthNetwork.load().to(predictor.device)
        self.cases = [(pattern, protocol) for pattern in patterns for protocol in self._select_protocols(pattern)]

    def _select_protocols(self, pattern: Pattern) -> list[EvaluationProtocol]:
        protocols = self.benchmark.protocols
        if pattern.kind == LIDAR:
            protocols = [protocol for protocol in protocols if not protocol.ground_truth.startswith(LIDAR)]
            rows = [row for row in self.benchmark.rows if any(protocol.can_score(row) for protocol in protocols)]
            if not rows or not all(LIDAR in row.truths for row in rows):
                raise CacheError(
                    f"`sparse_depth={LIDAR!r}` requires a lidar scan and separate ground truth for each "
                    f"{self.benchmark.split} frame, which {self.cache.store} lacks. Extract a dataset that has both, "
                    "such as 'kitti-benchmark' with velodyne_raw, or use `sparse_depth='lines:16'`."
                )
            self.cache.require_frames([self.cache.truths[LIDAR]], rows)
        # The measurements supply metric scale, so nothing is aligned, even for a run of relative depth.
        return [replace(protocol, alignment="none") for protocol in protocols]

    def _draw_measurements(
        self, frame: CachedFrame, pattern: Pattern, protocol: EvaluationProtocol, target: np.ndarray
    ) -> np.ndarray:
        """Return a map like `target` that is 0 where nothing is measured. It depends only on the frame and pattern."""
        if pattern.kind == LIDAR:
            target, valid_mask = self.cache.read_ground_truth(LIDAR, frame.row)
        else:
            valid_mask = protocol.compute_valid_mask(target)
        generator = np.random.default_rng(zlib.crc32(f"{frame.row.id} {pattern}".encode()))
        mask = np.zeros(target.shape, bool)
        frame.crop_map(mask)[:] = pattern.select_pixels(frame.crop_map(valid_mask), frame.calibration, generator)
        return np.where(mask, target, 0)

    @staticmethod
    def _predict_frame(frame: CachedFrame, measured: np.ndarray, unfused: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return depth and its relative error at the size of `measured`. `unfused` fills where a lens has no depth."""
        row, points = frame.row, convert_to_points(frame.crop_map(measured), frame.box[2:])
        if not len(points):
            return unfused, resample_to_ground_truth(frame.estimate.relative_error[0, 0].cpu().numpy(), row)
        fused = frame.fuser.fuse(frame.estimate, points)
        uncrop = partial(uncrop_depth, source=row.source_size, box=row.box, size=row.truth_size)
        depth = uncrop(np.exp(fused.log_depth))
        return np.where(np.isnan(depth), unfused, depth), uncrop(fused.relative_error)

    def _iterate_frames(self, rows: Sequence[FrameRecord]) -> Iterator[tuple[CachedFrame, np.ndarray]]:
        """Yield each frame with its depth without measurements."""
        for frame in iterate_cached_frames(self.run, self.predictor, rows, self.network):
            yield frame, resample_to_ground_truth(frame.estimate.log_depth[0, 0].exp().cpu().numpy(), frame.row)

    def __call__(self, rows: Sequence[FrameRecord]) -> Iterator[np.ndarray]:
        pattern, protocol = self.cases[0]
        for frame, unfused in self._iterate_frames(rows):
            target, _ = self.cache.read_ground_truth(protocol.ground_truth, frame.row)
            yield self._predict_frame(frame, self._draw_measurements(frame, pattern, protocol, target), unfused)[0]

    def read_cues(self, row: FrameRecord) -> list[tuple[Cue, np.ndarray, np.ndarray]]:
        return self.predictor.read_cues(row)

    def score(self, on_prediction: Callable[[FrameRecord, np.ndarray], None] | None = None) -> list[Score]:
        """Return one `SparseDepthScore` for each pattern under each protocol. The network runs once per frame.

        `on_prediction` is called with each frame and its prediction under the first protocol that scores it.

        Raises:
            CacheError: No ground truth remains beside the measurements.
        """
        scores = []
        for pattern, protocol in self.cases:
            scored_protocol = replace(protocol, compute_metrics=partial(_compute_completion_metrics, protocol))
            empty_score = self.benchmark.create_empty_score(scored_protocol)
            scores.append(SparseDepthScore(**vars(empty_score), pattern=str(pattern)))
        rows, layer_names = self.benchmark.labelled_rows, {protocol.ground_truth for _, protocol in self.cases}
        self.cache.require_frames([self.cache.truths[name] for name in layer_names], rows)
        with create_progress_bar("score", len(rows)) as progress_bar:
            for frame, unfused in self._iterate_frames(rows):
                names = layer_names & frame.row.truths.keys()
                targets = {name: self.cache.read_ground_truth(name, frame.row)[0] for name in names}
                depths = [
                    self._score_frame(score, pattern, frame, unfused, targets[protocol.ground_truth])
                    for (pattern, protocol), score in zip(self.cases, scores, strict=True)
                    if protocol.can_score(frame.row)
                ]
                if on_prediction and depths:
                    on_prediction(frame.row, depths[0])
                progress_bar.update()
        for pattern, _ in self.cases:
            if not any(score.frames for score in scores if score.pattern == str(pattern)):
                raise CacheError(
                    f"No {self.benchmark.split} frame in {self.cache.store} has valid ground truth beside the points "
                    f"of `sparse_depth={str(pattern)!r}`. Use fewer points."
                )
        return [score for score in scores if score.frames]

    def _score_frame(
        self, score: SparseDepthScore, pattern: Pattern, frame: CachedFrame, unfused: np.ndarray, target: np.ndarray
    ) -> np.ndarray:
        """Add `frame` to `score`, and return its fused depth."""
        protocol, measured = score.protocol, self._draw_measurements(frame, pattern, score.protocol, target)
        if pattern.kind != LIDAR:  # the completion benchmark scores all pixels, since its ground truth is not the scan
            target = np.where(measured > 0, 0, target)
        depth, relative_error = self._predict_frame(frame, measured, unfused)
        score.add_frame(frame.row, depth, target)
        if not (mask := protocol.compute_valid_mask(target)).any():
            return depth
        score.frames[-1].metrics["predicted_abs_rel"] = float(relative_error[mask].mean())
        score.point_counts.append(np.count_nonzero(measured))
        references = unfused, _fit_scale_and_shift(unfused, measured, frame.row.id)
        for name, reference in zip(REFERENCE_LABELS, references, strict=True):
            metrics = protocol.compute_metrics(reference[mask].clip(MIN_DEPTH, protocol.max_depth), target[mask])
            score.reference_metrics.setdefault(name, []).append(metrics)
        return depth
