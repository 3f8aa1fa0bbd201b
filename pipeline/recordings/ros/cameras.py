"""The camera of an image or depth topic: its calibration and its pose in its coordinate frame."""

from typing import NamedTuple

import numpy as np

from ....common.errors import DataError, summarize_exception
from ....common.geometry.calibration import Calibration
from .camera_info import CameraInfo, read_camera_infos
from .messages import get_frame_id
from .pairing import MessageTime
from .storage import BagReader
from .topics import IMAGE_MESSAGE_TYPES, get_base_topic, split_words
from .transforms import TransformTree

_RECTIFIED_WORDS = {"rect", "rectified", "undistorted"}


class Camera(NamedTuple):
    """The camera that a topic's pixels belong to.

    Attributes:
        topic: The image or depth topic.
        frame_id: The topic's coordinate frame, or "" if it is not stated.
        info: The matching CameraInfo, if any.
        calibration: The calibration from `info`, or None if that is missing or invalid.
        missing_reason: Why `calibration` is None.
        to_rectified: The (4, 4) transform from this camera's coordinates into the rectified camera's.
        from_frame: The (4, 4) transform from `frame_id` into this camera's coordinates.
    """

    topic: str
    frame_id: str
    info: CameraInfo | None
    calibration: Calibration | None
    missing_reason: str
    to_rectified: np.ndarray
    from_frame: np.ndarray


def build_translation(offset: np.ndarray) -> np.ndarray:
    """Return the (4, 4) transform that adds the (3,) `offset`."""
    matrix = np.eye(4)
    matrix[:3, 3] = offset
    return matrix


def _get_namespace(topic: str) -> str:
    # The RealSense SDK writes STREAM/image/data and STREAM/info/camera_info.
    return get_base_topic(topic).rpartition("/")[0].removesuffix("/info").removesuffix("/image") + "/"


def _count_common_prefix(first: str, second: str) -> int:
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


def _is_named_rectified(topic: str) -> bool:
    """Return whether image_proc's convention names `topic` as rectified. Its CameraInfo does not state this."""
    *namespaces, name = get_base_topic(topic).split("/")
    return bool(_RECTIFIED_WORDS & {*split_words(name), *map(str.lower, namespaces)})


def _is_info_of(info: CameraInfo, camera: Camera | None) -> bool:
    return bool(camera and camera.info and camera.info.key == info.key)


class CameraCatalog:
    """The CameraInfo topics of a bag."""

    def __init__(self, reader: BagReader, transforms: TransformTree) -> None:
        self._reader, self._transforms = reader, transforms
        self._histories = read_camera_infos(reader)
        self._infos = [history.first_info for history in self._histories.values()]
        self._image_frame_ids = {
            get_frame_id(reader.read_first_message(topic))
            for topic, message_type in reader.message_types.items()
            if message_type in IMAGE_MESSAGE_TYPES
        }

    def _find_info(self, topic: str, frame_id: str, image_camera: Camera | None) -> CameraInfo | None:
        """Return the CameraInfo of `topic`, or raise ValueError if different ones match equally well."""
        ranked_infos = []
        for info in self._infos:
            namespace = _get_namespace(info.topic)
            is_sibling = namespace == _get_namespace(topic)
            is_nested = is_sibling or (namespace != "/" and topic.startswith(namespace))
            if frame_id and info.frame_id:
                # The second camera of a stereo pair may state either frame of the pair.
                is_consistent = info.frame_id == frame_id or (is_sibling and info.stereo_offset.any())
            else:
                is_consistent = is_nested
            # A driver may misspell the frame, but a frame of other images identifies another camera.
            if is_consistent or (is_sibling and info.frame_id not in self._image_frame_ids):
                is_reference = image_camera and not info.stereo_offset.any()  # stereo depth is the first camera's
                is_image_info = _is_info_of(info, image_camera)
                prefix_length = _count_common_prefix(topic, info.topic)
                ranked_infos.append(((is_consistent, is_sibling, is_reference, prefix_length, is_image_info), info))
        if not ranked_infos:
            return None
        best_rank, best_info = max(ranked_infos, key=lambda entry: entry[0])
        for rank, info in ranked_infos:
            if rank == best_rank and not info.has_same_parameters(best_info):
                raise ValueError(f"{best_info.topic} and {info.topic} both match {topic}, and they differ")
        return best_info if best_info.is_calibrated else None

    def _has_own_frame(self, info: CameraInfo, frame_id: str) -> bool:
        """Return whether `frame_id` is located at the camera of `info`, so that its transform includes the baseline.

        CameraInfo specifies the first camera's frame for both cameras of a pair, but many drivers give each its own.
        """
        references = [other for other in self._infos if not other.stereo_offset.any() and other.is_rectified_with(info)]
        if references := [reference for reference in references if reference.frame_id]:
            return all(reference.frame_id != frame_id for reference in references)
        tolerance = 0.1 * np.linalg.norm(info.stereo_offset)
        origins = self._transforms.list_static_origins(frame_id)
        has_reference_frame = any(np.linalg.norm(origin - info.stereo_offset) < tolerance for origin in origins)
        return has_reference_frame or "right" in split_words(frame_id)

    def find_camera(self, topic: str, image_camera: Camera | None = None) -> Camera:
        """Return the camera of `topic`. For a depth topic, `image_camera` is the camera of the selected image."""
        frame_id, identity = get_frame_id(self._reader.read_first_message(topic)), np.eye(4)
        try:
            info = self._find_info(topic, frame_id, image_camera)
            missing_reason = f"it has no calibrated CameraInfo for {topic}"
        except ValueError as error:
            info, missing_reason = None, str(error)
        if info is None:
            return Camera(topic, frame_id, None, None, missing_reason, identity, identity)
        return self._build_camera(topic, frame_id or info.frame_id, info, image_camera)

    def update_camera(self, camera: Camera, time: MessageTime, image_camera: Camera | None = None) -> Camera:
        """Return `camera` with the CameraInfo in effect at `time`. `image_camera` is as for `find_camera`."""
        if camera.info is None or (info := self._histories[camera.info.key].find_info(time)) is camera.info:
            return camera
        return self._build_camera(camera.topic, camera.frame_id, info, image_camera)

    def _build_camera(self, topic: str, frame_id: str, info: CameraInfo, image_camera: Camera | None) -> Camera:
        is_rectified, offset, identity = _is_named_rectified(topic), info.stereo_offset, np.eye(4)
        if image_camera:
            is_borrowed = not topic.startswith(_get_namespace(info.topic))
            if "raw" not in split_words(topic.rpartition("/")[2]):
                is_rectified |= info.is_stereo or (
                    _is_info_of(info, image_camera) and _is_named_rectified(image_camera.topic)
                )
            if is_borrowed:  # depth without its own CameraInfo is at the origin of its frame
                offset = np.zeros(3)
        to_rectified = identity if is_rectified else info.rectification
        frame_to_rectified = info.rectification
        if info.stereo_offset.any() and not self._has_own_frame(info, frame_id):
            references = (
                other for other in self._infos if other.frame_id == frame_id and not other.stereo_offset.any()
            )
            frame_to_rectified = build_translation(offset) @ next((r.rectification for r in references), identity)
        try:
            calibration, missing_reason = info.decode_calibration(is_rectified), ""
        except (ValueError, DataError) as error:
            calibration, missing_reason = None, f"{info.topic} is invalid: {summarize_exception(error)}"
        return Camera(
            topic, frame_id, info, calibration, missing_reason, to_rectified, to_rectified.T @ frame_to_rectified
        )
