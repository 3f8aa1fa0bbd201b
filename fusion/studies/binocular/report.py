"""The study's HTML report: result tables, and the paper's figures 3 to 7 reproduced next to the paper's values."""

from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtr, ndtri

from ....pipeline.rendering import CLASS_NAMES
from ....specialists.binocular.network import CLASS_COUNT, BinocularNetwork
from ...reports.pages import encode_figure, render_template
from .dataset import StereoDataset
from .findings import (
    CONDITIONS,
    IDENTICAL,
    IDENTICAL_TRAINED,
    IDENTICAL_TRAINED_STEREO,
    MONOCULAR,
    NO_LATERAL,
    SEGMENTATION_ONLY,
    STANDARD,
    SWAPPED,
    StudyResult,
)
from .metrics import METRIC_NAMES, Metrics

CLASS_COLORS = np.vstack(
    [
        (0.15, 0.15, 0.15),
        matplotlib.colormaps["tab20"](np.arange(20))[:, :3],
        matplotlib.colormaps["Dark2"](np.arange(8))[:, :3],
    ]
)[:CLASS_COUNT]


def _create_subplots(width_ratios: list[float], height_inches: float = 3.6) -> tuple[Figure, Any]:
    figure = Figure((12, height_inches), layout="constrained")
    return figure, figure.subplots(1, len(width_ratios), width_ratios=width_ratios)


def _plot_image(axes: Axes, title: str, image: torch.Tensor) -> None:
    """Plot `image`, which is RGB, (3, H, W), integer classes, (H, W), or normalized depth, (H, W)."""
    pixels = image.cpu().numpy()
    if image.dim() == 3:
        pixels = pixels.transpose(1, 2, 0)
    elif not image.is_floating_point():
        pixels = CLASS_COLORS[pixels]
    axes.imshow(pixels, cmap="rainbow_r", vmin=0, vmax=1, interpolation="nearest")
    axes.set(title=title, xticks=[], yticks=[])


def _plot_bars(axes: Axes, metrics_by_condition: dict[str, Metrics], metric: str, conditions: list[str]) -> None:
    """Plot the mean and standard error of `metric` in each of `conditions`, next to the paper's value."""
    samples = [np.ma.masked_invalid(getattr(metrics_by_condition[name], metric)).compressed() for name in conditions]
    means = [sample.mean() for sample in samples]
    standard_errors = [sample.std(ddof=1) / len(sample) ** 0.5 for sample in samples]
    paper_values = [CONDITIONS[name].paper_metrics[metric] for name in conditions]
    positions = np.arange(len(conditions))
    axes.bar(positions - 0.2, means, 0.4, yerr=standard_errors, label="here")
    axes.bar(positions + 0.2, paper_values, 0.4, color="silver", label="paper")
    axes.set_xticks(positions, [name.replace(", ", ",\n") for name in conditions], fontsize=8)
    axes.set(ylabel=METRIC_NAMES[metric], ymargin=0.2)
    axes.legend(ncols=2, fontsize=8, loc="upper left")


def _create_detection_figure(metrics: Metrics) -> Figure:
    """Return the paper's figure 4 for `metrics`: each class in ROC space, and its d'."""
    figure, (roc_axes, bar_axes) = _create_subplots([1, 1.6], 4)
    paper_metrics = CONDITIONS[STANDARD].paper_metrics

    false_alarm_rates = np.geomspace(1e-5, 1, 200)
    for d_prime in range(1, 6):
        roc_axes.plot(false_alarm_rates, ndtr(ndtri(false_alarm_rates) + d_prime), color="silver", linewidth=0.8)
        roc_axes.text(ndtr(ndtri(0.9) - d_prime), 0.9, str(d_prime), color="grey")
    roc_axes.scatter(metrics.false_alarm_rate.clip(min=1e-5), metrics.hit_rate, c=CLASS_COLORS, zorder=3)
    paper_point = paper_metrics["false_alarm_rate"], paper_metrics["hit_rate"]
    roc_axes.plot(*paper_point, "k+", markersize=12, label="the paper's mean", zorder=4)
    roc_axes.set(xscale="log", xlabel=METRIC_NAMES["false_alarm_rate"], ylabel=METRIC_NAMES["hit_rate"])
    roc_axes.legend(fontsize=8, loc="lower right")

    bar_axes.bar(CLASS_NAMES[:CLASS_COUNT], metrics.d_prime, yerr=metrics.d_prime_std, color=CLASS_COLORS)
    bar_axes.axhline(paper_metrics["d_prime"], color="grey", linestyle="--")
    bar_axes.tick_params("x", rotation=90)
    bar_axes.set(ylabel=METRIC_NAMES["d_prime"])
    return figure


