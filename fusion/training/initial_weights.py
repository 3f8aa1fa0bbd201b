"""Start a training from another run's weights, on cues that may differ from that run's."""

from collections.abc import Mapping

import torch

from ...common.errors import RunError, format_truncated_list
from ...common.progress import log
from ...pipeline.cache import CueVersion
from ..data.training_set import TrainingSet, calibrate_gates, sample_calibration_rows
from ..model.network import FusionNetwork
from ..runs.cue_swaps import find_cue_swaps
from ..runs.run import BEST_WEIGHTS_FILE, Run


@torch.no_grad()
def load_initial_weights(
    network: FusionNetwork, initial_run: Run, cues: Mapping[str, CueVersion], training_set: TrainingSet
) -> None:
    """Copy every compatible weight, and calibrate the gates of cues that are new or swapped.

    A cue that is new, or whose channels differ in meaning, starts with zero weight.

    Args:
        network: The network to initialize in place.
        initial_run: The run whose best weights are copied.
        cues: The versions of the cues that `network` will train on.
        training_set: The frames to calibrate on.

    Raises:
        RunError: If the weights outside the cues do not fit `network`.
    """
    weights, state = initial_run.load_tensors(BEST_WEIGHTS_FILE)[0], network.state_dict()
    matching = {key: value for key, value in weights.items() if key in state and state[key].shape == value.shape}
    if mismatched := [key for key in state if key not in matching and not key.startswith(("cues.", "refinement."))]:
        raise _build_mismatch_error(network, initial_run, mismatched)
    network.load_state_dict(state | matching)

    trained_cues = initial_run.read_record().cues
    swaps, changed_inputs = find_cue_swaps(trained_cues, cues), []
    for cue_input in network.cue_inputs:
        name = cue_input.cue.name
        if name not in trained_cues:
            cue_input.weights.weight.zero_()
            log.info(f"The cue {name!r} is new to {initial_run.name}, and is learned from scratch.")
        elif name not in swaps:
            continue
        elif reason := swaps[name].find_incompatibility():
            cue_input.weights.weight.zero_()
            log.info(f"Swapped: {swaps[name].describe()}. It is learned from scratch, since {reason}.")
        else:
            log.info(f"Swapped: {swaps[name].describe()}. Its statistics are recalibrated on training frames.")
        changed_inputs.append(cue_input)
    if changed_inputs:
        calibrate_gates(changed_inputs, training_set.reader, sample_calibration_rows(training_set.train))


def _build_mismatch_error(network: FusionNetwork, initial_run: Run, mismatched_keys: list[str]) -> RunError:
    previous, requested = dict(initial_run.read_record().recipe.model), dict(network.settings)
    if changes := [f"model.{key} = {value}" for key, value in requested.items() if value != previous[key]]:
        return RunError(
            f"The weights of {initial_run.directory} do not fit the recipe's {format_truncated_list(changes)}. Omit "
            "`init`, or remove those settings from the recipe."
        )
    return RunError(
        f"The weights of {initial_run.directory} do not fit {requested['network']} with this code and these cues, in "
        f"{format_truncated_list(mismatched_keys)}. Omit `init`."
    )
