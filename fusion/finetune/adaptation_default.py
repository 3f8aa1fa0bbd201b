"""Decides whether `finetune` adapts the backbone when `adapt` is None."""

from collections.abc import Sequence

import torch

from ...common.errors import RunError, format_count
from ...common.progress import log
from ..runs.run import Run
from .duration import estimate_adaptation_minutes
from .recordings import SurveyedRecording
from .run_directories import find_started_runs
from .training import Training

MAX_DEFAULT_MINUTES = 15


def should_adapt(
    training: Training, run: Run | None, recordings: Sequence[SurveyedRecording], refit: bool, device: torch.device
) -> bool:
    """Return whether an adaptation should follow `training`, and log the estimated time if that decides.

    Args:
        training: The training with a frozen backbone.
        run: The directory that the user named, or None.
        recordings: The recordings, which are not extracted yet.
        refit: Whether the scored run has a directory of its own.
        device: The device that trains.
    """
    # Adaptation has been measured only with sensor depth, after the unchanged `finetune` recipe.
    if training.settings or any(recording.survey.labels != "sensor" for recording in recordings):
        return False
    # The estimate varies with the machine's load, so it must not decide for a training that has started.
    if started_runs := find_started_runs(training, run, recordings, refit):
        return started_runs.adapt
    try:
        minutes = estimate_adaptation_minutes(training, recordings, device)
    except RunError:  # the starting run has no backbone to adapt
        return False
    duration = f"about {format_count(minutes, 'minute')} on {device}"
    if minutes > MAX_DEFAULT_MINUTES:
        log.info(f"The backbone stays frozen, since adapting it would take {duration}. `adapt=True` adapts it.")
        return False
    log.info(f"After training, adaptation takes {duration}. `adapt=False` skips it.")
    return True
