"""KITTI's depth prediction benchmark."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from thirdeye.fusion.evaluation.metrics import compute_kitti_metrics
from thirdeye.pipeline.cache.cache import Cache
from thirdeye.pipeline.calibration.kitti_benchmark import read_benchmark_intrinsics

ROOT = Path("data/kitti-benchmark")
VAL_DIRECTORY, TEST_DIRECTORY = (
    ROOT / "depth_selection/val_selection_cropped",
    ROOT / "depth_selection/test_depth_prediction_anonymous",
)
VAL_STEMS = [f"2011_09_26_drive_0002_sync_image_{number:010d}_image_0{camera}" for number, camera in ((5, 2), (8, 3))]
EXTRACT = "extract --dataset kitti-benchmark --preset none"


def write_benchmark_frame(directory, name, rgb, matrix, codes=None):
    for subdirectory in "image", "intrinsics", *(() if codes is None else ["groundtruth_depth"]):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    Image.fromarray(rgb).save(directory / f"image/{name}.png")
    (directory / f"intrinsics/{name}.txt").write_text(" ".join(map(str, matrix)) + " \r\n")
    if codes is not None:
        Image.fromarray(codes).save(
            directory / f"groundtruth_depth/{name.replace('_sync_image', '_sync_groundtruth_depth')}.png"
        )


@pytest.fixture
def benchmark_files():
    """Each validation frame has two points: 10 m in the top corner, and 100 m."""
    codes = np.zeros((352, 1216), np.uint16)
    codes[0, 0], codes[200, 600] = 10 * 256, 100 * 256
    for index, (directory, name) in enumerate(
        [(VAL_DIRECTORY, VAL_STEMS[0]), (VAL_DIRECTORY, VAL_STEMS[1]), (TEST_DIRECTORY, "0000000000")]
    ):
        matrix = 700 + index, 0, 596.5, 0, 700 + index, 149.5, 0, 0, 1
        write_benchmark_frame(
            directory,
            name,
            np.full((352, 1216, 3), 50 * index, np.uint8),
            matrix,
            codes if directory == VAL_DIRECTORY else None,
        )


def test_split_files_train_on_the_scans_of_completion_frames(cli, benchmark_files):
    directory = VAL_DIRECTORY.with_name("test_depth_completion_anonymous")
    write_benchmark_frame(
        directory, "0000000000", np.zeros((352, 1216, 3), np.uint8), (700, 0, 600, 0, 700, 150, 0, 0, 1)
    )
    (directory / "velodyne_raw").mkdir()
    Image.fromarray(np.full((352, 1216), 7 * 256, np.uint16)).save(directory / "velodyne_raw/0000000000.png")
    for split, entry in ("train", f"{directory.name}/image/0000000000"), ("val", VAL_STEMS[0]), ("test", VAL_STEMS[1]):
        Path(f"{split}.txt").write_text(f"{entry}.png")
    result = cli.json(EXTRACT, "--size 32x112 --split-file train.txt --split-file val.txt --split-file test.txt")
    assert result["splits"] == {"train": 1, "val": 1, "test": 1} and result["depth_ranges"]["train"] == [7, 7]
    assert [sorted(row.truths) for row in Cache.open(result["cache"]).list_frames()] == [
        ["lidar"],
        ["depth"],
        ["depth"],
    ]


def test_metrics_match_known_values():
    metrics = compute_kitti_metrics(np.array([12.0, 40]), np.array([10.0, 50]))
    expected = {"sq_error_rel": 4, "abs_error_rel": 20, "irmse": np.sqrt((16.6667**2 + 5**2) / 2), "abs_rel": 0.2}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_validation_frames_are_scored_without_crop_or_cap(cli, benchmark_files):
    assert cli.json(EXTRACT)["splits"] == {"val": 2, "test": 1}
    rows = Cache.open("store/kitti-benchmark.zarr").list_frames()
    assert [row.intrinsics for row in rows] == [(700 + index, 700 + index, 596.5, 149.5) for index in range(3)]
    for name, metres in ("near", 10.0), ("far", 100.0):
        for row in rows[:2]:
            (path := Path(name, f"{row.id}.npy")).parent.mkdir(parents=True, exist_ok=True)
            np.save(path, np.full((352, 1216), metres, np.float32))
    options = "--cache store/kitti-benchmark.zarr"
    assert "Give --split val" in cli.fails("eval --predictions far", options)
    result = cli.json("eval --predictions far --split val", options)
    assert (result["protocol"], result["frames"], result["split_frames"]) == ("kitti-benchmark", 2, 1000)
    assert (result["abs_rel"], result["silog"]) == pytest.approx((4.5, 50 * np.log(10)))
    assert (result["sq_error_rel"], result["abs_error_rel"], result["irmse"]) == pytest.approx((4050, 450, 90 / 2**0.5))
    result = cli.json("compare far near --split val", options)
    assert result["metrics"] == ["silog", "sq_error_rel", "abs_error_rel", "irmse"]
    assert result["rows"][1]["abs_rel_change"] == pytest.approx(0.45 - 4.5)


@pytest.mark.parametrize(
    ("root", "splits"),
    [(VAL_DIRECTORY.parent, {"val": 2, "test": 1}), (VAL_DIRECTORY, {"val": 2}), (TEST_DIRECTORY, {"test": 1})],
)
def test_root_may_be_any_archive_directory(cli, benchmark_files, root, splits):
    assert cli.json(EXTRACT, "--size 32x112 --root", root)["splits"] == splits


def test_intrinsics_are_found_from_the_image_path(benchmark_files, monkeypatch):
    assert read_benchmark_intrinsics(VAL_DIRECTORY / f"image/{VAL_STEMS[1]}.png") == (701, 701, 596.5, 149.5)
    assert read_benchmark_intrinsics(shutil.copytree(TEST_DIRECTORY, Path("photos")) / "image/0000000000.png") is None
    with monkeypatch.context() as patch:
        patch.chdir(TEST_DIRECTORY / "image")
        assert read_benchmark_intrinsics(Path("0000000000.png")) == (702, 702, 596.5, 149.5)


def test_missing_intrinsics_and_wrong_size_are_reported(cli, benchmark_files):
    (TEST_DIRECTORY / "intrinsics/0000000000.txt").unlink()
    Image.new("RGB", (1242, 375)).save(VAL_DIRECTORY / f"image/{VAL_STEMS[0]}.png")
    message = cli.fails(EXTRACT)
    assert "0000000000.txt is missing" in message and "is for 352x1216" in message


def test_training_drive_is_excluded_for_both_cameras(cli, benchmark_files, write_frame):
    codes, matrix = np.full((352, 1216), 2560, np.uint16), (700, 0, 596.5, 0, 700, 149.5, 0, 0, 1)
    write_benchmark_frame(
        VAL_DIRECTORY, VAL_STEMS[0].replace("0002", "0013"), np.full((352, 1216, 3), 200, np.uint8), matrix, codes
    )
    write_frame("photos", "a", 0, "train", (352, 1216))
    shutil.copy("photos/train/images/a.png", VAL_DIRECTORY / f"image/{VAL_STEMS[0]}.png")
    cli("extract --dataset folder --root photos --preset none --depth-scale 1000 --size 32x112")
    cli(EXTRACT, "--size 32x112")
    cli("train --cache store/photos.zarr --steps 1")
    result = cli.json("eval --cache store/kitti-benchmark.zarr --split val")
    assert result["frames"] == 1 and VAL_STEMS[1] in result["notes"][0]
