"""Temporal splits, and the splits that a recording or a split file states."""

import json
from itertools import pairwise

import pytest

from thirdeye.common.errors import DataError
from thirdeye.pipeline.datasets.temporal_splits import assign_temporal_splits, subsample_captures
from thirdeye.pipeline.recordings.capture import Capture

from .recording_files import open_recording, read_splits, write_colmap_model, write_file, write_frames


@pytest.mark.parametrize("frame_count", [10, 11, 13, 25, 50, 200])
def test_gaps_separate_the_splits(frame_count):
    splits = assign_temporal_splits([None] * frame_count)
    assert set(splits) == {"train", "val", "test", None} and splits[-1] == "test"
    assert all(current == following or None in (current, following) for current, following in pairwise(splits))


@pytest.mark.parametrize(
    ("image", "depth"),
    [
        ("rgb/SPLIT/{}.png", "depth/SPLIT/{}.png"),
        ("rgb/SPLIT/{}.png", "depth/{}.png"),
        ("SPLIT/rgb/{}.png", "SPLIT/depth/{}.png"),
        ("SPLIT/frame-{}.color.png", "SPLIT/frame-{}.depth.png"),
        ("SPLIT/kitchen/rgb/{}.png", "SPLIT/kitchen/depth/{}.png"),
        ("rgb/SPLIT_{}.png", "depth/SPLIT_{}.png"),
        ("SPLIT_kitchen/seq/frame-{}.color.png", "SPLIT_kitchen/seq/frame-{}.depth.png"),
    ],
)
@pytest.mark.parametrize(
    "names", [("train", "val", "test"), ("Training", "validation", "Test_Set"), ("a", "val", "test")]
)
def test_split_directories_are_honoured(image, depth, names):
    expected = {"train": list(range(12)), "val": [12, 13], "test": [14, 15, 16]}
    for name, indices in zip(names, expected.values(), strict=True):
        write_frames(indices, *(f"rec/{path}".replace("SPLIT", name) for path in (image, depth)))
    assert read_splits() == expected


def test_test_directory_beside_loose_frames_is_honoured():
    write_frames(range(20))
    write_frames([20, 21], "rec/rgb/test/{}.png", "rec/depth/test/{}.png")
    write_frames([22], "rec/test/rgb/{}.png", "rec/test/depth/{}.png")
    splits = read_splits()
    assert splits["test"] == [20, 21, 22] and splits["val"] == [0, 1, 18, 19]


def test_validation_directory_alone_leaves_a_temporal_test_split():
    write_frames(range(20))
    write_frames([20], "rec/rgb/val/{}.png", "rec/depth/val/{}.png")
    assert read_splits() == {"train": list(range(16)), "test": [17, 18, 19], "val": [20]}


def test_numbered_trials_are_not_a_test_split():
    for name, indices in ("test1", range(10)), ("test2", range(10, 20)):
        write_frames(indices, f"rec/{name}/frame-{{}}.color.png", f"rec/{name}/frame-{{}}.depth.png")
    assert read_splits()["test"] == [17, 18, 19]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test.txt", "\ufeff# held out\r\nrgb\\008.png\r\n\r\n./rgb/009.png\r\n"),
        ("TestSplit.txt", "008\n009"),
        ("splits/test_files.txt", "8\n9\n"),
        ("ImageSets/Main/test.txt", "8\n9\n"),
        ("test.csv", "rgb,depth\nrgb/008.png,depth/008.png\n/data/rec/rgb/009.png,/data/rec/depth/009.png"),
        ("test_list.txt", "0.8 rgb/008.png\n0.9 rgb/009.png\n"),
        ("splits.json", json.dumps({"test": ["008.png", "009.png"], "seed": 1})),
        ("kitchen_test.txt", "rgb/008.png\nrgb/009.png\n"),
        ("splits/test_files_with_gt.txt", "008\n009\n"),
        ("test_rgb.txt", "0.8 rgb/008.png\n0.9 rgb/009.png\n"),
        ("splits.yaml", "test: [008, 009]"),
        ("split.csv", "file,split\n008.png,test\n009.png,test\n"),
        ("transforms.json", json.dumps({"frames": [], "test_filenames": ["rgb/008.png", "rgb/009.png"]})),
        ("transforms_test.json", json.dumps({"frames": [{"file_path": "./rgb/008"}, {"file_path": "./rgb/009"}]})),
    ],
)
def test_test_list_is_honoured(name, text):
    write_frames(range(20))
    write_file(f"rec/{name}", text)
    assert read_splits()["test"] == [8, 9]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train_log.txt", "step loss\n1 0.5\n2 0.4\n"),
        ("test_scores.csv", "rgb/001.png,0.2\n"),
        ("train_blurry.txt", "rgb/001.png\n"),
        ("test_notes.txt", "Recorded in the kitchen."),
        ("train.yaml", "train: {epochs: 3}\nlayers: [1, 2]"),
        ("test_config.json", "{invalid"),
    ],
)
def test_other_files_with_a_split_name_are_ignored(name, text):
    write_frames(range(20))
    expected = read_splits()
    write_file(f"rec/{name}", text)
    assert read_splits() == expected


