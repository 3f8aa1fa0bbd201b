"""Read and write video files frame by frame, with the orientation, aspect ratio, color and timing of a player."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np

from ...common.errors import DataError, format_count
from ...common.geometry.images import Size
from .files import translate_read_errors
from .images import MAX_PIXELS, apply_orientation, make_size_limit_error
from .tone_mapping import HDR_TRANSFERS, UNSPECIFIED, convert_to_srgb, needs_conversion

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv", ".3gp")
TIME_BASE = Fraction(1, 90_000)  # seconds; MPEG's clock, which divides the common frame durations
MIN_SEEK_SECONDS = 3.0  # a shorter gap is decoded, since a seek restarts at an earlier key frame
_SEEK_MARGINS = 0, 2, 20  # seconds before the target, since a seek in a stream without an index may land late
_TIME_TOLERANCE = 1e-4  # seconds
_BT601_MATRIX, _BT2020_MATRIX = 6, 9  # ITU-T H.273 matrix coefficients
# EXIF orientation by the signs of a display matrix's a, b, c and d.
_ORIENTATIONS = {(-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4, (0, 1, 1, 0): 5, (0, 1, -1, 0): 6}
_ORIENTATIONS |= {(0, -1, -1, 0): 7, (0, -1, 1, 0): 8}


class VideoFrame(NamedTuple):
    """A decoded frame and its timing."""

    rgb: np.ndarray  # (H, W, 3) uint8 sRGB, upright and with square pixels
    time: float  # seconds from the first frame
    duration: float  # seconds


class Video:
    """A video file that iterates over its frames.

    Args:
        path: The video file.

    Attributes:
        rate: The average frame rate in Hz.
        duration: The duration in seconds from the header, or 0 if it has none.
        size: The displayed (height, width).

    Raises:
        DataError: The file is unreadable, has no frames, or exceeds MAX_PIXELS.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._can_seek = path, False
        with self._open() as (container, stream):
            self.rate = float(stream.average_rate or stream.guessed_rate or 30)
            self.duration = _read_duration(container, stream)
            if (first_frame := next(container.decode(stream), None)) is None:
                raise ValueError("it has no frames")
            if first_frame.width * first_frame.height > MAX_PIXELS:
                raise make_size_limit_error(path, MAX_PIXELS)
            self._start_time = first_frame.time or 0
            self._unrotated_size = first_frame.height, round(first_frame.width * (stream.sample_aspect_ratio or 1))
            matrix = first_frame.side_data.get("DISPLAYMATRIX")
            signs = np.sign(np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]) if matrix else ()
            self._orientation = _ORIENTATIONS.get(tuple(signs), 1)
            self.size: Size = self._convert_frame(first_frame).shape[:2]

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        # A file object and an empty protocol whitelist prevent network access through a file name or a playlist.
        with (
            translate_read_errors(self.path, "a video", av.FFmpegError),
            self.path.open("rb") as file,
            av.open(_UnnamedFile(file), "r", container_options={"protocol_whitelist": "none"}) as container,
        ):
            if (stream := container.streams.best("video")) is None:
                raise ValueError("it has no video stream")
            yield container, stream

    def _convert_frame(self, frame: av.VideoFrame) -> np.ndarray:
        height, width = self._unrotated_size
        transfer, primaries = frame.color_trc, frame.color_primaries
        if transfer in HDR_TRANSFERS and frame.colorspace == UNSPECIFIED:
            frame.colorspace = _BT2020_MATRIX
        if needs_conversion(transfer, primaries):
            rgb = convert_to_srgb(frame.to_ndarray(format="rgb48le", height=height, width=width), transfer, primaries)
        else:
            rgb = frame.to_ndarray(format="rgb24", height=height, width=width)
        return np.ascontiguousarray(apply_orientation(rgb, self._orientation))

    def sample_frames(self, count: int) -> Iterator[np.ndarray]:
        """Yield up to `count` RGB frames: the first and, if the file is seekable, evenly spaced key frames."""
        with self._open() as (container, stream):
            yield self._convert_frame(next(container.decode(stream)))
            for index in range(1, count if self.duration else 0):
                with suppress(av.FFmpegError, StopIteration):  # __iter__ reports corruption
                    container.seek(
                        int((self._start_time + self.duration * index / count) / stream.time_base), stream=stream
                    )
                    yield self._convert_frame(next(container.decode(stream)))

    def read_frame_times(self) -> list[float]:
        """Return the time of every frame in seconds from the first. Most containers state them without decoding.

        Raises:
            DataError: The frames end before the duration in the header.
        """
        with self._open() as (container, stream):
            time_base, ticks = float(stream.time_base), []
            with suppress(av.InvalidDataError):  # detected by the duration check below
                for packet in container.demux(stream):
                    if packet.size and not packet.is_discard:
                        ticks.append(packet.pts)
            # AVI stores no presentation times, so FFmpeg's guess is wrong for reordered frames.
            self._can_seek = container.format.name != "avi" and None not in ticks and len(set(ticks)) == len(ticks)
        if not self._can_seek:
            return [time for _, time, _ in self._decode_frames()]
        times = [time for tick in sorted(ticks) if (time := tick * time_base - self._start_time) > -time_base / 2]
        self._require_complete(len(times), times[-1] + max(1 / self.rate, *np.diff(times[-2:]), 0))
        return times

    def read_frames(self, times: Sequence[float]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index in `times` and the RGB pixels of each of those frames that can be decoded.

        `times` is an ascending subset of `read_frame_times()`. Long gaps between them are skipped by seeking.
        """
        starts = np.flatnonzero(np.diff(times, prepend=-math.inf) > MIN_SEEK_SECONDS).tolist()
        for start, stop in pairwise([*starts, len(times)] if self._can_seek else [0, len(times)]):
            for frame, time in self._decode_from(times[start]):
                index = bisect_left(times, time - _TIME_TOLERANCE, start, stop)
                if index < stop and times[index] < time + _TIME_TOLERANCE:
                    yield index, self._convert_frame(frame)
                if time > times[stop - 1] - _TIME_TOLERANCE:
                    break

    def _decode_from(self, start_time: float) -> Iterator[tuple[av.VideoFrame, float]]:
        """Yield frames and their times, beginning at or before `start_time`."""
        for margin in _SEEK_MARGINS if self._can_seek and start_time > MIN_SEEK_SECONDS else ():
            with self._open() as (container, stream), suppress(av.InvalidDataError):
                container.seek(
                    round((self._start_time + max(start_time - margin, 0)) / stream.time_base), stream=stream
                )
                frames = ((frame, frame.time - self._start_time) for frame in container.decode(stream))
                if (first := next(frames, None)) and first[1] < start_time + _TIME_TOLERANCE:
                    yield first
                    yield from frames
                    return
        if not self._can_seek or start_time <= _SEEK_MARGINS[-1]:
            yield from ((frame, time) for frame, time, _ in self._decode_frames())

    def __iter__(self) -> Iterator[VideoFrame]:
        """Yield every frame, with strictly increasing times.

        Raises:
            DataError: Decoding ends before the duration in the header.
        """
        for frame, time, duration in self._decode_frames():
            yield VideoFrame(self._convert_frame(frame), time, duration)

    def _decode_frames(self) -> Iterator[tuple[av.VideoFrame, float, float]]:
        frame_count, time, end_time = 0, -math.inf, 0.0
        with self._open() as (container, stream), suppress(av.InvalidDataError):  # detected by the duration check below
            for frame in container.decode(stream):
                has_valid_time = frame.time is not None and frame.time - self._start_time > time
                time = frame.time - self._start_time if has_valid_time else end_time
                duration = float(frame.duration * stream.time_base) if frame.duration else 1 / self.rate
                frame_count, end_time = frame_count + 1, time + duration
                yield frame, time, duration
        self._require_complete(frame_count, end_time)

    def _require_complete(self, frame_count: int, end_time: float) -> None:
        if self._start_time + end_time < 0.98 * self.duration - 2 / self.rate:
            raise DataError(
                f"{self.path} ends after {format_count(frame_count)}, at {end_time:.2f} of its {self.duration:.2f} "
                "seconds, so it is truncated or corrupt. Copy it again."
            )


class _UnnamedFile:
    """Hides a file's name from FFmpeg, which rejects names that are not valid UTF-8."""

    def __init__(self, file: BinaryIO) -> None:
        self.read, self.write, self.seek, self.tell = file.read, file.write, file.seek, file.tell


def _read_duration(container: Any, stream: Any) -> float:
    """Return the duration in seconds of `stream` alone, since the audio may be longer, or 0 if it is unknown."""
    if container.format.name == "avi":  # FFmpeg derives its duration from the file size, which hides truncation
        return float(stream.frames * stream.time_base)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if match := re.fullmatch(r"([0-9]+):([0-9]+):([0-9]+\.[0-9]+)", stream.metadata.get("DURATION", "")):  # Matroska
        return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3])
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0


