"""Prediction from a camera index, with a fake cv2.VideoCapture."""

import json
import queue
import time
from pathlib import Path

import av
import numpy as np
import pytest

import thirdeye
from thirdeye.fusion.prediction.temporal import TemporalFilter
from thirdeye.pipeline.media import webcam


class FakeCapture:
    """A fake camera at index 1. Its frames are blue, and their red channel is the frame number."""

    def __init__(self):
        self.frame_count, self.connected, self.released = 0, True, False
        self.wait_for_frame = lambda: time.sleep(0.005)

    def open(self, index):
        self.isOpened, self.released = lambda: index == 1, False
        return self

    def get(self, _):
        return 30

    def read(self):
        self.wait_for_frame()
        self.frame_count += 1
        return self.connected, np.full((32, 48, 3), (255, 0, self.frame_count % 256), np.uint8)

    def release(self):
        self.released = True


@pytest.fixture
def capture(monkeypatch):
    monkeypatch.setattr("cv2.VideoCapture", (capture := FakeCapture()).open)
    monkeypatch.setattr(webcam, "WARMUP_FRAME_COUNT", 0)
    return capture


def test_slow_consumer_gets_latest_frame(trained_run, capture):
    frame_signals, read_signals = queue.Queue(), queue.Queue()
    capture.wait_for_frame = lambda: (read_signals.put(None), frame_signals.get(timeout=60))

    def deliver_frames(count):
        for _ in range(count):
            frame_signals.put(None)
            read_signals.get(timeout=60)  # a frame is stored before the next read starts

    predictions = thirdeye.load(trained_run).video(1)
    frame_signals.put(None)
    assert next(predictions).rgb[0, 0].tolist() == [1, 0, 255]
    read_signals.get()
    read_signals.get()
    deliver_frames(7)
    assert next(predictions).rgb[0, 0, 0] == 8
    capture.wait_for_frame = lambda: None
    frame_signals.put(None)
    predictions.close()
    assert capture.released


@pytest.mark.parametrize("stop_reason", ["interrupt", "disconnect", "seconds"])
def test_output_is_complete_after_any_stop(cli, trained_run, capture, monkeypatch, stop_reason):
    track_frame, calls = TemporalFilter.track_frame, []

    def stop_at_third_frame(self, rgb):
        calls.append(None)
        if len(calls) == 3 and stop_reason == "interrupt":
            raise KeyboardInterrupt
        capture.connected = len(calls) < 3 or stop_reason != "disconnect"
        return track_frame(self, rgb)

    monkeypatch.setattr(TemporalFilter, "track_frame", stop_at_third_frame)
    result = cli.run("predict 1 --out o --run", trained_run, "--seconds 0.1" if stop_reason == "seconds" else "")
    assert result.exit_code == (stop_reason == "disconnect") == ("stopped delivering frames" in result.stderr)
    assert capture.released
    (path,) = Path("o").glob("camera1-*.depth.json")
    metadata = json.loads(path.read_text())
    with av.open(metadata["files"][1]) as container:
        assert [frame.time for frame in container.decode()] == pytest.approx(metadata["times"], abs=1e-3)
    assert len(list(Path(metadata["files"][0]).glob("*.npy"))) == metadata["frames"] > 0


def test_second_recording_preserves_first(cli, trained_run, capture, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "now")
    for _ in range(2):
        cli("predict 1 --seconds 0.01 --out o --run", trained_run)
    assert len(list(Path("o").glob("*.mp4"))) == 2


def test_existing_directory_takes_precedence_over_camera_index(cli, trained_run, capture, write_frame):
    assert "Cannot open camera 2" in cli.fails("predict 2 --out o --run", trained_run)
    write_frame("2", "a", 0, depth=False)
    assert cli.json("predict 2 --out o --run", trained_run)["inputs"][0]["source"].endswith("a.png")
