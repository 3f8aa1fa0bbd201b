"""The layout-independent result of reading a recording."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Size
from ...common.geometry.stereo_rig import StereoRig
from ..datasets.base import DepthUnit, Split
from ..datasets.frame_counts import FrameCounts

BAG_SUFFIXES = (".bag", ".db3", ".mcap")
IMAGE_DIRECTORIES = ("rgb", "color", "colour", "image", "images")
MAX_FRAMES = 200  # default of `max_frames`; more frames of one recording add time and little accuracy


class Capture(NamedTuple):
    """One image with its depth. Paths are relative to the recording's root."""

    image: str
    depth: str | None = None
    calibration: Calibration | None = None
    sequence: str = ""
    split: Split | None = None  # set if the recording's own directories or lists state it
    points: tuple[tuple[int, int, float], ...] = ()  # sparse depth as (row, column, depth), if `depth` is None
    points_size: Size | None = None  # the size of the map that `points` index
    right_image: str = ""  # the second camera's image
    rig: StereoRig | None = None  # set if the recording calibrates both cameras

    @property
    def frame_id(self) -> str:
        """The image path without its suffix."""
        return self.image.rpartition(".")[0]


class TrackedFrame(NamedTuple):
    """One image of a video."""

    image: str  # relative to the recording's root
    frame_index: int  # among all of the recording's images
    timestamp: float | None = None  # seconds


class TrackedVideo(NamedTuple):
    """The tracked frames of a recording."""

    segments: list[list[TrackedFrame]]  # each is contiguous in time
    frame_count: int  # of all the recording's images

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> TrackedVideo:
        """Return the video whose JSON form, in which tuples are lists, is `stored`."""
        return cls([[TrackedFrame(*frame) for frame in segment] for segment in stored[0]], stored[1])


class Captures(NamedTuple):
    """The paired frames of a recording, and its metadata."""

    layout: str  # a description of the detected layout, for the user
    root: Path
    frames: list[Capture]  # in temporal order
    depth_scale: float | None = None  # the layout's default number of integer depth units per metre
    metric: bool = True
    sparse: bool = False
    counts: FrameCounts | None = None  # None if every listed image is in `frames`
    depth_unit: DepthUnit | None = None  # set if the recording's metadata or encoding states the unit
    depth_count: int | None = None  # depth maps in the source, if that may differ from `counts.listed`
    unpaired_images: tuple[str, ...] = ()  # paths of the listed images that are not in `frames`
    has_timestamps: bool = True  # whether `max_offset` applies
    load_geometry: Callable[[Capture], Capture] | None = None  # adds calibration and points, which are costly
    timestamps: dict[str, float] | None = None  # seconds, by image path in temporal order, if a list states them
    video: TrackedVideo | None = None  # set by a reader that selects and unpacks frames for structure from motion
