"""Extraction in real processes, under kills, a full disk and concurrent commands."""

import os
import random
import resource
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import thirdeye
from thirdeye.common.errors import CacheError

FRAME_COUNT = 160
EXTRACT = "extract --dataset folder --root many --preset classical --depth-scale 1000 --specialist edges=probes:Watched"
MAX_IN_FLIGHT_FRAMES = 2 * 16  # a worker has two threads, each on one shard


@pytest.fixture
def reference_arrays(cli, write_frame, read_arrays):
    for index in range(FRAME_COUNT):
        write_frame("many", f"{index:03d}", index, size=(32, 32))
    cli(EXTRACT, "--cache reference.zarr")
    return read_arrays("reference.zarr")


def count_computed_frames(read_probe_log):
    return sum(call["frames"] for call in read_probe_log("call"))


def test_killed_extraction_loses_only_in_flight_shards(
    cli, fork_process, wait_until, reference_arrays, read_arrays, read_probe_log
):
    # From lock acquisition, through the first commit, to the last shard.
    stages = ["image/value/lock", "zarr.json", "frames", "cues", *(f"image/value/c/{shard}" for shard in (0, 3, 6, 9))]
    for seed, stage in enumerate(stages):
        generator, cache = random.Random(seed), Path(f"{seed}.zarr")
        initial_count = count_computed_frames(read_probe_log)
        process = fork_process("thirdeye", EXTRACT, "--cache", cache, env={"PROBE_SECONDS": "0.03"})
        wait_until((cache / stage).exists, process)
        time.sleep(generator.uniform(0, 0.04))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        cli(EXTRACT, "--cache", cache)
        np.testing.assert_equal(read_arrays(cache), reference_arrays)
        assert count_computed_frames(read_probe_log) - initial_count <= FRAME_COUNT + MAX_IN_FLIGHT_FRAMES


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_killed_worker_is_replaced(spawn_process, wait_until, reference_arrays, read_arrays, read_probe_log, seed):
    generator = random.Random(seed)
    process = spawn_process("thirdeye", EXTRACT, "--workers 2", env={"PROBE_SECONDS": "0.1"})
    call_count = generator.randint(1, 7)
    wait_until(lambda: len(read_probe_log("call")) >= call_count, process)
    time.sleep(generator.uniform(0, 0.1))
    os.kill(read_probe_log("call")[-1]["pid"], signal.SIGKILL)
    message = process.communicate(timeout=120)[1]
    assert process.returncode == 0 and "Traceback" not in message, message
    np.testing.assert_equal(read_arrays("store/many.zarr"), reference_arrays)
    assert count_computed_frames(read_probe_log) <= FRAME_COUNT + MAX_IN_FLIGHT_FRAMES


def test_extraction_resumes_after_full_disk(cli, fork_process, reference_arrays, read_arrays):
    """RLIMIT_FSIZE causes a partial write, as a full disk does, and needs no privileges."""
    cli(EXTRACT, "--limit 4")
    stored_images = read_arrays("store/many.zarr")["/image/value"]
    process = fork_process(
        "thirdeye", EXTRACT, preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (30_000, 30_000))
    )
    message = process.communicate()[1]
    assert process.returncode == 1 and "free space" in message and "Traceback" not in message
    assert "absent or stale" in cli.fails("cache verify store/many.zarr")
    assert cli.json(EXTRACT)["computed"]["edges"] == FRAME_COUNT - len(stored_images)
    np.testing.assert_equal(read_arrays("store/many.zarr"), reference_arrays)


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_swap_blocks_writers_and_isolates_readers(
    cli, fork_process, wait_until, cache, read_arrays, read_probe_log, stop_signal
):
    swap = "extract --dataset folder --root photos --specialist edges=probes:Watched"
    expected_arrays = read_arrays(cache)
    process = fork_process("thirdeye", swap, env={"PROBE_SECONDS": "1"})
    wait_until(lambda: len(list(cache.glob("cues/edges/*/value/done/?"))) > 3, process)  # the old version has three
    process.send_signal(signal.SIGSTOP)
    assert "Another thirdeye command" in cli.fails(swap)
    assert "Another thirdeye command" in cli.fails("cache prune", cache)
    cli("train --steps 2 --cache", cache)
    scores_during_swap = cli.json("eval")
    process.send_signal(stop_signal)
    process.send_signal(signal.SIGCONT)
    assert "Traceback" not in process.communicate()[1] and process.returncode != 0
    np.testing.assert_equal(read_arrays(cache), expected_arrays)
    remaining_count = cli.json(swap)["computed"]["edges"]
    assert remaining_count < 40
    assert (
        remaining_count > 0 or stop_signal == signal.SIGINT
    )  # Ctrl-C lets the shards in flight finish, which may be all
    assert cli.json("eval") == scores_during_swap


def test_reader_rejects_frame_modified_after_open(cli, cache, write_frame):
    dataset = thirdeye.CueDataset(cache)
    write_frame("photos", "03", 99, "train")
    cli("extract --dataset folder --root photos")
    assert dataset[2]["valid"].all()
    with pytest.raises(CacheError, match="changed while it was read"):
        dataset[3]
