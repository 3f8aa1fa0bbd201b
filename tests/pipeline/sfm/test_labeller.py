from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from thirdeye.common.errors import ConfigurationError, DataError
from thirdeye.pipeline.labels.sfm import ground_scale
from thirdeye.pipeline.labels.sfm.clips import divide_into_clips
from thirdeye.pipeline.labels.sfm.pose_scale import fit_similarity_scale
from thirdeye.pipeline.recordings.capture import TrackedFrame, TrackedVideo

from ..recording_files import write_file
from ..ros.bag_files import COLOR_TOPIC, BagWriter
from .box_room import (
    CAMERA,
    CAMERA_HEIGHT,
    FRAME_COUNT,
    compute_depth_ratios,
    get_position,
    label_recording,
    render_frame,
    write_poses,
    write_walk,
)

POSITIONS = np.array([get_position(index) for index in range(FRAME_COUNT)])


def assert_metric_label(labeller, frame, index, tolerance=0.03, **motion):
    ratios = compute_depth_ratios(labeller, frame, index, **motion)
    assert labeller.metric and len(ratios) > 120 * 160 / 3
    assert np.median(ratios) == pytest.approx(1, abs=tolerance) and np.mean(np.abs(ratios - 1) < 0.1) > 0.9


def test_poses_rescale_a_stored_reconstruction():
    write_walk()
    labeller, unscaled_frames, computed_keys = label_recording()
    assert len(unscaled_frames) == FRAME_COUNT and len(computed_keys) == 1 and not labeller.metric

    labeller, frames, computed_keys = label_recording(poses=write_poses(POSITIONS[:, [2, 0, 1]] + 50))
    assert_metric_label(labeller, frames[4], 4)
    assert not computed_keys and frames[4].ground_truths != unscaled_frames[4].ground_truths

    for positions, message in (
        (np.random.default_rng(0).permutation(POSITIONS), "disagree"),
        (0 * POSITIONS, "disagree"),
        (1000 * POSITIONS, "metres"),
        (POSITIONS[1:], "7 poses for 8 frames"),
    ):
        with pytest.raises(DataError, match=message):
            label_recording(poses=write_poses(positions))


def test_labels_are_on_distorted_pixels():
    camera = CAMERA.model_copy(update={"distortion": (-0.15, 0.02, 0, 0)})
    write_walk(camera=camera)
    labeller, frames, _ = label_recording(intrinsics=None, camera=camera, poses=write_poses(POSITIONS))
    assert_metric_label(labeller, frames[3], 3, camera=camera)


def test_camera_height_sets_the_scale(monkeypatch):
    probability = np.zeros((30, 40), "f4")
    probability[23:] = 1  # the floor, as the layout cue finds it
    monkeypatch.setattr(ground_scale, "_predict_ground", lambda *_: probability)
    write_walk()
    versions = {"layout": SimpleNamespace(compute_fingerprint=str, specialist="test")}
    labeller, frames, _ = label_recording(versions=versions, camera_height=CAMERA_HEIGHT)
    assert_metric_label(labeller, frames[4], 4, tolerance=0.05)

    probability[:] = 0
    versions["layout"].compute_fingerprint = len
    with pytest.raises(DataError, match="found none"):
        label_recording(versions=versions, camera_height=CAMERA_HEIGHT)
    with pytest.raises(ConfigurationError, match="'layout'"):
        label_recording(camera_height=CAMERA_HEIGHT)


def test_focal_length_is_estimated():
    write_walk(turn=3)
    labeller, frames, _ = label_recording(intrinsics=None)
    assert labeller.dataset.read_geometry(frames[0]).intrinsics.fx == pytest.approx(220, rel=0.05)


def test_metric_scale_needs_an_observable_focal_length():
    write_walk(turn=0)
    with pytest.raises(DataError, match="never turns"):
        label_recording(intrinsics=None, poses=write_poses(POSITIONS))
    labeller, frames, _ = label_recording(intrinsics=None)
    assert not labeller.dataset.read_geometry(frames[0]).calibrated


