"""The `kitti` output format."""

import shutil
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image

import thirdeye
from thirdeye.common.atomic_io import hash_file, open_output
from thirdeye.fusion.prediction.inputs import list_sources
from thirdeye.fusion.prediction.submission import KittiSubmission
from thirdeye.pipeline.datasets.base import DatasetOptions

FRAME_NAMES = ["0000000000", "2011_09_26_drive_0002_sync_image_0000000005_image_02"]


@pytest.fixture
def benchmark_root():
    root = Path("val_selection_cropped")
    for directory in "image", "intrinsics", "groundtruth_depth":
        (root / directory).mkdir(parents=True)
    rgb = np.random.default_rng(0).integers(50, 256, (11, 38, 3), np.uint8)
    for name, focal in zip(FRAME_NAMES, (700, 1400), strict=True):
        Image.fromarray(rgb).resize((1216, 352)).save(root / f"image/{name}.png")
        Image.new("I;16", (1216, 352)).save(root / f"groundtruth_depth/{name}.png")
        (root / f"intrinsics/{name}.txt").write_text(f"{focal} 0 600 0 {focal} 150 0 0 1")
    return root


def read_archive(path="o/kitti.zip"):
    """Return the depth in metres of each member."""
    with ZipFile(path) as archive:
        assert len(set(archive.namelist())) == len(archive.namelist())
        return {name: np.asarray(Image.open(archive.open(name))) / 256 for name in archive.namelist()}


def read_constant_depths():
    return {name: depth.item() for name, depth in read_archive().items()}


def submit_depth(paths, depth, model_hash="model", before_commit=lambda: None):
    """Submit the constant `depth` for each of `paths`, which are created with unique content if they are missing."""
    sources = list(map(Path, paths))
    Path("o").mkdir(exist_ok=True)
    for source in sources:
        if not source.exists():
            source.parent.mkdir(exist_ok=True)
            source.write_text(str(source))
    submission = KittiSubmission(Path("o"), list_sources(sources, DatasetOptions()))
    with submission.open_archive(model_hash):
        for source in sources:
            submission.add_depth(source, hash_file(source), np.float32([[depth]]))
        before_commit()


def test_archive_uses_input_names_and_intrinsics(cli, trained_run, benchmark_root):
    results = cli.json("predict", benchmark_root, "--out o --format kitti --run", trained_run)["inputs"]
    assert [result["intrinsics"]["fx"] for result in results] == [700, 1400]
    depths, name = read_archive(), f"{FRAME_NAMES[1]}.png"
    assert list(depths) == [f"{frame_name}.png" for frame_name in FRAME_NAMES]
    with ZipFile("o/kitti.zip") as archive:
        assert Image.open(archive.open(name)).mode == "I;16"
    model = thirdeye.load(trained_run, intrinsics=(1400, 1400, 600, 150))
    expected = model(np.asarray(Image.open(benchmark_root / "image" / name)))
    assert np.abs(depths[name] - expected).max() < 0.0021


def test_incomplete_archive_is_not_written(cli, trained_run, benchmark_root):
    (benchmark_root / f"intrinsics/{FRAME_NAMES[0]}.txt").unlink()
    assert "1 image failed" in cli.fails("predict", benchmark_root, "--out o --format kitti --run", trained_run)
    assert not Path("o/kitti.zip").exists()


@pytest.mark.parametrize("paths", [["a/x.png", "b/x.jpg"], ["a.mp4"]])
def test_rejects_duplicate_stems_and_videos(paths):
    with pytest.raises(thirdeye.ConfigurationError, match=paths[-1]):
        KittiSubmission(Path("o"), list_sources(list(map(Path, paths)), DatasetOptions()))


def test_second_predict_keeps_first_results(cli, trained_run, write_frame):
    write_frame("a", "first", 0, depth=False), write_frame("b", "second", 1, depth=False)
    for directory in "ab":
        cli("predict", directory, "--out o --format kitti,npy --run", trained_run)
    depths = read_archive()
    assert list(depths) == ["first.png", "second.png"]
    for name, depth in depths.items():
        np.testing.assert_allclose(depth, np.load(Path("o/images", name).with_suffix(".npy")), atol=0.002)


def test_concurrent_submission_is_kept():
    submit_depth(["a.png"], 1, before_commit=lambda: submit_depth(["b.png"], 2))
    assert read_constant_depths() == {"a.png": 1, "b.png": 2}


def test_rerun_replaces_member_of_edited_or_moved_image():
    submit_depth(["old/a.png", "old/b.png"], 1)
    Path("old/a.png").write_text("edited")
    submit_depth(["old/a.png"], 2)
    shutil.move("old", "new")
    submit_depth(["new/b.png"], 3)
    assert read_constant_depths() == {"a.png": 2, "b.png": 3}


def test_rejects_another_image_of_same_name():
    submit_depth(["a/x.png"], 1)
    with pytest.raises(thirdeye.OutputError, match=r"b/x\.png"):
        submit_depth(["b/x.png"], 2, before_commit=lambda: pytest.fail("the conflict was not detected up front"))
    assert read_constant_depths() == {"x.png": 1}


def test_another_model_must_replace_all_members():
    submit_depth(["a.png", "b.png"], 1)
    with pytest.raises(thirdeye.OutputError, match=r"b\.png"):
        submit_depth(["a.png"], 2, "other model")
    assert read_constant_depths() == {"a.png": 1, "b.png": 1}
    submit_depth(["a.png", "b.png"], 2, "other model")
    assert read_constant_depths() == {"a.png": 2, "b.png": 2}


def test_archive_without_provenance_can_be_replaced_but_not_extended():
    with open_output(Path("o/kitti.zip")) as file, ZipFile(file, "w") as archive:
        archive.writestr("a.png", b"")
    with pytest.raises(thirdeye.OutputError, match=r"a\.png"):
        submit_depth(["b.png"], 1)
    submit_depth(["a.png"], 2)
    assert read_constant_depths() == {"a.png": 2}
