"""The unit of a user's depth maps. A file's unit depends on its own dtype and the options, never on other files."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from ...common.errors import ConfigurationError, DataError, ThirdEyeError
from ..media.depth import (
    DepthEncodingError,
    convert_to_metres,
    convert_to_units_per_metre,
    read_depth,
    read_depth_header,
)
from .base import DatasetOptions, DepthUnit

PLAUSIBLE_RANGE = (0.1, 200.0)  # metres. A map that lies almost entirely outside is assumed to be in another unit
SAMPLE_COUNT = 8  # maps of each dtype in each split that are checked before any work


class ImplausibleDepthError(DataError):
    """A depth map's range in metres shows that its unit is wrong."""


def get_units_per_metre(options: DatasetOptions, is_float: bool) -> float | None:
    """Return the units per metre that `options` set for float depth (`is_float`) or integer depth, or None."""
    scale = (options.float_depth_scale or 1.0) if is_float else options.depth_scale
    return convert_to_units_per_metre(scale) if scale else None


def describe_depth_unit(options: DatasetOptions, is_float: bool) -> DepthUnit | None:
    """Return `get_units_per_metre` of `options` and `is_float`, with its origin."""
    if (units_per_metre := get_units_per_metre(options, is_float)) is None:
        return None
    if is_float and options.float_depth_scale != options.depth_scale:
        origin = "the convention for float depth" if units_per_metre == 1 else "the float_depth_scale option"
        return DepthUnit(units_per_metre, origin)
    return DepthUnit(units_per_metre, "the depth_scale option")


def read_metres(path: Path, options: DatasetOptions, is_sun3d: bool = False) -> np.ndarray:
    """Read a depth map as (H, W) float32 metres.

    Args:
        path: The depth file.
        options: Supplies the depth scales, `depth_range` and `max_depth`.
        is_sun3d: Whether the 16-bit values are rotated left by three bits.

    Raises:
        ConfigurationError: The file holds integers and `depth_scale` is None.
        DataError: The file is unreadable, or its range is implausible.
    """
    values = read_depth(path)
    if is_sun3d and values.dtype == np.uint16:
        values = (values >> 3) | (values << 13)
    is_float = values.dtype.kind == "f"
    if (units_per_metre := get_units_per_metre(options, is_float)) is None:
        raise ConfigurationError(
            f"{path} holds {8 * values.itemsize}-bit integers of unknown unit. Set `depth_scale` to the units per "
            "metre: 1000 for millimetres, 256 for KITTI's format."
        )
    metres = convert_to_metres(values, units_per_metre)
    _check_depth_range(path, metres, values.dtype, units_per_metre, options)
    return metres


def _check_depth_range(
    path: Path, metres: np.ndarray, dtype: np.dtype, units_per_metre: float, options: DatasetOptions
) -> None:
    """Raise ImplausibleDepthError if almost all of `metres`, decoded from `dtype`, is outside the plausible range."""
    row_step, column_step = (side // 512 + 1 for side in metres.shape)
    sample = metres[::row_step, ::column_step]
    sample = sample[(sample > 0) & np.isfinite(sample)]
    if not sample.size:
        return
    minimum, maximum = options.depth_range or (PLAUSIBLE_RANGE[0], max(PLAUSIBLE_RANGE[1], options.max_depth or 0))
    if dtype.itemsize == 1 and units_per_metre > 255 and not options.depth_range:
        minimum = 1.0  # 8 bits of such a unit cannot represent one metre
    near, far = np.quantile(sample, [0.02, 0.98]).tolist()
    if far < minimum or near > maximum:
        kind, parameter = ("floats", "float_depth_scale") if dtype.kind == "f" else ("integers", "depth_scale")
        raise ImplausibleDepthError(
            f"{path} would span {near:.4g} to {far:.4g} m, which is implausible, if its {8 * dtype.itemsize}-bit "
            f"{kind} have {units_per_metre:g} units per metre. Correct `{parameter}`, or confirm such depths with "
            "`depth_range=MIN,MAX` in metres."
        )


def resolve_depth_scales(
    root: Path, paths_by_split: list[list[str]], options: DatasetOptions, is_sun3d: bool = False
) -> tuple[DatasetOptions, dict[str, bool]]:
    """Decide the unit of float depth, and check units and encodings before any work.

    Args:
        root: The dataset's directory.
        paths_by_split: The depth files of each split, relative to `root`.
        options: The dataset's options.
        is_sun3d: As for `read_metres`.

    Returns:
        `options` with `float_depth_scale` set, and whether each readable file holds floats.

    Raises:
        ConfigurationError: There is integer depth and `depth_scale` is None.
        DataError: Most files of a split are lossy or in color, most of a dtype are implausible, or 8-bit files are
            mixed with wider integers.
    """
    groups = _group_by_kind_and_split(root, paths_by_split)
    examples = {kind: root / paths[0] for (kind, _), paths in groups.items()}
    if "8-bit" in examples and "integer" in examples:
        raise DataError(
            f"{examples['8-bit']} has 8 bits per pixel and {examples['integer']} has more, so one `depth_scale` cannot "
            "apply to both. Save the 8-bit maps as 16-bit in the others' unit, or as floats in metres."
        )
    if not options.depth_scale and (integer_path := examples.get("8-bit") or examples.get("integer")):
        read_metres(integer_path, options)  # raises

    # If all depth is float, `depth_scale` refers to it. That is decided once, and stored in the cache.
    if examples and options.float_depth_scale is None:
        scale = options.depth_scale if examples.keys() == {"float"} else None
        options = options.model_copy(update={"float_depth_scale": scale or 1.0})
    for paths in groups.values():
        _check_sampled_units(root, paths, options, is_sun3d)
    return options, {path: kind == "float" for (kind, _), paths in groups.items() for path in paths}


def _group_by_kind_and_split(root: Path, paths_by_split: list[list[str]]) -> dict[tuple[str, int], list[str]]:
    """Return the readable paths by `DepthHeader.kind` and split index. Raise if most of a split are not depth."""
    groups: dict[tuple[str, int], list[str]] = defaultdict(list)
    for split_index, paths in enumerate(paths_by_split):
        encoding_errors = []
        for path in paths:
            try:
                groups[read_depth_header(root / path).kind, split_index].append(path)
            except DepthEncodingError as error:
                encoding_errors.append(error)
            except ThirdEyeError:  # a corrupt file is reported when its own frame is read
                continue
        if 2 * len(encoding_errors) > len(paths):
            raise encoding_errors[0]
    return groups


def _check_sampled_units(root: Path, paths: list[str], options: DatasetOptions, is_sun3d: bool) -> None:
    """Raise ImplausibleDepthError if most of an evenly spaced sample of `paths` has an implausible range."""
    sample = paths[:: math.ceil(len(paths) / SAMPLE_COUNT)]
    unit_errors = []
    for path in sample:
        try:
            read_metres(root / path, options, is_sun3d)
        except ImplausibleDepthError as error:
            unit_errors.append(error)
        except ThirdEyeError:
            continue
    if 2 * len(unit_errors) > len(sample):
        raise unit_errors[0]
