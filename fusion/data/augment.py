"""Draws a sample's augmentation on the host, and applies it on the device: crop, mirror, brightness and noise."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.geometry.images import Box, Size
from ...pipeline.cache import Batch, FieldSpec, FrameRecord, Reader
from ...specialists.core.cues import LAYOUT, LOG_VARIANCE_RANGE, METRIC_PRIOR
from ...specialists.dinov2.specialist import CONTEXT_CUES
from ..runs.recipe import AugmentSettings

CLEAN_LAYOUT_KEY = "layout/clean"  # in a training batch: the cue before corruption, for the loss's pseudo-labels
# No other cue can replace these, so training the network to distrust them would only cost accuracy.
_UNCORRUPTED_CUES = (*CONTEXT_CUES, METRIC_PRIOR.name)
_SIGNED_DTYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32}  # torch cannot flip the unsigned types


class SampleSpec(NamedTuple):
    """One frame and its augmentation parameters. The defaults leave the frame unchanged.

    Attributes:
        reader: The reader of the frame's cache.
        row: The frame.
        crop_box: The crop's top, left, height and width, or None for the uncropped frame.
        mirror: Whether to flip horizontally.
        seed: The seed of the brightness jitter and the noise.
        noise: The cues to replace by noise, each with the fraction of its range that the noise spans.
        clip_index: The frame's index in its clip.
        corruption: As `noise`, for cues whose variance stays unchanged.
    """

    reader: Reader
    row: FrameRecord
    crop_box: Box | None = None
    mirror: bool = False
    seed: int = 0
    noise: tuple[tuple[str, float], ...] = ()
    clip_index: int = 0
    corruption: tuple[tuple[str, float], ...] = ()

    @property
    def box(self) -> Box:
        """The top, left, height and width of the crop."""
        return self.crop_box or (0, 0, *self.reader.size)

    @property
    def intrinsics(self) -> tuple[float, float, float, float]:
        """The fx, fy, cx and cy of the cropped and mirrored image."""
        fx, fy, cx, cy = self.row.intrinsics
        top, left, _, width = self.box
        return fx, fy, left + width - 1 - cx if self.mirror else cx - left, cy - top


def compute_crop_size(size: Size, strides: Iterable[int], requested_size: Size | None) -> tuple[Size, int]:
    """Round a crop to whole cells of every field, so that all fields stay aligned.

    Args:
        size: The height and width of the image.
        strides: The stride of each field.
        requested_size: The crop's height and width. By default, the image's height by twice that.

    Returns:
        The crop's size, and the alignment of its corner in pixels.
    """
    alignment = math.lcm(*strides)

    def round_side(side: int, requested_side: int) -> int:
        if side % alignment:  # cell borders fall between pixels, so this axis is not cropped
            return side
        return min(side, max(requested_side // alignment, 1) * alignment)

    height, width = map(round_side, size, requested_size or (size[0], 2 * size[0]), strict=True)
    return (height, width), alignment


def draw_sample_spec(
    row: FrameRecord, reader: Reader, settings: AugmentSettings, generator: np.random.Generator
) -> SampleSpec:
    """Draw from `generator` the augmentation that `settings` allows, for the frame `row` of `reader`."""
    fields = reader.fields.values()
    (height, width), alignment = compute_crop_size(reader.size, (field.stride for field in fields), settings.crop)
    max_offsets = reader.size[0] - height, reader.size[1] - width
    top, left = (int(generator.integers(max_offset // alignment + 1)) * alignment for max_offset in max_offsets)
    mirror = bool(generator.integers(2)) and settings.mirror
    dropped_keys = [field.key for field in fields if field.role == "cue" and generator.random() < settings.cue_dropout]
    noise = tuple((key, min(10 ** generator.uniform(-1.5, 0.3), 1)) for key in dropped_keys)
    seed = int(generator.integers(2**63))
    candidate_keys = [key for key in reader.cues if key not in (*_UNCORRUPTED_CUES, *dropped_keys)]
    corruption = _draw_corruption(candidate_keys, settings.cue_corruption, seed)
    return SampleSpec(reader, row, (top, left, height, width), mirror, seed, noise, corruption=corruption)


def _draw_corruption(keys: Iterable[str], probability: float, seed: int) -> tuple[tuple[str, float], ...]:
    """Draw `SampleSpec.corruption`. Each of `keys` has its own generator, so `probability` changes no other draw."""
    generators = {key: np.random.default_rng([seed, *key.encode()]) for key in keys}
    return tuple(
        (key, min(generator.uniform(0.2, 1.6), 1))
        for key, generator in generators.items()
        if generator.random() < probability
    )


def crop_and_flip(field: FieldSpec, frames: Tensor | list[Tensor], specs: Sequence[SampleSpec]) -> Tensor:
    """Apply each sample's crop and flip to one field.

    Args:
        field: The field's spec.
        frames: The field's stored numbers for each sample, uncropped.
        specs: The samples, which share a reader and a crop size.

    Returns:
        The crops, (B, C, h, w), in the stored data type.
    """
    image_height, image_width = specs[0].reader.size
    is_identity = all(not spec.mirror and spec.box == (0, 0, image_height, image_width) for spec in specs)
    if is_identity and isinstance(frames, Tensor):
        return frames
    crops, dtype = [], frames[0].dtype
    for frame, spec in zip(frames, specs, strict=True):
        top, left, height, width = spec.box
        if is_mirrored_view := field.uses_mirrored_view(spec.mirror):
            left = image_width - left - width
        y0, y1 = (edge * frame.shape[1] // image_height for edge in (top, top + height))
        x0, x1 = (edge * frame.shape[2] // image_width for edge in (left, left + width))
        crop = frame.view(_SIGNED_DTYPES.get(dtype, dtype))[:, y0:y1, x0:x1]
        crops.append(crop.flip(2) if spec.mirror and not is_mirrored_view else crop)
    return torch.stack(crops).view(dtype)


def compute_channel_gains(specs: Sequence[SampleSpec], settings: AugmentSettings | None) -> Batch:
    """Compute the per-channel factors of the brightness jitter and of a flip's sign changes.

    Args:
        specs: The samples, which share a reader.
        settings: The augmentation settings, or None for no brightness jitter.

    Returns:
        A host tensor, (B, C, 1, 1), for each field in which a factor differs from 1.
    """
    gains = {}
    for key, field in specs[0].reader.fields.items():
        if field.role != "image" and not field.negated_channels:
            continue
        channel_count = field.shape[0]
        factors = np.ones((len(specs), channel_count))
        for index, spec in enumerate(specs):
            if settings and field.role == "image":
                generator = np.random.default_rng(spec.seed)
                jitter = generator.uniform(-1, 1) + generator.uniform(-0.3, 0.3, channel_count)
                factors[index] += settings.brightness * jitter
            if spec.mirror and not field.uses_mirrored_view(spec.mirror):
                factors[index, list(field.negated_channels)] *= -1
        if (factors != 1).any():
            gains[key] = torch.from_numpy(factors).float()[..., None, None]
    return gains


def apply_channel_gains(batch: Batch, gains: Batch, fields: Iterable[FieldSpec]) -> None:
    """Multiply `batch` by `gains` in place, and clamp each image among `fields` to its range."""
    for field in fields:
        if field.key in gains:
            batch[field.key].mul_(gains[field.key])
        if field.role == "image" and field.value_range:
            batch[field.key].clamp_(*field.value_range)


def _draw_noise(value: Tensor, spec: SampleSpec, key: str, fraction: float) -> Tensor:
    """Return uniform noise around zero, shaped like `value`, that spans `fraction` of the range of the cue `key`."""
    value_range = spec.reader.fields[key].value_range
    seed = int(np.random.default_rng([spec.seed, spec.row.slot]).integers(2**63))
    generator = torch.Generator(value.device).manual_seed(seed)
    noise = torch.rand(value.shape, generator=generator, device=value.device)
    low, high = [value.new_full((), bound) for bound in value_range] if value_range else value.aminmax()
    nearest_to_zero = low.clamp(min=0).minimum(high)
    return noise.mul_(fraction * (high - low)).add_(nearest_to_zero + fraction * (low - nearest_to_zero))


def apply_cue_dropout(batch: Batch, index: int, spec: SampleSpec) -> None:
    """Replace the cues in `spec.noise` by noise, in place, for sample `index` of `batch`.

    The mean squared error that this introduces is added to the cue's variance.
    """
    for key, fraction in spec.noise:
        value = batch[key][index]
        noise = _draw_noise(value, spec, key, fraction)
        if variance_key := spec.reader.fields[key].variance_key:
            log_variance = batch[variance_key][index]
            variance = F.mse_loss(noise, value) + log_variance.exp().mean()
            log_variance.copy_(variance.log().clamp(*LOG_VARIANCE_RANGE))
        value.copy_(noise)


def apply_cue_corruption(batch: Batch, specs: Sequence[SampleSpec], keep_clean_layout: bool) -> None:
    """Replace the cues in the `corruption` of each of `specs` by noise, in place. Their variance is unchanged.

    With `keep_clean_layout`, `batch` keeps the previous `layout` under CLEAN_LAYOUT_KEY.
    """
    if keep_clean_layout and LAYOUT.name in batch:
        batch[CLEAN_LAYOUT_KEY] = batch[LAYOUT.name].clone()
    for index, spec in enumerate(specs):
        for key, fraction in spec.corruption:
            batch[key][index] = _draw_noise(batch[key][index], spec, key, fraction)
