from pathlib import Path

import numpy as np
import pytest

from thirdeye.common.errors import DataError
from thirdeye.pipeline.labels.sfm.pose_scale import PosedModel, fit_pose_scales, synchronize_trajectory
from thirdeye.pipeline.labels.sfm.reconstruction import SubModel
from thirdeye.pipeline.recordings.capture import TrackedFrame, TrackedVideo
from thirdeye.pipeline.recordings.trajectory import Trajectory, read_trajectory

from ..recording_files import write_file

POSITIONS = np.random.default_rng(0).normal(size=(4, 3))
START = 1_403_636_579
MATRIX = "1 0 0 {x}\n0 1 0 {y}\n0 0 1 {z}\n0 0 0 1\n"


def format_rows(row):
    return [row.format(x=x, y=y, z=z, t=START + index, n=index) for index, (x, y, z) in enumerate(POSITIONS)]


@pytest.mark.parametrize(
    ("header", "row", "has_timestamps"),
    [
        ("# ground truth\n# timestamp tx ty tz qx qy qz qw\n", "{t} {x} {y} {z} 0 0 0 1\n", True),
        ("\ufeff", "{t}\t{x}\t{y}\t{z}\t0\t0\t0\t1\r\n\r\n", True),
        ("#timestamp, p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q\n", "{t}000000000,{x},{y},{z},1\n", True),
        ("", "{t}000000000,{x},{y},{z},1" + ",0" * 12 + "\n", True),
        ("timestamp, frame, x, y, z, qx, qy, qz, qw\n", "{t}, {n}, {x}, {y}, {z}, 0, 0, 0, 1\n", True),
        ("Frame count,Pos x,Pos y,Pos z,Rot x,Rot y,Rot z,Rot w\n", "{n},{x},{y},{z},0,0,0,1\n", False),
        ("", "1 0 0 {x} 0 1 0 {y} 0 0 1 {z}\n", False),
        ("", MATRIX.replace("\n", " ") + "\n", False),
        ("", "{t} " + MATRIX.replace("\n", " ") + "\n", True),
        ("", MATRIX + "\n", False),
        ("", "{n} {n} 1\n" + MATRIX, False),
        ("", "{x} {y} {z} 0 0 0 1\n", False),
    ],
)
def test_text_formats(header, row, has_timestamps):
    write_file("poses.txt", header + "".join(format_rows(row)))
    positions, timestamps = read_trajectory(Path("poses.txt"))
    assert positions == pytest.approx(POSITIONS)
    assert timestamps - START == pytest.approx(range(4)) if has_timestamps else timestamps is None


def test_directory_and_array_of_matrices():
    for index, matrix in enumerate(format_rows(MATRIX), 8):
        write_file(f"pose/{index}.txt", matrix)
    np.save("poses.npy", [np.loadtxt(f"pose/{index}.txt") for index in range(8, 12)])
    for name in "pose", "poses.npy":
        assert read_trajectory(Path(name)).positions == pytest.approx(POSITIONS)


def test_oxts_velocity_is_integrated():
    write_file("oxts/timestamps.txt", "".join(f"2011-09-26 13:02:25.{tenths}00000000\n" for tenths in (0, 1, 3)))
    for index in range(3):
        write_file(f"oxts/data/{index}.txt", "0 " * 6 + "3 4 " + "0 " * 22)
    assert read_trajectory(Path("oxts")).positions[-1] == pytest.approx([1.2, 0.9, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no numeric"), ("1 2 3 4 5", "5 values"), ("1 2 3\n1 2", "different"), ("1 2 3\nx", "line 2")],
)
def test_invalid_file_raises(text, message):
    write_file("poses.txt", text)
    with pytest.raises(DataError, match=message):
        read_trajectory(Path("poses.txt"))


def test_gaps_are_not_interpolated():
    times = np.array([0, 0.1, 0.2, 0.3, 9, 9.1])
    positions = Trajectory(np.outer(times, [1, 2, 3]), times).interpolate_positions(np.array([-1, 0.15, 5, 9, 9.05]))
    assert positions[:, 1] == pytest.approx([np.nan, 0.3, np.nan, 18, 18.1], nan_ok=True)


def test_clocks_are_matched():
    video = TrackedVideo([[TrackedFrame("", index, index / 10) for index in range(100)]], 100)

    def synchronize_times(times):
        return synchronize_trajectory(Trajectory(np.zeros((len(times), 3)), times), video, "poses.txt").timestamps

    assert synchronize_times(np.arange(2, 8, 0.5))[0] == 2
    assert synchronize_times(np.arange(100.0)) is None  # frame numbers
    assert synchronize_times(START + np.arange(0, 10, 0.5))[0] == 0
    with pytest.raises(DataError, match=str(START)):
        synchronize_times(START + np.arange(0, 30, 0.5))


def test_delay_of_poses_is_estimated():
    def compute_positions(indices):
        return np.column_stack([np.sin(indices / 9), np.cos(indices / 5), 0 * indices])

    indices = np.arange(10, 50)
    model = SubModel(indices, np.tile(np.eye(3), (40, 1, 1)), compute_positions(indices), *[None] * 4)
    frames, trajectory = [TrackedFrame("", index) for index in range(60)], 2 * compute_positions(np.arange(60) - 3)
    assert fit_pose_scales([PosedModel(model, frames, Trajectory(trajectory))]) == [pytest.approx((2, 0), abs=1e-3)]


@pytest.mark.parametrize("separator", [";", "\t"])
def test_decimal_commas_are_read(separator):
    Path("poses.csv").write_text("t;x;y;z\n1,5;0,25;-2;3,5e-1\n2,5;1;2;3\n".replace(";", separator))
    trajectory = read_trajectory(Path("poses.csv"))
    assert trajectory.positions.tolist() == [[0.25, -2, 0.35], [1, 2, 3]]
    assert trajectory.timestamps.tolist() == [1.5, 2.5]


@pytest.mark.parametrize(
    ("text", "message"), [("x,y,z\nn/a,1,2\n3,4,5\n", "line 2"), ("t,x,y,z\n,1,2,3\n,4,5,6\n", "4 columns")]
)
def test_damaged_first_row_or_empty_column_raises(text, message):
    Path("poses.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_trajectory(Path("poses.csv"))
