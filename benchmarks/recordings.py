"""Renders a robot's drive through a room, and saves it as a bag, as stereo pairs and as a video."""

import math
import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from thirdeye.pipeline import rendering
from thirdeye.pipeline.rendering.camera import Camera

sys.path.append(str(Path(__file__).parent.parent / "tests/pipeline/ros"))
from bag_files import BASE_FROM_OPTICAL, COLOR_TOPIC, DEPTH_TOPIC, BagWriter

SIZE = 240, 320
FRAME_RATE = 10
FRAMES_PER_LAP = 180
CAMERA_HEIGHT = 0.2  # metres
STEREO_BASELINE = 0.1  # metres
SCAN_TOPIC = "/scan"
SCENE = rendering.build_scene("room", 2)
INTRINSICS = SCENE.intrinsics(SIZE)


def compute_camera(frame_index: int) -> Camera:
    """Return the pose at `frame_index`, on a spiral that avoids the furniture of SCENE for two laps."""

    def compute_position(laps: float) -> np.ndarray:
        cos, sin = math.cos(math.tau * laps), math.sin(math.tau * laps)
        return np.array(
            [2.2 + (1.15 - 0.18 * laps) * cos, 1.1 + 0.25 * cos + (0.55 - 0.09 * laps) * sin, CAMERA_HEIGHT]
        )

    position, next_position = (compute_position(index / FRAMES_PER_LAP) for index in (frame_index, frame_index + 1))
    x, y, _ = next_position - position
    return Camera.at(position, math.atan2(-x, y))


def write_bag(path: Path, views: list[rendering.View]) -> None:
    """Write the images and depth of `views` to `path`, with a 2D lidar at the camera's position."""
    slopes = (INTRINSICS.cx - np.arange(SIZE[1])[::-1]) / INTRINSICS.fx
    angles = np.linspace(*np.arctan(slopes[[0, -1]]), 100)
    with BagWriter(str(path)) as bag:
        bag.write_info("/cam/color/camera_info", "camera", INTRINSICS, SIZE)
        bag.write_transform("laser", "camera", (0, 0, 0), BASE_FROM_OPTICAL)
        for index, view in enumerate(views):
            time = index / FRAME_RATE
            ranges = np.interp(np.tan(angles), slopes, view.depth[SIZE[0] // 2, ::-1]) / np.cos(angles)
            bag.write_image(COLOR_TOPIC, "camera", view.rgb, "rgb8", time)
            bag.write_image(DEPTH_TOPIC, "camera", (1000 * view.depth).round().astype(np.uint16), "16UC1", time)
            bag.write_scan(SCAN_TOPIC, "laser", angles, ranges, time)


def write_stereo_pairs(directory: Path, views: list[rendering.View]) -> None:
    """Write `views` to `directory`/left, and render their right images into `directory`/right."""
    right_views = (rendering.render(SCENE, view.camera.right(STEREO_BASELINE), SIZE) for view in views)
    for side, side_views in ("left", views), ("right", right_views):
        (directory / side).mkdir(parents=True)
        for index, view in enumerate(side_views):
            Image.fromarray(view.rgb).save(directory / side / f"{index:04d}.png")


def write_video(path: Path, views: list[rendering.View]) -> None:
    """Write `views` to the MP4 file `path`, and their poses in KITTI's format to a .txt file beside it."""
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"mp4v"), FRAME_RATE, SIZE[::-1])
    for view in views:
        writer.write(cv2.cvtColor(view.rgb, cv2.COLOR_RGB2BGR))
    writer.release()
    poses = [np.column_stack([view.camera.rotation, view.camera.position]).ravel() for view in views]
    np.savetxt(path.with_suffix(".txt"), poses)


def write_recordings(directory: Path, frame_count: int) -> None:
    """Write walk.bag, rig/, drive.mp4 and drive.txt to `directory`, each with the same `frame_count` frames."""
    views = [rendering.render(SCENE, compute_camera(index), SIZE) for index in range(frame_count)]
    write_bag(directory / "walk.bag", views)
    write_stereo_pairs(directory / "rig", views)
    write_video(directory / "drive.mp4", views)
