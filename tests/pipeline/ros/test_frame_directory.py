"""Staging and committing a bag's unpacked frames."""

import errno
import os
from compression import zstd
from pathlib import Path

import pytest

import thirdeye
from thirdeye.common.errors import DataError, DiskFullError, OutputError, ThirdEyeError
from thirdeye.pipeline.recordings.bag import find_bags
from thirdeye.pipeline.recordings.frame_directory import commit_frames_on_success

from .bag_files import (
    read_captures,
    read_frame_numbers,
    write_numbered_bag,
)


def extract_bag(root, **options):
    return thirdeye.extract("recording", root, preset="classical", size=(32, 32), workers=1, **options)


@pytest.mark.parametrize(("path", "storage"), [("a.bag", ""), ("a", "SQLITE3"), ("a", "MCAP")])
def test_truncated_bag_leaves_the_frames_unchanged(read_files, path, storage):
    write_numbered_bag(path, [0, 1, 2], storage=storage)
    with commit_frames_on_success(Path("frames"), read_captures(path).root):
        (bag_file,) = find_bags(Path(path))
    original_files, original_names = read_files("frames"), sorted(os.listdir())
    os.truncate(bag_file, bag_file.stat().st_size // 2)
    with pytest.raises(DataError, match=f"{bag_file.name}.*truncated"):
        read_captures(path)
    assert original_files and read_files("frames") == original_files and sorted(os.listdir()) == original_names


def test_frames_are_replaced_only_by_a_successful_extraction(read_files):
    write_numbered_bag("walk.bag", [0, 1, 2])
    write_numbered_bag("day2/walk.bag", [50, 51], first_index=50)
    extract_bag("walk.bag")
    original_files = read_files("store")
    with pytest.raises(ThirdEyeError, match=r"walk\.zarr"):
        extract_bag("day2/walk.bag")
    assert read_files("store") == original_files
    extract_bag("walk.bag", max_frames=2)
    assert len(os.listdir("store/walk.frames/rgb")) == 2 and sorted(os.listdir("store")) == ["walk.frames", "walk.zarr"]


def test_dry_run_writes_nothing(cli):
    write_numbered_bag("a.bag", [0, 1, 2])
    assert "3 frames" in cli("extract --dataset recording --preset classical --dry-run --root a.bag").output
    assert os.listdir() == ["a.bag"]


def test_foreign_files_are_not_replaced(read_files):
    write_numbered_bag("a.bag", [0])
    Path("frames").mkdir()
    Path("frames/notes.txt").write_text("notes")
    with pytest.raises(OutputError, match=r"notes\.txt"):
        read_captures("a.bag")
    assert list(read_files("frames")) == ["notes.txt"]


def test_deleted_frame_is_unpacked_again():
    write_numbered_bag("a.bag", [0, 1])
    captures = read_captures("a.bag")
    (captures.root / captures.frames[0].image).unlink()
    assert read_frame_numbers(read_captures("a.bag")) == [0, 1]


def test_rerun_removes_the_files_of_a_killed_process():
    write_numbered_bag("a.bag", [0, 1])
    for path in "partial/frames/rgb", "previous/rgb", "0123456789abcdef/rgb":
        Path("store/.a.frames.staging", path).mkdir(parents=True)
    Path("store/.a.frames.lock").touch()
    extract_bag("a.bag")
    assert sorted(os.listdir("store")) == ["a.frames", "a.zarr"]


@pytest.mark.parametrize("failing_function", ["os.fsync", "shutil.copyfileobj"])
def test_full_disk_is_not_attributed_to_the_bag(monkeypatch, failing_function):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_numbered_bag("a", [0])
    Path("a.mcap.zstd").write_bytes(zstd.compress(Path("a/a.mcap").read_bytes()))
    monkeypatch.setattr(failing_function, raise_disk_full)
    with pytest.raises(DiskFullError, match="frames"):
        read_captures("a.mcap.zstd")
    assert sorted(os.listdir()) == ["a", "a.mcap.zstd"]
