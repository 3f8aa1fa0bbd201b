"""Applying an image's EXIF orientation to its depth and calibration."""

import math
from typing import Literal

import numpy as np

from ...common.errors import DataError
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Intrinsics, Size, has_same_aspect_ratio

type PixelGrid = Literal["stored", "upright"]

_HORIZONTAL_FLIP_CODES, _VERTICAL_FLIP_CODES = (2, 3, 7, 8), (3, 4, 6, 7)  # flips precede the transposition
# Indices into OpenCV's k1 k2 p1 p2 k3 k4 k5 k6 s1 s2 s3 s4 tau_x tau_y of the terms that are odd in x and in y.
_ODD_IN_X, _ODD_IN_Y = [3, 8, 9, 13], [2, 10, 11, 12]


def orient_size(size: Size, exif_code: int) -> Size:
    """Return `size` with height and width swapped if the EXIF orientation `exif_code` transposes the image."""
    return (size[1], size[0]) if exif_code > 4 else size


def infer_pixel_grid(size: Size, upright_size: Size, exif_code: int) -> PixelGrid | None:
    """Return the grid that a map of `size` lies in, given its image's `upright_size` and `exif_code`.

    Returns:
        None if the aspect ratio fits both grids, as under a half turn, or neither.
    """
    fits_upright = has_same_aspect_ratio(size, upright_size)
    if fits_upright == has_same_aspect_ratio(orient_size(size, exif_code), upright_size):
        return None
    return "upright" if fits_upright else "stored"


def infer_calibration_grid(calibration: Calibration, upright_size: Size, exif_code: int) -> PixelGrid | None:
    """Return the grid that `calibration` refers to, for an image of `upright_size` with orientation `exif_code`.

    If the calibration has no size, the image center nearer to its principal point decides.
    """
    if calibration.size:
        return infer_pixel_grid(calibration.size, upright_size, exif_code)
    stored_size = orient_size(upright_size, exif_code)
    if has_same_aspect_ratio(stored_size, upright_size):
        return None
    upright_distance, stored_distance = (
        math.dist(calibration.intrinsics.principal_point, (width / 2, height / 2))
        for height, width in (upright_size, stored_size)
    )
    return "upright" if upright_distance < stored_distance else "stored"


def orient_calibration(calibration: Calibration, exif_code: int) -> Calibration:
    """Convert a calibration of stored pixels into that of the upright image.

    Args:
        calibration: The calibration. It must state its size.
        exif_code: The image's EXIF orientation, 1 to 8.

    Raises:
        DataError: The image is transposed and the sensor is tilted about both axes, which has no exact equivalent.
    """
    assert calibration.size
    (fx, fy, cx, cy), (height, width) = calibration.intrinsics, calibration.size
    coefficients = np.zeros(14)
    coefficients[: len(calibration.distortion)] = calibration.distortion
    if exif_code in _HORIZONTAL_FLIP_CODES:
        cx = width - 1 - cx
        coefficients[_ODD_IN_X] *= -1
    if exif_code in _VERTICAL_FLIP_CODES:
        cy = height - 1 - cy
        coefficients[_ODD_IN_Y] *= -1
    if exif_code > 4:
        if coefficients[12:].all():
            raise DataError(
                f"A calibration with a tilted sensor cannot follow EXIF orientation {exif_code}. Remove the images' "
                "orientation tag."
            )
        fx, fy, cx, cy = fy, fx, cy, cx
        coefficients[_ODD_IN_X + _ODD_IN_Y] = coefficients[_ODD_IN_Y + _ODD_IN_X]
        coefficients[12:] *= -1  # a transposition reverses the sense of rotation
    distortion = tuple(coefficients[: len(calibration.distortion)].tolist())
    return calibration.model_copy(
        update={
            "intrinsics": Intrinsics(fx, fy, cx, cy),
            "size": orient_size(calibration.size, exif_code),
            "distortion": calibration.distortion if calibration.fisheye else distortion,  # a fisheye model is radial
        }
    )
