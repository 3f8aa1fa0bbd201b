"""Registering a bag's depth to its images. Expected depth is rendered, or worked by hand."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from thirdeye.common.errors import DataError
from thirdeye.common.geometry.calibration import Calibration
from thirdeye.pipeline import rendering

from .bag_files import (
    BASE_FROM_OPTICAL,
    COLOR_TOPIC,
    DEPTH_TOPIC,
    GRAY_IMAGE,
    IDENTITY,
    INTRINSICS,
    WALL_MILLIMETRES,
    BagWriter,
    build_scene,
    build_step_depth,
    find_step_edge,
    read_captures,
    read_depth,
    read_frames,
    render_view,
)


def compute_inlier_fraction(depth, expected):
    return np.mean(np.abs(depth / expected - 1)[depth > 0] < 0.01)


def write_two_camera_bag(path, has_transform=True):
    rotation, position = Rotation.from_euler("xyz", [2, -3, 1], degrees=True).as_matrix(), np.array([0.08, 0.01, -0.1])
    color = render_view(0.5, size=(240, 320))
    pose = rendering.Camera(color.camera.position + color.camera.rotation @ position, color.camera.rotation @ rotation)
    sensor = rendering.render(build_scene(), pose, (360, 400))
    with BagWriter(path) as bag:
        if has_transform:
            bag.write_transform("color", "sensor", position, rotation)
        bag.write_info("/usb/camera_info", "color", color.intrinsics, (240, 320))
        bag.write_info("/cam/aligned_depth_to_color/camera_info", "sensor", sensor.intrinsics, (360, 400))
        bag.write_image(DEPTH_TOPIC, "sensor", np.rint(1000 * sensor.depth).astype("u2"), "16UC1", 0.5)
        bag.write_image("/usb/image_raw", "color", color.rgb, "rgb8", 0.51)
    return color


def test_depth_aligned_to_another_camera_is_registered():
    color = write_two_camera_bag("a.bag")
    ((_, depth, _),) = read_frames("a.bag")
    assert (depth > 0).mean() > 0.8 and compute_inlier_fraction(depth, color.depth) > 0.98


def test_missing_transform_is_an_error():
    with BagWriter("a.bag") as bag:
        bag.write_image("/usb/image_raw", "usb", GRAY_IMAGE, "rgb8")
        bag.write_image(DEPTH_TOPIC, "color", WALL_MILLIMETRES, "16UC1")
    with pytest.raises(DataError, match=r"'color'.*'usb'.*no transform"):
        read_captures("a.bag")


@pytest.mark.parametrize("has_depth_info", [False, True])
@pytest.mark.parametrize(
    ("right_frame", "info_baseline", "transform_baseline"),
    [("b", 0.12, 0.12), ("b", 0, 0.12), ("b", 0.12, None), ("b", 0.12, 0), ("a", 0.12, None)],
)
def test_stereo_baseline_is_applied_once(right_frame, info_baseline, transform_baseline, has_depth_info):
    with BagWriter("a.bag") as bag:
        if transform_baseline is not None:
            bag.write_transform("a", "b", (transform_baseline, 0, 0))
        if has_depth_info:
            bag.write_info("/stereo/depth/camera_info", "a")
        bag.write_info("/stereo/left/camera_info", "a")
        bag.write_info("/stereo/right/camera_info", right_frame, baseline=info_baseline)
        bag.write_image("/stereo/left/image_rect", "a", GRAY_IMAGE, "rgb8")
        bag.write_image("/stereo/right/image_rect", right_frame, GRAY_IMAGE, "rgb8")
        bag.write_image("/stereo/depth/depth_registered", "a", build_step_depth(), "32FC1")
    assert np.array_equal(read_depth("a.bag", image_topic="/stereo/left/image_rect"), build_step_depth())
    # The disparity is 50 px * 0.12 m / 0.75 m = 8 px.
    assert find_step_edge(read_depth("a.bag", image_topic="/stereo/right/image_rect")) == pytest.approx(24, abs=1)


def write_realsense_bag(model):
    depth_stream, color_stream = "/device_0/sensor_0/Depth_0", "/device_0/sensor_1/Color_0"
    with BagWriter("a.bag") as bag:
        bag.write_message("/device_0/sensor_0/option/Depth Units/value", 0, bag.build("std_msgs/Float32", 0.00025))
        bag.write_info(f"{depth_stream}/info/camera_info", "", model="Brown Conrady")
        bag.write_info(f"{color_stream}/info/camera_info", "", model=model, k1=-0.055)
        bag.write_message(f"{depth_stream}/tf/0", 0, bag.build_transform(IDENTITY, (0, 0, 0)))
        bag.write_message(f"{color_stream}/tf/0", 0, bag.build_transform(IDENTITY, (-0.06, 0, 0)))
        bag.write_image(f"{depth_stream}/image/data", "0", (4000 * build_step_depth()).astype("u2"), "mono16")
        bag.write_image(f"{color_stream}/image/data", "0", GRAY_IMAGE, "rgb8")


def test_realsense_sdk_bag_uses_its_unit_pose_and_distortion():
    write_realsense_bag("Inverse Brown Conrady")
    assert read_captures("a.bag").frames[0].calibration.distortion[0] == -0.055
    assert find_step_edge(read_depth("a.bag").round(4)) == pytest.approx(28, abs=1)


def test_user_camera_overrides_invalid_camera_info():
    write_realsense_bag("double_sphere")
    with pytest.raises(DataError, match=r"double_sphere.*`camera`"):
        read_captures("a.bag")
    depth = read_depth("a.bag", Calibration(intrinsics=INTRINSICS))
    assert find_step_edge(depth.round(4)) == pytest.approx(28, abs=1)


def test_lidar_is_projected_through_dynamic_transforms():
    color = render_view(0.5, "street", (480, 640))
    # The robot's axes are x forward, y left, z up. The lidar rotates on a mount, whose pose is in /tf.
    optical, camera_position, lidar_position = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]]), [0.3, 0.1, 0], [0, 0, 0.2]
    robot = color.camera.rotation @ optical.T
    origin = color.camera.position + robot @ np.subtract(lidar_position, camera_position)
    azimuth, elevation = np.meshgrid(np.radians(np.arange(0, 360, 0.5)), np.radians(np.arange(-20, 8, 0.7)))
    beams = np.stack([np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)])
    mount = Rotation.from_euler("z", 40, degrees=True).as_matrix()
    ranges = build_scene("street").tracer.cast_rays(origin, np.tensordot(robot @ mount, beams, 1).astype("f4")).distance
    with BagWriter("a") as bag:
        bag.write_transform("base", "color", camera_position, optical)
        bag.write_info("/front/camera_info", "color", color.intrinsics, (480, 640))
        bag.write_transform("base", "lidar", lidar_position, topic="/tf", time=0.1)
        bag.write_transform("base", "lidar", lidar_position, mount, topic="/tf", time=0.5)
        bag.write_cloud("/points", "lidar", (beams * np.where(ranges < 40, ranges, np.nan)).reshape(3, -1).T, 0.5)
        bag.write_image("/front/image_raw", "color", color.rgb, "rgb8", 0.52)
    ((_, depth, _),) = read_frames("a")
    # The outliers are at depth edges, or are occluded from the camera.
    assert (depth > 0).sum() > 3000 and compute_inlier_fraction(depth, color.depth) > 0.95


@pytest.mark.parametrize("calibrated_sides", [(), ("left",), ("left", "right")])
def test_right_image_without_a_stated_baseline_raises(calibrated_sides):
    with BagWriter("stereo") as bag:
        for side in calibrated_sides:
            bag.write_info(f"/stereo/{side}/camera_info", "optical")
        for side in "left", "right":
            bag.write_image(f"/stereo/{side}/image_rect", "optical", GRAY_IMAGE, "rgb8")
        bag.write_image("/stereo/depth", "optical", WALL_MILLIMETRES, "16UC1")
    with pytest.raises(DataError, match="baseline"):
        read_depth("stereo", image_topic="/stereo/right/image_rect")
    assert read_depth("stereo", image_topic="/stereo/left/image_rect") == pytest.approx(2)


def test_other_camera_without_frame_ids_raises():
    with BagWriter("rig") as bag:
        for topic in "/usb/image_raw", COLOR_TOPIC:
            bag.write_image(topic, "", GRAY_IMAGE, "rgb8")
        bag.write_image(DEPTH_TOPIC, "", WALL_MILLIMETRES, "16UC1")
    with pytest.raises(DataError, match="empty frame_id"):
        read_depth("rig", image_topic="/usb/image_raw")
    assert read_depth("rig", image_topic=COLOR_TOPIC) == pytest.approx(2)


def test_laser_scan_is_depth_only_on_request():
    with BagWriter("a.bag") as bag:
        bag.write_transform("laser", "color", (0, 0, 0.2), BASE_FROM_OPTICAL)
        bag.write_info("/cam/color/camera_info", "color", (50, 50, 32, 24))
        bag.write_image(COLOR_TOPIC, "color", GRAY_IMAGE, "rgb8")
        angle = np.arctan(0.4)
        bag.write_scan("/scan", "laser", angle * np.arange(-1, 1.1, 0.5), [30, np.inf, 2, 0.05, 1 / np.cos(angle)])
    assert read_captures("a.bag").frames[0].depth is None
    depth = read_depth("a.bag", depth_topic="/scan")
    # The laser is 0.2 m below the camera: 5 px at 2 m, and 10 px at 1 m. Positive angles are to the left.
    assert np.argwhere(depth).tolist() == [[29, 32], [34, 12]] and depth[depth > 0] == pytest.approx([2, 1])
