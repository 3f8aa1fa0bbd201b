"""KITTI's calibration files, the projection of its lidar scans into a color camera, and its scan pattern."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from ...common.errors import DataError, translate_errors
from ...common.geometry.images import Intrinsics, Size
from ...common.geometry.stereo_rig import StereoRig
from ..calibration.stereo import build_rectified_rig
from ..media.files import translate_read_errors

CAMERA_CALIBRATION_FILE, LIDAR_CALIBRATION_FILE = "calib_cam_to_cam.txt", "calib_velo_to_cam.txt"
RAW_CALIBRATION_HINT = "Unpack the day's calibration from KITTI raw (DATE_calib.zip) into its date directory."
UNITS_PER_METRE = 256  # of KITTI's 16-bit depth maps
# In pixels. Each recording day has its own image size.
FOCAL_BY_IMAGE_SIZE = {
    (375, 1242): 721.5377,
    (376, 1241): 718.856,
    (374, 1238): 718.3351,
    (370, 1226): 707.0912,
    (370, 1224): 707.0493,
}
BEAM_COUNT = 64
BEAM_ELEVATION_RANGE = (2, -24.8)  # degrees, from the top beam to the bottom one
MAX_PIXEL_FRACTION = 0.04  # of the image, that one scan covers


@lru_cache(maxsize=32)
def _parse_entries(text: str) -> dict[str, str]:
    # Split at the first colon only: the value of calib_time contains more.
    return {key.strip(): values for key, _, values in (line.partition(":") for line in text.splitlines())}


def _read_entries(path: Path) -> dict[str, str]:
    with translate_read_errors(path, "UTF-8 text"):
        return _parse_entries(path.read_text("utf-8-sig"))


def read_matrix(path: Path, key: str, shape: tuple[int, int], hint: str = RAW_CALIBRATION_HINT) -> np.ndarray:
    """Read one row-major entry of a KITTI calibration file.

    Args:
        path: The calibration file.
        key: The entry's name.
        shape: The shape of the result.
        hint: The last sentence of an error message.

    Raises:
        DataError: The file or the entry is missing or invalid.
    """
    if not path.is_file():
        raise DataError(f"The calibration file {path} is missing. {hint}")
    entries = _read_entries(path)
    try:
        return np.asarray_chkfinite(entries[key].split(), float).reshape(shape)
    except (KeyError, ValueError) as error:
        raise DataError(f"{path} has no entry {key!r} of {shape[0] * shape[1]} numbers. {hint}") from error


def read_camera_projection(date_directory: Path, camera: str = "02") -> np.ndarray:
    """Return the (3, 4) rectified projection of `camera`, "02" (left) or "03" (right), in `date_directory`."""
    return read_matrix(date_directory / CAMERA_CALIBRATION_FILE, f"P_rect_{camera}", (3, 4))


def read_stereo_rig(path: Path, hint: str = RAW_CALIBRATION_HINT) -> StereoRig:
    """Return the rectified color cameras in the calibration file `path`. An error message ends with `hint`."""
    left, right = (read_matrix(path, key, (3, 4), hint) for key in ("P_rect_02", "P_rect_03"))
    with translate_errors(f"{path} is not a stereo calibration", hint):
        return build_rectified_rig(left, right)


def read_lidar_projection(date_directory: Path, camera: str = "02") -> np.ndarray:
    """Return the (3, 4) projection of a homogeneous lidar point to (u z, v z, z) in `camera` of `date_directory`."""
    rectification, lidar_to_camera = np.eye(4), np.eye(4)
    rectification[:3, :3] = read_matrix(
        date_directory / CAMERA_CALIBRATION_FILE, "R_rect_00", (3, 3)
    )  # shared by all four cameras
    lidar_to_camera[:3, :3] = read_matrix(date_directory / LIDAR_CALIBRATION_FILE, "R", (3, 3))
    lidar_to_camera[:3, 3:] = read_matrix(date_directory / LIDAR_CALIBRATION_FILE, "T", (3, 1))
    return read_camera_projection(date_directory, camera) @ rectification @ lidar_to_camera


def require_calibrated_size(image_path: Path, size: Size, calibration_path: Path, camera: str = "02") -> None:
    """Reject a resized or cropped image. Its intrinsics differ, and its size does not determine them.

    Args:
        image_path: The image, for the error message.
        size: The image's (height, width).
        calibration_path: The calibration file. If it states no size, any of KITTI's image sizes is accepted.
        camera: The camera's number.

    Raises:
        DataError: `size` is not the calibrated size.
    """
    key = f"S_rect_{camera}"
    if key in _read_entries(calibration_path):
        width, height = read_matrix(calibration_path, key, (1, 2))[0].astype(int)
        valid_sizes = [(height, width)]
    else:
        valid_sizes = list(FOCAL_BY_IMAGE_SIZE)
    if size not in valid_sizes:
        height, width = valid_sizes[0]
        raise DataError(
            f"{image_path} is {size[0]}x{size[1]}, but {calibration_path} is for {height}x{width} ({key}). Use the "
            f"original images, or update {key} and P_rect_{camera} for these."
        )


def read_scan(path: Path) -> np.ndarray:
    """Return the (N, 3) points in metres of the scan at `path`: x forward, y left and z up.

    Raises:
        DataError: The file is unreadable or truncated.
    """
    with translate_read_errors(path, "a lidar scan"):
        data = path.read_bytes()
        if len(data) % 16:
            raise ValueError(f"its {len(data)} bytes are not a multiple of the 16 per point, so it is truncated")
    return np.frombuffer(data, "<f4").reshape(-1, 4)[:, :3]


def project_scan(points: np.ndarray, projection: np.ndarray, size: Size, legacy: bool = False) -> np.ndarray:
    """Rasterize a lidar scan to a depth map.

    Args:
        points: (N, 3) metres, with x forward.
        projection: The (3, 4) result of `read_lidar_projection`.
        size: The image's (height, width).
        legacy: Reproduce the two errors in the published 697-frame scores: pixels are shifted up and left by one,
            and the value is the lidar's x, which is about 0.28 m more than the camera's z.

    Returns:
        (H, W) float32 metres: the camera's z of the nearest point in each pixel, and 0 in empty pixels.
    """
    height, width = size
    points = points.compress(points[:, 0] >= 0, axis=0).astype(np.float64)
    with np.errstate(all="ignore"):  # the bounds check rejects points that are not finite or have z = 0
        u, v, z = (points @ projection[:, :3].T + projection[:, 3]).T
        columns, rows = np.round(u / z) - legacy, np.round(v / z) - legacy
    visible = np.flatnonzero((z > 0) & (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height))
    pixel_indices = (rows[visible] * width + columns[visible]).astype(int)
    distances = points[:, 0] if legacy else z
    depth = np.zeros(height * width, np.float32)
    depth[pixel_indices] = np.inf
    np.minimum.at(depth, pixel_indices, distances[visible].astype(np.float32))
    return depth.reshape(size)


def make_scan_mask(intrinsics: Intrinsics, size: Size) -> np.ndarray:
    """Return the (H, W) bool mask of the pixels that KITTI's lidar hits from a camera of `intrinsics` and `size`."""
    (fx, fy, cx, cy), (height, width) = intrinsics, size
    points_per_beam = max(round(MAX_PIXEL_FRACTION * height * width / BEAM_COUNT), 1)
    # A golden-ratio phase offset for each beam prevents the points from aligning in columns.
    phases = np.arange(BEAM_COUNT)[:, None] * 0.618 % 1
    sweep_fractions = (np.arange(points_per_beam) + phases) / points_per_beam
    min_azimuth, max_azimuth = np.arctan((np.array([-0.5, width - 0.5]) - cx) / fx)
    azimuth = min_azimuth + (max_azimuth - min_azimuth) * sweep_fractions
    elevation = np.radians(np.linspace(*BEAM_ELEVATION_RANGE, BEAM_COUNT))[:, None]
    rays = np.stack([np.tan(azimuth), -np.tan(elevation) / np.cos(azimuth), np.ones_like(azimuth)], -1)
    # The axes are reversed to (z, y, x), since `project_scan` expects the forward axis first.
    projection = np.array([[cx, 0, fx, 0], [cy, fy, 0, 0], [1, 0, 0, 0]])
    return project_scan(rays.reshape(-1, 3)[:, ::-1], projection, size) > 0
