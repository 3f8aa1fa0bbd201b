"""Estimates the duration of an adaptation by timing its two main operations on a random image."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from ...common.device import autocast_to_half
from ...common.geometry.images import Size, make_centered_intrinsics
from ...specialists.core.cues import get_variance_key
from ..runs.recipe import Recipe
from ..runs.run import Run
from .live_cues import TrainableBackbone, load_backbone_specialists
from .recipe import has_repeating_images


class AdaptationCost(NamedTuple):
    """Wall times in seconds for one image.

    Attributes:
        view_seconds: A forward pass of the whole backbone and its heads.
        sample_seconds: The image's part of a training step, with cached activations where they are used.
    """

    view_seconds: float
    sample_seconds: float


def measure_adaptation_cost(initial_run: Run, recipe: Recipe, size: Size, device: torch.device) -> AdaptationCost:
    """Time the default adaptation of `initial_run` with `recipe`, for images of `size` on `device`.

    Raises:
        RunError: If `initial_run` has no backbone to adapt.
    """
    versions, network = initial_run.read_record().cues, initial_run.load_network(device)
    specialists = load_backbone_specialists(initial_run, versions, device)
    backbone = TrainableBackbone(specialists, None, None, recipe.seed, device, has_repeating_images(recipe))
    images = torch.rand(2, 1, 3, *size, generator=torch.Generator().manual_seed(0)).to(device)
    batch = {"image": images[0], "intrinsics": torch.tensor([make_centered_intrinsics(size, None)], device=device)}
    for cue, version in versions.items():  # placeholders for the cues that a cache supplies
        batch[cue] = torch.ones(1, version.cue.channels, *version.cue.grid(*size), device=device)
        batch[get_variance_key(cue)] = torch.zeros_like(batch[cue][:, :1])

    @torch.no_grad()
    def run_view() -> None:
        backbone.compute_cues(images[1], batch["intrinsics"])["context"].sum().item()  # `item` waits for the device

    @torch.enable_grad()
    def run_sample() -> None:
        with autocast_to_half(device):
            with torch.no_grad():
                network(batch)  # the teacher
            loss = network(batch | backbone.compute_cues(images[0], batch["intrinsics"])).log_depth.mean()
        loss.backward()
        loss.item()

    run_sample()  # warms up, and fills the activation cache
    return AdaptationCost(_measure_seconds(run_view), _measure_seconds(run_sample))


def _measure_seconds(function: Callable[[], None]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
