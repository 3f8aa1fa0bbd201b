"""Selecting a bag's topics, and the unit of its depth."""

import numpy as np
import pytest

from thirdeye.common.errors import ConfigurationError

from .bag_files import (
    COLOR_TOPIC,
    DEPTH_TOPIC,
    GRAY_IMAGE,
    SIZE,
    WALL_MILLIMETRES,
    BagWriter,
    read_captures,
    read_depth,
    read_frames,
    write_numbered_bag,
)


@pytest.mark.parametrize("namespace", ["/depth_cam", "/ir_cam", "/infrastructure"])
def test_namespace_does_not_decide_the_topic_kind(namespace):
    with BagWriter("a.bag") as bag:
        bag.write_image(f"{namespace}/rgb/image_raw", "camera", np.full((*SIZE, 4), 9, "u1"), "bgra8")
        bag.write_image(f"{namespace}/ir/image_raw", "camera", WALL_MILLIMETRES, "16UC1")
        bag.write_image(f"{namespace}/depth/image_raw", "camera", WALL_MILLIMETRES, "16UC1")
        bag.write_image(f"{namespace}/depth/confidence", "camera", WALL_MILLIMETRES, "16UC1")
    assert read_captures("a.bag").layout.endswith(f"{namespace}/rgb/image_raw and {namespace}/depth/image_raw")
    assert "/ir/image_raw and" in read_captures("a.bag", image_topic=f"{namespace}/ir/image_raw").layout


def test_ambiguous_topics_are_listed():
    with BagWriter("a.bag") as bag:
        bag.write_image("/a/image", "camera", GRAY_IMAGE, "rgb8")
        bag.write_image("/b/image", "camera", GRAY_IMAGE + 1, "rgb8")
        bag.write_image("/depth/image", "camera", WALL_MILLIMETRES, "16UC1")
    with pytest.raises(ConfigurationError, match=r"`image_topic`.* /a/image, /b/image"):
        read_captures("a.bag")
    assert np.array_equal(read_frames("a.bag", image_topic="/b/image")[0][0], GRAY_IMAGE + 1)


def test_unlabeled_mono16_is_depth_only_on_request():
    with BagWriter("a.bag") as bag:
        bag.write_image(COLOR_TOPIC, "color", GRAY_IMAGE, "rgb8")
        bag.write_image("/tof/image", "color", WALL_MILLIMETRES, "mono16")
    with pytest.raises(ConfigurationError, match="`depth_topic`"):
        read_captures("a.bag", image_topic=COLOR_TOPIC)
    assert (read_depth("a.bag", depth_topic="/tof/image") == 2).all()


@pytest.mark.parametrize(
    ("encoding", "options", "expected", "is_default"),
    [
        ("16UC1", {}, 2, True),
        ("16UC1", {"depth_scale": 4000}, 0.5, False),
        ("32FC1", {"depth_scale": 4000}, 0.5, False),
        ("32FC1", {"float_depth_scale": 1000}, 2, False),
    ],
)
def test_depth_scale_takes_effect(encoding, options, expected, is_default):
    with BagWriter("a.bag") as bag:
        bag.write_image(COLOR_TOPIC, "color", GRAY_IMAGE, "rgb8")
        bag.write_image(DEPTH_TOPIC, "color", WALL_MILLIMETRES.astype("f4" if "F" in encoding else "u2"), encoding)
    assert (read_frames("a.bag", **options)[0][1] == expected).all()
    unit = read_captures("a.bag", **options).depth_unit
    assert (unit.units_per_metre, unit.is_layout_default) == (2000 / expected, is_default)


def test_float_scale_is_rejected_for_integer_depth():
    write_numbered_bag("a.bag", [0])
    with pytest.raises(ConfigurationError, match="float_depth_scale=1000"):
        read_captures("a.bag", float_depth_scale=1000)


def test_default_depth_topic_is_aligned_by_metadata():
    with BagWriter("a.bag") as bag:
        bag.write_image(COLOR_TOPIC, "color", GRAY_IMAGE, "rgb8")
        bag.write_image("/other/depth_registered/image", "other", WALL_MILLIMETRES, "16UC1")
        bag.write_image("/cam/range/image", "color", WALL_MILLIMETRES, "16UC1")
    assert read_captures("a.bag").layout.endswith("/cam/range/image")
