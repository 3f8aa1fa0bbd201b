"""Incremental extraction: specialist swaps, changed datasets and invalid inputs."""

import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

import thirdeye
from thirdeye.common.errors import ConfigurationError
from thirdeye.pipeline.extraction import cluster
from thirdeye.pipeline.extraction.workers import WorkerConfig

EXTRACT = "extract --dataset folder --root photos"
EXTRACT_NEW = f"{EXTRACT} --preset classical --depth-scale 1000 --focal 40"
SWAP_EDGES = f"{EXTRACT} --specialist edges=probes:Watched"


def build_counts(frame_count, **overrides):
    """Return the expected `computed` of the classical preset: `frame_count` for each cue not in `overrides`."""
    return dict.fromkeys(("edges", "layout", "normals"), frame_count) | overrides


def test_second_extraction_computes_and_writes_nothing(cli, cache, read_files):
    initial_files = read_files(cache)
    assert cli.json(EXTRACT).items() >= {"frames": 40, "computed": build_counts(0)}.items()
    assert read_files(cache) == initial_files


def test_swap_recomputes_one_cue_and_keeps_the_old_version_until_prune(cli, cache, read_files):
    initial_files = read_files(cache / "cues")
    assert cli.json(SWAP_EDGES)["computed"] == build_counts(0, edges=40)
    assert initial_files.items() <= read_files(cache / "cues").items()
    assert cli.json(EXTRACT)["computed"] == build_counts(0)
    assert thirdeye.open_cache(cache)["edges"].attrs["specialist"] == "probes:Watched"
    assert cli.json(EXTRACT, "--specialist edges=classical")["computed"] == build_counts(0)
    assert "Would delete cues/edges/" in cli("cache prune --dry-run", cache).stdout
    assert cli.json(SWAP_EDGES)["computed"] == build_counts(0)
    cli("cache prune", cache)
    assert len(list(cache.glob("cues/edges/*/value"))) == 1
    cli("cache verify", cache)
    assert cli.json(EXTRACT, "--specialist edges=classical")["computed"] == build_counts(0, edges=40)


def test_changed_weights_at_the_same_path_are_detected(cli, cache):
    Path("gain").write_text("1")
    cli(SWAP_EDGES, "--weights edges=gain")
    initial_edges = thirdeye.CueDataset(cache)[0]["edges"]
    Path("gain").write_text("0.5")
    assert cli.json(EXTRACT)["computed"] == build_counts(0, edges=40)
    np.testing.assert_allclose(thirdeye.CueDataset(cache)[0]["edges"], initial_edges / 2, atol=1 / 254)


@pytest.mark.parametrize(
    ("failure_mode", "message"),
    [
        ("shape", "of shape"),
        ("range", "outside its cue's range"),
        ("nan", "NaN"),
        ("list", "two tensors"),
        ("flat", "value of shape"),
        ("crash", "probes.py, line"),
    ],
)
def test_failing_specialist_leaves_the_previous_version_current(
    cli, cache, read_arrays, monkeypatch, failure_mode, message
):
    expected_arrays = read_arrays(cache)
    monkeypatch.setenv("PROBE_FAULT", failure_mode)
    assert message in cli.fails(EXTRACT, "--specialist edges=probes:Faulty")
    assert len(list(cache.glob("cues/edges/*/value/c"))) == 1
    np.testing.assert_equal(read_arrays(cache), expected_arrays)


def test_omitted_log_variance_is_zero(cli, cache):
    cli(EXTRACT, "--specialist edges=probes:Bare")
    tree = thirdeye.open_cache(cache)
    np.testing.assert_allclose(tree["edges"]["value"][:, 0], tree["image"]["value"][:, 0] / 255, atol=1 / 255)
    np.testing.assert_allclose(tree["edges"]["log_variance"], 0, atol=16 / 255)


