"""The layers of a cache: their arrays, the arrays' encodings, and the digest that decides if a frame is current."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...common.geometry.images import Size
from ...common.hashing import compute_digest
from ...specialists.core.cues import EDGES, FLOAT16_MAX, LOG_VARIANCE_RANGE, Cue
from ..datasets.base import COMPUTED_LABELS, EXTRA_CHANNELS
from .frame_table import FrameRecord
from .manifest import QUANTIZATION_STEPS, Manifest

MIN_DEPTH = 1e-3  # metres


class BloscCodec(NamedTuple):
    """The Blosc settings of an array: `compressor`, compression `level` and `shuffle` mode."""

    compressor: str
    level: int
    shuffle: str


# The codecs of a compact cache. On images, Zstandard compresses no better than bit-shuffled LZ4 and reads half as fast.
COMPACT_CUE_CODEC = BloscCodec("zstd", 1, "noshuffle")
COMPACT_IMAGE_CODEC = BloscCodec("lz4", 5, "bitshuffle")


@dataclass(frozen=True)
class ArraySpec:
    """The per-frame shape and encoding of a stored array. A value is `quantized * scale + offset`.

    Attributes:
        shape: (C, h, w) or (h, w).
        dtype: The stored data type.
        scale: The value of one quantization level.
        offset: The value of level 0.
        fill_value: The level that marks missing data, which xarray shows as NaN.
        chunk: The chunk shape. By default, `shape`.
        codec: The compression. By default, LZ4 with a byte shuffle for multi-byte types.
        quantization_step: Only levels that are a multiple of this from the middle level are used.
        dead_zone: Levels below this are stored as 0.
    """

    shape: tuple[int, ...]
    dtype: str = "uint8"
    scale: float = 1.0
    offset: float = 0.0
    fill_value: int | None = None
    chunk: tuple[int, ...] | None = None
    codec: BloscCodec | None = None
    quantization_step: int = 1
    dead_zone: int = 0

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The dimension names of the Zarr array."""
        return "frame", *("channel", "y", "x")[-len(self.shape) :]

    def get_codec(self) -> BloscCodec:
        """Return `codec`, or the default for `dtype`."""
        return self.codec or BloscCodec("lz4", 5, "shuffle" if np.dtype(self.dtype).itemsize > 1 else "noshuffle")

    def encode(self, values: Any) -> Any:
        """Quantize a cue's `values`, an array or tensor. The result keeps their data type."""
        if self.dtype == "float16":
            return values.clip(-FLOAT16_MAX, FLOAT16_MAX)
        quantized = (values - self.offset) / self.scale
        if self.quantization_step > 1:
            midpoint, step = QUANTIZATION_STEPS // 2, self.quantization_step
            quantized = ((quantized - midpoint) / step).round() * step + midpoint
        quantized = quantized.round().clip(0, QUANTIZATION_STEPS)
        return quantized * (quantized >= self.dead_zone) if self.dead_zone else quantized

    def build_metadata(self, slot_count: int, shard_frames: int) -> dict[str, Any]:
        """Return the zarr.json of an array of `slot_count` frames, with `shard_frames` in each shard."""
        chunk, codec = self.chunk or self.shape, self.get_codec()
        bytes_codec = {"name": "bytes", "configuration": {"endian": "little"}}
        blosc = {
            "cname": codec.compressor,
            "clevel": codec.level,
            "shuffle": codec.shuffle,
            "typesize": np.dtype(self.dtype).itemsize,
            "blocksize": 0,
        }
        sharding = {
            "chunk_shape": [1, *chunk],
            "codecs": [bytes_codec, {"name": "blosc", "configuration": blosc}, {"name": "crc32c"}],
            "index_codecs": [bytes_codec, {"name": "crc32c"}],
            "index_location": "end",
        }
        cf_attributes = {"scale_factor": self.scale, "add_offset": self.offset, "_FillValue": self.fill_value}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [slot_count, *self.shape],
            "dimension_names": list(self.dimensions),
            "data_type": self.dtype,
            "fill_value": "NaN" if self.dtype == "float16" else self.fill_value or 0,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [shard_frames, *chunk]}},
            "chunk_key_encoding": {"name": "default"},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": {} if self.fill_value is None else cf_attributes,
        }


def _make_quantized_spec(shape: tuple[int, ...], low: float, high: float) -> ArraySpec:
    return ArraySpec(shape, "uint8", (high - low) / QUANTIZATION_STEPS, low, fill_value=255)


