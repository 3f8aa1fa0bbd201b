"""From an image to the network's input: decoding, letterbox removal, camera selection and resizing."""

import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...common.errors import ConfigurationError
from ...common.geometry.calibration import Calibration
from ...common.geometry.cropping import crop_calibration
from ...common.geometry.images import (
    KB_SIZE,
    MAX_SIDE,
    MIN_SIDE,
    Box,
    Intrinsics,
    Size,
    check_focal,
    crop_and_resize,
    has_same_aspect_ratio,
    resize_intrinsics,
)
from ...common.geometry.undistortion import compute_pinhole_intrinsics, get_undistortion
from ...common.progress import log
from ...pipeline.calibration.kitti_benchmark import read_benchmark_intrinsics
from ..runs.input_geometry import InputGeometry, TrainingCamera, round_input_size, select_input_geometry
from ..sparse_depth.points import SparseDepthLike, convert_to_points, select_points_in_box
from .camera_checks import ImageSizeGuard
from .letterbox import find_content_box
from .maps import FocalSource
from .photo import ImageLike, Photo, open_photo

MAX_DETAIL_SIDE = 1536  # pixels. No published prior takes a larger input


class PreparedImage(NamedTuple):
    """A photo that is resized for the network.

    Attributes:
        photo: The decoded photo.
        geometry: The input geometry of its content box.
        focal_source: The source of its focal length.
        rgb: (3, H, W) in [0, 255], at the network's input size.
        detail_rgb: The same at `compute_detail_size`, for the prior. None if the model has no refinement.
        sparse_points: (N, 4) u, v, metres and standard deviation of the measurements in the content box, in pixels of
            the photo. None if there are none.
    """

    photo: Photo
    geometry: InputGeometry
    focal_source: FocalSource
    rgb: np.ndarray
    detail_rgb: np.ndarray | None
    sparse_points: np.ndarray | None = None

    def with_sparse_depth(self, sparse_depth: SparseDepthLike | None, name: object = "the image") -> PreparedImage:
        """Return a copy with the measurements `sparse_depth`. Errors name the photo's path, or else `name`.

        Raises:
            DataError: `sparse_depth` is invalid, or is a map of another size than the photo.
        """
        if sparse_depth is None:
            return self._replace(sparse_points=None)
        name = self.photo.path or name
        all_points = convert_to_points(sparse_depth, self.photo.rgb.shape[:2], name)
        points = select_points_in_box(all_points, self.photo.content_box)
        if len(all_points) and not len(points):
            log.warning(f"All {len(all_points):,} points of `sparse_depth` are outside {name}, so none is used.")
        return self._replace(sparse_points=points if len(points) else None)


def attach_sparse_depth(
    images: Iterable[PreparedImage], sparse_depth: Iterable[SparseDepthLike | None] | None
) -> Iterator[PreparedImage]:
    """Yield each of `images` with the corresponding item of `sparse_depth`, which is read after the image.

    Raises:
        ConfigurationError: `sparse_depth` does not have one item per image.
        DataError: An item is invalid.
    """
    if sparse_depth is None:
        yield from images
        return
    hint = "Pass one map, one array of points or None per image."
    if not isinstance(sparse_depth, Iterable) or getattr(sparse_depth, "ndim", None) == 2:
        raise ConfigurationError(f"`sparse_depth` has the measurements of a single image. {hint}")
    items, end, image_count = iter(sparse_depth), object(), 0
    for image_count, image in enumerate(images, 1):
        if (item := next(items, end)) is end:
            raise ConfigurationError(f"`sparse_depth` has no item for image {image_count - 1}. {hint}")
        yield image.with_sparse_depth(item, f"image {image_count - 1}")
    if isinstance(sparse_depth, Sized) and len(sparse_depth) != image_count:
        raise ConfigurationError(f"`sparse_depth` has {len(sparse_depth)} items for {image_count} images. {hint}")


def resize_photo(photo: Photo, geometry: InputGeometry, size: Size) -> np.ndarray:
    """Return the content box of `photo` as (3, *size), undistorted by `geometry`.

    Up to MAX_SIDE it is resized in float32, since an exported graph cannot reproduce OpenCV's uint8 rounding.
    """
    rgb = photo.rgb.astype(np.float32) if max(photo.rgb.shape) <= MAX_SIDE else photo.rgb
    rgb = crop_and_resize(rgb, photo.content_box, size)
    undistortion = get_undistortion(geometry.calibration, size)
    return undistortion.undistort_image(rgb) if undistortion else rgb


def compute_detail_size(image_size: Size, geometry: InputGeometry, requested_size: Size | None = None) -> Size:
    """Return the size of the image that supplies fine detail.

    Args:
        image_size: The photo's size. A prior gets this size, between the network's input size and MAX_DETAIL_SIDE.
        geometry: The photo's geometry for the first forward pass.
        requested_size: If set, the result has this many pixels, for the network's second forward pass.
    """
    if requested_size:
        area_ratio = max(math.prod(requested_size) / math.prod(geometry.size), 1)
        return round_input_size(np.array(geometry.size) * area_ratio**0.5)
    if math.prod(image_size) < math.prod(geometry.size):
        return geometry.size
    scale = min(MAX_DETAIL_SIDE / max(image_size), 1)
    return max(round(image_size[0] * scale), MIN_SIDE), max(round(image_size[1] * scale), MIN_SIDE)


