"""The output files of an evaluation: per-frame metrics as CSV, and a self-contained HTML report."""

from typing import Any

import cv2
import numpy as np
from matplotlib.figure import Figure

from ...common.atomic_io import write_csv, write_output
from ...pipeline.cache import Cache
from ...pipeline.media.colormaps import ColorScale, colorize_cue
from ...specialists.core.cues import Cue
from ..evaluation.metrics import KITTI_METRICS, METRIC_LABELS, SPARSE_DEPTH_METRICS
from ..evaluation.predictors import Predictor
from ..evaluation.scores import DEPTH_BINS_PER_OCTAVE, Evaluation, Score
from .frame_images import (
    ERROR_SCALE,
    build_legend,
    compute_scored_maps,
    encode_image,
    fit_ground_truth_scale,
    render_frame_images,
    render_prediction_images,
)
from .pages import encode_figure, render_template

type TrainingHistory = dict[str, list[tuple[int, float]]]

RELIABILITY_SCALE = ColorScale("viridis", 0, 1, "1 / (1 + variance / typical variance); the gate closes below 0.5")
MIN_BIN_FRACTION = 1e-4  # a depth bin with a smaller fraction of the pixels is not plotted


def _render_chart(x: list[float], y: list[float], x_label: str, y_label: str, log_x: bool = False) -> dict[str, str]:
    figure = Figure((4.2, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(x, y, marker="o" if len(x) < 40 else "", markersize=3)
    if log_x:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, None))
    axes.grid(alpha=0.3)
    return {"url": encode_figure(figure), "alt": f"{y_label} against {x_label}"}


def _render_charts(score: Score, history: TrainingHistory) -> dict[str, dict[str, str]]:
    charts = {}
    for key, title, label in ("loss", "Training loss", "loss"), ("val_abs_rel", "Validation error", "AbsRel"):
        if points := history.get(key):
            charts[title] = _render_chart([step for step, _ in points], [value for _, value in points], "step", label)
    min_pixel_count = MIN_BIN_FRACTION * score.bin_pixel_counts.total()
    bin_indices = sorted(index for index, count in score.bin_pixel_counts.items() if count > min_pixel_count)
    bin_centers = [2 ** ((index + 0.5) / DEPTH_BINS_PER_OCTAVE) for index in bin_indices]
    errors = [score.bin_error_sums[index] / score.bin_pixel_counts[index] for index in bin_indices]
    return charts | {"Error by distance": _render_chart(bin_centers, errors, "true depth (m)", "AbsRel", log_x=True)}


def _render_cue_panel(
    cue: Cue, value: np.ndarray, reliability: np.ndarray, squared_error: np.ndarray
) -> dict[str, Any]:
    """Return the template variables of `cue`. `squared_error`, (H, W), is relative, and NaN at unscored pixels."""
    rgb, color_key = colorize_cue(cue, value)
    upsampled_reliability = cv2.resize(reliability, squared_error.shape[::-1], interpolation=cv2.INTER_NEAREST)
    total_error = max(np.nansum(squared_error), 1e-12)
    return {
        "name": cue.name,
        "color_key": color_key,
        "value": encode_image(rgb),
        "reliability": encode_image(RELIABILITY_SCALE.colorize(reliability)),
        "mean_reliability": float(reliability.mean()),
        "error_weighted_reliability": float(np.nansum(upsampled_reliability * squared_error) / total_error),
    }


def _render_example_frames(score: Score, cache: Cache, predictor: Predictor) -> tuple[list[dict[str, Any]], ColorScale]:
    """Return the template variables of the best, median and worst frames, and their shared depth scale."""
    ranked = sorted(score.frames, key=lambda frame: frame.metrics["abs_rel"])
    examples = {"Best": ranked[0], "Median": ranked[len(ranked) // 2], "Worst": ranked[-1]}
    depth_pairs = compute_scored_maps(cache, score.protocol, predictor, [frame.row for frame in examples.values()])
    depth_scale, frames = fit_ground_truth_scale(cache, [target for _, target in depth_pairs]), []
    for (rank, frame), (predicted, target) in zip(examples.items(), depth_pairs, strict=True):
        squared_error = (predicted / target - 1) ** 2
        cue_panels = [_render_cue_panel(*cue_maps, squared_error) for cue_maps in predictor.read_cues(frame.row)]
        images = render_frame_images(cache, frame.row, target, depth_scale)
        images |= render_prediction_images(predicted, target, depth_scale)
        frames.append({"rank": rank, "metrics": frame.metrics, "cues": cue_panels, **images})
    return frames, depth_scale


def _write_frame_metrics(result: Evaluation) -> None:
    optional_keys, has_points = KITTI_METRICS | SPARSE_DEPTH_METRICS, bool(result.scores[0].sparse_depth)
    keys = [key for key in METRIC_LABELS if key not in optional_keys or key in result.scores[0].means]
    csv_rows: list[list[object]] = [
        ["id", "protocol", "alignment", "pixels", *keys, *(["sparse_depth"] if has_points else [])]
    ]
    for score in result.scores:
        pattern = [points["pattern"]] if (points := score.sparse_depth) else []
        for row, pixel_count, metrics in score.frames:
            values = [pixel_count, *(metrics.get(key, "") for key in keys), *pattern]
            csv_rows.append([row.id, score.protocol.name, score.protocol.alignment, *values])
    write_csv(result.out / "scores.csv", csv_rows)


def write_report(result: Evaluation, cache: Cache, predictor: Predictor, history: TrainingHistory) -> None:
    """Write scores.csv and report.html. The report's charts and frames use the first protocol.

    Args:
        result: The evaluation, whose `out` is the output directory.
        cache: The scored cache.
        predictor: The scored predictor, which is run again on the example frames.
        history: The (step, value) pairs of each training curve. May be empty.
    """
    _write_frame_metrics(result)
    frames, depth_scale = _render_example_frames(result.scores[0], cache, predictor)
    scales = {"Depth": depth_scale, "Error": ERROR_SCALE}
    if result.fingerprints:
        scales["Reliability"] = RELIABILITY_SCALE
    page = render_template(
        "evaluation.html",
        result=result,
        metric_labels=METRIC_LABELS,
        cues={cue: (key, cache.manifest.versions[key]) for cue, key in result.fingerprints.items()},
        charts=_render_charts(result.scores[0], history),
        frames=frames,
        legends={name: build_legend(scale) for name, scale in scales.items()},
    )
    write_output(result.out / "report.html", page.encode())