def encode_label_variance(log_variance: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Quantize a label's `log_variance`, (H, W). Pixels where `depth` is 0 get the maximum."""
    spec = _make_quantized_spec(log_variance.shape, *LOG_VARIANCE_RANGE)
    return spec.encode(np.where(depth > 0, log_variance, LOG_VARIANCE_RANGE[1])).astype(spec.dtype)


def _make_compact_specs(arrays: dict[str, ArraySpec], cue: Cue) -> dict[str, ArraySpec]:
    """Return `arrays` with stronger compression, and coarser quantization if `cue` is a context or the edges.

    Those cues are most of a frame's bytes, and have more levels than the network uses.
    """
    value, log_variance = (replace(spec, codec=COMPACT_CUE_CODEC) for spec in arrays.values())
    if cue.name in ("context", "deep_context") and cue.is_bounded and cue.stride >= 16:
        value = replace(value, quantization_step=4)
    if cue.name == EDGES.name and (cue.low, cue.high) == (EDGES.low, EDGES.high):
        value, log_variance = replace(value, dead_zone=4), replace(log_variance, quantization_step=8)
    return {"value": value, "log_variance": log_variance}


def _get_distortion_inputs(row: FrameRecord) -> list[str]:
    """Return the calibration of `row` as a digest input if the frame is undistorted with it, or nothing."""
    return [row.calibration] if row.distorted_calibration else []


class Layer(ABC):
    """A Zarr group whose arrays are written together, with one marker for each shard.

    Attributes:
        name: The layer's name in summaries and in the xarray view.
        path: The group's path in the store.
        arrays: The spec of each array, by name.
        attributes: The group's Zarr attributes.
    """

    name: str
    path: str
    arrays: dict[str, ArraySpec]
    attributes: dict[str, Any]

    @property
    def label(self) -> str:
        """The layer's name in messages."""
        return self.name

    def covers_frame(self, row: FrameRecord) -> bool:
        """Return whether a complete cache has data for `row` in this layer."""
        return True

    def compute_frame_digest(self, row: FrameRecord) -> str:
        """Return a digest of all inputs that determine the data of `row`, or "" if the layer does not cover it."""
        return compute_digest(*self._get_digest_inputs(row)) if self.covers_frame(row) else ""

    @abstractmethod
    def _get_digest_inputs(self, row: FrameRecord) -> list[object]: ...

    def get_frame_size(self, row: FrameRecord) -> Size:
        """Return the height and width that `row` fills, from the top left."""
        *_, height, width = self.arrays["value"].shape
        return height, width


class ImageLayer(Layer):
    """The RGB images, at the size that `manifest` states."""

    def __init__(self, manifest: Manifest) -> None:
        self.name = self.path = "image"
        self.arrays = {"value": ArraySpec((3, *manifest.size), codec=COMPACT_IMAGE_CODEC if manifest.compact else None)}
        self.attributes = {"description": "RGB, 0 to 255"}

    def _get_digest_inputs(self, row: FrameRecord) -> list[object]:
        return [row.image_digest, row.box, *_get_distortion_inputs(row)]


class ExtraLayer(Layer):
    """The optional array `name` of `manifest`: the right camera's image, or both cameras' class labels."""

    def __init__(self, manifest: Manifest, name: str) -> None:
        self.name = self.path = name
        self.arrays = {"value": ArraySpec((EXTRA_CHANNELS[name], *manifest.size))}
        self.attributes = {}

    def covers_frame(self, row: FrameRecord) -> bool:
        return self.name in row.extras

    def _get_digest_inputs(self, row: FrameRecord) -> list[object]:
        return [row.extras[self.name], row.box]


class DepthLayer(Layer):
    """The training target: each frame's preferred ground truth, resized to the size that `manifest` states."""

    def __init__(self, manifest: Manifest) -> None:
        self.name = self.path = "depth"
        self.dataset_info = manifest.dataset
        self.arrays = {
            "value": ArraySpec(manifest.size, self.dataset_info.depth_dtype, self.dataset_info.depth_step, fill_value=0)
        }
        if self.dataset_info.labels != "sensor":
            self.arrays["log_variance"] = _make_quantized_spec(manifest.size, *LOG_VARIANCE_RANGE)
        self.attributes = {"description": "metres along the optical axis"}

    def get_truth_name(self, row: FrameRecord) -> str | None:
        """Return the name of the ground truth that `row` trains on, or None if it has none."""
        return next((name for name in self.dataset_info.training_truths if name in row.truths), None)

    def covers_frame(self, row: FrameRecord) -> bool:
        return bool(self.get_truth_name(row))

    def _get_digest_inputs(self, row: FrameRecord) -> list[object]:
        truth_digest = row.truths[self.get_truth_name(row) or ""]
        return [truth_digest, row.truth_size, row.source_size, row.box, *_get_distortion_inputs(row)]

    def compute_valid_mask(self, metres: Any) -> Any:
        """Return where `metres`, an array or tensor, is measured and within the dataset's range."""
        return (metres > MIN_DEPTH) & (metres < (self.dataset_info.max_depth or math.inf))

    def decode(self, quantized: Any) -> tuple[Any, Any]:
        """Return the depth in metres and its valid mask for `quantized`, an array or tensor."""
        metres = quantized * self.dataset_info.depth_step
        return metres, self.compute_valid_mask(metres)

    def encode(self, metres: np.ndarray) -> np.ndarray:
        """Quantize `metres`. A value that is NaN, negative or too large for the type becomes 0, no measurement."""
        quantized = np.divide(metres, self.dataset_info.depth_step, dtype=np.float64)
        np.rint(quantized, out=quantized)
        is_representable = (quantized > 0) & (quantized <= np.iinfo(self.dataset_info.depth_dtype).max)
        quantized[~is_representable] = 0
        return quantized.astype(self.dataset_info.depth_dtype)


class GroundTruthLayer(Layer):
    """The kind of ground truth of `manifest` that `ground_truth` names, at its original size, for evaluation."""

    def __init__(self, manifest: Manifest, ground_truth: str) -> None:
        self.ground_truth = ground_truth
        self.name = self.path = f"truth/{ground_truth}"
        dtype, scale = manifest.dataset.depth_dtype, manifest.dataset.depth_step
        # The integer offset is stored as 0, not 0.0, in the array's attributes.
        spec = ArraySpec(manifest.truth_size, dtype, scale, offset=0, fill_value=0, chunk=manifest.truth_chunk)
        self.arrays = {"value": spec}
        self.attributes = {"description": "metres; a frame fills the top left `truth_size`"}
        if ground_truth in COMPUTED_LABELS:
            variance_spec = _make_quantized_spec(manifest.truth_size, *LOG_VARIANCE_RANGE)
            self.arrays["log_variance"] = replace(variance_spec, chunk=manifest.truth_chunk)
            self.attributes["fingerprint"] = manifest.labels.get(ground_truth, "")

    def covers_frame(self, row: FrameRecord) -> bool:
        return self.ground_truth in row.truths

    def _get_digest_inputs(self, row: FrameRecord) -> list[object]:
        return [row.truths[self.ground_truth], row.truth_size]

    def get_frame_size(self, row: FrameRecord) -> Size:
        return row.truth_size


class CueLayer(Layer):
    """The value and log-variance of the cue version that `manifest` lists under `fingerprint`."""

    def __init__(self, manifest: Manifest, fingerprint: str) -> None:
        self.fingerprint, self.version = fingerprint, manifest.versions[fingerprint]
        self.cue = cue = self.version.cue
        self.name, self.path = cue.name, f"cues/{cue.name}/{fingerprint}"
        grid = cue.grid(*manifest.size)
        shape = cue.channels, *grid
        arrays = {
            "value": _make_quantized_spec(shape, cue.low, cue.high) if cue.is_bounded else ArraySpec(shape, "float16"),
            "log_variance": _make_quantized_spec(grid, *LOG_VARIANCE_RANGE),
        }
        self.arrays = _make_compact_specs(arrays, cue) if manifest.compact else arrays
        self.attributes = cue.model_dump(mode="json") | {
            "fingerprint": fingerprint,
            "specialist": self.version.specialist,
            "variance": self.version.variance,
            "view": self.version.view,
        }

    @property
    def label(self) -> str:
        return self.name if self.version.view == "main" else f"{self.name} (mirrored)"

    def covers_frame(self, row: FrameRecord) -> bool:
        return self.version.view == "main" or row.split == "train"

    def _get_digest_inputs(self, row: FrameRecord) -> list[object]:
        right_digest = [row.extras.get("right")] if self.version.stereo else []
        frame_inputs = [row.image_digest, row.box, row.intrinsics, *right_digest, *_get_distortion_inputs(row)]
        return [self.fingerprint, *frame_inputs]
