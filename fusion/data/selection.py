"""Selects the training and validation frames of a run, so that no image is in two splits."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, pairwise

import numpy as np

from ...common.errors import DataError, format_count, format_frame_ids
from ...common.progress import log
from ...pipeline.cache import SAME_SCENE_DISTANCE, Cache, FrameRecord, ImageHashes
from ..runs.leakage import SeenImages, find_frames_in_seen_segments
from .training_set import TrainingSet


class TrainingSelection:
    """The frames of `caches` that a run may train and validate on.

    Args:
        caches: The caches to train on.
        inherited: The images that the initial run used.

    Raises:
        DataError: A training or validation image is also a test image, or no training image remains.
    """

    def __init__(self, caches: Sequence[Cache], inherited: SeenImages) -> None:
        self.inherited = inherited
        self.frames = [(cache, row) for cache in caches for row in cache.list_frames()]
        self.hashes = ImageHashes.concatenate([ImageHashes.compute(cache, cache.list_frames()) for cache in caches])
        in_test = self._find_test_duplicates(caches)

        train, val = self._get_split_mask("train") & ~in_test, self._get_split_mask("val") & ~in_test
        segment_slots = {cache: find_frames_in_seen_segments(cache, inherited.train) for cache in caches}
        in_initial_training = val & [row.slot in segment_slots[cache] for cache, row in self.frames]
        in_initial_training |= self._find_duplicates(val, inherited.train) >= 0
        val &= ~in_initial_training & [bool(row.truths) for _, row in self.frames]
        in_validation = self._find_duplicates(train, self.hashes.select(val)) >= 0
        self.excluded = in_test | in_initial_training | in_validation
        self._log_excluded(in_test, "training and validation, since the recording's test frames show the same image")
        self._log_excluded(in_initial_training, "validation, since `init` trained on them")
        self._log_excluded(in_validation, "training, since the same images are in the validation split")
        if not (train & ~in_validation).any():
            raise DataError(
                f"Every training image of {caches[0].store} is also a validation or test image. Add others, and "
                "extract again."
            )

    def _log_excluded(self, mask: np.ndarray, description: str) -> None:
        if frame_ids := [row.id for _, row in compress(self.frames, mask)]:
            log.warning(f"Excluded from {description}: {format_frame_ids(frame_ids)}.")

    def _get_split_mask(self, split: str) -> np.ndarray:
        return np.array([row.split == split and all(row.source_size) for _, row in self.frames], bool)

    def _find_duplicates(self, mask: np.ndarray, references: ImageHashes) -> np.ndarray:
        """Return, for each frame in `mask`, the index of a duplicate in `references`, and -1 for every other frame."""
        matches = np.full(len(self.frames), -1)
        matches[mask] = self.hashes.select(mask).find_duplicates(references)
        return matches

    def _find_test_duplicates(self, caches: Sequence[Cache]) -> np.ndarray:
        """Return a mask of the training and validation frames of recordings that duplicate a test image.

        A recording's camera may be stationary or revisit a pose. In any other dataset a duplicate is an error.
        """
        for cache in caches:
            if frame_ids := [row.id for row in cache.list_frames() if row.contested]:
                raise DataError(
                    f"{cache.store} has frames that are in both train and test: {format_frame_ids(frame_ids)}. "
                    "Remove them from the dataset's training list, and extract again."
                )
        test = self._get_split_mask("test")
        train_or_val = self._get_split_mask("train") | self._get_split_mask("val")
        matches = self._find_duplicates(train_or_val, self.hashes.select(test))
        is_recording = np.array([cache.manifest.dataset.name == "recording" for cache, _ in self.frames], bool)
        if len(indices := np.flatnonzero((matches >= 0) & ~is_recording)):
            cache, row = self.frames[indices[0]]
            test_cache, test_row = self.frames[np.flatnonzero(test)[matches[indices[0]]]]
            suffix = f" The same holds for {format_count(len(indices) - 1, 'other frame')}." if len(indices) > 1 else ""
            raise DataError(
                f"{row.id} ({row.split}, in {cache.store}) is the same image as {test_row.id} (test, in "
                f"{test_cache.store}).{suffix} Delete one of the two, and run "
                f"`{cache.format_extract_command()} --drop-missing`."
            )
        return matches >= 0

    def list_rows(self, cache: Cache) -> list[FrameRecord]:
        """Return the selected training frames of `cache`, followed by its validation frames."""
        selected_rows = [row for owner, row in compress(self.frames, ~self.excluded) if owner is cache]
        return [row for split in ("train", "val") for row in selected_rows if row.split == split]

    def find_video_sequences(self, cache: Cache) -> set[str] | None:
        """Return the sequences of `cache` whose consecutive frames are similar, or None if its dataset states them."""
        if cache.manifest.dataset.name not in ("folder", "recording"):
            return None
        ordered_frames = sorted(
            (row.sequence, row.position, index) for index, (owner, row) in enumerate(self.frames) if owner is cache
        )
        distances, signatures = defaultdict(list), self.hashes.signatures[:, 0]
        for (sequence, _, index), (next_sequence, _, next_index) in pairwise(ordered_frames):
            if sequence and sequence == next_sequence:
                distances[sequence].append(np.linalg.norm(signatures[index] - signatures[next_index]))
        return {sequence for sequence, values in distances.items() if np.median(values) < SAME_SCENE_DISTANCE}

    def collect_seen_images(self, datasets: Sequence[TrainingSet]) -> SeenImages:
        """Return the images that `datasets` use, together with those that the initial run used."""

        def select_hashes(split: str) -> ImageHashes:
            row_ids = {id(row) for dataset in datasets for row in getattr(dataset, split)}
            return self.hashes.select([id(row) in row_ids for _, row in self.frames])

        return SeenImages.concatenate([SeenImages(select_hashes("train"), select_hashes("val")), self.inherited])
