"""Read calibration files: ROS `camera_info`, OpenCV, Kalibr, Open3D, RealSense, and a matrix as text."""

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from ...common.errors import ConfigurationError, translate_errors
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Intrinsics, Size
from ...common.geometry.undistortion import check_invertible
from ..media.files import list_files
from .documents import parse_document, parse_numbers
from .fields import CalibrationFields
from .model_names import is_fisheye_model

CALIBRATION_SUFFIXES = (".yaml", ".yml", ".json", ".xml", ".txt", ".csv")
MAX_FILE_BYTES = 16 * 2**20
MAX_FOCAL_RATIO = 20  # between fx and fy
MAX_PRINCIPAL_POINT_OFFSET = 3  # from the image center, in image sides
_FORMAT_HINT = "Pass a ROS, OpenCV, Kalibr, Open3D or RealSense calibration, or a 3x3 matrix as text."

CameraLike = str | os.PathLike[str] | Calibration


def build_calibration(
    intrinsics: Sequence[float], size: Size | None, distortion: Sequence[float], model: str
) -> Calibration:
    """Build a calibration from coefficients and the name of their model.

    Args:
        intrinsics: fx, fy, cx and cy in pixels.
        size: The calibrated (height, width), if known.
        distortion: The coefficients in OpenCV's order.
        model: The distortion model in any tool's spelling. An empty string means OpenCV's pinhole model.

    Returns:
        The calibration. All-zero pinhole coefficients are dropped.

    Raises:
        ValueError: `model` is unsupported, or a value is invalid.
    """
    fx, fy, cx, cy = map(float, intrinsics)
    fisheye = is_fisheye_model(model, any(distortion))
    if fisheye and not any(distortion[4:]):  # ROS and RealSense pad a fisheye's four coefficients to five
        distortion = distortion[:4]
    coefficients = tuple(map(float, distortion)) if fisheye or any(distortion) else ()
    return Calibration(intrinsics=Intrinsics(fx, fy, cx, cy), size=size, distortion=coefficients, fisheye=fisheye)


def extract_intrinsics(numbers: Sequence[float]) -> Intrinsics:
    """Return fx, fy, cx and cy from `numbers`, a flattened 3x3, 3x4 or 4x4 camera matrix.

    A 3x3 matrix may be column-major, as Open3D's is.

    Raises:
        ValueError: `numbers` is not a camera matrix.
    """
    if len(numbers) not in (9, 12, 16):
        raise ValueError(f"the camera matrix has {len(numbers)} numbers, expected 9, 12 or 16")
    matrix = np.reshape(numbers, (-1, 3 if len(numbers) == 9 else 4))[:3, :3]
    if matrix[2, :2].any():
        matrix = matrix.T
    has_skew = abs(matrix[0, 1]) > 0.01 * abs(matrix[0, 0])
    if matrix[2].tolist() != [0, 0, 1] or matrix[1, 0] or has_skew:
        raise ValueError(f"the camera matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], got {matrix.tolist()}")
    return Intrinsics.from_matrix(matrix)


def _select_camera(document: Any, camera_name: str) -> dict[str, Any]:
    """Return the block `camera_name` of a Kalibr camera chain, or `document` itself for other formats."""
    if isinstance(document, dict):
        cameras = {key.lower().replace("_", ""): value for key, value in document.items()}
        if names := [name for name in cameras if re.fullmatch("cam[0-9]+", name)]:
            camera_name = camera_name or (names[0] if len(names) == 1 else "")
            if camera_name not in names:
                raise ValueError(f"it contains {' and '.join(names)}; select one, as in FILE:{names[0]}")
            document = cameras[camera_name]
    if not isinstance(document, dict):
        raise ValueError("it has no camera matrix")
    return document


def _check_plausible(calibration: Calibration) -> None:
    """Raise ValueError if no physical camera has `calibration`."""
    fx, fy, cx, cy = calibration.intrinsics
    if max(fx, fy) > MAX_FOCAL_RATIO * min(fx, fy):
        raise ValueError(f"fx={fx:g} and fy={fy:g} differ by a factor of more than {MAX_FOCAL_RATIO}")
    if calibration.size:
        height, width = calibration.size
        if max(abs(cx / width - 0.5), abs(cy / height - 0.5)) > MAX_PRINCIPAL_POINT_OFFSET:
            raise ValueError(f"cx={cx:g}, cy={cy:g} is far outside an image of width={width}, height={height}")
        check_invertible(calibration)


