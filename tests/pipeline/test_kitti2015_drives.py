"""KITTI 2015, split by drive."""

from pathlib import Path

from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.kitti2015_drives import Kitti2015Drives


def test_scenes_take_the_eigen_split_of_their_drive():
    (directory := Path("training/image_2")).mkdir(parents=True)
    for scene in range(200):
        (directory / f"{scene:06d}_10.png").touch()
    dataset = Kitti2015Drives(DatasetOptions(root=Path()))
    splits = {int(frame.id[-9:-3]): frame.split for frame in dataset.list_frames()}
    # Scenes 0, 2, 7 and 13 are of no known drive, and of the drives 0005, 0009 and 0011.
    assert [splits.get(scene) for scene in (0, 2, 7, 13)] == [None, "val", "test", "train"]
    assert dataset.info.published == {"train": 76, "val": 16, "test": 50}
    assert (dataset.counts.selected, dataset.counts.excluded) == (142, {"of an unknown drive": 58})
