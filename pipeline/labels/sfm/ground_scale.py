"""Metric scale from the camera's height above the ground that the `layout` cue finds."""

import json
from functools import lru_cache

import cv2
import numpy as np
import torch

from ....common.errors import PluginError
from ....common.geometry.calibration import Calibration
from ....common.geometry.images import compute_default_size, crop_and_resize
from ....common.sampling import sample_evenly
from ....specialists.runner import LoadedSpecialist, load_specialist, run_specialists
from ...cache.manifest import CueVersion
from .clips import Clip, compute_keyframe_depth
from .densification import list_matchable_keyframes, select_neighbors
from .reconstruction import Scale, SubModel
from .working_camera import WorkingCamera

KEYFRAME_COUNT = 3  # per sub-model
MIN_GROUND_PROBABILITY = 0.7
MIN_GROUND_POINTS = 100
PLANE_TOLERANCE = 0.05  # of inverse depth
MIN_INLIER_FRACTION = 0.5
MAX_SPREAD = 0.15  # of the keyframes' heights, relative to their median
_LAYOUT_SIZE_FACTOR = 2 / 3  # of the default cache size; a coarse mask is enough


def measure_camera_heights(clip: Clip, model: SubModel, layout: CueVersion) -> bytes:
    """Return, as JSON, the heights of some cameras of `model`, a sub-model of `clip`, above the ground of `layout`."""
    camera, heights = WorkingCamera(clip.calibration), []
    for keyframe in sample_evenly(list_matchable_keyframes(model), KEYFRAME_COUNT + 2)[1:-1]:
        images = clip.get_images(model, [keyframe, *select_neighbors(model, keyframe)])
        depth, _ = compute_keyframe_depth(model, images, clip.root, camera)
        probability = _predict_ground(layout, camera.read_rgb(clip.root / images[keyframe]), camera.pinhole)
        is_ground = (cv2.resize(probability, depth.shape[::-1]) > MIN_GROUND_PROBABILITY) & (depth > 0)
        rays = camera.pinhole.resize_to(depth.shape).compute_pixel_rays()
        if height := fit_plane_distance(rays[is_ground], depth[is_ground]):
            heights.append(height)
    return json.dumps(heights).encode()


def compute_ground_scale(heights: bytes, camera_height: float) -> Scale | None:
    """Return the scale at which `heights`, from `measure_camera_heights`, equal `camera_height`, if they agree."""
    if len(values := np.array(json.loads(heights))) < 2:
        return None
    median = np.median(values)
    spread = np.sort(np.abs(values / median - 1))[1]
    return Scale(float(camera_height / median), float(spread)) if spread < MAX_SPREAD else None


def fit_plane_distance(rays: np.ndarray, depths: np.ndarray) -> float | None:
    """Return the camera's distance to the plane of most points, or None if there is none.

    Args:
        rays: (N, 3) with z = 1.
        depths: (N,) the depth along each ray.
    """
    if len(depths) < MIN_GROUND_POINTS:
        return None
    # The points of a plane satisfy n . p = 1, where 1 / |n| is its distance. The residual is a relative depth error.
    points: np.ndarray = (rays * depths[:, None])[:: len(depths) // 2000 + 1]
    samples = points[np.random.default_rng(0).integers(len(points), size=(100, 3))]
    candidates: np.ndarray = np.linalg.pinv(samples).sum(2)
    inliers: np.ndarray = np.abs(candidates @ points.T - 1) < PLANE_TOLERANCE
    is_inlier = inliers[inliers.sum(1).argmax()]
    if is_inlier.mean() < MIN_INLIER_FRACTION:
        return None
    normal, _, _, singular_values = np.linalg.lstsq(points[is_inlier], np.ones(is_inlier.sum()))
    if singular_values[2] < 0.01 * singular_values[0]:  # the points are on one line of the image
        return None
    return float(1 / np.linalg.norm(normal))


@lru_cache(maxsize=1)
def _load_layout(version_json: str) -> LoadedSpecialist:
    version = CueVersion.model_validate_json(version_json)
    name, device = version.specialist, torch.device("cpu")
    if not (specialist := load_specialist("layout", name, version.weights, device, version.revision, version.identity)):
        raise PluginError(f"The specialist layout={name} has different weights or code on a worker than on the client.")
    return specialist


@torch.inference_mode()
def _predict_ground(layout: CueVersion, rgb: np.ndarray, camera: Calibration) -> np.ndarray:
    """Return the (h, w) ground probability of `rgb`, (3, H, W) uint8, which the pinhole `camera` took."""
    assert camera.size
    height, width = (
        max(round(_LAYOUT_SIZE_FACTOR * side / 16), 2) * 16 for side in compute_default_size([camera.size])
    )
    image = torch.from_numpy(crop_and_resize(rgb.transpose(1, 2, 0), (0, 0, *camera.size), (height, width))) / 255
    intrinsics = torch.tensor([camera.resize_to((height, width)).intrinsics], dtype=torch.float32)
    (cue,) = run_specialists([_load_layout(layout.model_dump_json())], image[None], intrinsics)
    return cue.value[0, 0].float().numpy()
