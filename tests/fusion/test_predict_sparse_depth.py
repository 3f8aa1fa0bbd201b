"""`predict --sparse-depth PATH`, and `predict` on recordings that are directories."""

from pathlib import Path

import numpy as np
import pytest
from rosbags.highlevel import AnyReader

import thirdeye
from thirdeye.common.errors import ConfigurationError, DataError
from thirdeye.fusion.prediction.inputs import list_sources
from thirdeye.fusion.prediction.sparse_depth_files import SparseDepthOptions
from thirdeye.fusion.prediction.sparse_depth_pairing import attach_sparse_maps
from thirdeye.fusion.sparse_depth.points import SparseDepth
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.media.video import VideoFrame, open_video_writer

from ..pipeline.recording_files import CAMERA_MATRIX, write_colmap_model, write_file

RGB = np.random.default_rng(0).integers(50, 256, (48, 64, 3), "u1")
MILLIMETRES = np.zeros((48, 64), "u2")
MILLIMETRES[4::10, 4::10] = 7000
METRES = np.float32(MILLIMETRES / 1000)


def pair_maps(input_path, sparse_depth, **options):
    """Return the maps of each source by its path."""
    sources = list_sources([Path(input_path)], DatasetOptions())
    sources = attach_sparse_maps(sources, SparseDepthOptions(sparse_depth, **options), None)
    return {source.path.as_posix(): source.sparse_maps for source in sources}


@pytest.mark.parametrize(
    ("options", "std"),
    [
        ("a.npy", None),
        ("a.tif --depth-scale 1000 --sparse-depth-std 0.5", 0.5),
        ("a.tif --depth-scale 1000 --format npy,png16 --sparse-depth-std 10%", 0.7),
        ("a.tif --sparse-depth-scale 0.001 --depth-scale 256 --format npy,png16", None),
        ("a.npy --depth-scale 256 --format npy,png16", None),
    ],
)
def test_map_gives_the_depth_of_the_python_api(cli, trained_run, options, std):
    write_file("a.png", RGB), write_file("a.tif", MILLIMETRES)
    np.save("a.npy", np.where(METRES > 0, METRES, np.nan))
    (result,) = cli.json("predict a.png --out out --sparse-depth", options, "--run", trained_run)["inputs"]
    expected = thirdeye.load(trained_run).predict(RGB, sparse_depth=SparseDepth(METRES, std))
    np.testing.assert_allclose(np.load("out/a.npy"), expected.depth, rtol=1e-4)
    assert result["sparse_point_count"] == 30


def test_outputs_without_the_points_are_stale(cli, trained_run):
    write_file("a.png", RGB), write_file("a.tif", METRES)
    cli("predict a.png --out out --format npy --run", trained_run)
    cli("predict a.png --out out --format gray --sparse-depth a.tif --run", trained_run)
    assert not Path("out/a.npy").exists()


def test_map_of_another_size_fails_its_photo_only(cli, trained_run):
    for name, depth in ("a", METRES[:40]), ("b", METRES):
        write_file(f"in/{name}.jpg", RGB), write_file(f"maps/{name}.tif", depth)
    message = cli.fails("predict in --sparse-depth maps --out out --run", trained_run)
    assert "maps/a.tif is 40x64, but in/a.jpg is 48x64" in message and Path("out/b.npy").exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--sparse-depth a.tif", "--sparse-depth-scale"),
        ("--sparse-depth a.tif --sparse-depth-scale 1", "--sparse-depth-range"),
        ("--sparse-depth /scan", "/scan does not exist"),
        ("--sparse-depth a.tif --sparse-depth-std wide", "got wide"),
        ("--sparse-depth-std 1", "without --sparse-depth"),
        ("--image-topic /image", "no input is a bag"),
        ("--format bag", "the photo a.png"),
    ],
)
def test_invalid_options_fail_before_any_work(cli, options, expected):
    write_file("a.png", RGB), write_file("a.tif", MILLIMETRES)
    assert expected in cli.fails("predict a.png --out out --run absent", options)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("image", "depth", "directory"),
    [
        ("in/{}/1.jpg", "maps/{}/1.PNG", "maps"),
        ("in/{}.jpg", "in/{}.png", "in"),
        ("in/{}.png", "in/lidar/{}.png", "in/lidar"),
        ("in/color_{}.jpg", "maps/depth_{}.png", "maps"),
        ("in/{}_image_5_image_02.png", "maps/{}_velodyne_raw_5_image_02.png", "maps"),
    ],
)
def test_maps_are_paired_by_stem(image, depth, directory):
    for name in "a", "é":
        write_file(image.format(name), RGB), write_file(depth.format(name), MILLIMETRES)
    actual = {path: maps[0].path.as_posix() for path, maps in pair_maps("in", directory, scale=1000).items()}
    assert actual == {image.format(name): depth.format(name) for name in "aé"}


