"""Running a set of specialists on a batch, for both extraction and prediction."""

from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import registry
from .core.base import (
    CueMap,
    Images,
    Specialist,
    add_default_variance,
    compute_extrema,
    validate_extrema,
    validate_output_shapes,
)


class LoadedSpecialist(NamedTuple):
    """A specialist whose `load` has been called, with the name that it was selected by."""

    name: str
    specialist: Specialist


def load_specialist(
    cue: str, name: str, weights: Path | None, device: torch.device, revision: str, identity: dict[str, str]
) -> LoadedSpecialist | None:
    """Build and load the specialist that a cache or run records.

    Args:
        cue: The cue's name.
        name: The specialist's name.
        weights: The path of its weights, if any.
        device: The device to load it onto.
        revision: The recorded revision.
        identity: The recorded identity.

    Returns:
        The specialist, or None if its local code or weights do not match `revision` and `identity`.
    """
    specialist = registry.build_specialist(cue, name, weights, revision)
    with registry.translate_specialist_errors(cue, name):
        if (str(specialist.revision), registry.compute_identity(specialist)) != (revision, identity):
            return None
        specialist.load(device)
    return LoadedSpecialist(name, specialist)


def run_specialists(
    specialists: Iterable[LoadedSpecialist], rgb: Tensor, intrinsics: Tensor, right: Tensor | None = None
) -> Iterator[CueMap]:
    """Run specialists on one batch, and validate their outputs.

    Args:
        specialists: The specialists to run.
        rgb: (B, 3, H, W) float32 in [0, 1].
        intrinsics: (B, 4): fx, fy, cx, cy in pixels of `rgb`.
        right: The right camera's images, like `rgb`, for stereo specialists.

    Yields:
        Each specialist's output, in order.

    Raises:
        PluginError: A specialist raised an exception, or returned invalid output.
    """
    specialists = list(specialists)
    outputs = list(launch_specialists(specialists, rgb, intrinsics, right))
    if outputs and not torch.compiler.is_exporting():  # an exported graph cannot contain data-dependent branches
        validate_outputs(specialists, torch.stack([compute_extrema(output) for output in outputs]))
    yield from outputs


def launch_specialists(
    specialists: Iterable[LoadedSpecialist], rgb: Tensor, intrinsics: Tensor, right: Tensor | None = None
) -> Iterator[CueMap]:
    """Run `specialists` on `rgb`, `intrinsics` and `right` as `run_specialists` does, without a device sync.

    Only shapes are checked, so the caller must call `validate_outputs` before using the values.
    """
    shared_results: dict[Hashable, Any] = {}
    for name, specialist in specialists:
        # Each specialist gets copies, since it may normalize in place.
        right_copy = right.clone() if right is not None and specialist.stereo else None
        images = Images(rgb.clone(), intrinsics.clone(), shared_results, right_copy)
        with registry.translate_specialist_errors(specialist.cue.name, name, passthrough=torch.OutOfMemoryError):
            output = specialist(images)
        if torch.compiler.is_exporting():
            yield CueMap(*add_default_variance(output))
        else:
            yield validate_output_shapes(name, specialist.cue, images, output)


def validate_outputs(specialists: Iterable[LoadedSpecialist], extrema: Tensor) -> None:
    """Check the values of N `specialists`, given `extrema`, (N, 4), from `compute_extrema`."""
    for (name, specialist), output_extrema in zip(specialists, extrema.tolist(), strict=True):
        validate_extrema(name, specialist.cue, output_extrema)
