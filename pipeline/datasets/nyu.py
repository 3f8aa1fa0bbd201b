"""NYU Depth v2: the labeled .mat file, BTS's directories, and FastDepth's .h5 files."""

import re
import string
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import translate_errors
from ...common.geometry.images import Intrinsics, Size
from ..media.depth import read_16bit_depth
from ..media.files import get_stem, list_files, remove_suffix, translate_read_errors
from .base import Dataset, DatasetInfo, Frame, FrameGeometry, Source, Split

LABELED_FILE, SPLITS_FILE = "nyu_depth_v2_labeled.mat", "splits.mat"
IMAGE_SIZE = (480, 640)
# The color camera, to which depth is registered.
INTRINSICS = Intrinsics(518.857901, 519.469611, 325.582449, 253.736166)
# Zero-based indices of 79 labeled training frames, from 25 rooms that no other frame shows.
VALIDATION_INDICES = frozenset({
    21, 22, 23, 24, 72, 73, 74, 150, 218, 275, 276, 277, 320, 321, 322, 323, 376, 377, 378, 425, 426, 427, 428, 489,
    490, 491, 492, 493, 494, 495, 543, 544, 545, 546, 547, 613, 614, 615, 658, 659, 704, 787, 788, 789, 790, 791, 792,
    793, 875, 876, 877, 878, 928, 929, 930, 962, 963, 1012, 1013, 1014, 1015, 1016, 1058, 1059, 1060, 1114, 1115, 1186,
    1187, 1188, 1240, 1241, 1242, 1315, 1360, 1361, 1362, 1414, 1415,
})  # fmt: skip
VALIDATION_ROOMS = frozenset({
    "basement_0001", "bathroom_0013", "bathroom_0035", "bedroom_0017", "bedroom_0021", "bedroom_0031", "bedroom_0045",
    "bedroom_0062", "bedroom_0078", "bedroom_0098", "bedroom_0125", "classroom_0022", "dining_room_0008",
    "dining_room_0028", "dining_room_0037", "home_office_0007", "kitchen_0028", "kitchen_0048", "living_room_0005",
    "living_room_0039", "living_room_0067", "office_0011", "office_0021", "playroom_0004", "study_room_0005",
})  # fmt: skip


class _FrameSources(NamedTuple):
    frame_id: str
    number: int
    image: Source
    ground_truths: dict[str, Source]


def _get_labeled_split(index: int, is_test: bool) -> Split:
    return "test" if is_test else "val" if index in VALIDATION_INDICES else "train"


def _is_h5(image: Source) -> bool:
    return image.files[0].lower().endswith(".h5")


