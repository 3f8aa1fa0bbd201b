"""Labels the frames of a video: reconstructs its clips, scales them, and densifies each frame's points."""

from collections import Counter
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....common.errors import CacheError, DataError, ThirdEyeError, format_count
from ....common.geometry.calibration import Calibration
from ....common.geometry.images import DEFAULT_FIELD_OF_VIEW, compute_field_of_view, make_centered_intrinsics
from ....common.hashing import compute_digest
from ....common.progress import log
from ....common.sampling import sample_evenly
from ...datasets.base import Frame, Source
from ...datasets.recording import Recording
from ...recordings.capture import TrackedVideo
from ...recordings.segments import compute_working_size
from ..base import Label, LabelContext, Labeller
from .clips import Clip, compute_keyframe_depth, divide_into_clips, group_listed_frames
from .densification import list_matchable_keyframes, select_neighbors
from .focal_length import estimate_focal_length
from .mapping import FocalMode, import_pycolmap
from .reconstruction import ClipReconstruction, Scale
from .scaling import ClipModel, create_scaler
from .working_camera import WorkingCamera

FOCAL_CLIP_COUNTS = 7, 19  # the clips that estimate an unknown focal length, at the first and second attempt
MIN_LABELLED_FRACTION = 0.1
STATIONARY, ROTATING, UNREGISTERED = "the camera stands still", "the camera only rotates", "not registered by SfM"
SHORT_PATH = "too little parallax"
_HINTS = {
    SHORT_PATH: "In 4 s, the camera must move about a fifth of its distance from the scene.",
    STATIONARY: "Depth needs parallax: move the camera through the scene while recording.",
    ROTATING: "Depth needs parallax: move the camera sideways or forwards while recording.",
    UNREGISTERED: "SfM needs consecutive, sharp frames of a static scene with texture, from a moving camera.",
}


class _Keyframe(NamedTuple):
    """The location of a frame's geometry. The frame's source lists the images of `keyframes`."""

    key: str
    model_index: int
    keyframes: tuple[int, ...]  # the frame's own, then its neighbors
    scale: Scale