def is_matrix_text(text: str) -> bool:
    """Return whether `text` is a bare matrix, rather than YAML, JSON or XML."""
    return not re.search("[:<{]", re.sub("#.*", "", text))


def _parse_calibration(text: str, camera_name: str) -> Calibration:
    if not text:
        raise ValueError("it is empty")
    if is_matrix_text(text):
        numbers = parse_numbers(re.sub("#.*", "", text), "the camera matrix")
        calibration = Calibration(intrinsics=extract_intrinsics(numbers))
        _check_plausible(calibration)
        return calibration
    return parse_camera(_select_camera(parse_document(text), camera_name))


def parse_camera(document: dict[str, Any]) -> Calibration:
    """Return the calibration in `document`, the parsed fields of one camera. Raise ValueError if it is invalid."""
    fields = CalibrationFields(document)
    matrix = fields.pop_matrix()
    distortion, model = fields.pop_distortion()
    fx, fy, cx, cy = matrix if len(matrix) == 4 else extract_intrinsics(matrix)
    intrinsics = fx, fy, cx - fields.pixel_origin, cy - fields.pixel_origin
    calibration = build_calibration(intrinsics, fields.pop_size(), distortion, model)
    _check_plausible(calibration)
    return calibration.apply_roi(*fields.pop_roi())


def read_calibration(name: str | os.PathLike[str]) -> Calibration:
    """Read a calibration file.

    Args:
        name: The file's path. `FILE:cam1` selects one camera of a Kalibr file.

    Returns:
        The calibration, with any region of interest and binning applied.

    Raises:
        DataError: The file is unreadable, or has an invalid value or a distortion key or model that is not understood.
    """
    path, camera_name, *_ = *re.split(":(?=cam[0-9]+$)", os.fspath(name)), ""
    with translate_calibration_errors(path, _FORMAT_HINT):
        return _parse_calibration(read_calibration_text(Path(path)), camera_name)


def translate_calibration_errors(path: object, hint: str) -> AbstractContextManager[None]:
    """Return a context that re-raises a failure to read or parse `path` as a DataError that ends with `hint`."""
    parse_errors = OSError, ValueError, OverflowError, RecursionError, SyntaxError
    return translate_errors(f"Cannot read {path} as a calibration", hint, parse_errors)


def read_calibration_text(path: Path) -> str:
    """Return the text of the file `path`. Raise ValueError if it exceeds MAX_FILE_BYTES."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES // 2**20} MB")
    return path.read_text("utf-8-sig", errors="replace").strip()


def resolve_calibration(
    focal: float | None, intrinsics: Sequence[float] | None, camera: CameraLike | None
) -> Calibration | None:
    """Resolve the mutually exclusive camera parameters into a calibration.

    Args:
        focal: A focal length in pixels. It is only checked for conflicts.
        intrinsics: fx, fy, cx and cy in pixels.
        camera: A calibration, or the path of a calibration file.

    Returns:
        The calibration, or None if neither `intrinsics` nor `camera` is set.

    Raises:
        ConfigurationError: More than one parameter is set, or `intrinsics` is invalid.
        DataError: The file `camera` is not a valid calibration.
    """
    parameters = {"focal": focal, "intrinsics": intrinsics, "camera": camera}
    if len(names := [f"`{name}`" for name, value in parameters.items() if value is not None]) > 1:
        raise ConfigurationError(f"{' and '.join(names)} are mutually exclusive. Pass only one.")
    if intrinsics is not None:
        failure = f"`intrinsics` is invalid, got {tuple(intrinsics)}"
        with translate_errors(failure, "Pass FX,FY,CX,CY in pixels.", error_type=ConfigurationError):
            calibration = Calibration.model_validate({"intrinsics": tuple(intrinsics)})
            _check_plausible(calibration)
            return calibration
    return camera if camera is None or isinstance(camera, Calibration) else read_calibration(camera)


def find_calibration_files(directory: Path) -> dict[str, Path]:
    """Return the per-frame calibration files under `directory`, keyed by relative path without the suffix."""
    paths = (path.removeprefix("./") for path in list_files(directory, ".", CALIBRATION_SUFFIXES))
    return {normalize("NFC", path.rpartition(".")[0]): directory / path for path in paths}
