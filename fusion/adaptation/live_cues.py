"""Cues that are computed from the images during adaptation: by frozen specialists, or by the trainable backbone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...common.errors import ConfigurationError, RunError
from ...pipeline.cache import Batch, Cache, CueVersion, FrameRecord, Reader
from ...specialists.core.adapter import Adapter
from ...specialists.core.base import CueMap, Images
from ...specialists.core.cues import LOG_VARIANCE_RANGE, get_variance_key
from ...specialists.dinov2.specialist import BackboneSpecialist
from ...specialists.runner import LoadedSpecialist, run_specialists
from ..runs.run import Run
from ..runs.specialist_loading import load_bundled_specialist
from .activation_cache import ActivationCache
from .low_rank import TrainableAdapter, create_identity_adapter

# The gradient flows through this cue alone. The others are computed from the same features, without one.
TRAINED_CUE = "context"
DEFAULT_RANK = 8
DEFAULT_BLOCK_COUNT = 6


def _to_batch(cue_maps: Mapping[str, CueMap], device: torch.device) -> Batch:
    batch = {}
    for cue, (value, log_variance) in cue_maps.items():
        batch[cue] = value.to(device)
        batch[get_variance_key(cue)] = log_variance.detach().to(device).clamp(*LOG_VARIANCE_RANGE)  # as in a cache
    return batch


def select_stored_fingerprints(
    cache: Cache, versions: Mapping[str, CueVersion], rows: Sequence[FrameRecord]
) -> dict[str, str]:
    """Return the fingerprint of each of the cue `versions` that `cache` holds for all of `rows`."""
    fingerprints = {cue: version.compute_fingerprint(cache.manifest.size) for cue, version in versions.items()}
    return {
        cue: key
        for cue, key in fingerprints.items()
        if key in cache.versions and not cache.versions[key].find_missing_frames(rows)
    }


def load_backbone_specialists(
    run: Run, versions: Mapping[str, CueVersion], device: torch.device
) -> dict[str, LoadedSpecialist]:
    """Load from `run` onto `device` those of the cue `versions` that have the specialist of TRAINED_CUE."""
    return {
        cue: load_bundled_specialist(version, run, device)
        for cue, version in versions.items()
        if TRAINED_CUE in versions and version.specialist == versions[TRAINED_CUE].specialist
    }


class LiveCueReader(Reader):
    """Reads the cues that a cache holds, and computes the others from its images.

    Args:
        cache: The cache to read.
        rows: The frames that will be read.
        versions: The version of each cue, by name.
        specialists: The loaded specialists, of at least the cues that `cache` lacks.
        device: The device of `specialists`.
    """

    def __init__(
        self,
        cache: Cache,
        rows: Sequence[FrameRecord],
        versions: Mapping[str, CueVersion],
        specialists: Mapping[str, LoadedSpecialist],
        device: torch.device,
    ) -> None:
        fingerprints = select_stored_fingerprints(cache, versions, rows)
        mirrored_versions = {cue: versions[cue].make_mirrored_version() for cue in fingerprints}
        super().__init__(cache, rows, fingerprints, select_stored_fingerprints(cache, mirrored_versions, rows))
        self.specialists = {cue: specialists[cue] for cue in versions if cue not in fingerprints}
        self.device = device

    @torch.no_grad()
    def decode(self, quantized: Batch) -> Batch:
        """Decode the batch `quantized`, and add the cues that the cache lacks."""
        batch = super().decode(quantized)
        if not self.specialists:
            return batch
        rgb, intrinsics = batch["image"].to(self.device), batch["intrinsics"].to(self.device)
        cue_maps = run_specialists(self.specialists.values(), rgb, intrinsics)
        return batch | _to_batch(dict(zip(self.specialists, cue_maps, strict=True)), batch["image"].device)


class TrainableBackbone:
    """A copy of the backbone of the context cue with a trainable adapter, and the frozen heads that read it.

    Args:
        specialists: The loaded specialists by cue. Those that share the context's backbone are adapted.
        rank: The adapter's rank, or None for the default.
        blocks: The number of final blocks to adapt, or None for the default.
        seed: The seed of a new adapter.
        device: The device of `specialists`.
        cache_activations: Whether images repeat exactly, so that the frozen blocks' outputs are worth keeping.

    Attributes:
        specialists: The adapted specialists, by cue.
        adapter: The trainable parameters. They start from the backbone's existing adapter, if it has one.
        rank: The adapter's rank.
        block_count: The number of adapted blocks.

    Raises:
        RunError: The context cue does not come from a vision transformer.
        ConfigurationError: `rank` or `blocks` is out of range, or conflicts with the existing adapter.
    """

    def __init__(
        self,
        specialists: Mapping[str, LoadedSpecialist],
        rank: int | None,
        blocks: int | None,
        seed: int,
        device: torch.device,
        cache_activations: bool,
    ) -> None:
        candidates = {cue: item for cue, (_, item) in specialists.items() if isinstance(item, BackboneSpecialist)}
        if TRAINED_CUE not in candidates:
            raise _make_backbone_error(f"has no {TRAINED_CUE!r} cue from a backbone")
        name, self.backbone = candidates[TRAINED_CUE].name, candidates[TRAINED_CUE].backbone
        self.specialists = {cue: item for cue, item in candidates.items() if item.backbone == self.backbone}
        self.network = self.backbone.create_network().to(device).eval().requires_grad_(False)
        if not (block_list := _find_blocks(self.network, self.backbone.context_layers)):
            raise _make_backbone_error(f"takes {TRAINED_CUE!r} from {name}, which is not a plain vision transformer")
        block_layers = [_list_linear_layers(self.network, block) for block in block_list]

        adapter = self.backbone.adapter or _create_adapter(block_layers, rank, blocks, seed)
        self.rank = len(next(iter(adapter.factors.values()))[0])
        self.block_count = sum(not layers.keys().isdisjoint(adapter.factors) for layers in block_layers)
        if rank not in (None, self.rank) or blocks not in (None, self.block_count):
            raise ConfigurationError(
                f"`init` has an adapter with `rank={self.rank}` and `blocks={self.block_count}`, which is trained "
                "further. Omit those options."
            )
        self.adapter = TrainableAdapter(adapter).to(device)
        self.adapter.attach_to(self.network)
        self.activation_cache = None
        if cache_activations and device.type == "cpu" and (frozen_count := len(block_list) - self.block_count):
            self.activation_cache = ActivationCache(block_list, frozen_count, self.backbone.context_layers)

    @torch.compiler.disable
    def compute_cues(self, rgb: Tensor, intrinsics: Tensor) -> Batch:
        """Return each adapted cue and its log-variance for `rgb`, (B, 3, H, W) in [0, 1], and `intrinsics`, (B, 4)."""
        if self.activation_cache:
            self.activation_cache.select_images(rgb)
        images, cue_maps = Images(rgb, intrinsics), {}
        images.shared(self.backbone, lambda: self.backbone.run_network(self.network, rgb))
        for cue, specialist in self.specialists.items():
            # The heads run in float32, as in `extract`: the context's log-variance is a difference of two norms.
            needs_gradient = cue == TRAINED_CUE and torch.is_grad_enabled()
            with torch.autocast(rgb.device.type, enabled=False), torch.set_grad_enabled(needs_gradient):
                cue_maps[cue] = specialist(images)
        return _to_batch(cue_maps, rgb.device)

    def attach_to(self, fusion_network: nn.Module) -> None:
        """Make `fusion_network` read the adapted cues in place of those in its batch, which is not modified."""

        def replace_cues(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            batch, *other_inputs = inputs
            return batch | self.compute_cues(batch["image"], batch["intrinsics"]), *other_inputs

        fusion_network.register_forward_pre_hook(replace_cues)


def _make_backbone_error(problem: str) -> RunError:
    return RunError(f"`init` {problem}, so it cannot be adapted. Start from a run that uses DINOv2 or a timm ViT.")


def _find_blocks(network: nn.Module, read_indices: Sequence[int]) -> Any:
    """Return the block list of a timm ViT whose last block is the last of `read_indices`, or else None."""
    blocks = getattr(getattr(network, "model", network), "blocks", ())  # timm's feature extractor wraps the model
    has_linear_layers = all(_list_linear_layers(block, block) for block in blocks)
    return blocks if has_linear_layers and len(blocks) == max(read_indices) + 1 else None


def _list_linear_layers(network: nn.Module, block: nn.Module) -> dict[str, nn.Linear]:
    """Return the linear layers of `block`, by their names in `network`."""
    members = set(block.modules())
    return {name: item for name, item in network.named_modules() if item in members and isinstance(item, nn.Linear)}


def _create_adapter(
    block_layers: list[dict[str, nn.Linear]], rank: int | None, blocks: int | None, seed: int
) -> Adapter:
    blocks = min(DEFAULT_BLOCK_COUNT, len(block_layers)) if blocks is None else blocks
    if not 1 <= blocks <= len(block_layers):
        raise ConfigurationError(f"`blocks` must be from 1 to {len(block_layers)} for this backbone, got {blocks}.")
    layers = {name: layer for layers in block_layers[-blocks:] for name, layer in layers.items()}
    rank, max_rank = DEFAULT_RANK if rank is None else rank, min(min(layer.weight.shape) for layer in layers.values())
    if not 1 <= rank <= max_rank:
        raise ConfigurationError(f"`rank` must be from 1 to {max_rank} for this backbone, got {rank}.")
    return create_identity_adapter(layers, rank, seed)
