"""Ray-cast stereo pairs of a slanted wall and a nearer card, whose depth is known in closed form."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from thirdeye.common.geometry.calibration import Calibration
from thirdeye.common.geometry.stereo_rig import StereoRig

SIZE, BASELINE = (120, 160), 0.25
CAMERA = Calibration(intrinsics=(140, 140, 79.5, 59.5), size=SIZE)
RECTIFIED_RIG = StereoRig.from_baseline(CAMERA, BASELINE)
RECTIFIED_OPTIONS = {"intrinsics": CAMERA.intrinsics, "stereo_baseline": BASELINE}


def make_raw_rig(fisheye=False, translation=(-BASELINE, 0.01, 0.01)):
    """Return a rig of two different, distorted cameras that are rotated against each other."""
    distortion = (0.03, -0.01, 0, 0) if fisheye else (-0.25, 0.07, 0.001, -0.001)
    left = Calibration(intrinsics=(140, 138, 82, 58), size=SIZE, distortion=distortion, fisheye=fisheye)
    right = Calibration(intrinsics=(143, 141, 77, 63), size=SIZE, distortion=distortion, fisheye=fisheye)
    rotation = cv2.Rodrigues(np.array([0.02, -0.015, 0.03]))[0]
    return StereoRig.from_transform(left, right, np.column_stack([rotation, translation]))


@cache
def _make_texture(seed):
    generator = np.random.default_rng(seed)
    octaves = (generator.normal(size=(side, side)).astype(np.float32) for side in (40, 80, 160))
    return 120 + 28 * sum(cv2.resize(octave, (640, 640), interpolation=cv2.INTER_CUBIC) for octave in octaves)


@cache
def _compute_rays(camera):
    pixels = np.indices(SIZE, float)[::-1].reshape(2, -1).T[:, None].copy()
    undistort_points = cv2.fisheye.undistortPoints if camera.fisheye else cv2.undistortPoints
    points = undistort_points(pixels, camera.matrix, np.array(camera.distortion or (0.0,) * 4)).reshape(*SIZE, 2)
    return np.dstack([points, np.ones(SIZE)])


def _render_view(camera, rotation, center, seed):
    """Return the image and the depth of `camera`, whose orientation is `rotation` and whose position is `center`."""
    rays = _compute_rays(camera) @ rotation
    wall_normal = np.array([0.2, 0.3, 1])
    wall_depth, card_depth = (3 - wall_normal @ center) / (rays @ wall_normal), (1.6 - center[2]) / rays[..., 2]
    card_points = center + rays * card_depth[..., None]
    is_card = (np.abs(card_points[..., :2] - (0.35, 0.15)) < 0.35).all(2)
    depth = np.where(is_card, card_depth, wall_depth)
    texels = (320 + (center + rays * depth[..., None])[..., :2] * np.where(is_card, 170, 100)[..., None]).astype("f")
    image = cv2.remap(_make_texture(seed), texels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    return image.clip(0, 255).astype(np.uint8), depth


def render_pair(rig=RECTIFIED_RIG, seed=0, motion=(0, 0, 0)):
    """Return both images and the left depth. The rig moves by `motion` before the right image is taken."""
    left, depth = _render_view(rig.left, np.eye(3), np.zeros(3), seed)
    right, _ = _render_view(rig.right, rig.rotation_matrix, motion - rig.rotation_matrix.T @ rig.translation, seed)
    return left, right, depth


def write_pairs(count, root="rec", sensor_scale=None):
    """Write rectified pairs. With `sensor_scale`, also write their depth in millimetres, multiplied by it."""
    for index in range(count):
        left, right, depth = render_pair(seed=index)
        images = {"left": left, "right": right}
        images |= {"depth": (1000 * sensor_scale * depth).astype(np.uint16)} if sensor_scale else {}
        for directory, pixels in images.items():
            Path(root, directory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"{root}/{directory}/{index:02d}.png")
    return depth
