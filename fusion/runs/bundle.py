"""Copies the specialists' files into a run, so that the run directory is self-contained."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from ...common.atomic_io import write_atomically
from ...common.errors import CacheError, RunError, ThirdEyeError, summarize_exception
from ...common.progress import log
from ...pipeline.cache import Cache, CueVersion
from ...specialists.core.adapter import ADAPTER_KEY
from ...specialists.core.weights import compute_sha256, list_visible_files
from ...specialists.dinov2.specialist import CUES_BY_BACKBONE, get_pretrained_head_path
from ...specialists.wrappers.fitted_variance import has_variance_head
from ...specialists.wrappers.onnx import OnnxSpecialist, is_onnx_description
from .run import Run

SPECIALISTS_DIRECTORY = "specialists"
DESCRIPTION_FILE = "description.toml"
WEIGHTS_DIRECTORY = Path("weights")


def _find_local_weights(version: CueVersion) -> Path | None:
    """Return the local weights path of `version`, or None for hub weights and weightless specialists."""
    if is_onnx_description(version.specialist):
        return OnnxSpecialist(Path(version.specialist), version.weights).model_path
    if not version.weights and version.specialist in CUES_BY_BACKBONE:
        return get_pretrained_head_path(version.specialist, version.cue.name)
    return version.weights


def _list_bundle_files(version: CueVersion) -> dict[Path, Path]:
    """Return the source path of each file of `version`, keyed by its path within the cue's directory.

    A cache may name any path, so only files that match its recorded hashes are returned.

    Raises:
        CacheError: The weights do not match those hashes.
    """
    if (weights := _find_local_weights(version)) is None:
        return {}
    recorded_hashes = {digest for value in version.identity.values() for digest in value.split("+")}
    description = {Path(DESCRIPTION_FILE): Path(version.specialist)} if is_onnx_description(version.specialist) else {}
    if description and not has_variance_head(weights):
        onnx = OnnxSpecialist(Path(version.specialist), version.weights)
        if onnx.identity() == version.identity:
            return description | {WEIGHTS_DIRECTORY / path.name: path for path in onnx.list_model_files()}
    elif compute_sha256(weights) in {*recorded_hashes, version.weights_sha256}:
        paths = list_visible_files(weights)
        return description | {WEIGHTS_DIRECTORY / path.relative_to(weights.parent): path for path in paths}
    elif weights.is_dir():  # the specialist reads only a subset of the directory's files
        file_hashes = {path: compute_sha256(path) for path in weights.iterdir() if path.is_file()}
        matches = {path: digest for path, digest in file_hashes.items() if digest in recorded_hashes}
        if matches and set(matches.values()) == recorded_hashes - {version.identity.get("source")}:
            return {WEIGHTS_DIRECTORY / weights.name / path.name: path for path in matches}
    raise CacheError(f"{weights} does not match the hash that the cache recorded")


def bundle_specialists(cues: Mapping[str, CueVersion], run_directory: Path) -> None:
    """Copy the files of `cues` into `run_directory`. A failure is only a warning, since training does not read them."""
    for cue, version in cues.items():
        cue_directory = run_directory / SPECIALISTS_DIRECTORY / cue
        try:
            for relative_path, source_path in _list_bundle_files(version).items():
                if not (target_path := cue_directory / relative_path).exists():
                    write_atomically(target_path, source_path.read_bytes())
        except (OSError, ThirdEyeError) as error:
            log.warning(
                f"{run_directory} cannot bundle the weights of {cue}={version.specialist} "
                f"({summarize_exception(error)}). Training and evaluation are unaffected. For prediction, copy them to "
                f"{cue_directory / WEIGHTS_DIRECTORY}."
            )


def resolve_bundled_specialist(version: CueVersion, run_directory: Path) -> tuple[str, Path | None]:
    """Resolve a cue's specialist to the run's bundled files. Paths in run.json are never read.

    Args:
        version: The cue's entry in the run record.
        run_directory: The run's directory.

    Returns:
        The specialist's name, and its weights path or None for its default weights.

    Raises:
        RunError: The description or the weights are missing from the run.
    """
    cue_directory = run_directory / SPECIALISTS_DIRECTORY / version.cue.name
    if is_onnx_description(version.specialist):
        description_path = cue_directory / DESCRIPTION_FILE
        if not description_path.is_file():
            raise RunError(
                f"{run_directory} lacks the description of {version.cue.name!r}. Copy {version.specialist} to "
                f"{description_path}."
            )
        version = version.model_copy(update={"specialist": str(description_path)})
    if (weights := _find_local_weights(version)) is None:
        return version.specialist, None
    bundled_path = cue_directory / WEIGHTS_DIRECTORY / weights.name
    if bundled_path.exists():
        return version.specialist, bundled_path
    if version.weights or is_onnx_description(version.specialist):
        raise RunError(
            f"{run_directory} lacks the weights of {version.cue.name!r}. Copy {weights.name} to {bundled_path.parent}."
        )
    return version.specialist, None


def find_adapted_weights(run: Run) -> dict[str, Path]:
    """Return the bundled weights of each cue of `run` whose backbone has an adapter."""
    versions = {cue: version for cue, version in run.read_record().cues.items() if ADAPTER_KEY in version.identity}
    paths = {cue: resolve_bundled_specialist(version, run.directory)[1] for cue, version in versions.items()}
    return {cue: path for cue, path in paths.items() if path}


def format_adapted_extract_command(run: Run, cache: Cache) -> str:
    """Return the shell command that adds the adapted cues of `run` to `cache`."""
    versions, options = run.read_record().cues, []
    for cue, path in find_adapted_weights(run).items():
        current_version = cache.manifest.versions.get(cache.manifest.cues.get(cue, ""))
        if not (current_version and current_version.specialist == versions[cue].specialist):
            options += ["--specialist", f"{cue}={versions[cue].specialist}"]
        options += ["--weights", f"{cue}={path}"]
    return f"{cache.format_extract_command()} {shlex.join(options)}"


def require_adapted_cues(run: Run, cache: Cache) -> None:
    """Raise CacheError, with the command that extracts them, if `cache` lacks the adapted cues of `run`."""
    if missing_cues := [
        cue
        for cue, version in run.read_record().cues.items()
        if ADAPTER_KEY in version.identity and version.compute_fingerprint(cache.manifest.size) not in cache.versions
    ]:
        raise CacheError(
            f"{cache.store} lacks the adapted cues of {run.directory}: {', '.join(missing_cues)}. Add them with "
            f"`{format_adapted_extract_command(run, cache)}`."
        )
