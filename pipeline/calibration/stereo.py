"""Read stereo calibrations: a Kalibr camera chain, OpenCV's two cameras with R and T, and ROS `camera_info` pairs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Intrinsics
from ...common.geometry.stereo_rig import StereoRig
from .documents import parse_document, parse_numbers
from .fields import normalize_key
from .files import is_matrix_text, parse_camera, read_calibration_text, translate_calibration_errors

_FORMAT_HINT = (
    "Pass a Kalibr camera chain, an OpenCV file with both cameras, R and T, or ROS's left.yaml beside right.yaml."
)
# Keys are in the form that `normalize_key` returns. A key of one camera has a prefix or a suffix that names its side.
_SIDE_MARKERS = ("left|l|1", "right|r|2")
_CAMERA_KEYS = {
    "camera_matrix": "m|k|mtx|cm|cameramatrix|intrinsics?(matrix)?",
    "distortion_coefficients": "d|(dist|distortion)(coeffs?|coefs?|coefficients)?",
}
_SHARED_KEY_PATTERN = re.compile("(image)?(width|height)|imagesize|resolution|.*model|.*fisheye")
_ROTATION_KEYS = ("r", "rot", "rotation", "rotationmatrix", "rotationvector", "rvec", "om")
_TRANSLATION_KEYS = ("t", "trans", "translation", "translationvector", "tvec")

type Document = dict[str, Any]


class _RosCamera(NamedTuple):
    """One camera of a ROS stereo pair.

    Attributes:
        calibration: K and D.
        rectification: R, 9 numbers.
        projection: P, 12 numbers.
    """

    calibration: Calibration
    rectification: Sequence[float]
    projection: Sequence[float]


def build_rectified_rig(left: np.ndarray, right: np.ndarray) -> StereoRig:
    """Return the rig of the rectified (3, 4) projections `left` and `right`.

    Raises:
        ValueError: A focal length is not positive, or the cameras coincide.
    """
    left_camera, right_camera = (Calibration(intrinsics=Intrinsics.from_matrix(p)) for p in (left, right))
    baseline = float((left[0, 3] - right[0, 3]) / left[0, 0])
    return StereoRig(left=left_camera, right=right_camera, translation=(-baseline, 0, 0))


def _build_ros_rig(left: _RosCamera, right: _RosCamera) -> StereoRig | None:
    """Return the rig of the unrectified images, or None if the projection matrices state no baseline."""
    left_projection, right_projection = (np.reshape(camera.projection, (3, 4)) for camera in (left, right))
    if left_projection[0, 3] == right_projection[0, 3]:
        return None
    rig = build_rectified_rig(left_projection, right_projection)
    # Drivers leave R at zero if they do not rectify.
    left_rotation, right_rotation = (
        np.reshape(camera.rectification, (3, 3)) if any(camera.rectification) else np.eye(3) for camera in (left, right)
    )
    transform = right_rotation.T @ np.column_stack([left_rotation, rig.translation])
    return StereoRig.from_transform(left.calibration, right.calibration, transform)


def _read_document(path: Path) -> Document:
    """Return the fields of the calibration file `path` by their original keys, or none for a bare matrix."""
    text = read_calibration_text(path)
    document = {} if is_matrix_text(text) else parse_document(text)
    return document if isinstance(document, dict) else {}


def _find_numbers(document: Document, keys: Sequence[str]) -> list[float]:
    """Return the numbers of the first field of `document` whose normalized key is in `keys`, or an empty list."""
    return next((parse_numbers(value, repr(key)) for key, value in document.items() if normalize_key(key) in keys), [])


def _find_transform(document: Document, *keys: str) -> np.ndarray | None:
    numbers = _find_numbers(document, keys)
    if len(numbers) not in (0, 12, 16):
        raise ValueError(f"the transform between the cameras has {len(numbers)} numbers, expected 12 or 16")
    return np.vstack([np.reshape(numbers[:12], (3, 4)), [0, 0, 0, 1]]) if numbers else None


def _parse_kalibr(document: Document) -> StereoRig | None:
    cameras = {normalize_key(key): value for key, value in document.items()}
    left, right = cameras.get("cam0"), cameras.get("cam1")
    if not (isinstance(left, dict) and isinstance(right, dict)):
        return None
    transform = _find_transform(right, "tcncnm1")
    if transform is None:
        transform = _find_transform(document, "tcam1cam0")
    if transform is None:
        left_from_imu, right_from_imu = _find_transform(left, "tcamimu"), _find_transform(right, "tcamimu")
        if left_from_imu is None or right_from_imu is None:
            raise ValueError("cam1 has neither 'T_cn_cnm1' nor 'T_cam_imu'")
        transform = right_from_imu @ np.linalg.inv(left_from_imu)
    return StereoRig.from_transform(parse_camera(left), parse_camera(right), transform)


def _select_opencv_camera(document: Document, marker: str) -> Document:
    """Return the fields of the camera whose keys or section `marker` matches, or none if there is no such camera."""
    fields: Document = {}
    for key, value in document.items():
        if isinstance(value, dict) and re.fullmatch(f"(cam|camera)?({marker})(cam|camera)?", normalize_key(key)):
            fields |= {} if "data" in value else value
        for name, pattern in _CAMERA_KEYS.items():
            if re.fullmatch(f"({marker})({pattern})|({pattern})({marker})", normalize_key(key)):
                # One number under `k1` or `d1` is a distortion coefficient of a single camera.
                fields |= {name: value} if len(parse_numbers(value, repr(key))) > 1 else {}
    shared_fields = {key: value for key, value in document.items() if _SHARED_KEY_PATTERN.fullmatch(normalize_key(key))}
    return fields and shared_fields | fields


def _parse_opencv(document: Document) -> StereoRig | None:
    left, right = (_select_opencv_camera(document, marker) for marker in _SIDE_MARKERS)
    if not (left and right):
        return None
    rotation, translation = _find_numbers(document, _ROTATION_KEYS), _find_numbers(document, _TRANSLATION_KEYS)
    if len(rotation) not in (3, 9) or len(translation) != 3:
        raise ValueError(f"'R' must have 9 or 3 numbers and 'T' 3, got {len(rotation)} and {len(translation)}")
    rotation_matrix = cv2.Rodrigues(np.array(rotation))[0] if len(rotation) == 3 else np.reshape(rotation, (3, 3))
    transform = np.column_stack([rotation_matrix, translation])
    return StereoRig.from_transform(parse_camera(left), parse_camera(right), transform)


def _parse_ros_camera(document: Document) -> _RosCamera | None:
    rectification = _find_numbers(document, ("rectificationmatrix", "r"))
    projection = _find_numbers(document, ("projectionmatrix", "p"))
    is_ros_camera = len(rectification) == 9 and len(projection) == 12
    return _RosCamera(parse_camera(document), rectification, projection) if is_ros_camera else None


def _find_sibling(path: Path, word: str, replacement: str) -> Path | None:
    """Return the file beside `path` whose name has `replacement` in place of `word`, in any case."""
    name = path.name.lower().replace(word, replacement)
    if name == path.name.lower():
        return None
    return next((path.with_name(sibling) for sibling in os.listdir(path.parent) if sibling.lower() == name), None)


def read_stereo_calibration(path: Path) -> StereoRig | None:
    """Read a stereo calibration.

    Args:
        path: The file. ROS's left.yaml is read with right.yaml, and OpenCV's intrinsics.yml with extrinsics.yml.

    Returns:
        The rig, or None if `path` is not a file or describes one camera.

    Raises:
        DataError: The file is unreadable or invalid.
    """
    if not path.is_file():
        return None
    with translate_calibration_errors(path, _FORMAT_HINT):
        document = _read_document(path)
        if extrinsics_path := _find_sibling(path, "intrinsic", "extrinsic"):
            document = _read_document(extrinsics_path) | document
        if rig := _parse_kalibr(document) or _parse_opencv(document):
            return rig
        if not ((right_path := _find_sibling(path, "left", "right")) and (left := _parse_ros_camera(document))):
            return None
    with translate_calibration_errors(right_path, _FORMAT_HINT):
        right = _parse_ros_camera(_read_document(right_path))
        return _build_ros_rig(left, right) if right else None


def read_euroc_rig(left_path: Path, right_path: Path) -> StereoRig:
    """Return the rig of EuRoC's `sensor.yaml` files `left_path` and `right_path`. Raise DataError if one is invalid."""
    cameras, body_from_cameras = [], []
    for path in left_path, right_path:
        with translate_calibration_errors(path, "Restore the file, or set `camera` to a stereo calibration."):
            document = _read_document(path)
            cameras.append(parse_camera(document))
            if (body_from_camera := _find_transform(document, "tbs")) is None:
                raise ValueError("it has no 'T_BS'")
            body_from_cameras.append(body_from_camera)
    with translate_calibration_errors(right_path, "Correct 'T_BS' of both cameras."):
        right_from_left = np.linalg.inv(body_from_cameras[1]) @ body_from_cameras[0]
        return StereoRig.from_transform(cameras[0], cameras[1], right_from_left)
