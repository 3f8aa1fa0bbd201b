"""The public interface of a user's own dataset. `plugin.py` adapts it to extraction."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Size
from ..media.images import read_image
from .base import Split


@dataclass(frozen=True)
class Sample:
    """One frame of a `CustomDataset`. Its files are hashed, so that a changed frame is extracted again.

    Attributes:
        image: The file that holds the image: a path under the dataset's root, or one relative to it.
        depth: Likewise the file that holds the ground truth, or None for a frame without any.
        split: "train", "val" or "test". About a tenth of the frames with None validate, and the others train.
        camera: (fx, fy, cx, cy) in pixels of the image, or a `Calibration`. With None, a focal length is assumed.
        id: A unique, stable name. Defaults to the path of `image` relative to the root, without its suffix.
        scene: The location that the frame shows. A scene's frames without a `split` all train or all validate.
        sequence: The name of the video that the frame belongs to, for training on clips.
        position: The frame's index in `sequence`, which requires it.
    """

    image: Path | str
    depth: Path | str | None = None
    split: Split | None = None
    camera: tuple[float, float, float, float] | Calibration | None = None
    id: str = ""
    scene: str = ""
    sequence: str = ""
    position: int | None = None


class CustomDataset:
    """The base class of a user's dataset, which `extract` takes as "package.module:Class".

    A subclass implements `list_samples` and `read_depth`. Each worker constructs its own instance. The samples that
    the `read_` methods receive have absolute paths and an `id`.

    Args:
        root: The dataset's directory.

    Attributes:
        root: The dataset's directory, as an absolute path.
        max_depth: Ground truth at or beyond this many metres is excluded from training and scoring.
        metric: False if each frame's depth has its own unknown scale.
        sparse: Whether the ground truth consists of scattered points, as from a lidar.
        size: The default (height, width) of the cache, or None to derive it from the images.
        depth_size: The (height, width) of every depth map, if it is not that of its image. Both cover the same view.
    """

    max_depth: float | None = None
    metric: bool = True
    sparse: bool = False
    size: Size | None = None
    depth_size: Size | None = None

    def __init__(self, root: Path) -> None:
        self.root = root

    def list_samples(self) -> Iterable[Sample]:
        """Yield every frame, in a deterministic order, without decoding it."""
        raise NotImplementedError("a subclass must define list_samples")

    def read_image(self, sample: Sample) -> np.ndarray:
        """Return the image of `sample`, (H, W, 3) uint8 RGB. By default, its file is decoded as an image."""
        return read_image(Path(sample.image))

    def read_depth(self, sample: Sample) -> np.ndarray:
        """Return the ground truth of `sample`, (H, W) float metres along the optical axis. 0 or NaN is invalid."""
        raise NotImplementedError("a subclass must define read_depth")
