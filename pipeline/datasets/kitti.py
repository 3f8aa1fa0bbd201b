"""KITTI raw drives under the Eigen split."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np

from ...common.geometry.images import KB_SIZE, Intrinsics, Size, compute_kb_crop
from ...common.geometry.stereo_rig import StereoRig
from ..media.depth import read_16bit_codes, read_16bit_depth
from ..media.files import get_stem, list_files, remove_suffix
from . import lidar
from .base import LABEL_OPTIONS, SPLITS, Dataset, DatasetInfo, DatasetOptions, Frame, FrameGeometry, Source, Split

EIGEN_SPLIT = tomllib.loads(files(__package__).joinpath("eigen_split.toml").read_text("utf-8"))
TEST_FRAME_COUNT = sum(map(len, EIGEN_SPLIT["test"].values()))
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
_FRAME_ID_PATTERN = re.compile(r"([0-9_]{10}_drive_[0-9]{4})_sync/image_(0[23])/data/([0-9]+)$")


class Kitti(Dataset):
    """Reads the left camera, with annotated depth and projected lidar scans as ground truth."""

    info = DatasetInfo(
        name="kitti",
        max_depth=80,
        training_truths=("annotated", "lidar"),
        depth_dtype="uint16",
        depth_step=1 / lidar.UNITS_PER_METRE,
        sparse=True,
        published={
            "train": sum(EIGEN_SPLIT["train"].values()),
            "val": sum(EIGEN_SPLIT["val"].values()),
            "test": TEST_FRAME_COUNT,
        },
    )
    supported_options = ("root", *LABEL_OPTIONS)
    default_size = KB_SIZE
    download_hint = (
        "From https://www.cvlibs.net/datasets/kitti/raw_data.php download the synced+rectified drives of the Eigen "
        "split (any subset is enough) and each day's calibration, and unpack them there, as in "
        "2011_09_26/2011_09_26_drive_0001_sync/image_02/data/. Unpack data_depth_annotated.zip beside the date "
        "directories."
    )

    def __init__(self, options: DatasetOptions, size: Size | None = None) -> None:
        super().__init__(options, size)
        self._geometries: dict[tuple[str, str, Size], FrameGeometry] = {}  # by date, camera and image size
        self._rigs: dict[Path, StereoRig] = {}  # by date directory

    def list_frames(self) -> list[Frame]:
        frames = [
            frame
            for split in SPLITS
            for drive_name in EIGEN_SPLIT[split]
            for frame in self._iterate_drive_frames(drive_name, "02", EIGEN_SPLIT["test"].get(drive_name))
        ]
        directories = (path.relative_to(self.root).as_posix() for path in self.root.glob("*/*_sync/image_02/data"))
        image_count = sum(len(self._list_by_number(directory, *_IMAGE_SUFFIXES)) for directory in directories)
        self.record_counts(frames, {"not in the Eigen split": image_count - len(frames)})
        return frames

    def list_candidate_frames(self, names: Iterable[str]) -> list[Frame]:
        """Return the frames that `names` lists. They may be of any drive, and of either color camera."""
        requested_numbers: dict[tuple[str, str], list[int]] = {}
        for match in filter(None, map(_FRAME_ID_PATTERN.search, names)):
            drive_name, camera, number = match.groups()
            requested_numbers.setdefault((drive_name, camera), []).append(int(number))
        return [
            frame
            for (drive_name, camera), numbers in sorted(requested_numbers.items())
            for frame in self._iterate_drive_frames(drive_name, camera, numbers)
        ]

    def _list_by_number(self, directory: str, *suffixes: str) -> dict[int, str]:
        """Return the files in `directory` by frame number, since some drives lack scans. The first suffix wins."""
        paths = list_files(self.root, directory, suffixes)
        ordered_paths = [path for suffix in reversed(suffixes) for path in paths if path.lower().endswith(suffix)]
        return {int(get_stem(path)): path for path in ordered_paths if get_stem(path).isdecimal()}

    def _list_annotated_depth(self, date: str, drive: str, camera: str) -> dict[int, str]:
        """Return the annotated depth maps of `camera` in `drive` of `date`, by frame number.

        They may be in the archive's train/ and val/, in the two merged, or in the raw drive. The archive's split is
        not Eigen's, so it is ignored.
        """
        prefixes = [
            f"{archive}{split}" for archive in ("data_depth_annotated/", "") for split in ("train/", "val/", "")
        ]
        paths: dict[int, str] = {}
        for prefix in [*prefixes, f"{date}/"]:
            paths |= self._list_by_number(f"{prefix}{drive}/proj_depth/groundtruth/image_{camera}", ".png")
        return paths

    def _iterate_drive_frames(
        self, drive_name: str, camera: str, requested_numbers: list[int] | None
    ) -> Iterator[Frame]:
        """Yield the frames of `camera` in `drive_name` that are on disk: all, or only `requested_numbers`."""
        date, drive = drive_name[:10], f"{drive_name}_sync"
        images = self._list_by_number(f"{date}/{drive}/image_{camera}/data", *_IMAGE_SUFFIXES)
        numbers = sorted(images.keys() & requested_numbers if requested_numbers else images)
        if not numbers:
            return
        scans = self._list_by_number(f"{date}/{drive}/velodyne_points/data", ".bin")
        depth_maps = self._list_annotated_depth(date, drive, camera)
        calibration = Source(settings=str(lidar.read_camera_projection(self.root / date, camera).tolist()))
        projection = str(lidar.read_lidar_projection(self.root / date, camera).tolist()) if scans else ""
        sequence = drive if camera == "02" else f"{drive}/right"
        for number in numbers:
            is_test = number in EIGEN_SPLIT["test"].get(drive_name, ())
            split: Split = "test" if is_test else "val" if drive_name in EIGEN_SPLIT["val"] else "train"
            ground_truths = {"annotated": Source((depth_maps[number],))} if number in depth_maps else {}
            if number in scans:
                ground_truths["lidar"] = Source((scans[number],), projection)
                if is_test:
                    ground_truths["lidar_x"] = ground_truths["lidar"]
            path = images[number]
            yield Frame(remove_suffix(path), split, Source((path,)), ground_truths, calibration, sequence, number)

    def _locate_calibration(self, frame: Frame) -> tuple[Path, str]:
        """Return the date directory and the camera number of `frame`."""
        return self.root / frame.id[:10], "03" if "/image_03/" in frame.id else "02"

    def read_geometry(self, frame: Frame) -> FrameGeometry:
        size = self.read_image_size(frame)
        date_directory, camera = self._locate_calibration(frame)
        if (key := (date_directory.name, camera, size)) not in self._geometries:
            intrinsics = Intrinsics.from_matrix(lidar.read_camera_projection(date_directory, camera))
            image_path = self.root / frame.image.files[0]
            lidar.require_calibrated_size(image_path, size, date_directory / lidar.CAMERA_CALIBRATION_FILE, camera)
            self._geometries[key] = FrameGeometry(size, intrinsics, compute_kb_crop(size), size)
        return self._geometries[key]

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        path = self.root / frame.ground_truths[name].files[0]
        if name == "annotated":
            return read_16bit_depth(path, lidar.UNITS_PER_METRE)
        projection = lidar.read_lidar_projection(*self._locate_calibration(frame))
        return lidar.project_scan(
            lidar.read_scan(path), projection, self.read_image_size(frame), legacy=name == "lidar_x"
        )

    def read_quantized_ground_truth(self, frame: Frame, name: str) -> np.ndarray | None:
        if name != "annotated":
            return None
        codes = read_16bit_codes(self.root / frame.ground_truths[name].files[0])
        return codes if codes.dtype == np.uint16 else None

    def find_right_image(self, frame: Frame) -> Source | None:
        return self._find_sibling_image(frame, "/image_02/", "/image_03/")

    def read_stereo_rig(self, frame: Frame) -> StereoRig:
        date_directory, _ = self._locate_calibration(frame)
        if date_directory not in self._rigs:
            self._rigs[date_directory] = lidar.read_stereo_rig(date_directory / lidar.CAMERA_CALIBRATION_FILE)
        return self._rigs[date_directory]
