"""Depth visualizations, and prediction on letterboxed input."""

import json
from pathlib import Path

import av
import cv2
import matplotlib
import numpy as np
import pytest
from PIL import Image

import thirdeye
from thirdeye.pipeline import rendering


@pytest.fixture(scope="module")
def rgb():
    scene = rendering.build_scene("room", 0)
    return rendering.render(scene, scene.camera(0.5), (160, 240)).rgb


@pytest.fixture(scope="module")
def prediction(trained_run, rgb):
    return thirdeye.load(trained_run).predict(rgb)


def read_pixels(path):
    return np.asarray(Image.open(path))


def add_bars(rgb, rows, columns):
    return np.pad(rgb, [rows, columns, (0, 0)])


def test_visualizations_encode_depth(cli, trained_run, rgb):
    Image.fromarray(rgb).save("a.png")
    cli("predict a.png --out o --format npy,color,gray,side-by-side --colormap gray --range 1,6 --run", trained_run)
    depth, side_by_side = np.load("o/a.npy"), read_pixels("o/a.side.png")
    assert read_pixels("o/a.color.png")[..., 0] == pytest.approx(255 * np.log(depth) / np.log(6), abs=4)
    assert read_pixels("o/a.gray.png") == pytest.approx(65535 * (6 / depth - 1) / 5, abs=1)
    assert side_by_side.shape[1] == 768
    assert np.abs(cv2.resize(side_by_side[:256, :384], (240, 160)) - rgb.astype(int)).mean() < 3
    assert side_by_side[268, 12:-12, 0] == pytest.approx(np.linspace(0, 255, 744), abs=2)  # the color bar


def test_rerun_with_another_format_keeps_color_metadata(cli, trained_run, rgb):
    Image.fromarray(rgb).save("a.png")
    cli("predict a.png --out o --format color --colormap gray --range 1,6 --run", trained_run)
    (metadata,) = cli.json("predict a.png --out o --format gray --run", trained_run)["inputs"]
    assert (metadata["colormap"], metadata["color_range"]) == ("gray", [1, 6])


def test_gray_png_decodes_to_depth(prediction):
    prediction.save("a.gray.png")
    depth, gray, text = prediction.depth, read_pixels("a.gray.png"), Image.open("a.gray.png").text
    assert gray.dtype == np.uint16 and gray.flat[depth.argmin()] > 63000 and gray.flat[depth.argmax()] < 2500
    near, far = float(text["white_metres"]), float(text["black_metres"])
    assert 1 / (1 / far + gray / 65535 * (1 / near - 1 / far)) == pytest.approx(depth, rel=1e-3)


@pytest.mark.parametrize(
    ("option", "expected_text"),
    [
        ("--colormap lava", "'lava'"),
        ("--range 5,1", "(5.0, 1.0)"),
        ("--range 0,1", "(0.0, 1.0)"),
        ("--range 3", "(3.0,)"),
    ],
)
def test_rejects_invalid_color_options(cli, option, expected_text):
    message = cli.fails("predict a.png --out o", option)
    assert option.split()[0] in message and expected_text in message


def test_save_matches_cli(cli, trained_run, rgb):
    Image.fromarray(rgb).save("a.png")
    formats = "npy,png16,color,gray,side-by-side,ply,mesh,disparity,uncertainty,cues"
    (metadata,) = cli.json("predict a.png --out o --format", formats, "--run", trained_run)["inputs"]
    prediction = thirdeye.load(trained_run).predict("a.png")
    for file in map(Path, metadata["files"]):
        prediction.save(f"saved/{file.name}")
        assert Path("saved", file.name).read_bytes() == file.read_bytes(), file


def test_plain_png_is_color_unless_format_is_set(prediction):
    prediction.save("plain.PNG")
    prediction.save("gray.png", "gray")
    assert np.array_equal(read_pixels("plain.PNG"), prediction.color()) and read_pixels("gray.png").dtype == np.uint16


def test_color_clamps_depth_to_range(prediction):
    assert (prediction.color("turbo", (100, 200)) == matplotlib.colormaps["turbo"](0, bytes=True)[:3]).all()


def test_save_preserves_foreign_file(prediction):
    Path("a.png").write_text("user data")
    with pytest.raises(thirdeye.OutputError, match=r"a\.png"):
        prediction.save("a.png")


@pytest.mark.parametrize(("path", "format_name"), [("b.jpg", None), ("b.png", "ply")])
def test_save_rejects_unsupported_suffix(prediction, path, format_name):
    with pytest.raises(thirdeye.ConfigurationError, match=repr(format_name or path)):
        prediction.save(path, format_name)


@pytest.mark.parametrize("camera", ["none", "focal", "EXIF", "calibrated_image", "calibrated_content"])
def test_bars_do_not_change_points(trained_run, rgb, camera):
    cameras = [None, None]
    if camera.startswith("calibrated"):
        cameras = [thirdeye.Calibration(intrinsics=(210, 200, 110, 85), size=(160, 240))] * 2
    if camera == "calibrated_image":
        cameras[1] = thirdeye.Calibration(intrinsics=(210, 200, 170, 95))
    exif = Image.Exif()
    exif.get_ifd(0x8769).update({0xA405: 50} if camera == "EXIF" else {})
    Image.fromarray(rgb).save("0.png", exif=exif)
    Image.fromarray(add_bars(rgb, (10, 10), (60, 60))).save("1.png", exif=exif)
    expected, actual = (
        thirdeye.load(trained_run, camera=calibration).predict(f"{index}.png", 300 if camera == "focal" else None)
        for index, calibration in enumerate(cameras)
    )
    np.testing.assert_allclose(actual.points()[10:-10, 60:-60], expected.points(), atol=1e-5)
    assert np.isfinite(actual.depth).sum() == 160 * 240 >= actual.surface.sum() and not actual.color()[:, :60].any()


def test_video_bars_persist_through_dark_frames_and_subtitles(cli, trained_run, rgb):
    frames = [add_bars(content, (24, 24), (0, 0)) for content in (rgb, rgb // 40, rgb)] + [cv2.resize(rgb, (240, 208))]
    frames[2][192:200, 80:160] = 255
    writer = cv2.VideoWriter("a.avi", cv2.VideoWriter.fourcc(*"MJPG"), 24, (240, 208))
    for frame in frames:
        writer.write(frame[..., ::-1])
    writer.release()
    cli("predict a.avi --out o --format npy,color,side-by-side --run", trained_run)
    assert [np.isnan(np.load(path)).sum() for path in sorted(Path("o/a").glob("*.npy"))] == [48 * 240] * 3 + [0]
    assert json.loads(Path("o/a.depth.json").read_text())["picture"] == [24, 0, 160, 240]
    with av.open("o/a.side.mp4") as container:
        assert [frame.width for frame in container.decode()] == [768] * 4
    cli("predict a.avi --out o --keep-bars --run", trained_run)
    assert np.isfinite(np.load("o/a/000000.npy")).all() and not Path("o/a.side.mp4").exists()
