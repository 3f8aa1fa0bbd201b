"""Time, robustness and an example of sparse depth fusion. docs/sparse-depth.md has the results.

python benchmarks/sparse_depth.py speed [--run DIR]
python benchmarks/sparse_depth.py robustness CACHE... [--run DIR] [--split test] [--frames 40]
python benchmarks/sparse_depth.py picture OUT.jpg
"""

import statistics
from collections import defaultdict
from functools import partial

import click
import cv2
import numpy as np
import torch

import thirdeye
from measure import measure_seconds, print_heading, print_row
from thirdeye.common.sampling import sample_evenly
from thirdeye.fusion.evaluation.benchmark import Benchmark
from thirdeye.fusion.evaluation.predictors import RunPredictor
from thirdeye.fusion.runs.run import Run
from thirdeye.fusion.sparse_depth.cached_frames import iterate_cached_frames
from thirdeye.fusion.sparse_depth.network import SparseDepthNetwork
from thirdeye.fusion.sparse_depth.points import convert_to_points
from thirdeye.fusion.sparse_depth.simulation import add_sensor_errors
from thirdeye.pipeline import rendering
from thirdeye.pipeline.cache import Cache
from thirdeye.pipeline.media.colormaps import ColorScale

IMAGE_SIZE = 480, 640
REPEAT_COUNT = 5
ERROR_MODES = "none", "5% outliers", "2% noise", "one corner"
CORNER_FRACTION = 1 / 4  # of the height and width of the measured region


def sample_depth(depth, valid_mask, point_count, generator):
    """Return `depth` with 0 outside `point_count` pixels of `valid_mask`, which are drawn from `generator`."""
    indices = generator.permutation(np.flatnonzero(valid_mask))[:point_count]
    sampled = np.zeros(depth.shape, np.float32)
    sampled.flat[indices] = depth.flat[indices]
    return sampled


def render_view(kind, seed):
    """Return a view of the rendered scene `seed` of `kind`."""
    scene = rendering.build_scene(kind, seed)
    return rendering.render(scene, scene.camera(0.5), IMAGE_SIZE)


@click.group()
def main():
    """Measure sparse depth fusion."""


@main.command("speed")
@click.option("--run", default="shipped", help="Run directory or pretrained model.")
def measure_speed(run):
    """Print the median time of `predict` on a 640x480 image, and the time that each number of points adds."""
    model, view, generator = thirdeye.load(run), render_view("room", 0), np.random.default_rng(0)
    predict = partial(model.predict, view.rgb, view.intrinsics.fx)
    point_counts = 1, 500, 2_000, 20_000, 250_000
    maps = {count: sample_depth(view.depth, np.isfinite(view.depth), count, generator) for count in point_counts}
    predict(sparse_depth=maps[500])
    durations = defaultdict(list)
    for _ in range(REPEAT_COUNT):  # interleaved, so that a change of load affects all alike
        for count in 0, *point_counts:
            durations[count].append(measure_seconds(lambda count=count: predict(sparse_depth=maps.get(count)).depth))
    baseline = statistics.median(durations.pop(0))
    print_heading(f"{run} on {model.device}, {torch.get_num_threads()} threads, 480x640")
    print_row("without points", baseline, "s")
    for count, seconds in durations.items():
        print_row(f"added by {count:,} points", statistics.median(seconds) - baseline, "s", baseline)


def simulate_measurements(error_mode, target, valid_mask, point_count, generator):
    """Return `point_count` measurements of `target` in `valid_mask` with `error_mode`, drawn from `generator`."""
    if error_mode == "one corner":
        rows, columns = np.nonzero(valid_mask)
        in_corner = np.ones(len(rows), bool)
        for coordinates in rows, columns:
            coordinates = coordinates * generator.choice([-1, 1])
            in_corner &= coordinates <= coordinates[in_corner].min() + CORNER_FRACTION * np.ptp(coordinates)
        valid_mask = np.zeros_like(valid_mask)
        valid_mask[rows[in_corner], columns[in_corner]] = True
    measured = sample_depth(target, valid_mask, point_count, generator)
    noise, outlier_fraction = 0.02 * (error_mode == "2% noise"), 0.05 * (error_mode == "5% outliers")
    measured[measured > 0] = add_sensor_errors(measured[measured > 0], generator, noise, outlier_fraction)
    return measured


