"""The splits that a recording states through its own directory names and list files."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unicodedata import normalize

from ...common.errors import DataError, format_count, format_truncated_list
from ...common.progress import log
from ..calibration.documents import parse_document
from ..datasets.base import SPLITS, Split
from ..media.files import get_stem, list_path_suffixes, translate_read_errors
from ..media.images import IMAGE_SUFFIXES
from .capture import IMAGE_DIRECTORIES, Capture
from .pairing import get_pairing_key

_SPLIT_WORDS: dict[Split, str] = {
    "train": "train(?:ing)?",
    "val": "val(?:id|idate|idation)?",
    "test": "test(?:s|ing)?|eval(?:uation)?|h[eo]ld[-_ ]?out",
}
_GENERIC_SUFFIX = "(?:[-_ ]?(?:set|data|split|list|file|frame|image|id|seq|sequence|scene)s?)*"
_LIST_DIRECTORIES = ("split", "splits", "lists", "imagesets")
_LIST_SUFFIXES = (".txt", ".csv", ".lst", ".json", ".yaml", ".yml")
_IMAGE_SUFFIX_PATTERN = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})$")
_NUMERIC_ROW_PATTERN = re.compile(r"[0-9.]+[\s,;](?!.*\.[a-z]).*")
_RESULT_NAME_PATTERN = re.compile("score|result|metric|loss|predict")
_SEVEN_SCENES_PATTERN = re.compile(r"sequence\s*([0-9]+)")


def parse_split_name(name: str, exact: bool = False) -> Split | None:
    """Return the split that a directory name or file stem denotes, or None.

    Args:
        name: The name, in any case.
        exact: If True, accept only names such as `test` and `TestSplit`. Otherwise also `test_kitchen` and `test2`.
    """
    splits, name = [], re.sub("(?<=[a-z])(?=[A-Z])", "_", name)
    for split, word in _SPLIT_WORDS.items():
        pattern = f"(?:{word}){_GENERIC_SUFFIX}"
        if re.search(f"^{pattern}$" if exact else f"(?<![a-z]){pattern}(?![a-z])", name.lower()):
            splits.append(split)
    return splits[0] if len(splits) == 1 else None


def apply_directory_splits(captures: list[Capture]) -> list[Capture]:
    """Return `captures` with the split that the innermost split directory of each image states.

    Without split directories, stems such as `test_001` state the split, unless all name the same one or only one does.
    """

    def parse_directory(directory: str, exact: bool) -> Split | None:
        return next(filter(None, (parse_split_name(name, exact) for name in reversed(directory.split("/")))), None)

    directories = {capture.image.rpartition("/")[0] for capture in captures}
    splits = {directory: parse_directory(directory, exact=False) for directory in directories}
    if len(set(splits.values())) == 1:  # test1/ beside test2/ names two trials, not a split
        splits = {directory: parse_directory(directory, exact=True) for directory in directories}
    if not any(splits.values()):
        words = [re.sub("[^a-z]", "", get_pairing_key(get_stem(capture.image))) for capture in captures]
        splits_by_word = {word: parse_split_name(word, exact=True) for word in set(words)}
        stem_splits = [splits_by_word[word] for word in words]
        if len(set(stem_splits)) > 1 and sum(map(bool, stem_splits)) > 1:
            return [capture._replace(split=split) for capture, split in zip(captures, stem_splits, strict=True)]
    return [capture._replace(split=splits[capture.image.rpartition("/")[0]]) for capture in captures]


def apply_list_splits(root: Path, captures: list[Capture], unpaired_images: tuple[str, ...]) -> list[Capture]:
    """Apply the split lists of a recording, such as test.txt, splits/val.txt, TestSplit.txt or splits.json.

    A frame that is stated for several splits belongs to the last of train, val and test.

    Args:
        root: The recording's directory.
        captures: Its frames, with the splits that their directories state.
        unpaired_images: The paths of its other images, which a list may name too.

    Returns:
        `captures` with their splits. If there is a training list, frames of no split are omitted.

    Raises:
        DataError: A list is unreadable or matches no image.
    """
    if not (split_lists := list(_read_split_lists(root))):
        return captures
    images_by_name: dict[str, list[str]] = defaultdict(list)
    for image in (*(capture.image for capture in captures), *unpaired_images):
        for name in _list_image_names(image):
            images_by_name[name].append(image)
    splits = {capture.image: capture.split for capture in captures}
    has_training_list = False
    for path, split, entries, is_certain in split_lists:
        if not is_certain:  # train_log.txt and test_times.csv have numeric rows, which look like frame numbers
            entries = [entry for entry in entries if not _NUMERIC_ROW_PATTERN.fullmatch(entry)]
        matches = {entry: _match_entry(entry, images_by_name) for entry in entries}
        # 7-Scenes lists sequences that are separate downloads.
        unmatched = [entry for entry in entries if not (matches[entry] or _SEVEN_SCENES_PATTERN.fullmatch(entry))]
        if unmatched and not any(matches.values()):
            if not is_certain or path.name.lower().startswith("eval"):  # such a file usually holds scores
                continue
            raise DataError(
                f"{path} is read as the list of {split} frames, but none of its entries names an image or a directory "
                f"of the recording: {format_truncated_list(unmatched, 3)}. Correct the entries, or rename the file."
            )
        if unmatched:
            line_count = format_count(len(unmatched), "line")
            log.warning(f"{path} has {line_count} with no image: {format_truncated_list(unmatched, 3)}.")
        has_training_list |= split == "train" and bool(entries) and (is_certain or len(split_lists) > 1)
        for image in (image for images in matches.values() for image in images):
            splits[image] = max(split, splits.get(image) or split, key=SPLITS.index)
    captures = [capture._replace(split=splits[capture.image]) for capture in captures]
    return [capture for capture in captures if capture.split or not has_training_list]


def _read_split_lists(root: Path) -> Iterator[tuple[Path, Split, list[str], bool]]:
    """Yield each list's path, split and normalized entries, and whether its name shows that it lists frames."""
    with translate_read_errors(root, "a directory"):
        paths = sorted(root.iterdir())
        directories = [path for path in paths if path.name.lower() in _LIST_DIRECTORIES and path.is_dir()]
        paths += [path for directory in directories for path in sorted(directory.rglob("*"))]
    paths += sorted(root.glob("sparse/*/test.txt"))  # 3D Gaussian Splatting's location
    for path in paths:
        name, suffix = path.stem.lower(), path.suffix.lower()
        if name.startswith(".") or suffix not in _LIST_SUFFIXES or not path.is_file():
            continue
        split = parse_split_name(re.sub("^(?:split|list|rgb)[-_]", "", name), exact=True)
        is_table = bool(re.search("split|train.test", name))
        is_certain = (bool(split) or (is_table and suffix == ".json")) and suffix not in (".yaml", ".yml")
        split = split or parse_split_name(path.stem)
        if not (split or is_table or path.name == "transforms.json") or _RESULT_NAME_PATTERN.search(name):
            continue
        try:
            with translate_read_errors(path, "a list of frames", csv.Error):
                lists = _parse_lists(path.read_text("utf-8-sig"), suffix, split)
        except DataError:
            if is_certain:
                raise
            continue
        for key, lines in lists.items():
            if (list_split := parse_split_name(key)) and isinstance(lines, list):
                entries = [normalize("NFC", str(line).strip().lower().replace("\\", "/")) for line in lines]
                yield path, list_split, [entry for entry in entries if entry and not entry.startswith("#")], is_certain


