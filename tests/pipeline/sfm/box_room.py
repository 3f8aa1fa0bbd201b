"""A textured box with exact depth, and a way to label its frames without an extraction."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from thirdeye.common.geometry.calibration import Calibration
from thirdeye.pipeline.cache.store import Store
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.registry import read_dataset
from thirdeye.pipeline.extraction.hashes import FileHashes
from thirdeye.pipeline.labels.registry import create_labeller

from ..recording_files import write_file

CAMERA = Calibration(intrinsics=(220, 220, 159.5, 119.5), size=(240, 320))
CAMERA_HEIGHT = 0.8
LOWER_CORNER, UPPER_CORNER = np.array([-2, -1.5, -2]), np.array([2.5, CAMERA_HEIGHT, 3.5])  # y is down
FRAME_COUNT = 8


@cache
def build_texture():
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(256, 256)).astype("f4"), (0, 0), 1.5)
    return (128 + 45 * noise / noise.std()).clip(0, 255).astype("u1")


def get_position(index, speed=1):
    return speed * np.array([0.15 * index - 0.5, 0, 0.01 * index**2])


@cache
def render_frame(index, speed=1, turn=1, camera=CAMERA):
    """Return the RGB image and the depth after `index` steps, each with `turn` degrees of yaw."""
    rotation = Rotation.from_euler("y", turn * index, degrees=True).as_matrix()
    position, rays = get_position(index, speed), camera.compute_pixel_rays() @ rotation.T
    distances = (np.where(rays > 0, UPPER_CORNER, LOWER_CORNER) - position) / rays
    depth, axis = distances.min(2), distances.argmin(2)
    x, y, z = np.float32(25 * (position + depth[..., None] * rays)).transpose(2, 0, 1)
    u, v = np.where(axis == 0, z, x), np.where(axis == 1, z, y)
    gray = cv2.remap(build_texture(), u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
    return np.dstack([gray] * 3), depth


def write_walk(frame_count=FRAME_COUNT, **motion):
    for index in range(frame_count):
        write_file(f"rec/{index:02d}.png", render_frame(index, **motion)[0])


def write_poses(positions):
    np.savetxt("poses.txt", [np.column_stack([np.eye(3), position]).ravel() for position in positions])
    return "poses.txt"


def label_recording(root="rec", versions=None, intrinsics=CAMERA.intrinsics, **options):
    """Return the labeller, its frames, and the keys of the tasks that were computed."""
    options = DatasetOptions(root=root, intrinsics=intrinsics, **options)
    dataset, frames = read_dataset("recording", options, scratch=Path("frames").absolute())
    labeller, computed_keys = create_labeller("sfm", dataset, Store("cache.zarr")), []

    def compute_artifacts(tasks):
        for key in (key for key in tasks if labeller.artifacts.read(key) is None):
            labeller.artifacts.write(key, tasks[key]())
            computed_keys.append(key)
        return {key: labeller.artifacts.read(key) for key in tasks}

    context = SimpleNamespace(
        dry_run=False,
        versions=versions or {},
        compute_artifacts=compute_artifacts,
        compute_source_digests=FileHashes(dataset.root, {}).compute_source_digests,
    )
    frames = labeller.prepare(frames, context)
    assert dataset.counts.selected == len(frames)
    return labeller, frames, computed_keys


def compute_depth_ratios(labeller, frame, index, **motion):
    """Return the label of `frame` over the true depth of step `index`, where there is a label."""
    depth = labeller.compute_label(frame).depth
    true_depth = cv2.resize(render_frame(index, **motion)[1], depth.shape[::-1])
    return (depth / true_depth)[depth > 0]
