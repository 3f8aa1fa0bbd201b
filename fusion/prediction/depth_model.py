"""`thirdeye.load` and `DepthModel`: run a trained model on images and videos."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import numpy as np
import torch
from torch import Tensor

from ...common.device import select_device
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Box, Size, check_size
from ...common.progress import log
from ...pipeline.cache import Batch
from ...pipeline.calibration.files import CameraLike, resolve_calibration
from ...specialists.core.base import CueMap
from ..runs.run import Run
from ..sparse_depth.points import SparseDepthLike
from .batching import group_into_batches, prefetch_batches
from .end_to_end import EndToEndNetwork
from .estimator import FrameTensors
from .photo import ImageLike
from .preprocessing import ImagePreprocessor, PreparedImage, attach_sparse_depth, compute_detail_intrinsics
from .result import Prediction
from .result_builder import PredictionBuilder
from .temporal import TemporalFilter


class DepthModel:
    """A trained run with its specialists, which predicts metric depth from single images.

    Create it with `thirdeye.load`. Calling it returns only depth. `predict`, `predict_all` and `video` return a
    `Prediction`, which also has the camera, uncertainty, points and cues.

    An image is a path, a PIL image, an (H, W, 3) array or a (3, H, W) tensor. Arrays and tensors are RGB, as uint8,
    uint16 or floats in [0, 1]. Grayscale and RGBA are accepted too.

    Args:
        run: The trained run.
        device: The device to run on.
        calibration: The camera of all images, or None to select one per image.
        prior: A depth model, such as "hf:MODEL", that supplies fine detail instead of the run's prior.
        keep_bars: Whether to treat a letterbox as part of the scene.
        size: The (height, width) of a second forward pass, which supplies fine detail.

    Attributes:
        run: The trained run.
        record: The run's stored settings, cues and training cameras.
        device: The device that the model runs on.

    Raises:
        ConfigurationError: `size` is combined with a prior.
        PluginError: A specialist or `prior` is untrusted or cannot be loaded.
        RunError: The run is missing or corrupt, or needs stereo pairs.
    """

    def __init__(
        self,
        run: Run,
        device: torch.device,
        calibration: Calibration | None = None,
        prior: str | None = None,
        keep_bars: bool = False,
        size: Size | None = None,
    ) -> None:
        self.run, self.record, self.device = run, run.read_record(), device
        if not self.record.finished:
            log.warning(f"{run.directory} has not finished training. Using its best checkpoint so far.")
        if not self.record.metric_sources:
            log.warning(f"{run.directory} was trained on no metric depth, so its depth is relative and not in metres.")
        self.end_to_end = EndToEndNetwork(run, device, prior, size)
        needs_detail_image = self.end_to_end.refinement is not None
        self.preprocessor = ImagePreprocessor(self.record.cameras, calibration, keep_bars, needs_detail_image, size)
        self.prediction_builder = PredictionBuilder(run, self.end_to_end, device)

    @property
    def calibration(self) -> Calibration | None:
        """The camera of all images, or None to select one per image. It can be assigned between calls."""
        return self.preprocessor.calibration

    @calibration.setter
    def calibration(self, calibration: Calibration | None) -> None:
        self.preprocessor.calibration = calibration

    @overload
    def __call__(self, images: ImageLike, focal: float | None = None) -> np.ndarray: ...

    @overload
    def __call__(self, images: Sequence[ImageLike], focal: float | None = None) -> list[np.ndarray]: ...

    def __call__(self, images: ImageLike | Sequence[ImageLike], focal: float | None = None) -> object:
        """Predict depth along the optical axis.

        Args:
            images: An image, a list of images, or an array or tensor with a leading batch axis.
            focal: The focal length in pixels of the images. It overrides `calibration` and EXIF.

        Returns:
            (H, W) float32 metres, a list of these for a list, or (B, H, W) for a batch. A letterbox is NaN.

        Raises:
            ConfigurationError: `focal` is invalid, or the images differ in size and the camera specifies no size.
            DataError: An image cannot be read, or does not match the calibration.
        """
        if isinstance(images, list | tuple):
            return [prediction.depth for prediction in self.predict_all(images, focal)]
        if isinstance(images, np.ndarray | Tensor) and images.ndim == 4 and len(images):
            return np.stack([prediction.depth for prediction in self.predict_all(images, focal)])
        return self.predict(images, focal).depth

    def predict(
        self, image: ImageLike, focal: float | None = None, *, sparse_depth: SparseDepthLike | None = None
    ) -> Prediction:
        """Predict one image.

        Args:
            image: A path, a PIL image, an (H, W, 3) array or a (3, H, W) tensor.
            focal: The focal length in pixels of `image`. It overrides `calibration` and EXIF.
            sparse_depth: Range measurements to fuse with the prediction: an (H, W) float map in which 0 or NaN is
                missing, (N, 3) points of u, v and depth, or a `SparseDepth`, which adds a standard deviation. Depth is
                in metres along the optical axis.

        Returns:
            The depth with its camera, uncertainty, points and cues.

        Raises:
            ConfigurationError: `focal` is invalid.
            DataError: `image` cannot be read or does not match the calibration, or `sparse_depth` is invalid.
        """
        return self.predict_batch([self.preprocessor.prepare_image(image, focal).with_sparse_depth(sparse_depth)])[0]

    def predict_all(
        self,
        images: Iterable[ImageLike],
        focal: float | None = None,
        *,
        sparse_depth: Iterable[SparseDepthLike | None] | None = None,
    ) -> Iterator[Prediction]:
        """Predict independent images in batches, decoding the next batch on a background thread.

        Args:
            images: The images, which are consumed lazily.
            focal: The focal length in pixels of the images. It overrides `calibration` and EXIF.
            sparse_depth: One item per image, each as for `predict`. None is an image without measurements.

        Yields:
            The prediction for each image, in order. It equals that of `predict` up to floating-point rounding.

        Raises:
            ConfigurationError: `focal` is invalid, or the images differ in size and the camera specifies no size.
                Or `sparse_depth` does not have one item per image.
            DataError: An image cannot be read or does not match the calibration, or its measurements are invalid.
        """
        prepared_images = attach_sparse_depth(self.preprocessor.prepare_images(images, focal), sparse_depth)
        for batch in prefetch_batches(group_into_batches(prepared_images, self.device)):
            yield from self.predict_batch(batch)

    @torch.inference_mode()
    def predict_batch(self, batch: Sequence[PreparedImage]) -> list[Prediction]:
        """Run one forward pass on preprocessed images. `predict_all` does the preprocessing and batching too.

        Args:
            batch: Results of `preprocessor.prepare_image` that have the same network input size.

        Returns:
            The prediction for each image.
        """
        inputs, priors = self._compute_inputs(batch)
        output = self.end_to_end.network(inputs)
        predictions = []
        for index, (image, prior) in enumerate(zip(batch, priors, strict=True)):
            frame_inputs = _slice_frame(inputs, index)
            tensors = FrameTensors(frame_inputs, prior, output.log_depth[[index]], output.log_error[index])
            predictions.append(self.prediction_builder.build_prediction(image, tensors))
        return predictions

    def video(
        self,
        frames: Iterable[ImageLike] | int,
        focal: float | None = None,
        temporal_filter: bool = True,
        live: bool = True,
        content_box: Box | None = None,
        *,
        sparse_depth: Iterable[SparseDepthLike | None] | None = None,
    ) -> Iterator[Prediction]:
        """Predict consecutive video frames, with less flicker than `predict_all`.

        A run that was trained on clips carries its working memory between frames. The memory and the temporal filter
        are reset at a scene cut.

        Args:
            frames: The frames, or the OpenCV index of a camera, whose latest frame is read for each prediction.
            focal: The focal length in pixels of the frames. It overrides `calibration` and EXIF.
            temporal_filter: Whether to blend each depth map with the motion-compensated previous one.
            live: If True, a frame is read only after the previous prediction is consumed. If False, frames are
                prefetched and the specialists run in batches. A camera is always live.
            content_box: The (top, left, height, width) inside a letterbox, if it is known before the first frame.
                It is ignored for a camera.
            sparse_depth: One item per frame, each as for `predict`. None is a frame without measurements.
                Measurements are fused after the temporal filter, and affect only their own frame.

        Yields:
            The prediction for each frame.

        Raises:
            ConfigurationError: `focal` is invalid, or the frames differ in size and the camera specifies no size.
                Or `sparse_depth` does not have one item per frame.
            DataError: A frame cannot be read or does not match the calibration, or its measurements are invalid.
            ResourceError: The camera cannot be opened, or stops delivering frames.
        """
        if isinstance(frames, int):
            from ...pipeline.media.webcam import Webcam  # imported lazily: it loads FFmpeg

            with Webcam(frames) as camera:
                yield from self.video(
                    (frame.rgb for frame in camera), focal, temporal_filter, sparse_depth=sparse_depth
                )
            return

        images = self.preprocessor.prepare_images(frames, focal, track_content_box=True, content_box=content_box)
        images = attach_sparse_depth(images, sparse_depth)
        batches = ([image] for image in images) if live else prefetch_batches(group_into_batches(images, self.device))
        tracker, memory, geometry = None, None, None
        for batch in batches:
            inputs, priors = self._compute_inputs(batch)
            for index, (image, prior) in enumerate(zip(batch, priors, strict=True)):
                if tracker is None or image.geometry != geometry:
                    geometry = image.geometry
                    tracker = TemporalFilter(geometry.network_intrinsics, geometry.size)
                is_same_shot = tracker.track_frame(image.rgb.transpose(1, 2, 0).round().astype(np.uint8))
                if not (is_same_shot and self.record.clips):
                    memory = None
                frame_inputs = _slice_frame(inputs, index)
                with torch.inference_mode():
                    output = self.end_to_end.network(frame_inputs, memory)
                memory = output.memory
                tensors = FrameTensors(frame_inputs, prior, output.log_depth, output.log_error[0])
                yield self.prediction_builder.build_prediction(image, tensors, tracker if temporal_filter else None)

    @torch.inference_mode()
    def _compute_inputs(self, batch: Sequence[PreparedImage]) -> tuple[Batch, list[Tensor | None]]:
        """Return the fusion network's inputs, and each image's prior at the size of its detail image."""

        def to_tensor(values: object) -> Tensor:
            return torch.as_tensor(np.array(values, np.float32), device=self.device)

        def compute_prior(image: PreparedImage) -> CueMap | None:
            if image.detail_rgb is None:
                return None
            intrinsics = compute_detail_intrinsics(image.geometry, image.detail_rgb.shape[1:])
            return self.end_to_end.compute_prior(to_tensor([image.detail_rgb]) / 255, to_tensor([intrinsics]))

        priors = list(map(compute_prior, batch))
        rgb = to_tensor([image.rgb for image in batch]) / 255
        intrinsics = to_tensor([image.geometry.network_intrinsics for image in batch])
        inputs = self.end_to_end.compute_inputs(rgb, intrinsics, [prior for prior in priors if prior])
        return inputs, [prior.value if prior else None for prior in priors]


def _slice_frame(batch: Batch, index: int) -> Batch:
    return {key: value[index : index + 1] for key, value in batch.items()}


def load(
    run: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    *,
    intrinsics: Sequence[float] | None = None,
    camera: CameraLike | None = None,
    prior: str | None = None,
    keep_bars: bool = False,
    size: Size | None = None,
) -> DepthModel:
    """Load a trained run and its specialists for prediction.

    Without `intrinsics` or `camera`, each image's focal length comes from the call's `focal`, else from EXIF, else
    from the training camera.

    Args:
        run: A run directory, or a pretrained model: "shipped" (the default) or "shipped-fast".
        device: "cpu", "cuda", "cuda:N", "mps" or a torch device. By default an NVIDIA GPU if there is one.
        intrinsics: fx, fy, cx, cy in pixels of the input images.
        camera: A `Calibration` or the path of a calibration file. It excludes `intrinsics`.
        prior: A depth model, such as "hf:MODEL", that supplies fine detail instead of the run's prior.
        keep_bars: Whether to treat a letterbox as part of the scene. By default it is cropped, and its depth is NaN.
        size: The (height, width) of a second forward pass, which supplies fine detail. Only its pixel count is used,
            at each image's aspect ratio. It excludes a prior.

    Returns:
        The model. Call it on an image to get (H, W) float32 metres.

    Raises:
        ConfigurationError: A parameter is invalid, or conflicts with another.
        DataError: The file `camera` is not a valid calibration.
        PluginError: A specialist or `prior` is untrusted or cannot be loaded.
        ResourceError: `device` or a backbone's download is unavailable.
        RunError: The run is missing or corrupt, or needs stereo pairs.
    """
    check_size(size)
    calibration = resolve_calibration(None, intrinsics, camera)
    return DepthModel(Run.from_name(run or "shipped"), select_device(device), calibration, prior, keep_bars, size)
