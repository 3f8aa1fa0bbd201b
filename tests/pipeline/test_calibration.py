"""Calibration file parsing and the camera model."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml

from thirdeye import Calibration
from thirdeye.common.errors import ConfigurationError, DataError
from thirdeye.common.geometry.undistortion import compute_pinhole_intrinsics
from thirdeye.pipeline.calibration.files import build_calibration, read_calibration, resolve_calibration

K, D = [500.0, 0, 330, 0, 510, 235, 0, 0, 1], [-0.2, 0.05, 0.001, -0.002]
PINHOLE = Calibration(intrinsics=(500, 510, 330, 235), size=(480, 640))
DISTORTED = PINHOLE.model_copy(update={"distortion": tuple(D)})
FISHEYE = DISTORTED.model_copy(update={"fisheye": True})
NAMED_COEFFICIENTS = dict(zip(("k1", "k2", "p1", "p2"), D, strict=True))
NAMED_FISHEYE_COEFFICIENTS = dict(zip(("k1", "k2", "k3", "k4"), D, strict=True))
ROS_YAML = f"image_width: 640\nimage_height: 480\ncamera_matrix:\n  rows: 3\n  data: {K}\ndistortion_model: plumb_bob\n"
KALIBR_CAMERA = (
    f"  camera_model: pinhole\n  intrinsics: [500, 510, 330, 235]\n  resolution: [640, 480]\n  distortion_coeffs: {D}\n"
)
FORMAT_CASES = [
    (f"{ROS_YAML}distortion_coefficients:\n  data: {D}\n", DISTORTED),
    (f"height: 480\nwidth: 640\ndistortion_model: equidistant\nd: {[*D, 0]}\nk: {K}\n---\n", FISHEYE),
    (f"cam0:\n{KALIBR_CAMERA}  distortion_model: equidistant\n", FISHEYE),
    (json.dumps({"width": 640, "height": 480, "intrinsic_matrix": [500, 0, 0, 0, 510, 0, 330, 235, 1]}), PINHOLE),
    ("# K\n5e2, 0, 330\n0, 510, 235\n0, 0, 1\n", PINHOLE.model_copy(update={"size": None})),
]


def read_text(text):
    Path("c.yaml").write_text(text)
    return read_calibration("c.yaml")


def read_fields(fields):
    """Read PINHOLE's matrix and size, updated with `fields`."""
    return read_text(yaml.safe_dump(json.loads(json.dumps({"width": 640, "height": 480, "K": K} | fields))))


@pytest.mark.parametrize(("text", "expected"), FORMAT_CASES)
def test_formats_tolerate_bom_and_crlf(text, expected):
    for variant in text, "\ufeff\r\n" + text.replace("\n", "\r\n\r\n"):
        Path("Caméra.YAML").write_bytes(variant.encode())
        assert read_calibration("Caméra.YAML") == expected


@pytest.mark.parametrize("name", ["c.yml", "c.xml", "c.json"])
@pytest.mark.parametrize("fisheye", [0, 1])
def test_reads_opencv_file_storage_with_comments(name, fisheye):
    storage = cv2.FileStorage(name, cv2.FILE_STORAGE_WRITE)
    storage.write("source", "file://board/*.png")
    storage.write("image_width", 640)
    storage.writeComment("flags: +fix_k4 +fix_k5", True)
    storage.write("image_height", 480)
    storage.writeComment("it's a 6\" board")
    storage.write("fisheye_model", fisheye)
    storage.write("camera_matrix", np.reshape(K, (3, 3)))
    storage.write("distortion_coefficients", np.array([D]))
    storage.write("dist_coeffs_std_dev", np.ones((1, 4)))
    storage.write("avg_reprojection_error", 0.3)
    storage.release()
    assert read_calibration(name) == (FISHEYE if fisheye else DISTORTED)


