"""The "folder" dataset."""

import shutil
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from PIL import Image

import thirdeye
from thirdeye.common.errors import ConfigurationError, DataError
from thirdeye.pipeline.cache import store
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.image_directory import ImageDirectory
from thirdeye.pipeline.datasets.registry import read_dataset
from thirdeye.pipeline.media.images import read_image, read_image_size

EXTRACT = "extract --dataset folder --root frames --preset classical"
EXTRACT_WITHOUT_CUES = "extract --dataset folder --root frames --preset none"


def open_directory(**options):
    return read_dataset("folder", DatasetOptions(root="frames", **options))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif", "jpg", "webp"])
def test_image_follows_exif_orientation(orientation, suffix):
    upright = np.kron(np.random.default_rng(0).integers(0, 255, (3, 4, 1)), np.ones((16, 16, 3))).astype(np.uint8)
    transposed = upright.transpose(1, 0, 2) if orientation > 4 else upright
    flips = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}[orientation]
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.flip(transposed, flips)).save(path := Path(f"a.{suffix}"), exif=exif, lossless=True)
    assert read_image_size(path) == (48, 64)
    assert np.abs(read_image(path).astype(int) - upright).max() <= 2


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGBA", "CMYK", "I;16"])
def test_color_modes_decode_to_the_same_gray(mode):
    gray = (
        Image.fromarray(np.full((4, 4), 102 * 257, np.uint16))
        if mode == "I;16"
        else Image.new("L", (4, 4), 102).convert(mode)
    )
    gray.save("a.tif")
    assert (read_image(Path("a.tif")) == 102).all()


def test_accents_hidden_files_and_symlink_cycles_are_tolerated(cli, write_frame):
    write_frame("frames", "caf\u00e9 1.2", 0)
    write_frame("frames", "walk/b", 1)
    write_frame("frames", "bare", 2, depth=False)
    Path("frames/images/caf\u00e9 1.2.png").rename("frames/images/cafe\u0301 1.2.PNG")
    for name in ".DS_Store", "._b.png", "notes.txt", ".thumbs/b.png":
        Path("frames/images", name).parent.mkdir(exist_ok=True)
        Path("frames/images", name).write_text("ignored")
    Path("frames/images/walk/loop").symlink_to("..")
    assert "No depth, so only cues are stored: 1 frame (images/bare)" in cli(EXTRACT, "--depth-scale 1000").stderr
    dataset = thirdeye.CueDataset("store/frames.zarr")
    assert dataset.ids == ["images/bare", "images/caf\u00e9 1.2", "images/walk/b"]
    assert [bool(item["valid"].any()) for item in dataset] == [False, True, True]
    assert dataset[0]["edges"].any()


@pytest.mark.parametrize(
    ("name", "stored", "option"),
    [
        ("a.png", np.uint16(2500), "--depth-scale 1000"),
        ("a.png", np.uint16(2500), "--depth-scale 0.001"),
        ("a.npy", np.float32(2.5), ""),
        ("a.tiff", np.float32(2500), "--depth-scale 1000"),
    ],
)
def test_depth_is_cached_in_metres(cli, write_frame, name, stored, option):
    write_frame("frames", "a", 0, depth=False)
    Path("frames/depth").mkdir()
    depth = np.full((16, 24), stored)  # half the image's size
    if name.endswith("npy"):
        np.save(f"frames/depth/{name}", depth)
    else:
        Image.fromarray(depth).save(f"frames/depth/{name}")
    cli(EXTRACT, option)
    tree = thirdeye.open_cache("store/frames.zarr")
    assert tree["depth/value"].shape == (1, 32, 48) and tree["truth/depth/value"].shape == (1, 16, 24)
    assert np.allclose(tree["depth/value"], 2.5)


def test_invalid_depth_values_are_missing(cli, write_frame):
    write_frame("frames", "a", 0, depth=False)
    Path("frames/depth").mkdir()
    np.save("frames/depth/a.npy", np.resize([np.nan, np.inf, -1, 0, 1e30, 100_000], (32, 48)))
    cli(EXTRACT, "--depth-range 1,100000")
    assert thirdeye.CueDataset("store/frames.zarr")[0]["depth"][0, 0, :6].tolist() == [0, 0, 0, 0, 0, 100_000]


def test_missing_root_raises():
    with pytest.raises(DataError, match="not found: frames"):
        open_directory()


def test_empty_root_raises():
    Path("frames/images").mkdir(parents=True)
    with pytest.raises(DataError, match="no frames"):
        open_directory()


