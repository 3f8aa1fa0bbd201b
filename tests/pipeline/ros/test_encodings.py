"""Decoding a bag's images and depth maps."""

import numpy as np
import pytest

from thirdeye.common.errors import DataError
from thirdeye.pipeline.recordings.ros.encodings import decode_color, decode_depth

from .bag_files import (
    COLOR_TOPIC,
    DEPTH_TOPIC,
    GRAY_IMAGE,
    RENDER_SIZE,
    WALL_MILLIMETRES,
    BagWriter,
    MessageFactory,
    read_captures,
    read_frames,
    render_view,
)


@pytest.mark.parametrize(
    ("path", "storage", "depth_format"),
    [("a.bag", "", "raw"), ("a", "SQLITE3", "float"), ("a", "MCAP", "png"), ("é.bag", "", "inverse")],
)
def test_aligned_frames_round_trip(path, storage, depth_format):
    views = {time: render_view(time) for time in (0.1, 0.5, 0.9)}
    with BagWriter(path, storage) as bag:
        bag.write_info("/cam/color/camera_info", "color", views[0.1].intrinsics, RENDER_SIZE)
        for time, view in views.items():
            millimetres = np.rint(1000 * view.depth).astype("u2")
            if depth_format == "raw":
                bag.write_image(COLOR_TOPIC, "color", view.rgb[..., ::-1], "bgr8", time)
                bag.write_image(DEPTH_TOPIC, "color", millimetres, "16UC1", time + 0.01)
            elif depth_format == "float":
                bag.write_image(COLOR_TOPIC, "color", view.rgb, "rgb8", time)
                bag.write_image(DEPTH_TOPIC, "color", view.depth, "32FC1", time)
            else:
                bag.write_compressed(f"{COLOR_TOPIC}/compressed", "color", view.rgb, "rgb8; png compressed bgr8", time)
                # image_transport's default quantization: 100 for the unit and 10 m for the maximum
                scale, offset = 100 * 101, 1 - 100 * 101 / 10
                inverse = np.rint(scale / view.depth + offset).astype("u2")
                values, encoding = (millimetres, "16UC1") if depth_format == "png" else (inverse, "32FC1")
                prefix = bytes(4) + np.array([scale, offset], "<f4").tobytes()
                fields = values, f"{encoding}; compressedDepth", time, prefix
                bag.write_compressed(f"{DEPTH_TOPIC}/compressedDepth", "color", *fields)
    for view, (rgb, depth, geometry) in zip(views.values(), read_frames(path), strict=True):
        assert np.array_equal(rgb, view.rgb) and geometry.intrinsics == pytest.approx(view.intrinsics)
        assert np.allclose(depth, view.depth, rtol=2e-3, atol=0)


@pytest.mark.parametrize("is_bigendian", [False, True])
def test_packed_encodings_decode_to_rgb(is_bigendian):
    rgb = np.random.default_rng(0).integers(0, 256, (6, 8, 3), "u1")
    rgba = np.pad(rgb, ((0, 0), (0, 0), (0, 1)))  # alpha 0, as some drivers write it
    layouts = {"rgb": rgb, "bgr": rgb[..., ::-1], "rgba": rgba, "bgra": rgba[..., [2, 1, 0, 3]], "mono": rgb[..., :1]}
    images = {f"{name}8": pixels for name, pixels in layouts.items()}
    images |= {f"{name}16": pixels.astype("u2") * 256 + 7 for name, pixels in layouts.items()}
    for name, channel_count in ("mono", 1), ("bgr", 3), ("bgra", 4):
        images |= {f"{bits}UC{channel_count}": images[f"{name}{bits}"] for bits in (8, 16)}
        images |= {f"{bits}FC{channel_count}": (layouts[name] / 255).astype(f"f{bits // 8}") for bits in (32, 64)}
    for encoding, pixels in images.items():
        actual = decode_color(MessageFactory().build_image(pixels, encoding, is_bigendian=is_bigendian))
        assert np.array_equal(actual, rgb if pixels.shape[2] > 1 else rgb[..., [0, 0, 0]]), encoding


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_encodings_decode_to_rgb(pattern):
    color = {"r": 200, "g": 100, "b": 30}
    mosaic = np.tile(np.reshape([color[channel] for channel in pattern], (2, 2)), (4, 4))
    for bits, pixels in (8, mosaic.astype("u1")), (16, (mosaic * 256).astype("u2")):
        message = MessageFactory().build_image(pixels, f"bayer_{pattern}{bits}", is_bigendian=True)
        assert (decode_color(message) == (200, 100, 30)).all()