def test_reads_json_with_block_comments():
    text = f'/* left\n camera */ {{"width": 640, /* "width": 1, */ "height": 480,// px\n"K": {K}}} // end'
    assert read_text(text) == PINHOLE


@pytest.mark.parametrize(
    "fields",
    [
        *(
            {key: D}
            for key in ("dist_coefs", "distortion_parameters", "coeffs", "distCoeffs", "Distortion Params", "kc")
        ),
        NAMED_COEFFICIENTS,
        {f"Camera.{name}": value for name, value in NAMED_COEFFICIENTS.items()},
        {"distortion_parameters": NAMED_COEFFICIENTS, "model_type": "PINHOLE"},
        {"distortion": {"type": "radial-tangential", "parameters": {"rows": 4, "data": D}}},
        {"radial_distortion": D[:2], "tangential_distortion": D[2:]},
        {"D": D, "dist": [D], "fisheye_model": False},
        {"D": D, "distortion_model": "plumb_bob", "model": "Logitech C920"},
        {"D": D, "roi": [5, 5, 600, 400], "depth_scale": 4000, "working_distance": 2, "P1": [1] * 12},
    ],
    ids=lambda fields: ",".join(fields),
)
def test_reads_distortion_spellings(fields):
    assert read_fields(fields) == DISTORTED


def test_named_coefficients_use_opencv_order():
    assert read_fields({"k3": 0.03, "k1": -0.1, "p2": 0.002}).distortion == (-0.1, 0, 0, 0.002, 0.03)
    assert read_fields({"k4": 0.04, "k5": 0, "k6": 0.06}).distortion == (0, 0, 0, 0, 0, 0.04, 0, 0.06)
    assert read_fields({"model": "SIMPLE_RADIAL", "dist": [-0.1]}).distortion == (-0.1, 0, 0, 0)


@pytest.mark.parametrize(
    "fields",
    [
        *({"D": D, "fisheye_model": value} for value in (1, True, "equidistant")),
        {"D": D, "model": "fisheye"},
        {"D": D, "is_fisheye": True},
        {"coeffs": [*D, 0], "model": "distortion.kannala_brandt4"},
        {"camera_model": "OPENCV_FISHEYE", "p1": 0, **NAMED_FISHEYE_COEFFICIENTS},
        {"Camera.type": "KannalaBrandt8", **NAMED_FISHEYE_COEFFICIENTS},
        {"distortion": {"model": "equidistant", "coeffs": D}},
    ],
    ids=lambda fields: ",".join(fields),
)
def test_reads_fisheye_spellings(fields):
    assert read_fields(fields) == FISHEYE


@pytest.mark.parametrize(
    "model", ["Inverse Brown Conrady", "Modified Brown Conrady", "RS2_DISTORTION_BROWN_CONRADY", 2]
)
def test_reads_realsense_intrinsics(model):
    fields = {"width": 640, "height": 480, "fx": 500, "fy": 510, "ppx": 330, "ppy": 235, "model": model, "coeffs": D}
    assert read_text(json.dumps(fields)) == DISTORTED


def test_inverse_brown_conrady_matches_realsense_projection():
    k1, k2, p1, p2, k3 = coefficients = -0.055, 0.064, -0.0007, 0.0005, -0.021
    calibration = build_calibration((385, 385, 320, 240), (480, 640), coefficients, "Inverse Brown Conrady")
    points = np.random.default_rng(0).uniform([-0.83, -0.62, 1], [0.83, 0.62, 1], (200, 3))
    r2 = (points[:, :2] ** 2).sum(1)
    x, y = points[:, :2].T * (1 + k1 * r2 + k2 * r2**2 + k3 * r2**3)
    expected = np.column_stack([x + 2 * p1 * x * y + p2 * (r2 + 2 * x**2), y + 2 * p2 * x * y + p1 * (r2 + 2 * y**2)])
    assert calibration.project(points) == pytest.approx(385 * expected + (320, 240), abs=0.1)