def test_only_added_and_edited_frames_are_computed(cli, cache, write_frame, read_arrays, read_files):
    initial_files, status = read_files(cache), os.stat("photos/train/images/20.png")
    write_frame("photos", "20", 100, "train")
    os.utime("photos/train/images/20.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    # This frame sorts first, and its ground truth is larger than any in the cache.
    write_frame("photos", "000", 101, "train", size=(64, 96))
    assert cli.json(EXTRACT)["computed"] == build_counts(2)
    assert all(content == initial_files[path] for path, content in read_files(cache).items() if "value/c/0/" in path)
    cli(EXTRACT_NEW, "--cache fresh.zarr --size 32x48 --focal-size 32x48")
    np.testing.assert_equal(read_arrays(cache), read_arrays("fresh.zarr"))


def test_new_depth_scale_recomputes_no_cue(cli, cache):
    initial_depth = thirdeye.CueDataset(cache)[0]["depth"]
    assert cli.json(EXTRACT, "--depth-scale 500")["computed"] == build_counts(0)
    np.testing.assert_allclose(thirdeye.CueDataset(cache)[0]["depth"], 2 * initial_depth)


def test_missing_frames_and_ground_truth_are_kept_until_dropped(cli, cache, read_arrays, template):
    expected_arrays = read_arrays(cache)
    shutil.rmtree("photos/val")
    shutil.rmtree("photos/test/depth")
    result = cli.json(EXTRACT, "--limit 3")
    assert (result["frames"], len(result["missing"])) == (40, 10)
    np.testing.assert_equal(read_arrays(cache) | {"//status": 0}, expected_arrays | {"//status": 0})
    assert cli.json(SWAP_EDGES)["computed"] == build_counts(0, edges=40)  # from the cached images
    assert cli.json(EXTRACT, "--drop-missing")["splits"] == {"train": 30, "test": 5}
    assert not thirdeye.CueDataset(cache, "test")[0]["valid"].any()
    shutil.copytree(template / "photos", "photos", dirs_exist_ok=True)
    cli(EXTRACT, "--specialist edges=classical")
    np.testing.assert_equal(read_arrays(cache), expected_arrays)


def test_broken_symlink_is_a_missing_frame(cli, cache):
    Path("photos/train/images/00.png").unlink()
    Path("photos/train/images/00.png").symlink_to("/nowhere/00.png")
    assert cli.json(EXTRACT)["missing"] == ["train/images/00"]
    cli("cache verify", cache)


@pytest.mark.parametrize("is_cached", [False, True])
def test_file_edited_during_extraction_is_not_stored_under_its_old_digest(
    cli, photos, write_frame, read_arrays, is_cached
):
    """A cached frame is hashed while it is listed, and a new frame by its worker."""
    if is_cached:
        cli(EXTRACT_NEW)
        write_frame("photos", "07", 98, "train")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "prepare_workers", lambda *_: write_frame("photos", "07", 99, "train"))
        assert "07.png changed after it was listed" in cli.fails(EXTRACT_NEW)
    assert "train/images/07" in cli.fails("cache verify store/photos.zarr")
    assert cli.json(EXTRACT)["computed"] == build_counts(1 if is_cached else 0)
    cli(EXTRACT_NEW, "--cache fresh.zarr")
    np.testing.assert_equal(read_arrays("store/photos.zarr"), read_arrays("fresh.zarr"))


def test_frame_moved_to_the_test_split_is_not_trained_on(cli, cache):
    for directory in "images", "depth":
        Path(f"photos/train/{directory}/00.png").rename(f"photos/test/{directory}/00.png")
    cli(EXTRACT)
    assert "--drop-missing" in cli.fails("train --steps 1 --cache", cache)
    cli(EXTRACT, "--drop-missing")
    assert cli.json("train --steps 1 --cache", cache)["frames"] == 29


def test_moved_dataset_is_not_recomputed(cli, cache):
    Path("photos").rename("moved")
    assert cli.json("extract --dataset folder --root moved --cache", cache)["computed"] == build_counts(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": "folder", "root": "other"}, "holds other frames"),
        ({"dataset": "scenes"}, "folder, not scenes"),
        ({"dataset": "folder", "size": (64, 64)}, "32x48"),
    ],
)
def test_conflict_with_the_cache_is_rejected(cache, write_frame, read_files, options, message):
    initial_files = read_files(cache)
    write_frame("other", "00", 500, "train")
    with pytest.raises(ConfigurationError, match=message):
        thirdeye.extract(cache=cache, **options)
    assert read_files(cache) == initial_files


def test_limited_cache_covers_every_split_and_can_be_completed(cli, cache, read_arrays):
    assert cli.json(EXTRACT_NEW, "--cache subset.zarr --limit 8")["splits"] == {"train": 6, "val": 1, "test": 1}
    assert cli.json(EXTRACT_NEW, "--cache subset.zarr")["computed"] == build_counts(32)
    np.testing.assert_equal(read_arrays("subset.zarr"), read_arrays(cache))


