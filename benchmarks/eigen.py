"""A KITTI tree with the Eigen split's drives and frame numbers, made of links to a few small generated files."""

from pathlib import Path

import numpy as np
from PIL import Image

from thirdeye.pipeline.datasets import lidar
from thirdeye.pipeline.datasets.kitti import EIGEN_SPLIT

UNANNOTATED_FRAME_COUNT = 5  # frames at each end of a drive that have no annotated depth
# For each drive with a test frame among its last five, the index of that frame.
UNANNOTATED_TEST_FRAMES = {
    "2011_09_26_drive_0002": 72,
    "2011_09_26_drive_0013": 140,
    "2011_09_26_drive_0020": 84,
    "2011_09_26_drive_0036": 800,
    "2011_09_26_drive_0046": 120,
    "2011_09_26_drive_0048": 17,
    "2011_09_26_drive_0059": 372,
    "2011_09_29_drive_0071": 1054,
    "2011_09_30_drive_0016": 275,
}
IMAGE_SIZE = 48, 160
FOCAL_PIXELS = 93
DISTINCT_FRAME_COUNT = 64
CAMERA_CALIBRATION = f"""S_rect_02: {IMAGE_SIZE[1]} {IMAGE_SIZE[0]}
R_rect_00: 1 0 0 0 1 0 0 0 1
P_rect_02: {FOCAL_PIXELS} 0 80 0 0 {FOCAL_PIXELS} 22 0 0 0 1 0
"""
LIDAR_CALIBRATION = "R: 0 -1 0 0 0 -1 1 0 0\nT: 0 0 0\n"


def write_source_frames(directory: Path, seed: int) -> None:
    """Write distinct images, depth maps and scans to `directory`.

    Each split needs its own `seed`, or `eval` would exclude the test frames as duplicates of training frames.
    """
    generator = np.random.default_rng(seed)
    directory.mkdir(parents=True)
    for index in range(DISTINCT_FRAME_COUNT):
        coarse_field = Image.fromarray(generator.random((4, 8), np.float32))
        field = np.asarray(coarse_field.resize(IMAGE_SIZE[::-1], Image.BILINEAR))
        depth, rgb = 5 + 40 * field, 200 * field[..., None] + generator.integers(0, 50, (*IMAGE_SIZE, 3))
        Image.fromarray(rgb.astype(np.uint8)).save(directory / f"{index}-image.png")
        valid_mask = generator.random(IMAGE_SIZE) < 0.2
        Image.fromarray((256 * depth * valid_mask).astype(np.uint16)).save(directory / f"{index}-depth.png")
        (v, u), z = valid_mask.nonzero(), depth[valid_mask]
        scan = np.stack(
            [z, (80 - u) * z / FOCAL_PIXELS, (22 - v) * z / FOCAL_PIXELS, 0 * z], 1
        )  # forward, left, up, reflectance
        scan.astype("<f4").tofile(directory / f"{index}.bin")


def write_kitti_tree(root: Path) -> None:
    """Write every drive of the Eigen split under `root`, with its calibration and annotated depth."""
    for seed, (split, drives) in enumerate(EIGEN_SPLIT.items()):
        write_source_frames(source_directory := root / "originals" / split, seed)
        for name, split_entry in drives.items():  # frame numbers for a test drive, and otherwise a count
            # A test drive also holds frames that the split does not list.
            annotated_end = (
                UNANNOTATED_TEST_FRAMES.get(name, max(split_entry) + 1)
                if split == "test"
                else UNANNOTATED_FRAME_COUNT + split_entry
            )
            date_directory, drive = root / name[:10], f"{name}_sync"
            image_directory, scan_directory = (
                date_directory / drive / "image_02/data",
                date_directory / drive / "velodyne_points/data",
            )
            depth_directory = root / "data_depth_annotated/train" / drive / "proj_depth/groundtruth/image_02"
            for directory in image_directory, scan_directory, depth_directory:
                directory.mkdir(parents=True)
            (date_directory / lidar.CAMERA_CALIBRATION_FILE).write_text(CAMERA_CALIBRATION)
            (date_directory / lidar.LIDAR_CALIBRATION_FILE).write_text(LIDAR_CALIBRATION)
            for frame_number in range(annotated_end + UNANNOTATED_FRAME_COUNT):
                index, stem = frame_number % DISTINCT_FRAME_COUNT, f"{frame_number:010d}"
                (image_directory / f"{stem}.png").hardlink_to(source_directory / f"{index}-image.png")
                (scan_directory / f"{stem}.bin").hardlink_to(source_directory / f"{index}.bin")
                if UNANNOTATED_FRAME_COUNT <= frame_number < annotated_end:
                    (depth_directory / f"{stem}.png").hardlink_to(source_directory / f"{index}-depth.png")