@torch.no_grad()
def render_report(
    summary: StudyResult,
    metrics_by_condition: dict[str, Metrics],
    networks: dict[str, BinocularNetwork],
    dataset: StereoDataset,
) -> str:
    """Render the study's report.

    Args:
        summary: The content of the tables.
        metrics_by_condition: The metrics of every condition on `dataset`.
        networks: The trained networks, by variant.
        dataset: The test split, whose pair of median accuracy is shown as the example.

    Returns:
        A self-contained HTML page.
    """
    accuracy = metrics_by_condition[STANDARD].accuracy
    median_index = int(accuracy.argsort()[len(accuracy) // 2])
    batch = dataset.get_batch([median_index], "standard")
    standard_output = networks["standard"](*batch.images.unbind(1))
    no_lateral_output = networks["no-lateral"](*batch.images.unbind(1))

    example_figure, axes = _create_subplots([1] * 5, 2.8)
    _plot_image(axes[0], "left image", batch.images[0, 0])
    _plot_image(axes[1], "true classes", batch.classes[0, 0])
    _plot_image(axes[2], "estimated classes", standard_output.logits[0, 0].argmax(0))
    _plot_image(axes[3], "true depth", batch.depth[0])
    _plot_image(axes[4], "estimated depth", standard_output.depth[0])

    detection_figure = _create_detection_figure(metrics_by_condition[STANDARD])

    viewing_figure, axes = _create_subplots([3, 4])
    _plot_bars(axes[0], metrics_by_condition, "rmse", [STANDARD, IDENTICAL, SWAPPED])
    _plot_bars(axes[1], metrics_by_condition, "d_prime", [STANDARD, IDENTICAL, SWAPPED, MONOCULAR])

    training_figure, axes = _create_subplots([3, 5])
    depth_conditions = [STANDARD, IDENTICAL_TRAINED, IDENTICAL_TRAINED_STEREO]
    _plot_bars(axes[0], metrics_by_condition, "rmse", depth_conditions)
    _plot_bars(axes[1], metrics_by_condition, "d_prime", [*depth_conditions, MONOCULAR, SEGMENTATION_ONLY])

    lateral_figure, axes = _create_subplots([1] * 4, 3.2)
    _plot_bars(axes[0], metrics_by_condition, "rmse", [STANDARD, NO_LATERAL])
    _plot_image(axes[1], "true depth", batch.depth[0])
    _plot_image(axes[2], "standard", standard_output.depth[0])
    _plot_image(axes[3], "no lateral connections", no_lateral_output.depth[0])

    figures_by_caption = {
        "Figure 3. The test pair of median accuracy. Depth ranges from red (near) to violet (far).": example_figure,
        "Figure 4. Per-class results under standard viewing. Grey curves have constant d\N{PRIME}, error bars are "
        "standard deviations, and the dashed line is the paper's mean.": detection_figure,
        "Figure 5. Viewing conditions. In figures 5 to 7, error bars are standard errors.": viewing_figure,
        "Figure 6. Training conditions.": training_figure,
        "Figure 7. Lateral connections.": lateral_figure,
    }
    urls_by_caption = {caption: encode_figure(figure) for caption, figure in figures_by_caption.items()}
    return render_template("binocular.html", summary=summary, labels=METRIC_NAMES, figures=urls_by_caption)
