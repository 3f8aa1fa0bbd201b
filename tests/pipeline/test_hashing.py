"""New frames are hashed by the workers that read them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import thirdeye
from thirdeye.pipeline.cache import Cache
from thirdeye.pipeline.extraction import cluster, execution, hashes, shard_task

EXTRACT = "extract --dataset folder --root photos --preset classical --depth-scale 1000 --focal 40"
CACHE = "store/photos.zarr"


@pytest.fixture
def hash_events(monkeypatch):
    """The paths in the order that they are hashed, with "start" where the first job is submitted."""
    events, hash_file, run_jobs = [], hashes.hash_file, cluster.run_jobs
    monkeypatch.setattr(hashes, "hash_file", lambda path: events.append(path) or hash_file(path))
    monkeypatch.setattr(cluster, "run_jobs", lambda *args: events.append("start") or run_jobs(*args))
    return events


def interrupt_after_first_shard(patch, error):
    def run_first_job(client, jobs):
        yield (job := next(jobs)), shard_task.write_shard(job)
        raise error

    patch.setattr(cluster, "run_jobs", run_first_job)


def test_each_file_is_hashed_once_and_only_by_workers(cli, photos, hash_events, template):
    cli(EXTRACT, "--limit 20")
    assert hash_events[0] == "start" and len(hash_events) == 1 + 2 * 20
    cli(EXTRACT)
    cli(EXTRACT)
    assert hash_events[41] == "start" and len(hash_events) == 2 + 2 * 40 == 1 + len(set(hash_events))
    shutil.copytree(photos, "copy")  # its files are hashed before any job, and must give the same digests
    expected_rows = Cache.open(CACHE).rows
    assert not any(cli.json("extract --dataset folder --root copy --cache", CACHE)["computed"].values())
    assert Cache.open(CACHE).rows == expected_rows and hash_events.count("start") == 2


@pytest.mark.parametrize(
    ("error", "commit_interval", "uncommitted_count"),
    [(KeyboardInterrupt, 60, 0), (thirdeye.ThirdEyeError, 0, 0), (thirdeye.ThirdEyeError, 60, 16)],
)
def test_interruption_rehashes_only_uncommitted_frames(
    cli, photos, hash_events, read_arrays, template, error, commit_interval, uncommitted_count
):
    with pytest.MonkeyPatch.context() as patch:
        interrupt_after_first_shard(patch, error)
        patch.setattr(execution, "COMMIT_INTERVAL_SECONDS", commit_interval)
        cli.fails(EXTRACT)
    assert cli.json("cache info", CACHE)["layers"][0]["frames"] == 16 - uncommitted_count
    assert "to complete it" in cli.fails("train --cache", CACHE)
    hash_events.clear()
    assert cli.json(EXTRACT)["computed"]["edges"] == 24 and hash_events.index("start") == 2 * uncommitted_count
    np.testing.assert_equal(read_arrays(CACHE), read_arrays(template / "photos.zarr"))


def test_edit_or_different_dataset_is_detected_after_an_interruption(cli, photos, write_frame, read_arrays):
    with pytest.MonkeyPatch.context() as patch:
        interrupt_after_first_shard(patch, thirdeye.ThirdEyeError)
        cli.fails(EXTRACT)
    write_frame("other", "99", 500, "train")
    assert "holds other frames" in cli.fails("extract --dataset folder --root other --cache", CACHE)
    write_frame("photos", "03", 99, "train")
    Path("photos").rename("moved")
    assert cli.json("extract --dataset folder --root moved --cache", CACHE)["computed"]["edges"] == 25
    cli(EXTRACT.replace("photos", "moved"))
    np.testing.assert_equal(read_arrays(CACHE), read_arrays("store/moved.zarr"))


def test_worker_copy_with_different_content_is_rejected(cli, photos, write_frame, monkeypatch):
    shutil.copytree(photos, "local")
    write_frame("local", "07", 99, "train")
    hash_deferred_files = shard_task._hash_deferred_files

    def hash_local_copy(job):
        job.dataset.root = job.hashes.root = Path("local").absolute()
        return hash_deferred_files(job)

    monkeypatch.setattr(shard_task, "_hash_deferred_files", hash_local_copy)
    message = cli.fails(EXTRACT)
    assert "1 frame could not be read" in message and "07.png changed after it was listed, or a worker" in message
