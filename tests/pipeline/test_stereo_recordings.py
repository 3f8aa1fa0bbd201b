"""Stereo calibration files, the layouts of stereo recordings, and the pairing of their images."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml

from thirdeye.common.errors import DataError
from thirdeye.pipeline.calibration.stereo import read_stereo_calibration
from thirdeye.pipeline.recordings.stereo_pairing import pair_stereo_timestamps

from .recording_files import open_recording, write_file
from .stereo_scenes import SIZE, make_raw_rig

RIG = make_raw_rig()
RIGHT_FROM_LEFT = np.vstack([np.column_stack([RIG.rotation_matrix, RIG.translation]), [0, 0, 0, 1]])
BODY_FROM_LEFT = np.array([[0, -1, 0, 0.1], [1, 0, 0, 0.2], [0, 0, 1, 0.3], [0, 0, 0, 1]])
BODY_FROM_RIGHT = BODY_FROM_LEFT @ np.linalg.inv(RIGHT_FROM_LEFT)
OPENCV_CAMERAS = RIG.left.matrix, np.array(RIG.left.distortion), RIG.right.matrix, np.array(RIG.right.distortion)


def assert_is_rig(rig):
    for actual, expected in (rig.left, RIG.left), (rig.right, RIG.right):
        assert actual.intrinsics == pytest.approx(expected.intrinsics)
        assert actual.distortion == pytest.approx(expected.distortion)
    assert rig.rotation + rig.translation == pytest.approx(RIG.rotation + RIG.translation, abs=1e-6)


def describe_camera(camera, **transforms):
    fields = {"intrinsics": list(camera.intrinsics), "distortion_coeffs": list(camera.distortion)}
    return fields | {"resolution": [160, 120]} | {name: matrix.tolist() for name, matrix in transforms.items()}


def write_kalibr(path):
    cameras = {"cam0": describe_camera(RIG.left), "cam1": describe_camera(RIG.right, T_cn_cnm1=RIGHT_FROM_LEFT)}
    write_file(path, yaml.safe_dump(cameras))


def write_opencv(path, **matrices):
    storage = cv2.FileStorage(path, cv2.FILE_STORAGE_WRITE)
    for name, matrix in matrices.items():
        storage.write(name, matrix)
    storage.release()


def test_kalibr_chain_is_read():
    write_kalibr("camchain.yaml")
    assert_is_rig(read_stereo_calibration(Path("camchain.yaml")))


def test_kalibr_imu_transforms_are_composed():
    left = describe_camera(RIG.left, T_cam_imu=np.linalg.inv(BODY_FROM_LEFT))
    right = describe_camera(RIG.right, T_cam_imu=np.linalg.inv(BODY_FROM_RIGHT))
    write_file("camchain.yaml", "\ufeff" + yaml.safe_dump({"cam0": left, "cam1": right}).replace("\n", "\r\n"))
    assert_is_rig(read_stereo_calibration(Path("camchain.yaml")))


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("stereo.yml", "K1 D1 K2 D2"),
        ("stereo.xml", "cameraMatrixL distCoeffsL cameraMatrixR distCoeffsR"),
        ("stereo.json", "left_mtx left_dist right_mtx right_dist"),
    ],
)
def test_opencv_spellings_are_read(path, names):
    cameras = dict(zip(names.split(), OPENCV_CAMERAS, strict=True))
    write_opencv(path, **cameras, R=RIG.rotation_matrix, T=np.array(RIG.translation), R1=np.eye(3), P1=np.eye(3, 4))
    assert_is_rig(read_stereo_calibration(Path(path)))


def test_opencv_extrinsics_are_read_beside_intrinsics():
    write_opencv("intrinsics.yml", **dict(zip(("M1", "D1", "M2", "D2"), OPENCV_CAMERAS, strict=True)))
    with pytest.raises(DataError, match="'T'"):
        read_stereo_calibration(Path("intrinsics.yml"))
    write_opencv("extrinsics.yml", R=cv2.Rodrigues(RIG.rotation_matrix)[0], T=np.array(RIG.translation))
    assert_is_rig(read_stereo_calibration(Path("intrinsics.yml")))


def test_ros_pair_inverts_stereo_rectify():
    translation = np.reshape(RIG.translation, (3, 1))
    *matrices, _, _, _ = cv2.stereoRectify(*OPENCV_CAMERAS, SIZE[::-1], RIG.rotation_matrix, translation)
    for index, (name, camera) in enumerate([("left.yaml", RIG.left), ("RIGHT.yaml", RIG.right)]):
        fields = describe_camera(camera, rectification_matrix=matrices[index], projection_matrix=matrices[index + 2])
        write_file(name, yaml.safe_dump(fields))
    assert_is_rig(read_stereo_calibration(Path("left.yaml")))


def test_single_camera_is_no_rig():
    write_file("camera.json", json.dumps({"fx": 9, "fy": 9, "cx": 4, "cy": 3, "k1": 0.1, "k2": 0.2, "p1": 0, "p2": 0}))
    assert read_stereo_calibration(Path("camera.json")) is None


def test_scaled_rotation_is_rejected():
    cameras = dict(zip(("M1", "D1", "M2", "D2"), OPENCV_CAMERAS, strict=True))
    write_opencv("stereo.yml", **cameras, R=2 * np.eye(3), T=np.array(RIG.translation))
    with pytest.raises(DataError, match="rotation matrix"):
        read_stereo_calibration(Path("stereo.yml"))


def test_real_kalibr_fisheye_pair_is_read(samples):
    rig = read_stereo_calibration(samples / "recordings/calibration/kalibr/4seasons/camchain.yaml")
    assert rig.left.fisheye and rig.translation[0] == pytest.approx(-0.3005, abs=1e-4)


@pytest.mark.parametrize("root", ["rec", "rec/mav0"])
def test_euroc_pairs_by_timestamp(root):
    start = 1403715273262142976
    for name, camera, transform, delay in (
        ("cam0", RIG.left, BODY_FROM_LEFT, 0),
        ("cam1", RIG.right, BODY_FROM_RIGHT, 999),
    ):
        write_file(f"rec/mav0/{name}/sensor.yaml", yaml.safe_dump(describe_camera(camera, T_BS=transform)))
        for index in range(name == "cam1", 4):
            write_file(f"rec/mav0/{name}/data/{start + 50_000_000 * index + delay}.png", index, SIZE)
    dataset, frames = open_recording(root)
    assert [dataset.read_image(frame).max() for frame in frames] == [1, 2, 3]
    assert frames[0].right_image.endswith(f"cam1/data/{start + 50_000_999}.png")
    assert sum(dataset.counts.excluded.values()) == 1
    assert_is_rig(frames[0].rig)


@pytest.mark.parametrize(
    ("left", "right"), [("{}.png", "{}.JPG"), ("left_{}.png", "right_{}.png"), ("a/{}L.png", "a/{}R.png")]
)
def test_left_and_right_pair_by_name(left, right):
    for index in 2, 10:
        write_file(f"rec/Left/{left.format(index)}", index, SIZE)
        write_file(f"rec/Right/{right.format(index)}", index, SIZE)
    write_kalibr("rec/camchain.yaml")
    dataset, frames = open_recording()
    assert [frame.right_image for frame in frames] == [f"Right/{right.format(index)}" for index in (2, 10)]
    assert dataset.read_geometry(frames[0]).calibration == RIG.left


def test_user_calibration_replaces_the_recordings():
    for side in "left", "right":
        write_file(f"rec/{side}/0.png", 0, SIZE)
    write_file("rec/stereo.yaml", "{damaged")
    write_kalibr("camchain.yaml")
    dataset, (frame,) = open_recording(camera=Path("camchain.yaml"))
    assert dataset.read_geometry(frame).calibration == RIG.left
    assert_is_rig(dataset.read_user_rig())


def test_unpaired_names_are_an_error():
    write_file("rec/left/a.png", 0)
    write_file("rec/right/b.png", 0)
    with pytest.raises(DataError, match="Only 0 of 1 image"):
        open_recording()


def test_timestamp_offset_is_named():
    left = [0.1 * index for index in range(5)]
    right = [seconds + 0.02 for seconds in left[1:]]
    with pytest.raises(DataError, match=r"not synchronised.* 0\.02 s"):
        pair_stereo_timestamps(left, right, None, "rec")
    assert pair_stereo_timestamps(left, right, 0.03, "rec") == [None, 0, 1, 2, 3]
