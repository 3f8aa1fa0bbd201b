"""The declaration of a training sample: one FieldSpec for each per-frame array.

The reader, the loader, the device cache and the augmentation iterate over these specs. To add an array of a layer to
every sample, add its spec in `build_field_specs`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from ...specialists.core.cues import get_variance_key
from .cache import Cache
from .layers import CueLayer
from .manifest import QUANTIZATION_STEPS
from .shards import LayerStorage

if TYPE_CHECKING:  # torch is imported lazily, so that `cache verify` runs without it
    from torch import Tensor

type FieldRole = Literal["image", "label", "cue", "log_variance"]


class FieldEncoding(NamedTuple):
    """How stored numbers map to values: `quantized * scale / divisor + offset`. A term that is None is skipped."""

    scale: float | None = None
    divisor: float | None = None
    offset: float | None = None

    def decode(self, quantized: Tensor) -> Tensor:
        """Return the values of `quantized` as a new float32 tensor on the same device."""
        import torch

        values = quantized.to(torch.float32, copy=True)
        if self.scale is not None:
            values.mul_(self.scale)
        if self.divisor is not None:
            values.div_(self.divisor)
        if self.offset is not None:
            values.add_(self.offset)
        return values


@dataclass(frozen=True)
class FieldSpec:
    """One per-frame array of a sample, with the rules for reading, decoding and augmenting it.

    Attributes:
        key: The key in a batch.
        role: Selects the photometric augmentation: brightness jitter for an "image", dropout for a "cue", and none
            for a "label" or a "log_variance".
        storage: The layer that holds the array. Each array of that layer needs a spec, since one checksum covers all.
        encoding: How the stored numbers are decoded.
        array_name: The array's name within the layer.
        missing_value: The stored number that fills a frame which the layer does not cover. None makes that an error.
        stride: The resize rule, in image pixels per cell. Crops are scaled to whole cells and never interpolated.
        mirrored_storage: The mirror rule: a layer that holds the array for the mirrored image. If None, the array is
            flipped and `negated_channels` change sign.
        negated_channels: The channels that change sign under a flip.
        value_range: The minimum and maximum value, or None if unbounded.
        variance_key: The key of this field's log-variance, if it has one.
    """

    key: str
    role: FieldRole
    storage: LayerStorage
    encoding: FieldEncoding
    array_name: str = "value"
    missing_value: int | None = None
    stride: int = 1
    mirrored_storage: LayerStorage | None = None
    negated_channels: tuple[int, ...] = ()
    value_range: tuple[float, float] | None = None
    variance_key: str | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of one frame in the cache: (C, h, w), or (h, w) without a channel axis."""
        return self.storage.layer.arrays[self.array_name].shape

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one frame in a batch, (C, h, w)."""
        return (1, *self.stored_shape)[-3:]

    @property
    def dtype(self) -> str:
        """The name of the stored data type."""
        return self.storage.layer.arrays[self.array_name].dtype

    @property
    def byte_count(self) -> int:
        """The uncompressed size of one frame."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def uses_mirrored_view(self, mirror: bool) -> bool:
        """Return whether a sample with this `mirror` flag is read from `mirrored_storage`, and so needs no flip."""
        return mirror and self.mirrored_storage is not None

    def get_storage(self, mirror: bool) -> LayerStorage:
        """Return the layer to read for a sample with this `mirror` flag."""
        return self.mirrored_storage if mirror and self.mirrored_storage else self.storage


def _build_cue_specs(name: str, storage: LayerStorage[CueLayer], mirrored: LayerStorage | None) -> list[FieldSpec]:
    cue, variance_key = storage.layer.cue, get_variance_key(name)
    encodings = {key: FieldEncoding(array.scale, offset=array.offset) for key, array in storage.layer.arrays.items()}
    value = FieldSpec(
        name,
        "cue",
        storage,
        encodings["value"],
        stride=cue.stride,
        mirrored_storage=mirrored,
        negated_channels=cue.mirror_negates,
        value_range=(cue.low, cue.high) if cue.is_bounded else None,
        variance_key=variance_key,
    )
    log_variance = FieldSpec(
        variance_key,
        "log_variance",
        storage,
        encodings["log_variance"],
        array_name="log_variance",
        stride=cue.stride,
        mirrored_storage=mirrored,
    )
    return [value, log_variance]


def build_field_specs(
    cache: Cache, cues: Mapping[str, LayerStorage[CueLayer]], mirrored_cues: Mapping[str, LayerStorage[CueLayer]]
) -> list[FieldSpec]:
    """Derive the fields of a sample from the manifest.

    Args:
        cache: The cache that supplies the image and the training depth.
        cues: The version of each cue to read, by name.
        mirrored_cues: The mirrored view of those cues that have one, by name.

    Returns:
        The specs of the image, the depth, a computed label's log-variance, and each cue's value and log-variance.
    """
    fields = [
        FieldSpec("image", "image", cache.image, FieldEncoding(divisor=255), value_range=(0, 1)),
        FieldSpec("depth", "label", cache.depth, FieldEncoding(cache.manifest.dataset.depth_step), missing_value=0),
    ]
    if variance_spec := cache.depth.layer.arrays.get("log_variance"):
        encoding = FieldEncoding(variance_spec.scale, offset=variance_spec.offset)
        key = get_variance_key("depth")
        fields.append(FieldSpec(key, "log_variance", cache.depth, encoding, "log_variance", QUANTIZATION_STEPS))
    for name, storage in cues.items():
        fields += _build_cue_specs(name, storage, mirrored_cues.get(name))
    return fields
