"""Loads the specialists that a run bundles. Training and scoring from a cache do not import this module."""

import torch

from ...common.errors import RunError
from ...common.trust import require_trusted_code
from ...pipeline.cache import CueVersion
from ...specialists.registry import is_custom_code
from ...specialists.runner import LoadedSpecialist, load_specialist
from .bundle import SPECIALISTS_DIRECTORY, WEIGHTS_DIRECTORY, resolve_bundled_specialist
from .run import Run


def load_bundled_specialist(version: CueVersion, run: Run, device: torch.device) -> LoadedSpecialist:
    """Load the specialist of the cue `version` from the files of `run` onto `device`.

    Raises:
        RunError: The specialist needs stereo pairs, or differs from the one that the run was trained with.
        PluginError: The specialist is untrusted or cannot be loaded.
    """
    cue = version.cue.name
    if version.stereo:
        raise RunError(
            f"{run.directory} needs stereo pairs for {cue}={version.specialist}, so it runs only from a cache. "
            "Train with a single-image specialist."
        )
    name, weights = resolve_bundled_specialist(version, run.directory)
    if is_custom_code(name):
        require_trusted_code(name, run.directory)
    if not (specialist := load_specialist(cue, name, weights, device, version.revision, version.identity)):
        raise RunError(
            f"{run.directory} was trained with other weights or code for {cue}={version.specialist}. "
            f"Restore {run.directory / SPECIALISTS_DIRECTORY / cue / WEIGHTS_DIRECTORY}, and install the same release "
            "of the specialist."
        )
    return specialist
