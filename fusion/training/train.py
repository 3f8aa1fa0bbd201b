"""`thirdeye train`: find or create the run directory, then train or resume."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch

from ...common.device import select_device
from ...common.errors import ConfigurationError, ResourceError, format_count
from ...common.plugins import import_code
from ...common.progress import log
from ...common.trust import trust_code
from ...pipeline.cache import Cache
from ..data.selection import TrainingSelection
from ..data.training_set import TrainingSet, calibrate_network, compute_batch_size, count_total_steps, open_training_set
from ..runs.cue_swaps import find_cue_swaps
from ..runs.depth_statistics import save_depth_statistics
from ..runs.leakage import load_inherited_images
from ..runs.network_snapshot import require_trusted_network
from ..runs.out_of_distribution import save_training_features
from ..runs.recipe import RECIPE_REVISION, Recipe, load_recipe
from ..runs.run import BEST_WEIGHTS_FILE, CHECKPOINT_FILE, Run, RunRecord
from .depth_unit_check import check_cache_depth_unit
from .distributed import open_process_group
from .inherited_scale import measure_log_scale, restore_log_scale, should_inherit_scale
from .initial_weights import load_initial_weights
from .record_builder import add_environment, build_run_record, require_input_cues, update_cache_locations
from .refinement_fitting import REFINED_ABS_REL_KEY, fit_refinement
from .run_directory import claim_run_directory, find_run_directory
from .trainer import Callback, Trainer


@dataclass
class Trained:
    """The result of `thirdeye.train`. Its fields are the keys of `thirdeye train --json`.

    Attributes:
        run: The path of the run directory, which `evaluate` and `load` accept.
        steps: The total number of training steps.
        frames: The number of training frames, over all caches.
        parameters: The number of trainable parameters.
        best_step: The step whose weights were kept: the best on validation, or the last without validation frames.
        val_abs_rel: The validation AbsRel of those weights, after refinement if the run has a prior. None without
            validation frames.
        rank: This process's rank under torchrun, and otherwise 0.
        swaps: By cue name, how its specialist differs from the one that `init` trained on.
    """

    run: str
    steps: int
    frames: int
    parameters: int
    best_step: int
    val_abs_rel: float | None
    rank: int
    swaps: dict[str, str] = field(default_factory=dict)


def train(
    cache: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    run: str | os.PathLike[str] | None = None,
    recipe: str | os.PathLike[str] | Recipe | None = None,
    init: str | os.PathLike[str] | None = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    without: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    cues: Mapping[str, str] | None = None,
    device: str | torch.device | None = None,
    callback: Callback | None = None,
) -> Trained:
    """Train the fusion network on `cache`, or resume the same training.

    Calling it again with the same arguments resumes an interrupted run, and leaves a finished one unchanged. The
    parameters from `epochs` to `settings` override the recipe.

    Args:
        cache: The path or URL of a cache, or several with the same specialists to train on together.
        run: The run directory. Defaults to runs/CACHE, then runs/CACHE-2 and so on.
        recipe: "default", "finetune", "paper", a TOML file or a `Recipe`. Defaults to "default".
        init: A run directory, "shipped" or "shipped-fast", whose weights and architecture to start from. It is not
            modified.
        epochs: The number of passes over the training frames.
        steps: The number of batches, in place of `epochs`.
        seed: The random seed.
        batch_size: Frames per step, over all processes.
        without: The cues to omit from the network's input.
        settings: Any other settings of the recipe, by dotted key, as in {"model.bins": 32}.
        cues: Fingerprints by cue name, in addition to or in place of the cache's current ones.
        device: The torch device. Defaults to a GPU if there is one.
        callback: Called as `callback(name, value, step)` for each logged value; under torchrun, on rank 0 only.

    Returns:
        The run's directory and a summary of its training.

    Raises:
        ConfigurationError: If the recipe or an override is invalid.
        CacheError: If a cache is missing, is corrupt or has no training frames, or the caches' cues differ.
        RunError: If `run` holds another training or is not a run, the weights of `init` do not fit, or the
            training diverges.
        DataError: If a training image is also a test image, or a recording's default depth unit disagrees with the
            predictions of `init`.
        PluginError: If a custom network or loss is untrusted, cannot be imported or fails.
        ResourceError: If the device is unavailable or runs out of memory.
        KeyboardInterrupt: After SIGINT or SIGTERM, once a checkpoint has been saved.
    """
    caches = [Cache.open(path) for path in ([cache] if isinstance(cache, str | os.PathLike) else cache)]
    initial_run = Run.from_name(init) if init else None
    listed_frame_count = sum(len(source.list_frames("train")) for source in caches)
    overrides = {"epochs": epochs, "steps": steps, "seed": seed, "batch_size": batch_size, "without": without or None}
    build_recipe = partial(
        _build_recipe, recipe or "default", listed_frame_count, initial_run, overrides | {"settings": settings}
    )

    @lru_cache
    def build_record(process_count: int, default_revision: int) -> RunRecord:
        requested_recipe = build_recipe(process_count, default_revision)
        return build_run_record(caches, requested_recipe, initial_run, cues or {}, process_count)

    device = select_device(device)
    with open_process_group(device) as group, ExitStack() as stack:
        if group.rank > 0:
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        requested_record = build_record(group.size, RECIPE_REVISION)
        inherited_images = load_inherited_images(initial_run, requested_record.cues, caches)
        selection = TrainingSelection(caches, inherited_images)
        output_run, existing_record = group.run_on_rank_0(
            lambda: find_run_directory(Run(run) if run else None, requested_record, build_record, caches[0].store.stem)
        )
        record = update_cache_locations(existing_record or requested_record, caches, output_run)
        run_recipe = record.recipe
        require_input_cues(record)
        if record.recipe.revision != requested_record.recipe.revision:
            log.warning(
                f"{output_run.directory} keeps revision {record.recipe.revision} of its recipe. For the current "
                "revision, give another `run`."
            )
        datasets = [
            open_training_set(
                source,
                dict(sorted((recorded.fingerprints | recorded.label_fingerprints).items())),
                recorded.mirrored,
                selection.list_rows(source),
                selection.find_video_sequences(source),
            )
            for source, recorded in zip(caches, record.sources, strict=True)
        ]
        frame_count = sum(len(dataset.train) for dataset in datasets)
        if not any(dataset.val for dataset in datasets):
            log.warning("There are no validation frames, so the last weights will be kept.")
        if (batch_frame_count := compute_batch_size(datasets, run_recipe)) < group.size:
            raise ConfigurationError(
                f"{group.size} processes cannot share a batch of {batch_frame_count}. Raise `batch_size`, or use fewer."
            )
        if not record.finished:
            clips = run_recipe.clips > 0 and any(dataset.previous_frames for dataset in datasets)
            record = record.model_copy(update={"steps": count_total_steps(datasets, run_recipe), "clips": clips})
            record = record.model_copy(update={"inherits_scale": should_inherit_scale(record, initial_run)})
            record = add_environment(record, device)

        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        torch.manual_seed(run_recipe.seed)
        network = record.build_network(import_code(run_recipe.model.network) if run_recipe.model.network else None)
        if initial_run and (run_recipe.keep_start or not (output_run.directory / CHECKPOINT_FILE).exists()):
            load_initial_weights(network, initial_run, record.cues, datasets[0])
        if initial_run and not existing_record:
            for source, dataset in zip(caches, datasets, strict=True):
                group.run_on_rank_0(partial(check_cache_depth_unit, source, dataset, network, initial_run))
        if not (initial_run and run_recipe.keep_start):
            calibrate_network(network, datasets)

        group.run_on_rank_0(
            lambda: claim_run_directory(
                output_run, existing_record, record, selection.collect_seen_images(datasets), caches[0], stack
            )
        )
        stack.enter_context(translate_device_memory_errors(device, batch_frame_count))
        log_scale = measure_log_scale(network, datasets, device) if record.inherits_scale else None
        trainer = Trainer(output_run, record, network, datasets, group, device, callback)
        if record.finished:
            log.info(f"{output_run.directory} already finished this training, and is not modified.")
        else:
            resuming = f", resuming at step {trainer.step:,}" if trainer.step else ""
            log.info(f"Training {output_run.directory} on {format_count(frame_count)} ({device}){resuming}.")
            trainer.fit()
            group.run_on_rank_0(lambda: finish_run(output_run, record, datasets, device, log_scale))

    best_step, abs_rel = trainer.get_best_step()
    if network.refinement and group.rank == 0:
        abs_rel = output_run.load_tensors(BEST_WEIGHTS_FILE)[1].get(REFINED_ABS_REL_KEY, abs_rel)
    swaps = find_cue_swaps(initial_run.read_record().cues, record.cues) if initial_run else {}
    return Trained(
        run=str(output_run.directory),
        steps=record.steps,
        frames=frame_count,
        parameters=sum(weight.numel() for weight in trainer.parameters.values()),
        best_step=best_step,
        val_abs_rel=abs_rel,
        rank=group.rank,
        swaps={cue: swap.describe() for cue, swap in swaps.items()},
    )


def find_finished_seeds(
    cache: Cache, runs: Mapping[int, Run], recipe: Recipe, cues: Mapping[str, str], conflict_hint: str
) -> set[int]:
    """Return the seeds whose runs `train` would leave unchanged. It reads only their records, and no frames.

    Args:
        cache: The cache to train on.
        runs: The run directory of each seed.
        recipe: The complete recipe, apart from its seed.
        cues: As for `train`.
        conflict_hint: The fix for a directory that holds another training.

    Raises:
        RunError: If a directory holds another training, or is not a run.
    """
    base_record = build_run_record([cache], _build_recipe(recipe, 0, None, {}, 1, recipe.revision), None, cues, 1)
    finished_seeds = set()
    for seed, run in runs.items():
        requested = base_record.model_copy(update={"recipe": base_record.recipe.apply_changes({"seed": seed})})
        # A complete recipe depends on neither the process count nor the default revision.
        build_record = partial(lambda record, *_: record, requested)
        _, existing = find_run_directory(run, requested, build_record, cache.store.stem, conflict_hint)
        if existing and existing.finished and existing == update_cache_locations(existing, [cache], run):
            finished_seeds.add(seed)
    return finished_seeds


def finish_run(
    run: Run, record: RunRecord, datasets: Sequence[TrainingSet], device: torch.device, log_scale: float | None = None
) -> None:
    """Write the files of `run` that follow training, from `datasets` on `device`.

    `record` is written last, marked as finished, so that an interrupted call is repeated. A `log_scale` from
    `measure_log_scale` is restored first.
    """
    if log_scale is not None:
        restore_log_scale(run, log_scale, datasets, device)
    fit_refinement(run, datasets, device)
    save_training_features(run, datasets, device)
    save_depth_statistics(run, datasets)
    run.write_record(record.model_copy(update={"finished": True}))


def _build_recipe(
    source: Any,
    frame_count: int,
    initial_run: Run | None,
    overrides: dict[str, Any],
    process_count: int,
    default_revision: int,
) -> Recipe:
    """Code that the recipe names becomes trusted. A network inherited from `initial_run` must be trusted already."""
    initial_model = initial_run.read_record().recipe.model if initial_run else None
    recipe = load_recipe(
        source, frame_count, initial_model, process_count, default_revision=default_revision, **overrides
    )
    for code_name in recipe.custom_code_names:
        if initial_run and initial_model and code_name == initial_model.network:
            require_trusted_network(code_name, initial_run.directory)
        import_code(code_name)
        trust_code(code_name)
    if not recipe.model.network:
        return recipe
    # Name the network by the module that defines it, since that is the file that the run copies.
    with suppress(ValueError):
        recipe = recipe.apply_changes({"model": {"network": import_code(recipe.model.network)}})
        trust_code(str(recipe.model.network))
    return recipe


@contextmanager
def translate_device_memory_errors(device: torch.device, batch_size: int) -> Iterator[None]:
    """Re-raise an out-of-memory error of `device` as a ResourceError that names `batch_size`."""
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error):  # only CUDA's allocator has an exception class for it
            raise
        raise ResourceError(
            f"{device} ran out of memory in training. Lower `batch_size` from {batch_size}, set a smaller augment.crop "
            "in a recipe, or stop other programs on the GPU."
        ) from error
