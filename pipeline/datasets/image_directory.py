"""The "folder" dataset: a user's images/, and optionally depth/ with the same stems."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...common.errors import ConfigurationError, DataError, ThirdEyeError, format_truncated_list
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Size, check_focal, has_same_aspect_ratio, make_centered_intrinsics
from ..media.depth import read_depth_header
from ..media.images import (
    apply_orientation,
    get_upright_size,
    has_16_bits,
    open_image,
    read_exif_focal,
    read_image_size,
    read_orientation,
)
from .base import Dataset, DatasetInfo, DatasetOptions, Frame, FrameGeometry, Source, build_calibrated_geometry
from .depth_units import describe_depth_unit, get_units_per_metre, read_metres, resolve_depth_scales
from .image_directory_layout import ImagePair, find_subsets, list_image_pairs
from .orientation import orient_size

DEPTH_OPTIONS = ("depth_scale", "float_depth_scale", "depth_range", "depth_orientation", "max_depth")
CAMERA_OPTIONS = ("focal", "intrinsics", "camera")


class ImageDirectory(Dataset):
    """Reads images of any size and EXIF orientation, with or without split directories."""

    supported_options = ("root", *DEPTH_OPTIONS, *CAMERA_OPTIONS, "focal_size")
    download_hint = (
        "Put your images in images/ there, and any depth maps in depth/ under the same stems. For your own splits, "
        "use train/images/, val/images/ and test/images/, each with its depth/ beside it."
    )

    def __init__(self, options: DatasetOptions, size: Size | None = None) -> None:
        super().__init__(options, size)
        self.info = DatasetInfo(name="folder", max_depth=options.max_depth)

    @classmethod
    def merge_options(cls, cached_options: DatasetOptions, user_options: DatasetOptions) -> DatasetOptions:
        """Merge `user_options` into `cached_options`, resetting those derived from an option that has changed."""

        def has_changed(name: str) -> bool:
            return getattr(user_options, name) not in (None, getattr(cached_options, name))

        resets: dict[str, None] = {}
        is_float_scale_derived = cached_options.float_depth_scale == (cached_options.depth_scale or 1)
        if is_float_scale_derived and has_changed("depth_scale"):
            resets["float_depth_scale"] = None
        if any(map(has_changed, CAMERA_OPTIONS)):
            resets["focal_size"] = None
        return super().merge_options(cached_options.model_copy(update=resets), user_options)

    def list_frames(self) -> list[Frame]:
        subsets = find_subsets(self.root)
        excluded_counts = Counter[str]()
        pairs_by_subset = [list_image_pairs(self.root, subset, excluded_counts) for subset in subsets]
        is_float = self._resolve_depth_units(pairs_by_subset)
        self._resolve_focal_size([pair.image_path for pairs in pairs_by_subset for pair in pairs])
        has_validation_split = any(subset.split == "val" for subset in subsets)
        get_user_calibration = self.create_calibration_lookup()
        sequence_lengths = Counter[str]()
        frames = []
        for subset, pairs in zip(subsets, pairs_by_subset, strict=True):
            split = None if subset.split == "train" and not has_validation_split else subset.split
            for key, image_path, depth_path in pairs:
                frame_id, subdirectory = f"{subset.image_directory}/{key}", key.rpartition("/")[0]
                image, exif_code = self._build_image_source(image_path)
                ground_truths = {}
                if depth_path:
                    ground_truths["depth"] = self._build_depth_source(
                        depth_path, is_float.get(depth_path, False), exif_code
                    )
                calibration = self._build_calibration_source(get_user_calibration(key))
                if subdirectory:
                    sequence, series = f"{subset.image_directory}/{subdirectory}", ""
                    position = sequence_lengths[sequence]
                    sequence_lengths[sequence] += 1
                else:
                    sequence, series, position = "", re.sub("[0-9]+", "0", frame_id), 0
                frames.append(
                    Frame(
                        frame_id, split, image, ground_truths, calibration, sequence, position, inferred_sequence=series
                    )
                )
        self.record_counts(frames, excluded_counts)
        return frames

    def _resolve_depth_units(self, pairs_by_subset: list[list[ImagePair]]) -> dict[str, bool]:
        """Set `depth_unit` and the float scale in `options`, and return whether each depth file holds floats."""
        depth_paths = [[pair.depth_path for pair in pairs if pair.depth_path] for pairs in pairs_by_subset]
        if any(pairs_by_subset) and not any(depth_paths):
            self.reject_options(DEPTH_OPTIONS, f"{self.root} has no depth maps")
        resolved_options, is_float = resolve_depth_scales(self.root, depth_paths, self.options)
        if set(is_float.values()) == {False}:
            cause = f"{self.root} has only integer depth, whose unit is `depth_scale`"
            self.reject_options(["float_depth_scale"], cause)
        self.options = resolved_options
        self.depth_unit = describe_depth_unit(self.options, all(is_float.values())) if is_float else None
        return is_float

    def _build_image_source(self, path: str) -> tuple[Source, int]:
        """Return the source and the EXIF orientation of the image at `path`."""
        with suppress(ThirdEyeError), open_image(self.root / path) as image:  # `extract` reports unreadable frames
            # The settings are hashed. Only the cues of a converted image depend on the conversion.
            is_converted = has_16_bits(image) or image.has_transparency_data
            return Source((path,), "8 bits over white" if is_converted else ""), read_orientation(image)
        return Source((path,)), 1

    def _build_depth_source(self, path: str, is_float: bool, exif_code: int) -> Source:
        settings = str(get_units_per_metre(self.options, is_float))
        if exif_code > 1:
            settings += f" {exif_code} {self.options.depth_orientation}"
        return Source((path,), settings)

    def _build_calibration_source(self, calibration: Calibration | None) -> Source:
        if not calibration:
            return Source(settings=f"{self.options.focal} {self.options.focal_size}")
        if not calibration.size and self.options.focal_size:
            calibration = calibration.resize_to(self.options.focal_size)
        return Source(settings=calibration.model_dump_json())

    def _resolve_focal_size(self, image_paths: list[str]) -> None:
        """Set and check `focal_size` in `options`: the image size that a focal length in pixels refers to."""
        focal, camera = self.options.focal, self.options.camera
        has_per_image_calibrations = isinstance(camera, Path) and camera.is_dir()
        calibration = None if has_per_image_calibrations else self.create_calibration_lookup()("")
        if not (focal or self.options.intrinsics or camera) or (calibration and calibration.size):
            self.reject_options(["focal_size"], "it applies to `focal`, or to a calibration that states no size")
        unsized_calibration = calibration if calibration and not calibration.size else None
        if (focal or unsized_calibration) and not self.options.focal_size:
            self.options = self.options.model_copy(update={"focal_size": self._read_common_size(image_paths)})
        if self.options.focal_size:
            check_focal(focal, self.options.focal_size)
            if unsized_calibration:  # raises if its principal point does not fit
                unsized_calibration.scale_to_image(self.options.focal_size, f"Each image of {self.root}")

    def _read_common_size(self, image_paths: list[str]) -> Size | None:
        """Return the size of the first readable image. Raise ConfigurationError unless all have its longer side."""
        examples: dict[int, tuple[Size, str]] = {}  # by the longer side
        for path in image_paths:
            with suppress(ThirdEyeError):
                size = read_image_size(self.root / path)
                examples.setdefault(max(size), (size, path))
        if len(examples) > 1:
            descriptions = [f"{size[0]}x{size[1]} ({path})" for size, path in examples.values()]
            raise ConfigurationError(
                f"One focal length in pixels cannot apply to the images of {self.root}, which differ in size: "
                f"{format_truncated_list(descriptions, 3)}. If they are scaled images of one camera, set "
                "`focal_size=HxW` to the size that it refers to."
            )
        return next((size for size, _ in examples.values()), None)

    def read_geometry(self, frame: Frame) -> FrameGeometry:
        with open_image(path := self.root / frame.image.files[0]) as image:
            size, focal = get_upright_size(image), read_exif_focal(image)
        if self.options.focal and (focal_size := self.options.focal_size):
            if max(size) != max(focal_size) and not has_same_aspect_ratio(sorted(size), sorted(focal_size)):
                raise DataError(
                    f"{path} is {size[0]}x{size[1]}, which is no scaled copy of the {focal_size[0]}x{focal_size[1]} "
                    "that `focal` refers to. Put each camera's images in a separate dataset, and train on both caches."
                )
            focal = self.options.focal * max(size) / max(focal_size)
        depth_size = self._read_depth_geometry(frame)[0] if frame.ground_truths else size
        if self.options.intrinsics or self.options.camera:
            return build_calibrated_geometry(
                Calibration.model_validate_json(frame.calibration.settings), size, depth_size, path
            )
        return FrameGeometry(size, make_centered_intrinsics(size, focal), (0, 0, *size), depth_size, bool(focal))

    def _read_depth_geometry(self, frame: Frame) -> tuple[Size, int]:
        """Return the upright size of the depth map of `frame`, and the EXIF orientation that makes it upright."""
        with open_image(self.root / frame.image.files[0]) as image:
            image_size, exif_code = get_upright_size(image), read_orientation(image)
        size, _, has_orientation = read_depth_header(path := self.root / frame.ground_truths["depth"].files[0])
        if has_orientation:  # `read_depth` applies the file's own
            exif_code = 1
        candidates = {"upright": (size, 1), "stored": (orient_size(size, exif_code), exif_code)}
        matches = {geometry for geometry in candidates.values() if has_same_aspect_ratio(geometry[0], image_size)}
        if not matches:
            raise DataError(
                f"{path} is {size[0]}x{size[1]} but its upright image is {image_size[0]}x{image_size[1]}, so they "
                "cannot cover the same view. Rotate or crop the depth map to match."
            )
        if len(matches) == 1:
            return matches.pop()
        if not self.options.depth_orientation:
            raise ConfigurationError(
                f"The image of {path} has EXIF orientation {exif_code}, and the depth map fits both its stored and "
                "its upright pixels. Set `depth_orientation='stored'` or `depth_orientation='upright'`."
            )
        return candidates[self.options.depth_orientation]

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        metres = read_metres(self.root / frame.ground_truths[name].files[0], self.options)
        _, exif_code = self._read_depth_geometry(frame)
        return apply_orientation(metres, exif_code)
