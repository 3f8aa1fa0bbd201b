"""What an input directory states about its photos: their calibration, and which files are depth maps instead."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ...common.errors import ThirdEyeError, format_count, format_truncated_list
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Size, has_same_aspect_ratio
from ...common.progress import log
from ...pipeline.media.images import get_upright_size, open_image, read_orientation
from ...pipeline.reading_rules import DatasetOptions, infer_calibration_grid, orient_calibration, orient_size
from ...pipeline.recordings.capture import Captures
from ...pipeline.recordings.colmap import find_models, read_colmap
from ...pipeline.recordings.directories import read_directory
from ...pipeline.recordings.image_sequence import read_image_sequence
from ...pipeline.recordings.stereo_layouts import read_stereo_directory
from .sources import Source


def apply_recording(directory: Path, photos: Sequence[Source], options: DatasetOptions) -> list[Source]:
    """Return `photos` without the depth maps of the recording in `directory`, and with its calibration.

    Args:
        directory: An input directory, which need not be a recording.
        photos: The photos below it.
        options: Supplies `max_offset`. If `intrinsics` is set, the user's camera applies and no calibration is read.
    """
    try:
        recording = _read_recording(directory, options)
        calibrations = _list_calibrations(recording) if recording and not options.intrinsics else {}
    except ThirdEyeError as error:
        log.warning(f"The images of {directory} are predicted without the calibration of a recording. {error}")
        return list(photos)
    if not recording:
        return list(photos)
    images = {directory / path for path in (*(frame.image for frame in recording.frames), *recording.unpaired_images)}
    photos, calibrations = _exclude_depth_maps(recording, photos, images), _fit_calibrations(calibrations)
    return [
        photo._replace(recording=recording if photo.path in images else None, calibration=calibrations.get(photo.path))
        for photo in photos
    ]


def _read_recording(directory: Path, options: DatasetOptions) -> Captures | None:
    if recording := read_stereo_directory(directory, options):
        return recording
    if model_directories := find_models(directory):
        return read_colmap(directory, model_directories)
    if (recording := read_directory(directory, options)) and recording.frames:
        return recording
    # With these labels, a name that contains "depth", such as that of an output directory, does not matter.
    return read_image_sequence(directory, options.model_copy(update={"labels": "sfm"}))


def _exclude_depth_maps(recording: Captures, photos: Sequence[Source], images: set[Path]) -> list[Source]:
    """Remove the files that are beside the recording's depth maps and are not among its `images`."""
    directories = {(recording.root / frame.depth).parent for frame in recording.frames if frame.depth}
    shared_directories = directories & {image.parent for image in images}
    return [
        photo
        for photo in photos
        if photo.path in images
        or photo.path.parent not in directories
        or (photo.path.parent in shared_directories and not photo.path.stem.lower().endswith("depth"))
    ]


def _list_calibrations(recording: Captures) -> dict[Path, Calibration]:
    """Return the calibration of each image. An unpaired image gets that of its directory, if all others share one."""
    calibrations, directory_calibrations = {}, defaultdict(set)
    for frame in recording.frames:
        calibration = (recording.load_geometry(frame) if recording.load_geometry else frame).calibration
        calibrations[recording.root / frame.image] = calibration
        directory_calibrations[(recording.root / frame.image).parent].add(calibration)
        if frame.rig:
            calibrations[recording.root / frame.right_image] = frame.rig.right
    for path in (recording.root / image for image in recording.unpaired_images):
        if len(candidates := directory_calibrations[path.parent]) == 1:
            (calibrations[path],) = candidates
    return {path: calibration for path, calibration in calibrations.items() if calibration}


def _select_centered_size(calibration: Calibration, sizes: Iterable[Size]) -> Size:
    """Return the one of `sizes` whose center is nearest to the principal point of `calibration`."""
    return min(sizes, key=lambda size: math.dist(calibration.intrinsics.principal_point, (size[1] / 2, size[0] / 2)))


def _fit_calibrations(calibrations: dict[Path, Calibration]) -> dict[Path, Calibration]:
    """Return `calibrations` for the upright images, without those that do not describe their image's size.

    A calibration that states no size describes only one of the sizes of its images.
    """
    headers: dict[Path, tuple[Size, int]] = {}
    stored_sizes: dict[Calibration, set[Size]] = defaultdict(set)
    for path, calibration in calibrations.items():
        with suppress(ThirdEyeError), open_image(path) as image:  # reported when the photo is processed
            headers[path] = get_upright_size(image), read_orientation(image)
            stored_sizes[calibration].add(orient_size(*headers[path]))
    fitted_calibrations = {}
    for path, (size, exif_code) in headers.items():
        calibration, stored_size = calibrations[path], orient_size(size, exif_code)
        is_stored = exif_code > 1 and infer_calibration_grid(calibration, size, exif_code) != "upright"
        if not calibration.size and stored_size == _select_centered_size(calibration, stored_sizes[calibration]):
            calibration = calibration.resize_to(stored_size if is_stored else size)
        if calibration.size and has_same_aspect_ratio(calibration.size, stored_size if is_stored else size):
            fitted_calibrations[path] = orient_calibration(calibration, exif_code) if is_stored else calibration
    if odd_paths := [str(path) for path in headers if path not in fitted_calibrations]:
        log.warning(
            f"The directory's calibration does not fit the size of {format_count(len(odd_paths), 'image')}, and is "
            f"not used for {format_truncated_list(odd_paths, 3)}."
        )
    return fitted_calibrations
