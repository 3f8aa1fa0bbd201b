"""Stereo recordings that are directories: EuRoC, and `left/` beside `right/`."""

import re
from pathlib import Path

from ...common.errors import DataError, format_count
from ...common.geometry.stereo_rig import StereoRig
from ..calibration.files import CALIBRATION_SUFFIXES
from ..calibration.stereo import read_euroc_rig, read_stereo_calibration
from ..datasets.base import DatasetOptions
from ..datasets.frame_counts import FrameCounts
from ..media.depth import DEPTH_SUFFIXES
from ..media.files import remove_suffix
from ..media.images import IMAGE_SUFFIXES
from .capture import IMAGE_DIRECTORIES, Capture, Captures
from .directories import list_inputs, list_names
from .metadata import find_calibration
from .pairing import get_pairing_key, parse_filename_timestamps, sort_decimal_names
from .stereo_pairing import pair_stereo_timestamps

_CALIBRATION_NAME_PATTERN = re.compile("camchain|stereo|calib|camera|intrinsic|left", re.IGNORECASE)
_SIDE_PATTERN = re.compile("[._-]?(left|right)[._-]?|(^|(?<=/))[lr][._-]?(?=[0-9])|(?<=[0-9])[._-]?[lr]$")


def read_stereo_directory(root: Path, options: DatasetOptions) -> Captures | None:
    """Read the stereo recording in `root`.

    Args:
        root: The recording's directory. For EuRoC it is `mav0`, or the directory above.
        options: Supplies `max_offset` and the requested labels. If `camera` is set, no calibration file is read.

    Returns:
        The paired frames, or None if `root` is in no stereo layout.

    Raises:
        DataError: A calibration is unreadable, or most images have no partner.
    """
    names = list_names(root)
    prefix = f"{names['mav0']}/" if "mav0" in names else ""
    if all((root / prefix / camera / "data").is_dir() for camera in ("cam0", "cam1")):
        paths = root / prefix / "cam0/sensor.yaml", root / prefix / "cam1/sensor.yaml"
        rig = read_euroc_rig(*paths) if not options.camera and all(map(Path.is_file, paths)) else None
        return _read_pairs(root, f"{prefix}cam0/data", f"{prefix}cam1/data", rig, options)._replace(layout="EuRoC")
    if not all(side in names and (root / names[side]).is_dir() for side in ("left", "right")):
        return None
    if options.requested_labels != "stereo" and _has_rgbd_layout(root, names):
        return None
    rig = None if options.camera else _find_stereo_calibration(root)
    recording = _read_pairs(root, names["left"], names["right"], rig, options)
    calibration = rig.left if rig else None if options.camera or options.intrinsics else find_calibration(root)
    depth_paths = _index_by_pair_name(root, names.get("depth", "depth"), DEPTH_SUFFIXES)
    depth_by_image = {
        image: depth_paths.get(key) for key, image in _index_by_pair_name(root, names["left"], IMAGE_SUFFIXES).items()
    }
    frames = [frame._replace(depth=depth_by_image[frame.image], calibration=calibration) for frame in recording.frames]
    return recording._replace(frames=frames)


def _has_rgbd_layout(root: Path, names: dict[str, str]) -> bool:
    """Return whether `root`, whose entries are `names`, has other images, or has depth maps inside `left/`."""
    if names.keys() & {"rgb.txt", *IMAGE_DIRECTORIES}:
        return True
    return any("depth" in path.lower() for path in list_inputs(root, names["left"], DEPTH_SUFFIXES))


def _find_stereo_calibration(root: Path) -> StereoRig | None:
    names = [name for name in list_names(root).values() if name.lower().endswith(CALIBRATION_SUFFIXES)]
    # Kalibr writes a report, NAME-results-cam.txt, beside its camera chain.
    names = [name for name in names if _CALIBRATION_NAME_PATTERN.search(name) and not re.match(r"\.|.*results", name)]
    rigs = {rig: name for name in names if (rig := read_stereo_calibration(root / name))}
    if len(rigs) > 1:
        raise DataError(
            f"{root} holds several stereo calibrations: {', '.join(rigs.values())}. Select one with `camera`."
        )
    return next(iter(rigs), None)


def _index_by_pair_name(root: Path, directory: str, suffixes: tuple[str, ...]) -> dict[str, str]:
    """Return the files below `directory` in capture order, by a key that is equal for `left_01` and `right_01`."""
    paths_by_key: dict[str, str] = {}
    for path in sort_decimal_names(list_inputs(root, directory, suffixes)):
        key = _SIDE_PATTERN.sub("", get_pairing_key(remove_suffix(path.removeprefix(f"{directory}/"))))
        if paths_by_key.setdefault(key, path) != path:
            raise DataError(f"{root / path} and {root / paths_by_key[key]} name the same frame. Rename or remove one.")
    return paths_by_key


def _read_pairs(
    root: Path, left_directory: str, right_directory: str, rig: StereoRig | None, options: DatasetOptions
) -> Captures:
    """Pair the images of the two directories by name or, if the names are timestamps, by time."""
    left, right = (_index_by_pair_name(root, name, IMAGE_SUFFIXES) for name in (left_directory, right_directory))
    pairs, reason = {path: right[key] for key, path in left.items() if key in right}, "no right image of the same name"
    timed_left, timed_right = (parse_filename_timestamps([f"{key}." for key in side]) for side in (left, right))
    if timed_left and timed_right and len(pairs) < min(len(left), len(right)):
        timestamps = [file.timestamp for file in timed_left], [file.timestamp for file in timed_right]
        indices, right_paths = pair_stereo_timestamps(*timestamps, options.max_offset, root), list(right.values())
        pairs = {
            path: right_paths[index] for path, index in zip(left.values(), indices, strict=True) if index is not None
        }
        reason = "no right image of the same time"
    if 2 * len(pairs) < max(min(len(left), len(right)), 1):
        raise DataError(
            f"Only {len(pairs):,} of {format_count(len(left), 'image')} in {root / left_directory} pair with one of "
            f"the {len(right):,} in {root / right_directory}. Give both images of a pair the same name."
        )
    frames = []
    for image, right_image in pairs.items():
        sequence = image.removeprefix(f"{left_directory}/").rpartition("/")[0]
        frames.append(Capture(image, None, rig.left if rig else None, sequence, right_image=right_image, rig=rig))
    counts = FrameCounts(listed=len(left), paired=len(pairs))
    counts.exclude(reason, len(left) - len(pairs))
    return Captures(
        f"{left_directory}/ beside {right_directory}/",
        root,
        frames,
        counts=counts,
        unpaired_images=tuple(image for image in left.values() if image not in pairs),
        has_timestamps=bool(timed_left and timed_right),
    )
