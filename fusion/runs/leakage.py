"""Records the images that a run trained and validated on, and excludes them from its scores."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ...common.errors import RunError, ThirdEyeError, format_frame_ids
from ...common.progress import log
from ...pipeline.cache import Cache, CueVersion, FrameRecord, ImageHashes
from ...pipeline.media.files import make_natural_sort_key
from ...specialists.core.adapter import ADAPTER_KEY, SEEN_IMAGES_PREFIX, select_prefixed
from ...specialists.core.weights import compute_sha256, read_checkpoint
from .run import Run

FRAME_HASHES_FILE = "frames.safetensors"
_SEEN_SPLITS = ("train", "val")


class SeenImages(NamedTuple):
    """The images that a run and its ancestors trained and validated on.

    Attributes:
        train: The training images.
        val: The validation images.
        complete: False if the images of a run of format 1, or of an adapter, could be recovered only in part.
    """

    train: ImageHashes
    val: ImageHashes
    complete: bool = True

    @classmethod
    def concatenate(cls, records: Sequence[SeenImages]) -> Self:
        """Return the union of `records`, which may be empty."""
        train = ImageHashes.concatenate([record.train for record in records])
        val = ImageHashes.concatenate([record.val for record in records])
        return cls(train, val, all(record.complete for record in records))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], caches: Sequence[Cache], complete: bool = True) -> Self:
        """Invert `to_tensors` on `tensors`, attach the pixels that `caches` hold, and set `complete`."""
        train, val = (
            ImageHashes.from_arrays(tensors[f"{split}/digests"].numpy(), tensors[f"{split}/signatures"].numpy())
            for split in _SEEN_SPLITS
        )
        return cls(train.attach_images(caches), val.attach_images(caches), complete)

    def select_excluded_from(self, split: str) -> ImageHashes:
        """Return the images that a score on the held-out `split` must not include."""
        return self.train if split == "val" else ImageHashes.concatenate([self.train, self.val])

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the hashes, but no pixels, as named tensors."""
        return {
            f"{split}/{name}": torch.from_numpy(values)
            for split, hashes in zip(_SEEN_SPLITS, (self.train, self.val), strict=True)
            for name, values in hashes.to_arrays().items()
        }

    def save(self, run: Run) -> None:
        """Write the hashes into the directory of `run`."""
        run.save_tensors(FRAME_HASHES_FILE, self.to_tensors(), {"complete": self.complete})


def load_adapter_images(versions: Iterable[CueVersion], caches: Sequence[Cache]) -> SeenImages:
    """Return the images that the adapters of the cue `versions` saw, with the pixels that `caches` hold."""
    records: dict[str, SeenImages] = {}
    adapted_versions = [version for version in versions if ADAPTER_KEY in version.identity]
    for version in adapted_versions:
        adapter, path = version.identity[ADAPTER_KEY], version.weights
        if adapter not in records and path and path.is_file() and compute_sha256(path) == version.identity.get("head"):
            tensors = select_prefixed(read_checkpoint(path), SEEN_IMAGES_PREFIX)
            records[adapter] = SeenImages.from_tensors(tensors, caches)
    seen = SeenImages.concatenate(list(records.values()))
    if missing := next((version for version in adapted_versions if version.identity[ADAPTER_KEY] not in records), None):
        log.warning(
            f"{missing.weights} is missing or has changed, so the frames that the adapter of {missing.cue.name!r} "
            "trained on cannot be excluded from validation and test. Extract again with its current path in `weights`."
        )
    return seen._replace(complete=not missing)


def load_inherited_images(
    initial_run: Run | None, cues: Mapping[str, CueVersion], caches: Sequence[Cache]
) -> SeenImages:
    """Return the images that a training on `caches` inherits from `initial_run` and from the adapters of `cues`."""
    if not initial_run:
        return load_adapter_images(cues.values(), caches)
    initial_adapters = {version.identity.get(ADAPTER_KEY) for version in initial_run.read_record().cues.values()}
    new_versions = [version for version in cues.values() if version.identity.get(ADAPTER_KEY) not in initial_adapters]
    return SeenImages.concatenate(
        [load_training_hashes(initial_run, caches), load_adapter_images(new_versions, caches)]
    )