@pytest.mark.parametrize(
    ("option", "expected"),
    [("", "--depth-scale"), ("--depth-scale -1", "--depth-scale"), ("--kinds room", "--kinds does not apply")],
)
def test_missing_or_invalid_option_is_named(cli, write_frame, option, expected):
    write_frame("frames", "a", 0)
    assert expected in cli.fails(EXTRACT, option)


def test_duplicate_stem_raises(write_frame):
    write_frame("frames", "a", 0)
    shutil.copy("frames/images/a.png", "frames/images/a.jpg")
    with pytest.raises(DataError, match=r"a\.jpg and .*a\.png"):
        open_directory(depth_scale=1000)


def test_depth_of_another_aspect_ratio_is_rejected(cli, write_frame):
    write_frame("frames", "a", 0)
    Image.fromarray(np.full((48, 32), 1000, np.uint16)).save("frames/depth/a.png")
    assert "cannot cover the same view" in cli.fails(EXTRACT, "--depth-scale 1000")


def test_color_depth_raises(write_frame):
    write_frame("frames", "a", 0)
    Image.new("RGB", (48, 32)).save("frames/depth/a.png")
    with pytest.raises(DataError, match="mode RGB"):
        open_directory(depth_scale=1000)


def test_image_outside_split_directories_raises(write_frame):
    write_frame("frames", "a", 0)
    write_frame("frames", "b", 0, "test")
    with pytest.raises(DataError, match=r"images/a\.png"):
        open_directory(depth_scale=1000)


def test_validation_sequences_are_stable_when_frames_are_added(cli, write_frame):
    def extract_splits():
        cli(EXTRACT, "--specialist normals=none --specialist layout=none")
        tree = thirdeye.open_cache("store/frames.zarr")
        return dict(zip(tree["id"].values, tree["split"].values, strict=True))

    for number in range(60):
        write_frame("frames", f"walk{number // 3}/{number}", number, depth=False)
    initial_splits = extract_splits()
    for number in range(60, 120):
        write_frame("frames", f"walk{number % 40}/{number}", number, depth=False)
    final_splits = extract_splits()
    assert list(initial_splits.values()).count("val") == 6
    assert initial_splits.items() <= final_splits.items()
    assert 9 <= list(final_splits.values()).count("val") <= 15
    assert len({(frame_id.split("/")[1], split) for frame_id, split in final_splits.items()}) == 40


def test_intrinsics_follow_the_resize(cli):
    """A plane, z = 4 + x / 2, is preserved when it is unprojected at the cache's size."""
    Path("frames/images").mkdir(parents=True)
    Path("frames/depth").mkdir()
    Image.new("RGB", (300, 150)).save("frames/images/a.png")
    np.save("frames/depth/a.npy", np.tile(4 / (1 - (np.arange(300) - 149.5) / 200 / 2), (150, 1)))
    cli(EXTRACT, "--focal 200 --size 30x100")
    (item,) = thirdeye.CueDataset("store/frames.zarr")
    fx, fy, cx, cy = item["intrinsics"].tolist()
    z = item["depth"][0].numpy()
    assert (fy, cy) == pytest.approx((40, 14.5))
    np.testing.assert_allclose(z, 4 + (np.arange(100) - cx) / fx * z / 2, atol=1e-3)


def read_column(column):
    tree = thirdeye.open_cache("store/frames.zarr")
    return dict(zip(tree["id"].values, tree[column].values.tolist(), strict=True))


def test_numbered_frames_validate_on_a_stable_tail(cli, write_frame):
    for numbers, expected_numbers in (range(30), [27, 28, 29]), (range(30, 50), [27, 28, 29, 48, 49]):
        for number in numbers:
            write_frame("frames", f"frame_{number:06d}", number, depth=False)
        cli(EXTRACT_WITHOUT_CUES)
        assert [
            int(frame_id[-6:]) for frame_id, split in read_column("split").items() if split == "val"
        ] == expected_numbers


@pytest.mark.parametrize("layout", ["images/{}", "{}/Images"])
@pytest.mark.parametrize("names", [("Train", "valid", "Test"), ("training", "Validation", "testing")])
def test_split_directory_spellings_are_recognized(cli, layout, names):
    for name in names:
        (directory := Path("frames", layout.format(name))).mkdir(parents=True)
        Image.new("RGB", (32, 32)).save(directory / "a.png")
    cli(EXTRACT_WITHOUT_CUES)
    assert read_column("split") == {
        f"{layout.format(name)}/a": split for name, split in zip(names, ("train", "val", "test"), strict=True)
    }


