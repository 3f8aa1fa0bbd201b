"""COLMAP reconstructions. Their points are sparse depth of unknown scale."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...common.errors import DataError, ResourceError, translate_errors
from ...common.geometry.calibration import Calibration
from ..calibration.files import build_calibration
from ..datasets.frame_counts import FrameCounts
from ..media.files import list_files, make_natural_sort_key
from ..media.images import IMAGE_SUFFIXES
from .capture import Capture, Captures

MAX_REPROJECTION_ERROR = 2.0  # pixels
_MODEL_PATTERNS = ("sparse/*", "sparse", "reconstruction", "reconstruction/*", "colmap/sparse/*", "colmap/sparse")
# COLMAP's camera models whose parameters end in OpenCV's distortion coefficients.
_SINGLE_FOCAL_MODELS = ("SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE")
_DUAL_FOCAL_MODELS = ("PINHOLE", "OPENCV", "FULL_OPENCV", "OPENCV_FISHEYE")


def find_models(root: Path) -> list[Path]:
    """Return the directories below `root` that hold a COLMAP model, in order of preference among equal sizes."""
    directories = [
        directory
        for pattern in _MODEL_PATTERNS
        for directory in sorted(root.glob(pattern), key=lambda path: make_natural_sort_key(path.name))
        if not directory.name.startswith(".")
    ]
    return [
        directory
        for directory in (*directories, root)
        if any((directory / f"points3D.{suffix}").is_file() for suffix in ("bin", "txt"))
    ]


def read_colmap(root: Path, model_directories: list[Path]) -> Captures:
    """Read the model with the most registered images. COLMAP numbers its models in order of creation, not of size.

    Args:
        root: The directory that holds images/.
        model_directories: The result of `find_models`.

    Returns:
        The registered images. `load_geometry` adds their calibration and points, in stored pixel coordinates, since
        COLMAP ignores EXIF orientation.

    Raises:
        ResourceError: pycolmap is not installed.
        DataError: A model is unreadable, or none of its images is on disk.
    """
    models = ((directory, _load_reconstruction(directory)) for directory in model_directories)
    directory, reconstruction = max(models, key=lambda model: model[1].num_reg_images())
    registered_images = {f"images/{image.name}": image for image in reconstruction.images.values() if image.has_pose}
    paths = sorted(registered_images, key=make_natural_sort_key)
    frames = [Capture(path) for path in paths if (root / path).is_file()]
    if paths and not frames:
        raise DataError(f"{root / paths[0]} is missing. Set `root` to the directory that holds images/ and the model.")
    unregistered_images = tuple(
        path for path in list_files(root, "images", IMAGE_SUFFIXES) if path not in registered_images
    )
    counts = FrameCounts(listed=len(paths) + len(unregistered_images), paired=len(frames))
    counts.exclude("not registered in the COLMAP model", len(unregistered_images))
    counts.exclude("image file is missing", len(paths) - len(frames))
    layout = "a COLMAP model"
    if len(model_directories) > 1:
        layout += f" ({directory.relative_to(root).as_posix()}, the largest of {len(model_directories)})"
    return Captures(
        layout,
        root,
        frames,
        metric=False,
        sparse=True,
        counts=counts,
        depth_count=len(paths),
        unpaired_images=unregistered_images,
        has_timestamps=False,
        load_geometry=partial(_load_geometry, directory, reconstruction, registered_images),
    )


def _load_reconstruction(directory: Path) -> Any:
    failure = f"{directory} is a COLMAP model, which needs pycolmap"
    with translate_errors(failure, "Run: pip install pycolmap", ImportError, error_type=ResourceError):
        import pycolmap

    with translate_errors(f"Cannot read {directory} as a COLMAP model", "Export it again.", Exception):
        return pycolmap.Reconstruction(str(directory))


def _load_geometry(directory: Path, reconstruction: Any, images: dict[str, Any], capture: Capture) -> Capture:
    with translate_errors(f"Cannot read {directory} as a COLMAP model", "Export it again.", Exception):
        image = images[capture.image]
        calibration = _convert_camera(reconstruction.cameras[image.camera_id])
        observed_points = [reconstruction.points3D[point.point3D_id] for point in image.get_observation_points2D()]
        world_points = [point.xyz for point in observed_points if point.error < MAX_REPROJECTION_ERROR]
        depth = calibration.rasterize_depth(image.cam_from_world() * np.reshape(world_points, (-1, 3)))
    rows, columns = depth.nonzero()
    points = zip(rows.tolist(), columns.tolist(), depth[rows, columns].tolist(), strict=True)
    return capture._replace(calibration=calibration, points=tuple(points), points_size=calibration.size)


def _convert_camera(camera: Any) -> Calibration:
    if (model := camera.model.name) not in _SINGLE_FOCAL_MODELS + _DUAL_FOCAL_MODELS:
        raise ValueError(f"its camera model, {model}, is none of OpenCV's")
    parameters = camera.params.tolist()
    fx, fy, cx, cy, *distortion = [parameters[0], *parameters] if model in _SINGLE_FOCAL_MODELS else parameters
    distortion += [0] * (4 - len(distortion))
    distortion_model = "fisheye" if "FISHEYE" in model else ""
    # COLMAP puts the first pixel's center at 0.5.
    return build_calibration((fx, fy, cx - 0.5, cy - 0.5), (camera.height, camera.width), distortion, distortion_model)
