"""The cost estimate of `extract`, and its free space check."""

import re
import shutil
from pathlib import Path

import pytest

from thirdeye.common.errors import ResourceError
from thirdeye.pipeline.extraction import extract

EXTRACT = "extract --dataset folder --root photos --preset classical --depth-scale 1000 --focal 40"


@pytest.fixture
def set_free_bytes(monkeypatch):
    usage = shutil.disk_usage(".")
    return lambda byte_count: monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=byte_count))


def measure_chunk_bytes(cache):
    return sum(path.stat().st_size for path in Path(cache).glob("**/c/**/*") if path.is_file())


def test_dry_run_prints_the_real_estimate_and_writes_nothing(cli, photos, monkeypatch, set_free_bytes):
    set_free_bytes(10**9)
    initial_paths = set(Path().rglob("*"))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(extract, "fit_missing_projections")
        _, summary, *_, estimate_line = cli(EXTRACT, "--dry-run --device cpu").stdout.splitlines()
    assert set(Path().rglob("*")) == initial_paths
    assert summary == "store/photos.zarr would hold 40 frames: 30 train, 5 val, 5 test."
    assert estimate_line.startswith("40 frames of 32x48 to process on the CPU") and estimate_line.endswith(
        "of 1.0 GB free."
    )
    assert estimate_line in cli(EXTRACT, "--device cpu").stderr


def test_dry_run_of_a_swap_counts_only_that_cue(cli, cache, read_files):
    initial_files = read_files(cache)
    assert "nothing to do" in cli(EXTRACT, "--dry-run").stdout
    estimate = cli.json(EXTRACT, "--dry-run --specialist edges=probes:Watched")["estimate"]
    assert estimate["layers"] == ["edges"] and estimate["bytes"] == pytest.approx(40 * 2 * 32 * 48, rel=0.2)
    assert read_files(cache) == initial_files


def test_stored_frames_calibrate_the_size_estimate(cli, photos):
    cli(EXTRACT, "--limit 16")
    initial_bytes, estimate = measure_chunk_bytes("store/photos.zarr"), cli.json(EXTRACT)["estimate"]
    assert estimate["frames"] == 24
    assert estimate["bytes"] == pytest.approx(measure_chunk_bytes("store/photos.zarr") - initial_bytes, rel=0.1)


def test_suggested_limit_and_size_fit_the_free_space(cli, photos, set_free_bytes):
    set_free_bytes(1_500_000)
    message = cli.fails(EXTRACT, "--size 128x192")
    assert "too small" in message and not Path("store").exists()
    limit, size = re.search(r"(--limit \d+), or (--size \d+x\d+)", message).groups()
    assert 0.75e6 < cli.json(EXTRACT, "--dry-run --size 128x192", limit)["estimate"]["bytes"] < 1.5e6
    assert 0.75e6 < cli.json(EXTRACT, "--dry-run", size)["estimate"]["bytes"] < 1.5e6


def test_overwriting_frames_needs_no_free_space(cli, cache, set_free_bytes):
    set_free_bytes(1000)
    estimate = cli.json(EXTRACT.replace("1000", "500"))["estimate"]
    assert (estimate["frames"], estimate["bytes"]) == (40, 0)


def test_insufficient_space_raises_resource_error(photos, set_free_bytes):
    set_free_bytes(100_000)
    with pytest.raises(ResourceError, match=r"`limit=\d+`"):
        extract.extract("folder", photos, preset="none", depth_scale=1000)