@pytest.mark.parametrize("prefix", ["/data/frames/", "../frames/", "C:\\data\\frames\\"])
def test_split_file_paths_may_start_above_the_root(cli, write_frame, prefix):
    write_frame("frames", "a", 0, depth=False)
    write_frame("frames", "b", 1, depth=False)
    write_frame("frames", "c/a", 2, depth=False)
    Path("test.txt").write_text(f"{prefix}images/a.png\n")
    cli(EXTRACT_WITHOUT_CUES, "--split-file test.txt")
    assert read_column("split") == {"images/a": "test"}


@pytest.fixture
def mixed_images(write_frame):
    """Two images of different sizes without EXIF, and one with an EXIF focal length."""
    write_frame("frames", "a", 0, size=(32, 48), depth=False)
    write_frame("frames", "b", 0, size=(64, 96), depth=False)
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0xA405] = 60  # the 35 mm equivalent focal length
    Image.open("frames/images/a.png").save("frames/images/c.jpg", exif=exif)


def test_exif_focal_applies_per_image(cli, mixed_images):
    cli(EXTRACT_WITHOUT_CUES, "--size 32x48")
    assert list(read_column("calibrated").values()) == [False, False, True]
    assert read_column("intrinsics")["images/c"][0] == pytest.approx(80)


def test_focal_for_mixed_sizes_requires_focal_size(mixed_images):
    with pytest.raises(ConfigurationError, match="focal_size"):
        open_directory(focal=100)


def test_focal_in_millimetres_raises(mixed_images):
    with pytest.raises(ConfigurationError, match="`focal` is in pixels"):
        open_directory(focal=4, focal_size=(64, 96))


def test_focal_applies_only_to_scaled_copies(cli, write_frame, mixed_images):
    cli(EXTRACT_WITHOUT_CUES, "--size 32x48")
    cli(EXTRACT_WITHOUT_CUES, "--focal 100 --focal-size 64x96")
    assert [fx for fx, *_ in read_column("intrinsics").values()] == pytest.approx([50] * 3)
    write_frame("frames", "cropped", 0, size=(64, 64), depth=False)
    assert "no scaled copy" in cli.fails(EXTRACT_WITHOUT_CUES)


def test_symlink_loops_are_reported(cli, write_frame):
    write_frame("frames", "a", 0, depth=False)
    for link in map(Path, ("frames/images/loop", "frames/images/loop.png", "loop")):
        link.symlink_to(link.name)
    assert "loop.png" in cli(EXTRACT_WITHOUT_CUES).stderr
    assert "loop" in cli.fails("extract --dataset folder --root loop")
    for option in "--cache loop", "--split-file test=loop":
        assert "loop" in cli.fails(EXTRACT_WITHOUT_CUES, option)


def test_excessive_directory_depth_raises():
    Path("frames/images", "a/" * 250).mkdir(parents=True)
    with pytest.raises(DataError, match="more than 200 levels"):
        open_directory()


def test_cache_stem_is_parsed_from_a_windows_path(monkeypatch):
    monkeypatch.setattr(store, "PurePath", PureWindowsPath)
    monkeypatch.setattr(store, "resolve_path", PureWindowsPath)
    assert store.Store("C:\\work\\store\\kitti.zarr").stem == "kitti"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("depth_scale", 1000),
        ("float_depth_scale", 1000),
        ("depth_range", (1, 5)),
        ("depth_orientation", "stored"),
        ("max_depth", 10),
    ],
)
def test_depth_option_without_depth_maps_raises(write_frame, name, value):
    write_frame("frames", "a", 0, depth=False)
    with pytest.raises(ConfigurationError, match=f"`{name}="):
        open_directory(**{name: value})


def test_float_scale_for_integer_depth_raises(write_frame):
    write_frame("frames", "a", 0)
    with pytest.raises(ConfigurationError, match="`float_depth_scale="):
        open_directory(depth_scale=1000, float_depth_scale=1000)


@pytest.mark.parametrize("has_depth", [False, True])
def test_cached_depth_options_need_no_effect(write_frame, has_depth):
    write_frame("frames", "a", 0, depth=has_depth)
    cached_options = DatasetOptions(depth_scale=1000, float_depth_scale=1, max_depth=10)
    options = ImageDirectory.merge_options(cached_options, DatasetOptions(root="frames"))
    dataset, frames = read_dataset("folder", options)
    assert (len(frames), dataset.options.depth_scale) == (1, 1000)
