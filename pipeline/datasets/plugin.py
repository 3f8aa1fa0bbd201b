"""Adapts a user's `CustomDataset` to the reader interface, and validates all that it returns."""

import inspect
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt, TypeAdapter

from ...common.errors import DataError, PluginError, ThirdEyeError, format_truncated_list, translate_errors
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Size, check_size, has_same_aspect_ratio, make_centered_intrinsics
from ...common.hashing import compute_digest
from ...common.plugins import hash_source, import_code, is_defined_in_main, read_source, wrap_plugin_error
from ...common.strict_model import StrictModel
from ..calibration.files import resolve_calibration
from .base import Dataset, DatasetInfo, DatasetOptions, Frame, FrameGeometry, Source, build_calibrated_geometry
from .custom import CustomDataset, Sample

_SAMPLE_ADAPTER = TypeAdapter(Sample)


class _Declaration(StrictModel):
    """The validated class attributes of a `CustomDataset`."""

    max_depth: PositiveFloat | None
    metric: bool
    sparse: bool
    size: tuple[PositiveInt, PositiveInt] | None
    depth_size: tuple[PositiveInt, PositiveInt] | None


class PluginDataset(Dataset):
    """Reads a dataset through a user's class. Constructing it imports that class, so check its trust first.

    Args:
        name: The name that the cache stores: `class_path`, or that of an entry point.
        class_path: The `package.module:Class` of a `CustomDataset`.
        options: The dataset options.
        size: The cache's (height, width). Defaults to that of the class.

    Raises:
        PluginError: The class cannot be imported or constructed, or an attribute is invalid.
    """

    download_hint = "Put the files that its class lists there."

    def __init__(self, name: str, class_path: str, options: DatasetOptions, size: Size | None = None) -> None:
        super().__init__(options, size)
        self._name, self._class_path = name, class_path
        # A worker cannot import the main module, so Dask pickles such a class by value.
        self._main_class = import_code(class_path) if is_defined_in_main(class_path) else None
        attributes = {key: getattr(self._reader, key) for key in _Declaration.model_fields}
        with translate_errors(f"The dataset {name} has an invalid attribute", "", ValueError, error_type=PluginError):
            declared = _Declaration.model_validate(attributes)
        self.info = DatasetInfo(name=name, max_depth=declared.max_depth, metric=declared.metric, sparse=declared.sparse)
        self.size, self._depth_size = size or declared.size, declared.depth_size
        check_size(self.size)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_reader"}  # it may hold open files

    @cached_property
    def _reader(self) -> CustomDataset:
        is_entry_point = self._name != self._class_path
        reader_class = self._main_class or import_code(self._class_path, search_working_directory=not is_entry_point)
        if not (inspect.isclass(reader_class) and issubclass(reader_class, CustomDataset)):
            raise PluginError(f"{self._class_path} is not a dataset. Make it a subclass of thirdeye.CustomDataset.")
        with self._translate_reader_errors():
            return reader_class(self.root)

    @property
    def _has_custom_images(self) -> bool:
        return type(self._reader).read_image is not CustomDataset.read_image

    @contextmanager
    def _translate_reader_errors(self, frame: Frame | None = None) -> Iterator[None]:
        try:
            yield
        except ThirdEyeError:
            raise
        except Exception as error:
            label = f"Reading {frame.id} with {self._name}" if frame else f"The dataset {self._name}"
            raise wrap_plugin_error(self._class_path, error, label) from error

    def list_frames(self) -> list[Frame]:
        reader_class = type(self._reader)
        with self._translate_reader_errors():
            samples = list(self._reader.list_samples())
        # The methods may be inherited from another file.
        definitions = [reader_class, reader_class.read_depth, *[reader_class.read_image] * self._has_custom_images]
        source_hash = hash_source(b"".join(map(read_source, definitions)))
        frames = [self._build_frame(self._normalize_sample(sample), source_hash) for sample in samples]
        if repeated_ids := [key for key, count in Counter(frame.id for frame in frames).items() if count > 1]:
            raise PluginError(
                f"The dataset {self._name} lists the same id more than once: {format_truncated_list(repeated_ids)}. "
                "Give each Sample its own id."
            )
        return frames

    def _normalize_sample(self, sample: Sample) -> Sample:
        """Return the validated `sample`, with an id, a `Calibration` or None, and paths relative to the root."""
        if not isinstance(sample, Sample):
            raise PluginError(f"The dataset {self._name} must list thirdeye.Sample objects, got {sample!r:.80}.")
        failure, catch = (
            f"The dataset {self._name} lists an invalid sample for {sample.image}",
            (ValueError, ThirdEyeError),
        )
        with translate_errors(failure, "", catch, error_type=PluginError):
            sample = _SAMPLE_ADAPTER.validate_python(vars(sample))
            image, depth = self._make_relative(sample.image), sample.depth and self._make_relative(sample.depth)
            frame_id = sample.id or os.path.splitext(image)[0]
            if {"", ".", ".."} & set(frame_id.replace("\\", "/").split("/")):
                raise ValueError(f"id must be a relative path without '..', got {frame_id!r}")
            if sample.sequence and sample.position is None:
                raise ValueError(f"sequence={sample.sequence!r} requires a position")
            camera = (
                resolve_calibration(None, sample.camera, None) if isinstance(sample.camera, tuple) else sample.camera
            )
        return replace(sample, image=image, depth=depth, id=frame_id, camera=camera)

    def _make_relative(self, path: Path | str) -> str:
        return Path(os.path.relpath(self.root / path, self.root)).as_posix()

    def _build_frame(self, sample: Sample, source_hash: str) -> Frame:
        # Hashed, so that an edit of the class invalidates what it decoded. One file may hold several frames.
        decoder_settings = compute_digest(source_hash, sample.id)
        return Frame(
            id=sample.id,
            split=sample.split,
            image=Source((str(sample.image),), decoder_settings if self._has_custom_images else ""),
            ground_truths={"depth": Source((str(sample.depth),), decoder_settings)} if sample.depth else {},
            calibration=Source(settings=_SAMPLE_ADAPTER.dump_json(sample).decode()),  # also carries it to the workers
            sequence=sample.sequence,
            position=sample.position or 0,
            location=sample.scene,
        )

    def _restore_sample(self, frame: Frame) -> Sample:
        sample = _SAMPLE_ADAPTER.validate_json(frame.calibration.settings)
        return replace(sample, image=self.root / sample.image, depth=sample.depth and self.root / sample.depth)

    def read_geometry(self, frame: Frame) -> FrameGeometry:
        sample, size = self._restore_sample(frame), self.read_image_size(frame)
        depth_size = self._depth_size or size
        if not has_same_aspect_ratio(depth_size, size):
            raise DataError(
                f"{sample.image} is {size[0]}x{size[1]}, so it cannot cover the same view as depth_size={depth_size} "
                f"of {self._name}. Crop one to match the other."
            )
        if isinstance(sample.camera, Calibration):
            return build_calibrated_geometry(sample.camera, size, depth_size, Path(sample.image))
        return FrameGeometry(size, make_centered_intrinsics(size, None), (0, 0, *size), depth_size, calibrated=False)

    def read_image_size(self, frame: Frame) -> Size:
        if not self._has_custom_images:
            return super().read_image_size(frame)
        height, width, _ = self.read_image(frame).shape
        return height, width

    def read_image(self, frame: Frame) -> np.ndarray:
        with self._translate_reader_errors(frame):
            image = np.asarray(self._reader.read_image(self._restore_sample(frame)))
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise PluginError(
                f"read_image of {self._name} must return (H, W, 3) uint8, got {image.shape} {image.dtype} for "
                f"{frame.id}."
            )
        return np.ascontiguousarray(image)

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        with self._translate_reader_errors(frame):
            depth = np.asarray(self._reader.read_depth(self._restore_sample(frame)))
        if depth.dtype.kind != "f" or depth.ndim != 2:
            raise PluginError(
                f"read_depth of {self._name} must return (H, W) float metres, got {depth.shape} {depth.dtype} for "
                f"{frame.id}."
            )
        if not self._depth_size and not self._has_custom_images and depth.shape != self.read_image_size(frame):
            raise PluginError(
                f"read_depth of {self._name} returned {depth.shape} for {frame.id}, which is not the size of its "
                f"image. Set depth_size = {depth.shape} in the class."
            )
        return depth.astype(np.float32)
