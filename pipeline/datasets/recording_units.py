"""The unit of a recording's depth files: from the options, else its metadata, else its layout."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...common.errors import ThirdEyeError
from ..media.depth import read_depth_header
from ..recordings.capture import Captures
from ..recordings.metadata import find_depth_unit, read_depth_unit
from .base import DatasetOptions, DepthUnit
from .depth_units import ImplausibleDepthError, describe_depth_unit, resolve_depth_scales


class ResolvedUnits(NamedTuple):
    """The result of `resolve_recording_units`."""

    unit: DepthUnit | None
    options: DatasetOptions  # with the depth scales that `read_metres` needs
    is_float: dict[str, bool]  # by depth path


def resolve_recording_units(
    recording: Captures, depth_paths: list[str], options: DatasetOptions, is_sun3d: bool
) -> ResolvedUnits:
    """Decide and check the unit of the depth files of a recording that is a directory.

    Args:
        recording: The recording.
        depth_paths: The depth files of its selected frames.
        options: The dataset's options.
        is_sun3d: As for `read_metres`.

    Raises:
        ConfigurationError: The unit of integer depth is unknown.
        DataError: Stated units differ, or `resolve_depth_scales` rejects the files.
    """
    unit = _find_integer_unit(recording, options)

    def resolve_scales(**scales: float | None) -> ResolvedUnits:
        scaled_options = options.model_copy(update=scales)
        return ResolvedUnits(unit, *resolve_depth_scales(recording.root, [depth_paths], scaled_options, is_sun3d))

    depth_scale = options.depth_scale
    if unit and not depth_scale:
        # The scale's text is hashed, so a stated 1000.0 must not replace the layout's 1000.
        depth_scale = recording.depth_scale if unit.units_per_metre == recording.depth_scale else unit.units_per_metre
    if options.depth_scale or options.float_depth_scale:
        result = resolve_scales(depth_scale=depth_scale)
    else:
        if unit and not unit.is_layout_default and _has_only_floats(recording.root, depth_paths):
            # Exporters that convert to metres often copy the sensor's unit into the metadata regardless.
            with suppress(ImplausibleDepthError):
                return resolve_scales(float_depth_scale=depth_scale)
        result = resolve_scales(depth_scale=depth_scale, float_depth_scale=1)
    if set(result.is_float.values()) == {True}:
        float_unit = describe_depth_unit(result.options, is_float=True)
        assert float_unit
        is_default = not (options.depth_scale or options.float_depth_scale)
        return result._replace(unit=float_unit._replace(is_layout_default=is_default))
    return result


def _find_integer_unit(recording: Captures, options: DatasetOptions) -> DepthUnit | None:
    if options.depth_scale:
        return describe_depth_unit(options, is_float=False)
    directories = {
        parent
        for directory in {(recording.root / capture.depth).parent for capture in recording.frames if capture.depth}
        for parent in (directory, *directory.parents)
        if parent.is_relative_to(recording.root)
    }
    camera_paths = [options.camera] if isinstance(options.camera, Path) and options.camera.is_file() else []
    if unit := find_depth_unit(sorted(directories)) or read_depth_unit(camera_paths):
        return unit
    if recording.depth_scale:
        return DepthUnit(recording.depth_scale, f"the default for {recording.layout}", is_layout_default=True)
    return None


def _has_only_floats(root: Path, depth_paths: list[str]) -> bool:
    for path in depth_paths:
        with suppress(ThirdEyeError):  # `extract` names the frames that cannot be read
            if read_depth_header(root / path).kind != "float":
                return False
    return True
