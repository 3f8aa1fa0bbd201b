"""Fits the weights of sparse depth fusion: `python -m thirdeye.fusion.sparse_depth.fitting OUT RUN CACHE...`."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from ...common.atomic_io import open_atomic
from ...common.progress import create_progress_bar
from ...pipeline.cache import Cache
from ..evaluation.benchmark import Benchmark
from ..evaluation.predictors import RunPredictor
from ..runs.run import Run
from .attention import LOG_DEPTH, SKY, LocalInputs
from .cached_frames import iterate_cached_frames
from .gaussian_process import Measurements
from .guides import LOG_DEPTH as GUIDE_LOG_DEPTH
from .guides import SKY as GUIDE_SKY
from .guides import Guides, sample_maps
from .neighbors import gather_points, split_into_cells
from .network import SparseDepthNetwork, normalize_points
from .patterns import LIDAR
from .simulation import LabelledFrame, draw_points, perturb_estimate

GLOBAL_STEP_COUNT, GLOBAL_PIXEL_COUNT, GLOBAL_ANCHOR_COUNT = 400, 320, 256
LOCAL_STEP_COUNT, LOCAL_EXAMPLE_COUNT = 4200, 310
CELL_COUNT, CELL_PIXEL_COUNT = 160, 5  # sampled per example and step
BATCH_SIZE = 3
DENSE_FRACTION = 0.3  # of the local stage's examples
UNCERTAINTY_WEIGHT, SQUARED_ERROR_WEIGHT = 0.1, 0.4


class LocalExample(NamedTuple):
    """The result of the global stage for one set of points.

    Attributes:
        inputs: The local stage's inputs.
        log_target: (P, C) true log metres by cell, NaN where unknown.
        cell_probabilities: (C,), with which cells are sampled. They favor cells with large errors.
        error_scale: The global stage's mean error, which normalizes the loss.
        squared_error_scale: Its mean squared error in square metres.
    """

    inputs: LocalInputs
    log_target: Tensor
    cell_probabilities: Tensor
    error_scale: float
    squared_error_scale: float


def load_frames(run: Run, cache: Cache, network: SparseDepthNetwork) -> list[LabelledFrame]:
    """Return the validation frames of `cache` with the output of `run`, for fusion by `network`."""
    benchmark = Benchmark.from_cache(cache, "val", run=run).with_first_protocol()
    protocol, rows = benchmark.protocols[0], benchmark.labelled_rows
    examples = []
    for frame in iterate_cached_frames(run, RunPredictor.from_run(run, cache, rows, device="cpu"), rows, network):
        depth, _ = cache.read_ground_truth(protocol.ground_truth, frame.row)
        sensor = target = frame.crop_map(np.where(protocol.compute_valid_mask(depth), depth, 0).astype(np.float32))
        if LIDAR in frame.row.truths:
            sensor = frame.crop_map(cache.read_ground_truth(LIDAR, frame.row)[0].astype(np.float32))
        if target.any() and sensor.any():
            examples.append(LabelledFrame(frame, target, sensor))
    return examples


def _compute_relative_error(log_error: Tensor) -> Tensor:
    """Return AbsRel of `log_error`, continued linearly from a factor of e on."""
    return log_error.clamp(max=1).expm1().abs() + torch.e * (log_error - 1).relu()


def _compute_uncertainty_loss(error: Tensor, log_expected_error: Tensor) -> Tensor:
    """Return the negative log-likelihood of `error` under a Laplace distribution. It does not train the mean."""
    return UNCERTAINTY_WEIGHT * (log_expected_error + (error.detach() + 1e-3) * (-log_expected_error).exp())


def _minimize_loss(module: nn.Module, compute_loss: Callable[[], Tensor], step_count: int, rate: float) -> None:
    # Length scales and amplitudes are logarithms that may have to move by several units.
    groups = [
        {"params": [parameter], "lr": rate * (3 if name.startswith("log_") else 1)}
        for name, parameter in module.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / step_count))
    with create_progress_bar("fit", step_count, "step") as progress_bar:
        for _ in range(step_count):
            optimizer.zero_grad()
            for _ in range(BATCH_SIZE):
                (compute_loss() / BATCH_SIZE).backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            progress_bar.update()


def _draw_inputs(example: LabelledFrame, generator: np.random.Generator, is_dense: bool) -> tuple[Guides, Measurements]:
    points = torch.from_numpy(draw_points(example, generator, is_dense))
    return example.frame.fuser.prepare_inputs(perturb_estimate(example.frame.estimate, generator), points)


def fit_global_stage(
    network: SparseDepthNetwork, frames: Sequence[LabelledFrame], step_count: int, generator: np.random.Generator
) -> None:
    """Fit the Gaussian process of `network` on `frames` for `step_count` steps, drawing from `generator`."""
    process = network.gaussian_process

    def compute_loss() -> Tensor:
        example = frames[generator.integers(len(frames))]
        guides, measurements = _draw_inputs(example, generator, is_dense=False)
        anchor_indices = generator.permutation(len(measurements.valid))[:GLOBAL_ANCHOR_COUNT]
        posterior = process.condition(guides, measurements.select(torch.from_numpy(anchor_indices)))
        indices = generator.choice(np.flatnonzero(example.target > 0), GLOBAL_PIXEL_COUNT)
        rows, columns = np.divmod(indices, example.target.shape[1])
        targets = np.stack([columns, rows, example.target[rows, columns], 0 * rows], 1, dtype=np.float32)
        positions, log_target, _, _ = normalize_points(torch.from_numpy(targets), example.frame.box[2:])
        samples = sample_maps(guides.maps, positions)
        correction, std = process.predict(guides, posterior, positions)
        error = _compute_relative_error(samples[:, GUIDE_LOG_DEPTH] + correction - log_target)
        # The error falls with about the fourth root of the point count, so all counts weigh alike.
        loss = error * (10 * len(anchor_indices) ** 0.25) + _compute_uncertainty_loss(error, std.log())
        return (loss * (samples[:, GUIDE_SKY] < 0.5)).mean()

    _minimize_loss(process, compute_loss, step_count, 0.01)


@torch.no_grad()
def build_local_example(example: LabelledFrame, generator: np.random.Generator) -> LocalExample:
    """Run the global stage on `example` with a sensor that is drawn from `generator`."""
    guides, measurements = _draw_inputs(example, generator, generator.random() < DENSE_FRACTION)
    fuser = example.frame.fuser
    size = fuser.select_size(len(measurements.valid))
    inputs = fuser.network.run_global_stage(guides, measurements, size)
    target = nn.functional.interpolate(torch.from_numpy(example.target)[None, None], size, mode="nearest-exact")
    log_target = split_into_cells(torch.where(target[0] > 0, target[0].log(), torch.nan))[0]
    errors = _compute_relative_error(inputs.pixels[LOG_DEPTH] - log_target)
    squared_errors = (inputs.pixels[LOG_DEPTH].exp() - log_target.exp()).square()
    error_scale = float(errors[inputs.pixels[SKY] < 0.5].nanmean())
    squared_error_scale = float(squared_errors.clamp(max=400).nanmean())
    importance = 1 + errors / error_scale + (squared_errors / squared_error_scale).clamp(max=30)
    importance = importance.nansum(0)
    return LocalExample(inputs, log_target, importance / importance.sum(), error_scale, squared_error_scale)


def fit_local_stage(
    network: SparseDepthNetwork, examples: Sequence[LocalExample], step_count: int, generator: np.random.Generator
) -> None:
    """Fit the attention of `network` on `examples` for `step_count` steps, drawing from `generator`."""
    attention = network.attention

    def compute_loss() -> Tensor:
        example = examples[generator.integers(len(examples))]
        inputs, cells = example.inputs, example.cell_probabilities.multinomial(CELL_COUNT, replacement=True)
        indices, tapers, radii = (values[..., cells] for values in inputs.neighbors)
        # A few pixels with ground truth stand for each cell.
        valid_mask = example.log_target[:, cells].isfinite()
        pixel_indices = (valid_mask + torch.rand(valid_mask.shape)).topk(CELL_PIXEL_COUNT, 0).indices
        pixels, log_target = inputs.pixels[:, pixel_indices, cells], example.log_target[pixel_indices, cells]
        weights = log_target.isfinite() * valid_mask.sum(0) / log_target.isfinite().sum(0)
        weights = weights / example.cell_probabilities[cells]
        weights, log_target = weights / weights.sum(), log_target.nan_to_num()

        unique_indices, inverse_indices = indices.unique(return_inverse=True)
        embeddings = gather_points(attention.embed_points(inputs, unique_indices), inverse_indices)
        log_depth, log_error = attention(pixels, gather_points(inputs.points, indices), embeddings, tapers, radii)
        error = _compute_relative_error(log_depth - log_target)
        loss = error / example.error_scale + _compute_uncertainty_loss(error, log_error)
        squared_error = 2 * nn.functional.huber_loss(log_depth.exp(), log_target.exp(), reduction="none", delta=20.0)
        return (weights * (loss + SQUARED_ERROR_WEIGHT * squared_error / example.squared_error_scale)).sum()

    _minimize_loss(attention, compute_loss, step_count, 0.008)


def fit_weights(output_path: Path, run_name: str, cache_paths: Sequence[str]) -> None:
    """Fit both stages on the validation frames of `cache_paths` for the run `run_name`, and write `output_path`."""
    torch.manual_seed(0)
    network, generator, run = SparseDepthNetwork(), np.random.default_rng(0), Run.from_name(run_name)
    frames = [frame for path in cache_paths for frame in load_frames(run, Cache.open(path), network)]
    fit_global_stage(network, frames, GLOBAL_STEP_COUNT, generator)
    examples = [build_local_example(frames[index % len(frames)], generator) for index in range(LOCAL_EXAMPLE_COUNT)]
    fit_local_stage(network, examples, LOCAL_STEP_COUNT, generator)
    with open_atomic(output_path) as file:
        file.write(save(network.state_dict()))


if __name__ == "__main__":
    fit_weights(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