def _parse_lists(text: str, suffix: str, split: Split | None) -> dict[str, Any]:
    """Return the entries in `text` by split name. `suffix` and `split` are those of the file's name."""
    if suffix in (".json", ".yaml", ".yml"):
        content = json.loads(text) if suffix == ".json" else parse_document(text)
        if not isinstance(content, dict):
            return {split or "": content}
        if split and isinstance(frames := content.get("frames"), list):  # NeRF's transforms_test.json
            return {split: [frame.get("file_path", "") if isinstance(frame, dict) else frame for frame in frames]}
        return content
    if split:
        return {split: text.splitlines()}
    lists = defaultdict(list)
    for row in csv.reader(text.splitlines()):  # a table with a column of split names
        if name := next((cell for cell in row if parse_split_name(cell.strip(), exact=True)), None):
            lists[name].append(",".join(cell for cell in row if cell != name))
    return lists


def _list_image_names(image: str) -> set[str]:
    """Return the entries that denote `image`: its id, its id without ".color", its number or a parent directory."""
    frame_id = normalize("NFC", image.lower().rpartition(".")[0])
    short_id = re.sub("[._-](?:colou?r|rgb)$", "", frame_id)
    components = frame_id.split("/")
    directories = ["/".join(components[:stop]) for stop in range(1, len(components))]
    names = {tail for path in (frame_id, short_id, *directories) for tail in list_path_suffixes(path)}
    names -= set(IMAGE_DIRECTORIES)  # these occur as column headers
    if number := re.fullmatch("[^0-9]*([0-9]+)", short_id.rpartition("/")[2]):
        names |= {number[1], number[1].lstrip("0") or "0"}
    return names


def _match_entry(entry: str, images_by_name: dict[str, list[str]]) -> list[str]:
    """Return the images that `entry` denotes. It may have further columns, such as a timestamp or a depth path."""
    if match := _SEVEN_SCENES_PATTERN.fullmatch(entry):
        return images_by_name.get(f"seq-{int(match[1]):02d}") or images_by_name.get(entry, [])
    columns = [column.strip("\"'") for column in re.split(r"[\s,;]+", entry)]
    image_columns = [column for column in columns if _IMAGE_SUFFIX_PATTERN.search(column)]
    for text in (entry, *(image_columns or columns[:1])):
        name, *tails = list_path_suffixes(_IMAGE_SUFFIX_PATTERN.sub("", text).rstrip("/"))
        if name in images_by_name:
            return images_by_name[name]
        for tail in tails:  # a path that starts above the root must contain the whole relative path
            images = images_by_name.get(tail, [])
            if images := [image for image in images if normalize("NFC", image.lower()).startswith(tail)]:
                return images
    return []
