"""Score a run on swapped specialists without training, by recalibrating the gates of their cues."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ...common.errors import CacheError, RunError, ThirdEyeError, format_count
from ...pipeline.cache import Cache, FrameRecord, Reader
from ..data.training_set import calibrate_gates, sample_calibration_rows
from ..model.network import FusionNetwork
from ..runs.cue_swaps import CueSwap, find_cue_swaps
from ..runs.run import Run


@dataclass(frozen=True)
class SwappedCue:
    """A swapped cue in an evaluation's result.

    Attributes:
        trained_specialist: The specialist that the run trained on.
        current_specialist: The specialist that replaces it.
        calibration_frames: The number of frames used for recalibration. 0 for a custom network, which has no gates.
        note: A description of the swap for the user.
    """

    trained_specialist: str
    current_specialist: str
    calibration_frames: int
    note: str


def select_current_cues(run: Run, cache: Cache) -> tuple[dict[str, str], dict[str, CueSwap]]:
    """Return the current fingerprint in `cache` of each cue that `run` takes, and the swaps among them.

    Raises:
        RunError: If a cue is missing, or its channels differ in meaning from those that `run` trained on.
    """
    trained_cues, manifest = run.read_record().cues, cache.manifest
    hint = f"Extract the run's own specialists, or train on these with `thirdeye train --init {shlex.quote(run.name)}`."
    if missing_cues := [name for name in trained_cues if name not in manifest.cues]:
        raise RunError(f"{cache.store} has no current cue {missing_cues[0]!r}, which {run.name} takes. {hint}")
    fingerprints = {name: manifest.cues[name] for name in trained_cues}
    swaps = find_cue_swaps(trained_cues, {name: manifest.versions[key] for name, key in fingerprints.items()})
    for swap in swaps.values():
        if reason := swap.find_incompatibility():
            raise RunError(f"{run.name} cannot take {swap.describe()} from {cache.store}: {reason}. {hint}")
    return fingerprints, swaps


def recalibrate_swapped_cues(
    network: FusionNetwork, swaps: Mapping[str, CueSwap], run: Run, cache: Cache, scored_rows: Sequence[FrameRecord]
) -> dict[str, SwappedCue]:
    """Recompute the value and log-variance statistics of swapped cues, in memory only. No depth label is used.

    Args:
        network: The network of `run`, which is modified in place.
        swaps: The cues to recalibrate, by name.
        run: The run, whose training cache is the fallback if `cache` has no training frames.
        cache: The cache to be scored.
        scored_rows: The frames to be scored, which are never used for calibration.

    Returns:
        A description of each swap, by cue name.

    Raises:
        CacheError: If no frames are available for calibration.
    """
    frame_count, method = 0, "A custom network has no statistics to recalibrate."
    if inputs := [cue_input for cue_input in network.cue_inputs if cue_input.cue.name in swaps]:
        source, rows = _find_calibration_frames(swaps, run, cache, scored_rows)
        fingerprints = {name: swap.current.compute_fingerprint(source.manifest.size) for name, swap in swaps.items()}
        calibrate_gates(inputs, Reader(source, rows, fingerprints), rows)
        frame_count = len(rows)
        frames = format_count(frame_count, f"{rows[0].split} frame")
        method = f"Its statistics were recalibrated on {frames} of {source.store}; no weights were trained."
    return {
        name: SwappedCue(
            swap.trained.specialist, swap.current.specialist, frame_count, f"Swapped: {swap.describe()}. {method}"
        )
        for name, swap in swaps.items()
    }


def _find_calibration_frames(
    swaps: Mapping[str, CueSwap], run: Run, cache: Cache, scored_rows: Sequence[FrameRecord]
) -> tuple[Cache, list[FrameRecord]]:
    split = "val" if scored_rows[0].split == "train" else "train"
    scored_digests = {row.image_digest for row in scored_rows}

    def select_rows(source: Cache) -> list[FrameRecord]:
        rows = [
            row for row in source.list_frames(split) if all(row.source_size) and row.image_digest not in scored_digests
        ]
        return sample_calibration_rows(rows)

    if rows := select_rows(cache):
        return cache, rows
    with suppress(ThirdEyeError):  # the run's training cache may no longer exist
        if "://" not in (
            location := run.resolve_training_cache()
        ):  # a run must not cause a connection that the user did not name
            training_cache = Cache.open(location)
            fingerprints = {swap.current.compute_fingerprint(training_cache.manifest.size) for swap in swaps.values()}
            if fingerprints <= training_cache.versions.keys() and (rows := select_rows(training_cache)):
                return training_cache, rows
    raise CacheError(
        f"{cache.store} has no {split} frames, apart from those being scored, on which to recalibrate "
        f"{', '.join(map(repr, swaps))}. Add some, or extract the same specialists into the run's training cache."
    )
