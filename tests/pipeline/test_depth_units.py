"""Decoding of depth files, and their units."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import thirdeye
from thirdeye.common.errors import ConfigurationError
from thirdeye.pipeline.cache.cache import Cache
from thirdeye.pipeline.cache.shards import LayerStorage
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.registry import read_dataset
from thirdeye.pipeline.extraction import shard_task
from thirdeye.pipeline.fitting.samples import iterate_labels
from thirdeye.pipeline.media.depth import DepthEncodingError, read_depth

EXTRACT = "extract --dataset folder --root frames --preset none"
EXTRACT_MILLIMETRES = f"{EXTRACT} --depth-scale 1000"


def write_pair(name, depth, split="", orientation=1, size=(32, 48)):
    image_directory, depth_directory = (Path("frames", split, kind) for kind in ("images", "depth"))
    image_directory.mkdir(parents=True, exist_ok=True)
    depth_directory.mkdir(exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", size[::-1]).save(image_directory / f"{name[0]}.jpg", exif=exif)
    for existing_path in depth_directory.glob(f"{name[0]}.*"):
        existing_path.unlink()
    depth = np.broadcast_to(depth, size)
    if name.endswith("npy"):
        np.save(depth_directory / name, depth)
    else:
        Image.fromarray(depth.copy()).save(depth_directory / name)


def read_max_depths():
    return np.nanmax(thirdeye.open_cache("store/frames.zarr")["depth/value"].values, (1, 2)).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_every_format_preserves_stored_values(seed):
    values = np.random.default_rng(seed).integers(0, 100, (5, 7))
    for max_value in 99, 255, 4095, 10_000, 65535:
        Path(f"{max_value}.pgm").write_bytes(
            b"P5 7 5 %d\n" % max_value + values.astype(">u2" if max_value > 255 else "u1").tobytes()
        )
        Path(f"{max_value}-text.pgm").write_text(f"P2 7 5 {max_value}\n{' '.join(map(str, values.ravel()))}\n")
    for scale, dtype in (b"-1", "<f4"), (b"0.004", ">f4"):
        Path(f"{scale.decode()}.pfm").write_bytes(b"Pf\n7 5\n%s\n" % scale + values[::-1].astype(dtype).tobytes())
    for name in "u1.png", "u2.png", "u1.tif", "u2.tif", "i2.tif", "i4.tif", "f4.tif":
        cv2.imwrite(name, values.astype(name[:2]))
    np.save("a.npy", np.asfortranarray(values.astype(">u2"))[..., None])
    assert [path.name for path in Path().iterdir() if not np.array_equal(read_depth(path), values)] == []


def test_white_is_zero_tiff_is_rejected():
    Image.fromarray(np.full((5, 7), 42, np.uint8)).save("inverted.tif", tiffinfo={262: 0})
    with pytest.raises(DepthEncodingError, match=r"inverted\.tif"):
        read_depth(Path("inverted.tif"))


def test_invalid_code_is_missing_depth(cli):
    write_pair("a.png", np.resize(np.uint16([1500, 65535, 3200]), 48), "test")
    write_pair("b.png", np.uint16(2000), "train")
    assert "Depth, in metres: train 2 to 2, test 1.5 to 3.2." in cli(EXTRACT_MILLIMETRES).stdout
    assert thirdeye.CueDataset("store/frames.zarr", "test")[0]["valid"].sum() == 32 * 32


@pytest.mark.parametrize("second_command", [EXTRACT, EXTRACT_MILLIMETRES])
def test_float_metres_may_replace_integer_millimetres(cli, second_command):
    write_pair("a.png", np.uint16(3200))
    cli(EXTRACT_MILLIMETRES)
    write_pair("a.npy", np.float32(3.2))
    cli(second_command)
    assert read_max_depths() == pytest.approx([3.2])


def test_unit_depends_on_dtype_not_format(cli):
    write_pair("a.npy", np.uint16(3200))
    write_pair("b.npy", np.float32(3.2))
    cli(EXTRACT_MILLIMETRES)
    assert read_max_depths() == pytest.approx([3.2, 3.2])


def test_float_unit_is_kept_when_integer_depth_is_added(cli):
    write_pair("a.npy", np.float32(3214))
    cli(EXTRACT_MILLIMETRES)
    write_pair("b.png", np.uint16(2000))
    cli(EXTRACT_MILLIMETRES)
    assert read_max_depths() == pytest.approx([3.214, 2])
    assert "--float-depth-scale" in cli.fails(EXTRACT_MILLIMETRES, "--cache new.zarr")
    assert cli.json(EXTRACT_MILLIMETRES, "--cache new.zarr --float-depth-scale 1000")["depth_ranges"] == {
        "train": [2, 3.214]
    }


def test_8_bit_millimetres_are_implausible(cli):
    write_pair("a.png", np.uint8(200))
    assert "implausible" in cli.fails(EXTRACT_MILLIMETRES)


def test_8_bit_maps_cannot_be_mixed_with_wider_integers(cli):
    write_pair("a.png", np.uint8(200), "train")
    write_pair("b.png", np.uint16(3000), "test")
    assert "has 8 bits per pixel" in cli.fails(EXTRACT, "--depth-scale 25.5") and not Path("store").exists()


@pytest.mark.parametrize(
    ("stored", "command", "expected_metres"), [(3200.0, EXTRACT, 3200), (3.2, EXTRACT_MILLIMETRES, 0.0032)]
)
def test_implausible_range_requires_depth_range(cli, stored, command, expected_metres):
    write_pair("a.npy", stored)
    assert "a.npy would span" in cli.fails(command) and not Path("store").exists()
    cli(command, "--depth-range 0.001,5000")
    assert read_max_depths() == pytest.approx([expected_metres])


def test_single_implausible_map_is_reported(cli):
    write_pair("a.npy", 3.2)
    write_pair("b.npy", 3200.0)
    write_pair("c.npy", 3.2)
    assert "b.npy would span 3200" in cli.fails(EXTRACT)


def test_unpaired_depth_is_rejected_before_extraction(cli):
    write_pair("a.png", np.uint16(3200))
    Path("frames/depth/a.png").rename("frames/depth/a_depth.png")
    assert "pairs with an image" in cli.fails(EXTRACT_MILLIMETRES) and not Path("store").exists()


def test_depth_follows_exif_orientation(cli):
    ramp = np.linspace(1, 2, 32 * 48, dtype=np.float32).reshape(32, 48)
    write_pair("a.npy", ramp, orientation=6)
    write_pair("b.npy", ramp, orientation=3)
    assert "--depth-orientation" in cli.fails(EXTRACT)
    for orientation, rotation_count in ("stored", 2), ("upright", 0):
        cli(EXTRACT, "--depth-orientation", orientation)
        quarter_turn, half_turn = thirdeye.open_cache("store/frames.zarr")["truth/depth/value"].values
        np.testing.assert_allclose(quarter_turn[:48, :32], np.rot90(ramp, -1), atol=1e-4)
        np.testing.assert_allclose(half_turn[:32, :48], np.rot90(ramp, rotation_count), atol=1e-4)


def test_fitting_labels_respect_max_depth(cli):
    write_pair("a.npy", np.where(np.arange(48) < 24, 2.0, 20.0))
    for option, has_edge in ("", True), ("--max-depth 10", False):
        cli(EXTRACT, option)
        cache = Cache.open("store/frames.zarr")
        ((_, labels),) = iterate_labels(cache, cache.rows)
        assert labels["edges"].value.any() == has_edge


def test_lidar_option_selects_the_training_depth(cli):
    for option, is_dense in ("", True), ("--lidar", False), ("--no-lidar", True), ("--lidar", False):
        assert not cli.json("extract --dataset scenes --scenes 1 --size 64x64 --preset none", option)["missing"]
        assert (thirdeye.CueDataset("store/scenes.zarr")[0]["valid"].float().mean() > 0.9) == is_dense


def test_large_frames_are_written_in_small_batches(cli, monkeypatch):
    write_pair("a.npy", 1.0)
    cli(EXTRACT)
    for name in "bcdefgh":
        write_pair(f"{name}.npy", 2.0, size=(320, 480))
    batch_sizes, write = [], LayerStorage.write
    monkeypatch.setattr(
        LayerStorage, "write", lambda *arguments: (batch_sizes.append(len(arguments[2])), write(*arguments))
    )
    monkeypatch.setattr(shard_task, "BYTES_IN_FLIGHT", 1_000_000)
    monkeypatch.setattr("thirdeye.pipeline.extraction.extract.BYTES_IN_FLIGHT", 1_000_000)
    cli(EXTRACT)
    cli(EXTRACT, "--cache new.zarr")
    assert (
        max(batch_sizes) == 2
        and read_max_depths() == [1] + [2] * 7
        and Cache.open("new.zarr").manifest.shard_frames == 1
    )


def test_reader_reports_unit_and_counts():
    write_pair("a.png", np.uint16(3200))
    write_pair("b.png", np.uint16(3200))
    Path("frames/depth/b.png").rename("frames/images/c.heic")
    dataset, _ = read_dataset("folder", DatasetOptions(root="frames", depth_scale=0.001))
    assert (dataset.depth_unit.units_per_metre, dataset.depth_unit.is_layout_default) == (1000, False)
    assert (dataset.counts.listed, dataset.counts.paired, dataset.counts.selected) == (3, 1, 2)


def test_focal_size_without_a_camera_raises():
    write_pair("a.npy", 3.2)
    with pytest.raises(ConfigurationError, match="focal_size"):
        read_dataset("folder", DatasetOptions(root="frames", focal_size=(32, 48)))
