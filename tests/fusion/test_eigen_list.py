from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import thirdeye
from thirdeye.common.errors import ConfigurationError

DRIVE = "2011_09_26/2011_09_26_drive_0013_sync"  # Eigen's test list has frames 10 and 20, and not frame 11
CAMERA_CALIBRATION = "R_rect_00: 1 0 0 0 1 0 0 0 1\nP_rect_02: 720 0 620 0 0 720 180 0 0 0 1 0\n"
LIDAR_CALIBRATION = "R: 0 -1 0 0 0 -1 1 0 0\nT: 0 0 0\n"


def extract_test_frames(numbers, numbers_with_scans):
    root = Path("data/kitti")
    for directory in (
        root / DRIVE / "image_02/data",
        root / DRIVE / "velodyne_points/data",
        Path("p", DRIVE, "image_02/data"),
    ):
        directory.mkdir(parents=True)
    (root / "2011_09_26/calib_cam_to_cam.txt").write_text(CAMERA_CALIBRATION)
    (root / "2011_09_26/calib_velo_to_cam.txt").write_text(LIDAR_CALIBRATION)
    frame_ids = [f"{DRIVE}/image_02/data/{number:010d}" for number in numbers]
    for number, frame_id in zip(numbers, frame_ids, strict=True):
        Image.new("RGB", (1242, 375), number).save(root / f"{frame_id}.png")
        np.save(f"p/{frame_id}.npy", np.full((37, 124), 10, np.float32))
    for number in numbers_with_scans:
        np.array([10, 0, -1, 0], "<f4").tofile(root / DRIVE / f"velodyne_points/data/{number:010d}.bin")
    Path("test.txt").write_text("\n".join(frame_ids))
    return thirdeye.extract("kitti", preset="none", size=(32, 96), split_files=["test=test.txt"]).cache


def test_unlisted_frames_are_counted_separately(cli):
    cache = extract_test_frames([10, 11, 20], numbers_with_scans=[10, 11])
    result = cli("eval --predictions p --json --cache", cache)
    assert '"frames_not_listed": 1' in result.stdout and '"frames_without_truth": 1' in result.stdout
    assert f"not being on Eigen's test list: 1 frame ({DRIVE}/image_02/data/0000000011)" in result.stderr
    assert f"no valid ground truth: 1 frame ({DRIVE}/image_02/data/0000000020)" in result.stderr


def test_eigen_697_without_a_listed_frame_suggests_the_lidar_protocol():
    cache = extract_test_frames([11], numbers_with_scans=[11])
    with pytest.raises(ConfigurationError, match="kitti-lidar"):
        thirdeye.evaluate(cache=cache, predictions="p", protocol="eigen-697")
