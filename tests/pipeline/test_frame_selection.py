"""Frame counts, and frames that are no longer selected."""

import errno
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rosbags.rosbag1 import Writer
from rosbags.typesys import Stores, get_typestore

import thirdeye
from thirdeye.common.errors import DataError
from thirdeye.fusion.reports import text
from thirdeye.pipeline.cache import Cache, maintenance
from thirdeye.pipeline.datasets.base import Dataset
from thirdeye.pipeline.extraction.dataset_loading import detect_dataset

CACHE = "store/walk.zarr"


def write_recording(indices):
    for index in indices:
        rgb = np.random.default_rng(index).integers(0, 256, (32, 32, 3), np.uint8)
        for directory, pixels in ("rgb", rgb), ("depth", np.full((32, 32), 2000, np.uint16)):
            Path("walk", directory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"walk/{directory}/{index:04d}.png")


def write_bag(path):
    """Write 24 images. /a/depth is 2 m at the even ones, and /b/depth is 3 m at the odd ones."""
    typestore = get_typestore(Stores.ROS1_NOETIC)
    types, image_type = typestore.types, "sensor_msgs/msg/Image"
    with Writer(path) as writer:
        topics = "/color", "/a/depth", "/b/depth"
        connections = [writer.add_connection(topic, image_type, typestore=typestore) for topic in topics]
        for second in range(1, 25):
            header = types["std_msgs/msg/Header"](0, types["builtin_interfaces/msg/Time"](second, 0), "camera")
            rgb = np.random.default_rng(second).integers(0, 256, (32, 32, 3), np.uint8)
            depth = np.full((32, 32), 2000 + 1000 * (second % 2), "<u2")
            for index, encoding, pixels in (0, "rgb8", rgb), (1 + second % 2, "16UC1", depth):
                message = types[image_type](header, 32, 32, encoding, 0, pixels[0].nbytes, pixels.view("u1").ravel())
                writer.write(connections[index], second * 10**9, typestore.serialize_ros1(message, image_type))


def extract_recording(cache=CACHE, **options):
    result = thirdeye.extract("recording", "walk", cache, preset="none", size=(32, 32), **options)
    assert result.counts.selected + result.counts.retained == result.frames
    return result


def read_splits(cache=CACHE):
    return {row.id: row.split for row in Cache.open(cache).list_frames()}


def test_grown_recording_has_the_splits_of_a_new_cache():
    write_recording(range(30))
    extract_recording(max_frames=20)
    previous_ids = read_splits().keys()
    write_recording(range(30, 60))
    result = extract_recording()
    extract_recording("new.zarr", max_frames=20)
    assert read_splits() == read_splits("new.zarr")
    assert result.missing == [] and set(result.dropped) == previous_ids - read_splits().keys() != set()


def test_lower_max_frames_hides_frames_from_every_reader_until_they_return(cli):
    write_recording(range(25))
    extract_recording(specialists={"edges": "classical"})
    full_splits = read_splits()
    result = extract_recording(max_frames=12, specialists={"edges": "classical"})
    frame_ids = set(read_splits())
    assert len(frame_ids) == result.frames <= 12 and result.counts.subsampled == 13
    assert set(thirdeye.CueDataset(CACHE, None).ids) == set(thirdeye.open_cache(CACHE)["id"].values) == frame_ids
    assert maintenance.summarize_cache(Cache.open(CACHE)).status == {"dropped": len(result.dropped)}
    assert maintenance.verify_cache(CACHE).frames == result.frames
    assert "has no frame" in cli.fails("cache show", CACHE, result.dropped[0])
    cli("cache prune", CACHE)
    result = extract_recording(max_frames=25, specialists={"edges": "classical"})
    assert read_splits() == full_splits and result.estimate.frames == 0


@pytest.mark.parametrize("directories", [["rgb"], ["depth"], ["rgb", "depth"]])
def test_frame_missing_on_disk_keeps_its_split(directories):
    write_recording(range(25))
    extract_recording()
    for directory in directories:
        Path(f"walk/{directory}/0010.png").unlink()
    result = extract_recording()
    assert (result.missing, result.counts.retained, read_splits()["rgb/0010"]) == (["rgb/0010"], 1, "train")


def test_corrected_depth_topic_leaves_no_frame_of_the_previous_one():
    write_bag("walk.bag")
    for depth_topic, expected_depth in ("/a/depth", 2), ("/b/depth", 3):
        result = thirdeye.extract("recording", "walk.bag", preset="none", size=(32, 32), depth_topic=depth_topic)
        assert (result.counts.listed, result.counts.selected, result.missing) == (24, result.frames, [])
        np.testing.assert_allclose(thirdeye.open_cache(CACHE)["depth"]["value"], expected_depth)


