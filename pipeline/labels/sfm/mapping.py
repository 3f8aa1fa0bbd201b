"""Camera poses and points from tracks, by COLMAP's incremental mapper."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np

from ....common.errors import ResourceError, translate_errors
from ....common.geometry.calibration import Calibration
from .parallax import MATCH_OFFSETS, MIN_PARALLAX, find_rotating_keyframes, match_keyframes, measure_pairs
from .reconstruction import ClipReconstruction, SubModel
from .tracking import MIN_TRACKS, Keyframe, Tracks

MIN_MODEL_KEYFRAMES = 5
MAX_REPROJECTION_ERROR = 2.0  # pixels
MIN_PIXEL_DEVIATION = 0.5  # pixels; tracks drift, so their error exceeds the residual of bundle adjustment
SUFFICIENT_PARALLAX = 30.0  # pixels, for the initial pair
MAX_FAILED_STARTS = 8  # per clip

type FocalMode = Literal["known", "assumed", "free"]  # only "free" refines it


def import_pycolmap() -> Any:
    """Return the pycolmap module, or raise ResourceError if it is not installed."""
    failure = "Labels from a video need pycolmap"
    with translate_errors(failure, "Run: pip install pycolmap", ImportError, error_type=ResourceError):
        import pycolmap

    return pycolmap


def reconstruct_tracks(tracks: Tracks, camera: Calibration, focal_mode: FocalMode = "known") -> ClipReconstruction:
    """Reconstruct the keyframes of `tracks`, taken by the pinhole `camera`, whose focal length is `focal_mode`."""
    keyframes, refine_focal = tracks.keyframes, focal_mode == "free"
    pairs = measure_pairs(keyframes, camera, focal_mode == "known")
    rotating = find_rotating_keyframes(pairs)
    rotating_indices = [keyframes[index].frame_index for index in sorted(rotating)]
    result = ClipReconstruction([], tracks.stationary_indices, rotating_indices, tracks.unreadable_indices)
    pycolmap = import_pycolmap()
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    # COLMAP would start from the pair with the most matches, whose baseline in a video is too short to be reliable.
    pairs = [pair for pair in pairs if pair.parallax > MIN_PARALLAX]
    pairs.sort(key=lambda pair: -pair.match_count * min(pair.parallax, SUFFICIENT_PARALLAX))
    remaining, failure_count = set(range(len(keyframes))), 0
    with TemporaryDirectory() as directory:
        database_path = Path(directory, "database.db")
        with pycolmap.Database.open(database_path) as database, pycolmap.DatabaseTransaction(database):
            _write_tracks(pycolmap, database, keyframes, camera, refine_focal)
        for first, second, _, _ in pairs:
            if not (remaining >= {first, second} and len(remaining) >= MIN_MODEL_KEYFRAMES):
                continue
            options = _build_options(refine_focal)
            options.init_image_id1, options.init_image_id2 = first + 1, second + 1
            options.image_names = [str(index + 1) for index in remaining]
            models = pycolmap.incremental_mapping(database_path, directory, directory, options)
            registered = {image_id - 1 for model in models.values() for image_id in model.reg_image_ids()}
            if len(registered - rotating) >= MIN_MODEL_KEYFRAMES and models[0].num_points3D() >= MIN_TRACKS:
                result.sub_models.append(_convert_model(models[0], keyframes))
                remaining -= registered
            elif (failure_count := failure_count + 1) == MAX_FAILED_STARTS:
                break
    return result


def _write_tracks(
    pycolmap: Any, database: Any, keyframes: list[Keyframe], camera: Calibration, refine_focal: bool
) -> None:
    assert camera.size
    fx, fy, cx, cy = camera.intrinsics
    model, focal_lengths = ("SIMPLE_PINHOLE", [fx]) if refine_focal else ("PINHOLE", [fx, fy])
    height, width = camera.size
    # Keypoints and principal point both use OpenCV's pixel centers, so COLMAP's half-pixel offset cancels.
    parameters = [*focal_lengths, cx, cy]
    camera_id = database.write_camera(
        pycolmap.Camera(model=model, height=height, width=width, params=parameters, has_prior_focal_length=True)
    )
    for image_id, keyframe in enumerate(keyframes, 1):
        database.write_image(pycolmap.Image(name=str(image_id), camera_id=camera_id, image_id=image_id), True)
        database.write_keypoints(image_id, keyframe.pixels)
        for offset in (offset for offset in MATCH_OFFSETS if offset < image_id):
            # Not verified pair by pair: the mapper's own RANSAC and reprojection filter reject wrong tracks.
            geometry = pycolmap.TwoViewGeometry()
            geometry.config = pycolmap.TwoViewGeometryConfiguration.CALIBRATED
            geometry.inlier_matches = match_keyframes(keyframes[image_id - 1 - offset], keyframe).astype(np.uint32)
            database.write_two_view_geometry(image_id - offset, image_id, geometry)


def _build_options(refine_focal: bool) -> Any:
    """Return the mapper's options. Most defaults suit unordered photos, and spend time that tracks do not need."""
    return import_pycolmap().IncrementalPipelineOptions(
        multiple_models=False,
        init_num_trials=1,
        min_model_size=MIN_MODEL_KEYFRAMES,
        structure_less_registration_fallback=False,
        extract_colors=False,
        num_threads=1,
        random_seed=0,
        ba_refine_focal_length=refine_focal,
        ba_local_function_tolerance=1e-2,
        ba_local_max_num_iterations=3,
        ba_local_max_refinements=1,
        ba_global_function_tolerance=1e-3,
        ba_global_max_num_iterations=15,
        ba_global_max_refinements=2,
        ba_global_max_refinement_change=0.02,
        ba_global_frames_ratio=2.0,
        ba_global_points_ratio=3.0,
        mapper={
            "init_min_num_inliers": 50,
            "init_max_error": MAX_REPROJECTION_ERROR,
            "init_max_forward_motion": 1.0,  # a vehicle moves along the optical axis
            "init_min_tri_angle": 2.0,
            "abs_pose_max_error": 2 * MAX_REPROJECTION_ERROR,
            "abs_pose_min_num_inliers": MIN_TRACKS,
            "abs_pose_refine_focal_length": False,
            "ba_local_num_images": 4,
            "filter_max_reproj_error": MAX_REPROJECTION_ERROR,
            "filter_min_tri_angle": 1.0,
        },
        triangulation={
            "merge_max_reproj_error": MAX_REPROJECTION_ERROR,
            "complete_max_reproj_error": MAX_REPROJECTION_ERROR,
            "min_angle": 1.0,
        },
    )


