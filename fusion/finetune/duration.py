"""The estimated duration of the adaptation in `finetune`."""

import math
from collections.abc import Sequence

import torch

from ..adaptation.estimate import measure_adaptation_cost
from .recordings import SurveyedRecording
from .training import Training

VALIDATION_FACTOR = 1.2  # validation, the losses and the optimizer, relative to the forward and backward passes


def estimate_adaptation_minutes(
    training: Training, recordings: Sequence[SurveyedRecording], device: torch.device
) -> int:
    """Return the wall time of the adaptation that follows `training` on `recordings`, on `device`, rounded up.

    It includes the extraction of the adapted cues.

    Raises:
        RunError: The starting run has no backbone to adapt.
    """
    initial_run, recipe = training.initial_run, training.build_adaptation_recipe()
    train_count = sum(recording.train_frame_count for recording in recordings)
    step_count = recipe.steps or max(recipe.epochs * (train_count // recipe.batch_size), recipe.min_steps)
    sizes = {recording.config.size for recording in recordings if recording.config.size}
    costs = {size: measure_adaptation_cost(initial_run, recipe, size, device) for size in sizes}
    seconds = 0.0
    for recording in recordings:
        assert recording.config.size
        cost = costs[recording.config.size]
        sample_count = step_count * recipe.batch_size * recording.train_frame_count / train_count
        # Each frame and its mirror image pass through the frozen blocks, and through `extract`.
        frame_count = max(recording.refit_frame_count, recording.survey.split_counts.total())
        view_count = 3 * frame_count
        seconds += VALIDATION_FACTOR * sample_count * cost.sample_seconds + view_count * cost.view_seconds
    return math.ceil(seconds / 60)
