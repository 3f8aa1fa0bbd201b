"""Specialists by name: built in, `timm:` and `hf:` models, entry points, `package.module:Class` and ONNX files."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from typing import TypedDict

from ..common.atomic_io import resolve_path
from ..common.errors import (
    ConfigurationError,
    PluginError,
    ThirdEyeError,
    translate_disk_full_errors,
    translate_errors,
)
from ..common.plugins import get_code_name, import_code, wrap_plugin_error
from .core.base import Specialist
from .core.cues import Cue
from .core.weights import compute_sha256
from .dinov2.specialist import CUES, CUES_BY_BACKBONE, Dinov2
from .wrappers import depth_models, moge, timm_backbone
from .wrappers.fitted_variance import FittedVarianceSpecialist, find_base_weights, has_variance_head
from .wrappers.onnx import OnnxSpecialist, is_onnx_description

ENTRY_POINT_GROUP = "thirdeye.specialists"  # each entry point is named `CUE.NAME`
PRESETS = {
    "default": dict.fromkeys(CUES, "dinov2-b"),
    "accurate": dict.fromkeys(CUES, "dinov2-b") | {"deep_context": "dinov2-l"},
    "fast": dict.fromkeys(CUES, "dinov2-s"),
    "paper": {"edges": "hed", "normals": "sdps", "layout": "horizonnet"},
    "classical": dict.fromkeys(("edges", "normals", "layout"), "classical"),
    "none": {},
}
STANDARD_CUES = {cue for specialists in PRESETS.values() for cue in specialists}
_BUILT_IN_CLASSES = {
    ("edges", "classical"): "classical.filters:ClassicalEdges",
    ("edges", "hed"): "published.hed:Hed",
    ("normals", "classical"): "classical.filters:ClassicalNormals",
    ("normals", "sdps"): "published.sdps:Sdps",
    ("normals", "tipsv2"): "published.tipsv2:Tipsv2",
    ("layout", "classical"): "classical.filters:ClassicalLayout",
    ("layout", "horizonnet"): "published.horizonnet:HorizonNet",
    ("blur", "classical"): "classical.blur:Blur",
    ("segments", "binocular"): "binocular.segments:Segments",
    ("segments", "binocular-stereo"): "binocular.segments:StereoSegments",
}


def _find_class_paths() -> dict[tuple[str, str], str]:
    """Map each (cue, name) of an entry point or a built-in class to its `package.module:Class`."""
    class_paths = {}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        cue, _, name = entry_point.name.partition(".")
        class_paths[cue, name] = entry_point.value
    return class_paths | {key: f"{__package__}.{path}" for key, path in _BUILT_IN_CLASSES.items()}


def list_specialists() -> list[tuple[str, str]]:
    """Return the sorted (cue, name) pairs of all built-in specialists and entry points."""
    cues_by_name = CUES_BY_BACKBONE | dict.fromkeys(moge.PARAMETER_COUNTS, tuple(moge.CUES))
    return sorted([(cue, name) for name, cues in cues_by_name.items() for cue in cues] + list(_find_class_paths()))


def pin_name(name: str, weights: Path | None = None) -> tuple[str, Path | None]:
    """Resolve a user's specialist name to the unambiguous form that a cache or run records.

    Args:
        name: The specialist's name.
        weights: The path of its weights, if any.

    Returns:
        The name and the weights. An `hf:` name gains its commit, a `timm:` name gains its pretrained tag, and the path
        of an ONNX description becomes absolute.

    Raises:
        ConfigurationError: An `hf:` or `timm:` name is invalid.
    """
    if name.startswith(depth_models.PREFIX):
        return depth_models.pin_name(name, weights)
    if name.startswith(timm_backbone.PREFIX):
        return timm_backbone.add_pretrained_tag(name), weights
    if is_onnx_description(name):
        return str(resolve_path(name)), weights
    return name, weights


def is_custom_code(name: str) -> bool:
    """Return whether `name` is a `package.module:Class` that is neither built in nor an installed entry point."""
    is_wrapped_model = name.startswith((depth_models.PREFIX, timm_backbone.PREFIX)) or is_onnx_description(name)
    return ":" in name and not is_wrapped_model and name not in _find_class_paths().values()


class CatalogEntry(TypedDict):
    """One row of `thirdeye specialists list`. `parameters` is a count, and `weights` is the source of the weights."""

    cue: str
    name: str
    parameters: int
    licence: str
    weights: str


def build_catalog() -> list[CatalogEntry]:
    """Return an entry for each registered specialist and each published depth model, sorted by cue and name."""
    rows = []
    for cue, name in list_specialists():
        specialist = build_specialist(cue, name)
        rows.append((cue, name, specialist.parameters, specialist.licence, specialist.source))
    for name, _, million_parameters, licence in depth_models.PUBLISHED_MODELS:
        rows.append(("prior", depth_models.PREFIX + name, million_parameters * 10**6, licence, "huggingface.co"))
    return [
        {"cue": cue, "name": name, "parameters": parameter_count, "licence": licence, "weights": source}
        for cue, name, parameter_count, licence, source in sorted(rows)
    ]


def get_preset(name: str) -> dict[str, str]:
    """Return the specialist name for each cue of the preset `name`. Raise ConfigurationError if it is unknown."""
    if name not in PRESETS:
        raise ConfigurationError(f"`preset` must be one of {', '.join(PRESETS)}, got {name!r}.")
    return PRESETS[name]


@contextmanager
def translate_specialist_errors(cue: str, name: str, passthrough: type[Exception] = ThirdEyeError) -> Iterator[None]:
    """Re-raise an exception from a specialist as a one-line PluginError with its source location.

    A ThirdEyeError or a memory error propagates unchanged, and a full disk is raised as a DiskFullError.

    Args:
        cue: The cue's name.
        name: The specialist's name.
        passthrough: Another exception type to propagate unchanged.
    """
    try:
        with translate_disk_full_errors():
            yield
    except ThirdEyeError, passthrough:
        raise
    except Exception as error:
        raise wrap_plugin_error(name, error, label=f"The specialist {cue}={name}") from error


def build_specialist(cue: str, name: str, weights: Path | None = None, revision: str | None = None) -> Specialist:
    """Construct a specialist without loading its weights.

    Args:
        cue: The name of the cue that it must produce.
        name: The specialist, as `pin_name` returns it.
        weights: Its weights, if not the default ones.
        revision: The revision that a cache or run recorded. A specialist that still implements it uses it.

    Returns:
        The specialist, in a `FittedVarianceSpecialist` if `weights` is a directory with a variance head.

    Raises:
        PluginError: The specialist is unknown, raises an exception or produces another cue, or `weights` is missing.
    """
    if weights and not weights.exists():
        raise PluginError(f"The weights of {cue}={name} are not found: {weights}. Set `weights={{{cue!r}: 'PATH'}}`.")
    with translate_specialist_errors(cue, name):
        head_directory = weights if has_variance_head(weights) else None
        base_weights = find_base_weights(head_directory) if head_directory else weights
        specialist = _construct_specialist(cue, name, base_weights, revision)
    declared_cue = getattr(specialist, "cue", None)
    if not isinstance(declared_cue, Cue):
        raise PluginError(f"The specialist {name} declares no cue. Set its 'cue' attribute to a thirdeye.Cue.")
    if declared_cue.name != cue:
        raise PluginError(
            f"{name} gives the cue {declared_cue.name}, not {cue}. "
            f"Set `specialists={{{declared_cue.name!r}: {name!r}}}`."
        )
    return FittedVarianceSpecialist(specialist, head_directory) if head_directory else specialist


def _construct_specialist(cue: str, name: str, weights: Path | None, revision: str | None) -> Specialist:
    if cue in CUES_BY_BACKBONE.get(name, ()):
        return Dinov2(name, cue, weights)
    if name in moge.PARAMETER_COUNTS and cue in moge.CUES:
        return moge.MogeSpecialist(name, cue, weights)
    if name.startswith(depth_models.PREFIX):
        return depth_models.TransformersPrior(name, weights, revision)
    if name.startswith(timm_backbone.PREFIX):
        return timm_backbone.TimmSpecialist(name, cue, weights)
    if is_onnx_description(name):
        return OnnxSpecialist(Path(name), weights)
    return _import_specialist_class(cue, name)(weights)


def _import_specialist_class(cue: str, name: str) -> type[Specialist]:
    """Import the class of a `package.module:Class`, an entry point or a built-in specialist."""
    is_class_path = ":" in name
    if is_class_path:
        with translate_errors(f"Cannot import {name}", "", ValueError, error_type=PluginError):
            class_path = get_code_name(name)
    elif not (class_path := _find_class_paths().get((cue, name), "")):
        available = list_specialists()
        choices = [pair for pair in available if pair[0] == cue] or available
        raise PluginError(
            f"Unknown specialist {cue}={name}. Select one of {', '.join(map('='.join, choices))}, "
            "or pass timm:NAME, hf:MODEL, package.module:Class or an ONNX description."
        )
    # With the working directory on the path, any optional import could run a file of someone else's run or cache.
    specialist_class = import_code(class_path, search_working_directory=is_class_path)
    if not (inspect.isclass(specialist_class) and issubclass(specialist_class, Specialist)):
        raise PluginError(f"{class_path} is not a specialist. Make it a subclass of thirdeye.Specialist.")
    return specialist_class


def compute_identity(specialist: Specialist) -> dict[str, str]:
    """Return `specialist.identity()`, plus the hash of a custom specialist's source file.

    The hash invalidates the cached cue after an edit, even if `revision` was not incremented.
    """
    base_specialist = specialist.base_specialist if isinstance(specialist, FittedVarianceSpecialist) else specialist
    module = sys.modules[type(base_specialist).__module__]
    source_path = Path(getattr(module, "__file__", None) or "")
    is_custom = not module.__name__.startswith(f"{__package__}.") and source_path.is_file()
    return specialist.identity() | ({"source": compute_sha256(source_path)} if is_custom else {})