def require_unseen_by_adapters(cache: Cache, rows: Sequence[FrameRecord], versions: Sequence[CueVersion]) -> None:
    """Raise RunError if an adapter of the swapped cue `versions` saw any of `rows`, one split of `cache`."""
    seen = load_adapter_images(versions, [cache])
    if not (rows and len(seen.train.digests)) or rows[0].split == "train":
        return
    is_seen = ImageHashes.compute(cache, rows).find_duplicates(seen.select_excluded_from(rows[0].split)) >= 0
    if seen_rows := list(compress(rows, is_seen)):
        raise RunError(
            f"The adapter of the current cues of {cache.store} trained or validated on "
            f"{format_frame_ids([row.id for row in seen_rows])}. Omit `current_cues`, or score other frames."
        )


def load_training_hashes(run: Run, open_caches: Sequence[Cache] = (), descendants: tuple[Path, ...] = ()) -> SeenImages:
    """Load the hashes of the images that `run` and its ancestors saw.

    Args:
        run: The run. One of format 1 stores no hashes, so they are computed from its caches.
        open_caches: Caches to search for the images, in addition to those that `run` names.
        descendants: The runs visited so far, which ends the recursion if `init` forms a cycle.

    Returns:
        The hashes, with the pixels of every image that a cache still holds.
    """
    source_caches = [
        _open_source_cache(run.resolve_cache_location(source), open_caches) for source in run.read_record().sources
    ]
    if (run.directory / FRAME_HASHES_FILE).exists():
        tensors, metadata = run.load_tensors(FRAME_HASHES_FILE)
        available_caches = list(dict.fromkeys([*filter(None, source_caches), *open_caches]))
        return SeenImages.from_tensors(tensors, available_caches, metadata["complete"])
    return _recompute_training_hashes(run, source_caches, open_caches, descendants)


def _recompute_training_hashes(
    run: Run, source_caches: Sequence[Cache | None], open_caches: Sequence[Cache], descendants: tuple[Path, ...]
) -> SeenImages:
    """Compute the hashes of a run of format 1 from `source_caches`, which holds None for each missing cache."""
    record, available_caches = run.read_record(), [*filter(None, source_caches), *open_caches]
    incomplete, records = SeenImages.concatenate([])._replace(complete=False), []
    for source, source_cache in zip(record.sources, source_caches, strict=True):
        if cache := next(
            (cache for cache in available_caches if cache.compute_training_digest() == source.content), None
        ):
            train, val = (ImageHashes.compute(cache, cache.list_frames(split)) for split in _SEEN_SPLITS)
            records.append(SeenImages(train, val))
        elif source_cache:  # a frame that was moved keeps its previous row, as a dropped one
            train, val = (
                ImageHashes.compute(source_cache, [row for row in source_cache.rows if row.split == split])
                for split in _SEEN_SPLITS
            )
            records.append(SeenImages(train, val, complete=False))
        else:
            records.append(incomplete)
    if record.init:
        if Run(record.init).exists() and Path(record.init) not in descendants:
            records.append(load_training_hashes(Run(record.init), open_caches, (*descendants, Path(record.init))))
        else:
            records.append(incomplete)
    return SeenImages.concatenate(records)


def _open_source_cache(location: str, open_caches: Sequence[Cache]) -> Cache | None:
    """Return the cache at `location`, or None if it is unavailable. A remote cache is used only if already open."""
    if cache := next((cache for cache in open_caches if cache.store.location == location), None):
        return cache
    with suppress(ThirdEyeError):
        return None if "://" in location else Cache.open(location)
    return None