def compute_detail_intrinsics(geometry: InputGeometry, size: Size) -> Intrinsics:
    """Return the pinhole intrinsics of `geometry` at `size`, without the network's clamp on the focal length."""
    assert geometry.calibration.size
    return resize_intrinsics(compute_pinhole_intrinsics(geometry.calibration), (0, 0, *geometry.calibration.size), size)


@dataclass
class ImagePreprocessor:
    """Prepares images for one model. Its methods are thread-safe.

    Attributes:
        training_cameras: The cameras that the run was trained on.
        calibration: The user's calibration for all images, if any.
        keep_bars: Whether to skip letterbox detection.
        needs_detail_image: Whether the model has a refinement, which takes a second image of higher resolution.
        second_pass_size: The requested size of the network's second forward pass, if any.
    """

    training_cameras: Sequence[TrainingCamera]
    calibration: Calibration | None
    keep_bars: bool
    needs_detail_image: bool
    second_pass_size: Size | None

    def prepare_image(
        self, image: ImageLike, focal: float | None = None, previous_box: Box | None = None
    ) -> PreparedImage:
        """Decode and resize `image` for `focal`, in its pixels. `previous_box` is the previous frame's content box."""
        photo = open_photo(image, partial(self._find_content_box, previous_box))
        geometry, focal_source = self.select_geometry(
            photo.rgb.shape[:2], focal, photo.exif_focal, photo.content_box, photo.path
        )
        rgb, detail_rgb = resize_photo(photo, geometry, geometry.size), None
        if self.needs_detail_image:
            detail_size = compute_detail_size(photo.content_box[2:], geometry, self.second_pass_size)
            detail_rgb = resize_photo(photo, geometry, detail_size)
        return PreparedImage(photo, geometry, focal_source, rgb, detail_rgb)

    def prepare_images(
        self,
        images: Iterable[ImageLike],
        focal: float | None,
        track_content_box: bool = False,
        content_box: Box | None = None,
    ) -> Iterator[PreparedImage]:
        """Yield `prepare_image` for each image.

        Args:
            images: The images.
            focal: The user's focal length in pixels.
            track_content_box: Whether the images are video frames, whose letterbox persists.
            content_box: The content box to assume before the first frame.

        Raises:
            ConfigurationError: The images differ in size, and the camera specifies no size.
        """
        size_guard = ImageSizeGuard(focal, self.calibration)
        for index, image in enumerate(images):
            prepared = self.prepare_image(image, focal, content_box)
            size_guard.check_size(prepared.photo.path or f"image {index}", prepared.photo.rgb.shape[:2])
            content_box = prepared.photo.content_box if track_content_box else None
            yield prepared

    def select_geometry(
        self,
        size: Size,
        focal: float | None,
        exif_focal: float | None = None,
        content_box: Box | None = None,
        path: Path | None = None,
    ) -> tuple[InputGeometry, FocalSource]:
        """Select the network's input geometry for an image.

        Args:
            size: The image's size.
            focal: The user's focal length in pixels.
            exif_focal: The focal length in pixels from EXIF.
            content_box: The region of the image inside any letterbox.
            path: The image's file, which locates its intrinsics in KITTI's benchmark.

        Returns:
            The geometry of the content box, and the source of its focal length.
        """
        content_box = content_box or (0, 0, *size)
        content_size = content_box[2:]
        check_focal(focal, content_size)
        calibration, focal_source = (None, "given") if focal else self._select_calibration(size, path)
        if not calibration:
            geometry = select_input_geometry(self.training_cameras, content_size, focal or exif_focal)
            return geometry, "EXIF" if exif_focal and not focal else focal_source
        if (
            calibration.size
            and not has_same_aspect_ratio(calibration.size, size)
            and has_same_aspect_ratio(calibration.size, content_size)
        ):
            calibration = calibration.scale_to_image(content_size)  # the letterbox was added after calibration
        else:
            calibration = crop_calibration(calibration.scale_to_image(size), content_box)
        return select_input_geometry(self.training_cameras, content_size, None, calibration), focal_source

    def _select_calibration(self, size: Size, path: Path | None) -> tuple[Calibration | None, FocalSource]:
        """Return the user's calibration, else the file's, else the run's for exactly `size`. Each overrides EXIF."""
        if self.calibration:
            return self.calibration, "given"
        if path and (intrinsics := read_benchmark_intrinsics(path)):
            return Calibration(intrinsics=intrinsics, size=KB_SIZE), "KITTI's intrinsics"
        return self._find_training_calibration(size), "training camera"

    def _find_training_calibration(self, size: Size) -> Calibration | None:
        calibrations = (camera.calibration for camera in self.training_cameras)
        return next((calibration for calibration in calibrations if calibration and calibration.size == size), None)

    def _find_content_box(self, previous_box: Box | None, rgb: np.ndarray) -> Box:
        """Images of the run's calibrated camera keep their letterbox, since the training images included it."""
        size = rgb.shape[0], rgb.shape[1]
        if self.keep_bars or self._find_training_calibration(size):
            return 0, 0, *size
        return find_content_box(rgb, previous_box)