class Nyu(Dataset):
    """Reads the labeled frames and any video frames, and holds out whole rooms for validation."""

    info = DatasetInfo(name="nyu", max_depth=10, depth_dtype="uint16", depth_step=1e-3, published={"test": 654})
    default_size = (288, 384)
    download_hint = (
        f"From https://cs.nyu.edu/~fergus/datasets/nyu_depth_v2.html download {LABELED_FILE} and the train/test "
        f"{SPLITS_FILE}, and put both there. BTS's directories, official_splits/ and sync/, and FastDepth's .h5 files "
        "are read too."
    )

    def list_frames(self) -> list[Frame]:
        labeled_frames = []
        for split_name in "train", "test":
            sources = sorted(self._iterate_bts_sources(f"official_splits/{split_name}"), key=lambda item: item.number)
            labeled_frames += [
                Frame(frame_id, _get_labeled_split(number, split_name == "test"), image, ground_truths, position=number)
                for frame_id, number, image, ground_truths in sources
            ]
        excluded: dict[str, int] = {}
        # BTS's exporter writes its directories beside the .mat file. Both hold the same frames.
        if not labeled_frames and (self.root / LABELED_FILE).exists():
            labeled_frames, excluded = self._list_mat_frames()
        frames = labeled_frames + list(self._iterate_video_frames(has_labeled_frames=bool(labeled_frames)))
        self.record_counts(frames, excluded)
        return frames

    def _iterate_video_frames(self, has_labeled_frames: bool) -> Iterator[Frame]:
        """Yield the frames of BTS's sync/ and of FastDepth's files."""
        sources = [*self._iterate_bts_sources("sync"), *self._iterate_fast_depth_sources()]
        for frame_id, number, image, ground_truths in sources:
            sequence = frame_id.split("/")[-2 if _is_h5(image) else 1]
            if sequence == "official":
                yield Frame(frame_id, "test", image, ground_truths, position=number)
                continue
            room_name = sequence.rstrip(string.ascii_lowercase)  # kitchen_0028a and kitchen_0028b are one room
            split: Split | None = None
            if has_labeled_frames:  # both sets must hold out the same rooms, or validation would leak into training
                split = "val" if room_name in VALIDATION_ROOMS else "train"
            yield Frame(frame_id, split, image, ground_truths, sequence=sequence, position=number, location=room_name)

    def _iterate_bts_sources(self, directory: str) -> Iterator[_FrameSources]:
        """Yield each rgb_N image below `directory`, with its sync_depth_N if that exists."""
        paths = {remove_suffix(path): path for path in list_files(self.root, directory, (".jpg", ".jpeg", ".png"))}
        for frame_id, path in paths.items():
            if match := re.fullmatch(r"rgb_([0-9]+)", get_stem(path)):
                depth_path = paths.get(f"{frame_id.rpartition('/')[0]}/sync_depth_{match[1]}")
                ground_truths = {"depth": Source((depth_path,))} if depth_path else {}
                yield _FrameSources(frame_id, int(match[1]), Source((path,)), ground_truths)

    def _iterate_fast_depth_sources(self) -> Iterator[_FrameSources]:
        """Yield one frame per .h5 file in train/SCENE/ and in val/official/, which holds the 654 test frames."""
        for directory in "train", "val/official", "nyudepthv2/train", "nyudepthv2/val/official":
            for path in list_files(self.root, directory, (".h5",)):
                number = int(get_stem(path)) if get_stem(path).isdecimal() else 0
                yield _FrameSources(remove_suffix(path), number, Source((path,)), {"depth": Source((path,))})

    def _read_h5_array(self, frame: Frame, name: str) -> np.ndarray:
        import h5py

        path = self.root / frame.image.files[0]
        with translate_read_errors(path, "a frame of FastDepth"), h5py.File(path) as file:
            return np.asarray(file[name])

    def _list_mat_frames(self) -> tuple[list[Frame], dict[str, int]]:
        """Return the frames of the .mat file, and the number of excluded frames by reason."""
        import h5py
        from scipy.io import loadmat

        splits_path, mat_path = self.root / SPLITS_FILE, self.root / LABELED_FILE
        # SciPy raises many exception types for a corrupt file.
        with translate_errors(f"Cannot read the split from {splits_path}", self.download_hint, Exception):
            split_lists = loadmat(splits_path)
            train_indices, test_indices = (
                {int(number) - 1 for number in split_lists[key].ravel()} for key in ("trainNdxs", "testNdxs")
            )
        failure = f"Cannot read {mat_path}"
        with translate_errors(failure, self.download_hint, (OSError, KeyError)), h5py.File(mat_path) as file:
            stored_count = min(len(file["images"]), len(file["rawDepths"]))
        listed_indices = sorted(train_indices | test_indices)
        frames = []
        for index in listed_indices:
            if index < stored_count:
                source, split = Source((LABELED_FILE,), str(index)), _get_labeled_split(index, index in test_indices)
                frames.append(Frame(f"{index:05d}", split, source, {"depth": source}, position=index))
        return frames, {
            f"not in {SPLITS_FILE}": stored_count - len(frames),
            f"not in {LABELED_FILE}": len(listed_indices) - len(frames),
        }

    @contextmanager
    def _open_mat_file(self) -> Iterator[Any]:
        import h5py

        path = self.root / LABELED_FILE
        with translate_read_errors(path, "NYU's labeled set"), h5py.File(path) as file:
            yield file

    def _read_mat_array(self, frame: Frame, name: str) -> np.ndarray:
        with self._open_mat_file() as file:
            return np.ascontiguousarray(file[name][frame.position].T)  # MATLAB stores the axes in reverse order

    def read_image_size(self, frame: Frame) -> Size:
        if _is_h5(frame.image):
            return self._read_h5_array(frame, "depth").shape[:2]
        if LABELED_FILE not in frame.image.files:
            return super().read_image_size(frame)
        with self._open_mat_file() as file:
            return file["images"].shape[::-1][:2]

    def read_geometry(self, frame: Frame) -> FrameGeometry:
        return FrameGeometry(
            self.require_calibrated_size(frame, IMAGE_SIZE), INTRINSICS, (0, 0, *IMAGE_SIZE), IMAGE_SIZE
        )

    def read_image(self, frame: Frame) -> np.ndarray:
        if _is_h5(frame.image):
            return self._read_h5_array(frame, "rgb").transpose(1, 2, 0)
        return self._read_mat_array(frame, "images") if LABELED_FILE in frame.image.files else super().read_image(frame)

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        if _is_h5(frame.image):
            return self._read_h5_array(frame, "depth").astype(np.float32)
        (path,) = frame.ground_truths[name].files
        if path == LABELED_FILE:  # published scores use the measured depth with its holes, not the inpainted "depths"
            return self._read_mat_array(frame, "rawDepths")
        return read_16bit_depth(self.root / path, 1000)
