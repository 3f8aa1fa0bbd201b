"""Resolves the specialist of each cue from the cache's stored versions and the user's overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...common.atomic_io import resolve_path
from ...common.errors import ConfigurationError, PluginError
from ...common.progress import log
from ...common.trust import is_trusted_path, require_trusted_code, trust_code, trust_path
from ...specialists import registry
from ...specialists.core.weights import compute_sha256
from ...specialists.dinov2.specialist import CUES_BY_BACKBONE
from ...specialists.wrappers.onnx import is_onnx_description
from ...specialists.wrappers.timm_backbone import TimmSpecialist
from ..cache.manifest import CueVersion, FittedOn, Manifest

NO_SPECIALIST = "none"


class _Selection(NamedTuple):
    specialist: str
    weights: Path | None


def build_cue_version(cue: str, name: str, weights: Path | None) -> CueVersion:
    """Construct a specialist, and return the record that identifies its output.

    Args:
        cue: The cue's name.
        name: The specialist's name.
        weights: The specialist's weights, or None for its default.

    Raises:
        ThirdEyeError: The specialist is unknown, or cannot be constructed.
    """
    specialist = registry.build_specialist(cue, name, weights)
    with registry.translate_specialist_errors(cue, name):
        identity = registry.compute_identity(specialist)
        return CueVersion(
            cue=specialist.cue,
            specialist=name,
            revision=str(specialist.revision),
            identity=identity,
            weights=weights,
            # A custom `identity` may omit the weights' hash, and a run bundles only weights that it can verify.
            weights_sha256=compute_sha256(weights) if weights and "source" in identity else "",
            in_cache=isinstance(specialist, TimmSpecialist) and not weights,
            variance=specialist.variance,
            fitted_on=tuple(map(FittedOn.from_stored, specialist.fitted_on())),
            stereo=specialist.stereo,
        )


def resolve_cue_versions(
    manifest: Manifest | None, preset: str | None, specialists: Mapping[str, str], weights: Mapping[str, str | Path]
) -> dict[str, CueVersion]:
    """Return the version of each cue to extract. Code and files that the arguments name become trusted.

    Args:
        manifest: The existing cache's manifest, whose current cues are the defaults, or None for a new cache.
        preset: A preset, which replaces all standard cues.
        specialists: The specialist of each cue, overriding `preset`. "none" removes the cue.
        weights: The weights of each cue's specialist.

    Raises:
        ConfigurationError: `specialists` or `weights` names an unknown cue.
        PluginError: Code or a file that only the cache names is untrusted or has changed.
    """
    cached_versions = {cue: manifest.versions[key] for cue, key in manifest.cues.items()} if manifest else {}
    selections = _select_specialists(manifest, cached_versions, preset, specialists, weights)
    versions = {}
    for cue, selection in sorted(selections.items()):
        _apply_trust(selection, is_specialist_explicit=cue in specialists, is_weights_explicit=cue in weights)
        versions[cue] = build_cue_version(cue, selection.specialist, selection.weights)
        if untrusted_paths := [path for path in _list_files(selection) if not is_trusted_path(path)]:
            versions[cue] = _require_cached_identity(cached_versions[cue], versions[cue], untrusted_paths[0])
    if refitted_cues := [
        cue
        for cue, version in versions.items()
        if cue in cached_versions and _is_refitted(cached_versions[cue], version)
    ]:
        log.warning(
            f"The cache's {', '.join(refitted_cues)} came from the heads of an earlier ThirdEye, and are recomputed "
            "with the current heads. Existing runs keep theirs. To keep the old heads, pass "
            "`weights={'CUE': 'FILE'}` for each cue, with the file in an existing run's specialists/CUE/weights."
        )
    return versions


def _select_specialists(
    manifest: Manifest | None,
    cached_versions: dict[str, CueVersion],
    preset: str | None,
    specialists: Mapping[str, str],
    weights: Mapping[str, str | Path],
) -> dict[str, _Selection]:
    """Apply `preset`, `specialists` and `weights` to `cached_versions`, in that order."""
    selections = {
        cue: _Selection(version.specialist, None if version.in_cache else version.weights)
        for cue, version in cached_versions.items()
    }
    if preset or not manifest:
        # A preset replaces all standard cues: "classical" must not keep a cached "context".
        selections = {cue: selection for cue, selection in selections.items() if cue not in registry.STANDARD_CUES}
        selections |= {cue: _Selection(name, None) for cue, name in registry.get_preset(preset or "default").items()}
    stored_cues = {version.cue.name for version in manifest.versions.values()} if manifest else set()
    for cue, name in specialists.items():
        if name != NO_SPECIALIST:
            selections[cue] = _Selection(
                *registry.pin_name(name, resolve_path(weights[cue]) if cue in weights else None)
            )
        elif cue in selections or cue in stored_cues or cue in registry.STANDARD_CUES:
            selections.pop(cue, None)  # it may be absent already, so that the command is idempotent
        else:
            raise ConfigurationError(
                f"`specialists` removes the unknown cue {cue!r}. The cues are {', '.join(selections)}."
            )
    for cue, path in weights.items():
        if cue not in selections:
            raise ConfigurationError(f"`weights` names the cue {cue!r}, but the cues are {', '.join(selections)}.")
        selections[cue] = _Selection(selections[cue].specialist, resolve_path(path))
    return selections


def _list_files(selection: _Selection) -> list[Path]:
    """Return the weights and the ONNX description of `selection`, where it has them."""
    description = Path(selection.specialist) if is_onnx_description(selection.specialist) else None
    return [path for path in (selection.weights, description) if path]


def _apply_trust(selection: _Selection, *, is_specialist_explicit: bool, is_weights_explicit: bool) -> None:
    """Trust the code and files that the caller named. Code that only the cache names must already be trusted."""
    if registry.is_custom_code(selection.specialist):
        if is_specialist_explicit:
            trust_code(selection.specialist)
        else:
            require_trusted_code(selection.specialist, "The cache")
    if is_specialist_explicit:
        for path in _list_files(selection):
            trust_path(path)
    elif is_weights_explicit and selection.weights:
        trust_path(selection.weights)


def _is_refitted(cached_version: CueVersion, version: CueVersion) -> bool:
    """Return whether both versions use the default heads of one built-in specialist, and those heads differ."""
    is_same_builtin = cached_version.specialist == version.specialist and version.specialist in CUES_BY_BACKBONE
    has_default_heads = not (cached_version.weights or version.weights)
    return is_same_builtin and has_default_heads and cached_version.identity != version.identity


def _require_cached_identity(cached_version: CueVersion, version: CueVersion, untrusted_path: Path) -> CueVersion:
    """Return `version` with the cached weights hash. Raise PluginError if more than its source code has changed."""
    if cached_version.identity | {"source": ""} != version.identity | {"source": ""}:
        cue = version.cue.name
        parameter = "specialists" if is_onnx_description(str(untrusted_path)) else "weights"
        raise PluginError(
            f"The cache names {untrusted_path} for {cue!r}, but recorded other contents for it. To use the current "
            f"file, pass `{parameter}={ {cue: 'PATH'} }`."
        )
    return version.model_copy(update={"weights_sha256": cached_version.weights_sha256})