@pytest.mark.parametrize("encoding", ["uyvy", "yuv422", "yuyv", "yuv422_yuy2", "nv12", "nv21", "nv24"])
def test_yuv_encodings_decode_to_rgb(encoding):
    # BT.601 values of red in the left half and of blue in the right half.
    y, u, v = np.array([[81, 90, 240], [41, 240, 110]], "u1").T.repeat(4, axis=1)[:, None].repeat(4, axis=1)
    chroma = np.stack([v, u] if encoding == "nv21" else [u, v], axis=-1)
    subsampled = chroma[:, ::2].reshape(4, 8)
    if encoding == "nv24":
        message = MessageFactory().build_image(y, encoding)
        message.data = np.append(message.data, np.pad(chroma.reshape(4, 16), ((0, 0), (0, 8))))
    elif encoding.startswith("nv"):
        message = MessageFactory().build_image(np.vstack([y, subsampled[::2]]), encoding)
        message.height = 4
    else:
        planes = [subsampled, y] if encoding in ("uyvy", "yuv422") else [y, subsampled]
        message = MessageFactory().build_image(np.stack(planes, axis=-1), encoding)
    expected = np.array([[255, 0, 0], [0, 0, 255]]).repeat(4, axis=0)
    assert decode_color(message).shape == (4, 8, 3) and np.abs(decode_color(message) - expected).max() <= 2


@pytest.mark.parametrize("is_bigendian", [False, True])
def test_depth_encodings_decode_to_metres(is_bigendian):
    dtypes = {"16UC1": "u2", "mono16": "u2", "16SC1": "i2", "32SC1": "i4", "32FC1": "f4", "64FC1": "f8"}
    for encoding, dtype in dtypes.items():
        invalid = {"u": [0, 65535], "i": [0, -1], "f": [np.nan, np.inf]}[dtype[0]]
        message = MessageFactory().build_image(np.array([[1500, *invalid]], dtype), encoding, is_bigendian=is_bigendian)
        assert decode_depth(message, 1000).tolist() == [[1.5, 0, 0]], encoding


@pytest.mark.parametrize("is_selected", [False, True])
@pytest.mark.parametrize(
    ("format", "codec", "expected"),
    [
        ("16UC1; jpeg compressed ", "jpeg", "16UC1 compressed as 8-bit JPEG"),
        ("jpeg", "jpeg", "mono8 compressed as JPEG"),
        ("32FC1; png compressed ", "png", "32FC1 compressed as 8-bit PNG"),
    ],
)
def test_lossy_depth_error_names_the_encoding(format, codec, expected, is_selected):
    with BagWriter("a.bag") as bag:
        bag.write_image(COLOR_TOPIC, "color", GRAY_IMAGE, "rgb8")
        bag.write_compressed("/depth/image/compressed", "color", GRAY_IMAGE[..., 0], format, codec=codec)
    with pytest.raises(DataError, match=expected):
        read_captures("a.bag", depth_topic="/depth/image/compressed" if is_selected else None)


def test_corrupt_message_is_counted():
    with BagWriter("a.bag") as bag:
        for time in range(3):
            image = bag.build_image(GRAY_IMAGE, "rgb8", "color", time)
            image.data = image.data[: 10 if time == 1 else None]
            bag.write_message(COLOR_TOPIC, time, image)
            bag.write_image(DEPTH_TOPIC, "color", WALL_MILLIMETRES, "16UC1", time)
    captures = read_captures("a.bag")
    assert len(captures.frames) == 2 and captures.counts.excluded == {"corrupt message": 1}
