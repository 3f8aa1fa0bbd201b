"""`thirdeye cache show`: a contact sheet of frames and their cues."""

import io
import os
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from ...common.atomic_io import require_replaceable, write_output
from ...common.errors import CacheError, ConfigurationError, format_truncated_list
from ...common.geometry.images import Size
from ...specialists.core.cues import get_variance_key
from ..media.colormaps import LOG_VARIANCE_SCALE, ColorScale, colorize_cue, dilate_sparse, fit_depth_color_scale
from .cache import Cache
from .frame_table import FrameRecord
from .reader import Reader

MAX_FRAMES = 64
PANEL_INCHES = 2.6


class _PanelRow(NamedTuple):
    label: str
    images: list[np.ndarray]  # one (H, W, 3) image per frame
    legend: ColorScale | str


def _select_frames(cache: Cache, frame_ids: Sequence[str], frame_count: int, split: str | None) -> list[FrameRecord]:
    rows = cache.list_frames(split)
    if not rows:
        raise CacheError(f"{cache.store} has no {split or 'active'} frames. Omit `split`, or extract more frames.")
    if len(frame_ids) > MAX_FRAMES:
        raise ConfigurationError(f"A contact sheet takes at most {MAX_FRAMES} frames, got {len(frame_ids)} ids.")
    rows_by_id = {row.id: row for row in rows}
    if unknown_ids := [frame_id for frame_id in frame_ids if frame_id not in rows_by_id]:
        raise ConfigurationError(
            f"{cache.store} has no frame {format_truncated_list(unknown_ids)}. A valid id is {rows[0].id}."
        )
    if frame_ids:
        return [rows_by_id[frame_id] for frame_id in frame_ids]
    frame_count = min(frame_count, len(rows))
    return [rows[index * len(rows) // frame_count] for index in range(frame_count)]


def _colorize_frames(reader: Reader, rows: Sequence[FrameRecord]) -> list[_PanelRow]:
    """Return the panels of `rows`: the image, the depth, and each cue's value and variance."""
    frames = [{key: value.numpy() for key, value in reader.load_frame(row).items()} for row in rows]
    depths = [np.where(frame["valid"][0], frame["depth"][0], np.nan) for frame in frames]
    depth_scale = fit_depth_color_scale(depths)
    panel_rows = [
        _PanelRow("image", [frame["image"].transpose(1, 2, 0) for frame in frames], ""),
        _PanelRow("depth", [depth_scale.colorize(dilate_sparse(depth)) for depth in depths], depth_scale),
    ]
    for name, storage in reader.cues.items():
        images, legends = zip(*(colorize_cue(storage.layer.cue, frame[name]) for frame in frames), strict=True)
        panel_rows.append(_PanelRow(f"{name}\n{storage.layer.version.specialist[-16:]}", list(images), legends[0]))
        variances = [LOG_VARIANCE_SCALE.colorize(frame[get_variance_key(name)][0]) for frame in frames]
        panel_rows.append(_PanelRow(f"{name}\nvariance", variances, LOG_VARIANCE_SCALE))
    return panel_rows


def _draw_legend(figure: Figure, axes: Axes, legend: ColorScale | str) -> None:
    """Draw `legend` to the right of `axes`, as a color bar or as text."""
    if isinstance(legend, ColorScale):
        colorbar_axes = axes.inset_axes((1.03, 0, 0.04, 1))
        colorbar = figure.colorbar(ScalarMappable(cmap=legend.colormap), colorbar_axes, label=legend.unit)
        colorbar.set_ticks(np.linspace(0, 1, 5).tolist(), labels=legend.format_ticks(), fontsize=7)
    else:
        axes.text(1.03, 0.5, textwrap.fill(legend, 16), transform=axes.transAxes, va="center", fontsize=7)


def _draw_figure(panel_rows: Sequence[_PanelRow], titles: Sequence[str], image_size: Size) -> Figure:
    height, width = image_size
    panel_width = PANEL_INCHES * max(width / height / 2, 1)
    panel_height = max(panel_width * height / width, 1)
    figure = Figure((panel_width * len(titles) + 2, panel_height * len(panel_rows) + 0.8), layout="constrained")
    grid = figure.subplots(len(panel_rows), len(titles), squeeze=False)
    for row_axes, (label, images, legend) in zip(grid, panel_rows, strict=True):
        for axes, image in zip(row_axes, images, strict=True):
            axes.imshow(image, extent=(0, width, height, 0))
            axes.set(xticks=[], yticks=[])
        row_axes[0].set_ylabel(label, parse_math=False, fontsize=9)
        _draw_legend(figure, row_axes[-1], legend)
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(textwrap.fill(title, int(panel_width * 14)), fontsize=8, parse_math=False)
    return figure


def write_contact_sheet(
    location: str | os.PathLike[str], frame_ids: Sequence[str], frame_count: int, split: str | None, out: Path | None
) -> Path:
    """Write a contact sheet with one column per frame.

    Args:
        location: The cache's directory or s3:// URL.
        frame_ids: The frames to show.
        frame_count: The number of evenly spaced frames to show if `frame_ids` is empty.
        split: The split to take frames from, or None for all.
        out: The PNG, JPEG or PDF file to write. By default, CACHE-sheet.png.

    Returns:
        The path of the written file.

    Raises:
        CacheError: The cache or a frame is missing or damaged, or `split` is empty.
        ConfigurationError: The suffix of `out` is unsupported, or `frame_ids` are unknown or too many.
        OutputError: `out` cannot be written, or is a file that ThirdEye did not write.
    """
    cache = Cache.open(location)
    out = out or Path(f"{cache.store.stem}-sheet.png")
    if (file_format := out.suffix.lower()[1:]) not in ("png", "jpg", "jpeg", "pdf"):
        raise ConfigurationError(f"`out` must have the suffix .png, .jpg or .pdf, got {str(out)!r}.")
    require_replaceable([out])
    rows = _select_frames(cache, frame_ids, frame_count, split)
    titles = [f"{row.id} ({row.split})" for row in rows]
    figure = _draw_figure(_colorize_frames(Reader(cache, rows), rows), titles, cache.manifest.size)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the font has no glyphs for some scripts
        figure.savefig(content := io.BytesIO(), format=file_format, dpi=100)
    write_output(out, content.getvalue())
    return out
