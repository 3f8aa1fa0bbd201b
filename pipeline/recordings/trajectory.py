"""The path of a camera, from TUM, KITTI, EuRoC and matrix files. Only positions are read."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid

from ...common.errors import DataError
from ..media.files import list_files, translate_read_errors

MAX_POSE_INTERVAL = 2.0  # seconds or frames; positions are not interpolated over a longer gap, unless it is typical
_POSITION_HEADER_PATTERN = re.compile(r"(?:t|p|pos|position|p_rs_r|.*\.position)?[ _.]?([xyz])(?: ?[\[(]m[\])])?")
_TIME_HEADER_PATTERN = re.compile(r"(?:time|stamp|t$).*")
_NUMBER_PATTERN = re.compile(r"[-+]?[\d.]+(?:e[-+]?\d+)?", re.IGNORECASE)
_DECIMAL_COMMA_ROW_PATTERN = re.compile(r'(?:"?[-+]?\d+(?:,\d+)?(?:e[-+]?\d+)?"?(?:[\s;]+|$)){3,}', re.IGNORECASE)
_OXTS_VELOCITY_COLUMNS = [7, 6, 10]  # east, north and up
_COMMENT_PREFIXES = "#", "%"
_FORMAT_HINT = (
    "expected TUM's or EuRoC's timestamp x y z and a quaternion, KITTI's 12 numbers, 4x4 matrices, or a header that "
    "names x, y and z"
)


class Trajectory(NamedTuple):
    """The positions of a point that moves with the camera.

    Attributes:
        positions: (N, 3) metres, and NaN where tracking was lost.
        timestamps: (N,) seconds, or None if there is one position for each frame.
    """

    positions: np.ndarray
    timestamps: np.ndarray | None = None

    def interpolate_positions(self, times: np.ndarray) -> np.ndarray:
        """Return (M, 3) positions at `times`, (M,) seconds or else frame indices. They are NaN where unknown."""
        pose_times = np.arange(len(self.positions)) if self.timestamps is None else self.timestamps
        finite_indices = np.flatnonzero(np.isfinite(self.positions).all(1) & np.isfinite(pose_times))
        pose_times, first_indices = np.unique(pose_times[finite_indices], return_index=True)
        if len(pose_times) < 2:
            return np.full((len(times), 3), np.nan)
        axes = self.positions[finite_indices[first_indices]].T
        positions = np.column_stack([np.interp(times, pose_times, axis, np.nan, np.nan) for axis in axes])
        intervals = np.diff(pose_times)
        interval_indices = (np.searchsorted(pose_times, times) - 1).clip(0, len(intervals) - 1)
        is_in_gap = intervals[interval_indices] > max(MAX_POSE_INTERVAL, 3 * np.median(intervals))
        positions[is_in_gap & ~np.isin(times, pose_times)] = np.nan
        return positions


def read_trajectory(path: Path) -> Trajectory:
    """Read the trajectory at `path`: a text file, an .npy file, KITTI's oxts/, or a directory of one pose per file.

    Raises:
        DataError: `path` is missing, or is in none of the formats.
    """
    if not path.exists():
        raise DataError(f"Pose file not found: {path}. Correct `poses`. A topic needs a recording that is a bag.")
    with translate_read_errors(path, "poses"):
        if (path / "timestamps.txt").is_file() and (path / "data").is_dir():
            return _read_oxts(path)
        if path.is_dir():
            names = list_files(path, ".", (".txt",))
            names = [name for name in names if ".pose." in name.lower()] or names
            return _parse_table("\n".join((path / name).read_text("utf-8-sig") for name in names))
        if path.suffix.lower() == ".npy":
            array = np.atleast_2d(np.load(path)).astype(float)
            return _convert_rows(array.reshape(len(array), -1))
        return _parse_table(path.read_text("utf-8-sig", errors="replace"))


def _read_oxts(directory: Path) -> Trajectory:
    """Integrate the velocity of KITTI's inertial unit, since its GPS position jumps by decimetres between buildings."""
    names = list_files(directory, "data", (".txt",))
    rows = np.array([(directory / name).read_text("utf-8-sig").split() for name in names], float)
    lines = (directory / "timestamps.txt").read_text("utf-8-sig").strip().splitlines()
    times = np.array([line.strip() for line in lines], "datetime64[ns]")
    if rows.shape != (len(times), 30):
        raise ValueError(f"expected {len(times)} files of 30 values in data/, got the shape {rows.shape}")
    seconds = (times - times[0]) / np.timedelta64(1, "s")
    return Trajectory(cumulative_trapezoid(rows[:, _OXTS_VELOCITY_COLUMNS], seconds, axis=0, initial=0))


