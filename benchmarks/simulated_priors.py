"""Evaluate prior fusion on priors that are simulated from ground truth. The scores do not apply to any real model.

python benchmarks/simulated_priors.py CACHE [PRIOR]... [--split val] [--epochs N] [--seed N]
"""

import hashlib
from dataclasses import replace

import click
import cv2
import numpy as np
import torch
from scipy.ndimage import distance_transform_edt

import thirdeye
from thirdeye.fusion.evaluation.benchmark import Benchmark
from thirdeye.fusion.evaluation.predictors import RunPredictor
from thirdeye.fusion.model.refinement import Refinement
from thirdeye.fusion.runs.run import Run
from thirdeye.pipeline.cache import Cache, Reader

# Depth in metres by image hash. It is global because ThirdEye constructs the specialists, which see only the image.
GROUND_TRUTH_BY_IMAGE = {}


def hash_image(rgb):
    """Return the SHA-256 digest of `rgb`, (3, H, W) in [0, 255]."""
    return hashlib.sha256(np.ascontiguousarray(rgb, np.uint8)).digest()


def sample_smooth_field(generator, shape):
    """Draw a low-frequency field of `shape`, with unit standard deviation, from `generator`."""
    field = cv2.resize(generator.normal(size=(4, 5)), shape[::-1], interpolation=cv2.INTER_CUBIC)
    return field / field.std()


class SimulatedPrior(thirdeye.Specialist):
    """Base class. `simulate_prior` receives a frame's ground truth, and a generator that is seeded by its image."""

    cue = thirdeye.INVERSE_PRIOR

    def __call__(self, images):
        digests = map(hash_image, (255 * images.rgb).round().cpu().numpy())
        maps = [
            self.simulate_prior(GROUND_TRUTH_BY_IMAGE[digest], np.random.default_rng(list(digest)))
            for digest in digests
        ]
        return torch.from_numpy(np.stack(maps)[:, None]).to(images.rgb)


class Warped(SimulatedPrior):
    """Ground-truth inverse depth with a smooth 6% distortion, and a random scale and shift."""

    def simulate_prior(self, depth, generator):
        inverse_depth = np.exp(0.06 * sample_smooth_field(generator, depth.shape)) / depth
        return generator.uniform(0.5, 2) * (inverse_depth + generator.uniform(-0.9, 1) * inverse_depth.min())


class Patched(Warped):
    """Like `Warped`, with the depth doubled or halved in a patch that spans a quarter of each side."""

    def simulate_prior(self, depth, generator):
        depth, (height, width) = depth.copy(), depth.shape
        top, left = generator.integers(np.array(depth.shape) * 3 // 4)
        depth[top : top + height // 4, left : left + width // 4] *= generator.choice([0.5, 2])
        return super().simulate_prior(depth, generator)


class Noise(SimulatedPrior):
    """Uniform noise."""

    def simulate_prior(self, depth, generator):
        return generator.uniform(size=depth.shape)


class Metric(SimulatedPrior):
    """The ground truth itself."""

    cue = thirdeye.METRIC_PRIOR

    def simulate_prior(self, depth, generator):
        return depth


def load_ground_truth(cache):
    """Fill GROUND_TRUTH_BY_IMAGE from `cache`. Missing pixels take the nearest measurement."""
    for row, (depth, _) in zip(cache.list_frames(), cache.iterate_depth_maps(cache.list_frames()), strict=True):
        nearest_indices = distance_transform_edt(depth <= 0, return_distances=False, return_indices=True)
        GROUND_TRUTH_BY_IMAGE[hash_image(cache.image.read([row])[0]["value"])] = depth[tuple(nearest_indices)]


def score_untrained_fusion(run, cache, split):
    """Return the mean metrics on `split` of `run`, fused with the prior in `cache` as by `predict --prior`."""
    benchmark = Benchmark.from_cache(cache, split, run=run).with_first_protocol()
    predictor = RunPredictor.from_run(run, cache, benchmark.labelled_rows)
    reader = Reader(cache, benchmark.labelled_rows, {**predictor.fingerprints, "prior": cache.manifest.cues["prior"]})
    predictor.network.refinement = Refinement(reader.cues["prior"].layer.cue.prior).to(predictor.device)
    return benchmark.score(replace(predictor, reader=reader))[0].means


def print_metrics(label, means):
    """Print `label` with the AbsRel and boundary F1 in `means`."""
    click.echo(f"{label:45} AbsRel {means['abs_rel']:.4f}  boundary F1 {means.get('boundary_f1', float('nan')):.3f}")


@click.command()
@click.argument("path")
@click.argument("priors", nargs=-1)
@click.option("--split", default="val", help="Split to score.")
@click.option("--epochs", type=int, help="Epochs per training run.")
@click.option("--seed", default=0, help="Random seed of training.")
def main(path, priors, split, epochs, seed):
    """Add each of PRIORS to the cache at PATH, and score its fusion before and after training."""
    load_ground_truth(cache := Cache.open(path))
    dataset = cache.manifest.dataset.name
    thirdeye.extract(dataset, cache=path, limit=1, specialists={"prior": f"{__name__}:Noise"})
    baseline_run = thirdeye.train(path, epochs=epochs, seed=seed, without=["prior"]).run
    print_metrics("no prior", thirdeye.evaluate(baseline_run, split=split).scores[0].means)
    for name in priors or ("Warped", "Patched", "Metric", "Noise"):
        thirdeye.extract(dataset, cache=path, limit=1, specialists={"prior": f"{__name__}:{name}"})
        print_metrics(f"{name}, without training", score_untrained_fusion(Run(baseline_run), Cache.open(path), split))
        score = thirdeye.evaluate(thirdeye.train(path, epochs=epochs, seed=seed).run, split=split).scores[0]
        for label, means in {"trained": score.means, **score.reference_means}.items():
            print_metrics(f"{name}, {label}", means)


if __name__ == "__main__":
    main()
