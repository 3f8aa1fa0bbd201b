"""Pairing and subsampling a bag's messages."""

from pathlib import Path

import numpy as np
import pytest

from thirdeye.common.errors import DataError
from thirdeye.pipeline.recordings.ros.pairing import MessageTime, pair_messages

from .bag_files import (
    COLOR_TOPIC,
    DEPTH_TOPIC,
    GRAY_IMAGE,
    WALL_MILLIMETRES,
    BagWriter,
    read_captures,
    read_frame_numbers,
    read_frames,
    write_numbered_bag,
)


@pytest.mark.parametrize("pause", [0, 600])
def test_subsampling_is_by_message_count(pause):
    write_numbered_bag("a.bag", [index / 10 + pause * (index >= 20) for index in range(40)])
    captures = read_captures("a.bag", max_frames=4)
    assert read_frame_numbers(captures) == [0, 10, 20, 30]
    assert (captures.counts.listed, captures.counts.paired, captures.counts.subsampled) == (40, 40, 36)


@pytest.mark.parametrize(
    "stamps",
    [[-100] * 12, [index // 4 for index in range(12)], [index % 6 / 10 for index in range(12)], list(range(12, 0, -1))],
    ids=["zero", "repeated", "reset", "decreasing"],
)
def test_irregular_stamps_keep_all_frames_in_order(stamps):
    write_numbered_bag("a.bag", [index / 10 for index in range(12)], stamps)
    assert read_frame_numbers(read_captures("a.bag")) == list(range(12))


@pytest.mark.parametrize(("path", "storage"), [("a.bag", ""), ("a", "SQLITE3"), ("a", "MCAP")])
def test_recorder_clock_reset_keeps_the_write_order(path, storage):
    write_numbered_bag(path, [0, 0.1, 0.2, 0.3, 0.11, 0.21, 0.31, 0, 0.1], storage=storage)
    assert read_frame_numbers(read_captures(path)) == list(range(9))


def test_message_written_late_is_paired():
    images, depths = ([MessageTime(i * 10**8, i * 10**8) for i in order] for order in ([0, 1, 2, 3], [0, 2, 3, 1]))
    assert pair_messages(images, depths, 0.05)[0] == [(0, 0), (1, 3), (2, 1), (3, 2)]


@pytest.mark.parametrize("seed", range(5))
def test_pairing_survives_jitter_drops_and_clock_resets(seed):
    generator, period = np.random.default_rng(seed), 10**8

    def generate_times(indexes, latency):
        stamps = indexes % 25 * period + generator.integers(0, period // 10, len(indexes))
        return list(map(MessageTime, stamps.tolist(), (indexes * period + latency).tolist(), strict=True))

    images, depths = (np.flatnonzero(generator.random(100) < 0.9) for _ in range(2))
    pairs, _ = pair_messages(generate_times(images, 0), generate_times(depths, 3 * period), 0.05)
    expected = [(index, index) for index in np.intersect1d(images, depths)]
    assert [(images[image], depths[depth]) for image, depth in pairs] == expected


def write_rate_bag(depth_times):
    with BagWriter("a.bag") as bag:
        for time in range(12):
            bag.write_image(COLOR_TOPIC, "color", GRAY_IMAGE, "rgb8", time)
        for time in depth_times:
            bag.write_image(DEPTH_TOPIC, "color", WALL_MILLIMETRES, "16UC1", time)


def test_images_between_depth_messages_are_counted():
    write_rate_bag([0, 3, 6, 9])
    assert len(read_frames("a.bag")) == 4 and sum(read_captures("a.bag").counts.excluded.values()) == 8


def test_losing_most_pairs_is_an_error():
    write_rate_bag([0, 3.2, 6.2, 9.2])
    with pytest.raises(DataError, match=r"max_offset=0\.05.* 0\.2 s"):
        read_captures("a.bag")
    assert len(read_captures("a.bag", max_offset=0.25).frames) == 4


def test_split_file_selects_frames_before_subsampling():
    write_numbered_bag("a.bag", list(range(10)))
    Path("train.txt").write_text("rgb/103_000000000.png\nrgb/107_000000000.png\n")
    captures = read_captures("a.bag", split_files={"train": Path("train.txt")}, max_frames=2)
    assert read_frame_numbers(captures) == [3, 7]
