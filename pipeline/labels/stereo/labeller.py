"""Labels each frame with the depth of its stereo pair."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import cv2
import numpy as np

from ....common.errors import ConfigurationError, DataError, format_count, format_truncated_list
from ....common.geometry.calibration import Calibration
from ....common.geometry.images import Size
from ....common.geometry.stereo_rig import StereoRig
from ....common.hashing import compute_digest
from ....common.progress import log
from ....common.sampling import sample_evenly
from ...datasets.base import Frame, Source
from ...media.images import read_image
from ..base import Label, LabelContext, Labeller
from .alignment import Diagnosis, diagnose_misalignment, diagnose_rectified_pair, match_features
from .masks import find_sky
from .matcher import compute_disparity
from .rectification import Rectification, get_rectification

MAX_MATCHED_PIXELS = 1_000_000
MIN_MATCHED_PIXELS = 250_000  # a limit below this would lose the small disparities
PIXELS_PER_CACHED_PIXEL = 4  # matching at twice the cache's resolution keeps its cost a fraction of the specialists'
MAX_STATED_BASELINE = 1.5  # metres; OpenCV's translation is in the unit of the calibration board, often millimetres
CHECKED_PAIR_COUNT = 6  # per calibration


class _Pair(NamedTuple):
    """The unrectified `left` and `right` images, (H, W) uint8 at the matching size, and their `rectification`."""

    left: np.ndarray
    right: np.ndarray
    rectification: Rectification


@lru_cache(maxsize=64)
def _serialize_rig(rig: StereoRig) -> str:
    return rig.model_dump_json()


class StereoLabeller(Labeller):
    """Rectifies each pair, matches it, and maps the depth to the left camera's own pixels.

    Attributes:
        max_pixels: Larger images are downsampled to this many pixels before matching.
    """

    name = "stereo"
    revision = "1"
    max_pixels = MAX_MATCHED_PIXELS

    def prepare(self, frames: list[Frame], context: LabelContext) -> list[Frame]:
        """Attach each frame's right image and rig, and check a sample of each rig's pairs."""
        self.max_pixels = min(
            max(PIXELS_PER_CACHED_PIXEL * math.prod(context.size), MIN_MATCHED_PIXELS), MAX_MATCHED_PIXELS
        )
        user_rig, prepared_frames = self.dataset.read_user_rig(), []
        frames_by_rig: dict[StereoRig, list[Frame]] = defaultdict(list)
        for frame in frames:
            if right_image := self.dataset.find_right_image(frame):
                rig = self._resolve_rig(frame, user_rig)
                source = Source(frame.image.files + right_image.files, f"{_serialize_rig(rig)} {self.max_pixels}")
                frame = self.add_source(replace(frame, right_image=right_image.files[0], rig=rig), source)
                frames_by_rig[rig].append(frame)
            prepared_frames.append(frame)
        if not frames_by_rig:
            raise DataError(
                f"`labels='stereo'` needs a second camera, but none of the {format_count(len(frames))} of "
                f"{self.dataset.options.root} has a right image. Add them, or use `labels='sfm'`."
            )
        baselines = sorted({f"{rig.baseline:.3g}" for rig in frames_by_rig})
        pair_count = sum(map(len, frames_by_rig.values()))
        baselines_text = format_truncated_list(baselines)
        log.info(f"Labels come from {format_count(pair_count, 'stereo pair')}, with a baseline of {baselines_text} m.")
        checks = {}
        for rig_frames in frames_by_rig.values():
            sample = sample_evenly(rig_frames, CHECKED_PAIR_COUNT)
            digests = context.compute_source_digests([frame.ground_truths[self.name] for frame in sample])
            checks[compute_digest(digests)] = partial(self._check_pairs, sample)
        context.compute_artifacts(checks)
        return prepared_frames

    def _resolve_rig(self, frame: Frame, user_rig: StereoRig | None) -> StereoRig:
        """Return the rig of `frame`. The options take precedence over the dataset's files."""
        options = self.dataset.options
        baseline, has_user_camera = options.stereo_baseline, bool(options.camera or options.intrinsics)
        if rig := user_rig or (None if has_user_camera else self.dataset.read_stereo_rig(frame)):
            if not baseline and rig.baseline > MAX_STATED_BASELINE:
                raise DataError(
                    f"The stereo calibration of {options.root} states a baseline of {rig.baseline:.4g}, which is "
                    "probably not in metres. Set `stereo_baseline` to the distance between the cameras in metres."
                )
            return rig.scale_to_baseline(baseline) if baseline else rig
        if not (baseline and frame.calibration.settings):
            raise ConfigurationError(
                f"Stereo labels for {options.root} need a stereo calibration. Set `camera` to one or, if the pairs are "
                "rectified, set both `stereo_baseline` and the left camera's `intrinsics`."
            )
        return StereoRig.from_baseline(Calibration.model_validate_json(frame.calibration.settings), baseline)

    def _scale_size(self, size: Size) -> Size:
        scale = min(math.sqrt(self.max_pixels / math.prod(size)), 1)
        return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)

    def _read_pair(self, frame: Frame) -> _Pair:
        assert frame.rig
        paths = self.dataset.root / frame.image.files[0], self.dataset.root / frame.right_image
        images = self.dataset.read_image(frame), read_image(paths[1])
        sizes = [(image.shape[0], image.shape[1]) for image in images]
        if sizes[0] != sizes[1] and not frame.rig.right.size:
            raise DataError(
                f"{paths[1]} is {sizes[1][0]}x{sizes[1][1]} and {paths[0]} is {sizes[0][0]}x{sizes[0][1]}, but the "
                "calibration states no image size. Use the original files."
            )
        cameras, gray_images = {}, []
        for side, path, image, size in zip(("left", "right"), paths, images, sizes, strict=True):
            matching_size = self._scale_size(size)
            cameras[side] = getattr(frame.rig, side).scale_to_image(size, path).resize_to(matching_size)
            gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
            gray_images.append(cv2.resize(gray, matching_size[::-1], interpolation=cv2.INTER_AREA))
        return _Pair(gray_images[0], gray_images[1], get_rectification(frame.rig.model_copy(update=cameras)))

    def _check_pairs(self, frames: list[Frame]) -> bytes:
        """Raise DataError unless the rig of `frames` aligns their rows. The empty result records that it does."""
        matches_by_rectification, errors = defaultdict(list), []
        for frame in frames:
            try:
                left, right, rectification = self._read_pair(frame)
            except DataError as error:  # `compute_label` reports it with its frame
                errors.append(error)
                continue
            if matches := match_features(left, right):
                matches_by_rectification[rectification].append((frame, matches))
        if len(errors) == len(frames) > 1:  # the cause is common to all, such as a calibration of another size
            raise errors[0]
        for rectification, entries in matches_by_rectification.items():
            if diagnosis := diagnose_misalignment([matches for _, matches in entries], rectification):
                raise DataError(self._format_diagnosis(entries[diagnosis.pair_index][0], diagnosis))
        return b""

    def _format_diagnosis(self, frame: Frame, diagnosis: Diagnosis) -> str:
        return diagnosis.format_message(self.dataset.root / frame.image.files[0], self.dataset.root / frame.right_image)

    def compute_label(self, frame: Frame) -> Label:
        left, right, rectification = self._read_pair(frame)
        is_sky = find_sky(left)  # before rectification, which may rotate the image
        left, right = rectification.rectify_image(left, 0), rectification.rectify_image(right, 1)
        if diagnosis := diagnose_rectified_pair(left, right):
            raise DataError(self._format_diagnosis(frame, diagnosis))
        disparity = compute_disparity(left, right, *rectification.valid_masks)
        depth = rectification.convert_to_depth(disparity.value)
        return Label(depth * ~is_sky, rectification.sample_left_pixels(disparity.log_variance))