def test_rejected_extraction_leaves_no_staged_frames():
    write_bag("walk.bag")
    with pytest.raises(thirdeye.ThirdEyeError, match="unknown-preset"):
        thirdeye.extract("recording", "walk.bag", preset="unknown-preset", depth_topic="/a/depth")
    assert not Path("store").exists()


def test_unselected_scenes_leave_their_split():
    options = {"preset": "none", "size": (32, 32), "scenes": 1}
    thirdeye.extract("scenes", kinds=["room"], **options)
    result = thirdeye.extract("scenes", kinds=["ring"], dry_run=True, **options)
    assert (result.frames, len(result.dropped), result.missing) == (3, 3, [])


@pytest.mark.parametrize(("max_frames", "expected_count"), [(None, 240), (24, 24)])
def test_split_files_keep_frames_in_gaps_and_beyond_the_default_maximum(max_frames, expected_count):
    write_recording(range(250))
    for split, indices in ("train", range(220)), ("test", range(230, 250)):
        Path(f"{split}.txt").write_text("\n".join(f"rgb/{index:04d}.png" for index in indices))
    result = extract_recording(split_files=["train.txt", "test.txt"], max_frames=max_frames, dry_run=True)
    assert (result.frames, result.splits["test"]) == (expected_count, expected_count // 12)
    assert (result.counts.listed, result.counts.excluded) == (250, {"not in a split file": 10})


@pytest.mark.parametrize("dry_run", [False, True])
def test_counts_include_split_files_limit_and_unreadable_files(photos, dry_run):
    Path("photos/train/images/00.png").write_bytes(b"")
    Path("photos/train/depth/01.png").unlink()
    Path("train.txt").write_text("\n".join(f"{index:02d}.png" for index in range(9)))
    options = {"preset": "none", "depth_scale": 1000, "split_files": ["train.txt"], "limit": 6, "skip_bad": True}
    result = thirdeye.extract("folder", photos, dry_run=dry_run, **options)
    excluded = {"not in a split file": 31, "unreadable": 1}
    assert asdict(result.counts) == {"listed": 40, "paired": 39, "subsampled": 3, "excluded": excluded, "retained": 0}
    assert result.frames == 5
    output = "\n".join(text.format_extraction_result(result))
    assert "40 listed, 39 paired" in output and "31 excluded: not in a split file" in output


def test_depth_unit_is_reported_with_its_origin(cli):
    write_recording(range(3))
    command = "extract --dataset recording --root walk --preset none --dry-run"
    unit = cli.json(command)["depth_unit"]
    assert (unit["units_per_metre"], unit["is_layout_default"]) == (1000, True)
    assert f"1000 per metre ({unit['origin']})" in cli(command).stdout
    assert "500 per metre (the depth_scale option)" in cli(command, "--depth-scale 500").stdout


def test_rejected_extraction_creates_no_directory():
    write_recording(range(3))
    for path in Path("walk/rgb").iterdir():
        path.write_bytes(b"")
    with pytest.raises(DataError, match="No image"):
        thirdeye.extract("recording", "walk", preset="none")
    assert not Path("store").exists()


def test_full_disk_is_not_attributed_to_a_frame(photos, monkeypatch):
    def raise_disk_full_error(*_):
        raise DataError("Cannot read the image") from OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Dataset, "read_image", raise_disk_full_error)
    with pytest.raises(thirdeye.DiskFullError, match="disk or quota is full"):
        thirdeye.extract("folder", photos, preset="none", depth_scale=1000, skip_bad=True)
    assert len(Cache.open("store/photos.zarr").list_frames()) == 40


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("train/images/0.png test/images/1.png", "folder"),
        ("TRAIN/Images/0.png TEST/Images/1.png", "folder"),
        ("images/training/0.png images/val/1.png images/testing/2.png", "folder"),
        ("rgb/train/0.png rgb/test/1.png", "recording"),
        ("frame-0.color.png test/frame-1.color.png", "recording"),
        ("rgb/0.png test/images/1.png", "recording"),
        ("images/0.png images/test/1.png", "recording"),
        ("images/test_day1/0.png images/test_day2/1.png", "recording"),
        ("images/train/0.png images/test/1.png images/hall/2.png", "recording"),
        ("images/train/0.png images/test/1.png sparse/0/points3D.bin", "recording"),
        ("images/train/0.png images/test/1.png rgb.txt depth.txt", "recording"),
        ("train/images/0.png test/images/1.png camera.yaml", "recording"),
    ],
)
def test_only_split_directories_without_metadata_are_detected_as_folder(paths, expected):
    for path in map(Path("root").joinpath, paths.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert detect_dataset(Path("root")) == expected