def test_converts_matlab_conventions():
    fields = {"K": [500, 0, 331, 0, 510, 236, 0, 0, 1], "ImageSize": [480, 640]}
    assert read_text(json.dumps(fields | {"RadialDistortion": D[:2], "TangentialDistortion": D[2:]})) == DISTORTED


@pytest.mark.parametrize(
    ("roi", "binning", "intrinsics", "size"),
    [
        ((0, 0, 0, 0), 0, (500, 510, 330, 235), (480, 640)),
        ((100, 40, 300, 400), 1, (500, 510, 230, 195), (300, 400)),
        ((0, 0, 0, 0), 2, (250, 255, 164.75, 117.25), (240, 320)),
        ((100, 40, 301, 400), 2, (250, 255, 114.75, 97.25), (150, 200)),
    ],
)
def test_applies_roi_and_binning(roi, binning, intrinsics, size):
    roi_fields = dict(zip(("x_offset", "y_offset", "height", "width"), roi, strict=True)) | {"do_rectify": False}
    calibration = read_fields({"D": D, "roi": roi_fields, "binning_x": binning, "binning_y": binning})
    assert calibration == Calibration(intrinsics=intrinsics, size=size, distortion=D)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"lens_distortion_terms": D}, "lens_distortion_terms"),
        ({"lens": {"k1": -0.2}}, "k1"),
        ({"distortion": {"omega": 0.9}}, "omega"),
        ({"D": D, "xi": 0.9}, "xi"),
        ({"D": D, "has_fisheye_lens": True}, "has_fisheye_lens"),
        ({"D": D, "dist": [0.1, 0, 0, 0]}, "different"),
        (NAMED_FISHEYE_COEFFICIENTS, "k4"),
        ({"model": "fisheye", **NAMED_COEFFICIENTS}, "p1"),
        ({"camera_model": "EQUIRECTANGULAR"}, "EQUIRECTANGULAR"),
        ({"camera_model": "omni", "distortion_model": "radtan", "D": D}, "omni"),
        ({"model": "Ftheta", "coeffs": D}, "Ftheta"),
        ({"model": "fisheye", "distortion_model": "plumb_bob", "D": D}, "plumb_bob"),
        ({"width": float("inf")}, "width.*inf"),
        ({"width": "inf"}, "width.*inf"),
        ({"height": "nan"}, "height.*nan"),
        ({"width": 1e300}, "at most"),
        ({"width": 640.5}, "640.5"),
        ({"width": -640}, "-640"),
        ({"height": None}, "two positive integers"),
        ({"K": [1e300, 1e300, 330, 235]}, r"1e\+300"),
        ({"K": [500, 0.001, 330, 235]}, "0.001"),
        ({"K": [500, 510, 1e6, 235]}, r"1e\+06"),
        ({"D": [-1e6, 0, 0, 0]}, "not invertible"),
        ({"D": [0.1, None, 0, 0, 0]}, "null"),
        ({"D": [0.1] * 6}, "got 6"),
        ({"binning_x": -2}, "binning_x"),
        ({"binning_y": 1000}, "1000"),
        ({"roi": {"x_offset": 600, "y_offset": 0, "width": 100, "height": 100}}, "600"),
    ],
)
def test_rejects_invalid_field(fields, expected):
    with pytest.raises(DataError, match=rf"c\.yaml.*{expected}"):
        read_fields(fields)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 2 3", "3 numbers"),
        ("0 0 330 0 0 235 0 0 1", "positive"),
        ("1e999 0 330 0 500 235 0 0 1", "1e999"),
        ("500,0,N/A\n0,500,235\n0,0,1", "N/A"),
        ("name: left", "no camera matrix"),
        (f"cam0:\n{KALIBR_CAMERA}  distortion_model: fov\n", "fov"),
        (f"{ROS_YAML}image_width: 320\n", "image_width"),
        ("a: &a [1]\nb: *a", "aliases"),
    ],
)
def test_rejects_invalid_file(text, expected):
    with pytest.raises(DataError, match=rf"c\.yaml.*{expected}"):
        read_text(text)


