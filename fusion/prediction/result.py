"""`thirdeye.Prediction`: depth maps that can be colorized and saved."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...common.atomic_io import require_replaceable, write_output
from .formats import FORMATS, resolve_format
from .maps import DepthMaps
from .settings import DEFAULT_COLORMAP, DEFAULT_MAX_POINTS, OutputOptions, select_units_per_metre
from .visualization import colorize_depth


class Prediction(DepthMaps):
    """One image's depth, with its camera, uncertainty, points and cues.

    `DepthModel.predict`, `predict_all` and `video` create it. `depth`, `uncertainty`, `sky`, `surface`, `valid_mask`
    and `points()` are computed on demand, and are aligned with `rgb`. The maps among the attributes below have the
    network's resolution, and cover only `content_box`.

    Attributes:
        rgb: The image, (H, W, 3) uint8, with the EXIF orientation applied.
        calibration: The camera, in pixels of `rgb`.
        focal_source: The source of the focal length: "given", "EXIF", "KITTI's intrinsics" or "training camera".
        metric: Whether depth is in metres. False for a run that was trained on no metric depth, unless
            measurements were fused.
        opaque_mask: (H, W) bool, True where the image is opaque. None if no pixel is transparent.
        content_box: The (top, left, height, width) of `rgb` inside any letterbox.
        log_depth: (h, w) float32 log metres. With a prior or with over 2,048 measurements, it has about the image's
            resolution.
        relative_error: The expected absolute error as a fraction of depth, at the resolution of `log_depth` or lower.
        coarse_sky: (h, w) bool, the sky mask at the resolution of `log_depth`.
        cues: Each cue, as a (C, h, w) tensor, and its log-variance, with the keys of `CueDataset`.
        cue_declarations: The `Cue` declaration of each cue.
        png16_max_depth: The depth in metres that a 16-bit PNG must be able to represent.
        sparse_points: (N, 3) float32 u, v and metres: the measurements of `sparse_depth` inside `content_box`, which
            were fused. None if there are none.
    """

    def color(self, colormap: str = DEFAULT_COLORMAP, range: Sequence[float] | None = None) -> np.ndarray:
        """Colorize the depth on a logarithmic scale.

        Args:
            colormap: A matplotlib colormap, which runs from near to far.
            range: (near, far) in metres. By default, this image's range without the sky and outliers.

        Returns:
            (H, W, 3) uint8 RGB, black where depth is NaN.

        Raises:
            ConfigurationError: `colormap` or `range` is invalid.
        """
        settings = OutputOptions(colormap, range).build_settings([self.log_depth_without_sky], units_per_metre=1)
        return colorize_depth(self, settings.color_scale)

    def save(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        *,
        colormap: str = DEFAULT_COLORMAP,
        range: Sequence[float] | None = None,
        max_points: int = DEFAULT_MAX_POINTS,
        all_points: bool = False,
    ) -> None:
        """Write the prediction atomically, in one of the formats of `thirdeye predict`.

        Args:
            path: The output file, with the extension .npy, .png, .ply or .glb.
            format: "npy", "png16", "color", "side-by-side", "gray", "ply", "mesh", "disparity", "uncertainty" or
                "cues". By default it follows the suffix, such as .depth.png for "png16". A plain .png is "color".
            colormap: A matplotlib colormap, which runs from near to far.
            range: (near, far) in metres for colors and gray levels. By default, this image's range.
            max_points: The maximum number of points in a point cloud or mesh.
            all_points: Whether a point cloud or mesh keeps the sky and flying pixels.

        Raises:
            ConfigurationError: A parameter is invalid, or `format` does not match the suffix of `path`.
            DiskFullError: The disk is full.
            OutputError: `path` cannot be written, or is a file that ThirdEye did not write.
        """
        path = Path(path)
        file_format = FORMATS[resolve_format(path, format)]
        options = OutputOptions(colormap, range, max_points, all_points)
        require_replaceable([path])
        settings = options.build_settings([self.log_depth_without_sky], select_units_per_metre(self.png16_max_depth))
        write_output(path, file_format.encode(self, settings))