class SfmLabeller(Labeller):
    """Computes depth from the motion of one camera."""

    name = "sfm"
    revision = "1"
    _keyframes: dict[str, _Keyframe]  # by image path

    def prepare(self, frames: list[Frame], context: LabelContext) -> list[Frame]:
        import_pycolmap()
        if isinstance(dataset := self.dataset, Recording):
            targets = dataset.restore_gap_frames(frames)
            return dataset.assign_splits(self._label_frames(targets, dataset.get_tracked_video(), context))
        # A benchmark's test frames are scattered, and are scored against its sensor.
        frames_by_id = {frame.id: frame for frame in frames if frame.split == "test" and frame.ground_truths}
        targets = [frame for frame in frames if frame.id not in frames_by_id]
        frames_by_id |= {
            frame.id: frame for frame in self._label_frames(targets, group_listed_frames(targets), context)
        }
        return [frames_by_id[frame.id] for frame in frames if frame.id in frames_by_id]

    def _label_frames(self, frames: list[Frame], video: TrackedVideo, context: LabelContext) -> list[Frame]:
        """Return those of `frames`, which are images of `video`, that get a label. The others are counted."""
        scaler = create_scaler(self.dataset, video, context)
        self.metric, self._keyframes = scaler.metric, {}
        calibrations, uncalibrated = self._read_calibrations(frames)
        clips = list(divide_into_clips(self.dataset.root, video, calibrations))
        if calibration := self._estimate_calibration(clips, uncalibrated, context):
            changed = {image: calibration for image in uncalibrated if calibrations[image].size == calibration.size}
            source = Source(settings=calibration.model_dump_json())
            frames = [replace(frame, calibration=source) if _get_image(frame) in changed else frame for frame in frames]
            clips = list(divide_into_clips(self.dataset.root, video, calibrations | changed))

        reconstructions = self._reconstruct_clips(clips, context, "assumed" if uncalibrated else "known")
        if len(reconstructions) < len(clips):  # a dry run counts every frame
            return [self.add_source(frame, Source()) for frame in frames]
        models = [
            ClipModel(clip, key, index, model)
            for clip, key, reconstruction in reconstructions
            for index, model in enumerate(reconstruction.sub_models)
            if model.has_parallax()
        ]
        if models and uncalibrated and not calibration:
            _report_unknown_focal(self.dataset.options.root, is_required=scaler.depends_on_focal(models))
        sources, reasons = self._register_frames(models, scaler.compute_scales(models, context) if models else [])
        unreadable = {_get_image(frame) for frame in frames} - calibrations.keys()
        for clip, _, reconstruction in reconstructions:
            unreadable |= {clip.frames[index].image for index in reconstruction.unreadable_indices}
            reasons |= _explain_missing_frames(clip, reconstruction, reasons)
        sources |= dict.fromkeys(unreadable, Source())  # kept, so that `extract` names them or applies `skip_bad`
        self._exclude_frames([frame for frame in frames if _get_image(frame) not in sources], reasons, len(frames))
        log.info(
            f"SfM registered {len(self._keyframes):,} of {format_count(len(frames))} in "
            f"{format_count(len(models), 'sub-model')}, with {scaler.description}."
        )
        return [self.add_source(frame, sources[image]) for frame in frames if (image := _get_image(frame)) in sources]

    def _read_calibration(self, frame: Frame) -> tuple[Calibration, bool]:
        """Return the camera of `frame`, and whether it is known rather than assumed."""
        geometry = self.dataset.read_geometry(frame)
        calibration = geometry.calibration or Calibration(intrinsics=geometry.intrinsics, size=geometry.size)
        return calibration, geometry.calibrated

    def _read_calibrations(self, frames: Sequence[Frame]) -> tuple[dict[str, Calibration], set[str]]:
        """Return the camera of each readable image of `frames`, and the images whose camera is assumed."""
        calibrations, uncalibrated = {}, set()
        for frame in frames:
            with suppress(ThirdEyeError):  # `extract` names the frames that cannot be read
                calibrations[_get_image(frame)], is_known = self._read_calibration(frame)
                if not is_known:
                    uncalibrated.add(_get_image(frame))
        return calibrations, uncalibrated

    def _reconstruct_clips(
        self, clips: Sequence[Clip], context: LabelContext, focal_mode: FocalMode
    ) -> list[tuple[Clip, str, ClipReconstruction]]:
        """Return each of `clips` with its key and reconstruction. A dry run omits those that are not stored."""
        digests = context.compute_source_digests(
            [Source(tuple(frame.image for frame in clip.frames)) for clip in clips]
        )
        keys = [
            compute_digest(self.fingerprint, digest, clip.target_indices, clip.calibration.model_dump(), focal_mode)
            for clip, digest in zip(clips, digests, strict=True)
        ]
        tasks = {key: partial(clip.reconstruct, focal_mode) for clip, key in zip(clips, keys, strict=True)}
        contents = context.compute_artifacts(tasks)
        return [
            (clip, key, ClipReconstruction.from_bytes(contents[key]))
            for clip, key in zip(clips, keys, strict=True)
            if key in contents
        ]

    def _estimate_calibration(
        self, clips: Sequence[Clip], uncalibrated: set[str], context: LabelContext
    ) -> Calibration | None:
        """Return the camera of the `uncalibrated` images of the most common size, or None if no clip determines it."""
        clips = [clip for clip in clips if clip.frames[clip.target_indices[0]].image in uncalibrated]
        if not clips:
            return None
        ((size, _),) = Counter(clip.calibration.size for clip in clips).most_common(1)
        assert size
        clips, working_size = [clip for clip in clips if clip.calibration.size == size], compute_working_size(size)
        for clip_count in FOCAL_CLIP_COUNTS:
            reconstructions = self._reconstruct_clips(sample_evenly(clips, clip_count), context, "free")
            models = [model for _, _, reconstruction in reconstructions for model in reconstruction.sub_models]
            if working_focal := estimate_focal_length(models, working_size):
                focal = round(working_focal * max(size) / max(working_size), 1)
                field_of_view = compute_field_of_view(max(size), focal)
                log.info(f"SfM estimated a focal length of {focal:g} pixels, a field of view of {field_of_view:.0f}°.")
                return Calibration(intrinsics=make_centered_intrinsics(size, focal), size=size)
        return None

    def _register_frames(
        self, models: Sequence[ClipModel], scales: Sequence[Scale | str]
    ) -> tuple[dict[str, Source], dict[str, str]]:
        """Fill `_keyframes`. Return each labelled image's source, and why the images of unscaled models have none."""
        sources, reasons = {}, {}
        for (clip, key, model_index, model), scale in zip(models, scales, strict=True):
            for keyframe in list_matchable_keyframes(model):
                if (index := model.frame_indices[keyframe]) not in clip.target_indices:
                    continue
                image = clip.frames[index].image
                if isinstance(scale, str):
                    reasons[image] = scale
                    continue
                images = clip.get_images(model, [keyframe, *select_neighbors(model, keyframe)])
                rounded_scale = Scale(float(f"{scale.factor:.5g}"), round(scale.deviation, 3))  # it is hashed
                self._keyframes[image] = _Keyframe(key, model_index, tuple(images), rounded_scale)
                sources[image] = Source(tuple(images.values()), compute_digest(self._keyframes[image]))
        return sources, reasons

    def _exclude_frames(self, unlabelled: Sequence[Frame], reasons: dict[str, str], frame_count: int) -> None:
        """Count the `unlabelled` frames by `reasons`. Raise DataError if they are almost all of `frame_count`."""
        dataset = self.dataset
        reason_counts = Counter(reasons.get(_get_image(frame), UNREGISTERED) for frame in unlabelled).most_common()
        if len(unlabelled) > (1 - MIN_LABELLED_FRACTION) * frame_count:
            details = "; ".join(f"{count:,}: {reason}" for reason, count in reason_counts)
            raise DataError(
                f"SfM labels {len(self._keyframes)} of the {format_count(frame_count)} of {dataset.options.root} "
                f"({details}). {_HINTS.get(reason_counts[0][0], _HINTS[UNREGISTERED])}"
            )
        dataset.unselected_ids |= {frame.id for frame in unlabelled}
        if dataset.counts:
            for reason, count in reason_counts:
                dataset.counts.exclude(reason, count)

    def compute_label(self, frame: Frame) -> Label:
        if not (entry := self._keyframes.get(_get_image(frame))):
            self.dataset.read_image(frame)  # raises the error that `prepare` suppressed
            raise DataError(f"{self.dataset.root / _get_image(frame)} could not be read during SfM. Replace the file.")
        if (content := self.artifacts.read(entry.key)) is None:
            raise CacheError(f"The reconstruction {entry.key} of {frame.id} is missing. Run the same command again.")
        model = ClipReconstruction.from_bytes(content).sub_models[entry.model_index]
        images = dict(zip(entry.keyframes, frame.ground_truths[self.name].files, strict=True))
        camera = WorkingCamera(self._read_calibration(frame)[0])
        depth, variance = map(camera.distort_map, compute_keyframe_depth(model, images, self.dataset.root, camera))
        # The error of the whole path overstates that of its length.
        return Label(entry.scale.factor * depth, np.log(variance + (entry.scale.deviation / 2) ** 2 + 1e-12))