def _convert_model(model: Any, keyframes: list[Keyframe]) -> SubModel:
    image_ids = sorted(model.reg_image_ids())
    images = [model.images[image_id] for image_id in image_ids]
    rotations = np.array([image.cam_from_world().rotation.matrix() for image in images])
    centers = np.array([image.projection_center() for image in images])
    model_points = [point for _, point in sorted(model.points3D.items()) if point.track.length() >= 3]
    points = np.array([point.xyz for point in model_points]).reshape(-1, 3)
    pairs = [(element.image_id, index) for index, point in enumerate(model_points) for element in point.track.elements]
    observations = np.array(pairs, np.int32).reshape(-1, 2)
    observations[:, 0] = np.searchsorted(image_ids, observations[:, 0])
    matrix = images[0].camera.calibration_matrix()

    # Each observation constrains a point across its ray, by the pixel error over the focal length times the distance.
    offsets: np.ndarray = points[observations[:, 1]] - centers[observations[:, 0]]
    squared_distances: np.ndarray = (offsets**2).sum(1)[:, None, None]
    projectors: np.ndarray = np.eye(3) - offsets[:, :, None] * offsets[:, None] / squared_distances
    information = np.zeros((len(points), 3, 3))
    np.add.at(information, observations[:, 1], projectors / squared_distances)
    # The errors along a track are correlated, so it counts as two observations, whatever its length.
    track_lengths = np.bincount(observations[:, 1], minlength=len(points))
    deviations = np.hypot([point.error for point in model_points], MIN_PIXEL_DEVIATION) / matrix[0, 0]
    covariances: np.ndarray = np.linalg.pinv(information) * (deviations**2 * track_lengths / 2)[:, None, None]
    frame_indices = np.array([keyframes[image_id - 1].frame_index for image_id in image_ids])
    return SubModel(
        frame_indices,
        rotations,
        centers,
        points.astype(np.float32),
        covariances.astype(np.float32),
        observations,
        matrix,
    )