def test_camel_case_directory_states_a_split():
    write_frames(range(12))
    write_frames([12], "rec/rgb/kitchenTest/{}.png", "rec/depth/kitchenTest/{}.png")
    assert read_splits()["test"] == [12]


def test_one_file_named_test_is_not_a_test_split():
    write_frames(range(19))
    write_frames([19], "rec/rgb/test.png", "rec/depth/test.png")
    assert read_splits()["test"] == [17, 18, 19]


def test_training_list_excludes_unlisted_frames_and_yields_to_the_test_list():
    write_frames(range(8))
    for name, text in ("train", "0\n1\n2\n7"), ("val", "4"), ("test", "6\n7"):
        write_file(f"rec/{name}.txt", text)
    assert read_splits() == {"train": [0, 1, 2], "val": [4], "test": [6, 7]}


def test_list_that_matches_no_frame_raises():
    write_frames(range(3))
    write_file("rec/test.txt", "other/001.png\n")
    with pytest.raises(DataError, match=r"test\.txt.*other/001"):
        read_splits()


def test_colmap_test_directory_is_honoured():
    names = ["a.png", "test/b.png", "z.png"]
    for index, name in enumerate(names):
        write_file(f"rec/images/{name}", index)
    write_colmap_model("rec/sparse/0", names)
    assert read_splits() == {"train": [0, 2], "test": [1]}


def test_subsampling_keeps_an_interleaved_split():
    captures = [Capture(f"{index}.png", split="test" if index % 8 == 3 else None) for index in range(161)]
    sample = subsample_captures(captures, 41)
    assert len(sample) == 41 and sum(capture.split == "test" for capture in sample) == 5


def test_split_files_keep_frames_in_gaps_and_beyond_the_default_limit(monkeypatch):
    monkeypatch.setattr("thirdeye.pipeline.datasets.recording.MAX_FRAMES", 10)
    write_frames(range(32))
    expected = {"train": list(range(20)), "val": [20, 21], "test": list(range(22, 30))}
    for split, indices in expected.items():
        write_file(f"{split}.txt", "".join(f"rgb/{index:03d}.png\n" for index in indices))
    assert read_splits(split_files={split: f"{split}.txt" for split in expected}) == expected


@pytest.mark.parametrize(
    ("images", "depth"), [("rgb_test", "depth_test"), ("rgb_test", "depth"), ("TestRGB", "TestDepth")]
)
def test_split_directory_beside_the_images_is_read(images, depth):
    write_frames(range(4))
    write_frames([7, 8], f"rec/{images}/{{:03d}}.png", f"rec/{depth}/{{:03d}}.png")
    write_file(f"rec/{images}/001.png", 9, (6, 8))  # depth/001.png belongs to rgb/001.png
    assert read_splits() == {"train": [0, 1, 2, 3], "test": [7, 8]}
    assert open_recording()[0].counts.excluded == {"no depth map of the same name": 1}
