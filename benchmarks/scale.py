"""Time and peak memory of the commands on a small and a large dataset of small frames.

python benchmarks/scale.py [FRAMES]...    an image directory of 2,000 and of 20,000 frames
python benchmarks/scale.py eigen          2,000 frames of KITTI's Eigen split, and then all of it
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import eigen
from processes import measure_command

EXTRACT_DIRECTORY_COMMAND = "extract --dataset folder --root frames --preset classical --depth-scale 1000"
EXTRACT_KITTI_COMMAND = "extract --dataset kitti --root kitti --preset classical --size 32x96"


def write_frames(root: Path, frame_count: int) -> None:
    """Write a `folder` dataset of `frame_count` random frames to `root`."""
    generator = np.random.default_rng(0)
    for kind, high, shape, dtype in ("images", 256, (32, 48, 3), np.uint8), ("depth", 9000, (32, 48), np.uint16):
        (root / kind).mkdir(parents=True)
        for index in range(frame_count):
            Image.fromarray(generator.integers(1, high, shape, dtype)).save(root / kind / f"{index}.png")


def measure_pipeline(size_label: str, extract_command: str, cache: str, directory: str) -> dict:
    """In `directory`, measure `extract_command` twice, then verify and train on `cache`. Return the first result.

    `size_label` is the dataset's label in the printed rows.
    """
    extraction = measure_command(size_label, "extract", f"{extract_command} --cache {cache}", directory)
    measure_command(size_label, "extract, nothing to do", f"{extract_command} --cache {cache}", directory)
    measure_command(size_label, "cache verify", f"cache verify {cache}", directory)
    measure_command(size_label, "train, 20 steps", f"train --cache {cache} --steps 20", directory)
    return extraction


def benchmark_eigen_split() -> None:
    """Measure a subset of the Eigen split and then all of it, and check that every test frame is scored."""
    with tempfile.TemporaryDirectory() as directory:
        eigen.write_kitti_tree(Path(directory, "kitti"))
        for size_label, limit_option, name in ("2,000 frames", "--limit 2000", "subset"), ("all frames", "", "full"):
            extraction = measure_pipeline(
                size_label, f"{EXTRACT_KITTI_COMMAND} {limit_option}", f"store/{name}.zarr", directory
            )
            scores = measure_command(size_label, "eval", f"eval --run runs/{name}", directory)["protocols"]
            scored_counts = {score["protocol"]: score["frames"] for score in scores}
            print(f"{size_label:>14}  cached {extraction['splits']}, scored {scored_counts}", flush=True)
    if scored_counts != {"eigen-652": 652, "eigen-652-kb": 652, "eigen-697": 697}:
        sys.exit(f"Expected 652, 652 and 697 scored test frames, got {scored_counts}.")


def benchmark_image_directory(frame_count: int) -> None:
    """Measure the commands on a generated dataset of `frame_count` frames."""
    with tempfile.TemporaryDirectory() as directory:
        write_frames(Path(directory, "frames"), frame_count)
        measure_pipeline(f"{frame_count:,} frames", EXTRACT_DIRECTORY_COMMAND, "store/frames.zarr", directory)


if sys.argv[1:] == ["eigen"]:
    benchmark_eigen_split()
else:
    for frame_count in map(int, sys.argv[1:] or [2000, 20_000]):
        benchmark_image_directory(frame_count)
