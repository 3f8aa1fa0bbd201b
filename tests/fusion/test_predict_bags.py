"""`predict` on bags, and its `bag` format. Outputs are read back with rosbags."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from rosbags.highlevel import AnyReader
from scipy.spatial.transform import Rotation

import thirdeye
from thirdeye.common.errors import OutputError
from thirdeye.common.geometry.calibration import Calibration
from thirdeye.fusion.sparse_depth.points import SparseDepth
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.recordings.bag_stream import BagStream
from thirdeye.pipeline.recordings.ros.depth_writer import open_depth_bag
from thirdeye.pipeline.recordings.ros.pairing import MessageTime
from thirdeye.pipeline.recordings.ros.storage import find_bags, open_bag

from ..pipeline.ros.bag_files import (
    BASE_FROM_OPTICAL,
    COLOR_TOPIC,
    DEPTH_TOPIC,
    GRAY_IMAGE,
    INTRINSICS,
    SIZE,
    WALL_MILLIMETRES,
    BagWriter,
    build_scene,
    render_view,
    write_numbered_bag,
)

SCAN_ANGLES = np.radians(np.arange(-180, 180, 1.0))


def read_messages(path):
    """Return the record time and the message of each record, by the last component of its topic."""
    messages = {}
    with AnyReader([Path(path)]) as reader:
        for connection, record_time, data in reader.messages():
            message = reader.deserialize(data, connection.msgtype)
            messages.setdefault(connection.topic.rpartition("/")[2], []).append((record_time, message))
    return messages


def decode_depth_image(message):
    assert (message.encoding, message.is_bigendian, message.step) == ("32FC1", 0, 4 * message.width)
    return message.data.view("<f4").reshape(message.height, message.width)


def stream_frames(path, **options):
    with open_bag(find_bags(Path(path)), Path()) as reader:
        return list(BagStream(reader, DatasetOptions(**options), None).iterate_frames())


@pytest.mark.parametrize(("path", "output"), [("walk.bag", "out/walk.depth.bag"), ("walk", "out/walk.depth.mcap")])
def test_rendered_bag_with_2d_lidar_round_trips(cli, trained_run, path, output):
    views, expected_points = {time: render_view(time) for time in (0.4, 0.5, 0.6)}, []
    laser_position = np.array([0, 0.1, 0])  # in the camera's frame
    beams = np.column_stack([np.cos(SCAN_ANGLES), np.sin(SCAN_ANGLES), 0 * SCAN_ANGLES]) @ BASE_FROM_OPTICAL
    with BagWriter(path, "SQLITE3") as bag:
        bag.write_transform("color", "laser", laser_position, BASE_FROM_OPTICAL.T)
        bag.write_info("/cam/color/camera_info", "color", views[0.4].intrinsics, views[0.4].depth.shape)
        for time, view in views.items():
            origin = view.camera.position + view.camera.rotation @ laser_position
            directions = (view.camera.rotation @ beams.T).astype("f4")[:, None]
            ranges = build_scene().tracer.cast_rays(origin, directions).distance[0]
            bag.write_scan("/scan", "laser", SCAN_ANGLES, ranges, time)
            bag.write_image(COLOR_TOPIC, "color", view.rgb, "rgb8", time + 0.02, stamp=time)
            x, y, z = (laser_position + beams * ranges[:, None])[beams[:, 2] > 0.1].T
            fx, fy, cx, cy = view.intrinsics
            expected_points.append(np.column_stack([fx * x / z + cx, fy * y / z + cy, z]))

    options = "--sparse-depth /scan --sparse-depth-std 0.01 --format bag,color --out out --run"
    (result,) = cli.json("predict", path, options, trained_run)["inputs"]
    assert result["focal_source"] == "recording" and min(result["sparse_point_counts"]) > 40

    model, messages = thirdeye.load(trained_run, intrinsics=views[0.4].intrinsics), read_messages(output)
    sparse_depth = [SparseDepth(points, 0.01) for points in expected_points]
    predictions = model.video([view.rgb for view in views.values()], sparse_depth=sparse_depth)
    records = zip(views.items(), predictions, messages["image_rect"], messages["camera_info"], strict=True)
    for (time, view), prediction, (record_time, image), (_, info) in records:
        stamp = image.header.stamp.sec + image.header.stamp.nanosec / 1e9
        assert (stamp, record_time / 1e9) == pytest.approx((100 + time, 100.02 + time), abs=1e-9)
        assert image.header == info.header and image.header.frame_id == "color"
        assert getattr(info, "K" if path.endswith(".bag") else "k")[[0, 4, 2, 5]] == pytest.approx(view.intrinsics)
        depth = decode_depth_image(image)
        np.testing.assert_allclose(depth, prediction.depth, rtol=1e-3)
        columns, rows = prediction.sparse_points[:, :2].round().astype(int).T
        assert np.median(np.abs(depth / view.depth - 1)[rows, columns]) < 0.05


def test_bag_without_sparse_depth_is_predicted_as_a_video(cli, trained_run):
    with BagWriter("logs/a.bag") as bag:
        for time, (focal, step) in enumerate([(50, 1), (50, 1), (60, 1), (30, 2)]):
            image = bag.build_image(render_view(0.5, size=SIZE).rgb[::step, ::step], "rgb8", "color", time)
            image.data = image.data[: 10 if time == 1 else None]
            intrinsics = focal, focal, 32 / step, 24 / step
            bag.write_info("/cam/color/camera_info", "color", intrinsics, (image.height, image.width), time=time)
            bag.write_message(COLOR_TOPIC, time, image)
    for _ in range(2):  # the output bag is not an input of the second call
        result = cli("predict logs --format npy,color,bag --out logs --json --run", trained_run)
    (metadata,), messages = json.loads(result.stdout)["inputs"], read_messages("logs/a.depth.bag")
    assert metadata["skipped_frames"] == [1] and "1 corrupt frame" in result.stderr
    assert metadata["stamps"] == [seconds * 10**9 for seconds in (100, 102, 103)]
    assert [info.K[0] for _, info in messages["camera_info"]] == [50, 60, 30]
    for index, (_, image) in enumerate(messages["image_rect"]):
        assert np.array_equal(decode_depth_image(image), np.load(f"logs/a/{index:06d}.npy"))


def test_outputs_of_two_image_topics_are_both_kept(cli, trained_run):
    with BagWriter("rig") as bag:
        for topic in "/front/image", "/rear/image":
            bag.write_image(topic, topic.split("/")[1], GRAY_IMAGE, "rgb8")
    assert "--image-topic" in cli.fails("predict rig --out out --run", trained_run)
    for side in "front", "rear", "front":
        cli(f"predict rig --image-topic {side}/image --format bag --out out --run", trained_run)
    frame_ids = [read_messages(path)["image_rect"][0][1].header.frame_id for path in Path("out").glob("*.mcap")]
    assert sorted(frame_ids) == ["front", "rear"]


def test_unknown_topic_error_lists_the_choices(cli, trained_run):
    write_numbered_bag("a.bag", [0])
    message = cli.fails("predict a.bag --sparse-depth /scan --out out --run", trained_run)
    assert f"--sparse-depth to one of {DEPTH_TOPIC}" in message


def test_foreign_bag_is_not_replaced(cli):
    write_numbered_bag("a.bag", [0])
    Path("a.depth.bag").write_text("user data")
    assert "a.depth.bag" in cli.fails("predict a.bag --format bag --out .")
    with pytest.raises(OutputError, match=r"a\.depth\.bag"), open_depth_bag(Path("a.depth.bag")):
        pass
    assert Path("a.depth.bag").read_text() == "user data" and len(list(Path().iterdir())) == 2


@pytest.mark.parametrize("is_fisheye", [False, True])
def test_distorted_depth_is_written_as_a_pinhole_image(is_fisheye):
    distortion, intrinsics = np.array([0.05 if is_fisheye else -0.2, 0.03, 0, 0]), (200, 200, 159.5, 119.5)
    calibration = Calibration(intrinsics=intrinsics, size=(240, 320), distortion=tuple(distortion), fisheye=is_fisheye)
    pixels = np.indices((240, 320), float)[::-1].reshape(2, -1).T[:, None]
    undistort_points = cv2.fisheye.undistortPoints if is_fisheye else cv2.undistortPoints
    x, y = undistort_points(pixels, calibration.matrix, distortion).reshape(240, 320, 2).transpose(2, 0, 1)
    with open_depth_bag(Path("a.mcap")) as writer:  # the plane 0.3 x + 0.2 y + z = 2
        writer.write_depth(np.float32(2 / (0.3 * x + 0.2 * y + 1)), calibration, MessageTime(0, 0), None)
    messages = read_messages("a.mcap")
    depth, info = decode_depth_image(messages["image_rect"][0][1]), messages["camera_info"][0][1]
    rows, columns = np.indices(depth.shape)
    distance = depth * (0.3 * (columns - info.p[2]) / info.p[0] + 0.2 * (rows - info.p[6]) / info.p[5] + 1)
    assert not info.d.any() and np.isfinite(depth).mean() > 0.6
    assert np.nanquantile(np.abs(distance - 2), 0.95) < 0.02


def test_right_camera_gets_its_own_frame(cli, trained_run):
    with BagWriter("a") as bag:
        bag.write_info("/left/camera_info", "optical")
        bag.write_info("/right/camera_info", "optical", baseline=0.12)
        for side in "left", "right":
            bag.write_image(f"/{side}/image_rect", "optical", GRAY_IMAGE, "rgb8")
    cli("predict a --image-topic /right/image_rect --format bag --out out --run", trained_run)
    messages = read_messages("out/a.depth.mcap")
    (entry,) = messages["tf_static"][0][1].transforms
    assert (entry.header.frame_id, entry.transform.translation.x) == ("optical", pytest.approx(0.12))
    assert entry.child_frame_id == messages["image_rect"][0][1].header.frame_id


def test_each_image_gets_the_nearest_depth_message():
    with BagWriter("a") as bag:  # written topic by topic, at 20 Hz and at 5 Hz with a gap
        for index in range(16):
            bag.write_image(COLOR_TOPIC, "color", GRAY_IMAGE, "rgb8", index / 20 + 0.01)
        for index in 0, 1, 2:
            bag.write_image(DEPTH_TOPIC, "color", WALL_MILLIMETRES[::2, ::2] * (index + 1), "16UC1", index / 5)
    frames = stream_frames("a", depth_topic=DEPTH_TOPIC)
    depths = [0 if frame.points is None else frame.points[0, 2] for frame in frames]
    assert depths == [2] * 2 + [4] * 4 + [6] * 5 + [0] * 5
    assert frames[0].points[[0, -1], :2].tolist() == [[0.5, 0.5], [62.5, 46.5]]


@pytest.mark.parametrize("time_increment", [0, 0.04])
def test_odometry_compensates_the_time_offset(time_increment):
    """The robot turns left at 1 rad/s. Two posts, 2 m away, are at 0 and 0.3 rad from its heading at time 1."""
    beam_times = 0.96 + time_increment * np.arange(2)
    with BagWriter("a.bag") as bag:
        bag.write_transform("base", "color", (0, 0, 0), BASE_FROM_OPTICAL)
        bag.write_info("/cam/color/camera_info", "color")
        for time in 0.85, 0.95, 1.05:
            bag.write_transform("map", "odom", (time, 0, 0), topic="/tf", time=time)  # localization, not motion
            bag.write_transform("odom", "base", (5, 0, 0), Rotation.from_euler("z", time).as_matrix(), "/tf", time)
        bag.write_scan("/scan", "base", np.array([0, 0.3]) + 1 - beam_times, [2, 2], 0.96, time_increment)
        bag.write_image(COLOR_TOPIC, "color", GRAY_IMAGE, "rgb8", 1)
    fx, _, cx, cy = INTRINSICS
    expected = [[cx, cy, 2], [cx - fx * np.tan(0.3), cy, 2 * np.cos(0.3)]]
    np.testing.assert_allclose(stream_frames("a.bag", depth_topic="/scan")[0].points, expected, atol=0.01)
