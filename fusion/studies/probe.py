"""`thirdeye probe`: perturb a trained run's inputs and memory, and measure the change in error."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...common.atomic_io import write_output
from ...common.errors import ConfigurationError, format_count
from ...common.sampling import sample_evenly
from ...pipeline.cache import Batch, Cache, FrameRecord
from ...specialists.core.cues import EDGES
from ..evaluation.benchmark import Benchmark
from ..evaluation.predictors import RunPredictor
from ..prediction.end_to_end import EndToEndNetwork
from ..runs.output_checks import require_writable_outputs
from ..runs.run import Run
from . import perturbations
from .carried_memory import CarriedMemoryResult, probe_carried_memory
from .forgetting import DomainSwitchResult, NextDomain
from .hooks import permute_slot_values, scale_write_gates
from .perturbed_scores import PerturbedScores
from .probe_groups import PROBE_GROUPS
from .reliance import CueReliance, probe_reliance
from .temporal_probes import BlankFrameResult, RepeatedFrameResult, probe_blank_frames, probe_repeated_frame

type StrPath = str | os.PathLike[str]

ETA_FACTORS = (0, 0.5, 2, 5)
TEXTURE_FACTORS = (0, 3)
CUE_NOISE_LEVELS = (0.5, 2)  # standard deviations, as multiples of the cue's root mean square


@dataclass
class ProbeResult:
    """The result of `thirdeye.probe`, and the content of probe.json. A probe that did not run is None or empty.

    Attributes:
        run: The run's name.
        split: The scored split.
        coverage: The protocol's name and the frame counts.
        protocol: A description of the protocol.
        trained_on_clips: Whether the run carried its memory across frames in training.
        file: The path of probe.json.
        notes: Caveats that affect the interpretation of the scores.
        swaps: For each swapped cue, the fields of its `SwappedCue`.
        probes: For each perturbation, its metrics, its change in AbsRel from the unperturbed run, and the memory's
            response.
        reliance: For each cue, the reliance on it with and without masked edges.
        blank_frames: The drift in depth that black frames cause.
        repeated_frame: The write gates and the drift in depth on a repeated frame.
        carried_memory: The error and flicker on consecutive frames, with the memory reset or carried.
        domain_switch: The memory's response to frames of `next_cache`.
        next_abs_rel: The validation AbsRel on `next_cache`, after training on it.
        not_probed: The skipped probes, each with the reason.
    """

    run: str
    split: str
    coverage: str
    protocol: str
    trained_on_clips: bool
    file: str
    notes: list[str]
    swaps: dict[str, dict[str, Any]]
    probes: dict[str, dict[str, float]] = field(default_factory=dict)
    reliance: dict[str, CueReliance] = field(default_factory=dict)
    blank_frames: BlankFrameResult | None = None
    repeated_frame: RepeatedFrameResult | None = None
    carried_memory: CarriedMemoryResult | None = None
    domain_switch: DomainSwitchResult | None = None
    next_abs_rel: float | None = None
    not_probed: list[str] = field(default_factory=list)


@torch.no_grad()
def probe(
    run: StrPath | None = None,
    cache: StrPath | None = None,
    *,
    split: str = "test",
    frames: int = 100,
    only: Sequence[str] = (),
    next_cache: StrPath | None = None,
    next_steps: int = 200,
    current_cues: bool = False,
    out: StrPath | None = None,
    device: str | None = None,
) -> ProbeResult:
    """Score `run` under perturbations of its inputs and memory, and write probe.json to `out`.

    Args:
        run: A run directory or a pretrained model's name. Defaults to the latest run. It is not modified.
        cache: The path or URL of the cache that holds the frames. Defaults to the run's training cache.
        split: "train", "val" or "test".
        frames: The maximum number of frames, sampled evenly over the split.
        only: The groups of probes to run, among "memory", "edges", "image", "wrong-cues", "cue-noise" and "video".
            Defaults to all.
        next_cache: A cache of another domain, with the run's cues. A copy of the run trains on it, in `out`, and is
            scored on `cache` to measure forgetting.
        next_steps: The number of training steps on `next_cache`.
        current_cues: Whether to use the cache's current cues, and recalibrate swapped ones on training frames.
        out: The output directory. Defaults to RUN/probe/CACHE-SPLIT.
        device: The torch device. Defaults to a GPU if there is one.

    Returns:
        Each probe's metrics, and their change from the intact run.

    Raises:
        ConfigurationError: If a parameter is invalid.
        CacheError: If a cache is missing, or lacks the frames or the cues.
        OutputError: If probe.json is not writable, or would replace an edited or foreign file.
        RunError: If the run is missing, or cannot take the cache's cues.
    """
    groups = _select_groups(only)
    for name, count in ("frames", frames), ("next_steps", next_steps):
        if not isinstance(count, int) or count < 1:
            raise ConfigurationError(f"`{name}` must be a positive integer, got {count!r}.")
    probed_run = Run.from_name(run)
    record, probed_cache = probed_run.read_record(), Cache.open(cache or probed_run.resolve_training_cache())
    directory_name = f"{probed_cache.store.stem}-{split}{'-current-cues' if current_cues else ''}"
    path = Path(out or probed_run.get_output_directory("probe", directory_name), "probe.json")
    require_writable_outputs([path])
    benchmark = Benchmark.from_cache(probed_cache, split, run=probed_run).with_first_protocol()
    rows = benchmark.rows
    intact = RunPredictor.from_run(probed_run, probed_cache, rows, current_cues, device=device)
    next_domain = NextDomain(Cache.open(next_cache), intact) if next_cache else None
    scores = PerturbedScores(replace(benchmark, rows=sample_evenly(benchmark.labelled_rows, frames)), intact)
    result = ProbeResult(
        run=probed_run.name,
        split=split,
        coverage=replace(scores.intact_score, ids_without_ground_truth=[]).coverage,
        protocol=scores.intact_score.protocol.describe(),
        trained_on_clips=record.clips,
        file=str(path),
        notes=[*benchmark.notes, *(swap.note for swap in intact.swaps.values())],
        swaps={cue: asdict(swap) for cue, swap in intact.swaps.items()},
    )
    if "memory" in groups:
        _probe_memory(scores, rows, result)
    if "edges" in groups:
        _probe_edges(scores, result)
    if "image" in groups:
        _probe_image(scores, probed_run, rows, result)
    if "wrong-cues" in groups:
        _probe_wrong_cues(scores, result)
    if "cue-noise" in groups:
        _probe_cue_noise(scores)
    if "video" in groups:
        result.carried_memory = probe_carried_memory(intact, rows, frames)
        if not result.carried_memory:
            result.not_probed.append("the carried memory, since no two consecutive frames have depth")
    if next_domain:
        stem = next_domain.cache.store.stem
        directory = path.parent / f"after-{stem}-{next_steps}"
        continued, result.next_abs_rel = next_domain.continue_training(probed_run, directory, next_steps)
        scores.score_predictor(f"after {format_count(next_steps, 'step')} on {stem}", continued)
        result.domain_switch = next_domain.probe_domain_switch(rows) if record.recipe.model.memory_slots else None
    result.probes = scores.summarize_results()
    require_writable_outputs([path])  # it may have been edited during the probes
    write_output(path, json.dumps(asdict(result), indent=2).encode())
    return result


def _select_groups(only: Sequence[str]) -> Sequence[str]:
    groups = [only] if isinstance(only, str) else only or PROBE_GROUPS
    if unknown_groups := [group for group in groups if group not in PROBE_GROUPS]:
        raise ConfigurationError(f"`only` must be among {', '.join(PROBE_GROUPS)}, got {unknown_groups[0]!r}.")
    return groups


def _probe_memory(scores: PerturbedScores, rows: Sequence[FrameRecord], result: ProbeResult) -> None:
    intact, network = scores.intact, scores.intact.network
    if not (slot_count := network.settings.memory_slots):
        result.not_probed.append("the slots and write gates, since the run has no memory")
        return
    scores.score_predictor("half the slots disturbed", intact, permute_slot_values(network, slot_count))
    for factor in ETA_FACTORS:
        scores.score_predictor(f"η times {factor}", intact, scale_write_gates(network, factor))
    result.repeated_frame = probe_repeated_frame(network, intact.reader, rows, intact.device)


def _probe_edges(scores: PerturbedScores, result: ProbeResult) -> None:
    if EDGES.name not in scores.intact.fingerprints:
        result.not_probed.append("the masking of edges, since the run takes none")
        return
    perturb = partial(perturbations.mask_edges, generator=torch.Generator().manual_seed(0))
    scores.score_perturbation("a quarter of the edges masked", perturb)
    result.reliance = probe_reliance(scores.intact, scores.benchmark.rows)


def _probe_image(scores: PerturbedScores, run: Run, rows: Sequence[FrameRecord], result: ProbeResult) -> None:
    """Run the probes that change the image, and so recompute its cues with the specialists that `run` bundles."""
    intact = scores.intact
    if intact.swaps or any(version.stereo for version in run.read_record().cues.values()):
        reason = "does not bundle the swapped specialists" if intact.swaps else "takes stereo pairs"
        result.not_probed.append(f"texture, image noise and blank frames, since the run {reason}")
        return
    end_to_end = EndToEndNetwork(run, intact.device)

    def transform_image(transform: Callable[[Tensor], Tensor], batch: Batch) -> Batch:
        return end_to_end.compute_inputs(transform(batch["image"]), batch["intrinsics"])

    add_noise = partial(perturbations.add_image_noise, generator=torch.Generator().manual_seed(0))
    scores.score_perturbation(f"image noise of {perturbations.IMAGE_NOISE_STD}", partial(transform_image, add_noise))
    for factor in TEXTURE_FACTORS:
        scale_texture = partial(perturbations.scale_texture, factor=factor)
        scores.score_perturbation(f"texture times {factor}", partial(transform_image, scale_texture))
    result.blank_frames = probe_blank_frames(end_to_end, intact.reader, rows, intact.device)


def _probe_wrong_cues(scores: PerturbedScores, result: ProbeResult) -> None:
    intact, rows = scores.intact, scores.benchmark.rows
    for cue in intact.fingerprints:
        scores.score_predictor(f"noise for {cue}", replace(intact, noise=(cue,)))
        corrupt_cue = perturbations.create_cue_corruption(cue, intact.reader, rows)
        scores.score_perturbation(f"noise for {cue}, variance unchanged", corrupt_cue)
        if len(rows) > 1:
            replace_cue = perturbations.create_cue_mismatch(cue, intact.reader, rows)
            scores.score_perturbation(f"{cue} of another frame", replace_cue)
    if len(rows) == 1:
        result.not_probed.append("the cues of another frame, since there is only one frame")


def _probe_cue_noise(scores: PerturbedScores) -> None:
    for cue in scores.intact.fingerprints:
        for level in CUE_NOISE_LEVELS:
            generator = torch.Generator().manual_seed(0)
            add_noise = partial(perturbations.add_cue_noise, cue=cue, relative_std=level, generator=generator)
            scores.score_perturbation(f"Gaussian noise of {level} on {cue}", add_noise)
