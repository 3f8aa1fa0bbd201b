"""Reading a cache, detecting and repairing corruption, and the `cache` commands."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from PIL import Image

import thirdeye
from thirdeye.common.errors import CacheError, ConfigurationError
from thirdeye.pipeline.cache import Cache
from thirdeye.specialists import registry
from thirdeye.specialists.core.base import Images

EXTRACT = "extract --dataset folder --root photos"


def run_specialist(name, cue_name, item):
    specialist = registry.build_specialist(cue_name, name)
    specialist.load(torch.device("cpu"))
    return specialist(Images(item["image"][None], item["intrinsics"][None]))


def test_cached_image_is_lossless(template):
    image = thirdeye.CueDataset(template / "photos.zarr", "test")[0]["image"]
    assert np.array_equal((image * 255).round().permute(1, 2, 0), Image.open(template / "photos/test/images/35.png"))


def test_cue_quantization_error_is_at_most_half_a_step(cache):
    dataset = thirdeye.CueDataset(cache, "test")
    for name, cue in dataset.cues.items():
        value, log_variance = run_specialist("classical", name, dataset[0])
        assert (dataset[0][name] - value[0]).abs().max() <= (cue.high - cue.low) / 254 / 2 + 1e-5
        assert (dataset[0][f"{name}_log_variance"] - log_variance[0]).abs().max() <= 16 / 254 / 2 + 1e-5


def test_open_cache_matches_xarray_and_zarr(cache):
    with warnings.catch_warnings(action="error"):
        reference = xr.open_datatree(cache, engine="zarr", consolidated=False)
    actual, manifest = thirdeye.open_cache(cache), reference.attrs["thirdeye"]
    normals = reference[f"cues/normals/{manifest['cues']['normals']}"]
    assert normals["value"].dims == actual["normals/value"].dims == ("frame", "channel", "y", "x")
    np.testing.assert_allclose(normals["value"], actual["normals/value"], atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(normals["value"], axis=1), 1, atol=0.01)
    np.testing.assert_allclose(reference["depth/value"][0], np.asarray(Image.open("photos/train/depth/00.png")) / 1000)
    assert reference[f"frames/{manifest['table']}/id"].values.tolist() == actual["id"].values.tolist()
    selected = actual["image"].to_dataset().sel(frame="val/images/31")["value"][1, ::2, [3, 5]]
    assert np.array_equal(selected, zarr.open_array(cache / "image/value")[31, 1, ::2][:, [3, 5]])


def test_all_zero_cue_is_stored(cli, photos):
    Image.new("RGB", (48, 32)).save("photos/train/images/00.png")
    cli(EXTRACT, "--preset classical --depth-scale 1000 --limit 1")
    cli("cache verify store/photos.zarr")
    (group,) = Path("store/photos.zarr/cues/edges").glob("*/value")
    assert (xr.open_zarr(group.parent, consolidated=False)["value"] == 0).all()
    assert not thirdeye.CueDataset("store/photos.zarr")[0]["image"].any()


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 4
    path.write_bytes(content)


CORRUPTIONS = {
    "deleted": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-300]),
    "flipped": lambda path: flip_bit(path, 40),
    "flipped index": lambda path: flip_bit(path, -20),
    "misplaced": lambda path: shutil.copy(str(path).replace("/c/2/", "/c/0/"), path),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("layer", ["cues/normals/*/value", "image/value"])
def test_corrupt_shard_is_reported_and_repaired(cli, cache, read_arrays, read_files, layer, corruption):
    """Shard 2 holds the validation frames 32 to 34 and the test frames. No other shard may be rewritten."""
    cli("train --cache", cache, "--run intact --steps 1")
    expected_arrays, original_files = read_arrays(cache), read_files(cache)
    (shard,) = cache.glob(f"{layer}/c/2/0/0/0")
    CORRUPTIONS[corruption](shard)
    assert "val/images/32" in cli.fails("train --cache", cache, "--steps 1")
    assert "val/images/32" in cli.fails("eval --run intact --split val")
    with pytest.raises(CacheError, match=r"images/3[2-9]"):
        read_arrays(cache)
    message = cli.fails("cache verify", cache)
    assert "val/images/32" in message and "val/images/31" not in message
    expected_count = 0 if layer == "image/value" else 1 if corruption == "flipped" else 8
    assert cli.json(EXTRACT)["computed"] == {"edges": 0, "layout": 0, "normals": expected_count}
    cli("cache verify", cache)
    np.testing.assert_equal(read_arrays(cache), expected_arrays)
    assert all("/2" in path for path, content in read_files(cache).items() if original_files[path] != content)


def test_extract_detects_missing_shard_without_verify(cli, cache):
    next(cache.glob("cues/edges/*/log_variance/c/1/0/0")).unlink()
    assert cli.json(EXTRACT)["computed"] == {"edges": 16, "layout": 0, "normals": 0}


def test_corrupt_marker_and_frame_table_are_rebuilt(cli, cache, read_arrays):
    expected_arrays = read_arrays(cache)
    next(cache.glob("cues/edges/*/value/done/0")).write_text("[")
    next(cache.glob("frames/*/intrinsics/c/0/0")).unlink()
    assert "frame table" in cli.fails("cache verify", cache)
    assert cli.json(EXTRACT)["computed"] == {"edges": 16, "layout": 0, "normals": 0}
    np.testing.assert_equal(read_arrays(cache), expected_arrays)


def test_modified_manifest_is_rejected(cli, cache):
    root = json.loads((cache / "zarr.json").read_text())
    root["attributes"]["thirdeye"]["dataset"]["depth_step"] *= 2
    (cache / "zarr.json").write_text(json.dumps(root))
    assert "zarr.json is damaged" in cli.fails("cache info", cache)


def test_unknown_format_is_rejected(cli, cache):
    root = json.loads((cache / "zarr.json").read_text())
    root["attributes"]["thirdeye"]["format"] = 99
    (cache / "zarr.json").write_text(json.dumps(root))
    assert "format 99" in cli.fails("cache info", cache)
    assert "format 99" in cli.fails(EXTRACT)


@pytest.mark.parametrize(
    ("location", "error_type"), [("missing.zarr", CacheError), ("ftp://127.0.0.1/a.zarr", ConfigurationError)]
)
def test_invalid_location_is_rejected(location, error_type):
    with pytest.raises(error_type, match=location):
        Cache.open(location)


def test_unknown_split_is_rejected(template):
    with pytest.raises(ConfigurationError, match="'validation'"):
        thirdeye.CueDataset(template / "photos.zarr", "validation")


@pytest.mark.parametrize("kind", ["directory", "zarr", "file"])
def test_unrelated_path_is_not_modified(cli, photos, read_files, kind):
    Path("unrelated").mkdir()
    if kind == "zarr":
        zarr.create_group("unrelated/target")
    elif kind == "directory":
        Path("unrelated/target").mkdir()
        Path("unrelated/target/thesis.tex").write_text("user data")
    else:
        Path("unrelated/target").write_text("user data")
    original_files = sorted(Path("unrelated").rglob("*")), read_files("unrelated")
    for command in f"{EXTRACT} --preset classical --depth-scale 1000 --cache", "cache prune", "cache verify":
        assert "not a ThirdEye cache" in cli.fails(command, "unrelated/target")
    assert (sorted(Path("unrelated").rglob("*")), read_files("unrelated")) == original_files


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataloader_workers_match_parent_process(cache, start_method):
    dataset = thirdeye.CueDataset(cache)
    expected = torch.stack([item["normals"] for item in dataset])
    loader = torch.utils.data.DataLoader(
        dataset,
        8,
        num_workers=2,
        multiprocessing_context=start_method,
        timeout=90,
        persistent_workers=start_method == "spawn",
    )
    for _ in range(2):
        assert torch.equal(torch.cat([batch["normals"] for batch in loader]), expected)
    next(cache.glob("cues/normals/*/value/c/0/0/0/0")).unlink()
    with pytest.raises(CacheError, match="train/images/00"):
        list(loader)


def test_info_reports_counts_and_sizes(cli, cache):
    info = cli.json("cache info", cache)
    assert info["splits"] == {"train": 30, "val": 5, "test": 5}
    edges = info["cues"][0]
    byte_count = sum(
        path.stat().st_size for path in (cache / "cues/edges" / edges["fingerprint"]).rglob("*") if path.is_file()
    )
    assert (edges["specialist"], edges["frames"], edges["bytes"]) == ("classical", 40, byte_count)
    assert edges["fingerprint"] in cli("cache info", cache).stdout


def test_show_draws_the_selected_frames(cli, cache):
    cli("cache show", cache, "--frames 3")
    cli("cache show", cache, "test/images/35 --out single.PNG")
    assert Image.open("photos-sheet.png").width > Image.open("single.PNG").width
    assert "no frame unknown-id" in cli.fails("cache show", cache, "unknown-id")
