"""The score of the starting model after a scale correction alone, which separates that gain from the training's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from ...pipeline.cache import Cache, FrameRecord
from ..data.training_set import open_training_set
from ..evaluation.benchmark import Benchmark
from ..evaluation.predictors import Predictor, RunPredictor
from ..runs.run import Run
from ..training.trainer import estimate_scale_error


class _ScaledPredictor(Predictor):
    def __init__(self, predictor: Predictor, factor: float) -> None:
        self.predictor, self.factor = predictor, factor

    def __call__(self, rows: Sequence[FrameRecord]) -> Iterator[np.ndarray]:
        return (depth * self.factor for depth in self.predictor(rows))


def score_scale_correction(
    initial_run: Run, scored_run: Run, caches: Sequence[str], current_cues: bool, device: torch.device
) -> list[dict[str, float]]:
    """Score `initial_run` as it stands before the first training step, with one scale factor for all `caches`.

    Args:
        initial_run: The starting model.
        scored_run: The fine-tuned run, whose test frames, protocol and cameras are used.
        caches: The caches. The factor is fitted on their training labels.
        current_cues: Whether `initial_run` reads the caches' current cues.
        device: The torch device.

    Returns:
        The metrics on the test frames of each cache.
    """
    benchmarks = [Benchmark.from_cache(Cache.open(cache), "test", run=scored_run) for cache in caches]
    cameras, predictors, datasets = scored_run.read_record().cameras, [], []
    for benchmark in benchmarks:
        cache = benchmark.cache
        predictor = RunPredictor.from_run(initial_run, cache, benchmark.labelled_rows, current_cues, device=device)
        predictors.append(replace(predictor, cameras=cameras))
        if cache.manifest.dataset.metric:
            rows = [row for row in cache.list_frames("train") if cache.depth.layer.covers_frame(row)]
            datasets.append(open_training_set(cache, dict(predictor.fingerprints), None, rows))
    factor = math.exp(-estimate_scale_error(predictors[0].network, datasets, device)) if datasets else 1
    return [
        benchmark.with_first_protocol().score(_ScaledPredictor(predictor, factor))[0].means
        for benchmark, predictor in zip(benchmarks, predictors, strict=True)
    ]
