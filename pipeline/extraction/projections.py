"""The feature projection of a timm backbone, which `extract` fits once and stores in the cache."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from ...common.errors import DataError, ThirdEyeError, format_count
from ...common.geometry.images import crop_and_resize
from ...common.progress import create_progress_bar
from ...common.sampling import sample_evenly
from ...specialists import registry
from ...specialists.core.base import Images
from ...specialists.dinov2.heads import ContextHead
from ...specialists.dinov2.specialist import BackboneSpecialist
from ..cache.cache import Cache
from ..cache.manifest import CueVersion
from ..cache.store import PROJECTIONS_KEY
from ..datasets.base import Dataset, Frame
from ..fitting.heads import fit_context_head
from .cue_versions import build_cue_version

FITTING_FRAME_COUNT = 48


def apply_stored_projections(versions: Mapping[str, CueVersion], cache: Cache) -> dict[str, CueVersion]:
    """Return `versions`, each replaced by its counterpart in `cache` if that stores its projection."""
    return {
        cue: (version.in_cache and _find_stored_projection(version, cache)) or version
        for cue, version in versions.items()
    }


def fit_missing_projections(
    versions: Mapping[str, CueVersion],
    cache: Cache,
    dataset: Dataset,
    frames: Mapping[str, Frame],
    device: torch.device,
) -> dict[str, CueVersion]:
    """Fit and store the projections that `cache` does not have yet.

    Args:
        versions: The requested version of each cue.
        cache: The cache, with its new frame table.
        dataset: The reader of the training images.
        frames: The frames that are on disk, by id.
        device: The device that runs the backbone.

    Returns:
        `versions` with their projections. A projection changes a cue's fingerprint, but not its shape.

    Raises:
        DataError: A projection must be fitted, and there is no readable training frame.
    """
    fitted_versions = dict(versions)
    for cue, version in versions.items():
        if version.in_cache:
            stored_version = _find_stored_projection(version, cache)
            fitted_versions[cue] = stored_version or _fit_projection(version, cache, dataset, frames, device)
    return fitted_versions


def _find_stored_projection(requested: CueVersion, cache: Cache) -> CueVersion | None:
    """Return the stored version of `requested` with an intact projection. Refitting would make every frame stale."""
    for version in cache.manifest.versions.values():
        is_same_specialist = (
            version.cue == requested.cue
            and version.specialist == requested.specialist
            and version.revision == requested.revision
            and requested.identity.items() <= version.identity.items()
        )
        if is_same_specialist and version.in_cache and version.view == "main":
            content = cache.store.read(f"{PROJECTIONS_KEY}/{Path(version.weights or '').name}")
            if content and hashlib.sha256(content).hexdigest() == version.identity.get("head"):
                return version
    return None


def _sample_training_images(
    cache: Cache, dataset: Dataset, frames: Mapping[str, Frame], device: torch.device
) -> Iterator[Images]:
    rows = [row for row in cache.list_frames("train") if row.id in frames and all(row.source_size)]
    for row in sample_evenly(rows, FITTING_FRAME_COUNT):
        with suppress(ThirdEyeError):  # the shard's task reports unreadable frames
            pixels = crop_and_resize(dataset.read_image(frames[row.id]), row.box, cache.manifest.size)
            rgb = torch.from_numpy(np.array(pixels)).to(device)[None] / 255
            yield Images(rgb, torch.tensor([row.intrinsics]).to(device))


@torch.no_grad()
def _fit_projection(
    version: CueVersion, cache: Cache, dataset: Dataset, frames: Mapping[str, Frame], device: torch.device
) -> CueVersion:
    cue, name = version.cue.name, version.specialist
    specialist = registry.build_specialist(cue, name)
    assert isinstance(specialist, BackboneSpecialist)
    head = specialist.create_head()
    assert isinstance(head, ContextHead)
    if not (images := list(_sample_training_images(cache, dataset, frames, device))):
        raise DataError(
            f"{cue}={name} fits its projection on training frames, and {cache.store} has none. Pass the projection "
            f"that your run trained with as `weights={ {cue: 'FILE'} }`. It is in the run's specialists/{cue}/weights."
        )

    def iterate_features() -> Iterator[torch.Tensor]:
        with create_progress_bar("project", len(images)) as progress_bar:
            while images:
                yield specialist.backbone.extract_features(images.pop(), specialist.layers)
                progress_bar.update()

    provenance = f"{cache.manifest.dataset.name}: the projection, on {format_count(len(images), 'training frame')}"
    with registry.translate_specialist_errors(cue, name):
        fit_context_head(head, iterate_features(), specialist.backbone.get_widths(specialist.layers))
    content = specialist.serialize_head(head, [provenance])
    filename = Path(f"{hashlib.sha256(content).hexdigest()[:16]}.safetensors")
    cache.store.write_many({f"{PROJECTIONS_KEY}/{filename}": content})
    local_path = version.model_copy(update={"weights": filename}).with_local_weights(cache.store).weights
    return build_cue_version(cue, name, local_path).model_copy(update={"weights": filename, "in_cache": True})
