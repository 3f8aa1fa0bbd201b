"""Calibration of a model's predicted uncertainty against its actual error, on the images of caches of any preset.

python benchmarks/uncertainty.py CACHE... [--run DIR] [--split test] [--align disparity]
"""

import click
import numpy as np

import thirdeye
from measure import print_heading, print_row
from thirdeye.fusion.evaluation.alignment import ALIGNMENTS, align_depth
from thirdeye.pipeline.cache import Cache
from thirdeye.pipeline.fitting.score import compute_ause

PIXELS_PER_FRAME = 5_000  # fixed, so that all frames have equal weight


def sample_errors(model, cache, split, alignment):
    """Return the actual and the predicted log-depth error of `model`, each (frames, PIXELS_PER_FRAME).

    The frames are `split` of `cache`, and `alignment` is applied to the depth before the actual error is computed.
    """
    rows, generator = cache.list_frames(split), np.random.default_rng(0)
    actual_errors, predicted_errors = [], []
    for row, (ground_truth, valid_mask) in zip(rows, cache.iterate_depth_maps(rows), strict=True):
        rgb = cache.image.read([row])[0]["value"].transpose(1, 2, 0)
        prediction = model.predict(rgb, row.intrinsics[0] if row.calibrated else None)
        valid_mask = valid_mask & np.isfinite(prediction.depth)
        depth = align_depth(prediction.depth, ground_truth, valid_mask, alignment, row.id)
        indices = generator.integers(valid_mask.sum(), size=PIXELS_PER_FRAME)
        actual_errors.append(np.abs(np.log(depth[valid_mask] / ground_truth[valid_mask]))[indices])
        predicted_errors.append((prediction.uncertainty / prediction.depth)[valid_mask][indices])
    return np.array(actual_errors), np.array(predicted_errors)


@click.command()
@click.argument("caches", nargs=-1, required=True)
@click.option("--run", default="shipped", help="Run directory or pretrained model.")
@click.option("--split", default="test", help="Split to score.")
@click.option("--align", type=click.Choice(list(ALIGNMENTS)), default="none", help="Alignment to the ground truth.")
def main(caches, run, split, align):
    """Print the mean predicted and actual error, and the AUSE, on each of CACHES."""
    model = thirdeye.load(run)
    for path in caches:
        actual, predicted = sample_errors(model, Cache.open(path), split, align)
        print_heading(f"{path}: {len(actual)} frames, {ALIGNMENTS[align]}")
        print_row("predicted error", predicted.mean(), "of log depth")
        print_row("actual error", actual.mean(), "of log depth", predicted.mean())
        print_row("all pixels ranked by predicted error", compute_ause(actual.ravel(), predicted.ravel()), "AUSE")
        print_row("all pixels ranked by a constant", compute_ause(actual.ravel(), np.zeros(actual.size)), "AUSE")


if __name__ == "__main__":
    main()
