from pathlib import Path

import av
import numpy as np
import pytest

from thirdeye.common.errors import ConfigurationError, DataError
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.registry import read_dataset
from thirdeye.pipeline.media.images import read_image
from thirdeye.pipeline.media.video import Video
from thirdeye.pipeline.recordings.segments import plan_tracking

from ..recording_files import open_recording, write_file, write_frames


def write_numbered_video(path, frame_count):
    """Write 10 Hz video with B-frames. The halves of each frame hold the hexadecimal digits of its index."""
    with av.open(path, "w", options={"movflags": "faststart"} if path.endswith(".mp4") else {}) as container:
        stream = container.add_stream("libx264", 10, {"g": "25", "bf": "2", "crf": "10", "preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = 32, 16
        for index in range(frame_count):
            pixels = np.kron([divmod(index, 16)], np.full((16, 16), 16)).astype("u1")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
        container.mux(stream.encode())


def read_number(rgb):
    return 16 * round(rgb[8, 8, 1] / 16) + round(rgb[8, 24, 1] / 16)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".mts"])
def test_seeking_finds_the_requested_frames(suffix):
    write_numbered_video(f"video{suffix}", 250)
    video, indices = Video(Path(f"video{suffix}")), [0, 1, 49, 52, 130, 224, 249]
    times = video.read_frame_times()
    assert len(times) == 250
    frames = video.read_frames([times[index] for index in indices])
    assert [(position, read_number(rgb)) for position, rgb in frames] == list(enumerate(indices))


def test_video_is_unpacked_in_segments():
    write_numbered_video("video.mp4", 250)
    options = DatasetOptions(root="video.mp4", max_frames=20)
    dataset, frames = read_dataset("recording", options, scratch=Path("frames").absolute())
    segments = dataset.get_tracked_video().segments
    assert dataset.counts.listed == 250 and dataset.counts.selected == len(frames) and len(segments) == 5
    assert all(frame.id == f"rgb/{read_number(dataset.read_image(frame)):06d}" for frame in frames)
    assert all(read_number(read_image(dataset.root / image)) == index for image, index, _ in segments[3])


def test_truncated_video_raises():
    write_numbered_video("video.mp4", 250)
    Path("video.mp4").write_bytes(Path("video.mp4").read_bytes()[:-2000])
    with pytest.raises(DataError, match="truncated"):
        read_dataset("recording", DatasetOptions(root="video.mp4"), scratch=Path("frames").absolute())


@pytest.mark.parametrize("minutes", [2, 30, 300])
def test_tracked_frames_are_bounded(minutes):
    indices = range(minutes * 1800)
    plan = plan_tracking(len(indices), [index / 30 for index in indices], indices, DatasetOptions())
    tracked = [index for segment in plan.segments for index in segment]
    assert len(tracked) == 1000 and len(plan.selected) == 200 and set(plan.selected) <= set(tracked)
    assert tracked[0] == 0 and tracked[-1] > len(indices) - 4


def test_directory_of_frames_has_no_depth():
    for index in range(3):
        write_file(f"rec/frames/{index}.png", index)
    assert [frame.ground_truths for frame in open_recording()[1]] == [{}] * 3
    with pytest.raises(ConfigurationError, match="'stereo'"):
        open_recording(labels="stereo")


def test_depth_in_an_unknown_layout_is_not_ignored():
    write_frames(range(3), depth="rec/depth_maps/{:03d}.png")
    with pytest.raises(DataError, match="no frames"):
        open_recording()
    assert len(open_recording(labels="sfm")[1]) == 3


def test_images_without_depth_are_tracked():
    write_frames(range(0, 12, 3))
    for index in range(12):
        write_file(f"rec/rgb/{index:03d}.png", index, (6, 8))
    dataset, frames = open_recording(labels="sfm")
    assert len(frames) == 4 and [frame.frame_index for frame in dataset.get_tracked_video().segments[0]] == [*range(12)]