@pytest.mark.parametrize(
    ("turn", "intrinsics", "message"),
    [(0, CAMERA.intrinsics, "stands still"), (3, CAMERA.intrinsics, "only rotates"), (3, None, "only rotates")],
)
def test_camera_without_translation_raises(turn, intrinsics, message):
    write_walk(speed=0, turn=turn)
    with pytest.raises(DataError, match=message):
        label_recording(intrinsics=intrinsics)


def test_short_path_raises():
    write_walk(speed=0.25, turn=3)
    with pytest.raises(DataError, match=r"too little parallax|only rotates"):
        label_recording()


def test_sub_models_are_used_and_other_frames_counted():
    images = [render_frame(index)[0] for index in range(FRAME_COUNT)]
    for index, image in enumerate([*images, images[-1], 0 * images[0], *images[::-1]]):
        write_file(f"rec/{index:02d}.png", image)
    labeller, frames, _ = label_recording(hold_out=False)
    assert [int(frame.id) for frame in frames] == [*range(8), *range(10, 18)]
    assert labeller.dataset.counts.excluded == {"the camera stands still": 1, "not registered by SfM": 1}
    assert label_recording()[1][-1].split == "test"


def test_unreadable_frame_is_kept_for_extract_to_report():
    write_walk()
    Path("rec/03.png").write_bytes(Path("rec/03.png").read_bytes()[:2000])
    labeller, frames, _ = label_recording()
    assert len(frames) == FRAME_COUNT and labeller.compute_label(frames[4]).depth.any()
    with pytest.raises(DataError, match=r"03\.png"):
        labeller.compute_label(frames[3])


def test_bag_takes_scale_from_a_topic():
    with BagWriter("walk") as bag:
        bag.write_info("/cam/color/camera_info", "camera", CAMERA.intrinsics, CAMERA.size)
        bag.write_transform("base_link", "camera", (0.1, 0, 0.2))
        for index in range(FRAME_COUNT):
            time, header = index / 10, bag.build_header("odom", index / 10)
            bag.write_image(COLOR_TOPIC, "camera", render_frame(index)[0], "rgb8", time)
            bag.write_transform("odom", "base_link", POSITIONS[index], topic="/tf", time=time)
            bag.write_transform("map", "odom", (index // 4, 0, 0), topic="/tf", time=time)  # a relocalization
            point, orientation = bag.build("geometry_msgs/Point", *POSITIONS[index]), (0, 0, 0, 1)
            pose = bag.build("geometry_msgs/Pose", point, bag.build("geometry_msgs/Quaternion", *orientation))
            bag.write_message("/pose", time, bag.build("geometry_msgs/PoseStamped", header, pose))
    for topic in "pose", "/tf":
        labeller, frames, _ = label_recording("walk", intrinsics=None, poses=topic)
        assert_metric_label(labeller, frames[4], 4)
    with pytest.raises(ConfigurationError, match="/pose"):
        label_recording("walk", intrinsics=None, poses="/odom")


def test_lever_arm_does_not_bias_the_scale():
    angles = np.sin(np.linspace(0, 6, 30))
    rotations = np.array([[[np.cos(a), 0, -np.sin(a)], [0, 1, 0], [np.sin(a), 0, np.cos(a)]] for a in angles])
    centers = np.linspace((0, 0, 0), (1, 0, 0), 30)
    scale = fit_similarity_scale(centers, rotations, 0.5 * centers + (0, 0, 0.2) @ rotations)
    assert scale.factor == pytest.approx(0.5, rel=0.01) and scale.deviation < 0.02


def test_clips_are_bounded_and_partition_the_targets():
    frames = [TrackedFrame(str(index), index) for index in range(1000)]
    calibrations = {frame.image: CAMERA for frame in frames[::3]}
    clips = list(divide_into_clips(Path(), TrackedVideo([frames], 1000), calibrations))
    assert max(len(clip.frames) for clip in clips) <= 110
    assert [clip.frames[index].image for clip in clips for index in clip.target_indices] == list(calibrations)