def find_frames_in_seen_segments(cache: Cache, seen: ImageHashes) -> set[int]:
    """Return the slots of a recording's frames that lie within, or next to, the time span of the `seen` images.

    A recording's splits move when it grows or shrinks, so a test frame can lie between two frames that an earlier
    run trained on. Dropped rows still locate those frames. Splits from split files are the user's choice, and are
    not checked.

    Args:
        cache: The cache. For a dataset other than `recording`, the result is empty.
        seen: The images that the run saw.
    """
    if cache.manifest.dataset.name != "recording" or cache.manifest.options.split_files:
        return set()
    # A repeated image, such as a black frame, does not locate a point in time.
    digest_counts = Counter(row.image_digest for row in cache.rows)
    seen_slots = {
        row.slot for row in compress(cache.rows, seen.match_rows(cache.rows)) if digest_counts[row.image_digest] == 1
    }
    sequences: dict[tuple[str, str], list[FrameRecord]] = defaultdict(list)
    for row in sorted(cache.rows, key=lambda row: make_natural_sort_key(row.id)):
        sequences[row.sequence, row.id.rpartition("/")[0]].append(row)

    slots = set[int]()
    for rows in sequences.values():
        # `position` is comparable only within the current selection, so ids must stand in for time.
        present_rows = [row for row in rows if row.status == "present"]
        is_chronological = present_rows == sorted(present_rows, key=lambda row: row.position)
        if is_chronological and (seen_indices := [index for index, row in enumerate(rows) if row.slot in seen_slots]):
            segment = rows[seen_indices[0] : seen_indices[-1] + 1]
            positions = {row.position + step for row in segment if row.status == "present" for step in (-1, 1)}
            slots.update(row.slot for row in segment)
            slots.update(row.slot for row in present_rows if row.position in positions)
    return slots


def get_held_out_run(final_run: Run) -> Run:
    """Return the run that `finetune` trains without the held-out frames, and scores, before it trains `final_run`."""
    return Run(f"{os.path.normpath(final_run.directory)}-held-out")


def select_unseen_frames(run: Run, cache: Cache, rows: list[FrameRecord]) -> tuple[list[FrameRecord], list[str]]:
    """Select the frames that `run` may be scored on.

    Args:
        run: The run to score.
        cache: The cache that holds `rows`.
        rows: Frames of one split. Training frames are returned unchanged.

    Returns:
        The frames that neither `run` nor an ancestor saw, and notes for the report.

    Raises:
        RunError: No frame remains.
    """
    if (split := rows[0].split) == "train":
        return rows, []
    seen = load_training_hashes(run, [cache])
    references = seen.select_excluded_from(split)
    is_duplicate = ImageHashes.compute(cache, rows).find_duplicates(references) >= 0
    if cache.manifest.dataset.name == "kitti-benchmark":
        # Its frames come from both cameras of the raw drives, so a run may have seen the other stereo view of a frame.
        drives = [row.sequence.partition("/")[0] or row.id for row in rows]
        is_duplicate = np.isin(drives, list(compress(drives, is_duplicate)))
    segment_slots = find_frames_in_seen_segments(cache, references)
    is_neighbor = ~is_duplicate & [row.slot in segment_slots for row in rows]
    is_unseen = ~(is_duplicate | is_neighbor)

    verb = "trained" if split == "val" else "trained or validated"
    if not is_unseen.any():
        neighbors = ", or on its neighbors in the recording" if is_neighbor.any() else ""
        hint = "Score it on other frames, or train a new run without them."
        if (held_out_run := get_held_out_run(run)).exists():
            hint = f"Use {held_out_run.directory}, which `thirdeye finetune` trained without them."
        raise RunError(
            f"{run.directory}, or a run that it started from, {verb} on every {split} frame of "
            f"{cache.store}{neighbors}. {hint}"
        )
    notes = [
        f"Excluded, because the run or one that it started from {verb} on {subject}: {format_frame_ids(frame_ids)}."
        for subject, mask in (("them", is_duplicate), ("their neighbors in the recording", is_neighbor))
        if (frame_ids := [row.id for row in compress(rows, mask)])
    ]
    if not seen.complete:
        notes.append(
            "The frames of an adapter, of the run or of one that it started from are not listed, and their source is "
            "missing or has changed, so leakage could be checked only in part. Train again for a complete check."
        )
    return list(compress(rows, is_unseen)), notes
