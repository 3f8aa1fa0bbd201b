"""A recording of a user's own camera as a dataset, in any supported layout."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...common.errors import ConfigurationError, DataError, ThirdEyeError, format_count, format_frame_ids
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import DEFAULT_FIELD_OF_VIEW, Size, has_same_aspect_ratio, make_centered_intrinsics
from ...common.progress import log
from ..media.depth import read_depth_header
from ..media.files import get_stem
from ..media.images import apply_orientation, get_upright_size, open_image, read_orientation
from ..media.video import VIDEO_SUFFIXES
from ..recordings.bag import find_bags, read_bag
from ..recordings.capture import MAX_FRAMES, Capture, Captures, TrackedVideo
from ..recordings.colmap import find_models, read_colmap
from ..recordings.directories import read_directory
from ..recordings.image_sequence import read_image_sequence
from ..recordings.stated_splits import apply_directory_splits, apply_list_splits
from ..recordings.stereo_layouts import read_stereo_directory
from ..recordings.sun3d import is_sun3d_depth
from ..recordings.video_file import read_video
from .base import (
    LABEL_OPTIONS,
    Dataset,
    DatasetInfo,
    DatasetOptions,
    Frame,
    FrameGeometry,
    Source,
    Split,
    build_calibrated_geometry,
)
from .depth_units import (
    get_units_per_metre,
    read_metres,
    resolve_depth_scales,
)
from .frame_counts import FrameCounts
from .orientation import infer_calibration_grid, infer_pixel_grid, orient_calibration, orient_size
from .recording_units import resolve_recording_units
from .split_files import SplitFiles
from .temporal_splits import assign_temporal_splits, select_tracked_captures, subsample_captures

_TOPIC_OPTIONS = ("image_topic", "right_topic", "depth_topic")
_IN_GAP = "in a gap between splits"
_METRIC_DEPTH_OPTIONS = ("depth_scale", "float_depth_scale", "depth_range", "max_depth")


class Recording(Dataset):
    """Reads a bag, a video, a COLMAP model or a directory of frames, and splits it by time."""

    supported_options = (
        *("root", "intrinsics", "camera", "max_frames", "max_offset", "depth_orientation", "hold_out"),
        *_METRIC_DEPTH_OPTIONS,
        *_TOPIC_OPTIONS,
        *LABEL_OPTIONS,
    )
    download_hint = (
        "A recording is a ROS bag, a COLMAP model beside images/, a TUM RGB-D, 7-Scenes or 3DMatch directory, or a "
        "directory with rgb/ or color/ beside depth/. A stereo recording is an EuRoC sequence, or left/ beside right/. "
        "A recording without depth is a video, or a directory of its frames."
    )
    depth_options: DatasetOptions  # `options` with the resolved units of the depth files
    fallback_labels = "sfm"
    bag_paths: Sequence[Path] = ()
    has_sun3d_depth = False
    _video: TrackedVideo | None = None
    _unsplit_frames: Sequence[Frame] = ()  # with their stated splits; kept only for structure from motion

    @property
    def is_bag(self) -> bool:
        """Whether the recording is a ROS bag."""
        return bool(self.bag_paths)

    def list_frames(self) -> list[Frame]:
        if not (recording := self._read_recording()):
            return []
        assert self.counts
        captures = recording.frames
        if not self.is_bag:
            captures = apply_list_splits(self.root, captures, recording.unpaired_images)
            self.counts.exclude("in none of the recording's split lists", len(recording.frames) - len(captures))
        captures = self._load_captures(recording, self._select_captures(recording, captures))
        frames = self._build_frames(recording, captures, [capture.split for capture in captures])
        self._record_unselected_ids(recording, frames)
        self._unsplit_frames = frames if self._video else ()
        return self.assign_splits(frames)

    def assign_splits(self, frames: list[Frame]) -> list[Frame]:
        """Return `frames`, which have their stated splits, with splits by time and without the frames in the gaps."""
        if self.options.split_files:
            return frames
        assert self.counts
        splits = assign_temporal_splits([frame.split for frame in frames], self.options.hold_out is not False)
        self.counts.exclude(_IN_GAP, splits.count(None))
        self.unselected_ids |= {frame.id for frame, split in zip(frames, splits, strict=True) if not split}
        return [replace(frame, split=split) for frame, split in zip(frames, splits, strict=True) if split]

    def restore_gap_frames(self, frames: list[Frame]) -> list[Frame]:
        """Undo `assign_splits` on the listed `frames`, so that it can be repeated on those that get a label."""
        assert self.counts
        self.counts.excluded.pop(_IN_GAP, None)
        frames, self._unsplit_frames = list(self._unsplit_frames) or frames, ()
        self.unselected_ids -= {frame.id for frame in frames}
        return frames

    def get_tracked_video(self) -> TrackedVideo:
        """Return the images that structure from motion tracks, which include the listed frames."""
        assert self._video
        return self._video

    def _select_captures(self, recording: Captures, captures: list[Capture]) -> list[Capture]:
        """Subsample `captures`. If their labels come from structure from motion, also set `_video`."""
        assert self.counts
        labels, self._video = self.options.requested_labels, recording.video
        if self._video:
            return captures
        if labels == "sfm" or not (
            labels or recording.load_geometry or any(capture.depth or capture.right_image for capture in captures)
        ):
            sample, self._video = select_tracked_captures(recording, captures, self.options)
        elif self.options.split_files:
            return captures
        else:
            sample = subsample_captures(captures, self.options.max_frames or MAX_FRAMES)
        self.counts.subsampled += len(captures) - len(sample)
        return sample

    def list_candidate_frames(self, names: Iterable[str]) -> list[Frame]:
        """Return the frames that the split files list, with no gaps and no subsampling. `names` is unused."""
        if not (recording := self._read_recording()):
            return []
        assert self.counts
        split_files, captures = SplitFiles(self.options.split_files or {}), recording.frames
        if not self.is_bag and "test" not in (self.options.split_files or {}):
            stated = {
                capture.image: capture for capture in apply_list_splits(self.root, captures, recording.unpaired_images)
            }
            captures = [stated.get(capture.image, capture) for capture in captures]
        captures = [capture for capture in captures if split_files.find_entries(capture.frame_id)]
        self.counts.exclude("not in a split file", len(recording.frames) - len(captures))
        captures = self._load_captures(recording, self._select_captures(recording, captures))
        splits: list[Split | None] = [None if capture.split == "train" else capture.split for capture in captures]
        frames = [
            replace(frame, inferred_sequence=frame.sequence)
            for frame in self._build_frames(recording, captures, splits)
        ]
        self._record_unselected_ids(recording, frames)
        return frames

    def _read_layout(self) -> Captures | None:
        if bags := find_bags(self.root):
            self.bag_paths = bags
            self._reject_options(["depth_orientation"], "is a ROS bag, whose images have no EXIF orientation")
            if isinstance(self.options.camera, Path) and self.options.camera.is_dir():
                raise ConfigurationError(
                    f"`camera` must be one file for a bag, got the directory {self.options.camera}."
                )
            self.has_right_camera = True  # until the topics are known, `camera` may be a stereo calibration
            bag = read_bag(bags, self.frame_directory, self.options, self.create_calibration_lookup()(""))
            self.has_right_camera = any(capture.right_image for capture in bag.frames)
            return bag
        if self.root.is_file() and self.root.suffix.lower() in VIDEO_SUFFIXES:
            self._reject_options([*_TOPIC_OPTIONS, "max_offset"], "is a video")
            self._reject_depth_options("is a video")
            return read_video(self.root, self.frame_directory, self.options)
        if not self.root.is_dir():
            return None
        if recording := read_stereo_directory(self.root, self.options):
            self.has_right_camera = True
        elif model_directories := find_models(self.root):
            cause = "is a COLMAP model, whose depth is points of unknown scale"
            self._reject_options([*_METRIC_DEPTH_OPTIONS, "depth_orientation"], cause)
            recording = read_colmap(self.root, model_directories)
        elif not (recording := read_directory(self.root, self.options)):
            if not (recording := read_image_sequence(self.root, self.options)):
                return None
            self._reject_depth_options("has only images")
        self._reject_options(_TOPIC_OPTIONS, "is not a ROS bag")
        if not recording.has_timestamps:
            self._reject_options(["max_offset"], "has no timestamps")
        return recording._replace(frames=apply_directory_splits(recording.frames))

    def _reject_options(self, names: Iterable[str], cause: str) -> None:
        self.reject_options(names, f"{self.options.root} {cause}")

    def _reject_depth_options(self, cause: str) -> None:
        """Raise ConfigurationError if an option needs depth files or a second camera, which are absent for `cause`."""
        self._reject_options(["depth_scale", "float_depth_scale", "depth_range"], cause)
        if (labels := self.options.requested_labels) not in (None, "sfm"):
            raise ConfigurationError(
                f"{self.options.root} {cause}, so it has no {labels!r} labels. Set `labels='sfm'` to compute them from "
                "the camera's motion."
            )

    def _read_recording(self) -> Captures | None:
        """Read and pair the recording, and set `root`, `layout`, `info` and `counts`. Return None if it is empty."""
        self.root = self.options.root or Path()
        if not (recording := self._read_layout()):
            return None
        frame_count = len(recording.frames)
        self.counts = deepcopy(recording.counts) or FrameCounts(listed=frame_count, paired=frame_count)
        if not (self.is_bag or self.has_right_camera):  # their readers check the pairing
            self._check_pairing(recording, self.counts)
        self.root, self.layout = recording.root, recording.layout
        self.info = DatasetInfo(
            name="recording", max_depth=self.options.max_depth, metric=recording.metric, sparse=recording.sparse
        )
        return recording if recording.frames else None

    def _check_pairing(self, recording: Captures, counts: FrameCounts) -> None:
        """Raise DataError unless half of the slower stream is paired. Depth at a lower frame rate is no error."""
        depth_count = counts.listed if recording.depth_count is None else recording.depth_count
        if not counts.listed or 2 * counts.paired >= max(min(counts.listed, depth_count), 1):
            return
        if not recording.metric:
            hint = "Put the model's images in images/."
        elif recording.has_timestamps:
            hint = "If the camera moved little between the two timestamps, increase `max_offset`."
        else:
            hint = "Give each depth map its image's stem, or list both with timestamps in rgb.txt and depth.txt."
        reasons = "; ".join(f"{frame_count:,}: {reason}" for reason, frame_count in counts.excluded.items())
        raise DataError(
            f"Only {counts.paired:,} of {format_count(counts.listed, 'image')} in {self.options.root} pair with its "
            f"{format_count(depth_count, 'depth map')} ({reasons}). {hint}"
        )

    def _record_unselected_ids(self, recording: Captures, frames: list[Frame]) -> None:
        # An unpaired image has lost its depth file, and counts as missing. COLMAP's unregistered images have none.
        unregistered_images = recording.unpaired_images if recording.load_geometry else ()
        listed_ids = {capture.frame_id for capture in (*recording.frames, *map(Capture, unregistered_images))}
        self.unselected_ids = frozenset(listed_ids - {frame.id for frame in frames})

    def _load_captures(self, recording: Captures, captures: list[Capture]) -> list[Capture]:
        """Return `captures` with their points and final calibration, except those that it cannot describe."""
        if recording.load_geometry:
            captures = list(map(recording.load_geometry, captures))
        get_user_calibration = self.create_calibration_lookup()
        captures = [
            capture._replace(calibration=get_user_calibration(get_stem(capture.image)) or capture.calibration)
            for capture in captures
        ]
        if not (self._video or all(capture.calibration for capture in captures)):  # SfM reports its own estimate
            self.layout += f", with no calibration, so with an assumed field of view of {DEFAULT_FIELD_OF_VIEW}°"
            self.layout += ". Set `camera` to give one"
        return self._exclude_odd_sizes(captures)

    def _read_image_header(self, capture: Capture) -> tuple[Size, int]:
        """Return the upright size and the EXIF orientation of the image of `capture`."""
        with open_image(self.root / capture.image) as image:
            return get_upright_size(image), read_orientation(image)

    def _exclude_odd_sizes(self, captures: list[Capture]) -> list[Capture]:
        """Keep, for each calibration that states no size, only the images of the most common stored size."""
        assert self.counts
        sizes: dict[Calibration, dict[str, Size]] = defaultdict(dict)
        for capture in captures:
            if (calibration := capture.calibration) and not calibration.size:
                with suppress(ThirdEyeError):  # `extract` names the frames that cannot be read
                    sizes[calibration][capture.image] = orient_size(*self._read_image_header(capture))
        excluded_images = set[str]()
        for image_sizes in sizes.values():
            (((height, width), _),) = Counter(image_sizes.values()).most_common(1)
            if odd_images := [image for image, size in image_sizes.items() if size != (height, width)]:
                log.warning(
                    f"Excluded {format_frame_ids(odd_images)} of {self.root}: the calibration states no size, and most "
                    f"images are {height}x{width}. If it is for another size, set `camera` to a file that states it."
                )
                excluded_images.update(odd_images)
        self.counts.exclude("image size differs from the calibration's", len(excluded_images))
        return [capture for capture in captures if capture.image not in excluded_images]

    def _resolve_depth_units(self, recording: Captures, depth_paths: list[str]) -> dict[str, bool]:
        """Set `depth_options` and `depth_unit`, and return whether each of `depth_paths` holds floats."""
        if self.is_bag:  # its depth is unpacked in metres
            options = self.options.model_copy(update={"float_depth_scale": 1})
            self.depth_options, is_float = resolve_depth_scales(self.root, [depth_paths], options)
            self.depth_unit = recording.depth_unit
            return is_float
        self.has_sun3d_depth = is_sun3d_depth(self.root, depth_paths)
        if self.has_sun3d_depth:
            self.layout = f"SUN3D, with {self.layout}"
        self.depth_unit, self.depth_options, is_float = resolve_recording_units(
            recording, depth_paths, self.options, self.has_sun3d_depth
        )
        if set(is_float.values()) == {False}:
            self._reject_options(["float_depth_scale"], "has only integer depth, whose unit is `depth_scale`")
        return is_float

    def _build_frames(self, recording: Captures, captures: list[Capture], splits: list[Split | None]) -> list[Frame]:
        depth_paths = [capture.depth for capture in captures if capture.depth]
        is_float = self._resolve_depth_units(recording, depth_paths) if depth_paths else {}
        frames = []
        for position, (capture, split) in enumerate(zip(captures, splits, strict=True)):
            calibration, depth_exif_code = self._orient_capture(capture)
            # The settings are hashed: fields that have their default are omitted, as in earlier caches.
            orientation_fields = [depth_exif_code] if depth_exif_code > 1 else []
            if capture.depth:
                units_per_metre = get_units_per_metre(self.depth_options, is_float.get(capture.depth, False))
                fields = [f"{units_per_metre}{':sun3d' if self.has_sun3d_depth else ''}", *orientation_fields]
                depths = {"depth": Source((capture.depth,), " ".join(map(str, fields)))}
            elif capture.points_size:
                depths = {
                    "depth": Source(settings=json.dumps([capture.points_size, capture.points, *orientation_fields]))
                }
            else:
                depths = {}
            image = Source((capture.image,), "8 bits over white")
            camera = Source(settings=calibration.model_dump_json() if calibration else "")
            sequence = capture.sequence or "main"
            frame = Frame(capture.frame_id, split, image, depths, camera, sequence, position)
            frames.append(replace(frame, right_image=capture.right_image, rig=capture.rig))
        return frames

    def _orient_capture(self, capture: Capture) -> tuple[Calibration | None, int]:
        """Return the calibration of the upright image, and the EXIF orientation that makes the depth upright.

        Where the aspect ratio does not decide, both refer to the stored pixels, as sensors and COLMAP write them.
        """
        calibration = capture.calibration
        try:
            size, exif_code = self._read_image_header(capture)
            if exif_code == 1:
                return calibration, 1
            header = read_depth_header(self.root / capture.depth) if capture.depth else None
        except ThirdEyeError:  # `extract` names the frames that cannot be read
            return calibration, 1
        has_own_orientation = bool(header and header.has_orientation)
        depth_size = header.size if header else capture.points_size
        depth_grid = (
            "stored" if has_own_orientation or not depth_size else infer_pixel_grid(depth_size, size, exif_code)
        )
        depth_grid = depth_grid or self.options.depth_orientation or "stored"
        if calibration and (infer_calibration_grid(calibration, size, exif_code) or depth_grid) == "stored":
            if not calibration.size:
                calibration = calibration.scale_to_image(orient_size(size, exif_code), self.root / capture.image)
            calibration = orient_calibration(calibration, exif_code)
        return calibration, exif_code if depth_grid == "stored" and not has_own_orientation else 1

    def read_geometry(self, frame: Frame) -> FrameGeometry:
        image_path, size = self.root / frame.image.files[0], self.read_image_size(frame)
        depth_size = size
        if depth := frame.ground_truths.get("depth"):
            height, width = (
                read_depth_header(self.root / depth.files[0]).size if depth.files else json.loads(depth.settings)[0]
            )
            depth_size = orient_size((height, width), _parse_exif_code(depth))
        if not has_same_aspect_ratio(depth_size, size):
            raise DataError(
                f"{image_path} is {size[0]}x{size[1]} and its depth {depth_size[0]}x{depth_size[1]}, so they cannot "
                "cover the same view. Align the depth to the image."
            )
        if frame.calibration.settings:
            calibration = Calibration.model_validate_json(frame.calibration.settings)
            return build_calibrated_geometry(calibration, size, depth_size, image_path)
        return FrameGeometry(size, make_centered_intrinsics(size, None), (0, 0, *size), depth_size, calibrated=False)

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        if (source := frame.ground_truths[name]).files:
            depth = read_metres(self.root / source.files[0], self.depth_options, self.has_sun3d_depth)
        else:
            size, points, *_ = json.loads(source.settings)
            depth = np.zeros(size, np.float32)
            for row, column, distance in points:
                depth[row, column] = distance
            if points:  # COLMAP's unit is arbitrary, but the cache's quantization step is fixed
                depth *= 10 / np.median(depth[depth > 0])
        return apply_orientation(depth, _parse_exif_code(source))


def _parse_exif_code(depth: Source) -> int:
    """Return the EXIF orientation in the settings of `depth`, as `Recording._build_frames` writes them."""
    fields = depth.settings.split()[1:] if depth.files else json.loads(depth.settings)[2:]
    return int(fields[0]) if fields else 1
