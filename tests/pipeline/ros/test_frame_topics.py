"""Bags with a stereo pair, or with no depth."""

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from thirdeye.common.errors import ConfigurationError, DataError

from .bag_files import COLOR_TOPIC, DEPTH_TOPIC, GRAY_IMAGE, WALL_MILLIMETRES, BagWriter, read_captures

RIGHT_ROTATION = Rotation.from_euler("y", 2, degrees=True).as_matrix()


def write_stereo_bag(sides=("left", "right"), name="image_rect", source="info", right_delay=0.001):
    """The baseline of 0.1 m is stated in `source`. The right image at time 1 is missing."""
    left, right = sides
    with BagWriter("a.bag") as bag:
        bag.write_info(f"/{left}/camera_info", "a")
        if source == "info":
            bag.write_info(f"/{right}/camera_info", "a", baseline=0.1, rotation=RIGHT_ROTATION)
        else:
            bag.write_info(f"/{right}/camera_info", "b")
        if source.startswith("/tf"):
            bag.write_transform("a", "b", (0.1, 0, 0), topic=source)
        for time in range(3):
            bag.write_image(f"/{left}/{name}", "a", GRAY_IMAGE + time, "rgb8", time)
        for time in 0, 2:
            frame_id = "a" if source == "info" else "b"
            bag.write_image(f"/{right}/{name}", frame_id, GRAY_IMAGE - time, "rgb8", time + right_delay)


@pytest.mark.parametrize("source", ["info", "/tf_static", "/tf"])
@pytest.mark.parametrize("sides", [("left", "right"), ("cam0", "cam1")])
def test_stereo_pair_is_found_and_paired(sides, source):
    write_stereo_bag(sides, source=source)
    captures = read_captures("a.bag")
    levels = [
        [Image.open(captures.root / path).getpixel((0, 0))[0] for path in (frame.image, frame.right_image)]
        for frame in captures.frames
    ]
    assert levels == [[128, 128], [130, 126]] and sum(captures.counts.excluded.values()) == 1
    assert captures.frames[0].rig.translation == pytest.approx((-0.1, 0, 0))
    assert captures.frames[0].rig.rotation_matrix == pytest.approx(np.eye(3))


def test_raw_pair_undoes_the_rectification():
    write_stereo_bag(name="image_raw")
    rig = read_captures("a.bag").frames[0].rig
    assert RIGHT_ROTATION @ (rig.rotation_matrix @ [1, 2, 3] + rig.translation) == pytest.approx([0.9, 2, 3])


def test_unnamed_pair_needs_its_topics():
    write_stereo_bag(("first", "second"), source="")
    with pytest.raises(ConfigurationError, match="`right_topic`"):
        read_captures("a.bag", labels="stereo")
    frame = read_captures("a.bag", right_topic="/second/image_rect").frames[0]
    assert frame.right_image and frame.rig is None


def test_unsynchronized_pair_raises():
    write_stereo_bag(right_delay=0.03)
    with pytest.raises(DataError, match=r"0\.03 s"):
        read_captures("a.bag")


@pytest.mark.parametrize(("depth_frame", "expected"), [("color", [True, False]), ("disconnected", [False, False])])
def test_stereo_labels_keep_images_without_depth(depth_frame, expected):
    with BagWriter("a.bag") as bag:
        bag.write_image(DEPTH_TOPIC, depth_frame, WALL_MILLIMETRES, "16UC1")
        for time in range(2):
            bag.write_image(COLOR_TOPIC, "color", GRAY_IMAGE, "rgb8", time)
            bag.write_image("/second/image", "second", GRAY_IMAGE, "rgb8", time)
    assert [bool(frame.depth) for frame in read_captures("a.bag", right_topic="/second/image").frames] == expected
