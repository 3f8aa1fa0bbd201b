"""A run's training frames, their sampling order, and the statistics that initialize the network."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...common.errors import DataError, format_count, format_frame_ids
from ...common.progress import create_progress_bar, log
from ...pipeline.cache import Cache, FrameRecord, Reader
from ...specialists.core.cues import get_variance_key
from ..model.gate import CueInput
from ..model.network import FusionNetwork
from ..model.settings import ModelSettings
from ..runs.recipe import Recipe
from ..training.distributed import SINGLE_PROCESS, ProcessGroup
from .augment import SampleSpec, draw_sample_spec
from .loader import iterate_eval_batches

CALIBRATION_FRAMES = 32
DEPTH_SAMPLES = 500_000  # per cache
CLIP_FRAMES = 3
# Clips are used only if this fraction of the frames has a predecessor. Otherwise most clips would repeat one frame,
# at three times the cost.
MIN_CONSECUTIVE_FRACTION = 0.25
EMPIRICAL_PRIOR_BLEND = 0.01  # separates equal quantiles, whose bin would have no width


@dataclass
class TrainingSet:
    """The frames that a run takes from one cache.

    Attributes:
        reader: The reader of those frames.
        train: The training frames.
        val: The validation frames.
        previous_frames: The preceding training frame in the same sequence, by slot. Empty if clips are not used.
        log_depths: A random sample of the training log depths, (N,).
        log_focals: The log focal length, in pixels, of the frame of each of `log_depths`, (N,).
    """

    reader: Reader
    train: list[FrameRecord]
    val: list[FrameRecord]
    previous_frames: dict[int, FrameRecord]
    log_depths: np.ndarray
    log_focals: np.ndarray


def _sample_depths(
    cache: Cache, rows: Sequence[FrameRecord], samples_per_frame: int
) -> tuple[list[FrameRecord], list[np.ndarray], list[np.ndarray]]:
    """Return the `rows` with valid depth, and the sampled log depths and log focal lengths of each training frame."""
    valid_rows, log_depths, log_focals = [], [], []
    generator = np.random.default_rng(0)
    with create_progress_bar("survey", len(rows)) as progress_bar:
        for row, (metres, valid_mask) in zip(rows, cache.iterate_depth_maps(rows), strict=True):
            if (valid_depths := metres[valid_mask]).size:
                valid_rows.append(row)
                if row.split == "train":
                    samples = np.log(generator.choice(valid_depths, samples_per_frame))
                    if not cache.manifest.dataset.metric:
                        samples -= np.log(np.median(valid_depths))
                    log_depths.append(samples)
                    log_focal = math.log(row.intrinsics[0] * row.intrinsics[1]) / 2
                    log_focals.append(np.full(samples_per_frame, log_focal, np.float32))
            progress_bar.update()
    return valid_rows, log_depths, log_focals


def _find_previous_frames(rows: Sequence[FrameRecord], videos: Container[str] | None) -> dict[int, FrameRecord]:
    """Map each slot of `rows` to the preceding frame of its sequence, or return {} if too few frames have one."""
    video_rows = [row for row in rows if row.sequence and (videos is None or row.sequence in videos)]
    predecessors = {(row.sequence, row.position + 1): row for row in video_rows}
    previous_frames = {
        row.slot: predecessors[key] for row in rows if (key := (row.sequence, row.position)) in predecessors
    }
    return previous_frames if len(previous_frames) >= MIN_CONSECUTIVE_FRACTION * len(rows) else {}


def open_training_set(
    cache: Cache,
    fingerprints: dict[str, str],
    mirrored: dict[str, str] | None = None,
    rows: list[FrameRecord] | None = None,
    videos: Container[str] | None = None,
) -> TrainingSet:
    """Open a cache for training. Frames without valid depth are excluded, with a warning that counts them.

    Args:
        cache: The cache.
        fingerprints: The version of each cue, by name.
        mirrored: The fingerprint of the mirrored view of each cue that has one, by name.
        rows: The candidate frames. By default, the training and validation splits.
        videos: The sequences from which clips may be drawn. By default, all.

    Returns:
        The frames with valid depth, their reader and their depth statistics.

    Raises:
        CacheError: A frame is missing, stale or damaged.
        DataError: No training frame has valid depth.
    """
    rows = cache.list_frames("train") + cache.list_frames("val") if rows is None else rows
    labelled_rows = list(filter(cache.depth.layer.covers_frame, rows))
    reader = Reader(cache, labelled_rows, fingerprints, mirrored)
    samples_per_frame = max(DEPTH_SAMPLES // max(len(rows), 1), 4)
    valid_rows, log_depths, log_focals = _sample_depths(cache, labelled_rows, samples_per_frame)

    train, val = ([row for row in valid_rows if row.split == split] for split in ("train", "val"))
    if not train:
        raise DataError(
            f"{cache.store} has no training frame with valid depth, of "
            f"{format_count(len(cache.list_frames('train')))}. Add depth to the dataset, and extract again."
        )
    valid_slots = {row.slot for row in valid_rows}
    if excluded_ids := [row.id for row in rows if row.slot not in valid_slots]:
        log.warning(f"Excluded from training, having no valid depth: {format_frame_ids(excluded_ids)}.")
    previous_frames = _find_previous_frames(train, videos)
    return TrainingSet(reader, train, val, previous_frames, np.concatenate(log_depths), np.concatenate(log_focals))


def compute_batch_size(datasets: Sequence[TrainingSet], recipe: Recipe) -> int:
    """Return the batch size of `recipe`, limited to the number of training frames in the largest of `datasets`."""
    return min(recipe.batch_size, max(len(dataset.train) for dataset in datasets))


def _count_batches(dataset: TrainingSet, batch_size: int) -> int:
    return max(len(dataset.train) // batch_size, 1)


def count_steps_per_epoch(datasets: Sequence[TrainingSet], recipe: Recipe) -> int:
    """Return the number of batches of `recipe` in one pass over `datasets`. Each supplies at least one."""
    batch_size = compute_batch_size(datasets, recipe)
    return sum(_count_batches(dataset, batch_size) for dataset in datasets)


def count_total_steps(datasets: Sequence[TrainingSet], recipe: Recipe) -> int:
    """Return `recipe.steps` if set, or else the steps of its epochs over `datasets`, at least `recipe.min_steps`."""
    return recipe.steps or max(recipe.epochs * count_steps_per_epoch(datasets, recipe), recipe.min_steps)


def _shuffle_epoch(datasets: Sequence[TrainingSet], recipe: Recipe, epoch: int) -> list[tuple[TrainingSet, np.ndarray]]:
    """Return the dataset and frame indices of each batch of `epoch`.

    A batch comes from one dataset, since image sizes differ. A dataset smaller than a batch repeats its frames.
    """
    generator = np.random.default_rng([recipe.seed, 0, epoch])
    batch_size = compute_batch_size(datasets, recipe)
    batches = []
    for dataset in datasets:
        shape = _count_batches(dataset, batch_size), batch_size
        batches += [(dataset, indices) for indices in np.resize(generator.permutation(len(dataset.train)), shape)]
    return [batches[index] for index in generator.permutation(len(batches))]


def _extend_to_clips(specs: list[SampleSpec], previous_frames: dict[int, FrameRecord]) -> list[SampleSpec]:
    """Return the clips that end in `specs`, in time-major order. The first frame of a sequence is repeated."""
    frames = clips = [spec._replace(clip_index=CLIP_FRAMES - 1) for spec in specs]
    for clip_index in reversed(range(CLIP_FRAMES - 1)):
        frames = [
            spec._replace(row=previous_frames.get(spec.row.slot, spec.row), clip_index=clip_index) for spec in frames
        ]
        clips = frames + clips
    return clips


def plan_batches(
    datasets: Sequence[TrainingSet], recipe: Recipe, start: int, stop: int, group: ProcessGroup = SINGLE_PROCESS
) -> Iterator[list[SampleSpec]]:
    """Draw the samples of each training step.

    A global batch depends only on the seed and the step, so resumed and distributed runs draw the same samples.

    Args:
        datasets: The training sets.
        recipe: Supplies the seed, batch size, augmentation and probability of clips.
        start: The first step.
        stop: The step after the last.
        group: The process group over which each batch is sharded.

    Yields:
        This process's samples. In a step on clips, each has CLIP_FRAMES entries, in time-major order.
    """
    batches = None
    for step in range(start, stop):
        epoch, batch_index = divmod(step, count_steps_per_epoch(datasets, recipe))
        if batches is None or batch_index == 0:
            batches = _shuffle_epoch(datasets, recipe, epoch)
        dataset, indices = batches[batch_index]
        generator = np.random.default_rng([recipe.seed, 1, step])
        specs = [draw_sample_spec(dataset.train[index], dataset.reader, recipe.augment, generator) for index in indices]
        specs = list(group.shard(specs))
        if dataset.previous_frames and generator.random() < recipe.clips:
            specs = _extend_to_clips(specs, dataset.previous_frames)
        yield specs


def _pool_depth_samples(datasets: Sequence[TrainingSet]) -> np.ndarray:
    """Return the log depths and log focal lengths, (2, N), of the metric `datasets`, or of all if none is metric."""
    datasets = [dataset for dataset in datasets if dataset.reader.depth.layer.dataset_info.metric] or datasets
    # Every dataset has about DEPTH_SAMPLES samples, so each is subsampled in proportion to its frame count.
    max_frame_count = max(len(dataset.train) for dataset in datasets)
    samples = []
    for dataset in datasets:
        stride = round(max_frame_count / len(dataset.train))
        samples.append(np.stack([dataset.log_depths, dataset.log_focals])[:, ::stride])
    return np.concatenate(samples, 1)


def _compute_bin_edges(log_depths: np.ndarray, settings: ModelSettings) -> np.ndarray:
    """Return the `settings.bins` + 1 edges of the bin prior, from the quantiles of `log_depths`.

    A blend with uniform edges over a wider range lets the expectation over the bins reach the extreme depths.
    """
    bin_count = settings.bins
    quantiles = np.quantile(log_depths, np.linspace(1e-4, 1 - 1e-4, bin_count + 1))
    uniform_edges = np.linspace(quantiles[0] - 0.3, quantiles[-1] + 0.3, bin_count + 1)
    end_weights = np.abs(np.linspace(-1, 1, bin_count + 1)) ** 8
    blend_weights = 0.3 + 0.7 * end_weights if settings.bin_prior == "blended" else EMPIRICAL_PRIOR_BLEND
    return np.sort(quantiles + (uniform_edges - quantiles) * blend_weights)


@torch.no_grad()
def calibrate_network(network: FusionNetwork, datasets: Sequence[TrainingSet]) -> None:
    """Initialize the reference focal length, bin edges and gate statistics of `network` from `datasets`."""
    log_depths, log_focals = _pool_depth_samples(datasets)
    network.log_focal.fill_(float(log_focals.mean()))
    focal_shift = log_focals - log_focals.mean() if network.settings.camera else 0
    network.bins.prior.copy_(torch.from_numpy(_compute_bin_edges(log_depths - focal_shift, network.settings)))
    calibrate_gates(network.cue_inputs, datasets[0].reader, sample_calibration_rows(datasets[0].train))


def sample_calibration_rows(rows: Sequence[FrameRecord]) -> list[FrameRecord]:
    """Return at most CALIBRATION_FRAMES evenly spaced elements of `rows`."""
    return list(rows[:: max(math.ceil(len(rows) / CALIBRATION_FRAMES), 1)])


def calibrate_gates(inputs: Sequence[CueInput], reader: Reader, rows: Sequence[FrameRecord]) -> None:
    """Set the value and log-variance statistics of each of `inputs` from `rows`, as `reader` decodes them."""
    (batch,) = iterate_eval_batches(reader, rows, torch.device("cpu"), len(rows))
    for cue_input in inputs:
        cue_input.calibrate(batch[cue_input.cue.name], batch[get_variance_key(cue_input.cue.name)])
