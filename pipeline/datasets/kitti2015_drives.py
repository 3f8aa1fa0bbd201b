"""KITTI 2015 for training: each labelled pair takes the split that its raw drive has in the Eigen split."""

from dataclasses import replace

from ..media.files import get_stem
from .base import SPLITS, Frame, Split
from .kitti import EIGEN_SPLIT
from .kitti2015 import Kitti2015

# The first and last scene from each drive, according to the benchmark's development kit. It names no drive for 58.
SCENE_RANGES = {
    "2011_09_26": {
        5: (2, 3), 9: (7, 12), 11: (13, 17), 13: (18, 21), 14: (22, 33), 15: (34, 42), 17: (43, 46), 18: (47, 53),
        19: (54, 56), 22: (57, 59), 27: (60, 61), 28: (62, 69), 29: (70, 71), 32: (72, 81), 36: (83, 84),
        46: (85, 86), 51: (88, 98), 56: (105, 111), 57: (112, 117), 59: (118, 127), 70: (128, 129), 84: (130, 132),
        96: (141, 143), 101: (144, 148), 104: (149, 150),
    },
    "2011_09_28": {2: (155, 155)},
    "2011_09_29": {4: (157, 164), 71: (168, 169)},
    "2011_10_03": {47: (199, 199)},
}  # fmt: skip
SPLIT_BY_STEM: dict[str, Split] = {
    f"{scene:06d}_10": split
    for date, ranges in SCENE_RANGES.items()
    for drive, (first_scene, last_scene) in ranges.items()
    for split in SPLITS
    if f"{date}_drive_{drive:04d}" in EIGEN_SPLIT[split]
    for scene in range(first_scene, last_scene + 1)
}


class Kitti2015Drives(Kitti2015):
    """Reads the pairs of known drives. The others are excluded, since they could share a drive with any split."""

    info = Kitti2015.info.model_copy(
        update={
            "name": "kitti2015-drives",
            "published": {split: list(SPLIT_BY_STEM.values()).count(split) for split in SPLITS},
        }
    )

    def list_frames(self) -> list[Frame]:
        all_frames = super().list_frames()
        splits = (SPLIT_BY_STEM.get(get_stem(frame.image.files[0])) for frame in all_frames)
        frames = [replace(frame, split=split) for frame, split in zip(all_frames, splits, strict=True) if split]
        assert self.counts
        self.counts.exclude("of an unknown drive", len(all_frames) - len(frames))
        return frames
