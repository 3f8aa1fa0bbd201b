"""The bar chart of an ablation."""

import io
from typing import Any

from matplotlib.figure import Figure

from .statistics import SIGNIFICANCE_LEVEL


def _select_bar_color(degradation: float, p_value: float) -> str:
    if p_value < SIGNIFICANCE_LEVEL:
        return "tab:red" if degradation > 0 else "tab:blue"
    return "silver"


def plot_ablation(rows: list[dict[str, Any]], coverage: str) -> bytes:
    """Return a PNG of each arm's change in AbsRel and δ1.

    Args:
        rows: The rows of the ablation table, starting with the first arm's, which has no change.
        coverage: The protocol and frame counts, for the title.
    """
    first_row, *arm_rows = rows
    tick_labels = [f"{row['arm']} against {row['against']}" for row in arm_rows]
    label_inches = 0.085 * max(map(len, tick_labels), default=0)  # a sweep's labels can be long
    figure = Figure((max(11, 7 + label_inches), 1.6 + 0.28 * len(rows)), layout="constrained")
    left_axes, right_axes = figure.subplots(1, 2, sharey=True)
    for axes, key, label, degradation_sign in (left_axes, "abs_rel", "AbsRel", 1), (right_axes, "delta1", "δ1", -1):
        changes = [row[f"{key}_change"] for row in arm_rows]
        colors = [_select_bar_color(degradation_sign * row[f"{key}_change"], row[f"{key}_p"]) for row in arm_rows]
        bars = axes.barh(range(len(arm_rows)), changes, color=colors)
        axes.bar_label(bars, fmt="%+.4f", padding=3, fontsize=8)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.locator_params(axis="x", nbins=5)  # more tick labels would overlap
        axes.use_sticky_edges = False
        axes.set(xlabel=f"change in {label} (first arm: {first_row[key]:.4f})", xmargin=0.25)
    left_axes.set_yticks(range(len(arm_rows)), tick_labels, parse_math=False)
    left_axes.invert_yaxis()
    figure.suptitle(f"{coverage}. Red is worse and blue better, at p < {SIGNIFICANCE_LEVEL} after Holm's correction")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
