"""The pretrained model's temporal stability, flying pixels and accuracy on letterboxed images."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from scipy import ndimage

import thirdeye
from measure import print_heading, print_row
from thirdeye.pipeline import rendering

VIDEOS = [("room", 1001, (288, 384)), ("room", 1011, (288, 384)), ("street", 1001, (192, 640))]  # kind, seed, size
VIDEO_FRAME_COUNT = 24
IMAGE_SIZES = {"room": (480, 640), "street": (375, 1242)}
SCENE_SEEDS = range(3001, 3006)  # the thresholds were tuned on seeds 2001 to 2005
MAX_SCORED_DEPTH = 80  # metres
MAX_CLOUD_DEPTH = 100  # metres


def render_still(kind: str, seed: int) -> rendering.View:
    """Render the middle view of the scene of `kind` with `seed`."""
    scene = rendering.build_scene(kind, seed)
    return rendering.render(scene, scene.camera(0.5), IMAGE_SIZES[kind])


def compute_flicker(views: list[rendering.View], log_errors: list[np.ndarray]) -> float:
    """Return the mean absolute change in `log_errors` between two `views`, at scene points that are visible in both."""
    (previous_view, view), (previous_error, error) = views, log_errors
    fx, fy, cx, cy = view.intrinsics
    rows, columns = np.indices(view.depth.shape, np.float32)
    rays = view.camera.generate_rays(view.intrinsics, columns, rows)
    world_points = (rays * view.depth).transpose(1, 2, 0) + view.camera.position
    previous_points = (world_points - previous_view.camera.position) @ previous_view.camera.rotation
    x, y, z = previous_points.astype(np.float32).transpose(2, 0, 1)
    u, v = fx * x / z + cx, fy * y / z + cy
    warped_depth = cv2.remap(previous_view.depth, u, v, cv2.INTER_LINEAR)
    warped_error = cv2.remap(previous_error, u, v, cv2.INTER_LINEAR)
    covisible_mask = (np.abs(warped_depth / z - 1) < 0.02) & (view.depth < MAX_SCORED_DEPTH)
    return float(np.abs(error - warped_error)[covisible_mask].mean())


def score_video(depths: list[np.ndarray], views: list[rendering.View]) -> tuple[float, float]:
    """Return the flicker and the AbsRel of the predicted `depths` of consecutive `views`."""
    log_errors = [np.log(depth / view.depth) for depth, view in zip(depths, views, strict=True)]
    abs_rels = [
        np.abs(np.expm1(log_error))[view.depth < MAX_SCORED_DEPTH].mean()
        for log_error, view in zip(log_errors, views, strict=True)
    ]
    flickers = [
        compute_flicker(views[index : index + 2], log_errors[index : index + 2]) for index in range(len(views) - 1)
    ]
    return np.mean(flickers), np.mean(abs_rels)


def benchmark_video() -> None:
    """Print the flicker and accuracy on rendered videos, with and without memory and the temporal filter."""
    model = thirdeye.load()

    def predict_video(frames: list[np.ndarray], focal: float, **options: bool) -> list[np.ndarray]:
        return [prediction.depth for prediction in model.video(frames, focal, **options)]

    predictors = {
        "frame by frame": model,
        "with memory": partial(predict_video, temporal_filter=False),
        "with memory and filter, as in `predict`": predict_video,
    }
    scores = defaultdict(list)
    for kind, seed, size in VIDEOS:
        scene = rendering.build_scene(kind, seed)
        views = [rendering.render(scene, scene.camera(0.3 + index / 150), size) for index in range(VIDEO_FRAME_COUNT)]
        for label, predict in predictors.items():
            depths = predict([view.rgb for view in views], views[0].intrinsics.fx)
            scores[label].append(score_video(depths, views))
    for column, (title, unit) in enumerate([("Flicker", "of log depth"), ("Accuracy", "AbsRel")]):
        print_heading(f"{title} on {len(VIDEOS)} rendered videos of {VIDEO_FRAME_COUNT} frames")
        means = {label: np.mean(video_scores, 0)[column] for label, video_scores in scores.items()}
        for label, mean in means.items():
            print_row(label, mean, unit, means["frame by frame"])


def classify_points(depth: np.ndarray, ground_truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of flying pixels and of surface points in `depth`, after removing its low-frequency error.

    A flying pixel lies between the `ground_truth` depths within 4 pixels, and more than 10% from each of them.
    A surface point is within 3% of its own ground truth.
    """
    target_log_depth = np.log(ground_truth.clip(max=MAX_CLOUD_DEPTH))
    low_frequency_error = ndimage.median_filter((np.log(depth) - target_log_depth)[4::8, 4::8], 7)
    log_depth = np.log(depth) - cv2.resize(low_frequency_error, ground_truth.shape[::-1])
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(target_log_depth, 4, "edge"), (9, 9))
    offsets = windows - log_depth[..., None, None]
    is_between = (offsets.min((2, 3)) < 0) & (offsets.max((2, 3)) > 0)
    flying_mask = is_between & (np.abs(offsets).min((2, 3)) > 0.1)
    surface_mask = (np.abs(log_depth - target_log_depth) < 0.03) & (ground_truth < MAX_CLOUD_DEPTH)
    return flying_mask, surface_mask


