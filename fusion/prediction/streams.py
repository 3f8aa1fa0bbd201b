"""The frames of a video, a camera, a bag or a sequence of photos, behind one interface."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...common.errors import DataError, format_count
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Size
from ...common.sampling import sample_evenly
from ...pipeline.media.video import Video, VideoFrame
from ...pipeline.media.webcam import Webcam
from ...pipeline.reading_rules import DatasetOptions
from ...pipeline.recordings.ros.messages import NANOSECONDS_PER_SECOND
from ...pipeline.recordings.ros.pairing import MessageTime, compute_median_period, select_clock
from ...pipeline.recordings.ros.storage import BagReader, open_bag
from ..sparse_depth.points import SparseDepth
from .photo import open_photo
from .sources import Source
from .sparse_depth_files import SparseDepthOptions, rename_depth_parameters

if TYPE_CHECKING:
    from ...pipeline.recordings.bag_stream import BagFrame
    from ...pipeline.recordings.ros.cameras import Camera

DEFAULT_RATE = 30.0  # Hz, for frames whose times are unknown
MIN_FRAME_SECONDS = 1e-3  # a shorter interval means that the clock stalled or was reset


@dataclass(frozen=True)
class InputOptions:
    """The user's options for reading the sources.

    Attributes:
        focal: The focal length in pixels.
        calibration: The camera, which overrides that of a recording.
        seconds: The duration of a camera recording, or None to record until Ctrl-C.
        image_topic: The image topic of each bag.
        max_offset: The maximum seconds between an image and its sparse depth.
        sparse_depth: The range measurements.
    """

    focal: float | None = None
    calibration: Calibration | None = None
    seconds: float | None = None
    image_topic: str | None = None
    max_offset: float | None = None
    sparse_depth: SparseDepthOptions | None = None


class StreamFrame(NamedTuple):
    """One frame of a stream.

    Attributes:
        video_frame: The image, and its timing in the output videos.
        time: Its stamp and record time in an output bag.
        calibration: Its camera, if the source states it.
        sparse_depth: Its range measurements, if any.
        camera: Its coordinate frame and CameraInfo, if it is from a bag.
        path: Its file, if it is a photo.
    """

    video_frame: VideoFrame
    time: MessageTime
    calibration: Calibration | None = None
    sparse_depth: SparseDepth | None = None
    camera: Camera | None = None
    path: Path | None = None

    @property
    def image(self) -> Path | np.ndarray:
        """The model's input. A photo's path supplies its EXIF focal length, or its intrinsics in KITTI's benchmark."""
        return self.path or self.video_frame.rgb

    @property
    def segment(self) -> tuple[Size, Path | None]:
        """The size and the directory. Where they change, consecutive frames are unrelated."""
        return self.video_frame.rgb.shape[:2], self.path and self.path.parent


class FrameStream:
    """The base class of streams. Iteration yields each readable frame, in constant memory.

    Attributes:
        source: The source, with the selected image topic of a bag.
        rate: The nominal frame rate in Hz.
        frame_count: The expected number of frames, or 0 if it is unknown.
        failures: The cause for each frame that iteration has skipped, by index.
    """

    rate: float
    frame_count: int

    def __init__(self, source: Source, options: InputOptions) -> None:
        self.source, self._options = source, options
        self.failures: dict[int, str] = {}

    def sample_frames(self, count: int) -> Iterator[StreamFrame]:
        """Yield at least one and at most `count` frames, which are evenly spaced if possible."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[StreamFrame]:
        raise NotImplementedError


class VideoStream(FrameStream):
    """A video file or a live camera. Stamps count from 0 for a file, and are the system's time for a camera."""

    def __init__(self, source: Source, options: InputOptions, video: Video | Webcam) -> None:
        super().__init__(source, options)
        self._video, self.rate = video, video.rate
        self.frame_count = round(video.duration * video.rate) if source.kind == "video" else 0

    def sample_frames(self, count: int) -> Iterator[StreamFrame]:
        # Seeking loses the frame number, which the sparse depth needs.
        for rgb in self._video.sample_frames(1 if self.source.sparse_maps else count):
            yield self._build_frame(0, VideoFrame(rgb, 0, 0), 0)

    def __iter__(self) -> Iterator[StreamFrame]:
        start_stamp, frame_count = 0, 0
        for frame_count, frame in enumerate(self._video, 1):
            if frame_count == 1 and self.source.kind == "camera":
                start_stamp = time.time_ns()
            yield self._build_frame(frame_count - 1, frame, start_stamp)
        if frame_count < len(self.source.sparse_maps):
            raise self._make_count_error(format_count(frame_count))

    def _build_frame(self, index: int, frame: VideoFrame, start_stamp: int) -> StreamFrame:
        stamp, sparse_depth = start_stamp + round(frame.time * NANOSECONDS_PER_SECOND), None
        if options := self._options.sparse_depth:
            if index == len(self.source.sparse_maps):
                raise self._make_count_error("more frames")
            depth = self.source.sparse_maps[index].read_for_image(self.source.path, frame.rgb.shape[:2])
            sparse_depth = options.add_std(depth, depth)
        return StreamFrame(frame, MessageTime(stamp, stamp), sparse_depth=sparse_depth)

    def _make_count_error(self, frame_count: str) -> DataError:
        maps = self.source.sparse_maps
        return DataError(
            f"{maps[0].path.parent} has {format_count(len(maps), 'depth map')}, but {self.source.path} has "
            f"{frame_count}. Provide one map per frame."
        )


