"""Read a live camera, dropping all but the latest frame when the consumer is slower than the camera."""

import threading
import time
from collections.abc import Iterator
from itertools import islice
from typing import Self

import cv2
import numpy as np

from ...common.errors import ResourceError
from .video import VideoFrame

FRAME_TIMEOUT_SECONDS = 15.0
WARMUP_FRAME_COUNT = 10  # frames discarded while auto-exposure converges


class CameraDisconnectedError(ResourceError):
    """The camera stopped delivering frames."""


class Webcam:
    """A context manager that iterates over live frames. A thread drains the driver's queue, so no frame is stale.

    Args:
        device_index: OpenCV's index of the camera.
        seconds: The capture duration. None means unlimited.
    """

    def __init__(self, device_index: int, seconds: float | None = None) -> None:
        self.device_index = device_index
        self.duration = seconds or 0
        self._condition = threading.Condition()
        self._latest_frame: tuple[np.ndarray, float] | None = None  # BGR pixels and arrival time
        self._running = True

    def __enter__(self) -> Self:
        self._capture = cv2.VideoCapture(self.device_index)
        if not self._capture.isOpened():
            raise ResourceError(
                f"Cannot open camera {self.device_index}. Check that it is connected, that no other program is using "
                "it, and that you have permission to access it. Camera indices start at 0."
            )
        reported_rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = reported_rate if 1 <= reported_rate <= 1000 else 30.0
        self._thread = threading.Thread(target=self._read_frames, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._running = False
        self._thread.join(FRAME_TIMEOUT_SECONDS)

    def _read_frames(self) -> None:
        try:
            for _ in range(WARMUP_FRAME_COUNT):
                self._capture.read()
            while self._running:
                success, bgr = self._capture.read()
                if not success:
                    break
                with self._condition:
                    self._latest_frame = bgr, time.perf_counter()
                    self._condition.notify()
        finally:
            self._capture.release()
            with self._condition:
                self._running = False
                self._condition.notify()

    def sample_frames(self, count: int) -> Iterator[np.ndarray]:
        """Yield the next `count` frames as (H, W, 3) uint8 RGB."""
        return (frame.rgb for frame in islice(self, count))

    def __iter__(self) -> Iterator[VideoFrame]:
        """Yield the latest frame, each at most once, until `duration` has elapsed.

        Raises:
            CameraDisconnectedError: Capture failed, or no frame arrived within FRAME_TIMEOUT_SECONDS.
        """
        start_time = None
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._latest_frame or not self._running, FRAME_TIMEOUT_SECONDS)
                latest_frame, self._latest_frame = self._latest_frame, None
            if latest_frame is None:
                raise CameraDisconnectedError(
                    f"Camera {self.device_index} stopped delivering frames. Check its connection."
                )
            bgr, arrival_time = latest_frame
            start_time = start_time or arrival_time
            if self.duration and arrival_time - start_time > self.duration:
                return
            yield VideoFrame(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), arrival_time - start_time, 1 / self.rate)