@pytest.mark.parametrize("truncated_length", [0, 20, -200])
def test_corrupt_image_is_reported_and_other_frames_are_stored(cli, photos, write_frame, truncated_length):
    corrupt_path = Path("photos/train/images/07.png")
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:truncated_length])
    message = cli.fails(EXTRACT_NEW)
    assert "images/07.png" in message and "--skip-bad" in message
    assert "train/images/07" in cli.fails("train --cache store/photos.zarr")
    assert cli.json(EXTRACT, "--skip-bad").items() >= {"frames": 39, "computed": build_counts(0)}.items()
    assert cli.json(EXTRACT)["skipped"] == ["train/images/07"]
    cli("cache verify store/photos.zarr")
    write_frame("photos", "07", 7, "train")
    assert cli.json(EXTRACT).items() >= {"frames": 40, "computed": build_counts(1)}.items()


@pytest.mark.parametrize(("directory", "expected_count"), [("images", 39), ("depth", 40)])
def test_deleting_a_corrupt_file_completes_the_cache(cli, photos, directory, expected_count):
    corrupt_path = Path(f"photos/train/{directory}/07.png")
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:-200])
    assert f"{directory}/07.png" in cli.fails(EXTRACT_NEW)
    corrupt_path.unlink()
    assert cli.json(EXTRACT)["frames"] == expected_count
    cli("cache verify store/photos.zarr")


def test_specialist_loads_once_and_runs_serially_without_gradients(cli, cache, read_probe_log, monkeypatch):
    monkeypatch.setenv("PROBE_SECONDS", "0.05")
    Path("gain").write_text("0.25")
    cli(SWAP_EDGES, "--weights edges=gain")
    assert len(read_probe_log("load")) == 1
    assert [(call["grad"], call["busy"]) for call in read_probe_log("call")] == [(False, 1)] * 3


@pytest.mark.parametrize("workers", [1, 2])
def test_cluster_binds_to_loopback_and_restores_the_environment(workers):
    initial_environment = dict(os.environ)
    with cluster.connect_cluster(WorkerConfig.resolve("cpu", workers)) as client:
        assert len(client.nthreads()) == workers
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        connections = [connection for process in processes for connection in process.net_connections()]
    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}
    assert dict(os.environ) == initial_environment


def test_offline_error_suggests_the_classical_preset(spawn_process, photos, tmp_path):
    process = spawn_process("thirdeye", EXTRACT, "--depth-scale 1000", env={"HF_HUB_CACHE": str(tmp_path / "hub")})
    message = process.communicate()[1]
    assert process.returncode == 1 and "--preset classical" in message and "Traceback" not in message
    assert not Path("store").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--specialist edges=nope", "edges=classical"),
        ("--specialist normals=probes:Watched", "gives the cue edges"),
        ("--specialist edges=nowhere:Thing", "Cannot import"),
        ("--specialist edges=os:getcwd", "not a specialist"),
        ("--specialist edges", "CUE=NAME"),
        ("--weights edges=absent.pth", "absent.pth"),
        ("--preset best", "classical"),
        ("--size 9999x9999", "out of range"),
    ],
)
def test_invalid_options_leave_the_cache_unchanged(cli, cache, read_files, option, message):
    initial_files = read_files(cache)
    assert message in cli.fails(EXTRACT, option)
    assert read_files(cache) == initial_files


def test_batch_size_stays_halved_after_out_of_memory(cli, cache, monkeypatch, read_probe_log, read_arrays):
    command = "extract --dataset folder --root photos --specialist edges=probes:Hungry"
    monkeypatch.setenv("PROBE_FRAMES", "0")
    assert "One frame of 32x48 does not fit" in cli.fails(command)
    monkeypatch.setenv("PROBE_FRAMES", "5")
    initial_failure_count = len(read_probe_log("refusal"))
    assert cli.json(command)["computed"]["edges"] == 40
    assert len(read_probe_log("refusal")) - initial_failure_count <= 2
    assert {call["frames"] for call in read_probe_log("call")} == {4}
    arrays = read_arrays(cache)
    np.testing.assert_allclose(arrays["/edges/value"], arrays["/image/value"][:, :1] / 255, atol=0.002)
