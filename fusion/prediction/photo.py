"""Decode a path, PIL image, array or tensor to RGB, with its content box and EXIF focal length."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pillow_heif
from PIL import Image

from ...common.errors import DataError
from ...common.geometry.images import Box
from ...pipeline.media.files import translate_read_errors
from ...pipeline.media.images import composite_on_white, decode_image, open_image, read_exif_focal
from .letterbox import find_content_box

if TYPE_CHECKING:
    from torch import Tensor

type ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
CHANNEL_COUNTS = 1, 3, 4  # grayscale, RGB, RGBA

pillow_heif.register_heif_opener()


class Photo(NamedTuple):
    """A decoded image.

    Attributes:
        rgb: (H, W, 3) uint8, with the EXIF orientation applied.
        content_box: The region inside any letterbox.
        exif_focal: The focal length in pixels from EXIF, if any.
        opaque_mask: (H, W) bool, or None if no pixel is transparent.
        path: The file, if the image was read from a path.
    """

    rgb: np.ndarray
    content_box: Box
    exif_focal: float | None = None
    opaque_mask: np.ndarray | None = None
    path: Path | None = None


def open_photo(image: ImageLike, find_box: Callable[[np.ndarray], Box] = find_content_box) -> Photo:
    """Decode `image`, and locate its content box by calling `find_box` on the RGB array.

    Raises:
        DataError: `image` is unreadable, or has an unsupported shape, dtype or value range.
    """
    if isinstance(image, str | os.PathLike):
        with open_image(path := Path(image)) as pil_image:
            return _decode_pil_image(pil_image, find_box)._replace(path=path)
    if isinstance(image, Image.Image):
        with translate_read_errors(Path(getattr(image, "filename", "") or "the PIL image"), "an image"):
            return _decode_pil_image(image, find_box)
    array = _convert_tensor_to_array(image) if hasattr(image, "detach") else np.asarray(image)
    rgb, opaque_mask = composite_on_white(_convert_to_integer_pixels(array))
    return Photo(rgb, find_box(rgb), None, opaque_mask)


def _decode_pil_image(image: Image.Image, find_box: Callable[[np.ndarray], Box]) -> Photo:
    rgb, opaque_mask = composite_on_white(decode_image(image))
    content_box, exif_focal = find_box(rgb), read_exif_focal(image)
    _, _, height, width = content_box
    if (height, width) != rgb.shape[:2]:  # the tags describe the photo before the letterbox was added
        exif_focal = read_exif_focal(image.crop((0, 0, width, height))) or exif_focal
    return Photo(rgb, content_box, exif_focal, opaque_mask)


def _convert_tensor_to_array(tensor: Any) -> np.ndarray:
    """Return `tensor` as an array. A (C, H, W) tensor becomes (H, W, C)."""
    tensor = tensor.detach().cpu()
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    return np.moveaxis(array, 0, 2) if array.ndim == 3 and len(array) in CHANNEL_COUNTS else array


def _convert_to_integer_pixels(array: np.ndarray) -> np.ndarray:
    """Return `array` as (H, W, C) uint8 or uint16."""
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim == 3 and pixels.size and pixels.shape[2] in CHANNEL_COUNTS:
        if pixels.dtype in (np.uint8, np.uint16):
            return pixels
        if pixels.dtype.kind == "f" and pixels.min() >= -1e-3 and pixels.max() <= 1 + 1e-3:
            return np.ascontiguousarray(np.rint(255 * pixels), np.uint8)
    raise DataError(
        "An image must be an (H, W, 3) array or a (3, H, W) tensor of RGB, as uint8 or as floats in [0, 1], got "
        f"{array.dtype} of shape {array.shape}."
    )
