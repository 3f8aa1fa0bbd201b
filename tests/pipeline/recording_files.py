"""Writers and readers of small recordings, for the tests of the directory layouts."""

from pathlib import Path

import numpy as np
from PIL import Image

from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.registry import read_dataset

CAMERA_MATRIX = "50 0 30\n0 52 25\n0 0 1\n"


def write_file(path, content, size=(48, 64), exif_code=1, **save_options):
    """Write text, an array, or a constant image. A constant above 255 is 16-bit depth."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(path).write_text(content, "utf-8", newline="")
        return
    pixels = content if np.ndim(content) else np.full(size, content, "u2" if content > 255 else "u1")
    exif = Image.Exif()
    exif[0x0112] = exif_code
    Image.fromarray(pixels).save(path, **save_options, **({"exif": exif} if exif_code > 1 else {}))


def write_frames(indices, image="rec/rgb/{:03d}.png", depth="rec/depth/{:03d}.png"):
    """Write frames whose gray level is their index, and whose depth code is 1000 plus their index."""
    for index in indices:
        write_file(image.format(index), index, (6, 8))
        write_file(depth.format(index), 1000 + index, (6, 8))


def open_recording(root="rec", **options):
    dataset, frames = read_dataset("recording", DatasetOptions(root=root, **options))
    assert dataset.counts.selected == len(frames)
    return dataset, frames


def read_values(root="rec", **options):
    """Return each frame's gray level, depth and intrinsics."""
    dataset, frames = open_recording(root, **options)
    return [
        (
            dataset.read_image(frame).max(),
            dataset.read_ground_truth(frame, "depth").max(),
            dataset.read_geometry(frame).intrinsics,
        )
        for frame in frames
    ]


def read_splits(root="rec", **options):
    """Return the gray levels of each split's frames."""
    dataset, frames = open_recording(root, **options)
    splits = {}
    for frame in frames:
        splits.setdefault(frame.split, []).append(int(dataset.read_image(frame).max()))
    return splits


def write_colmap_model(directory, image_names, camera_size="64 48"):
    """Write a model whose cameras stand at z = -1, with points at depth 2 in pixel (24, 42) and 5 in (14, 32)."""
    image_ids = range(1, len(image_names) + 1)
    rows = (f"{index} 1 0 0 0 0 0 1 1 {name}\n42.5 24.5 1 32.5 14.5 2\n" for index, name in enumerate(image_names, 1))
    tracks = [" ".join(f"{image_id} {point_index}" for image_id in image_ids) for point_index in (0, 1)]
    write_file(f"{directory}/cameras.txt", f"1 PINHOLE {camera_size} 50 50 32.5 24.5\n")
    write_file(f"{directory}/images.txt", "".join(rows))
    write_file(f"{directory}/points3D.txt", f"1 0.4 0 1 0 0 0 0.5 {tracks[0]}\n2 0 -1 4 0 0 0 0.5 {tracks[1]}\n")