@pytest.mark.parametrize(
    ("map_names", "expected"),
    [(["a/1.tif"], "no depth map for in/b/1.jpg"), (["1.tif"], "both in/a"), (["a/1.tif", "a/1.tiff"], "both pair")],
)
def test_missing_or_ambiguous_map_raises(map_names, expected):
    write_file("in/a/1.jpg", RGB), write_file("in/b/1.jpg", RGB)
    for name in map_names:
        write_file(f"maps/{name}", METRES)
    with pytest.raises(DataError, match=expected):
        pair_maps("in", "maps")


def test_map_follows_the_exif_orientation():
    write_file("a.tif", METRES), write_file("a.jpg", RGB, exif_code=6), write_file("b.jpg", RGB, exif_code=3)
    (sparse_map,), (stored_map,) = (pair_maps("a.jpg", "a.tif", orientation=name)["a.jpg"] for name in (None, "stored"))
    assert np.array_equal(sparse_map.read_for_photo(Path("a.jpg"), (64, 48)), np.rot90(METRES, -1))
    assert np.array_equal(stored_map.read_for_photo(Path("b.jpg"), (48, 64)), np.rot90(METRES, 2))
    with pytest.raises(ConfigurationError, match="sparse_depth_orientation"):
        sparse_map.read_for_photo(Path("b.jpg"), (48, 64))


def test_video_takes_one_map_per_frame(cli, trained_run):
    with Path("clip.mp4").open("wb") as file, open_video_writer(file, (48, 64), 10) as add_frame:
        for index in range(2):
            add_frame(VideoFrame(RGB, index / 10, 0.1))
    command = "predict clip.mp4 --sparse-depth maps --format bag --out out --run", trained_run
    write_file("maps/9.tif", METRES)
    assert "maps has 1 depth map" in cli.fails(*command)
    write_file("maps/10.tif", 0 * METRES)
    assert cli.json(*command)["inputs"][0]["sparse_point_counts"] == [30, 0]


def write_tum_recording():
    """The second of three images has no depth map."""
    for stream, stamps in {
        "rgb": ["1700000000.10", "1700000000.2", "1700000000.30"],
        "depth": ["1700000000.11", "1700000000.31"],
    }.items():
        write_file(f"rec/{stream}.txt", "".join(f"{stamp} {stream}/{stamp}.png\n" for stamp in stamps))
        for stamp in stamps:
            write_file(f"rec/{stream}/{stamp}.png", RGB if stream == "rgb" else 5 * MILLIMETRES)
    write_file("rec/intrinsics.txt", CAMERA_MATRIX)


def test_recording_supplies_calibration_pairing_and_unit(cli, trained_run):
    write_tum_recording()
    results = cli.json("predict rec --sparse-depth rec/depth --out out --run", trained_run)["inputs"]
    assert {result["source"][-6:]: result["sparse_point_count"] for result in results} == {
        "10.png": 30,
        ".2.png": 0,
        "30.png": 30,
    }
    assert {(result["focal"], result["focal_source"]) for result in results} == {(50, "recording")}
    expected = thirdeye.load(trained_run, intrinsics=(50, 52, 30, 25)).predict(RGB, sparse_depth=METRES)
    np.testing.assert_allclose(np.load("out/rgb/1700000000.10.npy"), expected.depth, rtol=1e-3)
    assert {
        result["focal"] for result in cli.json("predict rec --focal 70 --out out --run", trained_run)["inputs"]
    } == {70}


def test_recording_becomes_a_bag_with_its_stamps(cli, trained_run):
    write_tum_recording()
    cli("predict rec --format bag --out out --run", trained_run)
    with AnyReader([Path("out/rec.depth.mcap")]) as reader:
        records = reader.messages(reader.topics["/thirdeye/depth/camera_info"].connections)
        infos = [reader.deserialize(data, connection.msgtype) for connection, _, data in records]
    assert [(info.header.stamp.nanosec, info.k[4]) for info in infos] == [(tenths * 10**8, 52) for tenths in (1, 2, 3)]


def test_frames_of_a_bag_output_keep_their_own_camera(cli, trained_run):
    write_file("val_selection_cropped/image/a.png", 128, (352, 1216))
    write_file("val_selection_cropped/intrinsics/a.txt", "700 0 600 0 700 170 0 0 1")
    (result,) = cli.json("predict val_selection_cropped --format bag --out out --run", trained_run)["inputs"]
    assert (result["focal"], result["focal_source"]) == (700, "KITTI's intrinsics")


def test_calibration_applies_only_to_images_that_it_fits():
    write_file("frames/camera.txt", CAMERA_MATRIX)
    for name, pixels in {"0": RGB, "1": RGB, **{f"crop{index}": RGB[:20] for index in range(3)}}.items():
        write_file(f"frames/{name}.png", pixels)
    sources = list_sources([Path("frames")], DatasetOptions())
    assert [source.name.stem for source in sources if source.calibration] == ["0", "1"] and len(sources) == 5


def test_colmap_calibration_follows_the_exif_orientation():
    write_file("scan/images/a.jpg", RGB, exif_code=6)
    write_colmap_model("scan/sparse/0", ["a.jpg"])
    (source,) = list_sources([Path("scan")], DatasetOptions())
    assert source.calibration.size == (64, 48) and source.calibration.intrinsics == (50, 50, 23, 32)
