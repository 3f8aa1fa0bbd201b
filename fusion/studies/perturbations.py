"""Perturbations of a network's input batch. None modifies its argument."""

from collections.abc import Callable, Sequence
from itertools import islice

import cv2
import numpy as np
import torch
from torch import Tensor

from ...pipeline.cache import Batch, FrameRecord, Reader
from ...specialists.core.cues import EDGES, get_variance_key
from ..data.augment import SampleSpec, apply_cue_corruption
from ..data.loader import iterate_eval_batches

type Perturbation = Callable[[Batch], Batch]

IMAGE_NOISE_STD = 0.05
TEXTURE_SPATIAL_STD = 2.0  # pixels
TEXTURE_COLOR_STD = 0.15  # a contrast well above this is an edge, which the bilateral filter preserves


def draw_quarter_masks(edges: Tensor, generator: torch.Generator) -> Tensor:
    """Return a mask like `edges`, (B, 1, H, W), of one half-size rectangle per frame, placed by `generator`."""
    masks = torch.zeros_like(edges, dtype=torch.bool)
    height, width = edges.shape[2] // 2, edges.shape[3] // 2
    for mask in masks:
        top, left = (int(torch.randint(side + 1, (), generator=generator)) for side in (height, width))
        mask[:, top : top + height, left : left + width] = True
    return masks


def mask_edges(batch: Batch, generator: torch.Generator) -> Batch:
    """Return `batch` with a half-size rectangle of `edges`, placed by `generator`, zeroed. The variance is kept."""
    edges = batch[EDGES.name]
    return batch | {EDGES.name: edges.masked_fill(draw_quarter_masks(edges, generator), 0)}


def add_image_noise(image: Tensor, generator: torch.Generator) -> Tensor:
    """Return `image`, (B, 3, H, W) in [0, 1], with Gaussian noise from `generator`."""
    return (image + IMAGE_NOISE_STD * torch.randn(image.shape, generator=generator).to(image.device)).clamp(0, 1)


def scale_texture(image: Tensor, factor: float) -> Tensor:
    """Return `image`, (B, 3, H, W) in [0, 1], with the residual of a bilateral filter multiplied by `factor`."""
    frames = np.ascontiguousarray(image.permute(0, 2, 3, 1).cpu().numpy())
    # OpenCV sums the distances of the three channels.
    filtered = [cv2.bilateralFilter(frame, 0, 3 * TEXTURE_COLOR_STD, TEXTURE_SPATIAL_STD) for frame in frames]
    structure = torch.from_numpy(np.stack(filtered)).permute(0, 3, 1, 2).to(image.device)
    return (structure + factor * (image - structure)).clamp(0, 1)


def add_cue_noise(batch: Batch, cue: str, relative_std: float, generator: torch.Generator) -> Batch:
    """Add Gaussian noise to a cue, and the noise's variance to the cue's.

    Args:
        batch: The network's input.
        cue: The cue's name.
        relative_std: The noise's standard deviation, as a multiple of the cue's root mean square in the frame.
        generator: The source of the noise.
    """
    value, variance_key = batch[cue], get_variance_key(cue)
    variance = relative_std**2 * value.square().mean((1, 2, 3), keepdim=True)
    noise = variance.sqrt() * torch.randn(value.shape, generator=generator).to(value.device)
    return batch | {cue: value + noise, variance_key: (batch[variance_key].exp() + variance).log()}


def create_cue_corruption(cue: str, reader: Reader, rows: Sequence[FrameRecord]) -> Perturbation:
    """Return a perturbation that gives `cue` the noise of `eval --noise`, and leaves its variance unchanged.

    It must be applied to the batches of `rows` of `reader` once, in order.
    """
    specs = (SampleSpec(reader, row, corruption=((cue, 1),)) for row in rows)

    def corrupt_cue(batch: Batch) -> Batch:
        batch = batch | {cue: batch[cue].clone()}
        apply_cue_corruption(batch, list(islice(specs, len(batch[cue]))), keep_clean_layout=False)
        return batch

    return corrupt_cue


def create_cue_mismatch(cue: str, reader: Reader, rows: Sequence[FrameRecord]) -> Perturbation:
    """Return a perturbation that takes `cue` and its variance from the frame half of `rows` away.

    It must be applied to the batches of `rows` of `reader` once, in order.
    """
    donor_rows = iter([*rows[len(rows) // 2 :], *rows[: len(rows) // 2]])

    def replace_cue(batch: Batch) -> Batch:
        frame_count = len(batch[cue])
        (donor,) = iterate_eval_batches(reader, list(islice(donor_rows, frame_count)), batch[cue].device, frame_count)
        return batch | {key: donor[key] for key in (cue, get_variance_key(cue))}

    return replace_cue