@main.command("robustness")
@click.argument("caches", nargs=-1, required=True)
@click.option("--run", default="shipped", help="Run directory or pretrained model.")
@click.option("--split", default="test", help="Split to score.")
@click.option("--frames", default=40, help="Number of evenly spaced frames.")
@click.option("--protocol", help="Evaluation protocol.")
def measure_robustness(caches, run, split, frames, protocol):
    """Print AbsRel on each of CACHES, given points with outliers, with noise or in one corner."""
    run, network = Run.from_name(run), SparseDepthNetwork.load()
    for path in caches:
        cache, generator, errors = Cache.open(path), np.random.default_rng(0), defaultdict(list)
        benchmark = Benchmark.from_cache(cache, split, protocol, run=run)
        rows, rules = sample_evenly(benchmark.labelled_rows, frames), benchmark.protocols[0]
        for frame in iterate_cached_frames(run, RunPredictor.from_run(run, cache, rows, device="cpu"), rows, network):
            target, _ = cache.read_ground_truth(rules.ground_truth, frame.row)
            target, valid_mask = frame.crop_map(target), frame.crop_map(rules.compute_valid_mask(target))

            def compute_abs_rel(log_depth, mask, target=target, max_depth=rules.max_depth):
                depth = cv2.resize(np.exp(log_depth), target.shape[::-1]).clip(max=max_depth)
                return np.mean(np.abs(depth[mask] / target[mask] - 1))

            errors["without points"].append(compute_abs_rel(frame.estimate.log_depth[0, 0].numpy(), valid_mask))
            for point_count in 10, 200:
                for error_mode in ERROR_MODES:
                    measured = simulate_measurements(error_mode, target, valid_mask, point_count, generator)
                    fused = frame.fuser.fuse(frame.estimate, convert_to_points(measured, target.shape))
                    error = compute_abs_rel(fused.log_depth, valid_mask & (measured == 0))
                    errors[f"{point_count} points, errors: {error_mode}"].append(error)
        print_heading(f"{path}: {len(rows)} frames, {rules.name}")
        for label, values in errors.items():
            worse_fraction = np.mean(np.array(values) > 1.1 * np.array(errors["without points"]))
            print_row(label, np.mean(values), f"AbsRel; over 10% worse on {worse_fraction:.0%} of the frames")


@main.command("picture")
@click.argument("out")
@click.option("--kind", default="room", help="Kind of rendered scene.")
@click.option("--seed", default=5000, help="Seed of the scene.")
@click.option("--points", default=200, help="Number of random points.")
def draw_picture(out, kind, seed, points):
    """Write to OUT a rendered image with its points, and the depth and error of `shipped` without and with them."""
    from matplotlib.figure import Figure

    model, view = thirdeye.load(), render_view(kind, seed)
    measured = sample_depth(view.depth, view.depth < 80, points, np.random.default_rng(0))
    depth_scale = ColorScale("Spectral", *np.percentile(view.depth[view.depth < 80], [0.5, 99.5]), "", log=True)
    figure = Figure((12, 6.5), layout="constrained")
    axes = figure.subplots(2, 3)
    rows, columns = np.nonzero(measured)
    axes[0, 0].imshow(view.rgb)
    axes[0, 0].scatter(columns, rows, 18, depth_scale.colorize(measured)[rows, columns] / 255, edgecolors="black")
    axes[1, 0].imshow(depth_scale.colorize(view.depth))
    axes[0, 0].set_title(f"Image and {points} points")
    axes[1, 0].set_title(f"True depth, {depth_scale.low:.1f} to {depth_scale.high:.1f} m")
    for column, (label, sparse_depth) in enumerate({"Without points": None, "With points": measured}.items(), 1):
        depth = model.predict(view.rgb, view.intrinsics.fx, sparse_depth=sparse_depth).depth
        errors = np.where(view.depth < 80, np.abs(depth / view.depth - 1), np.nan)
        axes[0, column].imshow(depth_scale.colorize(depth))
        axes[1, column].imshow(errors, "magma", vmin=0, vmax=0.25)
        axes[0, column].set_title(label)
        axes[1, column].set_title(f"Error, 0 to 25%: AbsRel {np.nanmean(errors):.3f}")
    for panel in axes.flat:
        panel.set_axis_off()
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main()