def benchmark_point_clouds() -> None:
    """Count the flying pixels and sky points in rendered scenes' point clouds, before and after the default filter."""
    model = thirdeye.load()
    for kind in IMAGE_SIZES:
        scores, sky_counts = defaultdict(list), []
        for seed in SCENE_SEEDS:
            view = render_still(kind, seed)
            predicted = model.predict(view.rgb, view.intrinsics.fx)
            target_log_depth = np.log(view.depth.clip(max=MAX_CLOUD_DEPTH))
            downsampled = cv2.resize(target_log_depth, predicted.log_depth.shape[::-1], interpolation=cv2.INTER_AREA)
            oracle = replace(predicted, log_depth=downsampled, coarse_sky=np.zeros(downsampled.shape, bool))
            for source, prediction in ("ground truth at the network's size", oracle), ("predicted depth", predicted):
                flying_mask, surface_mask = classify_points(prediction.depth, view.depth)
                kept_mask = prediction.surface
                kept_percent = 100 * kept_mask[surface_mask].mean()
                scores[source].append((flying_mask.sum(), (flying_mask & kept_mask).sum(), kept_percent))
            sky_mask = view.depth >= rendering.SKY_DEPTH
            sky_counts.append((sky_mask.sum(), (sky_mask & predicted.surface).sum()))
        for source, scene_scores in scores.items():
            print_heading(f"Point cloud of a {kind}, from {source}: mean of {len(SCENE_SEEDS)} scenes")
            unfiltered_count, filtered_count, kept_percent = np.mean(scene_scores, 0)
            print_row("flying pixels, unfiltered", unfiltered_count, "points")
            print_row("flying pixels, by default", filtered_count, "points", unfiltered_count)
            print_row("surface points kept", kept_percent, "%")
        unfiltered_count, filtered_count = np.mean(sky_counts, 0)
        if unfiltered_count:
            print_row("sky points, unfiltered", unfiltered_count, "points")
            print_row("sky points, by default", filtered_count, "points", unfiltered_count)


def benchmark_letterbox() -> None:
    """Print the AbsRel on 4:3 rooms that are padded with black bars to 16:9 and to a square."""
    models = {"cropped": thirdeye.load(), "kept": thirdeye.load(keep_bars=True)}
    height, width = IMAGE_SIZES["room"]
    abs_rels = defaultdict(list)
    for seed in SCENE_SEEDS:
        view = render_still("room", seed)
        for padding_label, (top, left) in {"no bars": (0, 0), "16:9": (0, 107), "square": (80, 0)}.items():
            rgb = np.pad(view.rgb, [(top, top), (left, left), (0, 0)])
            for model_label, model in models.items():
                depth = model(rgb)[top : top + height, left : left + width]
                abs_rel = np.abs(depth / view.depth - 1)[view.depth < MAX_SCORED_DEPTH].mean()
                abs_rels[f"{padding_label}, {model_label}"].append(abs_rel)
    print_heading(f"Black bars around {len(SCENE_SEEDS)} rendered rooms, with no focal length")
    for label, scene_abs_rels in abs_rels.items():
        print_row(label, np.mean(scene_abs_rels), "AbsRel")
