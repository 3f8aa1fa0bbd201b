"""KITTI raw under the Eigen split."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import thirdeye
from thirdeye.common.errors import DataError
from thirdeye.pipeline.cache.cache import Cache
from thirdeye.pipeline.datasets import lidar
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.kitti import EIGEN_SPLIT
from thirdeye.pipeline.datasets.registry import read_dataset

# KITTI's calibration of 2011-09-26.
CAMERA_CALIBRATION = """calib_time: 09-Jan-2012 13:57:47
R_rect_00: 0.9999239 0.00983776 -0.007445048 -0.009869795 0.9999421 -0.004278459 0.007402527 0.004351614 0.9999631
P_rect_02: 721.5377 0 609.5593 44.85728 0 721.5377 172.854 0.2163791 0 0 1 0.002745884
"""
LIDAR_CALIBRATION = """\
R: 0.007533745 -0.9999714 -0.000616602 0.01480249 0.0007280733 -0.9998902 0.9998621 0.00752379 0.01480755
T: -0.004069766 -0.07631618 -0.2717806
"""
POINTS = np.array([[10, 0, 0, 0], [20, 3, -1.5, 0], [-5, 0, 0, 0]], "<f4")
TRAIN_DRIVE, TEST_DRIVE, OTHER_DATE_DRIVE = (
    "2011_09_26_drive_0001_sync",
    "2011_09_26_drive_0013_sync",
    "2011_09_28_drive_0002_sync",
)
VAL_DRIVE = "2011_09_26_drive_0005_sync"
EXTRACT = "extract --dataset kitti --preset classical --size 32x96"


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_kitti_frame(drive, number, size=(375, 1242), scan=True, annotated=None, suffix=".png"):
    date_directory, name = Path("data/kitti", drive[:10]), f"{number:010d}"
    save_image(date_directory / drive / f"image_02/data/{name}{suffix}", np.full((*size, 3), number, np.uint8))
    (date_directory / lidar.CAMERA_CALIBRATION_FILE).write_text(CAMERA_CALIBRATION)
    (date_directory / lidar.LIDAR_CALIBRATION_FILE).write_text(LIDAR_CALIBRATION)
    if scan:
        (date_directory / drive / "velodyne_points/data").mkdir(parents=True, exist_ok=True)
        POINTS.tofile(date_directory / drive / f"velodyne_points/data/{name}.bin")
    if annotated is not None:
        path = Path("data/kitti", annotated, drive, f"proj_depth/groundtruth/image_02/{name}.png")
        save_image(path, np.full(size, 12 * 256, np.uint16))
    return f"{drive[:10]}/{drive}/image_02/data/{name}"


def write_prediction(frame_id, depth):
    Path("predictions", frame_id).parent.mkdir(parents=True, exist_ok=True)
    np.save(f"predictions/{frame_id}.npy", depth.astype(np.float32))


def test_eigen_splits_are_disjoint_and_have_the_published_sizes():
    assert sum(map(len, EIGEN_SPLIT["test"].values())) == 697
    assert sum(EIGEN_SPLIT["train"].values()) + sum(EIGEN_SPLIT["val"].values()) == 23158
    assert len({*EIGEN_SPLIT["train"], *EIGEN_SPLIT["val"], *EIGEN_SPLIT["test"]}) == 33 + 28


@pytest.mark.parametrize("transform_text", [str, lambda text: "\ufeff\r\n" + text.replace("\n", " \r\n\r\n")])
def test_projection_matches_known_points(transform_text):
    Path(lidar.CAMERA_CALIBRATION_FILE).write_bytes(transform_text(CAMERA_CALIBRATION).encode())
    Path(lidar.LIDAR_CALIBRATION_FILE).write_bytes(transform_text(LIDAR_CALIBRATION).encode())
    occluded = [[20.27, 0.0634, -0.0294]]  # behind the first point, in the same pixel
    arguments = np.vstack([occluded, POINTS[:, :3], occluded]), lidar.read_lidar_projection(Path()), (375, 1242)
    depth, legacy = lidar.project_scan(*arguments), lidar.project_scan(*arguments, legacy=True)
    assert depth[[175, 234], [614, 503]] == pytest.approx([9.7301, 19.7142], abs=1e-3)
    assert legacy[[174, 233], [613, 502]].tolist() == [10, 20]


@pytest.mark.parametrize("layout", ["data_depth_annotated/train", "val", "data_depth_annotated", "", "2011_09_26"])
def test_annotated_depth_layout_does_not_affect_the_split(layout):
    write_kitti_frame(TRAIN_DRIVE, 7, annotated=layout)
    write_kitti_frame(TEST_DRIVE, 10, annotated=layout, suffix=".JPG")
    write_kitti_frame(TEST_DRIVE, 11, annotated=layout)  # in a test drive, but not one of the 697
    _, frames = read_dataset("kitti", DatasetOptions(root="data/kitti"))
    assert [(frame.split, frame.position, sorted(frame.ground_truths)) for frame in frames] == [
        ("train", 7, ["annotated", "lidar"]),
        ("test", 10, ["annotated", "lidar", "lidar_x"]),
    ]


def test_training_prefers_annotated_depth_to_lidar(cli):
    write_kitti_frame(TRAIN_DRIVE, 5, annotated="train")
    write_kitti_frame(TRAIN_DRIVE, 6)
    write_kitti_frame(TRAIN_DRIVE, 7, scan=False)
    result = cli("extract --dataset kitti --preset classical")
    assert "3 of 20,803 train" in result.stderr
    annotated, scanned, unlabeled = thirdeye.CueDataset("store/kitti.zarr")
    assert (annotated["depth"] == 12).all()
    assert scanned["depth"][0, 175 - 23, 614 - 13] == pytest.approx(9.7301, abs=1 / 256)
    assert scanned["intrinsics"].tolist() == pytest.approx([721.5377, 721.5377, 609.5593 - 13, 172.854 - 23])
    assert not unlabeled["valid"].any()


def test_only_unused_scans_are_skipped(cli):
    """A training frame with annotated depth needs no scan. A validation frame does, and a cached scan is kept."""
    first_id, second_id = (
        write_kitti_frame(TRAIN_DRIVE, 5, annotated="train"),
        write_kitti_frame(TRAIN_DRIVE, 6, annotated="train"),
    )
    write_kitti_frame(VAL_DRIVE, 5, annotated="train")
    write_kitti_frame(TEST_DRIVE, 10, annotated="val")
    Path(f"data/kitti/{second_id}.bin".replace("image_02", "velodyne_points")).write_bytes(b"bad")

    def extract_scan_flags(*options):
        assert not cli.json(EXTRACT, *options)["missing"]
        return ["lidar" in row.truths for row in Cache.open("store/kitti.zarr").rows]

    assert extract_scan_flags() == [False, False, True, True]
    for split in "train", "val":
        Path(f"{split}.txt").write_text(second_id if split == "train" else first_id)
    assert extract_scan_flags("--split-file train.txt --split-file val.txt")[:2] == [True, False]
    Path("train.txt").write_text(f"{first_id}\n{second_id}")
    Path("val.txt").write_text(write_kitti_frame(VAL_DRIVE, 5))
    assert extract_scan_flags()[:2] == [True, False]
    write_prediction(write_kitti_frame(VAL_DRIVE, 5), np.full((375, 1242), 12.0))
    assert (
        cli.json("eval --predictions predictions --cache store/kitti.zarr --split val --protocol kitti-lidar")["frames"]
        == 1
    )


def test_annotated_depth_codes_round_trip(cli):
    write_kitti_frame(TEST_DRIVE, 10, annotated="val")
    (path,) = Path("data/kitti/val").rglob("*.png")
    save_image(path, codes := np.resize(np.arange(2**16, dtype=np.uint16), (375, 1242)))
    cli(EXTRACT)
    cache = Cache.open("store/kitti.zarr")
    np.testing.assert_equal(
        cache.read_ground_truth("annotated", cache.rows[0])[0], np.where(codes < 65535, codes / 256, 0)
    )


def test_protocols_crop_each_frame_at_its_own_size(cli):
    first_id, second_id = (
        write_kitti_frame(TEST_DRIVE, 10, annotated="val"),
        write_kitti_frame(OTHER_DATE_DRIVE, 6, (370, 1224), annotated="train"),
    )
    cli(EXTRACT)
    prediction = np.full((375, 1242), 12.0)
    prediction[153:166] = 24
    write_prediction(first_id, prediction)
    write_prediction(second_id, np.full((370, 1224), 12.0))
    result = cli.json("eval --predictions predictions --cache store/kitti.zarr")
    scores = {entry["protocol"]: entry for entry in result["protocols"]}
    assert list(scores) == ["eigen-652", "eigen-652-kb", "eigen-697"]
    assert (result["protocol"], result["frames"], result["split_frames"]) == ("eigen-652", 2, 652)
    assert result["abs_rel"] == pytest.approx(13 / 218 / 2)
    assert scores["eigen-652-kb"]["abs_rel"] == 0
    assert scores["eigen-697"]["abs_rel"] == pytest.approx((2 / 10 + 8 / 20) / 2)


def test_missing_ground_truth_error_names_the_download(cli):
    write_prediction(write_kitti_frame(TEST_DRIVE, 10), np.ones((375, 1242)))
    cli(EXTRACT)
    assert "data_depth_annotated.zip" in cli.fails(
        "eval --predictions predictions --cache store/kitti.zarr --protocol eigen-652"
    )
    assert "eigen-697, 1 of 697 frames" in cli("eval --predictions predictions --cache store/kitti.zarr").stdout


def test_missing_root_error_names_the_download():
    with pytest.raises(DataError, match=r"raw_data\.php"):
        read_dataset("kitti", DatasetOptions(root="data/kitti"))


def test_invalid_calibration_entry_raises():
    write_kitti_frame(TRAIN_DRIVE, 5, size=(4, 4))
    Path("data/kitti/2011_09_26", lidar.LIDAR_CALIBRATION_FILE).write_text("R: 1 2 3")
    with pytest.raises(DataError, match=r"calib_velo_to_cam\.txt has no entry 'R' of 9 numbers"):
        read_dataset("kitti", DatasetOptions(root="data/kitti"))


def test_missing_calibration_fails_before_extraction(cli):
    write_kitti_frame(TRAIN_DRIVE, 5, size=(4, 4))
    Path("data/kitti/2011_09_26", lidar.CAMERA_CALIBRATION_FILE).unlink()
    assert "calib_cam_to_cam.txt is missing" in cli.fails(EXTRACT)
    assert not Path("store").exists()


@pytest.mark.parametrize("size_entry", ["", "S_rect_02: 1.242000e+03 3.750000e+02\n"])
@pytest.mark.parametrize("size", [(192, 640), (352, 1216)])
def test_resized_or_cropped_image_is_rejected(cli, size, size_entry):
    write_kitti_frame(TEST_DRIVE, 10, size)
    Path("data/kitti/2011_09_26", lidar.CAMERA_CALIBRATION_FILE).write_text(CAMERA_CALIBRATION + size_entry)
    assert "is for 375x1242 (S_rect_02)" in cli.fails(EXTRACT)


def test_real_scans_agree_with_annotated_depth(samples):
    dataset, frames = read_dataset("kitti", DatasetOptions(root=samples / "kitti"))
    complete_frames = [frame for frame in frames if {"annotated", "lidar"} <= frame.ground_truths.keys()]
    assert len(complete_frames) == 2
    for frame in complete_frames:
        annotated, scanned = dataset.read_ground_truth(frame, "annotated"), dataset.read_ground_truth(frame, "lidar")
        valid_mask = (annotated > 0) & (scanned > 0)
        assert np.median(np.abs(scanned[valid_mask] / annotated[valid_mask] - 1)) < 0.01


def test_extract_train_and_eval_run_on_real_frames(cli, samples):
    assert cli.json(EXTRACT, "--root", samples / "kitti")["splits"] == {"train": 7, "test": 4}
    assert "no validation frames" in cli("train --cache store/kitti.zarr --steps 3").stderr
    assert "eigen-697, 4 of 697 frames" in cli("eval").stdout


def test_frames_outside_the_eigen_split_are_counted():
    for drive in TRAIN_DRIVE, "2011_09_26_drive_9999_sync":
        write_kitti_frame(drive, 0, size=(4, 4))
    counts = read_dataset("kitti", DatasetOptions(root="data/kitti"))[0].counts
    assert (counts.listed, counts.paired, counts.excluded) == (2, 1, {"not in the Eigen split": 1})
