"""DDAD, read from its JSON files. Its validation scenes are the test split, as in published work."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any
from zipfile import BadZipFile

import numpy as np
from scipy.spatial.transform import Rotation

from ...common.errors import format_count, format_truncated_list, translate_errors
from ...common.geometry.images import Intrinsics
from ...common.progress import log
from ..media.files import translate_read_errors
from .base import Dataset, DatasetInfo, Frame, FrameGeometry, Source, Split

INDEX_PATTERNS = ("ddad.json", "ddad_train_val/ddad.json", "scene_dataset*.json")


def _parse_pose(pose: dict[str, dict[str, float]]) -> np.ndarray:
    """Return `pose` as a (4, 4) sensor-to-world transform. Protobuf's JSON omits fields that are zero."""
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat([pose["rotation"].get(f"q{axis}", 0) for axis in "xyzw"]).as_matrix()
    matrix[:3, 3] = [pose.get("translation", {}).get(axis, 0) for axis in "xyz"]
    return matrix


class Ddad(Dataset):
    """Reads the image of every camera as a frame, with depth projected from the lidar scan."""

    info = DatasetInfo(name="ddad", max_depth=200, sparse=True, published={"test": 6 * 3950})
    default_size = (384, 608)
    download_hint = "Download DDAD from https://github.com/TRI-ML/DDAD and unpack it there, with ddad.json at the top."

    @contextmanager
    def _open_json(self, path: PurePosixPath) -> Iterator[Any]:
        """Yield the parsed file `path`. A missing or mistyped field inside the block raises DataError."""
        with translate_read_errors(self.root / path, "JSON"):
            content = json.loads((self.root / path).read_bytes())
        schema_errors = KeyError, TypeError, ValueError, AttributeError
        with translate_errors(f"{self.root / path} does not follow DDAD's schema", "Restore it.", schema_errors):
            yield content

    def list_frames(self) -> list[Frame]:
        index_paths = [path for pattern in INDEX_PATTERNS for path in sorted(self.root.glob(pattern))]
        if not index_paths:
            return []
        index_path = PurePosixPath(index_paths[0].relative_to(self.root).as_posix())
        with self._open_json(index_path) as content:
            train_scenes, test_scenes = (
                [index_path.parent / name for name in content["scene_splits"].get(key, {}).get("filenames", [])]
                for key in ("0", "1")
            )
        splits: dict[PurePosixPath, Split] = {
            scene: "val" if index % 10 == 9 else "train" for index, scene in enumerate(train_scenes)
        }
        splits |= dict.fromkeys(test_scenes, "test")
        if missing_scenes := [scene for scene in splits if not (self.root / scene).is_file()]:
            log.warning(
                f"{index_path} lists {format_count(len(missing_scenes), 'scene')} with no file: "
                f"{format_truncated_list(list(map(str, missing_scenes)), 3)}."
            )
        listed_frames: list[Frame | None] = []
        for scene, split in splits.items():
            if scene not in missing_scenes:
                listed_frames += self._iterate_scene_frames(scene, split, split == "test" and scene in train_scenes)
        frames = [frame for frame in listed_frames if frame]
        self.record_counts(frames, {"image file is missing": len(listed_frames) - len(frames)})
        return frames

    def _read_intrinsics(self, path: PurePosixPath) -> dict[str, Intrinsics]:
        """Return the intrinsics in the calibration file `path`, by lower-case sensor name."""
        with self._open_json(path) as content:
            return {
                name.lower(): Intrinsics(*(float(values.get(key, 0)) for key in Intrinsics._fields))
                for name, values in zip(content["names"], content["intrinsics"], strict=True)
            }

    def _iterate_scene_frames(
        self, scene_path: PurePosixPath, split: Split, in_train_and_test: bool
    ) -> Iterator[Frame | None]:
        """Yield the frames of the scene file `scene_path`, with None for each whose image file is missing."""
        directory = scene_path.parent
        with self._open_json(scene_path) as scene:
            entries, samples = {entry["key"]: entry for entry in scene["data"]}, scene["samples"]
            calibration_keys = {sample["calibration_key"] for sample in samples}
            rigs = {key: self._read_intrinsics(directory / f"calibration/{key}.json") for key in calibration_keys}
            for position, sample in enumerate(samples):
                sensors = {entries[key]["id"]["name"].lower(): entries[key]["datum"] for key in sample["datum_keys"]}
                cloud = sensors.get("lidar", {}).get("point_cloud")
                for name, datum in sorted(sensors.items()):
                    if "image" not in datum:
                        continue
                    image = datum["image"]
                    if not (self.root / (image_path := directory / image["filename"])).is_file():
                        yield None
                        continue
                    intrinsics = rigs[sample["calibration_key"]][name]
                    yield Frame(
                        str(image_path.with_suffix("")),
                        split,
                        Source((str(image_path),)),
                        self._build_depth_sources(directory, cloud, image, intrinsics),
                        Source(settings=json.dumps([intrinsics, [image.get("height"), image.get("width")]])),
                        f"{directory}/{name}",
                        position,
                        in_train_and_test,
                    )

    def _build_depth_sources(
        self, directory: PurePosixPath, cloud: dict[str, Any] | None, image: dict[str, Any], intrinsics: Intrinsics
    ) -> dict[str, Source]:
        """Return the scan of `cloud` and its (3, 4) projection into `image`, or nothing if the scan is missing."""
        if not cloud or not (self.root / (scan_path := directory / cloud["filename"])).is_file():
            return {}
        # The transform passes through world coordinates, since the car moves between the scan and the exposure.
        lidar_to_camera = np.linalg.inv(_parse_pose(image["pose"])) @ _parse_pose(cloud["pose"])
        projection = intrinsics.matrix @ lidar_to_camera[:3]
        return {"depth": Source((str(scan_path),), json.dumps(projection.round(6).tolist()))}

    def read_geometry(self, frame: Frame) -> FrameGeometry:
        intrinsics, stated_size = json.loads(frame.calibration.settings)
        size = (
            self.require_calibrated_size(frame, tuple(stated_size)) if all(stated_size) else self.read_image_size(frame)
        )
        return FrameGeometry(size, Intrinsics(*intrinsics), (0, 0, *size), size)

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        """Project the scan as DDAD's own tools do: coordinates are truncated, and the last point in a pixel is kept."""
        source = frame.ground_truths[name]
        path, projection = self.root / source.files[0], np.array(json.loads(source.settings))
        with translate_read_errors(path, "a point cloud", BadZipFile, zlib.error, IndexError), np.load(path) as file:
            projected = file["data"][:, :3].astype(np.float64) @ projection[:, :3].T + projection[:, 3]
        projected = projected[np.isfinite(projected).all(1) & (projected[:, 2] > 0)]
        depth = np.zeros(self.read_image_size(frame), np.float32)
        columns, rows = np.trunc(projected[:, :2] / projected[:, 2:]).T
        in_bounds = (columns >= 0) & (columns < depth.shape[1]) & (rows >= 0) & (rows < depth.shape[0])
        depth[rows[in_bounds].astype(int), columns[in_bounds].astype(int)] = projected[in_bounds, 2]
        return depth
