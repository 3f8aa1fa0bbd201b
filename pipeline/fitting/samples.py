"""Loading, splitting and batching of the training frames that specialists are fitted on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...common.errors import DataError, format_count
from ...common.hashing import compute_digest
from ...common.progress import create_progress_bar, log
from ...specialists.core.base import Images
from ..cache.cache import Cache
from ..cache.frame_table import FrameRecord
from .labels import Label, derive_labels

HELD_OUT_FRACTION = 0.1
DEFAULT_GROUP_SIZE = 8  # for frames without a sequence: consecutive frames often show the same scene


@dataclass
class Sample:
    """One training frame, on the CPU.

    Attributes:
        rgb: uint8, (3, H, W).
        intrinsics: fx, fy, cx, cy in pixels, (4,).
        labels: The float16 value and the bool valid mask by cue, both (C, h, w).
        features: float16 backbone features, (C, h, w), once they have been computed.
    """

    rgb: Tensor
    intrinsics: Tensor
    labels: dict[str, tuple[Tensor, Tensor]]
    features: Tensor | None = None


class SampleSplit(NamedTuple):
    """The samples of one cache.

    Attributes:
        train: The samples for the cue heads.
        held_out: The samples for the variance heads.
        description: The dataset, frame count and size, which are stored in the fitted weights.
    """

    train: list[Sample]
    held_out: list[Sample]
    description: str


def iterate_labels(cache: Cache, rows: Sequence[FrameRecord]) -> Iterator[tuple[FrameRecord, dict[str, Label]]]:
    """Derive labels from the training depth of cached frames.

    Args:
        cache: A cache with metric depth.
        rows: The frames to label. Frames without valid depth are skipped.

    Yields:
        Each frame, and its labels by cue.

    Raises:
        DataError: If the depth of `cache` is not metric.
    """
    if not cache.manifest.dataset.metric:
        raise DataError(f"Labels need depth in metres, but {cache.store} has relative depth. Use another cache.")
    rows = [row for row in rows if cache.depth.layer.compute_frame_digest(row)]
    with create_progress_bar("label", len(rows)) as progress_bar:
        for row, (raw_depth, valid_mask) in zip(rows, cache.iterate_depth_maps(rows), strict=True):
            depth = raw_depth if cache.manifest.dataset.far_is_sky else np.where(valid_mask, raw_depth, 0)
            if depth.any():
                yield row, derive_labels(depth, row.intrinsics)
            progress_bar.update()


def load_samples(cache: Cache, max_frames: int) -> SampleSplit:
    """Load and label evenly spaced frames of the training split, and hold out about a tenth of them.

    Args:
        cache: A cache with metric depth, of any preset.
        max_frames: The maximum number of frames to load.

    Returns:
        The training samples, the held-out samples and their description.

    Raises:
        DataError: If fewer than 2 frames have valid metric depth.
    """
    rows = [row for row in cache.list_frames("train") if row.truths]
    rows = [rows[int(index)] for index in np.linspace(0, len(rows), min(max_frames, len(rows)), endpoint=False)]
    cache.require_frames([cache.image], rows)
    if not all(row.calibrated for row in rows):
        log.warning(
            f"{cache.store} has no focal length, so its normal labels use an assumed one. "
            "Run `thirdeye extract --focal PIXELS`."
        )
    samples_by_slot = {}
    for row, labels in iterate_labels(cache, rows):
        rgb = torch.from_numpy(cache.image.read([row])[0]["value"])
        label_tensors = {
            cue_name: (torch.from_numpy(label.value).half(), torch.from_numpy(label.valid_mask))
            for cue_name, label in labels.items()
        }
        samples_by_slot[row.slot] = Sample(rgb, torch.tensor(row.intrinsics), label_tensors)
    frame_count_text = format_count(len(samples_by_slot), "training frame")
    if len(samples_by_slot) < 2:
        raise DataError(
            f"{cache.store} has {frame_count_text} with depth. Fitting needs at least 2, because the variance heads "
            "are fitted on held-out frames."
        )
    held_out_slots = select_held_out_slots([row for row in rows if row.slot in samples_by_slot])
    manifest = cache.manifest
    kinds_suffix = f" ({', '.join(manifest.options.kinds)})" if manifest.options.kinds else ""
    height, width = manifest.size
    return SampleSplit(
        train=[sample for slot, sample in samples_by_slot.items() if slot not in held_out_slots],
        held_out=[samples_by_slot[slot] for slot in sorted(held_out_slots)],
        description=f"{manifest.dataset.name}{kinds_suffix}: {frame_count_text} at {height}x{width}",
    )


def select_held_out_slots(rows: Sequence[FrameRecord]) -> set[int]:
    """Select about `HELD_OUT_FRACTION` of the frames, deterministically and in whole groups.

    A group is a sequence, or `DEFAULT_GROUP_SIZE` consecutive frames. If no group is small enough, the last frames are
    selected.

    Args:
        rows: At least 2 frames.

    Returns:
        The slots of at least one frame, and never of all.
    """
    slots_by_group: dict[str, list[int]] = {}
    for index, row in enumerate(rows):
        slots_by_group.setdefault(row.sequence or str(index // DEFAULT_GROUP_SIZE), []).append(row.slot)
    target_count = max(round(HELD_OUT_FRACTION * len(rows)), 1)
    max_count = 2 * target_count
    selected_slots: list[int] = []
    for group in sorted(slots_by_group, key=compute_digest):
        group_slots = slots_by_group[group]
        if len(selected_slots) < target_count and len(selected_slots) + len(group_slots) <= max_count < len(rows):
            selected_slots += group_slots
    return set(selected_slots or [row.slot for row in rows[-target_count:]])


def make_batches(
    samples: Sequence[Sample], batch_size: int, rng: np.random.Generator | None = None
) -> list[list[Sample]]:
    """Split `samples` into batches of at most `batch_size` frames of equal size, shuffled by `rng` if it is set."""
    indices = rng.permutation(len(samples)).tolist() if rng else range(len(samples))
    samples_by_shape: dict[torch.Size, list[Sample]] = {}
    for index in indices:
        samples_by_shape.setdefault(samples[index].rgb.shape, []).append(samples[index])
    batches = [
        group[start : start + batch_size]
        for group in samples_by_shape.values()
        for start in range(0, len(group), batch_size)
    ]
    return [batches[index] for index in rng.permutation(len(batches))] if rng else batches


def collate_images(batch: Sequence[Sample], device: torch.device) -> Images:
    """Stack the images and intrinsics of `batch` on `device`."""
    rgb = torch.stack([sample.rgb for sample in batch]).to(device)
    return Images(rgb / 255, torch.stack([sample.intrinsics for sample in batch]).to(device))


def collate_features(batch: Sequence[Sample], device: torch.device) -> Tensor:
    """Stack the backbone features of `batch` on `device`, as float32, (B, C, h, w)."""
    # The result has the channels-last memory layout, which is the fastest for CPU convolutions.
    features = [sample.features.permute(1, 2, 0) for sample in batch if sample.features is not None]
    return torch.stack(features).to(device).float().permute(0, 3, 1, 2)


def collate_labels(batch: Sequence[Sample], cue_name: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Stack the labels of `batch` for `cue_name` on `device`: float32 values and valid masks, both (B, C, h, w)."""
    values, valid_masks = zip(*(sample.labels[cue_name] for sample in batch), strict=True)
    return torch.stack(values).to(device).float(), torch.stack(valid_masks).to(device)
