"""Directory layouts and COLMAP: calibration, depth units, options and EXIF orientation."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from thirdeye.common.errors import ConfigurationError, DataError
from thirdeye.common.geometry.calibration import Calibration
from thirdeye.pipeline.cache import Cache
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.orientation import orient_calibration
from thirdeye.pipeline.datasets.recording import Recording
from thirdeye.pipeline.datasets.registry import read_dataset

from .recording_files import CAMERA_MATRIX, open_recording, read_values, write_colmap_model, write_file, write_frames

EXTRACT = "extract --dataset recording --preset classical --size 48x64 --root"
OPEN3D_CAMERA = {"width": 64, "height": 48, "intrinsic_matrix": [50, 0, 0, 0, 52, 0, 30, 25, 1]}


def test_tum_has_its_published_unit_and_camera():
    root = "rgbd_dataset_freiburg3_office"
    for name, content in ("rgb/1.00", 1), ("rgb/1.10", 2), ("rgb/1.20", 3), ("depth/1.01", 5000), ("depth/1.19", 10000):
        write_file(f"{root}/{name}.png", content, (480, 640))
    write_file(f"{root}/rgb.txt", "\ufeff# colour\r\n1.00 rgb/1.00.png\r\n\r\n1.10 rgb/1.10.png\r\n1.20 rgb/1.20.png")
    write_file(f"{root}/depth.txt", "1.19 depth/1.19.png\n1.01 depth/1.01.png\n")
    assert read_values(root) == [(1, 1, (535.4, 539.2, 320.1, 247.6)), (3, 2, (535.4, 539.2, 320.1, 247.6))]
    dataset, _ = open_recording(root)
    assert dataset.depth_unit.units_per_metre == 5000 and dataset.depth_unit.is_layout_default
    assert (dataset.counts.listed, dataset.counts.paired) == (3, 2)


def test_scannet_frames_are_in_numerical_order():
    for index in 2, 10:
        write_file(f"scene/color/{index}.JPG", index, (96, 128))
        write_file(f"scene/depth/{index}.png", 500 * index)
    write_file("scene/intrinsic/intrinsic_color.txt", "100 0 60 0\n0 104 50 0\n0 0 1 0\n0 0 0 1\n")
    write_file("scene/intrinsic/intrinsic_depth.txt", CAMERA_MATRIX)
    assert read_values("scene") == [(2, 1, (100, 104, 60, 50)), (10, 5, (100, 104, 60, 50))]


def test_seven_scenes_has_its_camera_test_list_and_invalid_code():
    for sequence, depth in ("seq-01", 2000), ("seq-02", 65535):
        write_file(f"chess/{sequence}/frame-000000.color.png", 9, (480, 640))
        write_file(f"chess/{sequence}/frame-000000.depth.png", depth, (480, 640))
    write_file("chess/TestSplit.txt", "sequence2\r\nsequence7\r\n")
    intrinsics = 525, 525, 319.5, 239.5
    assert read_values("chess") == [(9, 2, intrinsics), (9, 0, intrinsics)]
    assert [frame.split for frame in open_recording("chess")[1]] == ["train", "test"]


def test_calibration_without_size_excludes_odd_sizes(caplog):
    for index, size in enumerate([(36, 64), (48, 64), (48, 64)]):
        write_file(f"rec/frame-{index}.color.png", index, size)
        write_file(f"rec/frame-{index}.depth.png", 1000, size)
    write_file("rec/camera-intrinsics.txt", CAMERA_MATRIX)
    with caplog.at_level(logging.WARNING):
        assert [grey_level for grey_level, _, _ in read_values()] == [1, 2]
    assert "frame-0.color.png" in caplog.text and "`camera`" in caplog.text
    assert list(open_recording()[0].counts.excluded.values()) == [1]


def test_each_frame_may_have_its_own_camera(cli):
    for index in 1, 2:
        write_file(f"rec/rgb/{index}.png", index)
        write_file(f"rec/depth/{index}.png", 1000)
        write_file(f"cameras/{index}.txt", CAMERA_MATRIX.replace("50", f"{50 + index}"))
    cli(EXTRACT, "rec --camera cameras")
    assert [row.intrinsics[0] for row in Cache.open("store/rec.zarr").rows] == [51, 52]
    cli(EXTRACT, "rec --intrinsics 60,60,31,23")
    assert {row.intrinsics for row in Cache.open("store/rec.zarr").rows} == {(60, 60, 31, 23)}


def test_unknown_depth_unit_raises():
    write_file("rec/desk_color.png", 1)
    write_file("rec/desk_depth.png", 10000)
    with pytest.raises(ConfigurationError, match="depth_scale"):
        open_recording()
    assert read_values(depth_scale=5000)[0][1] == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("intrinsic.json", json.dumps(OPEN3D_CAMERA | {"depth_scale": 3999.999755859375})),
        ("config.json", '\ufeff{"max_depth": 3.0,\r\n "depth_scale": 4e3}'),
        ("settings.yaml", "%YAML:1.0\n# DepthMapFactor: 5000\nRGBD.DepthMapFactor: 4000.0\n"),
        ("transforms.json", '{"depth_unit_scale_factor": 0.00025}'),
        ("_info.txt", "m_depthWidth = 64\nm_depthShift = 4000\n"),
        ("meta.json", '{"depth_unit": "0.25 mm"}'),
        ("meta.yaml", "depth_scale: 4.e+03"),
        ("depth/depth_scale.txt", "0.00025\n"),
        ("scene_camera.json", '{"0": {"depth_scale": 0.25}}'),
        ("meta.json", '{"depth_scale_mm": 0.25}'),
        ("meta.yaml", "depth_units_per_meter: 4000"),
        ("meta.json", '{"color": {"scale": 2}, "depth": {"size": {"width": 64}, "scale": 0.00025}}'),
        ("meta.yaml", "depth: {scale: 4000}"),
        ("meta.yaml", "camera:\r\n  depth:\r\n    width: 64\r\n    scale_mm: 0.25\r\n  color:\r\n    scale: 2\r\n"),
        ("meta.toml", '[depth]\nunit = "0.25 mm"\n[color]\nscale = 2'),
        ("meta.xml", "<depth><scale>4000</scale></depth><color><scale>2</scale></color>"),
    ],
)
def test_stated_depth_unit_overrides_the_layout(name, text):
    write_file("rec/color/0.png", 1)
    write_file("rec/depth/0.png", 3600)
    write_file(f"rec/{name}", text)
    assert read_values()[0][1] == read_values(intrinsics=(50, 50, 32, 24))[0][1] == pytest.approx(0.9)
    unit = open_recording()[0].depth_unit
    assert unit.units_per_metre == 4000 and Path(name).name in unit.origin and not unit.is_layout_default
    assert read_values(depth_scale=2000)[0][1] == pytest.approx(1.8)


def test_camera_file_may_state_the_depth_unit():
    write_frames([0])
    write_file("camera.json", json.dumps(OPEN3D_CAMERA | {"depth_scale": 4000}))
    assert read_values(camera=Path("camera.json"))[0][1] == 0.25


def test_conflicting_depth_units_raise():
    write_frames([0])
    write_file("rec/config.json", '{"depth_scale": 1000}')
    write_file("rec/intrinsic.json", json.dumps(OPEN3D_CAMERA | {"depth_scale": 4000}))
    with pytest.raises(DataError, match=r"1000.*4000"):
        open_recording()


def test_stated_default_unit_keeps_the_hashed_settings():
    write_frames([0])
    write_file("rec/config.json", '{"depth_scale": 999.99993896484375}')
    assert open_recording()[1][0].ground_truths["depth"].settings == "1000"


@pytest.mark.parametrize(("code", "expected_metres"), [(2000 << 3, 2), (2000, 2), (5001, 5.001)])
def test_sun3d_depth_is_decoded_only_if_rotated(code, expected_metres):
    write_file("rec/image/0000001-000000000000.jpg", 1)
    write_file("rec/depth/0000001-000000000000.png", code)
    assert read_values()[0][1] == pytest.approx(expected_metres)


@pytest.mark.parametrize(
    ("dataset", "image", "depth"),
    [
        ("recording", "rgb/0.png", "depth/0.jpg"),
        ("recording", "rgb/0.png", "depth/0.png"),
        ("recording", "frame-0.color.png", "frame-0.depth.jpg"),
        ("folder", "images/0.png", "depth/0.JPG"),
    ],
)
def test_jpeg_depth_raises(dataset, image, depth):
    write_file(f"rec/{image}", 1)
    write_file(f"rec/{depth}", 200, format="JPEG")
    with pytest.raises(DataError, match="JPEG"):
        read_dataset(dataset, DatasetOptions(root="rec", depth_scale=100))


def test_jpeg_preview_does_not_replace_depth():
    write_frames([0], "rec/frame-{}.color.png", "rec/frame-{}.depth.PNG")
    write_file("rec/frame-0.depth.jpg", 200)
    assert read_values()[0][1] == 1


def test_8_bit_depth_needs_a_scale():
    write_file("rec/rgb/0.png", 1)
    write_file("rec/depth/0.png", 200)
    with pytest.raises(DataError, match="8-bit"):
        open_recording()
    assert read_values(depth_scale=100)[0][1] == 2


@pytest.mark.parametrize("value", [150, 1.5])
def test_stated_unit_applies_to_floats_unless_they_are_already_metres(value):
    write_file("rec/rgb/0.png", 1)
    write_file("rec/depth/0.tif", np.full((48, 64), value, np.float32))
    write_file("rec/info.yaml", "depth_unit: cm")
    assert read_values()[0][1] == 1.5


def test_float_depth_is_in_metres_unless_scaled():
    write_file("rec/rgb/0.png", 1)
    write_file("rec/depth/0.tif", np.full((48, 64), 150, np.float32))
    unit = open_recording()[0].depth_unit
    assert (unit.units_per_metre, unit.is_layout_default) == (1, True)  # so finetune checks it against the model
    assert not open_recording(depth_scale=1)[0].depth_unit.is_layout_default
    assert read_values(depth_scale=100)[0][1] == read_values(float_depth_scale=100)[0][1] == 1.5


@pytest.mark.parametrize(
    "option", [{"image_topic": "/a"}, {"depth_topic": "/a"}, {"max_offset": 1}, {"float_depth_scale": 9}]
)
def test_option_without_effect_on_a_directory_raises(option):
    write_frames([0])
    with pytest.raises(ConfigurationError, match=next(iter(option))):
        open_recording(**option)
    stored_options = Recording.merge_options(DatasetOptions(**option), DatasetOptions(root="rec"))
    assert len(read_dataset("recording", stored_options)[1]) == 1


@pytest.mark.parametrize("option", [{"depth_scale": 9}, {"max_depth": 9}, {"depth_range": (1, 9)}, {"max_offset": 1}])
def test_option_without_effect_on_colmap_raises(option):
    write_file("rec/images/a.png", 1)
    write_colmap_model("rec/sparse/0", ["a.png"])
    with pytest.raises(ConfigurationError, match=next(iter(option))):
        open_recording(**option)


def test_colmap_points_are_sparse_depth_of_unknown_scale():
    write_file("rec/images/a b.png", 1)
    write_colmap_model("rec/sparse/0", ["a.png"])
    with pytest.raises(DataError, match=r"a\.png is missing"):
        open_recording()
    Path("rec/images/a b.png").rename("rec/images/a.png")
    dataset, (frame,) = open_recording()
    depth = dataset.read_ground_truth(frame, "depth")
    assert np.argwhere(depth).tolist() == [[14, 32], [24, 42]] and depth[14, 32] / depth[24, 42] == pytest.approx(2.5)
    assert not dataset.info.metric and dataset.read_geometry(frame).intrinsics == (50, 50, 32, 24)


@pytest.mark.parametrize("directory", ["sparse", "colmap/sparse"])
def test_largest_colmap_model_is_read(directory):
    names = [f"{index}.png" for index in range(5)]
    for name in names:
        write_file(f"rec/images/{name}", 1)
    for model_index, model_names in enumerate([names[:2], names[1:], names[:3]]):
        write_colmap_model(f"rec/{directory}/{model_index}", model_names)
    dataset, frames = open_recording()
    assert len(frames) == 4 and dataset.counts.listed == 5 and dataset.unselected_ids == {"images/0"}


@pytest.mark.parametrize("exif_code", range(1, 9))
@pytest.mark.parametrize("layout", ["colmap", "sized", "unsized"])
def test_depth_and_camera_follow_exif_orientation(layout, exif_code):
    image, depth = np.zeros((48, 64), np.uint8), np.zeros((48, 64), np.uint16)
    image[24, 42], image[14, 32], depth[24, 42], depth[14, 32] = 20, 50, 2000, 5000
    write_file(f"rec/{'images' if layout == 'colmap' else 'rgb'}/a.png", image, exif_code=exif_code)
    if layout == "colmap":
        write_colmap_model("rec/sparse/0", ["a.png"])
    else:
        write_file("rec/depth/a.png", depth)
        camera = json.dumps(OPEN3D_CAMERA | {"intrinsic_matrix": [50, 0, 0, 0, 50, 0, 32, 24, 1]})
        write_file(
            "rec/camera.json" if layout == "sized" else "rec/camera.txt",
            camera if layout == "sized" else "50 0 32\n0 50 24\n0 0 1",
        )
    dataset, (frame,) = open_recording()
    gray, metres = dataset.read_image(frame)[..., 0], dataset.read_ground_truth(frame, "depth")
    np.testing.assert_allclose(metres / metres.max(), gray / 50, rtol=1e-6)
    # Both points are 10 pixels from the principal point: one in its row, and one in its column.
    _, _, cx, cy = dataset.read_geometry(frame).intrinsics
    assert np.sort(np.abs(np.argwhere(gray) - (cy, cx))).tolist() == [[0, 10], [0, 10]]
    assert dataset.read_geometry(frame).ground_truth_size == gray.shape


@pytest.mark.parametrize(("exif_code", "options"), [(6, {}), (3, {"depth_orientation": "upright"})])
def test_upright_depth_is_not_rotated(exif_code, options):
    write_file("rec/rgb/a.png", np.arange(48, dtype=np.uint8).reshape(6, 8), exif_code=exif_code)
    upright_grey = np.asarray(ImageOps.exif_transpose(Image.open("rec/rgb/a.png")))
    write_file("rec/depth/a.png", upright_grey.astype(np.uint16) + 1000)
    dataset, (frame,) = open_recording(**options)
    np.testing.assert_allclose(dataset.read_ground_truth(frame, "depth"), 1 + upright_grey / 1000, rtol=1e-6)


@pytest.mark.parametrize("exif_code", range(1, 9))
@pytest.mark.parametrize("coefficient_count", [4, 5, 13])
def test_oriented_calibration_keeps_each_pixels_ray(exif_code, coefficient_count):
    coefficients = np.random.default_rng(exif_code).uniform(-0.02, 0.02, coefficient_count).tolist()
    distortion = (*coefficients, 0) if coefficient_count == 13 else tuple(coefficients)
    stored = Calibration(
        intrinsics=(20, 22, 7, 6), size=(12, 16), distortion=distortion, fisheye=coefficient_count == 4
    )
    write_file("indices.png", np.arange(12 * 16, dtype=np.uint8).reshape(12, 16), exif_code=exif_code)
    stored_indices = np.asarray(ImageOps.exif_transpose(Image.open("indices.png")))
    # A ray's two angles from the axis may swap and change sign, but keep their magnitudes.
    expected = np.sort(np.abs(stored.compute_pixel_rays()[..., :2].reshape(-1, 2)[stored_indices]))
    actual = np.sort(np.abs(orient_calibration(stored, exif_code).compute_pixel_rays()[..., :2]))
    assert np.abs(actual - expected).max() < 1e-4


@pytest.mark.parametrize(("name", "frame_count"), [("redwood", 3), ("rtabmap-rgbd", 2), ("colmap-text", 4)])
def test_real_recordings_need_no_option(cli, samples, name, frame_count):
    cli(EXTRACT, samples / "recordings" / name)
    cache = Cache.open(f"store/{name}.zarr")
    assert len(cache.rows) == frame_count and all(json.loads(row.calibration)["size"] for row in cache.rows)
    assert all(1 < np.median(metres[valid]) < 11 for metres, valid in cache.iterate_depth_maps(cache.rows))


@pytest.mark.parametrize("name", ["color_intrinsics.txt", "rgb_camera_matrix.txt"])
def test_calibration_named_after_the_color_stream_is_read(name):
    write_frames([0])
    write_file(f"rec/{name}", "9 0 4\n0 9 3\n0 0 1\n")
    assert read_values()[0][2] == pytest.approx((9, 9, 4, 3))


def test_image_of_an_unsupported_format_is_counted():
    write_frames(range(3))
    write_file("rec/rgb/003.heic", "")
    counts = open_recording()[0].counts
    assert (counts.listed, counts.excluded) == (4, {"unsupported image format": 1})
