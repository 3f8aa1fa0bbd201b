"""Message headers, point clouds and laser scans."""

from typing import Any

import numpy as np

NANOSECONDS_PER_SECOND = 10**9
_POINT_FIELD_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 8: "f8"}


def get_stamp(message: Any) -> int:
    """Return the acquisition time of `message` in nanoseconds. The bag's record time is its arrival time."""
    return message.header.stamp.sec * NANOSECONDS_PER_SECOND + message.header.stamp.nanosec


def get_frame_id(message: Any) -> str:
    """Return the coordinate frame of `message`, without the leading slash that ROS 1 allows."""
    return message.header.frame_id.lstrip("/")


def decode_points(message: Any) -> np.ndarray:
    """Return the (N, 3) float64 x, y and z of the PointCloud2 `message`, or raise ValueError if it is malformed."""
    fields = {field.name: field for field in message.fields if field.datatype in _POINT_FIELD_TYPES}
    if not (fields.keys() >= set("xyz") and message.data.size):
        raise ValueError("the point cloud has no points with fields x, y and z")
    byte_order = ">" if message.is_bigendian else "<"
    formats = [byte_order + _POINT_FIELD_TYPES[fields[axis].datatype] for axis in "xyz"]
    offsets = [fields[axis].offset for axis in "xyz"]
    dtype = np.dtype({"names": list("xyz"), "formats": formats, "offsets": offsets, "itemsize": message.point_step})
    rows = message.data.reshape(message.height, -1)[:, : message.width * message.point_step]
    points = np.ascontiguousarray(rows).view(dtype).ravel()
    return np.column_stack([points[axis] for axis in "xyz"]).astype(float)


def decode_scan(message: Any) -> np.ndarray:
    """Return an (N, 3) float64 point for each beam of the LaserScan `message`, or NaN if it is out of range."""
    ranges = np.asarray(message.ranges, float)
    # Drivers report a missing return as 0, infinity, NaN or the maximum range. Some leave the limits at 0.
    valid_mask = (ranges > 0) & (ranges >= message.range_min) & (ranges < (message.range_max or np.inf))
    angles = message.angle_min + message.angle_increment * np.arange(len(ranges))
    directions = np.column_stack([np.cos(angles), np.sin(angles), np.zeros(len(ranges))])
    return directions * np.where(valid_mask, ranges, np.nan)[:, None]
