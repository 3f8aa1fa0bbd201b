"""NYU Depth v2 in its three layouts."""

import csv
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.nyu import VALIDATION_INDICES, VALIDATION_ROOMS
from thirdeye.pipeline.datasets.registry import read_dataset
from thirdeye.pipeline.extraction.splits import assign_splits


@pytest.fixture
def mat_file():
    """22 frames in MATLAB's axis order, of which 0, 2 and 21 are in the split."""
    Path("data/nyu").mkdir(parents=True)
    with h5py.File("data/nyu/nyu_depth_v2_labeled.mat", "w") as file:
        file.create_dataset("images", (22, 3, 640, 480), "u1", chunks=(1, 3, 640, 480))[0, 2, 600, 10] = 255
        file.create_dataset("depths", (22, 640, 480), "f4", fillvalue=9)
        raw_depth = file.create_dataset("rawDepths", (22, 640, 480), "f4", fillvalue=2, chunks=(1, 640, 480))
        raw_depth[0, :41], raw_depth[0, 300, 200], raw_depth[0, 301, 200] = (
            5,
            0,
            10,
        )  # outside the crop; a hole; at the cap
    savemat("data/nyu/splits.mat", {"trainNdxs": np.array([[3], [22]], "u2"), "testNdxs": np.array([[1]], "u2")})


def test_mat_file_is_transposed_and_its_splits_are_one_based(mat_file):
    dataset, frames = read_dataset("nyu", DatasetOptions(root="data/nyu"))
    assert [(frame.id, frame.split) for frame in frames] == [
        ("00000", "test"),
        ("00002", "train"),
        ("00021", "val"),
    ]
    assert (dataset.counts.listed, dataset.counts.excluded) == (22, {"not in splits.mat": 19})
    assert dataset.read_image(frames[0])[10, 600].tolist() == [0, 0, 255]
    assert dataset.read_ground_truth(frames[0], "depth")[200, 299:302].tolist() == [2, 0, 10]


def test_scores_use_eigen_crop_and_depth_cap(cli, mat_file):
    cli("extract --dataset nyu --preset classical --size 48x64")
    Path("p").mkdir()
    np.save("p/00000.npy", np.full((480, 640), 2.2, np.float32))
    result = cli.json("eval --predictions p --cache store/nyu.zarr")
    assert (result["protocol"], result["split_frames"], result["abs_rel"]) == ("nyu-eigen", 654, pytest.approx(0.1))
    assert f",{426 * 560 - 2}," in Path(result["report"]).with_name("scores.csv").read_text()


def test_mat_file_requires_splits_file(cli, mat_file):
    Path("data/nyu/splits.mat").unlink()
    assert "splits.mat" in cli.fails("extract --dataset nyu --preset classical")


def test_bts_directories_have_millimetres_and_sequences():
    for directory, number in (
        ("official_splits/train/office", 21),
        ("official_splits/test/office", 0),
        ("sync/hall_01a", 45),
    ):
        Path(directory).mkdir(parents=True)
        Image.new("RGB", (640, 480)).save(f"{directory}/rgb_{number:05d}.jpg")
        Image.fromarray(np.full((480, 640), 2500, np.uint16)).save(f"{directory}/sync_depth_{number:05d}.png")
    dataset, frames = read_dataset("nyu", DatasetOptions(root="."))
    assert [(frame.split, frame.sequence) for frame in frames] == [("val", ""), ("test", ""), ("train", "hall_01a")]
    assert frames[2].id == "sync/hall_01a/rgb_00045"
    assert (dataset.read_ground_truth(frames[2], "depth") == 2.5).all()


def test_real_splits_have_the_expected_sizes(samples):
    _, frames = read_dataset("nyu", DatasetOptions(root=samples / "nyu"))
    splits = Counter(frame.split for frame in frames)
    assert (splits["train"], splits["val"]) == (716, 79)


@pytest.mark.parametrize("has_labeled_frames", [False, True])
def test_training_and_validation_rooms_are_disjoint(has_labeled_frames):
    directories = [f"sync/bedroom_{room_index:04d}{visit}" for room_index in range(40) for visit in ("", "a", "b")]
    for directory in directories + ["official_splits/train/office"] * has_labeled_frames:
        Path(directory).mkdir(parents=True)
        Path(directory, "rgb_00000.jpg").touch()
    frames = [frame for frame in read_dataset("nyu", DatasetOptions(root="."))[1] if frame.sequence]
    splits = assign_splits(frames, {})
    rooms = {split: {frame_id[13:17] for frame_id in splits if splits[frame_id] == split} for split in ("train", "val")}
    assert len(rooms["val"]) == 4 - has_labeled_frames and not rooms["train"] & rooms["val"]


def test_validation_rooms_match_validation_indices(samples):
    rows = csv.DictReader((samples / "nyu/frames.csv").read_text().splitlines())
    assert {row["scene"] for row in rows if int(row["index0"]) in VALIDATION_INDICES} == VALIDATION_ROOMS


def test_fast_depth_files_have_metres_and_the_official_split():
    for name in "train/office_0001/00006", "val/official/00001":
        Path("nyudepthv2", name).parent.mkdir(parents=True)
        with h5py.File(f"nyudepthv2/{name}.h5", "w") as file:
            file.create_dataset("rgb", (3, 480, 640), "u1")[2, 10, 600] = 255
            file.create_dataset("depth", (480, 640), "f4", fillvalue=2.5)
    dataset, frames = read_dataset("nyu", DatasetOptions(root="."))
    assert [(frame.split, frame.sequence) for frame in frames] == [(None, "office_0001"), ("test", "")]
    assert dataset.read_image(frames[1])[10, 600].tolist() == [0, 0, 255]
    assert dataset.read_ground_truth(frames[1], "depth")[0, 0] == 2.5
