"""Selects the source of a dataset's training depth. Labellers are imported on demand."""

from collections.abc import Sequence
from pkgutil import resolve_name

from ..cache.manifest import Manifest
from ..cache.store import Store
from ..datasets.base import COMPUTED_LABELS, Dataset, Frame, LabelName
from .base import ArtifactStore, Labeller

LABELLERS = {"stereo": "stereo.labeller:StereoLabeller", "sfm": "sfm.labeller:SfmLabeller"}


def select_labels(dataset: Dataset, frames: Sequence[Frame], manifest: Manifest | None) -> LabelName:
    """Return the labels that the options request, or else the sensor's if there are any, or else computed ones.

    Args:
        dataset: The reader.
        frames: Its selected frames.
        manifest: The existing cache's manifest, if any. Sensor depth that it holds counts, since the files may only
            be unmounted.
    """
    if requested_labels := dataset.options.requested_labels:
        return requested_labels
    training_frames = [frame for frame in frames if frame.split != "test"] or frames
    has_cached_depth = manifest and not set(manifest.truths) <= set(COMPUTED_LABELS)
    has_depth = has_cached_depth or any(frame.ground_truths for frame in training_frames)
    if has_depth or "labels" not in dataset.supported_options:
        return "sensor"
    return "stereo" if any(map(dataset.find_right_image, training_frames)) else dataset.fallback_labels


def create_labeller(labels: LabelName, dataset: Dataset, store: Store) -> Labeller | None:
    """Return the labeller that computes `labels` for `dataset` into the cache at `store`, or None for "sensor"."""
    if labels == "sensor":
        return None
    return resolve_name(f"{__package__}.{LABELLERS[labels]}")(dataset, ArtifactStore(store, labels))
