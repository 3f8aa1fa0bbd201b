"""Split files, and overlap between splits."""

import json
import shutil
from pathlib import Path

FAST_OPTIONS = "--preset classical --size 32x48"


def test_split_files_select_frames_and_reject_overlap(cli, cache, photos):
    Path("my train.txt").write_text(
        "/00.png /00.png 518.8\r\n\r\nimages/01.PNG None 7\r\n35\r\n99.png\r\n", "utf-8-sig"
    )
    Path("list.txt").write_text("35.png\n02.png\n")
    command = "extract --dataset folder --root photos --split-file"
    assert "does not identify its split" in cli.fails(command, "list.txt")
    result = cli(command, "test=list.txt --split-file", Path("my train.txt"), "--json")
    assert json.loads(result.stdout)["splits"] == {"train": 2, "test": 2} and "1 frame (99)" in result.stderr
    assert "test/images/35" in cli.fails("train --cache", cache)

    Path("list.txt").write_text("02.png\n")
    result = cli.json("extract --dataset folder --root photos")
    assert result["splits"] == {"train": 3, "test": 1} and not any(result["computed"].values())
    cli("train --steps 1 --cache", cache)
    assert "your own list" in cli("eval").stdout
    Path("list.txt").write_text("nothing.png\n")
    assert "none of the frames that" in cli.fails("extract --dataset folder --root photos")


def test_duplicate_image_in_train_and_test_is_rejected(cli, cache, photos):
    shutil.copy(photos / "test/images/35.png", photos / "train/images/00.png")
    cli("extract --dataset folder --root photos")
    assert "train/images/00 (train" in cli.fails("train --cache", cache)


def test_published_kitti_split_files_are_read(cli, samples):
    (right,) = (samples / "kitti").rglob("image_03/data/*")
    drive, test = "2011_09_26/2011_09_26_drive_0001_sync", min((samples / "kitti").rglob("*0013_sync/image_02/data/*"))
    Path("train_files.txt").write_text(f"{drive} {int(right.stem)} l\n{drive} {right.stem} r\n")
    Path("eigen_test_files_with_gt.txt").write_text(f"{test.relative_to(samples / 'kitti')} None 721.5377\n")
    lists = "--split-file train_files.txt --split-file eigen_test_files_with_gt.txt"
    assert cli.json("extract --dataset kitti --root", samples / "kitti", FAST_OPTIONS, lists)["splits"] == {
        "train": 2,
        "test": 1,
    }
    cli("train --cache store/kitti.zarr --steps 1")
    assert "eigen-697, 1 of 697" in cli("eval").stdout


def test_published_nyu_split_file_is_read(cli, samples):
    image = min((samples / "nyu/official_splits/test").rglob("rgb_*"))
    Path("nyu_test.txt").write_text(f"{image.parent.name}/{image.name} depth.png 518.8579\n")
    assert (
        cli.json("extract --dataset nyu --split-file nyu_test.txt --root", samples / "nyu", FAST_OPTIONS)["frames"] == 1
    )
