"""Pairing, ordering and counting of a recording's frames."""

import numpy as np
import pytest

from thirdeye.common.errors import DataError
from thirdeye.pipeline.recordings.pairing import TimedFile, pair_by_time, pair_timed_files, sort_by_capture_order

from .recording_files import open_recording, read_values, write_file, write_frames

FRAME_COUNT = 24
CLOCKS = {
    "regular": np.arange(FRAME_COUNT) / 30,
    "constant": np.zeros(FRAME_COUNT),
    "repeated": np.arange(FRAME_COUNT) // 3 / 10,
    "reset": np.arange(FRAME_COUNT) % 10 / 30,
    "backwards": -np.arange(FRAME_COUNT) / 30,
    "intervals": np.random.default_rng(0).uniform(0.005, 0.02, FRAME_COUNT),
}


def write_tum(image_timestamps, depth_timestamps):
    write_frames(range(len(image_timestamps)))
    for name, timestamps in ("rgb", image_timestamps), ("depth", depth_timestamps):
        rows = (f"{timestamp} {name}/{index:03d}.png\n" for index, timestamp in enumerate(timestamps))
        write_file(f"rec/{name}.txt", "".join(rows))


def test_pairs_are_one_to_one_and_maximal():
    for seed in range(20):
        first, second = np.random.default_rng(seed).uniform(0, 1, (2, 30))
        pairs = pair_by_time(first, second, 0.02)
        assert len(set(pairs.values())) == len(pairs)
        assert all(
            abs(first[first_index] - second[second_index]) <= 0.02 for first_index, second_index in pairs.items()
        )
        unpaired_offsets = np.subtract.outer(np.delete(first, list(pairs)), np.delete(second, list(pairs.values())))
        assert (np.abs(unpaired_offsets) > 0.02).all()


def test_many_equal_timestamps_pair_in_order():
    assert pair_by_time([0] * 500, [0] * 500, 0.02) == {index: index for index in range(500)}


@pytest.mark.parametrize("clock", CLOCKS)
def test_irregular_timestamps_keep_pairs_and_order(clock):
    write_tum(CLOCKS[clock], CLOCKS[clock] + 0.004)
    dataset, frames = open_recording()
    assert dataset.counts.paired == FRAME_COUNT
    for frame in frames:
        assert (frame.id, frame.ground_truths["depth"].files[0]) == (
            f"rgb/{frame.position:03d}",
            f"depth/{frame.position:03d}.png",
        )


def test_stalled_clock_of_one_stream_loses_no_frame():
    write_tum([0, 0.1, 0.1, 0.1, 0.4], [0, 0.1, 0.2, 0.3, 0.4])
    assert [(gray, round(5000 * metres) - 1000) for gray, metres, _ in read_values()] == [
        (index, index) for index in range(5)
    ]


def test_pairs_do_not_span_a_clock_reset():
    timestamps = [100 + index / 10 for index in range(8)] + [100.005 + index / 10 for index in range(8)]
    images = [TimedFile(timestamp, f"rgb/{timestamp:.3f}.png") for timestamp in timestamps]
    depth_maps = [TimedFile(timestamp + 0.004, f"depth/{timestamp + 0.004:.3f}.png") for timestamp in timestamps]
    del depth_maps[3]
    assert sort_by_capture_order(images) == images
    expected = [(image.path, depth.path) for image, depth in zip(images[:3] + images[4:], depth_maps, strict=True)]
    assert list(pair_timed_files(images, depth_maps, 0.02).items()) == expected


def test_unordered_lists_are_sorted():
    files = [TimedFile(index / 30, f"rgb/{index}.png") for index in range(12)]
    shuffled_files = [files[index] for index in np.random.default_rng(0).permutation(12)]
    for rows in sorted(files, key=lambda file: file.path), files[::-1], shuffled_files:
        assert sort_by_capture_order(rows) == files


@pytest.mark.parametrize(
    "name", ["{frame:07d}-{microseconds:012d}", "{seconds:.6f}", "1700000000{microseconds:06d}000"]
)
def test_filename_timestamps_pair_every_frame(name):
    for index in range(9):
        for directory, content, delay in ("rgb", index, 0), ("depth", 1000 + index, 900 * index):
            microseconds = 33367 * index + delay
            file_stem = name.format(frame=index + 1, microseconds=microseconds, seconds=microseconds / 1e6)
            write_file(f"rec/{directory}/{file_stem}.png", content)
    pairs = [(gray, round(1000 * metres) - 1000) for gray, metres, _ in read_values(depth_scale=1000)]
    assert pairs == [(index, index) for index in range(9)]
    with pytest.raises(DataError, match="Only 1 of 9"):
        open_recording(depth_scale=1000, max_offset=1e-4)


def test_mostly_unpaired_timestamps_raise():
    write_tum(range(8), [0, *np.arange(1, 8) + 0.03])
    with pytest.raises(DataError, match=r"Only 1 of 8.*max_offset"):
        open_recording()
    assert len(open_recording(max_offset=0.04)[1]) == 8


@pytest.mark.parametrize(
    ("image", "depth"), [("rec/rgb/{}.png", "rec/depth/{}.png"), ("rec/frame-{}.color.png", "rec/frame-{}.depth.png")]
)
def test_mostly_unpaired_names_raise(image, depth):
    write_frames([0], image, depth)
    write_frames(range(1, 8), image, depth.replace("{}", "x{}"))
    with pytest.raises(DataError, match="Only 1 of 8"):
        open_recording()


def test_every_dropped_frame_is_counted():
    write_frames(range(0, 150, 3))
    for index in set(range(150)) - set(range(0, 150, 3)):  # depth has a third of the frame rate
        write_file(f"rec/rgb/{index:03d}.png", index, (6, 8))
    dataset, frames = open_recording(max_frames=25)
    counts = dataset.counts
    assert (counts.listed, counts.paired, counts.subsampled, len(frames)) == (150, 50, 25, 22)
    assert counts.excluded == {"no depth map of the same name": 100, "in a gap between splits": 3}
    assert len(dataset.unselected_ids) == 50 - 22


def test_decimal_names_are_ordered_by_value():
    for index, name in enumerate(["9.75", "10.125", "10.25", "10.5"]):
        write_frames([index], f"rec/rgb/{name}.png", f"rec/depth/{name}.png")
    assert [gray for gray, _, _ in read_values(depth_scale=1000)] == [0, 1, 2, 3]