class IndexedStream(FrameStream):
    """The base class of streams whose frames can be read in any order, and whose times are known in advance."""

    def _set_times(self, times: Sequence[MessageTime]) -> None:
        """Derive the rate, and times for the output videos that increase strictly."""
        self.frame_count, self.rate = len(times), 1 / (compute_median_period(times) or 1 / DEFAULT_RATE)
        self.rate = min(self.rate, 1 / MIN_FRAME_SECONDS)
        intervals = np.diff(select_clock(times)[0]) / NANOSECONDS_PER_SECOND
        self._durations = np.append(np.where(intervals < MIN_FRAME_SECONDS, 1 / self.rate, intervals), 1 / self.rate)
        self._start_times = np.cumsum(self._durations) - self._durations

    def _build_video_frame(self, index: int, rgb: np.ndarray) -> VideoFrame:
        return VideoFrame(rgb, float(self._start_times[index]), float(self._durations[index]))

    def _read_frame(self, index: int) -> StreamFrame | None:
        """Return the frame at `index`, or add it to `failures` and return None."""
        raise NotImplementedError

    def sample_frames(self, count: int) -> Iterator[StreamFrame]:
        indices = sample_evenly(range(self.frame_count), count)
        yield from list(filter(None, map(self._read_frame, indices))) or [next(iter(self))]


class SequenceStream(IndexedStream):
    """Photos in order. Their stamps are the recording's timestamps, or else DEFAULT_RATE apart."""

    def __init__(self, source: Source, options: InputOptions) -> None:
        super().__init__(source, options)
        seconds = source.timestamps or [index / DEFAULT_RATE for index in range(len(source.photos))]
        stamps = [1000 * round(1e6 * value) for value in seconds]  # a float resolves microseconds since 1970
        self._times = [MessageTime(stamp, stamp) for stamp in stamps]
        self._set_times(self._times)

    def _read_frame(self, index: int) -> StreamFrame | None:
        photo = self.source.photos[index]
        try:
            rgb = open_photo(photo.path).rgb
        except DataError as error:
            self.failures[index] = str(error).rstrip(".")
            return None
        sparse_depth = read_photo_sparse_depth(photo, rgb.shape[:2], self._options)
        video_frame = self._build_video_frame(index, rgb)
        return StreamFrame(video_frame, self._times[index], photo.calibration, sparse_depth, path=photo.path)

    def __iter__(self) -> Iterator[StreamFrame]:
        yield from filter(None, map(self._read_frame, range(self.frame_count)))
        if 2 * len(self.failures) > self.frame_count:
            raise DataError(f"Most images of {self.source.path} are unreadable. {next(iter(self.failures.values()))}.")


class BagFrameStream(IndexedStream):
    """The image topic of a bag, with the measurements of its sparse depth topic."""

    def __init__(self, source: Source, options: InputOptions, reader: BagReader) -> None:
        from ...pipeline.recordings.bag_stream import BagStream  # imported lazily: it loads SciPy

        sparse_depth = options.sparse_depth
        bag_options = DatasetOptions(
            image_topic=options.image_topic,
            max_offset=options.max_offset,
            depth_topic=sparse_depth.source if sparse_depth else None,
            depth_scale=sparse_depth.scale if sparse_depth else None,
        )
        self._bag = BagStream(reader, bag_options, options.calibration, options.focal)
        super().__init__(source._replace(image_topic=self._bag.camera.topic), options)
        self.failures = self._bag.failures
        self._set_times(self._bag.times)

    def _convert_frame(self, frame: BagFrame) -> StreamFrame:
        options, points = self._options.sparse_depth, frame.points
        sparse_depth = options.add_std(points, points[:, 2]) if options and points is not None else None
        video_frame, camera = self._build_video_frame(frame.index, frame.rgb), self._bag.camera.find_camera(frame.time)
        return StreamFrame(video_frame, frame.time, frame.calibration, sparse_depth, camera)

    def _read_frame(self, index: int) -> StreamFrame | None:
        frame = self._bag.read_frame(index)
        return frame and self._convert_frame(frame)

    def __iter__(self) -> Iterator[StreamFrame]:
        return map(self._convert_frame, self._bag.iterate_frames())


def read_photo_sparse_depth(photo: Source, size: Size, options: InputOptions) -> SparseDepth | None:
    """Return the measurements of `photo`, whose upright size is `size`, with the standard deviation in `options`."""
    if not (options.sparse_depth and photo.sparse_maps):
        return None
    depth = photo.sparse_maps[0].read_for_photo(photo.path, size)
    return options.sparse_depth.add_std(depth, depth)


@contextmanager
def open_stream(source: Source, options: InputOptions) -> Iterator[FrameStream]:
    """Open `source`, which is not a photo, with `options`."""
    with ExitStack() as stack:
        if source.kind == "sequence":
            yield SequenceStream(source, options)
        elif source.kind == "bag":
            stack.enter_context(rename_depth_parameters())
            temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            reader = stack.enter_context(open_bag(list(source.bag_files), temporary_directory))
            yield BagFrameStream(source, options, reader)
        elif source.kind == "camera":
            yield VideoStream(source, options, stack.enter_context(Webcam(int(str(source.path)), options.seconds)))
        else:
            yield VideoStream(source, options, Video(source.path))
