"""Split files: lists of frames in the formats of BTS and monodepth2, or with one path per line."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from ...common.atomic_io import resolve_path
from ...common.errors import ConfigurationError, DataError, format_frame_ids
from ...common.progress import log
from ...common.sampling import sample_evenly
from ..media.files import list_path_suffixes, translate_read_errors
from ..media.images import IMAGE_SUFFIXES
from .base import SPLITS, Dataset, Frame, Split
from .frame_counts import FrameCounts

_MONODEPTH2_LINE = re.compile(r"(\S+)\s+([0-9]{1,10})\s+([lr])")
_IMAGE_LINE = re.compile(rf"(.*?)(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?:\s.*)?", re.IGNORECASE)


def parse_split_arguments(arguments: Sequence[str | Path]) -> dict[Split, Path]:
    """Return the file of each split.

    Args:
        arguments: Each is `SPLIT=FILE`, or a file whose name contains its split.

    Raises:
        ConfigurationError: A name does not identify one split, or two files have the same split.
    """
    files: dict[Split, Path] = {}
    for argument in map(str, arguments):
        prefix, _, remainder = argument.partition("=")
        has_prefix = prefix in SPLITS and remainder
        path = Path(remainder if has_prefix else argument)
        words = [prefix] if has_prefix else re.split("[^a-z]+", path.stem.lower())
        matches = [split for split in SPLITS if any(word.startswith(split) for word in words)]
        if len(matches) != 1 or "trainval" in words:
            raise ConfigurationError(
                f"The name of {path} does not identify its split. Pass `split_files=train={path}`, or val= or test=."
            )
        if (split := matches[0]) in files:
            raise ConfigurationError(f"{files[split]} and {path} both list {split} frames. Join them into one file.")
        files[split] = resolve_path(path)
    return files


def _parse_entry(line: str) -> str:
    """Return the image path in `line`, without its suffix. BTS's depth path and focal length are ignored."""
    if match := _MONODEPTH2_LINE.fullmatch(line):
        line = f"{match[1]}/image_0{'2' if match[3] == 'l' else '3'}/data/{int(match[2]):010d}"
    elif match := _IMAGE_LINE.fullmatch(line):
        line = match[1]
    return normalize("NFC", line.replace("\\", "/").removeprefix("./").lstrip("/"))


class SplitFiles:
    """The entries of `files`, which maps each split to its list."""

    def __init__(self, files: Mapping[Split, Path]) -> None:
        self.files = files
        self.splits: dict[str, set[Split]] = {}
        for split, path in files.items():
            with translate_read_errors(path, "a UTF-8 list of frames"):
                lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
            for line in filter(None, lines):
                self.splits.setdefault(_parse_entry(line), set()).add(split)
        self._entries_by_suffix: dict[str, list[str]] = defaultdict(list)
        for entry in self.splits:
            for suffix in list_path_suffixes(entry)[1:]:
                self._entries_by_suffix[suffix].append(entry)

    def find_entries(self, frame_id: str) -> list[str]:
        """Return the entries that name `frame_id`. Their paths may start below the dataset's root or above it."""
        suffixes = list_path_suffixes(normalize("NFC", frame_id))
        relative_entries = [suffix for suffix in suffixes if suffix in self.splits]
        return relative_entries + self._entries_by_suffix.get(suffixes[0], [])

    def select_frames(self, dataset: Dataset) -> list[Frame]:
        """Return the listed frames that are on disk, each in its list's split.

        Args:
            dataset: The reader. Its `info`, `counts` and `unselected_ids` are updated.

        Raises:
            DataError: An entry matches several frames, or no entry of a list matches any.
        """
        candidates = dataset.list_candidate_frames(self.splits)
        frame_ids_by_entry: dict[str, str] = {}
        frames, has_custom_test_frames = [], False
        for frame in candidates:
            for entry in (entries := self.find_entries(frame.id)):
                if frame_ids_by_entry.setdefault(entry, frame.id) != frame.id:
                    raise DataError(
                        f"{entry!r} in {self.files[min(self.splits[entry])]} could be "
                        f"{frame_ids_by_entry[entry]} or {frame.id}. Give more of its path."
                    )
            if splits := {split for entry in entries for split in self.splits[entry]}:
                frames.append(self._assign_split(frame, splits))
                has_custom_test_frames |= "test" in splits and frame.split != "test"
        self._report_unmatched_entries(dataset.root, frame_ids_by_entry)

        keeps_published_test = not has_custom_test_frames and "test" in dataset.info.published
        published = {"test": dataset.info.published["test"]} if keeps_published_test else {}
        dataset.info = dataset.info.model_copy(update={"published": published, "own_test_list": has_custom_test_frames})
        dataset.counts = dataset.counts or FrameCounts(
            len(candidates), sum(bool(frame.ground_truths) for frame in candidates)
        )
        dataset.counts.exclude("not in a split file", len(candidates) - len(frames))
        sampled_frames = sample_evenly(frames, dataset.options.max_frames or len(frames))
        dataset.counts.subsampled += len(frames) - len(sampled_frames)
        dataset.unselected_ids |= {frame.id for frame in frames} - {frame.id for frame in sampled_frames}
        return sampled_frames

    def _report_unmatched_entries(self, root: Path, frame_ids_by_entry: Mapping[str, str]) -> None:
        for split, path in self.files.items():
            entries = [entry for entry, splits in self.splits.items() if split in splits]
            unmatched_entries = [entry for entry in entries if entry not in frame_ids_by_entry]
            if len(unmatched_entries) == len(entries):
                raise DataError(
                    f"{root} holds none of the frames that {path} lists: {format_frame_ids(entries)}. "
                    "Give a list of this dataset's frames, or download them."
                )
            if unmatched_entries:
                log.warning(f"Listed in {path.name} but not in the dataset: {format_frame_ids(unmatched_entries)}.")

    def _assign_split(self, frame: Frame, splits: set[Split]) -> Frame:
        # Without a test list, the dataset's own test frames remain test frames.
        if "test" in splits or (frame.split == "test" and "test" not in self.files):
            return replace(frame, split="test", contested=splits != {"test"})
        if "val" in self.files:
            return replace(frame, split="val" if "val" in splits else "train", contested=False)
        return replace(frame, split=None if frame.split == "test" else frame.split, contested=False)
