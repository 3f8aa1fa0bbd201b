"""`thirdeye specialists fit`: fit the heads of specialists, and write them as weights for `extract`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ...common.atomic_io import create_output_directory, write_atomically
from ...common.device import select_device
from ...common.errors import ConfigurationError, OutputError
from ...common.progress import create_progress_bar
from ...specialists import registry
from ...specialists.core.base import CueMap, Images, Specialist
from ...specialists.core.variance import FittableSpecialist, HeadOutput, predict_mirrored
from ...specialists.dinov2.heads import ContextHead, CueHead
from ...specialists.dinov2.specialist import BackboneSpecialist
from ...specialists.runner import LoadedSpecialist, run_specialists
from ...specialists.wrappers.fitted_variance import (
    FittedVarianceSpecialist,
    build_variance_features,
    save_variance_head,
)
from ...specialists.wrappers.onnx import OnnxSpecialist
from ..cache.cache import Cache
from .heads import BATCH_SIZE, fit_context_head, fit_cue_head, fit_variance_head
from .labels import LABELED_CUES, has_labels
from .samples import Sample, collate_features, collate_images, load_samples, make_batches

DEFAULT_EPOCHS = {"edges": 6, "normals": 12, "layout": 4}
PCA_BATCH_SIZE = 8


def fit_heads(
    caches: Sequence[str],
    out: Path,
    preset: str | None = None,
    specialists: Mapping[str, str] | None = None,
    weights: Mapping[str, Path] | None = None,
    limit: int = 1000,
    epochs: int | None = None,
    device: str | torch.device | None = None,
) -> dict[str, tuple[str, Path]]:
    """Fit the heads of specialists on training frames.

    A backbone specialist gets a cue head and a variance head, or a PCA projection for a context cue. Any other
    specialist gets a variance head only.

    Args:
        caches: Caches with metric depth, of any preset.
        out: The output directory.
        preset: A preset whose specialists are all fitted. None selects "default", unless `specialists` is set.
        specialists: Specialist names by cue. They override or extend `preset`.
        weights: The specialists' existing weights, by cue.
        limit: The maximum number of training frames per cache.
        epochs: The number of epochs per cue head, or None for `DEFAULT_EPOCHS`.
        device: The torch device, or None to select one automatically.

    Returns:
        The specialist's name and the path of its fitted weights, by cue.

    Raises:
        ConfigurationError: If a specialist is classical or stereo.
        DataError: If a cache has no metric depth, or too few labeled frames.
        OutputError: If an output path exists.
    """
    requested_names = dict(registry.get_preset(preset or "default")) if preset or not specialists else {}
    requested_names.update(specialists or {})
    device = select_device(device)
    names, instances, output_paths = {}, {}, {}
    for cue, requested_name in requested_names.items():
        names[cue], weights_path = registry.pin_name(requested_name, (weights or {}).get(cue))
        instances[cue] = _build_specialist(cue, names[cue], weights_path)
        output_paths[cue] = out / (f"{cue}.safetensors" if _is_saved_as_single_file(instances[cue]) else cue)
        if output_paths[cue].exists():
            raise OutputError(f"{output_paths[cue]} exists, and a cache may depend on it. Remove it, or change `out`.")
    create_output_directory(out)

    sample_splits = [load_samples(Cache.open(cache), limit) for cache in caches]
    train_samples = [sample for split in sample_splits for sample in split.train]
    held_out_samples = [sample for split in sample_splits for sample in split.held_out]
    all_samples = train_samples + held_out_samples
    fitted_on = [split.description for split in sample_splits]

    # Sorting by specialist, with context cues first, lets consecutive cues reuse the samples' backbone features.
    feature_key = None
    for cue in sorted(instances, key=lambda cue: (names[cue], cue in LABELED_CUES)):
        specialist, path = instances[cue], output_paths[cue]
        torch.manual_seed(0)
        with registry.translate_specialist_errors(cue, names[cue]):
            if isinstance(specialist, BackboneSpecialist):
                if feature_key != (specialist.name, specialist.layers):
                    _attach_backbone_features(specialist, all_samples, device)
                    feature_key = specialist.name, specialist.layers
                head = _fit_backbone_head(specialist, train_samples, held_out_samples, epochs, device)
                write_atomically(path, specialist.serialize_head(head, fitted_on))
            else:  # an external network was not trained on these frames, so all of them count as held out
                specialist.load(device)
                _fit_and_save_variance(names[cue], specialist, all_samples, fitted_on, path, device)
    return {cue: (names[cue], path) for cue, path in output_paths.items()}


def _build_specialist(cue: str, name: str, weights: Path | None) -> Specialist:
    """Build the specialist `name` for `cue` without a fitted variance head. Raise if it cannot be fitted."""
    specialist = registry.build_specialist(cue, name, weights)
    if isinstance(specialist, FittedVarianceSpecialist):
        specialist = specialist.base_specialist
    if name == "classical" or specialist.stereo:
        raise ConfigurationError(f"The specialist {cue}={name} has no head to fit. Select a monocular network.")
    if isinstance(specialist, BackboneSpecialist) and specialist.backbone.adapter:
        # Its features are better on the adapter's training frames, so a variance head would be overconfident.
        raise ConfigurationError(
            f"{weights} holds an adapter. Fit heads without it, and then adapt a run that uses them."
        )
    return specialist


def _is_saved_as_single_file(specialist: Specialist) -> bool:
    """Return whether `specialist` stores its heads in its own safetensors file, not in a directory."""
    return isinstance(specialist, BackboneSpecialist) or (
        isinstance(specialist, FittableSpecialist) and specialist.cue.name in LABELED_CUES
    )


def _fit_and_save_variance(
    name: str, specialist: Specialist, samples: list[Sample], fitted_on: list[str], path: Path, device: torch.device
) -> None:
    """Fit a variance head for the loaded `specialist` on `samples`, and write it to `path`."""
    cue = specialist.cue
    if isinstance(specialist, FittableSpecialist) and _is_saved_as_single_file(specialist):
        head = fit_variance_head(
            cue.name, lambda batch: specialist.predict(collate_images(batch, device)), samples, device
        )
        specialist.save_fitted(head.cpu(), fitted_on, path)
        return

    def run_specialist(images: Images) -> CueMap:
        (cue_map,) = run_specialists([LoadedSpecialist(name, specialist)], images.rgb, images.intrinsics)
        return cue_map

    def predict_batch(batch: list[Sample]) -> HeadOutput:
        images = collate_images(batch, device)
        return build_variance_features(images, run_specialist(images))

    def get_mirrored_targets(batch: list[Sample]) -> tuple[Tensor, Tensor]:
        """Return the prediction for the mirrored images, as the target for a cue that has no labels."""
        target = predict_mirrored(cue, collate_images(batch, device), lambda images: run_specialist(images).value)
        return target, torch.ones_like(target, dtype=torch.bool)

    get_targets = None if has_labels(cue) else get_mirrored_targets
    head = fit_variance_head(cue.name, predict_batch, samples, device, get_targets)
    if isinstance(specialist, OnnxSpecialist):
        weight_paths = specialist.list_model_files()
    else:
        weight_paths = [specialist.weights] if specialist.weights else []
    save_variance_head(head.cpu(), fitted_on, weight_paths, path)


@torch.no_grad()
def _attach_backbone_features(specialist: BackboneSpecialist, samples: list[Sample], device: torch.device) -> None:
    """Set `features` of each of `samples` to the output of the backbone of `specialist`."""
    with create_progress_bar(specialist.name, len(samples)) as progress_bar:
        for batch in make_batches(samples, BATCH_SIZE):
            batch_features = specialist.backbone.extract_features(collate_images(batch, device), specialist.layers)
            batch_features = batch_features.half().cpu().contiguous(memory_format=torch.channels_last)
            for sample, features in zip(batch, batch_features, strict=True):
                sample.features = features
            progress_bar.update(len(batch))


def _fit_backbone_head(
    specialist: BackboneSpecialist,
    train_samples: list[Sample],
    held_out_samples: list[Sample],
    epochs: int | None,
    device: torch.device,
) -> nn.Module:
    """Return a new head for `specialist`: the cue is fitted on `train_samples`, the variance on `held_out_samples`.

    A context head is a PCA of both sets.
    """
    torch.manual_seed(0)
    head = specialist.create_head().to(device)
    if isinstance(head, ContextHead):
        batches = make_batches(train_samples + held_out_samples, PCA_BATCH_SIZE)
        features = (collate_features(batch, device) for batch in batches)
        fit_context_head(head, features, specialist.backbone.get_widths(specialist.layers))
        return head
    assert isinstance(head, CueHead)

    def predict_batch(batch: list[Sample]) -> HeadOutput:
        return head(collate_features(batch, device), collate_images(batch, device))

    fit_cue_head(head, train_samples, epochs or DEFAULT_EPOCHS[head.cue.name], device)
    head.variance = fit_variance_head(head.cue.name, predict_batch, held_out_samples, device)
    return head
