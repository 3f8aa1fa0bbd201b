"""Per-image intrinsics of KITTI's depth prediction benchmark, which account for each image's crop."""

import os
from pathlib import Path

from ...common.errors import DataError
from ...common.geometry.images import Intrinsics
from .files import read_calibration

VALIDATION_DIRECTORY, TEST_DIRECTORY = "val_selection_cropped", "test_depth_prediction_anonymous"
COMPLETION_DIRECTORY = "test_depth_completion_anonymous"
_DIRECTORIES = (VALIDATION_DIRECTORY, TEST_DIRECTORY, COMPLETION_DIRECTORY)


def get_intrinsics_path(image: Path) -> Path:
    """Return the path of the intrinsics file for `image`, which is `image/NAME.png`."""
    return image.parent.parent / "intrinsics" / f"{image.stem}.txt"


def read_benchmark_intrinsics(image: Path) -> Intrinsics | None:
    """Return the intrinsics of the 352x1216 `image`, or None if it is outside the benchmark's directories.

    Raises:
        DataError: The image's intrinsics file is missing or invalid.
    """
    image = Path(os.path.abspath(image))  # not resolved: each image may be a symlink
    if image.parent.name != "image" or image.parent.parent.name not in _DIRECTORIES:
        return None
    if not (path := get_intrinsics_path(image)).is_file():
        raise DataError(
            f"{path} is missing, so the intrinsics of {image} are unknown. Extract data_depth_selection.zip again."
        )
    return read_calibration(path).intrinsics