def test_camera_chain_requires_camera_name():
    text = f"cam0:\n{KALIBR_CAMERA}  distortion_model: equi\ncam1:\n{KALIBR_CAMERA}  distortion_model: radtan\n"
    with pytest.raises(DataError, match="cam0 and cam1"):
        read_text(text)
    assert read_calibration("c.yaml:cam1") == DISTORTED


def test_corrupt_file_parses_or_raises_data_error():
    rng, error_count = np.random.default_rng(0), 0
    for text, _ in FORMAT_CASES * 60:
        start = rng.integers(len(text))
        corrupt_text = text[:start] + rng.choice(list("[]{}:-, \n0e")) + text[start + rng.integers(9) :]
        try:
            assert min(read_text(corrupt_text).intrinsics[:2]) > 0
        except DataError:
            error_count += 1
    assert error_count > 100


@pytest.mark.parametrize("intrinsics", [(np.inf, 500, 320, 240), (1e300, 1e300, 320, 240), (500, 0, 320, 240)])
def test_rejects_invalid_intrinsics_parameter(intrinsics):
    with pytest.raises(ConfigurationError, match="intrinsics"):
        resolve_calibration(None, intrinsics, None)


def test_undistortion_rejects_non_invertible_distortion():
    with pytest.raises(DataError, match="not invertible"):
        compute_pinhole_intrinsics(PINHOLE.model_copy(update={"distortion": (-1e6, 0, 0, 0)}))


def test_calibration_scales_only_to_same_aspect_ratio():
    assert DISTORTED.scale_to_image((240, 320)).intrinsics == (250, 255, 164.75, 117.25)
    with pytest.raises(DataError, match="360x640"):
        DISTORTED.scale_to_image((360, 640))


@pytest.mark.parametrize("calibration", [PINHOLE, DISTORTED, FISHEYE])
def test_unprojection_inverts_projection(calibration):
    points = np.random.default_rng(0).uniform([-1, -0.8, 2], [1, 0.8, 5], (200, 3))
    assert calibration.unproject_pixels(calibration.project(points)) == pytest.approx(points / points[:, 2:], abs=1e-4)


def test_depth_map_excludes_points_outside_field_of_view():
    calibration = PINHOLE.model_copy(update={"distortion": (-0.2, 0, 0, 0)})
    assert 0 < calibration.project(np.array([[2.2, 0, 1]]))[0, 0] < 640
    assert np.argwhere(calibration.rasterize_depth(np.array([[2.2, 0, 1], [0, 0, 3]]))).tolist() == [[235, 330]]


@pytest.mark.parametrize(
    ("name", "fisheye"),
    [
        ("kalibr/4seasons/camchain.yaml:cam1", True),
        ("kalibr/radtan/camchain.yaml", False),
        ("opencv/s10.yml", False),
        ("ros-camera-info/bb2_left.yaml", False),
    ],
)
def test_reads_real_calibration(samples, name, fisheye):
    calibration = read_calibration(samples / "recordings/calibration" / name)
    assert calibration.distorted and calibration.fisheye == fisheye


@pytest.mark.parametrize("keys", [("w", "h"), ("img_width", "img_height"), ("Camera.cols", "Camera.rows")])
def test_size_is_read_from_abbreviated_keys(keys):
    assert read_text(f"K: {K}\n{keys[0]}: 640\n{keys[1]}: 480\n") == PINHOLE


@pytest.mark.parametrize(
    ("key", "expected"),
    [("lens", FISHEYE), ("projection", FISHEYE), ("calibration_type", FISHEYE), ("camera_name", DISTORTED)],
)
def test_fisheye_model_is_recognised_by_its_value(key, expected):
    assert read_fields({key: "fisheye", "D": D}) == expected
