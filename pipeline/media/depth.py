"""Read depth maps, preserving the stored values."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from ...common.errors import DataError
from ...common.geometry.images import Size
from .files import translate_read_errors
from .images import get_raw_mode, get_upright_size, load_upright, make_size_limit_error, open_image, read_orientation

DEPTH_SUFFIXES = (".png", ".npy", ".tif", ".tiff", ".pfm", ".pgm")
LOSSY_SUFFIXES = (".jpg", ".jpeg", ".webp", ".avif")
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF")
MAX_DEPTH_PIXELS = 64_000_000
INVALID_DEPTH_CODE = 65535  # the code, besides 0, that depth sensors write for a missing measurement


class DepthEncodingError(DataError):
    """A depth file is lossy or in color, so it does not hold the measured values."""


class DepthHeader(NamedTuple):
    """The metadata of a depth file.

    Attributes:
        size: The (height, width) after applying the file's own orientation.
        kind: The class of its dtype. "integer" means more than 8 bits.
        has_orientation: Whether the file has an EXIF orientation other than upright.
    """

    size: Size
    kind: Literal["8-bit", "integer", "float"]
    has_orientation: bool


def read_depth_header(path: Path) -> DepthHeader:
    """Return the metadata of the depth file `path`, without decoding it.

    Raises:
        DataError: The file is unreadable, is not a depth map, or exceeds MAX_DEPTH_PIXELS.
    """
    if path.suffix.lower() == ".npy":
        values = read_depth(path)  # memory-mapped, so only the header is read
        size, is_float, is_8_bit = values.shape, values.dtype.kind == "f", values.itemsize == 1
        has_orientation = False
    else:
        with _open_depth_image(path) as image:
            size, is_float, is_8_bit = get_upright_size(image), image.mode == "F", image.mode == "L"
            has_orientation = read_orientation(image) > 1
    if size[0] * size[1] > MAX_DEPTH_PIXELS:
        raise make_size_limit_error(path, MAX_DEPTH_PIXELS)
    return DepthHeader((size[0], size[1]), "float" if is_float else "8-bit" if is_8_bit else "integer", has_orientation)


@contextmanager
def _open_depth_image(path: Path) -> Iterator[Image.Image]:
    with open_image(path, "a depth map") as image:
        hint = "Save depth losslessly, as one channel of 16 bits or floats."
        if image.format in _LOSSY_FORMATS or "jpeg" in str(image.info.get("compression")):
            encoding = image.format if image.format in ("WEBP", "AVIF") else "JPEG"
            raise DepthEncodingError(f"{path} is encoded as 8-bit {encoding}, which cannot hold depth. {hint}")
        # Pillow rescales 2-bit and 4-bit values, and inverts a WhiteIsZero TIFF.
        if not image.mode.startswith(("I", "F", "L")) or image.mode == "LA" or "L;" in get_raw_mode(image):
            raise DepthEncodingError(f"{path} is stored as an image (mode {image.mode}), not as depth values. {hint}")
        yield image


def read_depth(path: Path) -> np.ndarray:
    """Return the (H, W) values of the depth file `path`, in its own dtype and unit.

    Raises:
        DataError: The file is unreadable, lossy, or not one channel of numbers.
    """
    if path.suffix.lower() != ".npy":
        with _open_depth_image(path) as image:
            (tile, *_) = image.tile  # type: ignore[attr-defined]
            values = np.asarray(load_upright(image))
        if tile.codec_name.startswith("ppm"):  # Pillow rescales a PGM from its stated maximum to the full range
            scale = tile.args[-1] / (255 if values.itemsize == 1 else 65535)
            return np.rint(values * scale).astype(values.dtype)
        return values
    with translate_read_errors(path, "a depth map"):
        values = np.lib.format.open_memmap(path, mode="r")
        values = values.squeeze() if values.ndim > 2 else values
        if values.ndim != 2 or values.dtype.kind not in "uif" or not values.size:
            raise ValueError(f"it holds {values.dtype} of shape {values.shape}; save depth as one channel of numbers")
        return values


def convert_to_units_per_metre(scale: float) -> float:
    """Return `scale` in units per metre. Both 1000 and 0.001 mean millimetres, since no unit exceeds a metre."""
    return max(scale, 1 / scale)


def convert_to_metres(values: np.ndarray, units_per_metre: float) -> np.ndarray:
    """Divide `values`, (H, W), by `units_per_metre` into float32 metres, with 0 for a missing measurement."""
    with np.errstate(over="ignore"):  # overflow gives infinity, which is later treated as missing
        metres = np.divide(values, units_per_metre, out=np.empty(values.shape, np.float32), dtype=np.float64)
        metres[values == INVALID_DEPTH_CODE] = 0
    return metres


def read_16bit_codes(path: Path) -> np.ndarray:
    """Return the (H, W) integers of a published dataset's 16-bit PNG at `path`, with 0 for a missing measurement.

    Raises:
        DataError: The file is unreadable, or has 8 bits per pixel.
    """
    values = read_depth(path)
    if values.dtype.itemsize < 2:
        raise DataError(f"{path} has 8 bits per pixel, but this dataset's depth has 16. Use the original file.")
    return values * (values != INVALID_DEPTH_CODE)


def read_16bit_depth(path: Path, units_per_metre: float) -> np.ndarray:
    """Return `read_16bit_codes` of `path` divided by `units_per_metre`, as (H, W) float32 metres."""
    return convert_to_metres(read_16bit_codes(path), units_per_metre)
