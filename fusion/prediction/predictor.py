"""Run a model on the photos and frames of `predict`, each with its own camera and sparse depth."""

from collections import deque
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Box
from .camera_checks import ImageSizeGuard
from .preprocessing import PreparedImage
from .result import Prediction
from .sources import Source
from .streams import InputOptions, StreamFrame, read_photo_sparse_depth

if TYPE_CHECKING:
    from ..sparse_depth.points import SparseDepth
    from .depth_model import DepthModel
    from .onnx_model import OnnxDepthModel

type Model = DepthModel | OnnxDepthModel


@dataclass
class SourcePredictor:
    """A model and the options for its inputs. Its methods are thread-safe.

    Attributes:
        model: The model, which is never modified.
        options: The user's camera and sparse depth.
    """

    model: Model
    options: InputOptions

    def bind_calibration(self, calibration: Calibration | None) -> Model:
        """Return a shallow copy of the model that uses `calibration` unless the user gave a camera."""
        model = copy(self.model)
        model.preprocessor = copy(model.preprocessor)
        model.calibration = self.model.calibration or calibration
        return model

    def prepare_photo(self, photo: Source) -> PreparedImage:
        """Decode and resize `photo`, and read its sparse depth."""
        image = self.bind_calibration(photo.calibration).preprocessor.prepare_image(photo.path, self.options.focal)
        return image.with_sparse_depth(read_photo_sparse_depth(photo, image.photo.rgb.shape[:2], self.options))

    def prepare_frame(self, frame: StreamFrame) -> PreparedImage:
        """Resize `frame`, and attach its sparse depth."""
        preprocessor = self.bind_calibration(frame.calibration).preprocessor
        return preprocessor.prepare_image(frame.image, self.options.focal).with_sparse_depth(frame.sparse_depth)

    def predict_frame(self, frame: StreamFrame) -> Prediction:
        """Predict `frame` independently of its neighbors."""
        return self.model.predict_batch([self.prepare_frame(frame)])[0]

    def predict_stream(
        self, frames: Iterable[StreamFrame], sample: Prediction, is_live: bool
    ) -> Iterator[tuple[StreamFrame, Prediction]]:
        """Predict consecutive frames. The temporal state is reset where their size or their directory changes.

        Args:
            frames: The frames.
            sample: The prediction for one of them, whose letterbox is assumed for those of its size.
            is_live: Whether a frame may be read only after the previous one is predicted.

        Yields:
            Each frame with its prediction.
        """
        size_guard = ImageSizeGuard(self.options.focal, self.options.calibration)
        for (size, _), segment in groupby(frames, lambda frame: frame.segment):
            size_guard.check_size("one frame", size)
            content_box = sample.content_box if size == sample.rgb.shape[:2] else None
            yield from self._predict_segment(segment, content_box, is_live)

    def _predict_segment(
        self, frames: Iterable[StreamFrame], content_box: Box | None, is_live: bool
    ) -> Iterator[tuple[StreamFrame, Prediction]]:
        model = self.bind_calibration(None)
        pending_frames: deque[StreamFrame] = deque()  # read by the model, and not yet predicted

        def iterate_images() -> Iterator[Path | np.ndarray]:
            for frame in frames:
                pending_frames.append(frame)
                model.calibration = self.model.calibration or frame.calibration
                yield frame.image

        def iterate_sparse_depth() -> Iterator[SparseDepth | None]:
            while True:  # the model reads each item directly after its image
                yield pending_frames[-1].sparse_depth

        sparse_depth = iterate_sparse_depth() if self.options.sparse_depth else None
        predictions = model.video(
            iterate_images(), self.options.focal, live=is_live, content_box=content_box, sparse_depth=sparse_depth
        )
        for prediction in predictions:
            yield pending_frames.popleft(), prediction