@contextmanager
def open_video_writer(file: BinaryIO, size: Size, rate: float) -> Iterator[Callable[[VideoFrame], None]]:
    """Open a browser-compatible MP4 writer.

    Args:
        file: A seekable binary output.
        size: The frames' (height, width).
        rate: The nominal frame rate in Hz.

    Yields:
        A function that encodes one frame.
    """
    # Browsers support H.264 only with even sides. VP9 allows any size.
    has_odd_side = size[0] % 2 or size[1] % 2
    codec, options = (
        ("libvpx-vp9", {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "7"})
        if has_odd_side
        else ("libx264", {"crf": "18", "preset": "veryfast", "bf": "0"})
    )
    with av.open(_UnnamedFile(file), "w", "mp4") as container:
        stream: Any = container.add_stream(codec, Fraction(rate).limit_denominator(1001), options)
        encoder = stream.codec_context
        (encoder.height, encoder.width), encoder.pix_fmt = size, "yuv420p"
        stream.time_base = encoder.time_base = TIME_BASE
        encoder.colorspace = _BT601_MATRIX  # the default of the conversion from RGB
        durations: dict[int, int] = {}

        def encode_and_mux(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = durations.pop(packet.pts)
                container.mux(packet)

        def write_frame(frame: VideoFrame) -> None:
            image = av.VideoFrame.from_ndarray(frame.rgb, "rgb24")
            image.pts, image.time_base = round(frame.time / TIME_BASE), TIME_BASE
            durations[image.pts] = round(frame.duration / TIME_BASE)
            encode_and_mux(image)

        yield write_frame
        encode_and_mux(None)
