"""The output formats of `predict`. Each encodes a prediction as the bytes of one file."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ...common.errors import ConfigurationError
from ...pipeline.media.colormaps import ColorScale
from ...pipeline.media.depth import INVALID_DEPTH_CODE
from .maps import DepthMaps
from .mesh_export import encode_glb, encode_ply
from .settings import OutputSettings
from .visualization import colorize_depth, draw_cue_panel, draw_side_by_side, encode_gray_levels


class FileFormat(NamedTuple):
    """A format with one file per image: its `suffix`, and the function `encode` that returns the file's content."""

    suffix: str
    encode: Callable[[DepthMaps, OutputSettings], bytes]


class VideoFormat(NamedTuple):
    """A format with one file per video: its `suffix`, and the function `render` that returns an RGB frame."""

    suffix: str
    render: Callable[[DepthMaps, ColorScale], np.ndarray]


def _encode_npy(values: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def encode_png(pixels: np.ndarray, **text: object) -> bytes:
    """Encode `pixels` as a PNG, with a text chunk for each item of `text`."""
    png_info = PngInfo()
    for key, value in text.items():
        png_info.add_text(key, str(value))
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png", pnginfo=png_info, compress_level=1)
    return buffer.getvalue()


def _encode_png16(prediction: DepthMaps, settings: OutputSettings) -> bytes:
    quantized = np.rint(prediction.depth * settings.units_per_metre).clip(min=1)
    quantized[~(quantized < INVALID_DEPTH_CODE)] = 0  # NaN or out of range
    return encode_png(quantized.astype(np.uint16), units_per_metre=settings.units_per_metre)


def _encode_gray(prediction: DepthMaps, settings: OutputSettings) -> bytes:
    near, far = settings.gray_range
    return encode_png(encode_gray_levels(prediction.depth, near, far), white_metres=near, black_metres=far)


def _make_png_encoder(
    render: Callable[[DepthMaps, ColorScale], np.ndarray],
) -> Callable[[DepthMaps, OutputSettings], bytes]:
    return lambda prediction, settings: encode_png(render(prediction, settings.color_scale))


# No suffix is a bare .png or .json, so outputs in an input directory do not collide with images or annotations.
FORMATS = {
    "npy": FileFormat(".npy", lambda prediction, _: _encode_npy(prediction.depth)),
    "png16": FileFormat(".depth.png", _encode_png16),
    "color": FileFormat(".color.png", _make_png_encoder(colorize_depth)),
    "side-by-side": FileFormat(".side.png", _make_png_encoder(draw_side_by_side)),
    "gray": FileFormat(".gray.png", _encode_gray),
    "ply": FileFormat(".ply", encode_ply),
    "mesh": FileFormat(".glb", encode_glb),
    "disparity": FileFormat(".disparity.npy", lambda prediction, _: _encode_npy(1 / prediction.depth)),
    "uncertainty": FileFormat(".uncertainty.npy", lambda prediction, _: _encode_npy(prediction.uncertainty)),
    "cues": FileFormat(".cues.png", _make_png_encoder(draw_cue_panel)),
}
# For a video input, these replace the per-frame formats of the same name.
VIDEO_FORMATS = {
    "color": VideoFormat(".color.mp4", colorize_depth),
    "side-by-side": VideoFormat(".side.mp4", draw_side_by_side),
}
BAG_FORMAT = "bag"  # one file per stream
ROS1_BAG_SUFFIX, ROS2_BAG_SUFFIX = ".depth.bag", ".depth.mcap"
METADATA_SUFFIX = ".depth.json"
SUFFIXES = [
    METADATA_SUFFIX,
    ROS1_BAG_SUFFIX,
    ROS2_BAG_SUFFIX,
    *(video_format.suffix for video_format in VIDEO_FORMATS.values()),
    *(file_format.suffix for file_format in FORMATS.values()),
]


def resolve_format(path: Path, requested_format: str | None) -> str:
    """Return `requested_format` or, if it is None, the format that the suffix of `path` implies.

    Raises:
        ConfigurationError: The extension of `path` is unsupported, or does not match `requested_format`.
    """
    file_name = path.name.lower()
    candidates = [name for name, file_format in FORMATS.items() if file_name.endswith(file_format.suffix[-4:])]
    if not candidates:
        raise ConfigurationError(f"`path` must end with .png, .npy, .ply or .glb, got {str(path)!r}.")
    if requested_format and requested_format not in candidates:
        raise ConfigurationError(
            f"`format` must be one of {', '.join(candidates)} for {path}, got {requested_format!r}."
        )
    # Reversed, so that .disparity.npy takes precedence over .npy.
    exact_matches = (name for name in reversed(candidates) if file_name.endswith(FORMATS[name].suffix))
    return requested_format or next(exact_matches, "color")
