"""`thirdeye specialists adapt`: train an adapter of a run's backbone together with its fusion network."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...common.device import select_device
from ...common.errors import ConfigurationError, format_count
from ...common.plugins import import_code
from ...common.progress import log
from ...common.trust import trust_code
from ...pipeline.cache import Cache, CueVersion, ImageHashes
from ...specialists.runner import LoadedSpecialist
from ..data.selection import TrainingSelection
from ..data.training_set import TrainingSet, compute_batch_size, count_total_steps, open_training_set
from ..model.network import FusionNetwork
from ..runs import bundle
from ..runs.leakage import SeenImages, load_adapter_images, load_inherited_images
from ..runs.recipe import Recipe
from ..runs.run import BEST_WEIGHTS_FILE, CHECKPOINT_FILE, Run, RunRecord
from ..runs.specialist_loading import load_bundled_specialist
from ..training.depth_unit_check import check_cache_depth_unit
from ..training.distributed import SINGLE_PROCESS
from ..training.inherited_scale import measure_log_scale, should_inherit_scale
from ..training.initial_weights import load_initial_weights
from ..training.record_builder import add_environment, build_run_record, update_cache_locations
from ..training.refinement_fitting import REFINED_ABS_REL_KEY
from ..training.train import finish_run, translate_device_memory_errors
from ..training.trainer import Callback, Trainer
from .live_cues import LiveCueReader, TrainableBackbone, load_backbone_specialists, select_stored_fingerprints
from .recipe import build_adaptation_recipe, has_repeating_images
from .request import AdaptationRequest, claim_directory, find_default_run, get_checkpoint_run
from .run_writer import ADAPTER_MODULE, open_adapted_datasets, replace_cues, write_adapted_weights, write_run

type StrPath = str | os.PathLike[str]


@dataclass
class Adapted:
    """The result of `thirdeye.adapt`. Its fields are the keys of `thirdeye specialists adapt --json`.

    Attributes:
        run: The directory of the new run.
        weights: The file of each adapted cue, for the `weights` of `extract`. Empty if the run keeps the published
            backbone, because no step improved on the starting weights in validation.
        steps: The total number of training steps.
        frames: The number of training frames, over all caches.
        parameters: The number of the adapter's parameters.
        best_step: The step whose weights were kept: the best on validation, or the last without validation frames.
        val_abs_rel: The validation AbsRel of those weights, or None without validation frames.
        initial_val_abs_rel: The validation AbsRel of the starting run, or None without validation frames.
        commands: For each cache, the `thirdeye extract` command that adds the adapted cues to it.
    """

    run: str
    weights: dict[str, str]
    steps: int
    frames: int
    parameters: int
    best_step: int
    val_abs_rel: float | None
    initial_val_abs_rel: float | None
    commands: list[str]


def adapt(
    cache: StrPath | Sequence[StrPath],
    init: StrPath = "shipped",
    run: StrPath | None = None,
    *,
    rank: int | None = None,
    blocks: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    callback: Callback | None = None,
) -> Adapted:
    """Adapt the backbone of `init` to the images and labels of `cache`, and write a run that uses it.

    Calling it again with the same arguments resumes an interrupted adaptation, and leaves a finished one unchanged.
    The cache is not modified.

    Args:
        cache: The path or URL of a cache of any preset, or several. Cues of `init` that it lacks are computed at
            each step, which is slower.
        init: A run directory, "shipped" or "shipped-fast". Its context cue must come from DINOv2 or a timm ViT. If it
            has an adapter, that one is trained further.
        run: The directory of the new run. Defaults to runs/CACHE-adapted, then runs/CACHE-adapted-2 and so on.
        rank: The rank of each linear layer's update. Defaults to 8.
        blocks: The number of final transformer blocks to adapt. Defaults to 6.
        epochs: The number of passes over the training frames.
        steps: The number of batches, in place of `epochs`.
        seed: The random seed.
        batch_size: Frames per step.
        settings: Recipe settings by dotted key, such as {"learning_rate": 1e-4}.
        device: The torch device. Defaults to a GPU if there is one.
        callback: Called as `callback(name, value, step)` for each logged value.

    Returns:
        The run's directory, the adapted weights, and a summary of the training.

    Raises:
        ConfigurationError: If a setting is invalid.
        CacheError: If a cache is missing, is corrupt, or has no training frames.
        RunError: If `init` has no backbone to adapt, `run` holds anything else, or the training diverges.
        DataError: If a training image is also a test image, or a recording's default depth unit disagrees with `init`.
        PluginError: If a specialist, a custom network or a custom loss is untrusted or fails.
        ResourceError: If the device is unavailable or runs out of memory.
        KeyboardInterrupt: After SIGINT or SIGTERM, once a checkpoint has been saved.
    """
    if not (caches := [Cache.open(path) for path in ([cache] if isinstance(cache, str | os.PathLike) else cache)]):
        raise ConfigurationError("`cache` is empty. Pass at least one cache.")
    initial_run, device = Run.from_name(init), select_device(device)
    recipe = build_adaptation_recipe(
        initial_run, settings, epochs=epochs, steps=steps, seed=seed, batch_size=batch_size
    )
    initial_run.load_network(torch.device("cpu"))  # raises if its code is not trusted
    for code_name in recipe.loss.own:
        trust_code(code_name)
    record = _build_record(caches, recipe, initial_run)
    specialists = load_backbone_specialists(initial_run, record.cues, device)
    backbone = TrainableBackbone(specialists, rank, blocks, recipe.seed, device, has_repeating_images(recipe))

    request = AdaptationRequest.from_record(record, backbone.rank, backbone.block_count)
    output_run = Run(run) if run else find_default_run(f"{caches[0].store.stem}-adapted", request)
    selection = TrainingSelection(caches, load_inherited_images(initial_run, record.cues, caches))
    datasets = [_open_dataset(source, selection, record, initial_run, specialists, device) for source in caches]
    frame_count = sum(len(dataset.train) for dataset in datasets)
    record = add_environment(update_cache_locations(record, caches, output_run), device)
    clips = recipe.clips > 0 and any(dataset.previous_frames for dataset in datasets)
    record = record.model_copy(update={"steps": count_total_steps(datasets, recipe), "clips": clips})
    record = record.model_copy(update={"inherits_scale": should_inherit_scale(record, initial_run)})

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        torch.manual_seed(recipe.seed)
        network = record.build_network(import_code(recipe.model.network) if recipe.model.network else None)
        load_initial_weights(network, initial_run, record.cues, datasets[0])
        for source, dataset in zip(caches, datasets, strict=True):
            check_cache_depth_unit(source, dataset, network, initial_run)
        claim_directory(output_run, request, stack)
        stack.enter_context(translate_device_memory_errors(device, compute_batch_size(datasets, recipe)))
        if output_run.exists() and output_run.read_record().finished:
            log.info(f"{output_run.directory} already finished this adaptation, and is not modified.")
        else:
            log_scale = measure_log_scale(network, datasets, device) if record.inherits_scale else None
            _train_adapter(output_run, record, network, backbone, datasets, device, callback)
            local_versions = _resolve_versions(initial_run, record.cues)
            adapter_images = _collect_adapter_images(caches, datasets, local_versions)
            adapted_versions = write_adapted_weights(output_run, backbone, adapter_images, caches, datasets)
            bundle.bundle_specialists(local_versions | adapted_versions, output_run.directory)
            seen = selection.collect_seen_images(datasets)
            record = replace_cues(record, adapted_versions)
            write_run(output_run, record, seen)
            adapted_datasets = open_adapted_datasets(output_run, caches, datasets, specialists, device)
            finish_run(output_run, record, adapted_datasets, device, log_scale)
        shutil.rmtree(get_checkpoint_run(output_run).directory, ignore_errors=True)
    return _build_result(output_run, backbone, caches, frame_count)


def _build_record(caches: Sequence[Cache], recipe: Recipe, initial_run: Run) -> RunRecord:
    """Return the record of a training on the cues of `initial_run`, whatever `caches` hold."""
    versions, snapshots = initial_run.read_record().cues, []
    for cache in caches:
        fingerprints = {cue: version.compute_fingerprint(cache.manifest.size) for cue, version in versions.items()}
        stored_versions = {key: versions[cue] for cue, key in fingerprints.items()}
        snapshots.append(cache.derive_snapshot(cues=fingerprints, mirrored={}, versions=stored_versions))
    return build_run_record(snapshots, recipe, initial_run, {}, 1)


def _resolve_versions(run: Run, versions: Mapping[str, CueVersion]) -> dict[str, CueVersion]:
    """Return `versions` with the paths of the files that `run` bundles, since the recorded ones may have moved."""
    paths = {cue: bundle.resolve_bundled_specialist(version, run.directory) for cue, version in versions.items()}
    return {
        cue: versions[cue].model_copy(update={"specialist": name, "weights": weights})
        for cue, (name, weights) in paths.items()
    }


def _open_dataset(
    cache: Cache,
    selection: TrainingSelection,
    record: RunRecord,
    initial_run: Run,
    specialists: dict[str, LoadedSpecialist],
    device: torch.device,
) -> TrainingSet:
    """Open `cache` with the starting cues, which the teacher reads. Those that it lacks are added to `specialists`."""
    dataset = open_training_set(cache, {}, None, selection.list_rows(cache), selection.find_video_sequences(cache))
    rows = dataset.train + dataset.val
    if missing_cues := sorted(record.cues.keys() - select_stored_fingerprints(cache, record.cues, rows).keys()):
        log.info(f"{cache.store} lacks {', '.join(missing_cues)} of {initial_run.name}, which each step computes.")
    for cue in set(missing_cues) - specialists.keys():
        specialists[cue] = load_bundled_specialist(record.cues[cue], initial_run, device)
    return replace(dataset, reader=LiveCueReader(cache, rows, record.cues, specialists, device))


def _train_adapter(
    run: Run,
    record: RunRecord,
    network: FusionNetwork,
    backbone: TrainableBackbone,
    datasets: list[TrainingSet],
    device: torch.device,
    callback: Callback | None,
) -> None:
    # As a submodule, the adapter is optimized, clipped and checkpointed with the network's own parameters.
    network.add_module(ADAPTER_MODULE, backbone.adapter)
    checkpoint_run = get_checkpoint_run(run)
    trainer = Trainer(checkpoint_run, record, network, datasets, SINGLE_PROCESS, device, callback)
    backbone.attach_to(network)  # only now, so that the trainer's copy, the teacher, reads the starting cues
    if not trainer.has_validation_frames:
        log.warning("There are no validation frames, so the last weights will be kept.")
    frame_count = format_count(sum(len(dataset.train) for dataset in datasets))
    resuming = f", resuming at step {trainer.step:,}" if trainer.step else ""
    log.info(f"Adapting {', '.join(backbone.specialists)} for {run.directory} on {frame_count} ({device}){resuming}.")
    trainer.fit()


def _collect_adapter_images(
    caches: Sequence[Cache], datasets: Sequence[TrainingSet], initial_versions: Mapping[str, CueVersion]
) -> SeenImages:
    """Return the images of `datasets`, and those that an adapter of `initial_versions` has already seen."""
    records = [
        SeenImages(ImageHashes.compute(cache, dataset.train), ImageHashes.compute(cache, dataset.val))
        for cache, dataset in zip(caches, datasets, strict=True)
    ]
    return SeenImages.concatenate([*records, load_adapter_images(initial_versions.values(), caches)])


def _build_result(run: Run, backbone: TrainableBackbone, caches: Sequence[Cache], frame_count: int) -> Adapted:
    metadata, weights = run.load_tensors(BEST_WEIGHTS_FILE)[1], bundle.find_adapted_weights(run)
    abs_rel_by_step = dict(run.load_tensors(CHECKPOINT_FILE)[1]["history"]["val_abs_rel"])
    return Adapted(
        run=str(run.directory),
        weights={cue: str(path) for cue, path in weights.items()},
        steps=run.read_record().steps,
        frames=frame_count,
        parameters=sum(weight.numel() for weight in backbone.adapter.parameters()),
        best_step=metadata["step"],
        val_abs_rel=metadata.get(REFINED_ABS_REL_KEY, abs_rel_by_step.get(metadata["step"])),
        initial_val_abs_rel=abs_rel_by_step.get(0),
        commands=[bundle.format_adapted_extract_command(run, cache) for cache in caches if weights],
    )
