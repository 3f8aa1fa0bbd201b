"""Turns the checkpoint of a finished adaptation into the specialists' weights and an ordinary run that uses them."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ...common.atomic_io import resolve_path, write_atomically
from ...common.errors import format_count
from ...pipeline.cache import Cache, CueVersion
from ...pipeline.extraction.cue_versions import build_cue_version
from ...specialists.core.adapter import select_prefixed
from ...specialists.runner import LoadedSpecialist
from ..data.training_set import TrainingSet
from ..runs import bundle
from ..runs.leakage import SeenImages
from ..runs.network_snapshot import save_network_snapshot
from ..runs.run import BEST_WEIGHTS_FILE, CHECKPOINT_FILE, Run, RunRecord
from ..runs.specialist_loading import load_bundled_specialist
from ..training.tensorboard_log import TENSORBOARD_DIRECTORY
from .live_cues import LiveCueReader, TrainableBackbone
from .request import get_checkpoint_run

ADAPTER_MODULE = "adapter"  # the adapter's name as a submodule of the fusion network, during training


def write_adapted_weights(
    run: Run, backbone: TrainableBackbone, seen: SeenImages, caches: Sequence[Cache], datasets: Sequence[TrainingSet]
) -> dict[str, CueVersion]:
    """Write the head of each adapted cue, with the best checkpoint's adapter, among the specialists of `run`.

    Args:
        run: The run, whose checkpoint directory holds the best weights.
        backbone: The trained backbone. Its adapter is reset to the best checkpoint's.
        seen: The images that the adapter trained and validated on.
        caches: The caches that it trained on.
        datasets: The frames of each of `caches`.

    Returns:
        The new version of each adapted cue. It is empty if validation preferred the starting weights.
    """
    weights, metadata = get_checkpoint_run(run).load_tensors(BEST_WEIGHTS_FILE)
    if metadata["step"] == 0:
        return {}
    backbone.adapter.load_state_dict(select_prefixed(weights, f"{ADAPTER_MODULE}."))
    fitted_on = [
        f"{cache.manifest.dataset.name}: the adapter, on {format_count(len(dataset.train), 'training frame')}"
        for cache, dataset in zip(caches, datasets, strict=True)
    ]
    adapter, seen_tensors, versions = backbone.adapter.to_adapter(), seen.to_tensors(), {}
    for cue, specialist in backbone.specialists.items():
        path = run.directory / bundle.SPECIALISTS_DIRECTORY / cue / bundle.WEIGHTS_DIRECTORY / f"{cue}.safetensors"
        write_atomically(path, specialist.serialize_with_adapter(adapter, seen_tensors, fitted_on))
        versions[cue] = build_cue_version(cue, specialist.name, resolve_path(path))
    return versions


def replace_cues(record: RunRecord, versions: Mapping[str, CueVersion]) -> RunRecord:
    """Return `record` with the cue `versions` in place of those of the same names."""
    cues = record.cues | dict(versions)
    first, *other_sources = (
        source.model_copy(
            update={"fingerprints": {cue: version.compute_fingerprint(source.size) for cue, version in cues.items()}}
        )
        for source in record.sources
    )
    return first.model_copy(update={"cues": cues, "others": tuple(other_sources)})  # type: ignore[return-value]


def write_run(run: Run, record: RunRecord, seen: SeenImages) -> None:
    """Write the fusion network of the best checkpoint into `run`, with its `record` and its `seen` images."""
    checkpoint_run = get_checkpoint_run(run)
    weights, metadata = checkpoint_run.load_tensors(BEST_WEIGHTS_FILE)
    fusion_weights = {key: value for key, value in weights.items() if not key.startswith(f"{ADAPTER_MODULE}.")}
    run.save_tensors(BEST_WEIGHTS_FILE, fusion_weights, metadata)
    run.save_tensors(CHECKPOINT_FILE, {}, checkpoint_run.load_tensors(CHECKPOINT_FILE)[1])  # the report's history
    shutil.copytree(
        checkpoint_run.directory / TENSORBOARD_DIRECTORY, run.directory / TENSORBOARD_DIRECTORY, dirs_exist_ok=True
    )
    seen.save(run)
    if record.recipe.model.network:
        save_network_snapshot(record.recipe.model.network, run.directory)
    run.write_record(record)


def open_adapted_datasets(
    run: Run,
    caches: Sequence[Cache],
    datasets: Sequence[TrainingSet],
    frozen_specialists: Mapping[str, LoadedSpecialist],
    device: torch.device,
) -> list[TrainingSet]:
    """Return `datasets` with the cues of `run`, for what is fitted after training.

    Args:
        run: The written run.
        caches: The cache of each of `datasets`.
        datasets: The training and validation frames.
        frozen_specialists: The specialists of the cues that are neither adapted nor cached.
        device: The device that runs the specialists.
    """
    versions, specialists = run.read_record().cues, dict(frozen_specialists)
    for cue in bundle.find_adapted_weights(run):
        specialists[cue] = load_bundled_specialist(versions[cue], run, device)
    return [
        replace(dataset, reader=LiveCueReader(cache, dataset.train + dataset.val, versions, specialists, device))
        for cache, dataset in zip(caches, datasets, strict=True)
    ]
