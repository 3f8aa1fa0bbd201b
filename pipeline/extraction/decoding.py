"""Decodes a frame's files into the cache's source layers: images, ground truth and training depth."""

from dataclasses import dataclass, field

import numpy as np

from ...common.errors import DataError
from ...common.geometry.images import Box, Size, crop_and_resize, resize_depth
from ...common.geometry.undistortion import get_undistortion
from ..cache.cache import Cache
from ..cache.frame_table import FrameRecord
from ..cache.layers import encode_label_variance
from ..cache.manifest import QUANTIZATION_STEPS
from ..cache.shards import LayerStorage, QuantizedFrame
from ..datasets.base import Dataset, Frame, OrdinalDepthError, Source
from ..labels.base import Labeller
from .hashes import FileHashes, format_changed_file_error


@dataclass
class FrameDecoder:
    """Decodes frames into the integer arrays that a cache stores.

    Attributes:
        dataset: The reader.
        hashes: The hashes that each decoded file must match.
        cache: The cache whose layers define the size and the encoding.
        ordinal_ids: The frames decoded so far whose ground truth is ordinal.
        labeller: Computes the ground truth of its own name.
    """

    dataset: Dataset
    hashes: FileHashes
    cache: Cache
    ordinal_ids: list[str] = field(default_factory=list)
    labeller: Labeller | None = None

    def decode_frame(self, frame: Frame | None, row: FrameRecord, layer_paths: set[str]) -> dict[str, QuantizedFrame]:
        """Decode one frame.

        Args:
            frame: The frame's files, or None if the dataset no longer lists it.
            row: The frame's record.
            layer_paths: The source layers to produce.

        Returns:
            The arrays to store in each of those layers, by layer path.

        Raises:
            DataError: A file is missing or corrupt, has an unexpected size, or has changed since it was listed.
        """
        cache, arrays = self.cache, {}
        if frame and not all(row.source_size):
            self.dataset.read_geometry(frame)  # raises the error that planning suppressed
        image_storages: dict[str, LayerStorage] = {"image": cache.image, **cache.extras}
        for name, storage in image_storages.items():
            if storage.layer.path in layer_paths:
                if frame is None or name not in ("image", *frame.extras):
                    raise _make_missing_source_error(row, storage)
                arrays[storage.layer.path] = {"value": self._decode_image(frame, row, name)}
        for name, storage in cache.truths.items():
            if storage.layer.path in layer_paths:
                if frame is None or name not in frame.ground_truths:
                    raise _make_missing_source_error(row, storage)
                if self.labeller and name == self.labeller.name:
                    arrays[storage.layer.path] = self._compute_label(self.labeller, frame, row)
                else:
                    arrays[storage.layer.path] = {"value": self._decode_ground_truth(frame, row, name)}
        if cache.depth.layer.path in layer_paths:
            arrays[cache.depth.layer.path] = self._build_training_depth(row, arrays)

        if undistortion := get_undistortion(row.distorted_calibration, cache.manifest.size):
            if (path := cache.image.layer.path) in arrays:
                arrays[path] = {"value": undistortion.undistort_image(arrays[path]["value"])}
            if (path := cache.depth.layer.path) in arrays:
                arrays[path] = {name: undistortion.undistort_depth(array) for name, array in arrays[path].items()}
        return arrays

    def _decode_image(self, frame: Frame, row: FrameRecord, name: str) -> np.ndarray:
        """Return the image or the extra map `name`, cropped and resized to the cache's size."""
        if name == "image":
            source, pixels = frame.image, self.dataset.read_image(frame)
        else:
            source, pixels = frame.extras[name], self.dataset.read_extra(frame, name)
        self._verify_source(source, row.extras.get(name, row.image_digest), pixels.shape, row.source_size)
        return crop_and_resize(pixels, row.box, self.cache.manifest.size)

    def _decode_ground_truth(self, frame: Frame, row: FrameRecord, name: str) -> np.ndarray:
        """Return the quantized ground truth `name` at its source resolution."""
        depth_layer = self.cache.depth.layer
        try:
            if (quantized := self.dataset.read_quantized_ground_truth(frame, name)) is None:
                quantized = depth_layer.encode(self.dataset.read_ground_truth(frame, name))
        except OrdinalDepthError:
            quantized = depth_layer.encode(np.zeros(row.truth_size, np.float32))
            self.ordinal_ids.append(row.id)
        self._verify_source(frame.ground_truths[name], row.truths[name], quantized.shape, row.truth_size)
        return quantized

    def _compute_label(self, labeller: Labeller, frame: Frame, row: FrameRecord) -> QuantizedFrame:
        """Return the quantized label of `frame` and its log-variance, at the size of the frame's ground truth."""
        depth, log_variance = labeller.compute_label(frame)
        arrays = {"value": self.cache.depth.layer.encode(depth)}
        arrays["log_variance"] = encode_label_variance(log_variance, arrays["value"])
        if depth.shape != row.truth_size:
            arrays = _resize_depth_arrays(
                arrays, row.source_size, (0, 0, *row.source_size), row.truth_size, labeller.sparse
            )
        source, digest = frame.ground_truths[labeller.name], row.truths[labeller.name]
        self._verify_source(source, digest, arrays["value"].shape, row.truth_size)
        return arrays

    def _build_training_depth(self, row: FrameRecord, decoded_arrays: dict[str, QuantizedFrame]) -> QuantizedFrame:
        """Resize the frame's training ground truth, which is read from the cache if not in `decoded_arrays`."""
        manifest = self.cache.manifest
        storage = self.cache.truths[self.cache.depth.layer.get_truth_name(row) or ""]
        ground_truth = decoded_arrays.get(storage.layer.path) or storage.read([row])[0]
        return _resize_depth_arrays(ground_truth, row.source_size, row.box, manifest.size, manifest.dataset.sparse)

    def _verify_source(self, source: Source, expected_digest: str, shape: tuple[int, ...], expected_size: Size) -> None:
        """Raise DataError unless the decoded file is the listed one, so that its stored digest is correct."""
        if not self.hashes.matches_digest(source, expected_digest):
            raise DataError(format_changed_file_error(self.hashes.root / source.files[0]))
        if shape[:2] != expected_size:
            raise DataError(
                f"{self.hashes.root / source.files[0]} is {shape[0]}x{shape[1]}, but its frame requires "
                f"{expected_size[0]}x{expected_size[1]}."
            )


def _resize_depth_arrays(arrays: QuantizedFrame, source: Size, box: Box, size: Size, sparse: bool) -> QuantizedFrame:
    """Apply `resize_depth` to the depth in `arrays`. Each log-variance stays with the depth that it describes."""
    if "log_variance" not in arrays:
        return {"value": resize_depth(arrays["value"], source, box, size, sparse)}
    depth = arrays["value"]
    packed = np.where(depth > 0, (depth.astype(np.int64) << 8) | arrays["log_variance"], 0)
    packed = resize_depth(packed, source, box, size, sparse)
    log_variance = np.where(packed > 0, packed & 0xFF, QUANTIZATION_STEPS)
    return {"value": (packed >> 8).astype(depth.dtype), "log_variance": log_variance.astype(np.uint8)}


def _make_missing_source_error(row: FrameRecord, storage: LayerStorage) -> DataError:
    return DataError(f"The cache has no {storage.layer.name!r} for {row.id}, and its file is missing from the dataset.")
