"""Training speed from the cache, compared with live specialists and with a small end-to-end network."""

import shutil
import time
from collections.abc import Callable, Iterator
from itertools import islice, repeat

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extraction import load_live_specialists
from frames import BenchmarkData
from measure import DEVICE, IS_CUDA, measure_seconds, print_heading, print_row, read_clock
from thirdeye.common.device import MIN_STEPS_TO_COMPILE, autocast_to_half, should_compile
from thirdeye.fusion.data.loader import load_batches, prefetch_frames
from thirdeye.fusion.data.training_set import calibrate_network, open_training_set, plan_batches
from thirdeye.fusion.model.network import FusionNetwork
from thirdeye.fusion.runs.recipe import LARGE_DATASET_MIN_FRAMES, load_recipe
from thirdeye.fusion.training.distributed import SINGLE_PROCESS
from thirdeye.fusion.training.losses import compute_scale_invariant_loss
from thirdeye.fusion.training.step import TrainingStep
from thirdeye.pipeline.cache.reader import Batch

# Every step of an epoch does the same work, so a few are enough. The slow baselines are timed on fewer.
WARMUP_STEPS, TIMED_STEPS, BASELINE_STEPS = (10, 200, 30) if IS_CUDA else (1, 8, 2)
HOST_READ_STEPS = 50


class SwinDepth(nn.Module):
    """Swin-T with a 64-channel feature pyramid that ends at stride 4, for inputs of `size`."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.encoder = timm.create_model("swin_tiny_patch4_window7_224", img_size=size, features_only=True)
        self.laterals = nn.ModuleList(nn.Conv2d(channels, 64, 1) for channels in self.encoder.feature_info.channels())
        self.head = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 1, 1))

    def forward(self, rgb: Tensor) -> Tensor:
        *finer_maps, features = (
            lateral(maps.permute(0, 3, 1, 2)) for lateral, maps in zip(self.laterals, self.encoder(rgb), strict=True)
        )
        for maps in reversed(finer_maps):
            features = maps + F.interpolate(features, maps.shape[2:], mode="bilinear")
        return F.interpolate(self.head(features), rgb.shape[2:], mode="bilinear")


def build_swin_step(size: tuple[int, int]) -> Callable[[Batch], None]:
    """Return a function that runs one training step of a `SwinDepth` on a batch of images of `size`."""
    network = SwinDepth(size).to(DEVICE)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
    if should_compile(DEVICE, MIN_STEPS_TO_COMPILE):
        network.compile(mode="reduce-overhead")

    def run_step(batch: Batch) -> None:
        optimizer.zero_grad()
        with autocast_to_half(DEVICE):
            log_depth = network(batch["image"])
        log_error = log_depth.float() - batch["depth"].clamp(min=1e-3).log()
        compute_scale_invariant_loss(log_error, batch["valid"].float(), 0.5, True).mean().backward()
        optimizer.step()

    return run_step


def measure_step_seconds(
    batches: Iterator[Batch], run_step: Callable[[Batch], object], step_count: int, warmup_steps: int = WARMUP_STEPS
) -> float:
    """Return the mean seconds of `run_step` over `step_count` of `batches`, after `warmup_steps` untimed steps."""
    for batch in islice(batches, warmup_steps):
        run_step(batch)
    return measure_seconds(lambda: [run_step(batch) for batch in islice(batches, step_count)]) / step_count


def measure_wait_fraction(batches: Iterator[Batch], run_step: Callable[[Batch], object]) -> float:
    """Return the fraction of time that `run_step` waits for `batches`. Measuring it synchronizes a GPU."""
    wait_seconds = []

    def iterate_timed_batches() -> Iterator[Batch]:
        while True:
            start_time = read_clock()
            batch = next(batches)
            wait_seconds.append(read_clock() - start_time)
            yield batch

    step_seconds = measure_step_seconds(iterate_timed_batches(), run_step, TIMED_STEPS // 2, warmup_steps=0)
    return sum(wait_seconds) / len(wait_seconds) / step_seconds


def benchmark_training(data: BenchmarkData) -> None:
    """Time training steps on `data`. On a GPU they use the recipe for a large dataset, compiled as in a long run."""
    cache = data.write_cache(min(data.frame_counts))
    recipe = load_recipe(frame_count=LARGE_DATASET_MIN_FRAMES if IS_CUDA else 0)
    training_set = open_training_set(cache, cache.manifest.cues)
    network = FusionNetwork(training_set.reader.cue_declarations, recipe.model)
    calibrate_network(network, [training_set])
    training_step = TrainingStep(network.to(DEVICE), recipe, MIN_STEPS_TO_COMPILE, SINGLE_PROCESS, DEVICE)
    compute_cues = load_live_specialists(cache.manifest.versions.values(), data.size)
    batches = load_batches(plan_batches([training_set], recipe, 0, 10**6), DEVICE, recipe.augment)
    fixed_batch = next(batches)
    crop_size = fixed_batch["image"].shape[2], fixed_batch["image"].shape[3]

    def run_step(batch: Batch) -> None:
        training_step(batch, 1e-4, 1 / recipe.batch_size)

    def run_live_step(batch: Batch) -> None:
        run_step(batch | compute_cues(batch["image"], batch["intrinsics"]))

    if IS_CUDA:
        torch.cuda.reset_peak_memory_stats()
    # The peak excludes the specialists, which `train` does not load.
    initial_bytes = torch.cuda.memory_allocated() if IS_CUDA else 0
    cached_seconds = measure_step_seconds(batches, run_step, TIMED_STEPS)
    peak_bytes = torch.cuda.max_memory_allocated() - initial_bytes if IS_CUDA else 0
    wait_fraction = measure_wait_fraction(batches, run_step)
    in_memory_seconds = measure_step_seconds(repeat(fixed_batch), run_step, TIMED_STEPS // 2, warmup_steps=0)
    print_heading(f"Training on {recipe.batch_size} crops of {crop_size[0]}x{crop_size[1]} per step")
    print_row("from the cache", recipe.batch_size / cached_seconds, "samples/s")
    print_row("from the cache", cached_seconds, "s/step")
    live_seconds = measure_step_seconds(batches, run_live_step, BASELINE_STEPS, WARMUP_STEPS if IS_CUDA else 0)
    print_row("with the specialists run live", live_seconds, "s/step", cached_seconds)
    print_row("waiting for data, decoding included", 100 * wait_fraction, "%")
    start_time = time.process_time()
    for _ in prefetch_frames(plan_batches([training_set], recipe, 0, HOST_READ_STEPS), DEVICE):
        pass
    read_seconds = (time.process_time() - start_time) / HOST_READ_STEPS
    print_row("reading a step's frames, on the host", 1000 * read_seconds, "CPU ms")
    print_row("a step on a batch in memory", in_memory_seconds, "s")
    swin_seconds = measure_step_seconds(repeat(fixed_batch), build_swin_step(crop_size), BASELINE_STEPS)
    print_row("the same for Swin-T with a light decoder", swin_seconds, "s", in_memory_seconds)
    if IS_CUDA:
        print_row("peak memory", peak_bytes / 1e9, "GB")
    batches.close()
    shutil.rmtree(cache.store.location)
