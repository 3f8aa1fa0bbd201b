"""Matching and decoding CameraInfo."""

import pytest

from .bag_files import (
    COLOR_TOPIC,
    DEPTH_TOPIC,
    GRAY_IMAGE,
    INTRINSICS,
    WALL_MILLIMETRES,
    BagWriter,
    build_step_depth,
    find_step_edge,
    read_captures,
    read_depth,
)


def test_roi_and_binning_select_the_depth_region():
    with BagWriter("a.bag") as bag:
        # Sensor columns 40 to 167 binned by 2: the principal point, at the sensor's center, is 44 px from the left.
        sensor = {"intrinsics": (100, 100, 127.5, 95.5), "size": (192, 256), "binning": 2}
        bag.write_info("/cam/color/camera_info", "color", **sensor, roi=(40, 48, 96, 128))
        bag.write_info("/cam/aligned_depth_to_color/camera_info", "color")
        bag.write_image(COLOR_TOPIC, "color", GRAY_IMAGE, "rgb8")
        bag.write_image(DEPTH_TOPIC, "color", build_step_depth(), "32FC1")
    assert read_captures("a.bag").frames[0].calibration.intrinsics == pytest.approx((50, 50, 43.5, 23.5))
    assert find_step_edge(read_depth("a.bag")) == pytest.approx(44, abs=1)


def test_calibration_keeps_the_rounding_of_existing_caches():
    with BagWriter("a.bag") as bag:
        bag.write_info("/cam/color/camera_info", "color", (50, 50, 31.7, 15.9), k1=-0.1)
        bag.write_image(COLOR_TOPIC, "color", GRAY_IMAGE, "rgb8")
        bag.write_image(DEPTH_TOPIC, "color", WALL_MILLIMETRES, "16UC1")
    assert read_captures("a.bag").frames[0].calibration.intrinsics[2:] == (31.700000000000003, 15.899999999999999)


def test_camera_info_is_matched_by_frame_id():
    with BagWriter("a.bag") as bag:
        bag.write_info("/cam/camera_info", "infrared", (30, 30, 31.5, 23.5))
        bag.write_info("/calibration/color", "color")
        bag.write_image("/cam/image_raw", "color", GRAY_IMAGE, "rgb8")
        bag.write_image(DEPTH_TOPIC, "color", WALL_MILLIMETRES, "16UC1")
    assert read_captures("a.bag").frames[0].calibration.intrinsics == INTRINSICS


@pytest.mark.parametrize(
    ("name", "is_distorted"), [("image_rect_color", False), ("rect/image", False), ("image_color_corrected", True)]
)
def test_only_rectified_topics_omit_distortion(name, is_distorted):
    with BagWriter("a.bag") as bag:
        bag.write_info("/cam/camera_info", "color", k1=-0.1)
        bag.write_image(f"/cam/{name}", "color", GRAY_IMAGE, "rgb8")
        bag.write_image("/cam/depth", "color", WALL_MILLIMETRES, "16UC1")
    assert read_captures("a.bag").frames[0].calibration.distorted == is_distorted


@pytest.mark.parametrize("info_delay", [0, -0.5])
def test_each_frame_uses_its_camera_info(info_delay):
    with BagWriter("a.bag") as bag:
        for time, focal in enumerate([0, 50, 60, 50], 1):  # the driver starts uncalibrated
            bag.write_info("/cam/color/camera_info", "color", (focal, focal, 31.5, 23.5), time=time + info_delay)
            bag.write_image(COLOR_TOPIC, "color", GRAY_IMAGE, "rgb8", time)
            bag.write_image(DEPTH_TOPIC, "color", WALL_MILLIMETRES, "16UC1", time)
    assert [frame.calibration.intrinsics.fx for frame in read_captures("a.bag").frames] == [50, 50, 60, 50]
