"""One input of `predict`, with what its directory states about it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash

from ...common.atomic_io import hash_file
from ...common.geometry.calibration import Calibration
from ...common.hashing import compute_digest
from ...pipeline.recordings.capture import Captures
from .sparse_depth_files import SparseMap

type SourceKind = Literal["photo", "video", "camera", "bag", "sequence"]

BAG_HASH_BYTES = 2**20  # hashed at each end of a bag's file. The end holds the index of its messages


class Source(NamedTuple):
    """A photo, or a stream of frames.

    Attributes:
        path: The file, the directory of a bag or a sequence, or the index of a camera.
        name: The relative path that the outputs are named after.
        kind: How it is read. A "sequence" is the photos of a directory, in order.
        bag_files: The storage files of a bag.
        image_topic: The image topic of a bag, once it is open.
        photos: The photos of a sequence.
        timestamps: Their times in seconds, if these are known.
        recording: The recording that a photo belongs to, if any.
        calibration: The camera of a photo, if its directory states it.
        sparse_maps: The sparse depth of a photo, or of each frame of a video.
    """

    path: Path
    name: Path
    kind: SourceKind
    bag_files: tuple[Path, ...] = ()
    image_topic: str | None = None
    photos: tuple[Source, ...] = ()
    timestamps: Sequence[float] = ()
    recording: Captures | None = None
    calibration: Calibration | None = None
    sparse_maps: tuple[SparseMap, ...] = ()

    @property
    def is_stream(self) -> bool:
        """Whether the outputs are those of a video."""
        return self.kind != "photo"

    def compute_hash(self) -> str:
        """Return a digest of the content, or raise OSError. A camera has none."""
        if self.kind == "bag":
            return compute_digest(*map(_hash_both_ends, self.bag_files))
        if self.kind == "sequence":
            return compute_digest(*(hash_file(photo.path) for photo in self.photos if photo.path.is_file()))
        return "" if self.kind == "camera" else hash_file(self.path)


def _hash_both_ends(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(BAG_HASH_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - BAG_HASH_BYTES, 0))
        return xxhash.xxh3_64_hexdigest(head + file.read())


def parse_camera_index(path: Path) -> int | None:
    """Return the camera index if `path` is a number such as 0 and no such file exists, else None."""
    return int(str(path)) if re.fullmatch("[0-9]{1,3}", str(path)) and not os.path.lexists(path) else None