def _parse_table(text: str) -> Trajectory:
    header, rows = "", list[list[float]]()
    for line_number, line in enumerate(text.splitlines(), 1):
        if not (line := line.strip()):
            continue
        if _DECIMAL_COMMA_ROW_PATTERN.fullmatch(line):
            line = line.replace(",", ".")
        fields = re.findall(r'[^\s,;"\[\]]+', line)
        try:
            rows.append([float(field) for field in fields])
        except ValueError:
            is_comment = line.startswith(_COMMENT_PREFIXES)
            is_mostly_text = 2 * sum(bool(_NUMBER_PATTERN.fullmatch(field)) for field in fields) < len(fields)
            if not rows and (is_comment or is_mostly_text):
                header = line
            elif not is_comment:
                raise ValueError(f"line {line_number} is not numeric: {line!r:.80}") from None
    if not (rows := [row for row in rows if row]):
        raise ValueError(f"it has no numeric rows; {_FORMAT_HINT}")
    if [len(row) for row in rows] == [3, 4, 4, 4, 4] * (len(rows) // 5):  # Redwood's .log numbers each matrix
        rows = [row for row in rows if len(row) == 4]
    if len(lengths := {len(row) for row in rows}) > 1:
        raise ValueError(f"its rows have different numbers of values, {sorted(lengths)}")
    return _convert_named_columns(header, table := np.array(rows)) or _convert_rows(table)


def _convert_named_columns(header: str, table: np.ndarray) -> Trajectory | None:
    """Return the columns of `table` that `header` names as position and time, or None if it names no position."""
    is_comment, header = header.startswith(_COMMENT_PREFIXES), header.lstrip("#% ").rstrip(",; ").lower()
    names = [name.strip(' "') for name in (re.split("[,;]", header) if re.search("[,;]", header) else header.split())]
    matches = [_POSITION_HEADER_PATTERN.fullmatch(name) for name in names]
    axes = [match and match[1] for match in matches]
    if not set("xyz") <= set(axes) or (is_comment and len(names) != table.shape[1]):
        return None
    if len(names) != table.shape[1]:
        raise ValueError(f"its header names {len(names)} columns, but its rows have {table.shape[1]} values")
    time_columns = [index for index, name in enumerate(names) if _TIME_HEADER_PATTERN.fullmatch(name)]
    timestamps = _convert_to_seconds(table[:, time_columns[0]]) if time_columns else None
    return Trajectory(table[:, [axes.index(axis) for axis in "xyz"]], timestamps)


def _convert_rows(table: np.ndarray) -> Trajectory:
    """Return the trajectory in `table`, whose number of columns identifies the format."""

    def are_last_matrix_rows(rows: np.ndarray) -> bool:
        return bool(np.all((np.abs(rows - (0, 0, 0, 1)) < 1e-4) | ~np.isfinite(rows)))

    if table.shape[1] == 4 and len(table) % 4 == 0 and are_last_matrix_rows(table[3::4]):
        table = table.reshape(-1, 16)
    column_count = table.shape[1]
    if column_count == 16 and not are_last_matrix_rows(table[:, 12:]):
        raise ValueError("its 16 values are no 4x4 matrix in row-major order, whose last row is 0 0 0 1")
    if column_count in (12, 16):
        return Trajectory(table[:, [3, 7, 11]])
    if column_count == 13 or (column_count == 17 and are_last_matrix_rows(table[:, 13:])):
        return Trajectory(table[:, [4, 8, 12]], _convert_to_seconds(table[:, 0]))
    if column_count in (4, 8, 17):
        return Trajectory(table[:, 1:4], _convert_to_seconds(table[:, 0]))
    if column_count in (3, 7):
        return Trajectory(table[:, :3])
    raise ValueError(f"its rows have {column_count} values; {_FORMAT_HINT}")


def _convert_to_seconds(timestamps: np.ndarray) -> np.ndarray:
    """Return `timestamps` in seconds. Unix time in ms, µs or ns is recognized by its magnitude."""
    magnitude = np.abs(timestamps[np.isfinite(timestamps)]).max(initial=0)
    return timestamps / next((unit for unit in (1e9, 1e6, 1e3) if magnitude > 1e8 * unit), 1)