def _report_unknown_focal(root: Path | None, is_required: bool) -> None:
    """Warn that the focal length of the recording `root` is assumed, or raise DataError if it `is_required`."""
    cause, hint = (
        f"SfM cannot estimate the focal length of {root}, since the camera never turns",
        "Set `camera` or `intrinsics`",
    )
    if is_required:
        raise DataError(f"{cause}, and the metric scale depends on it. {hint}, or record some turns.")
    log.warning(f"{cause}. A field of view of {DEFAULT_FIELD_OF_VIEW}° is assumed. {hint} to give the true one.")


def _get_image(frame: Frame) -> str:
    return frame.image.files[0]


def _explain_missing_frames(
    clip: Clip, reconstruction: ClipReconstruction, explained: Container[str]
) -> dict[str, str]:
    """Return why targets of `clip` may be missing from `reconstruction`, by image path, except those `explained`."""
    short_models = [model for model in reconstruction.sub_models if not model.has_parallax()]
    reasons = {index: SHORT_PATH for model in short_models for index in model.frame_indices.tolist()}
    reasons |= dict.fromkeys(reconstruction.rotating_indices, ROTATING)
    reasons |= dict.fromkeys(reconstruction.stationary_indices, STATIONARY)
    images = {index: clip.frames[index].image for index in clip.target_indices if index in reasons}
    return {image: reasons[index] for index, image in images.items() if image not in explained}
