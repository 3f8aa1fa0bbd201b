"""The extraction of each recording: its options, its cache, and the checks that precede it."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from ...common.atomic_io import resolve_path, translate_write_errors
from ...common.errors import CacheError, ConfigurationError, DataError, format_count
from ...common.geometry.images import Size
from ...common.trust import require_trusted_code
from ...pipeline.cache import Cache
from ...pipeline.extraction.config import DatasetArguments, ExtractionConfig, check_dataset_keywords
from ...pipeline.extraction.dataset_loading import DatasetSurvey, detect_dataset, get_default_cache_path, survey_dataset
from ...pipeline.extraction.extract import trust_dataset
from ...specialists.registry import PRESETS, is_custom_code
from ..runs.bundle import resolve_bundled_specialist
from ..runs.input_geometry import has_similar_scale, select_input_geometry
from ..runs.run import Run

type StrPath = str | os.PathLike[str]


class SurveyedRecording(NamedTuple):
    """A recording that is ready to extract.

    Attributes:
        config: Its extraction, with the cache's size.
        survey: Its summary.
        refit_frame_count: The number of its training frames if no segment is held out.
    """

    config: ExtractionConfig
    survey: DatasetSurvey
    refit_frame_count: int

    @property
    def path(self) -> str:
        """The recording's path."""
        return os.fspath(self.config.dataset_arguments["root"] or "")

    @property
    def cache(self) -> str:
        """The cache's location."""
        return os.fspath(self.config.cache)

    @property
    def train_frame_count(self) -> int:
        """The number of frames that may train, while the segments are held out."""
        return _count_training_frames(self.survey)

    @property
    def has_held_out_segments(self) -> bool:
        """Whether ThirdEye, and not the user or the recording, withholds frames from training."""
        return self.refit_frame_count > self.train_frame_count


def _count_training_frames(survey: DatasetSurvey) -> int:
    return survey.split_counts["train"] + survey.split_counts[None]


def build_extraction_configs(
    paths: Sequence[StrPath],
    shared_options: Mapping[str, Any],
    recording_options: Mapping[StrPath, Mapping[str, Any]],
    device: str | None,
) -> list[ExtractionConfig]:
    """Return the extraction of each of `paths`, without its specialists and size.

    Args:
        paths: The recordings.
        shared_options: `cache`, `dataset`, `limit`, `skip_bad` and the dataset keywords, for all recordings.
        recording_options: By recording, the options that override those.
        device: The device that runs the specialists.

    Raises:
        ConfigurationError: There is no recording, `recording_options` names another path, or two share a cache.
    """
    if not paths:
        raise ConfigurationError("`recording` is empty. Pass at least one recording.")
    overrides = {resolve_path(path): options for path, options in recording_options.items()}
    if unknown_paths := sorted(overrides.keys() - set(map(resolve_path, paths))):
        raise ConfigurationError(f"`recording_options` names {unknown_paths[0]}, which is not one of the recordings.")
    configs, paths_by_cache = [], dict[str, StrPath]()
    for path in paths:
        options = {**shared_options, **overrides.get(resolve_path(path), {})}
        dataset = options.pop("dataset") or detect_dataset(Path(path))
        trust_dataset(dataset)
        cache = os.fspath(options.pop("cache") or get_default_cache_path(dataset, path))
        limit, skip_bad = options.pop("limit"), options.pop("skip_bad")
        check_dataset_keywords("finetune", options)
        if (location := cache if "://" in cache else str(resolve_path(cache))) in paths_by_cache:
            raise ConfigurationError(
                f"{paths_by_cache[location]} and {path} would share the cache {cache}. List each recording once, with "
                f"its own cache, as in `cache={ {os.fspath(path): 'store/NAME.zarr'} }`."
            )
        paths_by_cache[location] = path
        arguments = cast(DatasetArguments, {"root": os.fspath(path), **options})
        configs.append(
            ExtractionConfig(
                dataset=dataset, cache=cache, dataset_arguments=arguments, limit=limit, skip_bad=skip_bad, device=device
            )
        )
    return configs


def apply_run_specialists(config: ExtractionConfig, run: Run, prior: str | None) -> ExtractionConfig:
    """Return `config` with the specialists that compute the cues of `run`, and `prior` if it is given."""
    versions = run.read_record().cues
    specialists = {"prior": prior} if prior else {}
    if run.is_pretrained:
        names = {cue: version.specialist for cue, version in versions.items()}
        preset = next(preset for preset, preset_names in PRESETS.items() if preset_names == names)
        return replace(config, preset=preset, specialists=specialists)
    weights = {}
    for cue, version in versions.items():
        specialists[cue], weights_path = resolve_bundled_specialist(version, run.directory)
        if is_custom_code(specialists[cue]):
            require_trusted_code(specialists[cue], run.directory)
        if weights_path:
            weights[cue] = weights_path
    return replace(config, preset="none", specialists=specialists, weights=weights)


def survey_recording(config: ExtractionConfig, initial_run: Run, refit: bool) -> SurveyedRecording:
    """Read the recording of `config`, and select its cache's size for `initial_run`.

    If `refit` is true, it also counts the training frames without held-out segments.

    Raises:
        DataError: The recording is unreadable, or has no test split.
        CacheError: The cache holds frames of an unsuitable size.
    """
    cache, arguments = os.fspath(config.cache), config.dataset_arguments
    survey = survey_dataset(config.dataset, arguments, cache)
    frame_count = survey.split_counts.total()
    if not 0 < survey.split_counts["test"] < frame_count:
        raise DataError(
            f"{arguments['root']} has {format_count(frame_count, 'usable frame')}, which cannot be divided into "
            "training and test frames. Record ten or more, or list training and test frames with `split_files`."
        )
    refit_survey = survey
    if refit and config.dataset == "recording":
        refit_survey = survey_dataset(config.dataset, arguments | {"hold_out": False}, cache)
    config = replace(config, size=_select_cache_size(initial_run, survey, cache))
    return SurveyedRecording(config, survey, _count_training_frames(refit_survey))


def _select_cache_size(run: Run, survey: DatasetSurvey, cache: str) -> Size:
    """Return the size at which `predict` would apply `run` to these images, or that of a similar existing cache."""
    size = select_input_geometry(run.read_record().cameras, survey.crop_size, None).size
    if (cache_size := survey.cache_size) and not has_similar_scale(size, cache_size):
        raise CacheError(
            f"{cache} holds frames of {cache_size[0]}x{cache_size[1]}, and {run.name} takes these images at "
            f"{size[0]}x{size[1]}. Use another `cache`."
        )
    return cache_size or size


def prepare_refit_cache(config: ExtractionConfig) -> ExtractionConfig:
    """Return the extraction of all frames of `config` as training frames, into NAME-all.zarr beside its cache.

    A new local cache starts as a copy, so that only the gaps and the missing mirrored views are computed.
    """
    cache = Cache.open(config.cache)
    location = f"{os.fspath(config.cache).rstrip('/').removesuffix('.zarr')}-all.zarr"
    if not (cache.store.is_remote or (target := Path(location)).exists()):
        staging = target.with_name(f".{target.name}.partial")
        with translate_write_errors(target):
            shutil.copytree(cache.store.location, staging, dirs_exist_ok=True)
            staging.rename(target)
    # The stored options include those of earlier calls, which this call need not have repeated.
    stored_options = {name: value for name, value in cache.manifest.options if value is not None}
    arguments = stored_options | {"root": config.dataset_arguments["root"], "hold_out": False}
    return replace(config, cache=location, dataset_arguments=cast(DatasetArguments, arguments))
