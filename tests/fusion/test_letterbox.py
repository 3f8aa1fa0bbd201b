"""Black bar detection, on bars and on dark scenes that resemble them."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from thirdeye.fusion.prediction.letterbox import find_content_box
from thirdeye.pipeline import rendering


@pytest.fixture(scope="module")
def rgb():
    scene = rendering.build_scene("room", 0)
    return rendering.render(scene, scene.camera(0.5), (160, 240)).rgb


def add_bars(rgb, rows, columns=(0, 0), black_level=0):
    return np.pad(rgb, [rows, columns, (0, 0)], constant_values=black_level)


def compress_jpeg(rgb, quality=70):
    Image.fromarray(rgb).save(buffer := io.BytesIO(), "jpeg", quality=quality)
    return np.asarray(Image.open(buffer))


def add_starry_sky(rgb, sky_height, star_count, brightness=200):
    scene, rng = add_bars(rgb, (sky_height, 0)), np.random.default_rng(0)
    scene[rng.integers(sky_height, size=star_count), rng.integers(rgb.shape[1], size=star_count)] = brightness
    return scene


@pytest.mark.parametrize("quality", [70, 40])
@pytest.mark.parametrize("black_level", [0, 16])
@pytest.mark.parametrize(
    ("rows", "columns"), [((21, 21), (0, 0)), ((0, 0), (45, 46)), ((19, 19), (70, 70)), ((0, 80), (0, 0))]
)
def test_detects_compressed_bars(rgb, rows, columns, black_level, quality):
    image = compress_jpeg(add_bars(rgb, rows, columns, black_level), quality)
    assert find_content_box(image) == (rows[0], columns[0], 160, 240)


def test_keeps_dark_content_next_to_bar(rgb):
    dark_content = rgb * (np.arange(160)[:, None] > 30 + np.arange(240) % 50)[..., None]
    assert find_content_box(add_bars(dark_content, (20, 20))) == (20, 0, 160, 240)


def test_detects_bars_with_small_caption(rgb):
    image = add_bars(cv2.resize(rgb, (960, 400)), (70, 70))
    cv2.putText(image, "CAM 1", (20, 40), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (200, 200, 200))
    assert find_content_box(image) == (70, 0, 400, 960)


def test_dark_scene_has_no_bars(rgb):
    rows, columns = np.indices((160, 240))
    illuminations = [
        rows < 0,
        np.hypot(rows - 80, columns - 120) < 60,  # an object on black, or a fisheye circle
        rows > 40 + 20 * (columns // 30 % 3),  # a skyline
        np.exp(-(((rows - 80) / 25) ** 2)),  # a gradual falloff
    ]
    scenes = [(rgb * illumination[..., None]).astype(np.uint8) for illumination in illuminations]
    scenes += list(map(compress_jpeg, scenes))
    noise = np.random.default_rng(0).integers(0, 7, (160, 240, 1), np.uint8)
    scenes.append(np.where((np.abs(rows - 80) < 40)[..., None], rgb, noise))  # a wide window in a dark room
    assert set(map(find_content_box, scenes)) == {(0, 0, 160, 240)}


@pytest.mark.parametrize(("width", "star_count", "brightness"), [(240, 20, 200), (240, 60, 90), (1920, 10, 255)])
def test_starry_sky_is_not_bar(rgb, width, star_count, brightness):
    scene = add_starry_sky(cv2.resize(rgb, (width, 160)), 120, star_count, brightness)
    for image in scene, compress_jpeg(scene), scene.swapaxes(0, 1):
        assert find_content_box(image) == (0, 0, *image.shape[:2])


def test_moonlit_or_tinted_sky_is_not_bar(rgb):
    moonlit, tinted = add_bars(rgb, (120, 0)), add_bars(rgb, (120, 0))
    moonlit[70:73, 50:53] = 200
    tinted[:120] = 4, 7, 22
    assert find_content_box(moonlit) == find_content_box(tinted) == (0, 0, 280, 240)


def test_detects_bars_around_starry_sky(rgb):
    assert find_content_box(add_bars(add_starry_sky(rgb, 80, 20), (30, 30))) == (30, 0, 240, 240)
