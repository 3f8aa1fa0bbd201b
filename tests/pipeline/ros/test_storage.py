"""Finding and opening a bag's files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from thirdeye.common.errors import DataError
from thirdeye.pipeline.recordings.bag import find_bags

from .bag_files import read_captures, read_frame_numbers, read_frames, write_numbered_bag


@pytest.mark.parametrize(("storage", "compression"), [("MCAP", "FILE"), ("SQLITE3", "FILE"), ("SQLITE3", "MESSAGE")])
def test_compressed_ros2_bag_is_read(storage, compression):
    write_numbered_bag("a", [0, 1, 2], storage=storage, compression=compression)
    for root in "a", "a/metadata.yaml", next(Path("a").glob("a.*")):
        assert read_frame_numbers(read_captures(root)) == [0, 1, 2]


@pytest.mark.parametrize(
    "names",
    [
        ("walk_9.bag", "walk_10.bag"),
        ("walk_2026-03-01-10-00-00_0.bag", "walk_2026-03-01-10-01-00_1.bag"),
        ("2026-03-01-10-00-00_0.BAG", "2026-03-01-10-01-00_1.BAG"),
        ("0_walk_2026_03_01-10_00_00.mcap", "1_walk_2026_03_01-10_01_00.mcap"),
    ],
)
def test_split_files_are_one_recording(names):
    Path("split").mkdir()
    for index, name in enumerate(names):
        path = f"{index}.bag" if name.lower().endswith(".bag") else str(index)
        write_numbered_bag(path, [2 * index, 2 * index + 1], first_index=2 * index)
        find_bags(Path(path))[0].rename(Path("split", name))
    assert read_frame_numbers(read_captures("split")) == [0, 1, 2, 3]


@pytest.mark.parametrize("suffix", ["", "_0"])
def test_separate_recordings_are_not_merged(suffix):
    for day in 1, 2:
        Path(f"walk_2026-03-0{day}-10-00-00{suffix}.bag").touch()
    with pytest.raises(DataError, match="several recordings"):
        find_bags(Path())


def test_metadata_lists_the_files_of_a_ros2_bag():
    write_numbered_bag("a", [0])
    Path("a/unrelated.mcap").touch()
    assert find_bags(Path("a")) == [Path("a/a.mcap")]
    Path("a/a.mcap").unlink()
    with pytest.raises(DataError, match=r"missing: a\.mcap"):
        find_bags(Path("a"))


def test_real_bags_are_read_or_rejected_with_their_cause(samples):
    shutil.copytree(samples / "recordings", "r", ignore=shutil.ignore_patterns("*.jpg", "*.png"))
    with pytest.raises(DataError, match=r"0\.102 s apart"):
        read_captures("r/ros1-realsense")
    ((rgb, depth, geometry),) = read_frames("r/ros1-realsense", max_offset=0.11)
    assert rgb.shape == (480, 640, 3) and geometry.calibrated and 0.3 < np.median(depth[depth > 0]) < 5
    with pytest.raises(DataError, match="several recordings"):
        read_captures("r/ros1-spot")
    with pytest.raises(DataError, match="no topic of depth images"):
        read_captures("r/ros2-sqlite3", labels="sensor")
