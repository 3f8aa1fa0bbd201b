"""KITTI's depth prediction benchmark: 1,000 validation frames, and 500 test frames with withheld ground truth."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ...common.errors import DataError
from ...common.geometry.images import KB_SIZE
from ..calibration.kitti_benchmark import (
    COMPLETION_DIRECTORY,
    TEST_DIRECTORY,
    VALIDATION_DIRECTORY,
    get_intrinsics_path,
    read_benchmark_intrinsics,
)
from ..media.depth import read_16bit_depth
from ..media.files import get_stem, list_files
from .base import Dataset, DatasetInfo, Frame, FrameGeometry, Source, Split
from .lidar import UNITS_PER_METRE

_IMAGE_STEM_PATTERN = re.compile(r"(.+_sync)_image_([0-9]+)_image_(0[23])")
# The directory of each ground truth. "lidar" is the single scan that `eval --sparse-depth lidar` takes as input.
_DEPTH_DIRECTORIES = {"depth": "groundtruth_depth", "lidar": "velodyne_raw"}


class KittiBenchmark(Dataset):
    """Reads data_depth_selection.zip, whose images are already cropped and have their own intrinsics."""

    info = DatasetInfo(
        name="kitti-benchmark",
        max_depth=None,
        depth_dtype="uint16",
        depth_step=1 / UNITS_PER_METRE,
        sparse=True,
        published={"val": 1000, "test": 500},
    )
    default_size = KB_SIZE
    download_hint = (
        "From https://www.cvlibs.net/datasets/kitti/eval_depth.php download data_depth_selection.zip, and unpack it "
        f"there, as in depth_selection/{VALIDATION_DIRECTORY}/image/."
    )

    def list_frames(self) -> list[Frame]:
        return [*self._iterate_frames("val", VALIDATION_DIRECTORY), *self._iterate_frames("test", TEST_DIRECTORY)]

    def list_candidate_frames(self, names: Iterable[str]) -> list[Frame]:
        """Add the depth completion test frames, which train on their single scans, if one of `names` is among them."""
        if not any(COMPLETION_DIRECTORY in name for name in names):
            return self.list_frames()
        self.info = self.info.model_copy(update={"training_truths": tuple(_DEPTH_DIRECTORIES)})
        return [*self.list_frames(), *self._iterate_frames("train", COMPLETION_DIRECTORY)]

    def _locate_directory(self, name: str) -> str:
        """Return the path of the split directory `name`. The root is it, depth_selection/, or the latter's parent."""
        if self.root.name == name:
            return "."
        return name if (self.root / name).is_dir() else f"depth_selection/{name}"

    def _iterate_frames(self, split: Split, directory_name: str) -> Iterator[Frame]:
        directory = self._locate_directory(directory_name)
        depth_paths = {
            (depth_directory, get_stem(path)): Path(path).as_posix()
            for depth_directory in _DEPTH_DIRECTORIES.values()
            for path in list_files(self.root, f"{directory}/{depth_directory}", (".png",))
        }
        for image_path in map(Path, list_files(self.root, f"{directory}/image", (".png",))):
            ground_truths = {
                name: Source((depth_path,))
                for name, depth_directory in _DEPTH_DIRECTORIES.items()
                if (
                    depth_path := depth_paths.get(
                        (depth_directory, image_path.stem.replace("image", depth_directory, 1))
                    )
                )
            }
            intrinsics_path = get_intrinsics_path(image_path).as_posix()
            has_intrinsics = (self.root / intrinsics_path).is_file()  # `read_geometry` reports a missing file
            sequence, position = "", 0
            if match := _IMAGE_STEM_PATTERN.fullmatch(image_path.stem):
                drive, number, camera = match.groups()
                sequence, position = drive if camera == "02" else f"{drive}/right", int(number)
            yield Frame(
                image_path.with_suffix("").as_posix(),
                split,
                Source((image_path.as_posix(),)),
                ground_truths,
                Source((intrinsics_path,) if has_intrinsics else ()),
                sequence,
                position,
            )

    def read_geometry(self, frame: Frame) -> FrameGeometry:
        size, image_path = self.require_calibrated_size(frame, KB_SIZE), self.root / frame.image.files[0]
        if not (intrinsics := read_benchmark_intrinsics(image_path)):
            raise DataError(
                f"{image_path} is in a subdirectory that the benchmark does not have. Move it out of {self.root}."
            )
        return FrameGeometry(size, intrinsics, (0, 0, *size), size)

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        return read_16bit_depth(self.root / frame.ground_truths[name].files[0], UNITS_PER_METRE)
