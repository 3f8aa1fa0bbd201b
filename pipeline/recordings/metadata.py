"""The calibration and the depth unit that a recording's metadata files state."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...common.errors import DataError, format_truncated_list
from ...common.geometry.calibration import Calibration
from ..calibration.files import CALIBRATION_SUFFIXES, read_calibration
from ..datasets.base import DepthUnit
from ..media.depth import convert_to_units_per_metre
from ..media.files import translate_read_errors

MAX_METADATA_BYTES = 16 * 2**20
_METADATA_SUFFIXES = (*CALIBRATION_SUFFIXES, ".toml", ".ini", ".cfg")
_CALIBRATION_NAME_PATTERN = re.compile(r"(?!.*(depth|traj|pose))(camera|intrinsic|calib|cam_?k|k\.)", re.IGNORECASE)
_COLOR_NAME_PATTERN = re.compile(r"(?!.*(depth|traj|pose))(colou?r|rgb)[-_.]?(camera|intrinsic|calib)", re.IGNORECASE)
_METRES_PER_UNIT = {"mm": 1e-3, "millimet": 1e-3, "cm": 1e-2, "centimet": 1e-2}
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_UNIT_NAME = "|".join(_METRES_PER_UNIT)
_UNIT_VALUE = rf"(?=\.?[0-9]|{_UNIT_NAME})(?P<number>{_NUMBER})? ?(?P<unit>{_UNIT_NAME})?"
# Open3D's depth_scale, ORB-SLAM's DepthMapFactor, nerfstudio's depth_unit_scale_factor, Instant-NGP's
# integer_depth_scale, NICE-SLAM's png_depth_scale, ScanNet's m_depthShift and RealSense's depth_units.
_KEY_TAIL = (
    r"(?:(?:unit_)?scale(?:_?factor)?|factor|units?)"
    rf"(?:_?(?:in_?)?(?:(?P<key_unit>{_UNIT_NAME})(?:ers?|res?)?|(?:per_?)?m(?:eters?|etres?)?)(?:_per_unit)?)?"
)
_UNIT_KEY = rf"(?P<key>(?:png_|integer_)?depth[_ .]?(?:map_?)?{_KEY_TAIL}|m_depthShift)"
_UNIT_PATTERN = re.compile(rf"(?<![\w-]){_UNIT_KEY}[\"']?\s*[:=>]\s*[\"']?{_UNIT_VALUE}", re.IGNORECASE)
_NESTED_KEY_PATTERN = re.compile(rf"(?<![\w./-])(?={_KEY_TAIL}[\"']?\s*[:=>])", re.IGNORECASE)
_SECTION_NAME = r"depth(?:_?(?:camera|sensor|stream|image|map))?"
_BLOCK_LINES = r"(?:(?P=indent)[ \t]+.*\n?|[ \t]*\n)*+"
_SECTION_PATTERNS = [  # a mapping in braces, a YAML block, a TOML or INI section, and an XML element
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        rf"(?<![\w-]){_SECTION_NAME}[\"']?\s*[:=]\s*\{{(?P<body>(?:[^{{}}]|\{{[^{{}}]*+\}})*+)\}}",
        rf"^(?P<indent>[ \t]*){_SECTION_NAME}:[ \t]*\n(?P<body>{_BLOCK_LINES})",
        rf"^\[(?:\w+\.)*{_SECTION_NAME}\](?P<body>(?:[^\n]|\n(?!\[))*+)",
        rf"<{_SECTION_NAME}>(?P<body>(?:[^<]|<(?!/?depth))*+)",
    )
]
# Outside this range, a key such as depth_scale_mm only says that the depth is in millimetres, as 1000 or 0.001.
_KEY_UNIT_MULTIPLE_RANGE = 0.01, 100


def find_calibration(directory: Path) -> Calibration | None:
    """Return the calibration in `directory`, if any. Raise DataError if its files state several."""
    if (scannet_path := directory / "intrinsic" / "intrinsic_color.txt").is_file():
        return read_calibration(scannet_path)
    paths = [
        path for path in _list_files(directory, CALIBRATION_SUFFIXES) if _CALIBRATION_NAME_PATTERN.match(path.name)
    ]
    if not paths:
        paths = [path for path in _list_files(directory, CALIBRATION_SUFFIXES) if _COLOR_NAME_PATTERN.match(path.name)]
    if len({*map(read_calibration, paths)}) > 1:
        raise DataError(
            f"{directory} holds several calibrations: {format_truncated_list([path.name for path in paths])}. "
            "Select one with `camera`."
        )
    return read_calibration(paths[0]) if paths else None


def _list_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    with translate_read_errors(directory, "a directory"):
        paths = [path for path in directory.iterdir() if path.suffix.lower() in suffixes]
    return sorted(path for path in paths if not path.name.startswith(".") and path.is_file())


def find_depth_unit(directories: Iterable[Path]) -> DepthUnit | None:
    """Return the depth unit that the metadata files in `directories` state, as `read_depth_unit` does."""
    paths = (path for directory in directories for path in _list_files(directory, _METADATA_SUFFIXES))
    return read_depth_unit(path for path in paths if not re.search(r"readme|\.pose\.", path.name.lower()))


def read_depth_unit(paths: Iterable[Path]) -> DepthUnit | None:
    """Return the unit of integer depth that the text files `paths` state, or None if none does.

    Raises:
        DataError: A file is unreadable, a unit is zero or infinite, or the units differ.
    """
    units: dict[float, DepthUnit] = {}
    for path in paths:
        for key, scale in _parse_depth_scales(path):
            if not 0 < scale < math.inf:
                raise DataError(f"{path} states {key} = {scale:g}, which is no unit. Set `depth_scale`.")
            # BOP's depth_scale is in millimetres per unit.
            is_bop = key == "depth_scale" and path.with_name("scene_camera.json").is_file()
            # Open3D writes the reciprocal of a float32, such as 999.99993896 for millimetres.
            units_per_metre = float(f"{1000 / scale if is_bop else convert_to_units_per_metre(scale):.6g}")
            units.setdefault(units_per_metre, DepthUnit(units_per_metre, f"{key} in {path}"))
    if len(units) > 1:
        descriptions = [f"{unit.units_per_metre:g} ({unit.origin})" for unit in units.values()]
        raise DataError(
            f"The recording states different depth units per metre: {format_truncated_list(descriptions, 3)}. Set "
            "`depth_scale` if one holds for all frames. Otherwise extract each sequence into its own cache."
        )
    return next(iter(units.values()), None)


def _parse_depth_scales(path: Path) -> Iterator[tuple[str, float]]:
    """Yield the key and value of each statement of a depth unit in `path`, whatever its text format."""
    with translate_read_errors(path, "metadata"):
        if path.stat().st_size > MAX_METADATA_BYTES:
            return
        text = path.read_text("utf-8-sig", errors="replace")
    text = re.sub(r"(?m)(?:^|\s)(?:#|//).*", "", text)
    sections = [match["body"] for pattern in _SECTION_PATTERNS for match in pattern.finditer(text)]
    nested_text = _NESTED_KEY_PATTERN.sub("depth.", "\n".join(sections))
    # The prefix matches a file such as depth_scale.txt that holds only a number.
    for match in _UNIT_PATTERN.finditer(f"{path.stem}: {text}\n{nested_text}"):
        number = float(match["number"] or 1)
        is_multiple = _KEY_UNIT_MULTIPLE_RANGE[0] <= number <= _KEY_UNIT_MULTIPLE_RANGE[1]
        unit = match["unit"] or (is_multiple and match["key_unit"]) or ""
        yield match["key"], number * _METRES_PER_UNIT.get(unit.lower(), 1)
