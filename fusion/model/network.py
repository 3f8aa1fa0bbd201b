"""The fusion network, assembled from its stages."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from ...common.geometry.images import Size
from ...common.geometry.tensors import compute_rays, resample_maps
from ...pipeline.cache import Batch
from ...specialists.core.cues import EDGES, Cue, get_variance_key
from . import upsampling
from .bins import AdaptiveBins
from .gate import CueInput
from .refinement import Refinement
from .settings import ModelSettings
from .stages import V2, DecoderBlock, V3Stage, build_v1_stem

MEMORY_RETENTION = 0.5  # per frame; the decay keeps the memory of a long video in the range seen in short clips


class NetworkOutput(NamedTuple):
    """The result of `FusionNetwork.forward`."""

    log_depth: Tensor  # (B, 1, H, W) float32: natural logarithm of metres along the optical axis
    bin_edges: Tensor  # (B, K + 1) log metres at the reference focal length
    memory: Tensor  # (B, S, D): the `memory` argument for the next frame of a sequence
    cue_penalty: Tensor  # (B,): Eq. 7
    log_error: Tensor  # (B, 1, h, w) at about 1/4 size: logarithm of the expected absolute error of `log_depth`


def select_guide(cues: Sequence[Cue]) -> str:
    """Return the batch key that steers the guided filter (Eq. 3): "edges" if it is among `cues`, or else "image"."""
    return EDGES.name if any(cue.name == EDGES.name for cue in cues) else "image"


class FusionNetwork(nn.Module):
    """Predicts log depth from an image and its cues.

    Args:
        cues: The declarations of the input cues.
        settings: The architecture.
        guide: The batch key that steers the guided filter. Defaults to `select_guide(cues)`.
    """

    log_focal: Tensor
    calibration_factor: Tensor

    def __init__(self, cues: Sequence[Cue], settings: ModelSettings, guide: str | None = None) -> None:
        super().__init__()
        self.guide = guide or select_guide(cues)
        self.settings = settings
        self.register_buffer("log_focal", torch.zeros(()))  # of the training camera, in pixels
        # Scales the predicted error, which is learned on training frames, to the true error on validation frames.
        self.register_buffer("calibration_factor", torch.ones(()))
        # Fitted after training, and applied by `postprocess_log_depth` instead of `forward`.
        self.refinement = next((Refinement(cue.prior) for cue in cues if cue.prior), None)
        self._build_layers(cues, settings)

    def _build_layers(self, cues: Sequence[Cue], settings: ModelSettings) -> None:
        width, (eighth_width, sixteenth_width) = settings.v2_width, settings.v3_widths
        is_convex = settings.upsampling == "convex"
        self.cue_inputs = [CueInput(cue, settings, upsampling.GUIDE_WIDTH if is_convex else 0) for cue in cues]
        # The suffix prevents a cue named 'type' or 'keys' from colliding with a method of ModuleDict.
        self.cues = nn.ModuleDict({f"{cue_input.cue.name}_cue": cue_input for cue_input in self.cue_inputs})
        self.v1 = build_v1_stem(settings)
        self.rays = nn.Conv2d(2, width, 1, bias=False) if settings.camera else None
        self.v2 = V2(settings)
        self.v3 = nn.ModuleList(
            [
                V3Stage(width, eighth_width, settings.v3_blocks[0], settings),
                V3Stage(eighth_width, sixteenth_width, settings.v3_blocks[1], settings),
            ]
        )
        # Learned, since identically initialized slots would remain identical.
        self.initial_memory = nn.Parameter(
            torch.randn(settings.memory_slots, settings.memory_width) * 0.1, requires_grad=settings.memory_slots > 0
        )
        self.decoder_blocks = nn.ModuleList(
            [DecoderBlock(sixteenth_width, eighth_width), DecoderBlock(eighth_width, width, settings.v2_skip)]
        )
        self.norm = LayerNorm2d(width)
        self.bins = AdaptiveBins(sixteenth_width, width, settings)
        self.convex = upsampling.ConvexUpsampler(width) if is_convex else None
        self.error = nn.Sequential(nn.Linear(width, 8), nn.ReLU(), nn.Linear(8, 1))

    def compute_focal_shift(self, intrinsics: Tensor) -> Tensor:
        """Return the (B,) offset that makes depth proportional to the focal length in `intrinsics`, (B, 4)."""
        shift = intrinsics[:, :2].log().mean(1) - self.log_focal
        return shift if self.settings.camera else torch.zeros_like(shift)

    def forward(self, batch: Batch, memory: Tensor | None = None) -> NetworkOutput:
        """Predict log depth.

        Args:
            batch: `image`, `intrinsics` and each cue with its log-variance, as `CueDataset` returns them.
            memory: The previous frame's memory, or None for a single image or the start of a sequence.
        """
        size = batch["image"].shape[2], batch["image"].shape[3]
        full_size = _compute_grid_size(size, 1)
        image = ((resample_maps(batch["image"], full_size) - 0.45) * 4).contiguous(memory_format=torch.channels_last)
        x = self.v1(image)
        if self.rays is not None:
            x = x + self.rays(2 * compute_rays(batch["intrinsics"], size, _compute_grid_size(size, 4))[:, :2])

        projections, excesses, cue_penalty = self._project_cues(batch, size)
        if self.cue_inputs:
            excess = torch.cat(excesses, 1)
            uncertainty_weights = torch.stack([cue_input.uncertainty_weights for cue_input in self.cue_inputs])
            uncertainty = (excess.permute(0, 2, 3, 1) @ uncertainty_weights).permute(0, 3, 1, 2)
            consistency = (-excess).exp().mean((1, 2, 3))[:, None]
        else:
            uncertainty, consistency = x.new_zeros(()), image.new_ones(len(image), 1)

        quarter_features = x + sum(projections["v2"])
        for _ in range(self.settings.v2_repeats):
            quarter_features = self.v2(quarter_features, uncertainty)
        initial_memory = self.initial_memory.expand(len(x), -1, -1)
        memory = initial_memory if memory is None else initial_memory + MEMORY_RETENTION * (memory - initial_memory)
        eighth_features, memory = self.v3[0](quarter_features, 0, memory, consistency)
        sixteenth_features, memory = self.v3[1](eighth_features, sum(projections["v3"]), memory, consistency)
        decoded = self.decoder_blocks[0](sixteenth_features, eighth_features)
        cells = self.norm(self.decoder_blocks[1](decoded, quarter_features))
        log_depth, bin_edges = self.bins(sixteenth_features.flatten(2).mT, memory, cells)

        if self.convex is not None:
            log_depth = self.convex(log_depth, cells, image, sum(projections["guide"]))
        elif self.settings.upsampling == "guided":
            guide = resample_maps(batch[self.guide].mean(1, keepdim=True), full_size)
            log_depth = upsampling.upsample_guided(log_depth, guide, self._compute_guide_weights(batch, full_size))
        else:
            log_depth = upsampling.upsample_bilinear(log_depth)
        log_depth = resample_maps(log_depth, size) + self.compute_focal_shift(batch["intrinsics"])[:, None, None, None]
        log_error = self.error(cells.detach().permute(0, 2, 3, 1)).permute(0, 3, 1, 2).float() - 2
        return NetworkOutput(log_depth, bin_edges, memory, cue_penalty, log_error)

    def _compute_guide_weights(self, batch: Batch, size: Size) -> Tensor | None:
        """Return the reliability gate of the guide cue, (B, 1, *size), or None if the filter is unweighted."""
        for cue_input in self.cue_inputs:
            if self.settings.weighted_guide and cue_input.cue.name == self.guide:
                return (-resample_maps(cue_input.compute_excess(batch[get_variance_key(self.guide)]), size)).exp()
        return None

    def _project_cues(self, batch: Batch, size: Size) -> tuple[dict[str, list[Tensor]], list[Tensor], Tensor]:
        """Return the gated projections by destination, each cue's excess log-variance at 1/4 size, and Eq. 7."""
        full_size, quarter_size, sixteenth_size = (_compute_grid_size(size, stride) for stride in (1, 4, 16))
        projections: dict[str, list[Tensor]] = {"v2": [], "v3": [], "guide": []}
        excesses, penalty = [], batch["image"].new_zeros(len(batch["image"]))
        for cue_input in self.cue_inputs:
            value = batch[cue_input.cue.name]
            excess = cue_input.compute_excess(batch[get_variance_key(cue_input.cue.name)])
            excesses.append(resample_maps(excess, quarter_size))
            penalty = penalty + cue_input.weights.weight.square().sum() * excess.mean((1, 2, 3)).exp()
            if cue_input.is_fine:
                value, excess = resample_maps(value, full_size), resample_maps(excess, full_size)
            for destination, projection in cue_input(value, excess).items():
                grid_size = sixteenth_size if destination == "v3" else quarter_size
                projections[destination].append(resample_maps(projection, grid_size))
        return projections, excesses, penalty


def _compute_grid_size(size: Size, stride: int) -> Size:
    """Return the grid at `stride` of an image resized up to a multiple of 16, so that all grids span the same view."""
    return math.ceil(size[0] / 16) * (16 // stride), math.ceil(size[1] / 16) * (16 // stride)
